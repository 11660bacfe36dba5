package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// parentOfSet returns the Gateway that a ListenerSet names. It reports false for any other object.
func parentOfSet(o *Object) (kube.Ref, bool) {
	set, isSet := o.Value.(*gatewayv1.ListenerSet)
	if !isSet {
		return kube.Ref{}, false
	}
	named := set.Spec.ParentRef
	ref, ok := parentNamed(gatewayv1.ParentReference{Group: named.Group, Kind: named.Kind, Namespace: named.Namespace, Name: named.Name}, o.Namespace)
	return ref, ok && ref.Kind == kube.KindGateway
}

// listenersOf returns those of a Gateway or a ListenerSet.
func listenersOf(o *Object) (listeners []gatewayv1.Listener) {
	set, isSet := o.Value.(*gatewayv1.ListenerSet)
	if !isSet {
		return o.Value.(*gatewayv1.Gateway).Spec.Listeners
	}
	for _, entry := range set.Spec.Listeners {
		listeners = append(listeners, gatewayv1.Listener(entry))
	}
	return listeners
}

// addSet adds the listeners of a ListenerSet behind those that the Gateway has so far.
func (g *gateway) addSet(o *Object) {
	set := *g
	set.annotations = annotations{g.translator, o, exposure.InvalidGateway}
	v := g.subject(o).verdicts
	g.subject(o).parent, v.accepted = g.subject(g.object), g.vetSet(set.annotations)
	g.subject(g.object).verdicts.sets = append(g.subject(g.object).verdicts.sets, v)
	if !v.accepted.holds() {
		return
	}
	set.reportIgnoredOnSet()
	for i, spec := range listenersOf(o) {
		l := set.readListener(fmt.Sprintf("spec.listeners[%d]", i), spec)
		if l.served.VirtualHost != nil { // it is served, and has its ports, as a part of the Gateway
			l.served.VirtualHost.Origin = g.object.origin(o.String() + ": " + l.field)
			l.served.VirtualHost.Claimant = o.origin("")
		}
		v.listeners = append(v.listeners, l)
	}
	g.listeners = append(g.listeners, v.listeners...)
}

// reportIgnoredOnSet is for the annotations that vetSet has let by. A ListenerSet honours none.
func (a annotations) reportIgnoredOnSet() {
	for _, key := range slices.Sorted(maps.Keys(a.object.Value.GetAnnotations())) {
		if strings.HasPrefix(plainKey(key), nginx) || slices.Contains(Annotations(kube.KindGateway), plainKey(key)) {
			a.warn(a.origin(key), exposure.AnnotationIgnored, "this annotation has no effect on a ListenerSet", "put it on the Gateway or on the routes")
		}
	}
}

func (g *gateway) vetSet(set annotations) verdict {
	o, before := set.object, len(g.translator.spec.Problems)
	allowed := ptr.Deref(ptr.Deref(g.spec.AllowedListeners, gatewayv1.AllowedListeners{}).Namespaces, gatewayv1.ListenerNamespaces{})
	switch count := len(listenersOf(o)); {
	case !g.admitsNamespace(ptr.Deref(allowed.From, gatewayv1.NamespacesFromNone), allowed.Selector, g.object.Namespace, o.Namespace):
		return set.reject("spec.parentRef", string(gatewayv1.ListenerSetReasonNotAllowed),
			exposure.Mistakef("%s takes no listeners from this namespace", g.object).Cure("add it to the Gateway's allowedListeners"))
	case !g.sound(o) || !set.vetPlainObject():
		return verdict{string(gatewayv1.ListenerSetReasonInvalid), g.firstFaultSince(before)}
	case count == 0 || count > maxListeners || len(g.listeners)+count > maxAllListeners:
		return set.reject("spec.listeners", string(gatewayv1.ListenerSetReasonListenersNotValid), exposure.Mistakef("there are %d listeners", count).
			Cure("give from 1 to %d, and a Gateway up to %d in all", maxListeners, maxAllListeners))
	}
	if refused := cmp.Or(g.tooLarge[o], g.unknownRights(o), g.judgeSetHosts(o)); refused != nil {
		g.add(refused.Problem)
		return verdict{string(gatewayv1.ListenerSetReasonNotAllowed), Describe(refused.Problem)}
	}
	return verdict{}
}

// judgeSetHosts goes by the rights of both namespaces, so that no set can have its Gateway refused.
func (g *gateway) judgeSetHosts(o *Object) *refusal {
	for i, l := range listenersOf(o) {
		host, err := parseGatewayHost(string(ptr.Deref(l.Hostname, "")))
		if err != nil || l.Protocol == gatewayv1.TCPProtocolType || l.Protocol == gatewayv1.UDPProtocolType {
			continue
		}
		atOwnAddress := g.hasOwnAddress(g.at.Object)
		err = cmp.Or(g.rightsOf(o.Namespace).host(host, atOwnAddress && o.Namespace == g.object.Namespace), g.rightsOf(g.object.Namespace).host(host, atOwnAddress))
		if err != nil {
			return forbid(o.origin(fmt.Sprintf("spec.listeners[%d].hostname", i)), err)
		}
	}
	return nil
}

// setVerdict says whether a ListenerSet is accepted.
func (v *verdicts) setVerdict(gateway *verdicts, s *Standing) verdict {
	switch {
	case !v.accepted.holds():
		return v.accepted
	case !gateway.accepted.holds():
		return verdict{string(gatewayv1.ListenerSetReasonParentNotAccepted), "its Gateway is not accepted"}
	case !slices.ContainsFunc(v.listeners, func(l *gatewayListener) bool { return l.under(s).isValid() }):
		return verdict{string(gatewayv1.ListenerSetReasonListenersNotValid), "none of its listeners can be served"}
	}
	return verdict{}
}

func observeSet(o *Subject) *Status {
	if o.parent == nil {
		return nil
	}
	last := o.Value.(*gatewayv1.ListenerSet).Status
	status := &Status{Conditions: last.Conditions}
	for _, l := range last.Listeners {
		status.Listeners = append(status.Listeners, gatewayv1.ListenerStatus(l))
	}
	return status
}

// renderSet takes the Standing of the set's Gateway.
func renderSet(o *Subject, s *Standing) *Status {
	last := observeSet(o)
	c, status := o.conditionsAfter(last.Conditions), &Status{Listeners: []gatewayv1.ListenerStatus{}}
	if s == nil {
		c.markRemoved()
		status.Conditions = c.list
		return status
	}
	own, reached := o.verdicts.setVerdict(o.parent.verdicts, s), o.parent.reach(s)
	for _, l := range o.verdicts.listeners {
		status.Listeners = append(status.Listeners, o.renderListener(l.under(s), last.Listeners, reached, s))
	}
	if !reached.holds() {
		reached.reason = string(gatewayv1.ListenerSetReasonPending)
	}
	c.affirm(accepted, own)
	c.affirm(programmed, cmp.Or(own, reached))
	status.Conditions = c.list
	return status
}

// markRemoved is for an uninstall.
func (c *conditions) markRemoved() {
	for _, kind := range []string{accepted, programmed} {
		c.put(kind, metav1.ConditionUnknown, verdict{string(gatewayv1.GatewayReasonPending), "the appliance has been removed"})
	}
}
