package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// draft is what one object asks for, while it is translated.
type draft struct {
	exposure.Object
	source *Object
	// part becomes its Site, unless lost is set. Only the guards in the Site hold then.
	part exposure.Site
	lost bool
	// firstProblem is the place of its first in the Spec's Problems.
	firstProblem int
}

func (t *translator) begin(o *Object, kind string) {
	t.at = &draft{Object: exposure.Object{Origin: o.origin("")}, source: o, firstProblem: len(t.spec.Problems)}
	t.noteExposed(o, kind)
	t.at.SharesWith = annotations{t, o, exposure.AnnotationIgnored}.readSharesWith()
}

// readSharesWith leaves out what is no namespace, which only shares less.
func (a annotations) readSharesWith() (namespaces []string) {
	for name := range strings.FieldsSeq(strings.ReplaceAll(strings.ToLower(a.text(annotationShareWith)), ",", " ")) {
		if name == "*" || validation.IsDNS1123Label(name) == nil {
			namespaces = append(namespaces, name)
		} else {
			a.warn(a.origin(annotationShareWith), a.reason, fmt.Sprintf("%.63q is not a namespace", name), `list namespaces with commas between, or write "*"`)
		}
	}
	return namespaces
}

// finish judges the object in hand, and keeps it with the Problems that were found meanwhile. It reports whether it is allowed.
func (t *translator) finish() (isAllowed bool) {
	d := t.at
	refused := cmp.Or(t.judge(), t.tooLarge[d.source], t.judgeOwnStreams())
	if !d.lost {
		d.part.Guards = append(d.Site.Guards, d.part.Guards...)
		d.Site = d.part
	}
	if d.Address.Service != nil {
		d.Address.Service.Ports = servicePorts(d.source.Kind, d.part.Listeners)
	}
	d.Problems = slices.Clone(t.spec.Problems[d.firstProblem:])
	t.spec.Problems = t.spec.Problems[:d.firstProblem]
	if refused != nil {
		t.refuse(d, refused)
	}
	t.drafts = append(t.drafts, d)
	return refused == nil
}

func (t *translator) askForName(origin exposure.Origin, reason exposure.Reason, text string) {
	name, err := exposure.ParseHostname(strings.TrimSpace(text))
	if err != nil {
		t.add(exposure.ProblemFrom(origin, reason, err))
		t.at.Name.IsUnreadable = true
	} else if !t.at.lost {
		t.at.Name.Label, t.at.Name.Origin = name, origin
	}
}

// suggestName names the node after the object in hand, if nothing does so on purpose.
func (t *translator) suggestName(parts ...string) {
	t.at.Name.Default, _ = exposure.ParseHostname(joinLabel(parts...)) // one that is no name suggests none
}

func joinLabel(parts ...string) string {
	const maxLabel = 63
	name := strings.ReplaceAll(strings.Join(parts, "-"), ".", "-")
	return strings.Trim(name[:min(len(name), maxLabel)], "-")
}

// askForTags notes the tags of the object in hand, and reports whether they can be read.
func (t *translator) askForTags(origin exposure.Origin, reason exposure.Reason, text string) bool {
	return t.noteTags(exposure.AskedTags{Origin: origin}, reason, text)
}

// joinsUnderTags notes the tags of a route or a canary that joins the object in hand. It reports whether they can be read.
func (a annotations) joinsUnderTags() bool {
	return a.noteTags(exposure.AskedTags{Origin: a.origin(annotationTags), Joins: true}, a.reason, a.text(annotationTags))
}

func (t *translator) noteTags(asked exposure.AskedTags, reason exposure.Reason, text string) bool {
	if t.IgnoreTags {
		return true
	}
	tags, err := exposure.ParseTags(text)
	if len(text) > maxTagsText {
		err = exposure.Mistakef("the tags take %d bytes, past the limit of %d", len(text), maxTagsText).Cure("ask for fewer")
	}
	if err != nil {
		t.add(exposure.ProblemFrom(asked.Origin, reason, err))
		return false
	}
	isNoted := func(other exposure.AskedTags) bool { return other.Origin == asked.Origin }
	if len(tags) > 0 && !t.at.lost && !slices.ContainsFunc(t.at.Tags, isNoted) {
		asked.Tags = exposure.TagSet(tags)
		t.at.Tags = append(t.at.Tags, asked)
	}
	return true
}
