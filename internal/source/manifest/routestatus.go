package manifest

import (
	"cmp"
	"slices"

	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

func observeRoute(o *Subject) *Status { return &Status{Parents: routeOf(o.Object).statuses} }

func renderRoute(o *Subject, s *Standing) *Status {
	return &Status{Parents: o.renderParents(routeOf(o.Object).statuses, s != nil, o.planVerdict(s))}
}

func sameParent(a, b gatewayv1.ParentReference) bool {
	return ptr.Deref(a.Kind, "Gateway") == ptr.Deref(b.Kind, "Gateway") && a.Name == b.Name &&
		ptr.Equal(a.Namespace, b.Namespace) && ptr.Equal(a.SectionName, b.SectionName) && ptr.Equal(a.Port, b.Port)
}

// planVerdict is what only the Plan knows of a route: whether its tags, a guard or a holder refuse all or some of it.
func (o *Subject) planVerdict(s *Standing) parentVerdict {
	if s == nil || s.Fault == nil {
		return parentVerdict{}
	}
	why := verdict{string(gatewayv1.RouteReasonUnsupportedValue), Describe(*s.Fault)}
	switch {
	case s.Fault.Reason == exposure.TagsDiffer, s.Fault.Reason == exposure.Guarded && o.Kind == kube.KindTLSRoute:
		return parentVerdict{accepted: why}
	case s.Fault.Reason == exposure.HostConflict, s.Fault.Reason == exposure.PortConflict:
		return parentVerdict{accepted: why}
	case s.Fault.Reason == exposure.Guarded, s.Fault.Reason == exposure.RuleConflict:
		return parentVerdict{partly: why}
	}
	return parentVerdict{}
}

// renderParents keeps other controllers' entries, and those that another appliance has written for a Gateway that we do not see.
func (o *Subject) renderParents(last []gatewayv1.RouteParentStatus, isServing bool, ofPlan parentVerdict) []gatewayv1.RouteParentStatus {
	const most = 32
	v, isPolicy := o.verdicts, o.Kind == kube.KindBackendTLSPolicy
	parents := slices.DeleteFunc(append([]gatewayv1.RouteParentStatus{}, last...), func(entry gatewayv1.RouteParentStatus) bool {
		gateway, _ := parentNamed(entry.ParentRef, o.Namespace)
		isJudged := slices.ContainsFunc(v.parents, func(p parentVerdict) bool { return sameParent(p.ref, entry.ParentRef) })
		isNamed := isPolicy || slices.ContainsFunc(routeOf(o.Object).parents, func(ref gatewayv1.ParentReference) bool { return sameParent(ref, entry.ParentRef) })
		isSeen := slices.Contains(v.seen, "") || slices.Contains(v.seen, gateway.Namespace)
		return entry.ControllerName == GatewayController && (isJudged && !isServing || !isJudged && (isSeen || !isNamed))
	})
	for _, p := range v.parents {
		i := slices.IndexFunc(parents, func(entry gatewayv1.RouteParentStatus) bool {
			return entry.ControllerName == GatewayController && sameParent(entry.ParentRef, p.ref)
		})
		if !isServing || i < 0 && len(parents) >= most {
			continue
		} else if i < 0 {
			i, parents = len(parents), append(parents, gatewayv1.RouteParentStatus{ParentRef: p.ref, ControllerName: GatewayController})
		}
		if isPolicy {
			p.accepted, p.resolved = v.accepted, v.resolved
		}
		p.accepted, p.partly = cmp.Or(p.accepted, ofPlan.accepted), cmp.Or(p.partly, ofPlan.partly)
		if !p.accepted.holds() {
			p.partly = verdict{}
		}
		c := o.conditionsAfter(parents[i].Conditions)
		c.affirm(accepted, p.accepted)
		c.affirm(resolvedRefs, p.resolved)
		c.flag(string(gatewayv1.RouteConditionPartiallyInvalid), p.partly)
		parents[i].Conditions = c.list
	}
	return parents
}

func observeBackendPolicy(o *Subject) *Status {
	return &Status{Ancestors: o.Value.(*gatewayv1.BackendTLSPolicy).Status.Ancestors}
}

func renderBackendPolicy(o *Subject, s *Standing) *Status {
	const most = 16
	var parents []gatewayv1.RouteParentStatus
	for _, entry := range observeBackendPolicy(o).Ancestors {
		parents = append(parents, gatewayv1.RouteParentStatus{ParentRef: entry.AncestorRef, ControllerName: entry.ControllerName, Conditions: entry.Conditions})
	}
	ancestors := []gatewayv1.PolicyAncestorStatus{}
	for _, entry := range o.renderParents(parents, s != nil, parentVerdict{}) {
		ancestors = append(ancestors, gatewayv1.PolicyAncestorStatus{AncestorRef: entry.ParentRef, ControllerName: entry.ControllerName, Conditions: entry.Conditions})
	}
	return &Status{Ancestors: ancestors[:min(len(ancestors), most)]}
}
