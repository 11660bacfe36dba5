package manifest

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// These are the operator's, for which users' scripts wait. The last three are for a proxy group's Service.
const (
	conditionProxyReady = "TailscaleProxyReady"
	conditionValid      = "TailscaleEgressSvcValid"
	conditionConfigured = "TailscaleEgressSvcConfigured"
	conditionReady      = "TailscaleEgressSvcReady"
)

// egressState is what a translation found of an egress Service.
type egressState struct {
	grouped, valid bool
	// configured is set once the Service leads to the appliance's pods, and reached while one of them is ready.
	configured, reached bool
}

func observeEgress(o *Subject) *Status {
	status := new(Status)
	for _, kind := range []string{conditionProxyReady, conditionValid, conditionConfigured, conditionReady} {
		status.Conditions = append(status.Conditions, ownCondition(o.Value.(*corev1.Service).Status.Conditions, kind)...)
	}
	return status
}

// renderEgress never says that the target answers.
func renderEgress(o *Subject, s *Standing) *Status {
	state := o.egress
	message, ready := "callers are carried to the tailnet", false
	switch {
	case s.Fault != nil:
		message = Describe(s.Fault.WithoutLoginURL())
	case !state.configured:
		message = "the Service does not lead to the appliance yet"
	case !s.Joined:
		message = "the node is not logged in; see the pod's status"
	case !s.Accepted || !state.reached:
		message = "no pod of the appliance is ready for it yet"
	default:
		ready = true
	}
	status, before := new(Status), observeEgress(o).Conditions
	add := func(kind string, holds bool, reason, otherwise string) {
		c := metav1.Condition{Type: kind, Status: metav1.ConditionTrue, Reason: reason, ObservedGeneration: o.Value.GetGeneration()}
		if !holds {
			c.Status, c.Reason = metav1.ConditionFalse, otherwise
		}
		if !holds || kind == conditionProxyReady || kind == conditionReady {
			c.Message = message
		}
		own := ownCondition(before, kind)
		meta.SetStatusCondition(&own, c)
		status.Conditions = slices.Concat(status.Conditions, own)
	}
	switch {
	case state.grouped:
		add(conditionValid, state.valid, "EgressSvcValid", "EgressSvcInvalid")
		add(conditionConfigured, state.configured, "EgressSvcConfigured", "EgressSvcPending")
		add(conditionReady, ready, "ReadyToRouteTraffic", "NotReadyToRouteTraffic")
	case state.valid:
		add(conditionProxyReady, ready, "ProxyCreated", "ProxyPending")
	default:
		add(conditionProxyReady, false, "", "ProxyInvalid")
	}
	return status
}
