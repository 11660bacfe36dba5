package manifest

import (
	"fmt"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func (t *translator) service(o *Object) {
	svc := o.Value.(*corev1.Service)
	a := annotations{t, o, exposure.InvalidService}
	if !t.sound(o) || !a.vet() || !a.isExposeValid() || !t.askForTags(a.origin(annotationTags), a.reason, a.text(annotationTags)) {
		return
	}
	allowed, enforced := a.readServiceRanges(svc)
	if !enforced {
		return
	}
	defer t.at.admitOnly(allowed)
	if name, ok := a.lookup(annotationHostname); ok && t.at.Address.Service == nil {
		t.askForName(a.origin(annotationHostname), a.reason, name)
	}
	t.suggestName(o.Namespace, o.Name)
	proxy := exposure.ProxyProtocol(a.oneOf(annotationProxyProtocol, string(exposure.ProxyV1), string(exposure.ProxyV2)))

	// This is how the operator's users expose a host outside the cluster.
	if isExternal(svc) && len(svc.Spec.Ports) == 0 {
		t.forwardAll(o.origin("spec.externalName"), a.reason, svc.Spec.ExternalName, proxy)
		return
	} else if len(svc.Spec.Ports) == 0 {
		t.report(o.origin("spec.ports"), a.reason, "the Service declares no port", "list the ports to expose")
	}
	for i, port := range svc.Spec.Ports {
		origin := o.origin(fmt.Sprintf("spec.ports[%d]", i))
		proto := exposure.Protocol(strings.ToLower(string(protocolOf(port))))
		if protocolOf(port) != corev1.ProtocolTCP && protocolOf(port) != corev1.ProtocolUDP {
			t.report(origin, a.reason, fmt.Sprintf("the protocol %q cannot be forwarded", port.Protocol), "use TCP or UDP")
			continue
		}
		// Through the ClusterIP, every client would be the appliance.
		pool, err := t.pool(origin, o.Ref, svc, port, affinityOf(svc) > 0)
		if err != nil {
			t.add(exposure.ProblemFrom(origin, a.reason, err))
			continue
		}
		// Another cluster may host the same Service, and should then get its traffic.
		if t.at.Address.Service != nil && t.InCluster && !isExternal(svc) {
			if pods := t.followEndpoints(o.Ref, port, exposure.Pool{Affinity: affinityOf(svc)}); len(t.spec.Pools[pods].Endpoints) == 0 {
				pool = pods
			}
		}
		t.checkEndpoints(origin, pool, svc, port)
		t.at.part.Listeners = append(t.at.part.Listeners, exposure.Forward(origin, proto, uint16(port.Port), pool, proxy))
	}
}

// readServiceRanges prefers the field to the annotation, as Kubernetes does.
func (a annotations) readServiceRanges(svc *corev1.Service) (allowed []netip.Prefix, ok bool) {
	origin, text := a.object.origin("spec.loadBalancerSourceRanges"), strings.Join(svc.Spec.LoadBalancerSourceRanges, ",")
	if text == "" {
		origin, text = a.origin(annotationSourceRanges), a.text(annotationSourceRanges)
	}
	allowed, err := allowedSources(text)
	if err != nil {
		a.add(exposure.ProblemFrom(origin, exposure.InvalidPolicy, fmt.Errorf("nobody is served, because %w", err)))
	}
	a.checkSources(origin, allowed)
	return allowed, err == nil
}

func (d *draft) admitOnly(sources []netip.Prefix) {
	for _, l := range d.part.Listeners {
		l.Streams[0].Allow = sources
	}
}

func (a annotations) isExposeValid() bool {
	_, annotated := a.lookup(annotationExpose)
	return !annotated || a.object.Role == Named || a.oneOf(annotationExpose, "true", "false") != ""
}

func (t *translator) forwardAll(origin exposure.Origin, reason exposure.Reason, host string, proxy exposure.ProxyProtocol) {
	pool, err := t.hostPool(origin, host, 0)
	if err != nil {
		t.add(exposure.ProblemFrom(origin, reason, err))
		return
	}
	t.at.part.Listeners = append(t.at.part.Listeners, exposure.ForwardAll(origin, pool, proxy)...)
}

var serviceReadiness = readiness{"tsappliance.io/Ready", "Exposed", "Pending"}

// holdsAddress reports whether the API server lets svc's status hold an address.
func holdsAddress(svc *corev1.Service) bool { return svc.Spec.Type == corev1.ServiceTypeLoadBalancer }

// familiesOf returns a Service's address families, that of its ClusterIP first.
func familiesOf(svc *corev1.Service) []corev1.IPFamily {
	if len(svc.Spec.IPFamilies) > 0 {
		return svc.Spec.IPFamilies
	}
	if addr, _ := netip.ParseAddr(svc.Spec.ClusterIP); addr.Is6() {
		return []corev1.IPFamily{corev1.IPv6Protocol}
	}
	return []corev1.IPFamily{corev1.IPv4Protocol}
}

func observeService(o *Subject) *Status {
	if o.egress != nil {
		return observeEgress(o)
	}
	svc := o.Value.(*corev1.Service)
	status := &Status{Conditions: ownCondition(svc.Status.Conditions, serviceReadiness.kind)}
	if holdsAddress(svc) {
		status.LoadBalancer = newLoadBalancer(svc.Status.LoadBalancer.Ingress...)
	}
	return status
}

func renderService(o *Subject, s *Standing) *Status {
	if o.egress != nil {
		return renderEgress(o, s)
	}
	svc := o.Value.(*corev1.Service)
	status := &Status{Conditions: serviceReadiness.conditions(o, s)}
	switch {
	case holdsAddress(svc) && s.live():
		// In any other mode, kube-proxy would capture the tailnet address.
		entry := corev1.LoadBalancerIngress{Hostname: s.Hostname, IPMode: new(corev1.LoadBalancerIPModeProxy)}
		status.LoadBalancer = atEach(entry, s.addressesOf(familiesOf(svc)...))
	case holdsAddress(svc):
		status.LoadBalancer = newLoadBalancer()
	}
	return status
}
