package manifest

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// A front is a Service of the appliance's own that selects its pods, and maps each port of one
// egress Service to a port of theirs. Every replica listens as the fronts say.
const (
	labelFrontOf      = "tsappliance.io/egress-of"
	annotationFrontOf = "tsappliance.io/egress-for"

	firstPodPort, podPorts = 10000, 1000
)

// FrontChanges are the writes that would make a cluster match its egress Services.
type FrontChanges struct {
	// Save holds fronts to create, and with a resource version, to replace.
	Save   []*corev1.Service
	Delete []kube.Ref
	// Point holds the egress Services that do not lead to their fronts yet.
	Point []Pointing
}

// Pointing is the externalName that a Service is to have.
type Pointing struct {
	Object       *Object
	ExternalName string
}

// FrontLabel is the selector of the appliance's fronts.
func (o EgressOptions) FrontLabel() string { return labelFrontOf + "=" + o.owner() }

func (o EgressOptions) owner() string {
	sum := sha256.Sum256([]byte(labels.Set(o.Pods).String()))
	return fmt.Sprintf("%x", sum[:8])
}

func (t *translator) frontRef(o *Object) kube.Ref {
	const longest = 63 - len("ts--0123456789")
	sum := sha256.Sum256([]byte(t.Egress.owner() + " " + o.String()))
	stem := strings.TrimRight(o.Name[:min(len(o.Name), longest)], "-")
	return kube.Ref{Kind: kube.KindService, Namespace: t.Egress.Namespace, Name: fmt.Sprintf("ts-%s-%x", stem, sum[:5])}
}

func (t *translator) isFront(o *Object) bool {
	return o != nil && o.Kind == kube.KindService && o.Namespace == t.Egress.Namespace && o.Value.GetLabels()[labelFrontOf] == t.Egress.owner()
}

// podPortOwners says which front, or other Service, has each port of the pods.
type podPortOwners map[int32]kube.Ref

// planFronts keeps the front of a Service that is refused, so that a mistake does not cost its address.
func (t *translator) planFronts(all []*Object, fronted []*egress) {
	owners, kept := podPortOwners{}, map[kube.Ref]bool{}
	for _, e := range slices.Concat(t.spec.Outbound.Egress, t.spec.Outbound.Closed) {
		owners[int32(e.Socket.Addr.Port())] = kube.Ref{}
	}
	for _, o := range all {
		kept[t.frontRef(o)] = t.subject(o).egress == nil || !t.subject(o).egress.configured
	}
	var fronts []*Object
	for _, o := range t.byRef {
		if t.isFront(o) {
			fronts = append(fronts, o)
		}
	}
	slices.SortFunc(fronts, func(a, b *Object) int { return cmp.Or(compareAge(a, b), strings.Compare(a.Name, b.Name)) })
	for _, front := range fronts {
		for _, port := range front.Value.(*corev1.Service).Spec.Ports {
			if _, taken := owners[port.TargetPort.IntVal]; !taken {
				owners[port.TargetPort.IntVal] = front.Ref
			}
		}
		if !kept[front.Ref] {
			t.result.Fronts.Delete = append(t.result.Fronts.Delete, front.Ref)
		}
	}
	for _, e := range fronted {
		e.planFront(owners)
	}
}

// take starts from a hash, so that a port which has just been freed is seldom given to another
// target while some replica still has the last one there.
func (owners podPortOwners) take(front kube.Ref, name string) (int32, bool) {
	sum := sha256.Sum256([]byte(front.Name + " " + name))
	for i := range int32(podPorts) {
		port := firstPodPort + (int32(binary.BigEndian.Uint16(sum[:]))+i)%podPorts
		if _, taken := owners[port]; !taken {
			owners[port] = front
			return port, true
		}
	}
	return 0, false
}

func (e *egress) planFront(owners podPortOwners) {
	ref, have := e.frontRef(e.object), new(corev1.Service)
	if o := e.byRef[ref]; e.isFront(o) {
		have = o.Value.(*corev1.Service)
	} else if o != nil {
		e.report(e.object.origin(""), exposure.EgressNotWritten, fmt.Sprintf("%s is in the way, and lacks the label %s", ref, e.Egress.FrontLabel()), "delete it")
		return
	}
	var ports []corev1.ServicePort
	for i, asked := range e.ports {
		port := corev1.ServicePort{Name: fmt.Sprintf("%s-%d", strings.ToLower(string(protocolOf(asked))), asked.Port), Protocol: protocolOf(asked), Port: asked.Port}
		j := slices.IndexFunc(have.Spec.Ports, func(p corev1.ServicePort) bool { return samePort(p, port) && owners.has(ref, p.TargetPort.IntVal) })
		if j >= 0 {
			port.TargetPort = have.Spec.Ports[j].TargetPort
			e.listen(i, netip.AddrPortFrom(netip.Addr{}, uint16(port.TargetPort.IntVal)), have)
		} else if number, ok := owners.take(ref, port.Name); ok {
			port.TargetPort = intstr.FromInt32(number)
		} else {
			e.report(e.object.origin("spec.ports"), exposure.EgressNotWritten, fmt.Sprintf("older Services have all %d ports of the appliance's pods", podPorts),
				"give some to another appliance")
			return
		}
		ports = append(ports, port)
	}
	upToDate := have.Spec.Type == corev1.ServiceTypeClusterIP && maps.Equal(have.Spec.Selector, e.Egress.Pods) &&
		slices.EqualFunc(have.Spec.Ports, ports, func(a, b corev1.ServicePort) bool { return samePort(a, b) && a.TargetPort == b.TargetPort })
	if !upToDate {
		e.result.Fronts.Save = append(e.result.Fronts.Save, e.frontWith(ref, have, ports))
		return
	}
	name := fmt.Sprintf("%s.%s.svc.%s", ref.Name, ref.Namespace, e.Egress.Domain)
	state := e.subject(e.object).egress
	state.configured = e.service.Spec.Type == corev1.ServiceTypeExternalName && e.service.Spec.ExternalName == name
	state.reached = e.hasReadyPods(ref, ports)
	if !state.configured {
		e.result.Fronts.Point = append(e.result.Fronts.Point, Pointing{e.object, name})
	}
}

func (owners podPortOwners) has(front kube.Ref, port int32) bool {
	return owners[port] == front && port >= firstPodPort && port < firstPodPort+podPorts
}

func samePort(a, b corev1.ServicePort) bool {
	return a.Name == b.Name && a.Port == b.Port && a.Protocol == b.Protocol
}

func (e *egress) frontWith(ref kube.Ref, have *corev1.Service, ports []corev1.ServicePort) *corev1.Service {
	front := have.DeepCopy()
	front.Name, front.Namespace, front.ManagedFields = ref.Name, ref.Namespace, nil
	metav1.SetMetaDataLabel(&front.ObjectMeta, labelFrontOf, e.Egress.owner())
	metav1.SetMetaDataAnnotation(&front.ObjectMeta, annotationFrontOf, e.object.Namespace+"/"+e.object.Name)
	front.Spec.Type, front.Spec.Selector, front.Spec.Ports = corev1.ServiceTypeClusterIP, e.Egress.Pods, ports
	front.Spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyPreferDualStack)
	return front
}
