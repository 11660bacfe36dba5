package manifest

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

const httpPort, httpsPort = 80, 443

// ingress is the translation of one Ingress.
type ingress struct {
	annotations
	// refused is set if it must not be served. Its rules then answer 403.
	refused bool

	// name is set if the annotation names its node or Service. Its rules with no host are then for that name.
	name string

	// cutHost is the first TLS host as it was written, if it is served as cutTo.
	cutHost, cutTo string

	certificates []exposure.Certificate
	secureHosts  []string
	// allHostsSecure is set by a tls entry with no hosts.
	allHostsSecure bool

	// redirect is the operator's, which also makes the node's name a TLS host. nginxRedirect leaves hosts as they are.
	redirect, nginxRedirect bool
	plainToo, onPod         bool
	funnel, appCaps         []string
	viaClusterIP            bool
	policy                  *exposure.Policy
	nginxFilters
}

func (t *translator) ingress(o *Object) {
	in := &ingress{annotations: annotations{t, o, exposure.InvalidIngress}}
	t.at.Name.IsHost = true
	ing := in.asTheOperatorReads(t.withAliases(o))
	in.refused = !t.sound(o) || !in.vet() || !t.askForTags(in.origin(annotationTags), in.reason, in.text(annotationTags))
	in.readAnnotations()
	var enforced bool
	in.policy, enforced = in.readPolicy()
	in.refused = in.refused || !enforced
	for i, entry := range ing.Spec.TLS {
		first := len(in.certificates)
		in.secureHosts = append(in.secureHosts, in.tlsEntry(i, entry)...)
		awaited := in.awaitsSecret(entry.SecretName)
		for j := first; j < len(in.certificates); j++ {
			in.certificates[j].Awaited = awaited
		}
	}
	in.readHostname(ing)
	in.nameHosts(ing)
	if in.isTrue(annotationPassthrough) && !in.refused {
		in.refused = !in.mayPassThrough()
	}
	if in.isTrue(annotationPassthrough) && !in.refused {
		t.suggestName(o.Namespace, o.Name, "ingress")
		in.passThrough(ing)
		return
	}
	// As with the operator, the node's name is served over HTTPS unasked.
	in.certificates = append(in.certificates, exposure.Certificate{
		Origin: o.origin(""), Host: exposure.NodeHost, Implied: len(in.funnel) == 0 && (len(in.secureHosts) > 0 || !in.redirect),
	})
	rules := in.rules(ing)
	t.suggestName(o.Namespace, o.Name, "ingress")
	for _, r := range slices.Concat(in.appRootRules(rules), rules, in.wwwRules()) {
		in.listen(r)
	}
	in.guardHosts(rules)
	if len(rules) == 0 && !in.refused {
		in.report(o.origin("spec"), exposure.NoValidBackends, "the Ingress has no usable path and no default backend", "add one")
	}
	for _, cert := range in.certificates {
		// A refused Ingress needs its certificates to answer 403, but they yield to any other's.
		cert.Implied = cert.Implied || in.refused
		t.at.part.Certificates = append(t.at.part.Certificates, cert)
	}
}

// nameHosts keeps the Ingress's hosts from other objects' rules, even if it is refused or has no path for them.
func (in *ingress) nameHosts(ing *networkingv1.Ingress) {
	hosts := in.ownHosts()
	if in.cutHost != "" { // so that others which name it join this one's node
		hosts = append(hosts, in.cutHost)
	}
	for _, rule := range ing.Spec.Rules {
		if host, err := exposure.ParseRuleHost(rule.Host); err == nil {
			hosts = append(hosts, host)
		}
	}
	for _, host := range hosts {
		in.at.part.Hosts = append(in.at.part.Hosts, exposure.NamedHost{Origin: in.object.origin(""), Host: host, AliasOf: in.aliasOf(host)})
	}
}

// guardHosts asks for a client's certificate on all paths of the Ingress's hosts, as nginx does. If that cannot be, they are closed.
func (in *ingress) guardHosts(rules []ingressRule) {
	if in.text(annotationClientCA) == "" || isOff(cmp.Or(in.text(annotationClientVerify), "on")) {
		return
	}
	guard := exposure.Guard{Origin: in.origin(annotationClientCA), Match: exposure.Match{Kind: exposure.Prefix, Path: "/", First: true}}
	for p := range in.policy.Chain {
		if p.Certificate != nil && !in.refused {
			guard.Policy = p
		}
	}
	seen := map[string]bool{"": true}
	for _, r := range rules {
		if !seen[r.Host] {
			seen[r.Host], guard.Host = true, r.Host
			in.at.part.Guards = append(in.at.part.Guards, guard)
		}
	}
}

// ownHosts returns its TLS hosts and its name.
func (in *ingress) ownHosts() []string {
	hosts := slices.Clone(in.secureHosts)
	if in.name != "" {
		hosts = append(hosts, in.name)
	}
	return hosts
}

// awaitsSecret reports whether a TLS Secret is absent, and cert-manager is asked to make it.
func (in *ingress) awaitsSecret(name string) bool {
	if name == "" || in.byRef[in.secretRef(name)] != nil {
		return false
	}
	return in.text("cert-manager.io/issuer") != "" || in.text("cert-manager.io/cluster-issuer") != "" ||
		strings.EqualFold(in.text("kubernetes.io/tls-acme"), "true")
}

func (in *ingress) readAnnotations() {
	in.plainToo = in.oneOf(annotationHTTPEndpoint, "enabled", "disabled") == "enabled"
	in.redirect = in.isTrue(annotationHTTPRedirect) && !in.plainToo
	in.allHostsSecure = in.oneOf(annotationAllowHTTP, "true", "false") == "false"
	in.readNginxRedirect()
	in.onPod = in.isTrue(annotationInCluster)
	if in.onPod && in.NodePerObject {
		in.onPod = false
		in.warn(in.origin(annotationInCluster), exposure.AnnotationIgnored, "with --node-per-object, nothing is served on the pod's address",
			"call the backend's Service from inside the cluster")
	}
	in.appCaps, in.funnel = in.readAppCaps(), in.published(in.readFunnel())
	in.readFilters()
	in.reportAliases()
	in.reportServerSnippet()
	in.viaClusterIP = in.usesClusterIP(in.httpSettings)
}

// usesClusterIP reports whether the backends are dialled there, and not at their pods.
func (a annotations) usesClusterIP(s httpSettings) bool {
	uses := a.isTrue(annotationServiceUpstream) || a.isTrue(annotationNginxUpstream)
	if uses && (s.cookie.Name != "" || s.edits.HashBy != "") {
		a.warn(a.object.origin("metadata.annotations"), exposure.AnnotationIgnored, "with service-upstream, the ClusterIP chooses the pod, and no cookie or hash does",
			"keep one or the other")
	}
	return uses
}

func (a annotations) readAppCaps() []string {
	caps, err := exposure.ParseAppCaps(a.text(annotationAppCaps))
	if err != nil {
		a.add(exposure.ProblemFrom(a.origin(annotationAppCaps), a.reason, err))
	}
	return caps
}

func (in *ingress) readNginxRedirect() {
	asked := in.oneOf(annotationSSLRedirect, "true", "false")
	forced := in.isTrue(annotationForceSSLRedirect)
	forbidden := in.allHostsSecure // only allow-http has set it so far
	switch {
	case in.plainToo:
	case forced:
		in.nginxRedirect, in.allHostsSecure = true, true
	case asked == "false":
		// Without the flag, a TLS host's port 80 is closed, and an annotation for another controller does not open it.
		in.plainToo = in.HTTPRedirect && !in.redirect && !forbidden
	default:
		in.nginxRedirect = asked == "true" || in.HTTPRedirect && !forbidden
	}
}

// action is that of a rule whose path was written so, and whose cookie is to have cookiePath.
func (in *ingress) action(r exposure.Rule, written, cookiePath string, named networkingv1.IngressBackend) exposure.Action {
	if in.redirectTo.Location != "" && !in.isBroken {
		return in.redirectTo
	}
	return in.withCanary(in.proxy(r.Origin, cookiePath, named), r.Host, written, cookiePath)
}

// proxy has no backend if that cannot be used, so its rule answers 503.
func (in *ingress) proxy(origin exposure.Origin, path string, named networkingv1.IngressBackend) exposure.Proxy {
	if in.refused || in.isBroken {
		return exposure.Proxy{}
	}
	backend, err := in.resolve(origin, named, path)
	if err != nil {
		in.add(exposure.ProblemFrom(origin, exposure.InvalidIngressBackend, err))
		return exposure.Proxy{}
	}
	return exposure.ProxyTo(backend)
}

func (in *ingress) resolve(origin exposure.Origin, named networkingv1.IngressBackend, cookiePath string) (b exposure.Backend, err error) {
	if named.Service == nil || named.Service.Name == "" {
		return b, exposure.Mistakef("the backend is not a Service").Cure("set service.name and service.port")
	}
	ref := kube.Ref{Kind: kube.KindService, Namespace: in.object.Namespace, Name: named.Service.Name}
	svc, err := in.backendService(origin, ref, named.Service.Port.Name)
	if err != nil {
		return b, err
	}
	port, err := servicePort(svc, named.Service.Port)
	if err != nil {
		return b, err
	}
	if b.Pool, err = in.pool(origin, ref, svc, port, !in.viaClusterIP); err != nil {
		return b, err
	}
	in.checkEndpoints(origin, b.Pool, svc, port)
	b.Scheme = schemeOf(port)
	in.applyTo(&b, ref, port, strings.TrimSuffix(svc.Spec.ExternalName, "."), cookiePath)
	return b, nil
}

func observeIngress(o *Subject) *Status {
	balancer := newLoadBalancer()
	for _, e := range o.Value.(*networkingv1.Ingress).Status.LoadBalancer.Ingress {
		entry := corev1.LoadBalancerIngress{IP: e.IP, Hostname: e.Hostname}
		for _, p := range e.Ports {
			entry.Ports = append(entry.Ports, corev1.PortStatus(p))
		}
		balancer.Ingress = append(balancer.Ingress, entry)
	}
	return &Status{LoadBalancer: balancer}
}

func renderIngress(_ *Subject, s *Standing) *Status {
	if !s.live() {
		return &Status{LoadBalancer: newLoadBalancer()}
	}
	var entry corev1.LoadBalancerIngress
	for _, port := range s.Ports {
		entry.Ports = append(entry.Ports, corev1.PortStatus{Port: int32(port), Protocol: corev1.ProtocolTCP})
	}
	if s.Named { // otherwise the name leads to another object
		entry.Hostname = s.Hostname
	}
	return &Status{LoadBalancer: atEach(entry, s.addressesOf(corev1.IPv4Protocol, corev1.IPv6Protocol))}
}
