package manifest

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

const (
	annotationCanary        = nginx + "canary"
	annotationCanaryHeader  = nginx + "canary-by-header"
	annotationCanaryValue   = nginx + "canary-by-header-value"
	annotationCanaryPattern = nginx + "canary-by-header-pattern"
	annotationCanaryCookie  = nginx + "canary-by-cookie"
	annotationCanaryWeight  = nginx + "canary-weight"
	annotationCanaryTotal   = nginx + "canary-weight-total"
)

var canaryAnnotations = []string{
	annotationCanary, annotationCanaryHeader, annotationCanaryValue, annotationCanaryPattern, annotationCanaryCookie, annotationCanaryWeight, annotationCanaryTotal,
}

func isCanary(o *Object) bool {
	value, _ := annotation(o.Value, annotationCanary)
	return o.Kind == kube.KindIngress && strings.EqualFold(value, "true")
}

// canaryKey is a path of an Ingress. A canary joins only one of its own namespace.
type canaryKey struct{ namespace, host, path string }

// canary is one path of a canary Ingress.
type canary struct {
	annotations
	exposure.Canary
	field   string
	backend networkingv1.IngressBackend
	joined  bool
}

// noteCanary comes before the Ingresses that it joins. It exposes nothing by itself.
func (t *translator) noteCanary(o *Object) {
	t.noteExposed(o, string(o.Kind))
	a := annotations{t, o, exposure.InvalidIngress}
	if !t.sound(o) || !a.vet() {
		return
	}
	terms := exposure.Canary{
		Object: o.String(), Header: http.CanonicalHeaderKey(a.text(annotationCanaryHeader)), Cookie: a.text(annotationCanaryCookie),
		Value: a.text(annotationCanaryValue), Pattern: a.text(annotationCanaryPattern),
		Share: float64(a.number(annotationCanaryWeight, 0)) / float64(max(a.number(annotationCanaryTotal, 100), 1)),
	}
	if err := checkPattern(terms.Pattern); err != nil {
		t.add(exposure.ProblemFrom(a.origin(annotationCanaryPattern), a.reason, err))
		return
	}
	note := func(field, writtenHost, path string, backend networkingv1.IngressBackend) {
		c := &canary{annotations: a, Canary: terms, field: field, backend: backend}
		host, _ := exposure.ParseRuleHost(writtenHost)
		key := canaryKey{o.Namespace, host, path}
		if t.canaries[key] == nil && (host != "" || writtenHost == "") {
			t.canaries[key] = c
		}
		t.allCanaries = append(t.allCanaries, c)
	}
	spec := o.Value.(*networkingv1.Ingress).Spec
	for i, rule := range spec.Rules {
		for j, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
			note(fmt.Sprintf("spec.rules[%d].http.paths[%d]", i, j), rule.Host, cmp.Or(path.Path, "/"), path.Backend)
		}
	}
	if spec.DefaultBackend != nil {
		note(defaultBackendField, "", defaultBackendField, *spec.DefaultBackend)
	}
}

// withCanary gives the canary the Ingress's own filters and policy, as nginx does. One that asks for another policy gets nothing.
func (in *ingress) withCanary(proxy exposure.Proxy, host, path string) exposure.Proxy {
	c := in.canaries[canaryKey{in.object.Namespace, host, cmp.Or(path, "/")}]
	if c == nil || len(proxy.Backends) == 0 {
		return proxy
	}
	c.joined = true
	if i := slices.IndexFunc(policyAnnotations, func(key string) bool { return c.text(key) != "" && c.text(key) != in.text(key) }); i >= 0 {
		in.report(c.origin(policyAnnotations[i]), exposure.AccessControlNotEnforced,
			fmt.Sprintf("a canary is under the policy of %s, which differs, so it gets no request", in.object), "give both the same annotation")
		return proxy
	}
	if !c.joinsUnderTags() {
		return proxy
	}
	origin := c.object.origin(c.field + ".backend")
	backend, err := in.resolve(origin, c.backend)
	if err != nil {
		in.add(exposure.ProblemFrom(origin, exposure.InvalidIngressBackend, err))
		return proxy
	}
	backend.Canary = &c.Canary
	return exposure.Proxy{Backends: append(proxy.Backends, backend)}
}

func (t *translator) reportLoneCanaries() {
	for _, c := range t.allCanaries {
		if !c.joined {
			t.report(c.object.origin(c.field), c.reason, "no Ingress of this namespace serves the same host and path, or an older canary has joined it",
				"give each path one Ingress that is no canary, and one that is")
		}
	}
}
