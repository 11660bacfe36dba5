package manifest

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// takeInventory notes the objects that are there and get no node or Service, since a typo may be why.
func (t *translator) takeInventory(objects []*Object) {
	if !t.NodePerObject && t.ProxyGroup == "" {
		return
	}
	hasNode, hasService, isAtHome := map[string]bool{}, map[string]bool{}, map[string]bool{}
	for _, o := range t.spec.Objects {
		hasNode[o.Origin.Object], hasService[o.Origin.Object] = t.GivesNode(o), o.Address.Service != nil
		isAtHome[o.Origin.Object] = t.UsesPool(o.Address) && o.Serves()
	}
	held := map[string]string{}
	for _, o := range objects {
		if o.unread != nil && !o.unread.Warning {
			t.spec.Inventory.Doubt = fmt.Sprintf("%s has an object whose kind is not read", o.File)
		}
		if !CanBeExposed(o.Kind) || hasService[o.String()] || isAtHome[o.String()] {
			continue
		}
		why := fmt.Sprintf(`%s is still there but is not served; to let go, delete it or annotate it %s: "false"`, o, annotationExpose)
		if t.NodePerObject && !hasNode[o.String()] && !t.isWithdrawn(o, true) {
			held[o.String()] = why
		}
		if t.ProxyGroup == "" || t.isWithdrawn(o, t.ServicePerObject) {
			continue
		}
		_, label := serviceLabel(annotations{t, o, exposure.Skipped})
		if name, err := exposure.ParseServiceName(label); err == nil {
			held[string(name)] = why
		}
	}
	t.spec.Inventory.Held = held
}

// noteStalled finds the objects that keep their Holdings though they ask for none. Assign can tell that of its own Objects.
func (t *translator) noteStalled(objects []*Object) {
	isAsking := map[string]bool{}
	for _, o := range t.spec.Objects {
		isAsking[o.Origin.Object] = true
		for _, l := range o.Site.Listeners {
			for i := range l.Rules {
				isAsking[l.Rules[i].Origin.Object] = true
			}
			for _, s := range l.Streams {
				isAsking[s.Origin.Object] = true
			}
		}
	}
	stalled := map[string]bool{}
	for _, o := range objects {
		if o.Role == Dependency || o.Unselected {
			continue
		}
		isRoute := routeOf(o).object != nil
		if isRoute && t.isRouteStalled(o, isAsking[o.String()]) || CanBeExposed(o.Kind) && !isAsking[o.String()] && !t.isWithdrawn(o, o.Role != Member) {
			stalled[o.String()] = true
		}
	}
	t.spec.Inventory.Stalled = stalled
}

// isRouteStalled reports whether a route names a parent, and is on none or is turned away by one.
func (t *translator) isRouteStalled(o *Object, isAttached bool) bool {
	if len(routeOf(o).parents) == 0 && len(o.Invalid) == 0 || o.Value.GetDeletionTimestamp() != nil {
		return false
	}
	parents := t.subject(o).verdicts.parents
	isForbidden := slices.ContainsFunc(parents, func(v parentVerdict) bool { return v.isForbidden })
	return !isForbidden && (!isAttached || slices.ContainsFunc(parents, func(v parentVerdict) bool { return !v.accepted.holds() }))
}

// isWithdrawn reports whether an object that is not served was plainly meant not to be. With byClass, its class alone would have it served.
func (t *translator) isWithdrawn(o *Object, byClass bool) bool {
	expose, _ := annotation(o.Value, annotationExpose)
	switch {
	case o.Unselected, o.Value.GetDeletionTimestamp() != nil, strings.EqualFold(expose, "false"), t.hasMovedGroup(o):
		return true
	case o.unread != nil, len(o.Invalid) > 0, t.hasTraceOfUs(o):
		return false
	case byClass: // any class may be a typo
		return o.Kind == kube.KindService && ClassOf(o.Value) == ""
	}
	return o.Kind != kube.KindGateway
}

// hasMovedGroup reports whether o names a proxy group that no typo would make of ours.
func (t *translator) hasMovedGroup(o *Object) bool {
	group := groupOf(o)
	if strings.Contains(group, t.ProxyGroup) || strings.Contains(t.ProxyGroup, group) { // also if either is empty
		return false
	}
	return files.Nearest(group, []string{t.ProxyGroup}, max(2, len(t.ProxyGroup)/3)) == ""
}

// hasTraceOfUs reports whether an annotation or a label is one of ours, or may be meant as one.
func (t *translator) hasTraceOfUs(o *Object) bool {
	for _, pairs := range []map[string]string{o.Value.GetAnnotations(), o.Value.GetLabels()} {
		for key := range pairs {
			name := key[strings.LastIndex(key, "/")+1:]
			if isOurKey(key) || strings.Contains(plainKey(key), "tailscale") || files.Nearest(name, []string{"expose", "proxy-group"}, 1) != "" {
				return true
			}
		}
	}
	return false
}

// endsInKind matches the last line of a file that is cut within an object's kind, which no other check would notice.
var endsInKind = regexp.MustCompile(`^kind: *\w+$`)

// lacksAPart holds the reasons for which an object is refused when its end is missing.
var lacksAPart = []exposure.Reason{
	exposure.InvalidIngress, exposure.InvalidIngressBackend, exposure.NoValidBackends, exposure.InvalidService,
	exposure.ConnectorInvalid, exposure.InvalidGateway, exposure.InvalidRoute,
}

// noteCutFiles doubts a Spec if one of its files parses, yet looks as if its end was lost.
func noteCutFiles(spec *exposure.Spec, all []files.File, objects []*Object) {
	last := map[string]*Object{}
	for _, o := range objects {
		last[o.File] = o
	}
	lacking := map[string]bool{}
	for _, p := range spec.AllProblems() {
		if !p.Warning && slices.Contains(lacksAPart, p.Reason) {
			lacking[p.Object] = true
		}
	}
	spec.Inventory.Unended = map[string]bool{}
	for _, file := range all {
		spec.Inventory.Unended[file.Path] = !bytes.HasSuffix(file.Data, []byte("\n"))
		lastLine := file.Data[bytes.LastIndexByte(file.Data, '\n')+1:]
		o := last[file.Path]
		if endsInKind.Match(lastLine) || o != nil && (len(o.Invalid) > 0 || lacking[o.String()]) {
			spec.Inventory.Doubt = file.Path + " ends in an object with a fault, so it may be cut short"
		}
	}
}
