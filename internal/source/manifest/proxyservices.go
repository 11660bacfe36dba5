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

// A proxy Service is a Service of the appliance's own that selects its pods, and maps each port of one
// egress Service to a port of theirs. Every replica listens as the proxy Services say.
const (
	labelProxyServiceOf      = "tsappliance.io/egress-of"
	annotationProxyServiceOf = "tsappliance.io/egress-for"

	firstPodPort, podPorts = 10000, 1000
)

// ProxyServiceChanges are the writes that would make a cluster match its egress Services.
type ProxyServiceChanges struct {
	// Save holds proxy Services to create, and with a resource version, to replace.
	Save   []*corev1.Service
	Delete []kube.Ref
	// Point holds the egress Services that do not lead to their proxy Services yet.
	Point []Pointing
}

// Pointing is the externalName that a Service is to have.
type Pointing struct {
	Object       *Object
	ExternalName string
}

// ProxyServiceLabel is the selector of the appliance's proxy Services.
func (o EgressOptions) ProxyServiceLabel() string { return labelProxyServiceOf + "=" + o.owner() }

func (o EgressOptions) owner() string {
	sum := sha256.Sum256([]byte(labels.Set(o.Pods).String()))
	return fmt.Sprintf("%x", sum[:8])
}

func (t *translator) proxyRef(o *Object) kube.Ref {
	const longest = 63 - len("ts--0123456789")
	sum := sha256.Sum256([]byte(t.Egress.owner() + " " + o.String()))
	stem := strings.TrimRight(o.Name[:min(len(o.Name), longest)], "-")
	return kube.Ref{Kind: kube.KindService, Namespace: t.Egress.Namespace, Name: fmt.Sprintf("ts-%s-%x", stem, sum[:5])}
}

func (t *translator) isProxyService(o *Object) bool {
	return o != nil && o.Kind == kube.KindService && o.Namespace == t.Egress.Namespace && o.Value.GetLabels()[labelProxyServiceOf] == t.Egress.owner()
}

// podPortOwners says which proxy Service, or other Service, has each port of the pods.
type podPortOwners map[int32]kube.Ref

// planProxyServices keeps the proxy Service of a Service that is refused, so that a mistake does not cost its address.
func (t *translator) planProxyServices(all []*Object, proxied []*egress) {
	owners, kept := podPortOwners{}, map[kube.Ref]bool{}
	for _, e := range slices.Concat(t.spec.Outbound.Egress, t.spec.Outbound.Closed) {
		owners[int32(e.Socket.Addr.Port())] = kube.Ref{}
	}
	for _, o := range all {
		isAllowed := t.rightsOf(o.Namespace).Egress() == nil // otherwise it would keep some of the pods' ports
		kept[t.proxyRef(o)] = isAllowed && (t.subject(o).egress == nil || !t.subject(o).egress.configured)
	}
	var proxies []*Object
	for _, o := range t.byRef {
		if t.isProxyService(o) {
			proxies = append(proxies, o)
		}
	}
	slices.SortFunc(proxies, func(a, b *Object) int { return cmp.Or(compareAge(a, b), strings.Compare(a.Name, b.Name)) })
	shares := portShares{byNamespace: map[string]int{}}
	for _, proxy := range proxies {
		namespace, _, _ := strings.Cut(proxy.Value.GetAnnotations()[annotationProxyServiceOf], "/")
		for _, port := range proxy.Value.(*corev1.Service).Spec.Ports {
			if _, taken := owners[port.TargetPort.IntVal]; !taken {
				owners[port.TargetPort.IntVal] = proxy.Ref
				shares.add(namespace, 1)
			}
		}
		if !kept[proxy.Ref] {
			t.result.ProxyServices.Delete = append(t.result.ProxyServices.Delete, proxy.Ref)
		}
	}
	for _, e := range proxied {
		e.planProxyService(owners, &shares)
	}
}

// portShares counts the ports of the pods that egress Services have.
type portShares struct {
	byNamespace map[string]int
	all         int
}

func (s *portShares) add(namespace string, ports int) {
	s.byNamespace[namespace] += ports
	s.all += ports
}

// hasRoom reports whether a namespace would, with more ports, still leave as many free as it has. No port is ever taken back.
func (s *portShares) hasRoom(namespace string, more int) bool {
	return s.byNamespace[namespace]+more <= podPorts-s.all-more
}

// take starts from a hash, so that a port which has just been freed is seldom given to another
// target while some replica still has the last one there.
func (owners podPortOwners) take(proxy kube.Ref, name string) (int32, bool) {
	sum := sha256.Sum256([]byte(proxy.Name + " " + name))
	for i := range int32(podPorts) {
		port := firstPodPort + (int32(binary.BigEndian.Uint16(sum[:]))+i)%podPorts
		if _, taken := owners[port]; !taken {
			owners[port] = proxy
			return port, true
		}
	}
	return 0, false
}

func (e *egress) planProxyService(owners podPortOwners, shares *portShares) {
	ref, have := e.proxyRef(e.object), new(corev1.Service)
	if o := e.byRef[ref]; e.isProxyService(o) {
		have = o.Value.(*corev1.Service)
	} else if o != nil {
		e.report(e.object.origin(""), exposure.EgressNotWritten, fmt.Sprintf("%s is in the way, and lacks the label %s", ref, e.Egress.ProxyServiceLabel()), "delete it")
		return
	}
	// The appliance's own namespace is the admin's, and has no share.
	namespace, more := e.object.Namespace, max(len(e.ports)-len(have.Spec.Ports), 0)
	if more > 0 && namespace != e.Egress.Namespace && !shares.hasRoom(namespace, more) {
		e.report(e.object.origin("spec.ports"), exposure.EgressNotWritten,
			fmt.Sprintf("its namespace would have more of the pods' %d ports than are left for the others", podPorts),
			"remove some ports of this namespace's egress Services, or give some to another appliance")
		return
	}
	shares.add(namespace, more)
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
		e.result.ProxyServices.Save = append(e.result.ProxyServices.Save, e.proxyWith(ref, have, ports))
		return
	}
	name := fmt.Sprintf("%s.%s.svc.%s", ref.Name, ref.Namespace, e.ClusterDomain)
	state := e.subject(e.object).egress
	state.configured = e.service.Spec.Type == corev1.ServiceTypeExternalName && e.service.Spec.ExternalName == name
	state.reached = e.hasReadyPods(ref, ports)
	if !state.configured {
		e.result.ProxyServices.Point = append(e.result.ProxyServices.Point, Pointing{e.object, name})
	}
}

func (owners podPortOwners) has(proxy kube.Ref, port int32) bool {
	return owners[port] == proxy && port >= firstPodPort && port < firstPodPort+podPorts
}

func samePort(a, b corev1.ServicePort) bool {
	return a.Name == b.Name && a.Port == b.Port && a.Protocol == b.Protocol
}

func (e *egress) proxyWith(ref kube.Ref, have *corev1.Service, ports []corev1.ServicePort) *corev1.Service {
	proxy := have.DeepCopy()
	proxy.Name, proxy.Namespace, proxy.ManagedFields = ref.Name, ref.Namespace, nil
	metav1.SetMetaDataLabel(&proxy.ObjectMeta, labelProxyServiceOf, e.Egress.owner())
	metav1.SetMetaDataAnnotation(&proxy.ObjectMeta, annotationProxyServiceOf, e.object.Namespace+"/"+e.object.Name)
	proxy.Spec.Type, proxy.Spec.Selector, proxy.Spec.Ports = corev1.ServiceTypeClusterIP, e.Egress.Pods, ports
	proxy.Spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyPreferDualStack)
	return proxy
}
