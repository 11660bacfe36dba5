package manifest

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// destination is where on the tailnet one object goes, and what it puts there.
type destination struct {
	// vips is empty for the node's own addresses.
	vips []exposure.VIP
	// service is set for a member of the proxy group.
	service *exposure.Service
	// lost is set if the object asks for an address that it cannot have. It then has
	// none: any other would be under other access rules.
	lost bool
	// outvoted is set if the object asks for other tags than the node will. It then does not name the node.
	outvoted bool
	// askedTags holds the objects whose tags have been noted: this one, its routes and its canaries.
	askedTags map[string]bool
	part      exposure.Site
}

func (p *destination) onService() bool { return len(p.vips) > 0 && p.vips[0].Service != "" }

// groupOf returns the proxy group that an object asks for. The operator's egress
// Services have the same annotation, and must never be exposed.
func groupOf(o *Object) string {
	group, _ := annotation(o.Value, annotationProxyGroup)
	return strings.ToLower(group)
}

func (t *translator) isMember(o *Object) bool {
	if o.Kind != kube.KindIngress && o.Kind != kube.KindService || t.ProxyGroup == "" || isEgress(o) {
		return false
	}
	group := groupOf(o)
	_, onVIP := annotation(o.Value, annotationVIP)
	if group == "" && t.ServicePerObject && !onVIP {
		return o.Role == Named || readers[o.Kind].isOurs(t, o)
	}
	return group == t.ProxyGroup
}

// locate reads the annotations that move o off the node's own addresses.
func (t *translator) locate(o *Object) *destination {
	a := annotations{t, o, exposure.InvalidVIP}
	text, onVIP := a.lookup(annotationVIP)
	switch group := groupOf(o); {
	case group != "" && !t.isMember(o):
		t.report(a.origin(annotationProxyGroup), a.reason, fmt.Sprintf("the object belongs to the proxy group %q, and is not served here", group),
			"run with --proxy-group "+group+", or remove the annotation")
		return &destination{lost: true}
	case t.isMember(o):
		p := t.locateMember(a)
		if onVIP {
			t.report(a.origin(annotationVIP), a.reason, "a proxy group's Service has an address of its own", "keep one of the two annotations")
			p.lost = true
		}
		return p
	case onVIP:
		vips, err := exposure.ParseVIPs(text)
		if len(vips) > maxVIPs {
			err = exposure.Mistakef("%d addresses are past the limit of %d", len(vips), maxVIPs).Cure("give fewer")
		}
		if err != nil {
			t.add(exposure.ProblemFrom(a.origin(annotationVIP), a.reason, err))
		}
		return &destination{vips: vips, lost: err != nil}
	}
	return &destination{vips: t.VIPs}
}

func (t *translator) locateMember(a annotations) *destination {
	origin, label := serviceLabel(a)
	name, err := exposure.ParseServiceName(label)
	p := &destination{service: &exposure.Service{Origin: a.object.origin(""), Name: name}, vips: []exposure.VIP{{Service: name}}}
	if first, taken := t.services[name]; err != nil {
		t.add(exposure.ProblemFrom(origin, a.reason, err))
		p.lost = true
	} else if taken {
		t.report(origin, exposure.IdentityConflict, fmt.Sprintf("%s is already the Service of %s", name, first), "give each object a name of its own")
		p.service, p.lost = nil, true
	} else {
		t.services[name] = p.service.Origin
	}
	return p
}

// serviceLabel names a member's Service as the operator does.
func serviceLabel(a annotations) (exposure.Origin, string) {
	o := a.object
	switch value := o.Value.(type) {
	case *networkingv1.Ingress:
		if tls := value.Spec.TLS; len(tls) > 0 && len(tls[0].Hosts) > 0 && !strings.HasPrefix(tls[0].Hosts[0], "*") {
			label, _, _ := strings.Cut(tls[0].Hosts[0], ".")
			return o.origin("spec.tls[0].hosts[0]"), label
		}
		return o.origin("metadata.name"), joinLabel(o.Namespace, o.Name, "ingress")
	case *corev1.Service, *gatewayv1.Gateway:
		if label, ok := a.lookup(annotationHostname); ok {
			return a.origin(annotationHostname), label
		}
	}
	return o.origin("metadata.name"), joinLabel(o.Namespace, o.Name)
}

// settle adds what the object in hand exposes to the Spec.
func (t *translator) settle(kind kube.Kind) {
	p := t.at
	if !p.lost {
		t.spec.Expose(p.part, p.vips...)
	}
	if p.service == nil {
		return
	}
	p.service.Refused = p.lost || !slices.ContainsFunc(p.part.Listeners, exposure.Listener.Serves)
	if len(p.service.Tags) == 0 && !t.IgnoreTags {
		p.service.Tags = []string{exposure.DefaultTag}
	}
	if kind == kube.KindIngress {
		p.service.Ports = []uint16{httpsPort}
	}
	if kind == kube.KindGateway {
		p.service.Ports = tcpPortsOf(p.part.Listeners)
	} else if slices.ContainsFunc(p.part.Listeners, func(l exposure.Listener) bool { return l.Kind == exposure.KindHTTP && l.Serves() }) {
		p.service.Ports = append(p.service.Ports, httpPort)
	}
	t.spec.Services = append(t.spec.Services, *p.service)
}

// tcpPortsOf returns none, which stands for all, if there is UDP.
func tcpPortsOf(listeners []exposure.Listener) (ports []uint16) {
	for _, l := range listeners {
		if l.Kind == exposure.KindUDP {
			return nil
		}
		ports = append(ports, l.Port)
	}
	return slices.Compact(slices.Sorted(slices.Values(ports)))
}
