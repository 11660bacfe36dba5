package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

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

// addressOf reads the annotations that move o off its node's own addresses.
func (t *translator) addressOf(o *Object) exposure.Address {
	a := annotations{t, o, exposure.InvalidVIP}
	text, onVIP := a.lookup(annotationVIP)
	switch group := groupOf(o); {
	case group != "" && !t.isMember(o):
		t.report(a.origin(annotationProxyGroup), a.reason, fmt.Sprintf("the object belongs to the proxy group %q, and is not served here", group),
			"run with --proxy-group "+group+", or remove the annotation")
		return exposure.Address{Unusable: true}
	case t.isMember(o):
		address := a.ownService()
		if onVIP {
			t.report(a.origin(annotationVIP), a.reason, "a proxy group's Service has an address of its own", "keep one of the two annotations")
			address.Unusable = true
		}
		return address
	case onVIP:
		vips, err := exposure.ParseVIPs(text)
		err = cmp.Or(checkCount(vips), err)
		if err != nil {
			t.add(exposure.ProblemFrom(a.origin(annotationVIP), a.reason, err))
		}
		return exposure.Address{VIPs: vips, Unusable: err != nil}
	}
	return exposure.Address{}
}

func checkCount(vips []exposure.VIP) error {
	if len(vips) > maxVIPs {
		return exposure.Mistakef("%d addresses are past the limit of %d", len(vips), maxVIPs).Cure("give fewer")
	}
	return nil
}

// isOnVIP reports whether the object in hand will be served off its node's own addresses.
func (t *translator) isOnVIP() bool {
	asked := t.at.Address
	return asked.Service != nil || len(asked.VIPs) > 0 || len(t.VIPs) > 0 && !asked.Unusable && !t.GivesNode(t.at.Object)
}

func (a annotations) ownService() exposure.Address {
	origin, label := serviceLabel(a)
	name, err := exposure.ParseServiceName(label)
	if err != nil {
		a.add(exposure.ProblemFrom(origin, a.reason, err))
	}
	return exposure.Address{Origin: origin, Service: &exposure.Service{Origin: a.object.origin(""), Name: name}, Unusable: err != nil}
}

// serviceLabel names a member's Service as the operator does, and an Ingress with no TLS host by its annotation.
func serviceLabel(a annotations) (exposure.Origin, string) {
	o := a.object
	switch value := o.Value.(type) {
	case *networkingv1.Ingress:
		if tls := value.Spec.TLS; len(tls) > 0 && len(tls[0].Hosts) > 0 && !strings.HasPrefix(tls[0].Hosts[0], "*") {
			label, _, _ := strings.Cut(tls[0].Hosts[0], ".")
			return o.origin("spec.tls[0].hosts[0]"), label
		}
		if label, ok := a.lookup(annotationHostname); ok {
			return a.origin(annotationHostname), label
		}
		return o.origin("metadata.name"), joinLabel(o.Namespace, o.Name, "ingress")
	case *corev1.Service, *gatewayv1.Gateway:
		if label, ok := a.lookup(annotationHostname); ok {
			return a.origin(annotationHostname), label
		}
	}
	return o.origin("metadata.name"), joinLabel(o.Namespace, o.Name)
}

// servicePorts returns the TCP ports of a member's Service. None stand for all, and for UDP too.
func servicePorts(kind kube.Kind, listeners []exposure.Listener) (ports []uint16) {
	if kind == kube.KindService {
		return nil
	}
	if kind == kube.KindIngress {
		ports = []uint16{httpsPort}
		if slices.ContainsFunc(listeners, func(l exposure.Listener) bool { return l.Kind == exposure.KindHTTP && l.Serves() }) {
			ports = append(ports, httpPort)
		}
		return ports
	}
	for _, l := range listeners {
		if l.Kind == exposure.KindUDP {
			return nil
		}
		ports = append(ports, l.Port)
	}
	return slices.Compact(slices.Sorted(slices.Values(ports)))
}
