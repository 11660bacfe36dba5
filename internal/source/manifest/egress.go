package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

const (
	annotationTargetFQDN  = "tailscale.com/tailnet-fqdn"
	annotationTargetIP    = "tailscale.com/tailnet-ip"
	annotationOldTargetIP = "tailscale.com/ts-tailnet-target-ip"
)

// EgressAnnotations returns those that name the target of an egress Service.
func EgressAnnotations() []string {
	return []string{annotationTargetFQDN, annotationTargetIP, annotationOldTargetIP}
}

// EgressOptions are for a cluster. Without Pods, no egress Service there is ours.
type EgressOptions struct {
	// Pods are the labels of the appliance's pods, which are in Namespace.
	Pods      map[string]string
	Namespace string
	// Group is the proxy group whose Services are ours, beside those that name none.
	Group string
}

// isEgress is also true of a Service with a near miss of a target's annotation. One that is less
// near counts only on the operator's form of an egress Service, which is an ExternalName that is not exposed.
func isEgress(o *Object) bool {
	svc, isService := o.Value.(*corev1.Service)
	if !isService {
		return false
	}
	for written := range svc.Annotations {
		if key := plainKey(written); !strings.HasPrefix(key, "tailscale.com/") || !strings.Contains(key, "tailnet-") {
			continue
		}
		_, isExposed := annotation(svc, annotationExpose)
		if meantKey(written, EgressAnnotations()) != "" || isExternal(svc) && !isExposed {
			return true
		}
	}
	return false
}

// carries reports whether o is an egress Service of ours.
func (t *translator) carries(o *Object) bool {
	if !isEgress(o) {
		return false
	} else if !t.InCluster {
		return true
	}
	group := groupOf(o)
	return len(t.Egress.Pods) > 0 && (group == "" || group == t.Egress.Group) &&
		o.Role != Dependency && o.Role != Named && !o.Unselected && o.Value.GetDeletionTimestamp() == nil
}

// egress is the translation of one such Service.
type egress struct {
	annotations
	service *corev1.Service
	target  exposure.Host
	ports   []corev1.ServicePort
}

// carryAll takes them oldest first.
func (t *translator) carryAll(objects []*Object) {
	var proxied []*egress
	for _, o := range objects {
		e := t.readEgress(o)
		switch {
		case e == nil:
		case !t.InCluster:
			e.listenOnHost()
		case e.selectsOurPods():
			e.listenOnTargetPorts()
		default:
			proxied = append(proxied, e)
		}
	}
	t.closeRefusedPorts()
	if len(t.Egress.Pods) > 0 {
		t.planProxyServices(objects, proxied)
	}
}

// readEgress returns nil for one that cannot be carried.
func (t *translator) readEgress(o *Object) *egress {
	e := &egress{annotations: annotations{t, o, exposure.InvalidService}, service: o.Value.(*corev1.Service)}
	if t.InCluster && HeldByOperator(o) {
		t.report(o.origin("metadata.finalizers"), exposure.ManagedByOperator, "the Tailscale operator holds this object, so it is left alone",
			"stop the operator, then remove the finalizer")
		return nil
	}
	t.begin(o, "egress")
	t.at.StaysHome = true
	state := &egressState{grouped: groupOf(o) != ""}
	t.subject(o).egress = state
	isValid := t.tooLarge[o] == nil && e.read()
	state.valid = t.finish() && isValid
	if !state.valid {
		return nil
	}
	return e
}

func (e *egress) read() (isValid bool) {
	t, o := e.translator, e.object
	if !t.sound(o) || !e.vetPlainObject() || !e.vetSourceRanges() || !e.readTarget() || !e.readPorts() || !t.askForTags(e.origin(annotationTags), e.reason, e.text(annotationTags)) {
		return false
	}
	honoured := append(EgressAnnotations(), annotationTags, annotationProxyGroup)
	for _, key := range slices.Sorted(maps.Keys(e.service.Annotations)) {
		if isOurKey(key) && !slices.Contains(honoured, plainKey(key)) {
			t.warn(e.origin(key), exposure.AnnotationIgnored, "this annotation has no effect on an egress Service", "check its spelling, or remove it")
		}
	}
	return true
}

// vetSourceRanges refuses them, since Kubernetes applies them only to a load balancer's address.
func (e *egress) vetSourceRanges() bool {
	ranges := strings.Join(e.service.Spec.LoadBalancerSourceRanges, ",")
	if ranges == "" || admitsEveryone(ranges) {
		return true
	}
	e.report(e.object.origin("spec.loadBalancerSourceRanges"), exposure.AccessControlNotEnforced,
		"an egress Service does not enforce source ranges, so it is not served", "restrict its callers with a NetworkPolicy, then remove the field")
	return false
}

func (e *egress) readTarget() bool {
	keys := slices.DeleteFunc(EgressAnnotations(), func(key string) bool { return e.text(key) == "" })
	if len(keys) != 1 {
		e.report(e.object.origin("metadata.annotations"), e.reason, fmt.Sprintf("the Service names %d targets", len(keys)),
			"give exactly one of "+annotationTargetFQDN+" and "+annotationTargetIP)
		return false
	}
	var err error
	e.target, err = exposure.ParseTarget(e.text(keys[0]))
	if err == nil && keys[0] != annotationTargetFQDN && e.target.Name != "" {
		err = exposure.Mistakef("%q is not an IP address", e.target.Name).Cure("write one, or use %s", annotationTargetFQDN)
	}
	if err != nil {
		e.add(exposure.ProblemFrom(e.origin(keys[0]), e.reason, err))
	}
	return err == nil
}

func (e *egress) readPorts() bool {
	if e.service.Spec.ClusterIP == corev1.ClusterIPNone {
		e.report(e.object.origin("spec.clusterIP"), e.reason, "a headless Service cannot lead to the tailnet", "remove the field")
		return false
	}
	if len(e.service.Spec.Ports) == 0 {
		e.warn(e.object.origin("spec.ports"), exposure.PortsGuessed, "the Service declares no port, so only TCP 80 and 443 are carried",
			"list the ports that its callers use")
		e.ports = []corev1.ServicePort{{Port: httpPort}, {Port: httpsPort}}
	}
	for i, port := range e.service.Spec.Ports {
		if protocolOf(port) == corev1.ProtocolSCTP || !validPort(port.Port) {
			e.report(e.object.origin(fmt.Sprintf("spec.ports[%d]", i)), e.reason, fmt.Sprintf("%s port %d cannot be carried", protocolOf(port), port.Port),
				"use TCP or UDP, and a number from 1 to 65535")
			return false
		}
		e.ports = append(e.ports, port)
	}
	return true
}

// egressAt returns one of the Service's ports, with no target yet.
func (e *egress) egressAt(i int, port corev1.ServicePort, at netip.AddrPort) exposure.Egress {
	return exposure.Egress{
		Origin: e.object.origin(fmt.Sprintf("spec.ports[%d]", i)), Role: exposure.EgressForward,
		Socket: exposure.Socket{Protocol: exposure.Protocol(strings.ToLower(string(protocolOf(port)))), Addr: at},
	}
}

// listen carries one of the Service's ports from a socket of the host. proxy Service may be nil.
func (e *egress) listen(i int, at netip.AddrPort, proxy *corev1.Service) {
	port := e.ports[i]
	carried := e.egressAt(i, port, at)
	carried.Target = exposure.Endpoint{Host: e.target, Port: uint16(port.Port)}
	if proxy != nil {
		for _, text := range proxy.Spec.ClusterIPs {
			if addr, err := netip.ParseAddr(text); err == nil {
				carried.ClusterIPs = append(carried.ClusterIPs, netip.AddrPortFrom(addr, uint16(port.Port)))
			}
		}
	}
	e.spec.Outbound.Egress = append(e.spec.Outbound.Egress, carried)
}

// ownPort returns the port on which the Service itself says to listen.
func (e *egress) ownPort(i int) (uint16, bool) {
	port := e.ports[i]
	number := cmp.Or(port.TargetPort.IntVal, port.Port)
	if port.TargetPort.StrVal != "" || !validPort(number) {
		e.report(e.object.origin(fmt.Sprintf("spec.ports[%d].targetPort", i)), e.reason, fmt.Sprintf("%q is not a port's number", port.TargetPort.String()),
			"write the number on which the appliance is to listen")
		return 0, false
	}
	return uint16(number), true
}

// listenOnHost is for a file. Its clusterIP, if it has one, is an address of the host.
func (e *egress) listenOnHost() {
	addr, err := netip.ParseAddr(cmp.Or(strings.TrimSpace(e.service.Spec.ClusterIP), "127.0.0.1"))
	if err != nil {
		e.report(e.object.origin("spec.clusterIP"), e.reason, fmt.Sprintf("%q is not an IP address", e.service.Spec.ClusterIP),
			"write the address to listen on, or remove the field for loopback")
		return
	}
	for i := range e.ports {
		if port, ok := e.ownPort(i); ok {
			e.listen(i, netip.AddrPortFrom(addr, port), nil)
		}
	}
}

// selectsOurPods reports whether the user has led the Service to the appliance, so that it needs no change.
func (e *egress) selectsOurPods() bool {
	selector := e.service.Spec.Selector
	return e.object.Namespace == e.Egress.Namespace && !isExternal(e.service) && len(selector) > 0 &&
		(hasLabels(selector, e.Egress.Pods) || hasLabels(e.Egress.Pods, selector))
}

func hasLabels(have, want map[string]string) bool {
	for key, value := range want {
		if have[key] != value {
			return false
		}
	}
	return true
}

func (e *egress) listenOnTargetPorts() {
	for i := range e.ports {
		port, ok := e.ownPort(i)
		if port >= firstPodPort && port < firstPodPort+podPorts {
			e.report(e.object.origin(fmt.Sprintf("spec.ports[%d].targetPort", i)), e.reason, fmt.Sprintf("the pods' port %d is kept for other egress Services", port),
				fmt.Sprintf("give a targetPort outside %d to %d", firstPodPort, firstPodPort+podPorts-1))
		} else if ok {
			e.listen(i, netip.AddrPortFrom(netip.Addr{}, port), e.service)
		}
	}
	e.subject(e.object).egress.configured = true
	e.subject(e.object).egress.reached = e.hasReadyPods(e.object.Ref, e.service.Spec.Ports)
}

// closeRefusedPorts keeps the sockets that callers of a Service arrive at from all others, even if that Service is
// refused or is another appliance's. Kubernetes sends the callers there all the same.
func (t *translator) closeRefusedPorts() {
	carried := map[exposure.Origin]bool{}
	for _, e := range t.spec.Outbound.Egress {
		carried[e.Origin] = true
	}
	var closed []exposure.Egress
	for _, o := range t.byRef {
		service, isService := o.Value.(*corev1.Service)
		e := egress{annotations: annotations{t, o, exposure.InvalidService}, service: service}
		if !isService || t.InCluster && (len(t.Egress.Pods) == 0 || !e.selectsOurPods()) || !mayBeEgress(o) {
			continue
		}
		closed = append(closed, slices.DeleteFunc(e.arrivals(), func(at exposure.Egress) bool { return carried[at.Origin] })...)
	}
	slices.SortStableFunc(closed, func(a, b exposure.Egress) int { return strings.Compare(a.Origin.Object, b.Origin.Object) })
	t.spec.Outbound.Closed = closed
}

// mayBeEgress is also true of a Service whose target's annotation is misspelt.
func mayBeEgress(o *Object) bool {
	for key := range o.Value.GetAnnotations() {
		if meantKey(key, EgressAnnotations()) != "" {
			return true
		}
	}
	return isEgress(o)
}

// arrivals returns the sockets to which the Service's own spec sends its callers.
func (e *egress) arrivals() (all []exposure.Egress) {
	var addr netip.Addr
	if !e.InCluster {
		addr, _ = netip.ParseAddr(cmp.Or(strings.TrimSpace(e.service.Spec.ClusterIP), "127.0.0.1")) // one that cannot be read may be any
	}
	ports := e.service.Spec.Ports
	if len(ports) == 0 {
		ports = []corev1.ServicePort{{Port: httpPort}, {Port: httpsPort}}
	}
	for i, port := range ports {
		number := cmp.Or(port.TargetPort.IntVal, port.Port)
		if e.service.Spec.ClusterIP == corev1.ClusterIPNone { // nothing translates the port
			number = port.Port
		} else if e.InCluster && port.TargetPort.StrVal != "" { // no port of egress has a name
			continue
		}
		if validPort(number) {
			all = append(all, e.egressAt(i, port, netip.AddrPortFrom(addr, uint16(number))))
		}
	}
	return all
}

// hasReadyPods reports whether each of a Service's ports leads somewhere.
func (t *translator) hasReadyPods(service kube.Ref, ports []corev1.ServicePort) bool {
	all := true
	for _, port := range ports {
		pool := t.followEndpoints(service, port, exposure.Pool{})
		all = all && len(t.spec.Pools[pool].Endpoints) > 0
	}
	return all
}
