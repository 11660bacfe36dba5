package manifest

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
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
	// isJudged is set for a policy once it has been read.
	isJudged, isInsecure           bool
	accepted, programmed, resolved verdict
	listeners                      []*gatewayListener
	// sets are those of a Gateway's ListenerSets.
	sets []*verdicts
	// parents are a route's Gateways, or a policy's.
	parents    []parentVerdict
	backendTLS exposure.BackendTLS
	// These two are GatewayOptions.Namespaces and MakesServices.
	seen        []string
	hasServices bool
}

type parentVerdict struct {
	ref                        gatewayv1.ParentReference
	accepted, resolved, partly verdict
	// isForbidden is set if the admin's settings refuse the route.
	isForbidden bool
}

// conditions takes from the last ones their ages, and those that others have written.
type conditions struct {
	list       []metav1.Condition
	generation int64
}

func (o *Subject) conditionsAfter(last []metav1.Condition) *conditions {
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
	"GatewayHTTPSListenerDetectMisdirectedRequests", "GatewayInfrastructure", "GatewayPort8080", "GatewayStaticAddresses",
	"HTTPRoute", "HTTPRoute303RedirectStatusCode", "HTTPRoute307RedirectStatusCode", "HTTPRoute308RedirectStatusCode",
	"HTTPRouteBackendProtocolH2C", "HTTPRouteBackendProtocolWebSocket", "HTTPRouteBackendRequestHeaderModification", "HTTPRouteBackendTimeout",
	"HTTPRouteCORS", "HTTPRouteDestinationPortMatching", "HTTPRouteHostRewrite", "HTTPRouteMethodMatching", "HTTPRouteNamedRouteRule",
	"HTTPRouteParentRefPort", "HTTPRoutePathRedirect", "HTTPRoutePathRewrite", "HTTPRoutePortRedirect", "HTTPRouteQueryParamMatching",
	"HTTPRouteRequestMirror", "HTTPRouteRequestMultipleMirrors", "HTTPRouteRequestPercentageMirror", "HTTPRouteRequestTimeout",
	"HTTPRouteResponseHeaderModification", "HTTPRouteRetry", "HTTPRouteRetryBackendTimeout", "HTTPRouteRetryConnectionError",
	"HTTPRouteSchemeRedirect", "ListenerSet", "ReferenceGrant", "TCPRoute", "TLSRoute", "TLSRouteModeMixed", "TLSRouteModeTerminate", "UDPRoute",
}

func observeClass(o *Subject) *Status {
	class := o.Value.(*gatewayv1.GatewayClass)
	if class.Spec.ControllerName != GatewayController {
		return nil
	}
	return &Status{Conditions: class.Status.Conditions, SupportedFeatures: class.Status.SupportedFeatures}
}

// renderClass leaves the status of a class as it is at an uninstall, since other appliances may serve it.
func renderClass(o *Subject, s *Standing) *Status {
	if s == nil {
		return observeClass(o)
	}
	class, status := o.Value.(*gatewayv1.GatewayClass), new(Status)
	var v verdict
	if class.Spec.ParametersRef != nil {
		v = verdict{string(gatewayv1.GatewayClassReasonInvalidParameters), "spec.parametersRef: they are another controller's, and none are read; remove spec.parametersRef"}
	}
	c := o.conditionsAfter(class.Status.Conditions)
	c.affirm(accepted, v)
	status.Conditions = c.list
	for _, name := range supportedFeatures {
		if name != "GatewayInfrastructure" || o.verdicts.hasServices {
			status.SupportedFeatures = append(status.SupportedFeatures, gatewayv1.SupportedFeature{Name: name})
		}
	}
	return status
}

func (l *gatewayListener) isValid() bool { return l.accepted.holds() && !l.isClosed }

// under returns the listener as the Plan has left it. Only Compile knows whether a supplied certificate covers its hosts.
func (l *gatewayListener) under(s *Standing) *gatewayListener {
	if !l.isUncertified(s) || !l.served.VirtualHost.TakesSupplied {
		return l
	}
	closed := *l
	closed.isClosed = true
	closed.resolved = cmp.Or(l.resolved, verdict{
		string(gatewayv1.ListenerReasonInvalidCertificateRef),
		"it has no certificateRefs, and no certificate of --domain, --tls-cert or --default-tls-secret covers its hosts yet",
	})
	return &closed
}

func (l *gatewayListener) isUncertified(s *Standing) bool {
	return l.served.VirtualHost != nil && slices.Contains(s.Uncertified, l.served.VirtualHost.Origin)
}

func observeGateway(o *Subject) *Status {
	if !o.Exposed {
		return nil
	}
	last := o.Value.(*gatewayv1.Gateway).Status
	return &Status{Conditions: last.Conditions, Addresses: last.Addresses, Listeners: last.Listeners, AttachedListenerSets: last.AttachedListenerSets}
}

func renderGateway(o *Subject, s *Standing) *Status {
	last := o.Value.(*gatewayv1.Gateway).Status
	v, c := o.verdicts, o.conditionsAfter(last.Conditions)
	status := &Status{Addresses: []gatewayv1.GatewayStatusAddress{}, Listeners: []gatewayv1.ListenerStatus{}}
	if s == nil {
		c.markRemoved()
		status.Conditions = c.list
		return status
	}
	reached := o.reach(s)
	unaccepted, resolved := 0, v.resolved
	for _, l := range v.listeners {
		l = l.under(s)
		status.Listeners = append(status.Listeners, o.renderListener(l, last.Listeners, reached, s))
		if !l.accepted.holds() {
			unaccepted++
		}
		if !l.resolved.holds() {
			resolved = cmp.Or(resolved, verdict{string(gatewayv1.GatewayReasonListenersNotResolved), l.resolved.message})
		}
	}
	status.AttachedListenerSets = new(int32)
	for _, set := range v.sets {
		if set.setVerdict(v, s).holds() {
			*status.AttachedListenerSets++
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
	status.Conditions, status.Addresses = c.list, append(status.Addresses, shownAddresses(s)...)
	return status
}

// reach says whether clients get to a Gateway.
func (o *Subject) reach(s *Standing) verdict {
	v := o.verdicts
	switch {
	case !v.accepted.holds():
		return verdict{string(gatewayv1.GatewayReasonInvalid), v.accepted.message}
	case !v.programmed.holds():
		return v.programmed
	case s.Fault != nil && len(s.Assigned) == 0 && namesAddress(o.Value.(*gatewayv1.Gateway)):
		return verdict{string(gatewayv1.GatewayReasonAddressNotUsable), Describe(*s.Fault)}
	case !slices.ContainsFunc(v.listeners, func(l *gatewayListener) bool { return l.under(s).isValid() }):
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

// shownAddresses shows a plain one as soon as it is chosen, since replicas read the choice there.
func shownAddresses(s *Standing) (shown []gatewayv1.GatewayStatusAddress) {
	var addrs []netip.Addr
	for _, vip := range s.Assigned {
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

func (o *Subject) renderListener(l *gatewayListener, all []gatewayv1.ListenerStatus, reached verdict, s *Standing) gatewayv1.ListenerStatus {
	c := o.conditionsAfter(nil)
	if i := slices.IndexFunc(all, func(last gatewayv1.ListenerStatus) bool { return last.Name == l.Name }); i >= 0 {
		c = o.conditionsAfter(all[i].Conditions)
	}
	isRelayed := l.served.Kind == exposure.KindTCP || l.served.Kind == exposure.KindUDP
	switch {
	case !l.conflicted.holds():
		reached = l.conflicted
	case !l.isValid():
		reached = verdict{string(gatewayv1.ListenerReasonInvalid), cmp.Or(l.accepted.message, l.resolved.message)}
	case !reached.holds():
		reached.reason = string(gatewayv1.ListenerReasonPending)
	case l.isUncertified(s), !isRelayed && !slices.Contains(s.Ports, l.served.Port):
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
