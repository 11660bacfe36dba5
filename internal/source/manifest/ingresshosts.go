package manifest

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// In nginx, some annotations of one Ingress hold for its whole host. Here they do so within its namespace.

const (
	annotationAlias       = nginx + "server-alias"
	annotationWWWRedirect = nginx + "from-to-www-redirect"

	maxAliasesOfHost = 16
)

type hostInNamespace struct{ namespace, host string }

// ingressHost is what the Ingresses of one namespace say of a host.
type ingressHost struct {
	ingresses []*Object
	// aliases are further names for name.
	name    string
	aliases []string
	// hasPatterns is set if one uses them. isRestricted is then set if one may keep somebody out.
	hasPatterns, isRestricted bool
	// redirected is set once the host with or without www leads here.
	redirected bool
}

func hostKey(o *Object, host string) hostInNamespace {
	return hostInNamespace{o.Namespace, plainHost(strings.TrimSuffix(plainKey(host), "."))}
}

// hostOf never returns nil.
func (t *translator) hostOf(o *Object, host string) *ingressHost {
	if h := t.ingressHosts[hostKey(o, host)]; h != nil {
		return h
	}
	return new(ingressHost)
}

// noteHosts comes before any Ingress is weighed, since it adds to them.
func (t *translator) noteHosts(objects []*Object) {
	var ingresses []*Object
	for _, o := range objects {
		if ing, ok := o.Value.(*networkingv1.Ingress); ok {
			ingresses = append(ingresses, o)
			t.noteHostsOf(o, ing)
		}
	}
	for _, o := range ingresses {
		if text := (annotations{translator: t, object: o}).text(annotationAlias); text != "" && !isCanary(o) {
			t.noteAliases(o, text)
		}
	}
	protects := map[*Object]bool{}
	for _, h := range t.ingressHosts {
		for i := 0; i < len(h.ingresses) && h.hasPatterns && len(h.ingresses) > 1; i++ {
			o := h.ingresses[i]
			if _, isKnown := protects[o]; !isKnown {
				protects[o] = annotations{t, o, exposure.InvalidIngress}.mayProtect()
			}
			h.isRestricted = h.isRestricted || protects[o]
		}
	}
}

func (t *translator) noteHostsOf(o *Object, ing *networkingv1.Ingress) {
	a := annotations{translator: t, object: o}
	usesPatterns, target := strings.EqualFold(a.text(annotationUseRegex), "true"), a.text(annotationRewrite)
	isRewritten := func(p networkingv1.HTTPIngressPath) bool { return target != "" && target != p.Path }
	for _, rule := range ing.Spec.Rules {
		if rule.Host == "" {
			continue
		}
		h := t.hostOf(o, rule.Host)
		t.ingressHosts[hostKey(o, rule.Host)] = h
		if len(h.ingresses) == 0 || h.ingresses[len(h.ingresses)-1] != o {
			h.ingresses = append(h.ingresses, o)
		}
		paths := ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths
		h.hasPatterns = h.hasPatterns || !isCanary(o) && (usesPatterns || slices.ContainsFunc(paths, isRewritten))
	}
}

// noteAliases gives them to the Ingress's first host, and leaves out one that has rules of its own.
func (t *translator) noteAliases(o *Object, text string) {
	rules := o.Value.(*networkingv1.Ingress).Spec.Rules
	first := slices.IndexFunc(rules, func(r networkingv1.IngressRule) bool { return r.Host != "" })
	if first < 0 {
		return
	}
	h := t.hostOf(o, rules[first].Host)
	if h.name == "" {
		h.name, _ = exposure.ParseRuleHost(rules[first].Host) // one that cannot be read is reported with its rule
	}
	for _, written := range splitList(text) {
		alias, err := exposure.ParseRuleHost(written)
		if err == nil && t.ingressHosts[hostKey(o, alias)] == nil && len(h.aliases) < maxAliasesOfHost {
			h.aliases, t.ingressHosts[hostKey(o, alias)] = append(h.aliases, alias), h
		}
	}
}

// reportAliases names those that the Ingress does not get.
func (in *ingress) reportAliases() {
	for _, written := range splitList(in.text(annotationAlias)) {
		alias, err := exposure.ParseRuleHost(written)
		if err == nil && !slices.Contains(in.hostOf(in.object, alias).ingresses, in.object) {
			err = exposure.Mistakef("%s is not served as an alias", alias).
				Cure("give a rule a host, with up to %d aliases that no other Ingress has", maxAliasesOfHost)
		}
		if err != nil {
			in.add(exposure.ProblemFrom(in.origin(annotationAlias), in.reason, err).AsWarning())
			return
		}
	}
}

// aliasOf returns the host that a name is an alias of, or "".
func (in *ingress) aliasOf(name string) string {
	if h := in.hostOf(in.object, name); slices.Contains(h.aliases, name) {
		return h.name
	}
	return ""
}

// reportServerSnippet warns if another Ingress of one of its hosts lacks the snippet.
func (in *ingress) reportServerSnippet() {
	snippet := in.text(annotationServerSnippet)
	if snippet == "" {
		return
	}
	lacksIt := func(o *Object) bool {
		text, _ := annotation(o.Value, annotationServerSnippet)
		return text != snippet && !isCanary(o)
	}
	for _, rule := range in.object.Value.(*networkingv1.Ingress).Spec.Rules {
		others := in.hostOf(in.object, rule.Host).ingresses
		if i := slices.IndexFunc(others, lacksIt); i >= 0 {
			in.warn(in.origin(annotationServerSnippet), exposure.AnnotationIgnored,
				fmt.Sprintf("nginx applies this to the whole host, but here it has no effect on the paths of %s", others[i]),
				"give each Ingress of the host the same snippet")
			return
		}
	}
}

// withAliases returns an Ingress with each rule repeated for the aliases of its host, behind those that are written.
// An alias is a TLS host if its host is one, and has that one's Secret.
func (t *translator) withAliases(o *Object) *networkingv1.Ingress {
	written := o.Value.(*networkingv1.Ingress)
	hasAliases := func(r networkingv1.IngressRule) bool { return t.hostOf(o, r.Host).aliases != nil }
	if !slices.ContainsFunc(written.Spec.Rules, hasAliases) {
		return written
	}
	ing := *written
	ing.Spec.Rules, ing.Spec.TLS = slices.Clone(written.Spec.Rules), slices.Clone(written.Spec.TLS)
	for _, rule := range written.Spec.Rules {
		for _, rule.Host = range t.hostOf(o, rule.Host).aliases {
			ing.Spec.Rules = append(ing.Spec.Rules, rule)
		}
	}
	isSecure := map[string]bool{}
	for _, entry := range written.Spec.TLS {
		for _, host := range entry.Hosts {
			isSecure[host] = true
		}
	}
	for _, rule := range written.Spec.Rules {
		host, _ := exposure.ParseRuleHost(rule.Host) // one that cannot be read is reported with its rule
		i := slices.IndexFunc(written.Spec.TLS, func(entry networkingv1.IngressTLS) bool {
			return slices.Contains(entry.Hosts, rule.Host) || slices.Contains(entry.Hosts, exposure.Wildcard(host))
		})
		for _, alias := range t.hostOf(o, rule.Host).aliases {
			if i >= 0 && !isSecure[alias] && !isSecure[exposure.Wildcard(alias)] {
				isSecure[alias], ing.Spec.TLS[i].Hosts = true, append(slices.Clip(ing.Spec.TLS[i].Hosts), alias)
			}
		}
	}
	return &ing
}

// ruleField names a rule of withAliases.
func ruleField(o *Object, index int) string {
	if index >= len(o.Value.(*networkingv1.Ingress).Spec.Rules) {
		return "metadata.annotations[" + annotationAlias + "]"
	}
	return fmt.Sprintf("spec.rules[%d]", index)
}

// wwwRules lead the host with or without www to each of the Ingress's own, unless an Ingress has that too.
func (in *ingress) wwwRules() (rules []ingressRule) {
	if !in.isTrue(annotationWWWRedirect) || in.refused {
		return nil
	}
	for _, rule := range in.object.Value.(*networkingv1.Ingress).Spec.Rules {
		host, err := exposure.ParseRuleHost(rule.Host)
		other, hasWWW := strings.CutPrefix(host, "www.")
		if !hasWWW {
			other = "www." + host
		}
		h := in.hostOf(in.object, host)
		if _, isTailnet := exposure.TailnetLabel(host); err != nil || isTailnet || host[0] == '*' || h.redirected || in.hostOf(in.object, other).ingresses != nil {
			continue
		}
		h.redirected = true
		location := exposure.VariableScheme.Template() + "://" + exposure.Template(host) + exposure.VariableURI.Template()
		if in.isSecure(host) && !in.plainToo {
			location = "https://" + exposure.Template(host) + exposure.VariableURI.Template()
		}
		origin := in.origin(annotationWWWRedirect)
		in.at.part.Hosts = append(in.at.part.Hosts, exposure.NamedHost{Origin: in.object.origin(""), Host: other})
		in.lendCertificate(host, other)
		rules = append(rules, ingressRule{isOpen: true, Rule: exposure.Rule{
			Origin: origin, Host: other, Match: exposure.Match{Kind: exposure.Prefix, Path: "/"},
			Action: exposure.Redirect{Location: location, Code: http.StatusPermanentRedirect},
		}})
	}
	return rules
}

// lendCertificate serves the certificate of a host for another too, if it is valid for that.
func (in *ingress) lendCertificate(host, other string) {
	for _, cert := range in.certificates {
		if cert.Host == host && (slices.Contains(cert.Names, other) || slices.Contains(cert.Names, exposure.Wildcard(other))) {
			cert.Host, cert.Implied = other, true
			in.certificates = append(in.certificates, cert)
			return
		}
	}
}
