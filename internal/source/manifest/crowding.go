package manifest

import (
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// crowding counts the paths of one namespace. No index finds the guard of a pattern, or of a path that is repeated, so
// each such one is tried against every rule of its host. That work grows with the square, and across objects.
type crowding struct {
	seen   map[hostPath]bool
	byHost map[string]pathCount // "" has those with a wildcard too
	all    pathCount
}

type hostPath struct{ host, path string }

type pathCount struct{ paths, unindexed int }

// triesPerRule take as long as building one rule.
const triesPerRule = 200

func newCrowding() *crowding {
	return &crowding{seen: map[hostPath]bool{}, byHost: map[string]pathCount{}}
}

// add returns how many tries a further path brings.
func (c *crowding) add(host, path string, isPattern bool) (tries int) {
	host = plainHost(strings.TrimSuffix(plainKey(host), "."))
	key := hostPath{host, strings.TrimSuffix(plainKey(path), "/")}
	if strings.HasPrefix(host, "*") {
		host = ""
	}
	own, met := c.byHost[host], c.all
	if host != "" {
		met = pathCount{own.paths + c.byHost[""].paths, own.unindexed + c.byHost[""].unindexed}
	}
	tries = met.unindexed
	if isPattern || c.seen[key] {
		tries += met.paths
		own.unindexed++
		c.all.unindexed++
	}
	own.paths++
	c.all.paths++
	c.seen[key], c.byHost[host] = true, own
	return tries
}

// weigh adds the paths of an object, and returns as how many rules their tries count.
func (c *crowding) weigh(a annotations) int {
	tries := 0
	if a.object.Kind == kube.KindIngress {
		usesPatterns := a.mayUsePatterns()
		for _, rule := range a.withAliases(a.object).Spec.Rules {
			for _, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
				tries += c.add(rule.Host, path.Path, usesPatterns || a.hostOf(a.object, rule.Host).hasPatterns || strings.ContainsAny(path.Path, patternMarks))
			}
		}
	}
	if a.object.Kind != kube.KindHTTPRoute && a.object.Kind != kube.KindGRPCRoute {
		return tries / triesPerRule
	}
	hosts := routeOf(a.object).hostnames
	if len(hosts) == 0 {
		hosts = make([]gatewayv1.Hostname, 1)
	}
	for _, rule := range httpRules(a.object) {
		matches := rule.Matches
		if len(matches) == 0 {
			matches = make([]gatewayv1.HTTPRouteMatch, 1)
		}
		for _, m := range matches {
			path := ptr.Deref(m.Path, gatewayv1.HTTPPathMatch{})
			for _, host := range hosts {
				tries += c.add(string(host), ptr.Deref(path.Value, "/"), ptr.Deref(path.Type, "") == gatewayv1.PathMatchRegularExpression)
			}
		}
	}
	return tries / triesPerRule
}
