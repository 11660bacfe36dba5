package manifest

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// verdict says why a condition does not hold. The zero value is one that does.
type verdict struct{ reason, message string }

func (v verdict) holds() bool { return v.reason == "" }

// reject also reports the Problem.
func (a annotations) reject(field, reason string, err error) verdict {
	p := exposure.ProblemFrom(a.object.origin(field), a.reason, err)
	a.add(p)
	return verdict{reason, Describe(p)}
}

// verdicts are what a translation has found of one object of the Gateway API.
type verdicts struct {
	isOurs, isInsecure             bool
	accepted, programmed, resolved verdict
	listeners                      []*gatewayListener
	vips                           []exposure.VIP
	// parents are a route's Gateways, or a policy's.
	parents    []parentVerdict
	backendTLS exposure.BackendTLS
	// seen is GatewayOptions.Namespaces.
	seen []string
}

type parentVerdict struct {
	ref                        gatewayv1.ParentReference
	accepted, resolved, partly verdict
}

// GatewayStatus holds the fields that we write, of any kind of the Gateway API. A list that is set replaces the object's.
type GatewayStatus struct {
	Conditions        []metav1.Condition               `json:"conditions,omitzero"`
	SupportedFeatures []gatewayv1.SupportedFeature     `json:"supportedFeatures,omitzero"`
	Addresses         []gatewayv1.GatewayStatusAddress `json:"addresses,omitzero"`
	Listeners         []gatewayv1.ListenerStatus       `json:"listeners,omitzero"`
	Parents           []gatewayv1.RouteParentStatus    `json:"parents,omitzero"`
	Ancestors         []gatewayv1.PolicyAncestorStatus `json:"ancestors,omitzero"`
}

// GatewayStatus returns nil if the object's status is as it should be, or is not ours to write.
// Without a Standing, it takes away what we have written.
func (o *Object) GatewayStatus(s *Standing) *GatewayStatus {
	if o.verdicts == nil {
		return nil
	}
	var have, want GatewayStatus
	switch value := o.Value.(type) {
	case *gatewayv1.GatewayClass:
		if value.Spec.ControllerName == GatewayController && s != nil {
			have = GatewayStatus{Conditions: value.Status.Conditions, SupportedFeatures: value.Status.SupportedFeatures}
			want = renderClass(value)
		}
	case *gatewayv1.Gateway:
		if o.verdicts.isOurs {
			have = GatewayStatus{Conditions: value.Status.Conditions, Addresses: value.Status.Addresses, Listeners: value.Status.Listeners}
			want = o.renderGateway(value.Status, s)
		}
	case *gatewayv1.BackendTLSPolicy:
		have.Ancestors, want.Ancestors = value.Status.Ancestors, o.renderAncestors(value.Status.Ancestors, s != nil)
	case *gatewayv1.ReferenceGrant:
	default:
		have.Parents = parentsOf(o.Value)
		want.Parents = o.renderParents(have.Parents, s != nil, o.planVerdict(s))
	}
	if equality.Semantic.DeepEqual(have, want) {
		return nil
	}
	return &want
}

// conditions takes from the last ones their ages, and those that others have written.
type conditions struct {
	list       []metav1.Condition
	generation int64
}

func (o *Object) conditionsAfter(last []metav1.Condition) *conditions {
	return &conditions{slices.Clone(last), o.Value.GetGeneration()}
}

func (c *conditions) put(kind string, status metav1.ConditionStatus, v verdict) {
	meta.SetStatusCondition(&c.list, metav1.Condition{Type: kind, Status: status, Reason: v.reason, Message: v.message, ObservedGeneration: c.generation})
}

// affirm is for a condition whose reason, when it holds, is its own name.
func (c *conditions) affirm(kind string, v verdict) {
	if v.holds() {
		c.put(kind, metav1.ConditionTrue, verdict{reason: kind})
	} else {
		c.put(kind, metav1.ConditionFalse, v)
	}
}

// flag is for a condition that is present only while something is amiss.
func (c *conditions) flag(kind string, v verdict) {
	if v.holds() {
		meta.RemoveStatusCondition(&c.list, kind)
	} else {
		c.put(kind, metav1.ConditionTrue, v)
	}
}

const accepted, programmed, resolvedRefs = "Accepted", "Programmed", "ResolvedRefs"

// supportedFeatures are sorted. Each passes the conformance suite.
var supportedFeatures = []gatewayv1.FeatureName{
	"BackendTLSPolicy", "BackendTLSPolicySANValidation", "GRPCRoute", "GRPCRouteNamedRouteRule",
	"Gateway", "GatewayAddressEmpty", "GatewayBackendClientCertificate", "GatewayFrontendClientCertificateValidation",
	"GatewayFrontendClientCertificateValidationInsecureFallback", "GatewayHTTPListenerIsolation",
	"GatewayHTTPSListenerDetectMisdirectedRequests", "GatewayPort8080", "GatewayStaticAddresses",
	"HTTPRoute", "HTTPRoute303RedirectStatusCode", "HTTPRoute307RedirectStatusCode", "HTTPRoute308RedirectStatusCode",
	"HTTPRouteBackendProtocolH2C", "HTTPRouteBackendProtocolWebSocket", "HTTPRouteBackendRequestHeaderModification", "HTTPRouteBackendTimeout",
	"HTTPRouteCORS", "HTTPRouteDestinationPortMatching", "HTTPRouteHostRewrite", "HTTPRouteMethodMatching", "HTTPRouteNamedRouteRule",
	"HTTPRouteParentRefPort", "HTTPRoutePathRedirect", "HTTPRoutePathRewrite", "HTTPRoutePortRedirect", "HTTPRouteQueryParamMatching",
	"HTTPRouteRequestMirror", "HTTPRouteRequestMultipleMirrors", "HTTPRouteRequestPercentageMirror", "HTTPRouteRequestTimeout",
	"HTTPRouteResponseHeaderModification", "HTTPRouteSchemeRedirect",
	"ReferenceGrant", "TCPRoute", "TLSRoute", "TLSRouteModeMixed", "TLSRouteModeTerminate", "UDPRoute",
}

func renderClass(class *gatewayv1.GatewayClass) (status GatewayStatus) {
	var v verdict
	if class.Spec.ParametersRef != nil {
		v = verdict{string(gatewayv1.GatewayClassReasonInvalidParameters), "spec.parametersRef: no parameters are read; remove the field"}
	}
	c := &conditions{slices.Clone(class.Status.Conditions), class.Generation}
	c.affirm(accepted, v)
	status.Conditions = c.list
	for _, name := range supportedFeatures {
		status.SupportedFeatures = append(status.SupportedFeatures, gatewayv1.SupportedFeature{Name: name})
	}
	return status
}

func (l *gatewayListener) isValid() bool { return l.accepted.holds() && !l.isClosed }

func (o *Object) renderGateway(last gatewayv1.GatewayStatus, s *Standing) GatewayStatus {
	v, c := o.verdicts, o.conditionsAfter(last.Conditions)
	status := GatewayStatus{Addresses: []gatewayv1.GatewayStatusAddress{}, Listeners: []gatewayv1.ListenerStatus{}}
	if s == nil {
		for _, kind := range []string{accepted, programmed} {
			c.put(kind, metav1.ConditionUnknown, verdict{string(gatewayv1.GatewayReasonPending), "the appliance has been removed"})
		}
		status.Conditions = c.list
		return status
	}
	reached := o.reach(s)
	unaccepted, resolved := 0, v.resolved
	for _, l := range v.listeners {
		status.Listeners = append(status.Listeners, o.renderListener(l, last.Listeners, reached, s))
		if !l.accepted.holds() {
			unaccepted++
		}
		if !l.resolved.holds() {
			resolved = cmp.Or(resolved, verdict{string(gatewayv1.GatewayReasonListenersNotResolved), l.resolved.message})
		}
	}
	notValid := verdict{string(gatewayv1.GatewayReasonListenersNotValid), fmt.Sprintf("%d of its listeners are not accepted", unaccepted)}
	switch {
	case !v.accepted.holds() || unaccepted == 0:
		c.affirm(accepted, v.accepted)
	case unaccepted == len(v.listeners):
		c.affirm(accepted, notValid)
	default:
		c.put(accepted, metav1.ConditionTrue, notValid)
	}
	c.affirm(programmed, reached)
	c.affirm(resolvedRefs, resolved)
	var insecure verdict
	if v.isInsecure {
		insecure = verdict{string(gatewayv1.GatewayReasonConfigurationChanged), "clients without a valid certificate are served"}
	}
	c.flag(string(gatewayv1.GatewayConditionInsecureFrontendValidationMode), insecure)
	status.Conditions, status.Addresses = c.list, append(status.Addresses, v.addresses(s)...)
	return status
}

// reach says whether clients get to a Gateway.
func (o *Object) reach(s *Standing) verdict {
	v := o.verdicts
	switch {
	case !v.accepted.holds():
		return verdict{string(gatewayv1.GatewayReasonInvalid), v.accepted.message}
	case !v.programmed.holds():
		return v.programmed
	case !slices.ContainsFunc(v.listeners, (*gatewayListener).isValid):
		return verdict{string(gatewayv1.GatewayReasonInvalid), "none of its listeners can be served"}
	case s.live():
		return verdict{}
	case !s.Joined && s.Fault == nil:
		return verdict{string(gatewayv1.GatewayReasonPending), "the node is not logged in; see the pod's status"}
	case s.Fault != nil:
		return verdict{string(gatewayv1.GatewayReasonAddressNotAssigned), Describe(s.Fault.WithoutLoginURL())}
	}
	return verdict{string(gatewayv1.GatewayReasonPending), "no replica serves it yet"}
}

// addresses shows a plain one as soon as it is chosen, since replicas read the choice there.
func (v *verdicts) addresses(s *Standing) (shown []gatewayv1.GatewayStatusAddress) {
	var addrs []netip.Addr
	for _, vip := range v.vips {
		if vip.Addr.IsValid() {
			addrs = append(addrs, vip.Addr)
		}
	}
	for _, addr := range s.Addrs {
		if s.live() && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	for _, addr := range addrs {
		shown = append(shown, gatewayv1.GatewayStatusAddress{Type: new(gatewayv1.IPAddressType), Value: addr.String()})
	}
	if s.live() && s.Hostname != "" {
		shown = append(shown, gatewayv1.GatewayStatusAddress{Type: new(gatewayv1.HostnameAddressType), Value: s.Hostname})
	}
	const most = 16
	return shown[:min(len(shown), most)]
}

func (o *Object) renderListener(l *gatewayListener, all []gatewayv1.ListenerStatus, reached verdict, s *Standing) gatewayv1.ListenerStatus {
	c := o.conditionsAfter(nil)
	if i := slices.IndexFunc(all, func(last gatewayv1.ListenerStatus) bool { return last.Name == l.Name }); i >= 0 {
		c = o.conditionsAfter(all[i].Conditions)
	}
	isRelayed := l.served.Kind == exposure.KindTCP || l.served.Kind == exposure.KindUDP
	switch {
	case !l.isValid():
		reached = verdict{string(gatewayv1.ListenerReasonInvalid), cmp.Or(l.accepted.message, l.resolved.message)}
	case !reached.holds():
		reached.reason = string(gatewayv1.ListenerReasonPending)
	case !isRelayed && !slices.Contains(s.Ports, l.served.Port):
		reached = verdict{string(gatewayv1.ListenerReasonPending), "it has no certificate yet, or an older object has its port; see the Gateway's Events"}
	}
	c.affirm(accepted, l.accepted)
	c.affirm(programmed, reached)
	c.affirm(resolvedRefs, l.resolved)
	c.flag(string(gatewayv1.ListenerConditionConflicted), l.conflicted)
	status := gatewayv1.ListenerStatus{Name: l.Name, AttachedRoutes: l.attached, Conditions: c.list, SupportedKinds: []gatewayv1.RouteGroupKind{}}
	for _, kind := range l.kinds {
		status.SupportedKinds = append(status.SupportedKinds, gatewayv1.RouteGroupKind{Group: new(gatewayv1.Group(gatewayv1.GroupName)), Kind: gatewayv1.Kind(kind.Info().Name)})
	}
	return status
}

func parentsOf(value metav1.Object) []gatewayv1.RouteParentStatus {
	switch r := value.(type) {
	case *gatewayv1.HTTPRoute:
		return r.Status.Parents
	case *gatewayv1.GRPCRoute:
		return r.Status.Parents
	case *gatewayv1.TLSRoute:
		return r.Status.Parents
	case *gatewayv1.TCPRoute:
		return r.Status.Parents
	case *gatewayv1.UDPRoute:
		return r.Status.Parents
	}
	return nil
}

func sameParent(a, b gatewayv1.ParentReference) bool {
	return a.Name == b.Name && ptr.Equal(a.Namespace, b.Namespace) && ptr.Equal(a.SectionName, b.SectionName) && ptr.Equal(a.Port, b.Port)
}

// planVerdict is what only the Plan knows of a route: whether its tags refuse it, or a guard all or some of it.
func (o *Object) planVerdict(s *Standing) parentVerdict {
	if s == nil || s.Fault == nil {
		return parentVerdict{}
	}
	why := verdict{string(gatewayv1.RouteReasonUnsupportedValue), Describe(*s.Fault)}
	switch {
	case s.Fault.Reason == exposure.TagsDiffer, s.Fault.Reason == exposure.Guarded && o.Kind == kube.KindTLSRoute:
		return parentVerdict{accepted: why}
	case s.Fault.Reason == exposure.Guarded:
		return parentVerdict{partly: why}
	}
	return parentVerdict{}
}

// renderParents keeps other controllers' entries, and those that another appliance has written for a Gateway that we do not see.
func (o *Object) renderParents(last []gatewayv1.RouteParentStatus, isServing bool, ofPlan parentVerdict) []gatewayv1.RouteParentStatus {
	const most = 32
	v, isPolicy := o.verdicts, o.Kind == kube.KindBackendTLSPolicy
	parents := slices.DeleteFunc(append([]gatewayv1.RouteParentStatus{}, last...), func(entry gatewayv1.RouteParentStatus) bool {
		gateway, _ := gatewayNamed(entry.ParentRef, o.Namespace)
		isJudged := slices.ContainsFunc(v.parents, func(p parentVerdict) bool { return sameParent(p.ref, entry.ParentRef) })
		isNamed := isPolicy || slices.ContainsFunc(routeOf(o).parents, func(ref gatewayv1.ParentReference) bool { return sameParent(ref, entry.ParentRef) })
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

func (o *Object) renderAncestors(last []gatewayv1.PolicyAncestorStatus, isServing bool) []gatewayv1.PolicyAncestorStatus {
	const most = 16
	var parents []gatewayv1.RouteParentStatus
	for _, entry := range last {
		parents = append(parents, gatewayv1.RouteParentStatus{ParentRef: entry.AncestorRef, ControllerName: entry.ControllerName, Conditions: entry.Conditions})
	}
	ancestors := []gatewayv1.PolicyAncestorStatus{}
	for _, entry := range o.renderParents(parents, isServing, parentVerdict{}) {
		ancestors = append(ancestors, gatewayv1.PolicyAncestorStatus{AncestorRef: entry.ParentRef, ControllerName: entry.ControllerName, Conditions: entry.Conditions})
	}
	return ancestors[:min(len(ancestors), most)]
}
