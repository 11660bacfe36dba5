package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const httpPort, httpsPort = 80, 443

// ingress is the translation of one Ingress.
type ingress struct {
	annotations
	// refused is set if it must not be served. Its rules then answer 403.
	refused bool
	// nameless is set if it asked for a name that the node does not have.
	nameless bool

	certificates []exposure.Certificate
	secureHosts  []string
	// allHostsSecure is set by a tls entry with no hosts.
	allHostsSecure bool

	plainToo, redirect, onPod bool
	funnel, appCaps           []string
	scheme                    exposure.Scheme
	ca                        string
	caOK                      bool
}

func (t *translator) ingress(o *Object, ing *networkingv1.Ingress) {
	in := &ingress{annotations: annotations{t, o, exposure.InvalidIngress}}
	in.refused = !t.sound(o) || !in.vet() || !t.claimTags(in.origin(annotationTags), in.reason, in.text(annotationTags))
	in.readAnnotations()
	for i, entry := range ing.Spec.TLS {
		first := len(in.certificates)
		in.secureHosts = append(in.secureHosts, in.tlsEntry(i, entry)...)
		awaited := in.awaitsSecret(entry.SecretName)
		for j := first; j < len(in.certificates); j++ {
			in.certificates[j].Awaited = awaited
		}
	}
	in.nameHosts(ing)
	// As with the operator, the node's name is served over HTTPS unasked.
	in.certificates = append(in.certificates, exposure.Certificate{
		Origin: o.origin(""), Host: exposure.NodeHost, Implied: len(in.funnel) == 0 && (len(in.secureHosts) > 0 || !in.redirect),
	})
	if count := countRules(ing, len(in.secureHosts)); count > maxRules {
		in.report(o.origin("spec.rules"), in.reason, fmt.Sprintf("its paths and hosts make %d rules, past the limit of %d", count, maxRules), "split the Ingress")
		return
	}
	rules := in.rules(ing)
	t.suggestHostname(o.Namespace, o.Name, "ingress")
	for _, r := range rules {
		in.place(r)
	}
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
	hosts := slices.Clone(in.secureHosts)
	for _, rule := range ing.Spec.Rules {
		if host, err := exposure.ParseRuleHost(rule.Host); err == nil {
			hosts = append(hosts, host)
		}
	}
	for _, host := range hosts {
		in.at.part.Hosts = append(in.at.part.Hosts, exposure.NamedHost{Origin: in.object.origin(""), Host: host})
	}
}

// awaitsSecret reports whether a TLS Secret is absent, and cert-manager is asked to make it.
func (in *ingress) awaitsSecret(name string) bool {
	if name == "" || in.byRef[Ref{KindSecret, in.object.Namespace, name}] != nil {
		return false
	}
	return in.text("cert-manager.io/issuer") != "" || in.text("cert-manager.io/cluster-issuer") != "" ||
		strings.EqualFold(in.text("kubernetes.io/tls-acme"), "true")
}

func (in *ingress) readAnnotations() {
	in.plainToo = in.oneOf(annotationHTTPEndpoint, "enabled", "disabled") == "enabled"
	in.redirect = in.isTrue(annotationHTTPRedirect) && !in.plainToo
	in.allHostsSecure = in.oneOf(annotationAllowHTTP, "true", "false") == "false"
	in.onPod = in.isTrue(annotationInCluster)
	in.ca, in.caOK = in.backendCA()
	in.scheme, _ = schemeNamed(cmp.Or(
		in.oneOf(annotationBackendProtocol, "http", "h2c", "https"), in.oneOf(annotationNginxProtocol, "http", "https", "grpc", "grpcs")))
	var err error
	if in.appCaps, err = exposure.ParseAppCaps(in.text(annotationAppCaps)); err != nil {
		in.add(exposure.ProblemFrom(in.origin(annotationAppCaps), in.reason, err))
	}
	list, narrowed := in.lookup(annotationFunnelPaths)
	if !in.isTrue(annotationFunnel) {
		if narrowed {
			in.warn(in.origin(annotationFunnelPaths), exposure.AnnotationIgnored, "nothing is published", "set "+annotationFunnel+` to "true" as well`)
		}
		return
	} else if !narrowed {
		list = "/"
	}
	if in.funnel, err = exposure.ParsePrefixes(list); err != nil {
		in.add(exposure.ProblemFrom(in.origin(annotationFunnelPaths), in.reason, fmt.Errorf("nothing is published, because %w", err)))
	}
}

// upstream has no targets if the backend cannot be used, so its rule answers 503.
func (in *ingress) upstream(origin exposure.Origin, backend networkingv1.IngressBackend) exposure.Upstream {
	if in.refused || !in.caOK {
		return exposure.Upstream{}
	}
	u, err := in.resolve(origin, backend)
	if err != nil {
		in.add(exposure.ProblemFrom(origin, exposure.InvalidIngressBackend, err))
		return exposure.Upstream{}
	}
	return u
}

func (in *ingress) resolve(origin exposure.Origin, backend networkingv1.IngressBackend) (u exposure.Upstream, err error) {
	if backend.Service == nil || backend.Service.Name == "" {
		return u, errors.New("the backend is not a Service; set service.name and service.port")
	}
	ref := Ref{KindService, in.object.Namespace, backend.Service.Name}
	svc, err := in.backendService(origin, ref)
	if err != nil {
		return u, err
	}
	port, err := servicePort(svc, backend.Service.Port)
	if err != nil {
		return u, err
	}
	if u.Backend, err = in.targets(origin, ref, svc, port); err != nil {
		return u, err
	} else if len(u.Backend) == 0 {
		in.reportNoEndpoints(origin, svc, port)
	}
	if u.Scheme = cmp.Or(in.scheme, schemeOf(port)); in.ca != "" {
		u.Scheme = exposure.HTTPS // whoever names an authority expects TLS
	}
	if u.Scheme == exposure.HTTPS {
		u.CA = in.ca
		u.ServerName = cmp.Or(in.text(annotationBackendName), strings.TrimSuffix(svc.Spec.ExternalName, "."), ref.Name+"."+ref.Namespace+".svc")
	}
	return u, nil
}

// backendService takes a Service that no file defines for a bare name in DNS.
func (in *ingress) backendService(origin exposure.Origin, ref Ref) (*corev1.Service, error) {
	switch o := in.find(ref); {
	case o == nil && in.InCluster:
		return nil, fmt.Errorf("there is no Service %q; create it, or correct the name", ref.Name)
	case o == nil:
		in.noteElsewhere(origin, ref)
		return &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: ref.Name}}, nil
	case !in.sound(o):
		return nil, fmt.Errorf("the Service %q cannot be read; correct it", ref.Name)
	default:
		return o.Value.(*corev1.Service), nil
	}
}
