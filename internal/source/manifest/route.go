package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"
	"tailscale.com/util/mak"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// route is what the five kinds have in common. It has no object for any other kind.
type route struct {
	object    *Object
	parents   []gatewayv1.ParentReference
	statuses  []gatewayv1.RouteParentStatus
	hostnames []gatewayv1.Hostname
	// backends is for those that carry streams.
	backends []gatewayv1.BackendRef
}

func routeOf(o *Object) (r route) {
	switch value := o.Value.(type) {
	case *gatewayv1.HTTPRoute:
		r = route{object: o, statuses: value.Status.Parents, parents: value.Spec.ParentRefs, hostnames: value.Spec.Hostnames}
	case *gatewayv1.GRPCRoute:
		r = route{object: o, statuses: value.Status.Parents, parents: value.Spec.ParentRefs, hostnames: value.Spec.Hostnames}
	case *gatewayv1.TLSRoute:
		r = route{object: o, statuses: value.Status.Parents, parents: value.Spec.ParentRefs, hostnames: value.Spec.Hostnames}
		for _, rule := range value.Spec.Rules {
			r.backends = append(r.backends, rule.BackendRefs...)
		}
	case *gatewayv1.TCPRoute:
		r = route{object: o, statuses: value.Status.Parents, parents: value.Spec.ParentRefs}
		for _, rule := range value.Spec.Rules {
			r.backends = append(r.backends, rule.BackendRefs...)
		}
	case *gatewayv1.UDPRoute:
		r = route{object: o, statuses: value.Status.Parents, parents: value.Spec.ParentRefs}
		for _, rule := range value.Spec.Rules {
			r.backends = append(r.backends, rule.BackendRefs...)
		}
	}
	return r
}

// attachment is the translation of one route for one Gateway.
type attachment struct {
	annotations
	route
	gateway *gateway
	hosts   []string
	// rules and stream have no host yet.
	rules  []exposure.Rule
	stream exposure.Stream
	// refused makes its rules answer 403. invalid is about a rule, and counts in invalidRules.
	refused, invalid, resolved verdict
	invalidRules, allRules     int
	viaClusterIP               bool
	settings                   httpSettings
	// wantsBackendTLS is a BackendTLSPolicy of a stream's backend, if there is one.
	wantsBackendTLS *Object
	// lostTo holds the listeners on which an older route of the other kind has its host.
	lostTo []*gatewayListener
	// reported holds the Problems of notEnforced.
	reported []exposure.Problem
}

func (g *gateway) attach(r route) {
	o := r.object
	a := &attachment{annotations: annotations{g.translator, o, exposure.InvalidRoute}, route: r, gateway: g}
	if namespaces := a.readSharesWith(); namespaces != nil {
		mak.Set(&g.at.RoutesShareWith, o.String(), namespaces)
	}
	if len(g.subject(o).verdicts.parents) == 0 {
		g.noteExposed(o, string(o.Kind))
	}
	firstProblem, firstTags := len(a.spec.Problems), len(a.at.Tags)
	if refused := g.tooLarge[o]; refused != nil {
		a.leaveOut(refused, firstProblem)
		return
	}
	a.read()
	parents, asked := a.findListeners()
	if refused := a.judgeRoute(asked); refused != nil {
		a.at.Tags = a.at.Tags[:firstTags]
		a.leaveOut(refused, firstProblem)
		return
	}
	var taken []*gatewayListener
	for _, parent := range parents {
		listeners := parent.listeners
		v := parentVerdict{ref: parent.ref, accepted: cmp.Or(parent.accepted, a.refused), resolved: a.resolved, partly: a.invalid}
		if a.invalidRules > 0 && a.invalidRules == a.allRules {
			v.accepted = cmp.Or(v.accepted, a.invalid)
		}
		var refusals []verdict
		for _, l := range listeners {
			refusal := a.refusalOn(l)
			if !refusal.holds() {
				refusals = append(refusals, refusal)
			}
			if !slices.Contains(taken, l) {
				taken = append(taken, l)
				a.serveOn(l, v.accepted.holds() && refusal.holds(), !refusal.holds())
			}
		}
		if len(refusals) > 0 && len(refusals) == len(listeners) {
			v.accepted = refusals[0]
		} else if len(refusals) > 0 {
			v.partly = refusals[0]
		}
		g.subject(o).verdicts.parents = append(g.subject(o).verdicts.parents, v)
	}
	if len(taken) == 0 {
		a.keepUnattached()
	}
	a.guardLostPlaces()
}

// parentListeners are those that one of a route's parentRefs gets.
type parentListeners struct {
	ref       gatewayv1.ParentReference
	listeners []*gatewayListener
	accepted  verdict
}

func (a *attachment) findListeners() (parents []parentListeners, all []*gatewayListener) {
	for i, parent := range a.parents {
		if a.isThisGateway(parent) {
			listeners, accepted := a.listenersFor(fmt.Sprintf("spec.parentRefs[%d]", i), parent)
			parents, all = append(parents, parentListeners{parent, listeners, accepted}), append(all, listeners...)
		}
	}
	return parents, all
}

func (a *attachment) isThisGateway(parent gatewayv1.ParentReference) bool {
	ref, ok := a.gatewayNamed(parent, a.route.object.Namespace)
	return ok && ref == a.gateway.object.Ref
}

// leaveOut gives the route no place on the Gateway. Its Problem goes before the route's others, since status shows the first.
func (a *attachment) leaveOut(why *refusal, firstProblem int) {
	a.spec.Problems = slices.Insert(a.spec.Problems, firstProblem, why.Problem)
	a.closeRoute()
	v := a.subject(a.route.object).verdicts
	for _, parent := range a.parents {
		if a.isThisGateway(parent) {
			v.parents = append(v.parents, parentVerdict{ref: parent, accepted: why.verdict(), resolved: a.resolved, isForbidden: why.isForbidden})
		}
	}
}

func (a *attachment) read() {
	o := a.route.object
	before := len(a.spec.Problems)
	safe := a.sound(o) && a.vet()
	policy, isEnforced := a.readPolicy()
	isEnforced = isEnforced && a.vetLoginSettings()
	policy, safe = policy.Inside(a.gatewayPolicy()), safe && isEnforced
	safe = safe && a.joinsUnderTags()
	for i, written := range a.hostnames {
		host, err := exposure.ParseRuleHost(string(written))
		if err != nil {
			a.add(exposure.ProblemFrom(o.origin(fmt.Sprintf("spec.hostnames[%d]", i)), a.reason, err))
			safe = false
		} else if !slices.Contains(a.hosts, host) {
			a.hosts = append(a.hosts, host)
		}
	}
	isHTTP := o.Kind == kube.KindHTTPRoute || o.Kind == kube.KindGRPCRoute
	if isHTTP {
		a.settings = a.readHTTPSettings().inside(a.gateway.settings)
	} else {
		safe = safe && a.readStreamSources(policy)
	}
	a.viaClusterIP = a.usesClusterIP(a.settings)
	if !safe {
		a.refused = verdict{string(gatewayv1.RouteReasonUnsupportedValue), a.firstFaultSince(before)}
	}
	a.checkRestrictions()
	if isHTTP {
		a.readRules(policy)
	} else {
		a.readStream()
	}
}

// gatewayPolicy returns the one that the route lies within. The Gateway's own namespace may
// spare a route the login, as the route to the authentication service itself needs.
func (a *attachment) gatewayPolicy() *exposure.Policy {
	policy := a.gateway.policy
	if policy == nil || policy.Forward == nil || !a.asksToBeSpared() {
		return policy
	}
	if a.route.object.Namespace != a.gateway.object.Namespace {
		a.warn(a.origin(annotationGatewayAuth), exposure.AnnotationIgnored, "only a route of the Gateway's own namespace can be spared its login",
			"move the route there, or remove the annotation")
		return policy
	}
	spared := *policy
	spared.Forward = nil
	spared.AnyOne = spared.AnyOne && spared.Basic != nil // source ranges that are left alone must hold
	return &spared
}

// readStreamSources reports whether the policy can be enforced without seeing requests.
func (a *attachment) readStreamSources(policy *exposure.Policy) bool {
	allowed, isEnforced := a.sourcesOfStream(policy)
	switch {
	case !isEnforced:
		a.report(a.route.object.origin(""), exposure.AccessControlNotEnforced, "its Gateway has a policy that holds only for requests, so the route is not served",
			"give it a Gateway of its own, and restrict that by its sources or in the tailnet's policy")
		return false
	case allowed != nil && len(allowed) == 0:
		return a.refuse(annotationAllowlist, exposure.Mistakef("its Gateway allows none of these sources").Cure("give the two lists a range in common"))
	}
	a.stream.Allow = allowed
	return true
}

func (a *attachment) readStream() {
	o := a.route.object
	a.stream.Origin = o.origin("spec.rules")
	if o.Kind != kube.KindUDPRoute {
		a.stream.ProxyProtocol = exposure.ProxyProtocol(a.oneOf(annotationProxyProtocol, string(exposure.ProxyV1), string(exposure.ProxyV2)))
	}
	for _, named := range a.backends {
		backend := a.backend("spec.rules", named.BackendObjectReference)
		a.stream.Backends = addWeighted(a.stream.Backends, exposure.Backend{Pool: backend.Pool}, named.Weight)
	}
	if len(a.stream.Backends) == 0 {
		a.stream.Backends = []exposure.Backend{{}}
	}
}

func addWeighted(backends []exposure.Backend, b exposure.Backend, weight *int32) []exposure.Backend {
	if ptr.Deref(weight, 1) <= 0 {
		return backends
	}
	b.Weight = uint32(ptr.Deref(weight, 1))
	return append(backends, b)
}

// listenersFor says, if there are none, how far the best one came.
func (a *attachment) listenersFor(field string, parent gatewayv1.ParentReference) ([]*gatewayListener, verdict) {
	listeners := slices.Clone(a.gateway.listeners)
	owner, _ := parentNamed(parent, a.route.object.Namespace)
	for _, step := range []struct {
		keeps         func(*gatewayListener) bool
		reason        gatewayv1.RouteConditionReason
		message, cure string
	}{{
		func(l *gatewayListener) bool {
			return l.owner.Ref == owner && ptr.Deref(parent.SectionName, l.Name) == l.Name && ptr.Deref(parent.Port, l.Port) == l.Port
		},
		gatewayv1.RouteReasonNoMatchingParent, "has that name and port", "correct sectionName or port",
	}, {
		func(l *gatewayListener) bool { return a.gateway.allows(l, a.route.object) },
		gatewayv1.RouteReasonNotAllowedByListeners, "takes this kind from this namespace", "see the listener's protocol and allowedRoutes",
	}, {
		func(l *gatewayListener) bool { return len(a.hostsOn(l)) > 0 },
		gatewayv1.RouteReasonNoMatchingListenerHostname, "has one of its hostnames", "give the two a host in common",
	}, {
		a.contendFor,
		gatewayv1.RouteReasonNotAllowedByListeners, "can take it, since an HTTPRoute and a GRPCRoute cannot share a host, and the other is older",
		"give each its own hostname, or make both HTTPRoutes",
	}} {
		listeners = slices.DeleteFunc(listeners, func(l *gatewayListener) bool { return !step.keeps(l) })
		if len(listeners) == 0 {
			return nil, a.reject(field, string(step.reason), exposure.Mistakef("no listener of %s %s", owner, step.message).Cure("%s", step.cure))
		}
	}
	return listeners, verdict{}
}

// contendFor reports whether the route gets a listener, and notes one that it loses.
func (a *attachment) contendFor(l *gatewayListener) bool {
	isLost := a.meetsOtherKind(l)
	if isLost && !slices.Contains(a.lostTo, l) {
		a.lostTo = append(a.lostTo, l)
	}
	return !isLost
}

// meetsOtherKind reports whether the listener has a route of the same namespace and host, and of the other kind for requests.
func (a *attachment) meetsOtherKind(l *gatewayListener) bool {
	o := a.route.object
	return slices.ContainsFunc(a.hostsOn(l), func(host string) bool {
		kind := l.routeKinds[hostInNamespace{o.Namespace, host}]
		return kind != "" && kind != o.Kind
	})
}

// hostsOn returns those that the route and the listener have in common. "" is any.
func (a *attachment) hostsOn(l *gatewayListener) (hosts []string) {
	own := l.served.VirtualHost.Host
	if len(a.hostnames) == 0 {
		return []string{own}
	}
	for _, host := range a.hosts {
		if exposure.Covers(own, host) {
			hosts = append(hosts, host)
		} else if exposure.Covers(host, own) {
			hosts = append(hosts, own)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(hosts)))
}

// serveOn gives a refused route its place too, so that no other route gets its callers.
func (a *attachment) serveOn(l *gatewayListener, counts, isRefused bool) {
	if counts {
		l.attached++
	}
	stream := a.stream
	if isRefused {
		stream.Backends = []exposure.Backend{{}}
	}
	switch l.served.Kind {
	case exposure.KindTCP, exposure.KindUDP:
		// Between the namespaces of a cluster, the holder keeps the port.
		i := slices.IndexFunc(l.served.Streams, func(s exposure.Stream) bool {
			return !a.fencesNamespaces() || s.Origin.Namespace() == stream.Origin.Namespace()
		})
		if i >= 0 {
			a.warn(a.stream.Origin, exposure.PortConflict, fmt.Sprintf("port %d is already taken by %s", l.Port, l.served.Streams[i].Origin.Whole()), "give each listener one route")
			return
		}
		l.served.Streams = append(l.served.Streams, stream)
	case exposure.KindTLS:
		stream.TerminateTLS = !l.served.VirtualHost.Passthrough
		for _, stream.Host = range a.hostsOn(l) {
			l.served.Streams = append(l.served.Streams, stream)
		}
	default:
		if l.served.Rules == nil && len(a.rules) > 0 { // a fair share of the routes saves most of the copying
			l.served.Rules = make([]exposure.Rule, 0, len(a.gateways.routes[a.gateway.object.Ref])/len(a.gateway.listeners))
		}
		for _, host := range a.hostsOn(l) {
			if counts && host != "" {
				mak.Set(&l.routeKinds, hostInNamespace{a.route.object.Namespace, host}, a.route.object.Kind)
			}
			for _, r := range a.rules {
				r.Host = host
				if isRefused {
					r.Action = exposure.Deny{}
				}
				if l.served.Kind == exposure.KindHTTP {
					r.Reach.Funnel = nil
				}
				l.served.Rules = append(l.served.Rules, r)
			}
		}
	}
}

// backend returns one with no Pool if named cannot be used.
func (a *attachment) backend(field string, named gatewayv1.BackendObjectReference) (b exposure.Backend) {
	o := a.route.object
	fail := func(reason gatewayv1.RouteConditionReason, err error) exposure.Backend {
		a.resolved = cmp.Or(a.resolved, a.reject(field, string(reason), err))
		return exposure.Backend{}
	}
	ref := refTo(kube.KindService, o, named.Namespace, named.Name)
	if ptr.Deref(named.Group, "") != "" || ptr.Deref(named.Kind, "Service") != "Service" {
		return fail(gatewayv1.RouteReasonInvalidKind, exposure.Mistakef("the backend %.100q is not a Service", named.Name).Cure("name one, of the core group"))
	} else if !a.permits(o, ref) {
		return fail(gatewayv1.RouteReasonRefNotPermitted, notPermitted(o, ref))
	}
	svc, err := a.backendService(o.origin(field), ref, "")
	if err != nil {
		return fail(gatewayv1.RouteReasonBackendNotFound, err)
	}
	port, err := routePort(svc, o.Kind, ptr.Deref(named.Port, 0))
	if err == nil {
		b.Pool, err = a.pool(o.origin(field), ref, svc, port, !a.viaClusterIP)
	}
	if err != nil {
		return fail(gatewayv1.RouteReasonBackendNotFound, err)
	}
	a.checkEndpoints(o.origin(field), b.Pool, svc, port)
	policy := a.gateway.backendPolicy(ref, port.Name)
	if o.Kind != kube.KindHTTPRoute && o.Kind != kube.KindGRPCRoute {
		a.wantsBackendTLS = cmp.Or(a.wantsBackendTLS, policy)
		return b
	}
	protocol := ptr.Deref(port.AppProtocol, "")
	var isKnown bool
	b.Scheme, isKnown = schemeNamed(protocol)
	settings := a.settings
	settings.tls.Client = cmp.Or(settings.tls.Client, a.gateway.clientPair)
	switch {
	case settings.isBroken, policy != nil && a.subject(policy).verdicts.backendTLS.ServerName == "":
		return exposure.Backend{}
	case policy != nil:
		settings.scheme, settings.tls = exposure.HTTPS, joinBackendTLS(settings.tls, a.subject(policy).verdicts.backendTLS)
	case !isKnown && settings.scheme == "" && protocol != "" && !strings.EqualFold(protocol, "tcp"):
		return fail(gatewayv1.RouteReasonUnsupportedProtocol, exposure.Mistakef("the Service %q has the appProtocol %.60q", svc.Name, protocol).
			Cure("write http, https, kubernetes.io/h2c or kubernetes.io/ws, or remove it"))
	case o.Kind == kube.KindGRPCRoute && b.Scheme != exposure.HTTPS:
		b.Scheme = exposure.H2C
	}
	b.Scheme = cmp.Or(b.Scheme, exposure.HTTP)
	settings.applyTo(&b, ref, port, "", "/")
	return b
}

func routePort(svc *corev1.Service, kind kube.Kind, number int32) (corev1.ServicePort, error) {
	want := corev1.ServicePort{Protocol: corev1.ProtocolTCP, Port: number}
	if kind == kube.KindUDPRoute {
		want.Protocol = corev1.ProtocolUDP
	}
	if i := slices.IndexFunc(svc.Spec.Ports, func(p corev1.ServicePort) bool { return p.Port == number && protocolOf(p) == want.Protocol }); i >= 0 {
		return svc.Spec.Ports[i], nil
	} else if len(svc.Spec.Ports) == 0 && number != 0 {
		return want, nil
	}
	return want, exposure.Mistakef("the Service %q has no %s port %d", svc.Name, want.Protocol, number).Cure("name one of its ports by number")
}
