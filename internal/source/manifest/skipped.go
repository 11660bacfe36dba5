package manifest

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// explainSkip says why an Ingress, a Service or a Gateway is not ours, if it may have been meant to be.
// In a cluster most objects are someone else's, so only likely typos are named there.
func (t *translator) explainSkip(o *Object) {
	if class := t.byRef[kube.Ref{Kind: kube.KindGatewayClass, Name: ClassOf(o.Value)}]; o.Kind == kube.KindGateway && class != nil &&
		class.Value.(*gatewayv1.GatewayClass).Spec.ControllerName == GatewayController && !t.ownsGateway(o) {
		t.report(o.origin("spec.gatewayClassName"), exposure.InvalidGateway, "its class has the parameters of another controller, so it is not served",
			"remove spec.parametersRef from "+class.String())
	} else if o.Kind == kube.KindGateway && !t.InCluster && (!o.mentionsUs || t.sound(o)) {
		t.warn(o.origin("spec.gatewayClassName"), exposure.Skipped, fmt.Sprintf("its class is %.60q, so it is not served", ClassOf(o.Value)),
			"to serve it, add that to --class, which is "+strings.Join(t.Classes, ","))
	}
	if o.Kind != kube.KindIngress && o.Kind != kube.KindService || t.InCluster && HeldByOperator(o) {
		return
	}
	if o.Kind == kube.KindService && (o.mentionsUs || slices.ContainsFunc(o.Invalid, isAboutClass)) && !t.sound(o) {
		return // what could not be read may have made it ours
	}
	if t.findSlip(o) || t.InCluster {
		return
	}
	a := annotations{t, o, exposure.Skipped}
	group := groupOf(o)
	stray := slices.IndexFunc(Annotations(o.Kind), func(key string) bool { return isOurKey(key) && a.text(key) != "" })
	switch class := ClassOf(o.Value); {
	case isEgress(o):
		t.report(o.origin("metadata.annotations"), exposure.Skipped,
			"it leads into the tailnet, which needs an appliance with one node", "give it to one that runs without --node-per-object")
	case class != "":
		t.warn(o.origin(classField(o)), exposure.Skipped, fmt.Sprintf("its class is %.60q, so it is not served", class),
			"to serve it, add that to --class, which is "+strings.Join(t.Classes, ","))
	case a.text(annotationExpose) != "": // it says false
	case group != "":
		t.warn(a.origin(annotationProxyGroup), exposure.Skipped, fmt.Sprintf("its proxy group is %.60q, so it is not served", group),
			"to serve it, run with that as --proxy-group")
	case stray >= 0:
		t.warn(a.origin(Annotations(o.Kind)[stray]), exposure.Skipped, "the Service has this annotation, but does not ask to be exposed",
			"add "+annotationExpose+`: "true", or remove the annotation`)
	}
}

func isAboutClass(p exposure.Problem) bool {
	return files.Nearest(p.Field, []string{"spec.loadBalancerClass"}, 2) != ""
}

func classField(o *Object) string {
	const legacy = "kubernetes.io/ingress.class"
	if o.Kind == kube.KindService {
		return "spec.loadBalancerClass"
	} else if class, _ := annotation(o.Value, legacy); class == ClassOf(o.Value) {
		return "metadata.annotations[" + legacy + "]"
	}
	return "spec.ingressClassName"
}

// findSlip reports a class, a group or an annotation that would make o ours, if it were spelt or placed right.
func (t *translator) findSlip(o *Object) bool {
	a := annotations{t, o, exposure.Skipped}
	switches := []string{annotationProxyGroup}
	if o.Kind == kube.KindService {
		switches = append(switches, annotationExpose)
	}
	for _, key := range slices.Sorted(maps.Keys(o.Value.GetAnnotations())) {
		if meant := meantKey(key, switches); meant != "" && meant != plainKey(key) {
			t.typo(a.origin(key), "there is no such annotation", "write "+meant)
			return true
		}
	}
	labels := o.Value.GetLabels()
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		// The operator labels its own Services with their group.
		if meant := meantKey(key, switches); meant != "" && labels["tailscale.com/managed"] == "" {
			t.typo(o.origin("metadata.labels["+key+"]"), "this is a label", "make it the annotation "+meant)
			return true
		}
	}
	group := groupOf(o)
	if meant := misspelling(group, []string{t.ProxyGroup}); meant != "" && !isEgress(o) {
		t.typo(a.origin(annotationProxyGroup), fmt.Sprintf("its proxy group is %q", group), "write "+meant)
		return true
	}
	if meant := misspelling(ClassOf(o.Value), t.Classes); meant != "" && o.Role != Member {
		t.typo(o.origin(classField(o)), fmt.Sprintf("its class is %q", ClassOf(o.Value)), "write "+meant+", or add the class to --class")
		return true
	}
	return false
}

// typo counts as a broken edit in files, so that a reload keeps what was served.
func (t *translator) typo(origin exposure.Origin, message, cure string) {
	if t.InCluster {
		t.warn(origin, exposure.Skipped, message+", so it is not served", cure)
	} else {
		t.report(origin, exposure.InvalidManifest, message+", which looks like a typo", cure)
	}
}

// siblingSuffix is what tells the classes or groups of neighbouring appliances apart, as in edge-a and edge2.
var siblingSuffix = regexp.MustCompile(`(-[a-z]|-?[0-9]+)$`)

// misspelling returns the one of names that text is one typo away from, or "".
func misspelling(text string, names []string) string {
	const shortest = 4 // any two short names are close
	text = strings.ToLower(strings.TrimSpace(text))
	meant := files.Nearest(text, names, 1)
	if len(meant) < shortest || siblingSuffix.ReplaceAllString(text, "") == siblingSuffix.ReplaceAllString(strings.ToLower(meant), "") {
		return ""
	}
	return meant
}

// meantDomain returns the one of ourDomains that the prefix of an annotation stands for, or "".
func meantDomain(prefix string) string {
	for _, domain := range ourDomains {
		name, _, _ := strings.Cut(domain, ".")
		if files.Nearest(prefix, []string{domain, name, name + ".io", name + ".com"}, 2) != "" {
			return domain
		}
	}
	return ""
}

func isOurKey(key string) bool {
	prefix, _, _ := strings.Cut(plainKey(key), "/")
	return meantDomain(prefix) != ""
}

// meantKey returns the one of our annotations among known that key is, or stands for, or else "".
func meantKey(key string, known []string) string {
	_, name, _ := strings.Cut(plainKey(key), "/")
	if meant := files.Nearest(plainKey(key), known, 2); isOurKey(meant) {
		return meant
	}
	for _, meant := range known {
		_, meantName, _ := strings.Cut(meant, "/")
		if isOurKey(key) && isOurKey(meant) && files.Nearest(name, []string{meantName}, 1) != "" {
			return meant
		}
	}
	return ""
}
