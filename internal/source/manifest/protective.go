package manifest

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// protectiveAnnotations are those without which an object is more open.
var protectiveAnnotations = []string{
	annotationAllow, annotationFunnelPaths, annotationBackendCA, annotationSourceRanges,
	annotationWhitelist, annotationAllowlist, annotationDenylist, annotationAuthType, annotationAuthSecret, annotationAuthURL, annotationAuthSignIn,
	annotationClientCA,
}

var (
	// ourName matches the beginning of a key that names Tailscale or this project, whatever stands for the slash.
	ourName = regexp.MustCompile(`^[^/]*?(tailscale|ts[-_]?appliance|\bts\.net)([-_.](com|io|net|dev)\b)?[^a-z0-9]*`)
	// nginxName does the same for nginx.
	nginxName = regexp.MustCompile(`^[^/]*?(nginx([-_.](ingress|kubernetes|k8s|io)\b)*|ingress\.kubernetes\.io)[^a-z0-9]*`)
	// callers matches the names that, under a prefix of ours, can only be about who is served.
	callers = regexp.MustCompile(`allow|deny|(white|black|block)list|^acls?$|^auth|basicauth|^access|audience|restrict|permit|require|` +
		`sourcerange|cidr|^(user|login|group|grant)s?$|password`)
	// audience matches a value that names a login, a tag or a capability.
	audience = regexp.MustCompile(`@|\b(tag|cap):`)
	// backendCheck matches other controllers' names for verifying a backend, or for being verified by it.
	backendCheck = regexp.MustCompile(`^(proxyssl(verify|secret|trustedcertificate)|(ssl|tls)verify|secureverify.*|serverca|` +
		`.*(trustedrootcertificate|customcasecret|destinationcacertificatesecret))$`)
	punctuation = regexp.MustCompile(`[^a-z0-9]+`)
)

// looseKey is the key of an annotation, as a typo may have left it.
type looseKey struct {
	// name has only letters and digits. nearest is the protective annotation with a name like it, if any.
	name, nearest           string
	isOurs, isNginx, isBare bool
}

func parseLooseKey(written string) looseKey {
	written = plainKey(written)
	key := looseKey{name: written}
	prefix, _, hasPrefix := strings.Cut(written, "/")
	ours, theirs := ourName.FindString(written), nginxName.FindString(written)
	key.isOurs = ours != "" || hasPrefix && meantDomain(prefix) != ""
	key.isNginx = theirs != "" || hasPrefix && files.Nearest(prefix+"/", []string{nginx}, 3) != ""
	switch {
	case hasPrefix:
		key.name = written[strings.LastIndexByte(written, '/')+1:]
	case key.isOurs:
		key.name = strings.TrimPrefix(written, ours)
	case key.isNginx:
		key.name = strings.TrimPrefix(written, theirs)
	default:
		key.isBare = true
	}
	key.name = punctuation.ReplaceAllString(key.name, "")
	return key
}

// protectiveNames has the annotation for each name of a looseKey.
var protectiveNames = func() map[string]string {
	names := map[string]string{}
	for _, key := range protectiveAnnotations {
		names[parseLooseKey(key).name] = key
	}
	return names
}()

var sortedProtectiveNames = slices.Sorted(maps.Keys(protectiveNames))

// looseKey also finds the nearest protective annotation. A short name is close to more words, so it must be closer.
func (t *translator) looseKey(written string) looseKey {
	const short = 8
	if key, known := t.looseKeys[written]; known {
		return key
	}
	key, edits := parseLooseKey(written), 2
	if len(key.name) < short {
		edits = 1
	}
	key.nearest = protectiveNames[files.Nearest(key.name, sortedProtectiveNames, edits)]
	if t.looseKeys == nil {
		t.looseKeys = map[string]looseKey{}
	}
	t.looseKeys[written] = key
	return key
}

func isOff(value string) bool {
	return slices.Contains([]string{"", "false", "off", "no", "none"}, plainKey(value))
}

// meantProtection returns the protective annotation that a key is, or stands for, or else "".
// It is "" too if the value restricts nobody.
func (a annotations) meantProtection(written, value string) string {
	key := a.looseKey(written)
	meant := key.nearest
	namesCallers := (meant != "" || strings.HasPrefix(key.name, "allow")) && audience.MatchString(value)
	switch {
	case key.isOurs && meant == "" && callers.MatchString(key.name):
		meant = annotationAllow
	case key.isOurs, key.isNginx && meant != "":
	case meant == "" && namesCallers && (key.isBare || key.isNginx):
		meant = annotationAllow
	case key.isBare && meant == "" && plainlyAccessControl.MatchString(plainKey(written)) && !isOff(value):
		meant = annotationAllow
	// Other projects have switches and logins of their own by these names.
	case meant == annotationAllow && !key.isBare && !namesCallers, strings.HasPrefix(key.name, "auth") && !key.isBare:
		return ""
	}
	switch meant {
	case annotationAllow, annotationFunnelPaths, annotationBackendCA: // of these, even an empty one closes
	case annotationWhitelist, annotationAllowlist, annotationSourceRanges:
		if isOff(value) || admitsEveryone(value) {
			return ""
		}
	default:
		if isOff(value) {
			return ""
		}
	}
	return meant
}

// asksToVerifyBackend reports whether another controller's annotation asks for checks that the object's backends would not get.
func (a annotations) asksToVerifyBackend(written, value string) bool {
	key := a.looseKey(written)
	prefix, _, _ := strings.Cut(plainKey(written), "/")
	isControllers := key.isOurs || key.isNginx || key.isBare || otherController.MatchString(prefix) || prefix == "route.openshift.io"
	if !isControllers || isOff(value) || !backendCheck.MatchString(key.name) && files.Nearest(key.name, []string{"proxysslverify"}, 2) == "" {
		return false
	}
	verify, isSet := a.lookup(nginx + "proxy-ssl-verify")
	if key.name == "proxysslsecret" && isSet && isOff(verify) {
		return false // it is then only a certificate to show, and a backend that needs one says so
	}
	verifies := a.text(annotationBackendCA) != "" || !isOff(verify)
	return !verifies || !slices.Contains(onRequests, a.object.Kind)
}

// meantRestriction returns the annotation for tags, or the one that switches Funnel off, if a key of the object's own
// stands for that and does not have its effect. Otherwise it returns "".
func (a annotations) meantRestriction(written, value string) string {
	key := a.looseKey(written)
	isLike := func(name string) bool { return files.Nearest(key.name, []string{name}, 2) != "" }
	namesTags := strings.Contains(plainKey(value), "tag:") && (key.isOurs || key.isBare && isLike("tags"))
	asksForTags := namesTags || key.isOurs && strings.HasPrefix(key.name, "tag") && !isOff(value)
	isRead := plainKey(written) == annotationTags && a.object.Kind != kube.KindConnector
	isFunnel := key.isOurs && isLike("funnel") || key.isBare && key.name == "funnel"
	canPublish := slices.Contains(Annotations(a.object.Kind), annotationFunnel)
	switch {
	case asksForTags && !isRead && !a.IgnoreTags:
		return annotationTags
	case isFunnel && isOff(value) && canPublish:
		return annotationFunnel
	}
	return ""
}

// refuseNearMiss reports whether a key of the object's own was meant to restrict it, and if so, adds the Problem.
func (a annotations) refuseNearMiss(key, value string, honoured []string) bool {
	if a.refuseUnenforced(a.origin(key), key, value, honoured) {
		return true
	}
	meant := a.meantRestriction(key, value)
	if meant == "" {
		return false
	}
	cure := "write " + meant
	if a.object.Kind == kube.KindConnector {
		cure = "write spec.tags"
	}
	a.report(a.origin(key), exposure.AccessControlNotEnforced, "this asks for a restriction and has no effect, so the object is not served", cure)
	return true
}

// refuseUnenforced reports whether a key that is not honoured asks for a protection, and if so, adds the Problem.
func (a annotations) refuseUnenforced(origin exposure.Origin, key, value string, honoured []string) bool {
	meant := a.meantProtection(key, value)
	if meant == "" && a.asksToVerifyBackend(key, value) {
		a.report(origin, exposure.AccessControlNotEnforced, "the backend would not be verified as this asks, so the object is not served",
			"name a Secret with the authority's ca.crt in "+annotationBackendCA+", or for a route use a BackendTLSPolicy")
		return true
	} else if meant == "" {
		return false
	}
	cure := "write it as the annotation " + meant + " in the object's own metadata"
	if !slices.Contains(honoured, meant) {
		cure = "this kind cannot enforce it; restrict access in the tailnet's policy or in the backend, then remove it"
	}
	a.report(origin, exposure.AccessControlNotEnforced, "this asks for a protection and is not enforced, so the object is not served", cure)
	return true
}

// vetPlainObject is for the kinds that honour no protective annotation. It reports whether the object may be served.
func (a annotations) vetPlainObject() bool {
	safe := a.vetMisplaced(nil)
	all := a.object.Value.GetAnnotations()
	for _, key := range slices.Sorted(maps.Keys(all)) {
		if a.refuseNearMiss(key, all[key], nil) || a.refuseNginxControl(key, all[key]) {
			safe = false
		}
	}
	return safe
}

// refuseNginxControl is for the kinds that nginx does not read, and on which other controllers' annotations are their own business.
func (a annotations) refuseNginxControl(key, value string) bool {
	_, name, _ := strings.Cut(plainKey(key), "/")
	isOpen := isOff(value) || allowList.MatchString(name) && admitsEveryone(value)
	if !a.looseKey(key).isNginx || !accessControl.MatchString(name) || moot.MatchString(name) || isOpen {
		return false
	}
	a.reportAccessControl(key)
	return true
}

// vetMisplaced reports whether the object is free of protective annotations in the places where they have no effect.
func (a annotations) vetMisplaced(honoured []string) bool {
	safe := true
	check := func(field string, entries map[string]string) {
		for _, key := range slices.Sorted(maps.Keys(entries)) {
			value, loose := entries[key], a.looseKey(key)
			// Any word may be a label's key, but no list of callers or ranges can be its value.
			isPlainLabel := !loose.isOurs && !loose.isNginx && !strings.ContainsAny(value, "@:/,")
			if !isPlainLabel && !a.enforces(key, value) && a.refuseUnenforced(a.object.origin(field+"["+key+"]"), key, value, honoured) {
				safe = false
			}
		}
	}
	check("metadata.labels", a.object.Value.GetLabels())
	if gateway, ok := a.object.Value.(*gatewayv1.Gateway); ok {
		infrastructure := ptr.Deref(gateway.Spec.Infrastructure, gatewayv1.GatewayInfrastructure{})
		check("spec.infrastructure.annotations", plainMap(infrastructure.Annotations))
		check("spec.infrastructure.labels", plainMap(infrastructure.Labels))
		for i, l := range gateway.Spec.Listeners {
			check(fmt.Sprintf("spec.listeners[%d].tls.options", i), plainMap(ptr.Deref(l.TLS, gatewayv1.ListenerTLSConfig{}).Options))
		}
	}
	for _, other := range a.neighbours() {
		safe = a.vetNeighbour(other) && safe
	}
	return safe
}

func plainMap[K, V ~string](entries map[K]V) map[string]string {
	plain := make(map[string]string, len(entries))
	for key, value := range entries {
		plain[string(key)] = string(value)
	}
	return plain
}

// enforces reports whether the object, or a route's Gateway, has that very annotation. Charts put the same ones on all their objects.
func (a annotations) enforces(key, value string) bool {
	holders := []*Object{a.object}
	for _, parent := range routeOf(a.object).parents {
		if gateway := a.gatewayOf(parent, a.object); gateway != nil {
			holders = append(holders, gateway)
		}
	}
	has := func(o *Object) bool {
		own, isSet := annotation(o.Value, plainKey(key))
		return isSet && own == strings.TrimSpace(value)
	}
	return has(a.object) || len(holders) > 1 && !slices.ContainsFunc(holders[1:], func(o *Object) bool { return !has(o) })
}

// neighbours returns the objects on which a protection of this one may have been put: its backends, its class and its namespace.
func (a annotations) neighbours() (found []*Object) {
	for _, ref := range a.services() {
		found = append(found, a.find(ref))
	}
	if a.object.Kind == kube.KindGateway {
		found = append(found, a.byRef[kube.Ref{Kind: kube.KindGatewayClass, Name: ClassOf(a.object.Value)}])
	}
	if !a.InCluster { // there, a Namespace is seldom read
		found = append(found, a.byRef[kube.Ref{Kind: kube.KindNamespace, Name: a.object.Namespace}])
	}
	return slices.DeleteFunc(found, func(o *Object) bool { return o == nil })
}

// vetNeighbour looks only at our keys and nginx's. Others, such as a Service's source ranges, are the neighbour's own.
func (a annotations) vetNeighbour(other *Object) bool {
	for _, entries := range []map[string]string{other.Value.GetAnnotations(), other.Value.GetLabels()} {
		for _, key := range slices.Sorted(maps.Keys(entries)) {
			value, loose := entries[key], a.looseKey(key)
			if !loose.isOurs && !loose.isNginx || a.meantProtection(key, value) == "" || a.enforces(key, value) {
				continue
			}
			a.report(a.object.origin(""), exposure.AccessControlNotEnforced,
				fmt.Sprintf("%s has %.100q, which is not enforced there, so the object is not served", other, key),
				"move the annotation to the Ingress, the HTTPRoute or the Gateway")
			return false
		}
	}
	return true
}

// services returns, once each, those that an Ingress or a route leads to.
func (a annotations) services() (refs []kube.Ref) {
	o, seen := a.object, map[kube.Ref]bool{}
	add := func(ref kube.Ref) {
		if !seen[ref] && a.permits(o, ref) {
			seen[ref] = true
			refs = append(refs, ref)
		}
	}
	for _, named := range routeBackends(o) {
		add(refTo(kube.KindService, o, named.Namespace, named.Name))
	}
	if ing, ok := o.Value.(*networkingv1.Ingress); ok {
		backends := []networkingv1.IngressBackend{ptr.Deref(ing.Spec.DefaultBackend, networkingv1.IngressBackend{})}
		for _, rule := range ing.Spec.Rules {
			for _, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
				backends = append(backends, path.Backend)
			}
		}
		for _, b := range backends {
			if b.Service != nil && b.Service.Name != "" {
				add(kube.Ref{Kind: kube.KindService, Namespace: o.Namespace, Name: b.Service.Name})
			}
		}
	}
	return refs
}

// routeBackends returns the Services of a route's rules, and none for any other kind.
func routeBackends(o *Object) []gatewayv1.BackendRef {
	backends := routeOf(o).backends
	if o.Kind == kube.KindHTTPRoute || o.Kind == kube.KindGRPCRoute {
		for _, rule := range httpRules(o) {
			for _, b := range rule.BackendRefs {
				backends = append(backends, b.BackendRef)
			}
		}
	}
	return slices.DeleteFunc(backends, func(b gatewayv1.BackendRef) bool {
		return ptr.Deref(b.Group, "") != "" || ptr.Deref(b.Kind, "Service") != "Service"
	})
}
