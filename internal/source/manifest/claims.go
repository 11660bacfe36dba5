package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"tailscale.com/util/mak"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// claim is a setting of the node, and the first object to have asked for it.
type claim struct {
	value string
	by    exposure.Origin
}

func (t *translator) claimHostname(origin exposure.Origin, reason exposure.Reason, text string) bool {
	name, err := exposure.ParseHostname(strings.TrimSpace(text))
	if err != nil {
		t.add(exposure.ProblemFrom(origin, reason, err))
		return false
	}
	if t.at.onService() || t.at.lost || t.at.outvoted {
		return true
	}
	if t.given.value == "" && strings.EqualFold(name, t.Hostname) {
		t.given = claim{name, origin}
	}
	if t.hostname.value == "" {
		t.hostname = claim{name, origin}
	} else if t.hostname.value != name {
		t.report(origin, exposure.IdentityConflict,
			fmt.Sprintf("it asks for the hostname %q, but %s has asked for %q", name, t.hostname.by.Whole(), t.hostname.value),
			"give each object a node with --node-per-object, or a Tailscale Service with --service-per-object; or make them agree")
	}
	return t.hostname.value == name
}

// suggestHostname names the node after an object, if nothing does so on purpose.
func (t *translator) suggestHostname(parts ...string) {
	if name, err := exposure.ParseHostname(joinLabel(parts...)); err == nil && !t.at.onService() && !t.at.outvoted {
		t.spec.DefaultHostname = cmp.Or(t.spec.DefaultHostname, name)
	}
}

func joinLabel(parts ...string) string {
	const maxLabel = 63
	name := strings.ReplaceAll(strings.Join(parts, "-"), ".", "-")
	return strings.Trim(name[:min(len(name), maxLabel)], "-")
}

// claimTags notes the tags of the object in hand, and asks for them for its Service, or for its node
// if no older object has. It reports whether they can be read.
func (t *translator) claimTags(origin exposure.Origin, reason exposure.Reason, text string) bool {
	tags, ok := t.noteTags(exposure.AskedTags{Origin: origin}, reason, text)
	switch {
	case len(tags) == 0:
	case t.at.service != nil:
		t.at.service.Tags = tags
	case t.at.lost:
	case t.tags.value == "":
		t.tags, t.spec.Tags = claim{strings.Join(tags, ","), origin}, tags
	default:
		// Even a refused Ingress keeps the name, or refusing it would rename the node.
		isIngress := strings.HasPrefix(origin.Object, string(kube.KindIngress)+"/")
		t.at.outvoted = !isIngress && !slices.Equal(tags, t.spec.Tags) && !slices.Equal(tags, exposure.TagSet(t.Tags))
	}
	return ok
}

// joinsUnderTags notes the tags of a route or a canary that joins the object in hand. It reports whether they can be read.
func (a annotations) joinsUnderTags() bool {
	_, ok := a.noteTags(exposure.AskedTags{Origin: a.origin(annotationTags), Joins: true}, a.reason, a.text(annotationTags))
	return ok
}

// noteTags leaves it to Compile whether the object is served, since only the tailnet knows which tags it has given.
func (t *translator) noteTags(asked exposure.AskedTags, reason exposure.Reason, text string) (tags []string, ok bool) {
	if t.IgnoreTags {
		return nil, true
	}
	tags, err := exposure.ParseTags(text)
	if err != nil {
		t.add(exposure.ProblemFrom(asked.Origin, reason, err))
		return nil, false
	}
	tags = exposure.TagSet(tags)
	if len(tags) == 0 || t.at.lost || t.at.askedTags[asked.Origin.Object] {
		return tags, true
	}
	asked.Tags = tags
	if t.at.service != nil {
		asked.Service = t.at.service.Name
	}
	mak.Set(&t.at.askedTags, asked.Origin.Object, true)
	t.spec.AskedTags = append(t.spec.AskedTags, asked)
	return tags, true
}
