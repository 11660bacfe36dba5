package manifest

import (
	"maps"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// guaranteedRules are a namespace's even if others must give way. Nothing else takes rules from one that has them.
const guaranteedRules = 1000

// demand is what one object asks of MaxRules.
type demand struct {
	object                     *Object
	rules                      int
	looksForbidden, isAdmitted bool
}

// divideRules admits first what is guaranteed, then what is held, then newcomers in their order, and last what will be forbidden anyway.
func divideRules(all []demand, held map[string]int, most int) {
	quota, used, left := quotas(all, held, most), map[string]int{}, most
	for _, mayHave := range []func(d demand, total int) bool{
		func(d demand, total int) bool { return !d.looksForbidden && total <= quota[d.object.Namespace] },
		func(d demand, total int) bool { return !d.looksForbidden && total <= held[d.object.Namespace] },
		func(d demand, _ int) bool { return !d.looksForbidden },
		func(demand, int) bool { return true },
	} {
		for i, d := range all {
			if !d.isAdmitted && d.rules <= left && mayHave(d, used[d.object.Namespace]+d.rules) {
				all[i].isAdmitted = true
				used[d.object.Namespace] += d.rules
				left -= d.rules
			}
		}
	}
}

// quotas returns what is guaranteed to each namespace or held by it. If that is too much, the largest give way.
func quotas(all []demand, held map[string]int, most int) map[string]int {
	asked, quota := map[string]int{}, map[string]int{}
	for _, d := range all {
		if d.looksForbidden {
			continue
		}
		asked[d.object.Namespace] += d.rules
		if quota[d.object.Namespace]+d.rules <= guaranteedRules {
			quota[d.object.Namespace] += d.rules
		}
	}
	share, left := Share(slices.Collect(maps.Values(quota)), most), most
	beyond := map[string]int{}
	for namespace := range asked {
		quota[namespace] = min(quota[namespace], share)
		left -= quota[namespace]
		beyond[namespace] = max(min(asked[namespace], held[namespace])-quota[namespace], 0)
	}
	share = Share(slices.Collect(maps.Values(beyond)), left)
	for namespace, rules := range beyond {
		quota[namespace] += min(rules, share)
	}
	return quota
}

// Share returns the most that one may have, if all together may have most. Whoever asks for less leaves the rest to the others.
func Share(asked []int, most int) int {
	left := most
	for i, amount := range slices.Sorted(slices.Values(asked)) {
		if even := left / (len(asked) - i); amount > even {
			return even
		}
		left -= amount
	}
	return most
}

// looksForbidden tells what it can of the admin's settings without expanding the object. It refuses nothing.
func (t *translator) looksForbidden(o *Object) bool {
	if t.Settings == nil {
		return false
	}
	rights := t.rightsOf(o.Namespace)
	if isEgress(o) {
		return rights.Egress() != nil
	}
	a := annotations{translator: t, object: o}
	tags, _ := exposure.ParseTags(a.text(annotationTags))
	_, noApps := rights.MostApps()
	if noApps != nil && CanBeExposed(o.Kind) || !t.IgnoreTags && rights.Tags(tags) != nil || t.judgeFunnel(o) != nil {
		return true
	}
	var hosts []string
	if ing, ok := o.Value.(*networkingv1.Ingress); ok {
		for _, rule := range ing.Spec.Rules {
			hosts = append(hosts, rule.Host)
		}
	}
	for _, host := range routeOf(o).hostnames {
		if !strings.HasPrefix(string(host), "*") { // a listener may narrow a wildcard
			hosts = append(hosts, string(host))
		}
	}
	return slices.ContainsFunc(hosts, func(written string) bool {
		host, err := exposure.ParseRuleHost(written)
		return err == nil && rights.Host(host) != nil
	})
}

// noteRules says what each namespace holds now. It says nothing if that may differ from what is stored and not yet known.
func (t *translator) noteRules() {
	t.result.heldRules = t.HeldRules
	if !t.InCluster || t.HeldRules == nil && t.result.isShortOfRules {
		return
	}
	isForbidden := map[string]bool{}
	for _, p := range t.spec.AllProblems() {
		isForbidden[p.Object] = isForbidden[p.Object] || p.Reason == exposure.NotAllowed
	}
	rules := map[string]int{}
	for _, d := range t.demands {
		if d.isAdmitted && !isForbidden[d.object.String()] {
			rules[d.object.Namespace] += d.rules
		}
	}
	maps.DeleteFunc(rules, func(_ string, count int) bool { return count <= guaranteedRules })
	t.spec.Inventory.Rules = rules
}

// DependsOnOtherRules reports whether the translation could differ if these were its HeldRules.
func (n Result) DependsOnOtherRules(held map[string]int) bool {
	return n.isShortOfRules && ((held == nil) != (n.heldRules == nil) || !maps.Equal(held, n.heldRules))
}
