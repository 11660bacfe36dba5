package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// claim is a setting of the node, and the first object to have asked for it.
type claim struct {
	value string
	by    exposure.Origin
}

func (t *translator) claim(c *claim, origin exposure.Origin, what, value string) bool {
	if c.value == "" {
		*c = claim{value, origin}
	} else if c.value != value {
		t.report(origin, exposure.IdentityConflict,
			fmt.Sprintf("it asks for the %s %q, but %s has asked for %q", what, value, c.by.Whole(), c.value),
			"give each object a node with --node-per-object, or a Tailscale Service with --service-per-object; or make them agree")
	}
	return c.value == value
}

func (t *translator) claimHostname(origin exposure.Origin, reason exposure.Reason, text string) bool {
	name, err := exposure.ParseHostname(strings.TrimSpace(text))
	if err != nil {
		t.add(exposure.ProblemFrom(origin, reason, err))
		return false
	}
	if t.at.onService() || t.at.lost {
		return true
	}
	if t.given.value == "" && strings.EqualFold(name, t.Hostname) {
		t.given = claim{name, origin}
	}
	return t.claim(&t.hostname, origin, "hostname", name)
}

// suggestHostname names the node after an object, if nothing does so on purpose.
func (t *translator) suggestHostname(parts ...string) {
	if name, err := exposure.ParseHostname(joinLabel(parts...)); err == nil && !t.at.onService() {
		t.spec.DefaultHostname = cmp.Or(t.spec.DefaultHostname, name)
	}
}

func joinLabel(parts ...string) string {
	const maxLabel = 63
	name := strings.ReplaceAll(strings.Join(parts, "-"), ".", "-")
	return strings.Trim(name[:min(len(name), maxLabel)], "-")
}

// claimTags reports whether the object may be served. Tags decide who may reach
// the node, so one that asks for others than the node's is not.
func (t *translator) claimTags(origin exposure.Origin, reason exposure.Reason, text string) bool {
	tags, err := exposure.ParseTags(text)
	if err != nil {
		t.add(exposure.ProblemFrom(origin, reason, err))
		return false
	} else if len(tags) == 0 {
		return true
	}
	slices.Sort(tags)
	tags = slices.Compact(tags)
	if t.at.service != nil {
		t.at.service.Tags = tags
		return true
	} else if t.at.lost {
		return true
	}
	if !t.claim(&t.tags, origin, "tags", strings.Join(tags, ",")) {
		return false
	}
	t.spec.Tags = tags
	return true
}
