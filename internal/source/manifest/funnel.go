package manifest

import (
	"fmt"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// funnelTerms is what one object says of Funnel.
type funnelTerms struct {
	// isOn and isOff are both false if the object has no switch.
	isOn, isOff bool
	// prefixes are all that it lets be published. They are none if its list cannot be read.
	prefixes []string
}

func (a annotations) readFunnel() funnelTerms {
	_, hasSwitch := a.lookup(annotationFunnel)
	terms := funnelTerms{isOn: a.isTrue(annotationFunnel), prefixes: []string{"/"}}
	terms.isOff = hasSwitch && !terms.isOn
	if list, isNarrowed := a.lookup(annotationFunnelPaths); isNarrowed {
		var err error
		terms.prefixes, err = exposure.ParsePrefixes(list)
		if err != nil {
			a.add(exposure.ProblemFrom(a.origin(annotationFunnelPaths), a.reason, fmt.Errorf("nothing is published, because %w", err)))
		}
	}
	return terms
}

// published returns the prefixes that an Ingress publishes.
func (a annotations) published(own funnelTerms) []string {
	return a.publishedWithin(own, funnelTerms{prefixes: []string{"/"}})
}

// publishedWithin returns the prefixes that a route and its Gateway both allow. Either may
// switch Funnel on, and neither can undo the other's "false" or widen the other's list.
func (a annotations) publishedWithin(own, gateway funnelTerms) []string {
	_, isNarrowed := a.lookup(annotationFunnelPaths)
	switch {
	case own.isOn && gateway.isOff:
		a.report(a.origin(annotationFunnel), exposure.NothingPublished, "its Gateway switches Funnel off", "remove "+annotationFunnel+" from one of the two")
		return nil
	case own.isOff || !own.isOn && !gateway.isOn:
		if isNarrowed {
			a.warn(a.origin(annotationFunnelPaths), exposure.AnnotationIgnored, "nothing is published", "set "+annotationFunnel+` to "true" as well`)
		}
		return nil
	}
	common := commonPrefixes(own.prefixes, gateway.prefixes)
	if len(common) == 0 && len(own.prefixes) > 0 && len(gateway.prefixes) > 0 {
		a.report(a.origin(annotationFunnelPaths), exposure.NothingPublished, "none of these paths is among its Gateway's", "give the two lists a path in common")
	}
	return common
}

// commonPrefixes returns the prefixes of the paths that lie under both lists.
func commonPrefixes(first, second []string) (common []string) {
	for _, prefix := range slices.Concat(first, second) {
		holdsIt := func(other string) bool { return exposure.UnderPrefix(prefix, other) }
		if slices.ContainsFunc(first, holdsIt) && slices.ContainsFunc(second, holdsIt) && !slices.Contains(common, prefix) {
			common = append(common, prefix)
		}
	}
	return common
}
