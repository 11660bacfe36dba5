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
	annotationCanary         = nginx + "canary"
	annotationCanaryHeader   = nginx + "canary-by-header"
	annotationCanaryValue    = nginx + "canary-by-header-value"
	annotationCanaryPattern  = nginx + "canary-by-header-pattern"
	annotationCanaryCookie   = nginx + "canary-by-cookie"
	annotationCanaryWeight   = nginx + "canary-weight"
	annotationCanaryTotal    = nginx + "canary-weight-total"
	annotationCanaryAffinity = nginx + "affinity-canary-behavior"
)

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
	key     canaryKey
	field   string
	backend networkingv1.IngressBackend
	// restricted is set if it has a policy or is refused. One that is broken has been reported, and gets no request.
	restricted, broken bool
	// joined is set if an Ingress has its path, and it is the canary in line for that.
	joined bool
}

// noteCanary comes before the Ingresses that it joins. It exposes nothing by itself.
func (t *translator) noteCanary(o *Object) {
	t.noteExposed(o, string(o.Kind))
	a := annotations{t, o, exposure.InvalidIngress}
	if tooLarge := t.tooLarge[o]; tooLarge != nil {
		t.add(tooLarge.Problem)
		if a.mayProtect() && !t.NodePerObject && !t.isMember(o) {
			t.closeGuards(&draft{Object: exposure.Object{Address: t.addressOf(o)}}, ingressPaths(o.origin("spec"), t.withAliases(o)))
		}
		return
	}
	refused := !t.sound(o) || !a.vet()
	shared := canary{annotations: a, restricted: refused || a.asksForPolicy()}
	shared.broken = refused || !shared.readTerms()
	note := func(field, writtenHost, path string, backend networkingv1.IngressBackend) {
		c := new(shared)
		host, _ := exposure.ParseRuleHost(writtenHost)
		c.key, c.field, c.backend = canaryKey{o.Namespace, host, path}, field, backend
		if first := t.canaries[c.key]; (first == nil || first.broken) && (host != "" || writtenHost == "") {
			t.canaries[c.key] = c
		}
		t.allCanaries = append(t.allCanaries, c)
	}
	spec := t.withAliases(o).Spec
	for i, rule := range spec.Rules {
		for j, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
			note(fmt.Sprintf("%s.http.paths[%d]", ruleField(o, i), j), rule.Host, cmp.Or(path.Path, "/"), path.Backend)
		}
	}
	if spec.DefaultBackend != nil {
		note(defaultBackendField, "", defaultBackendField, *spec.DefaultBackend)
	}
}

// readTerms reads which requests the canary takes, and reports whether it could.
func (c *canary) readTerms() bool {
	c.Canary = exposure.Canary{
		Object: c.object.String(), Header: http.CanonicalHeaderKey(c.text(annotationCanaryHeader)), Cookie: c.text(annotationCanaryCookie),
		Value: c.text(annotationCanaryValue), Pattern: c.text(annotationCanaryPattern),
		Share:           float64(c.number(annotationCanaryWeight, 0)) / float64(max(c.number(annotationCanaryTotal, 100), 100)),
		IgnoresAffinity: c.oneOf(annotationCanaryAffinity, "sticky", "legacy") == "legacy",
	}
	err := checkPattern(c.Pattern)
	if err != nil {
		c.add(exposure.ProblemFrom(c.origin(annotationCanaryPattern), c.reason, err))
	}
	return err == nil
}

// asksForPolicy reports whether an annotation would keep somebody out.
func (a annotations) asksForPolicy() bool {
	return slices.ContainsFunc(policyAnnotations, func(key string) bool {
		text, isSet := a.lookup(key)
		if key == annotationAllowlist || key == annotationWhitelist {
			return text != "" && !admitsEveryone(text)
		}
		return text != "" || isSet && key == annotationAllow
	})
}

// withCanary gives the canary the Ingress's own filters and policy, as nginx does. One that asks for another policy gets nothing.
func (in *ingress) withCanary(proxy exposure.Proxy, host, path, cookiePath string) exposure.Proxy {
	c := in.canaries[canaryKey{in.object.Namespace, host, cmp.Or(path, "/")}]
	if c == nil && host == in.cutTo && host != "" {
		c = in.canaries[canaryKey{in.object.Namespace, in.cutHost, cmp.Or(path, "/")}]
	}
	if c == nil || len(proxy.Backends) == 0 {
		return proxy
	}
	c.joined = true
	if c.broken {
		return proxy
	}
	if i := slices.IndexFunc(policyAnnotations, func(key string) bool { return c.text(key) != "" && c.text(key) != in.text(key) }); i >= 0 {
		in.report(c.origin(policyAnnotations[i]), exposure.AccessControlNotEnforced,
			fmt.Sprintf("a canary is under the policy of %s, which differs, so it gets no request", in.object), "give both the same annotation")
		return proxy
	}
	origin := c.object.origin(c.field + ".backend")
	delete(in.backends, origin.Object) // each path is judged by itself
	backend, err := in.resolve(origin, c.backend, cookiePath)
	if refused := c.judgeJoiner(); refused != nil {
		in.add(refused.Problem)
		return proxy
	}
	if !c.joinsUnderTags() {
		return proxy
	}
	if err != nil {
		in.add(exposure.ProblemFrom(origin, exposure.InvalidIngressBackend, err))
		return proxy
	}
	backend.Canary = &c.Canary
	if in.text(annotationCanaryAffinity) == "legacy" {
		c.IgnoresAffinity = true
	}
	return exposure.Proxy{Backends: append(proxy.Backends, backend)}
}

// reportLoneCanaries also closes the place of each restricted one whose path no Ingress serves.
func (t *translator) reportLoneCanaries() {
	for _, c := range t.allCanaries {
		if first := t.canaries[c.key]; c.restricted && (first == nil || !first.joined) {
			c.closePlace()
		}
		if !c.joined && !c.broken {
			t.report(c.object.origin(c.field), c.reason, "no Ingress of this namespace serves the same host and path, or an older canary has joined it",
				"give each path one Ingress that is no canary, and one that is")
		}
	}
}
