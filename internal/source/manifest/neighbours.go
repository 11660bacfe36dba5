package manifest

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest/tenancy"
)

// addressOwners has the Services that each address belongs to, as their ClusterIP or as one of their pods. It is never changed.
type addressOwners map[netip.Addr][]kube.Ref

// neighbours is what a translation has made of the cluster's addresses, so that a Refresh can tell whether that still holds.
type neighbours struct {
	services map[kube.Ref]*corev1.Service
	slices   []metav1.Object
	// owners is nil until it is needed. isConsulted is set if any Service, named or not, could change a verdict.
	owners      addressOwners
	isConsulted bool
	// asked holds the addresses that were looked up, and traced the Services whose slices were looked through.
	asked  map[netip.Addr]bool
	traced map[kube.Ref]bool
	fenced map[exposure.PoolID]streamLeave
}

func newNeighbours() *neighbours {
	return &neighbours{
		services: map[kube.Ref]*corev1.Service{}, asked: map[netip.Addr]bool{}, traced: map[kube.Ref]bool{}, fenced: map[exposure.PoolID]streamLeave{},
	}
}

// DependsOnEveryService reports whether a Service that is not among the Refs could change the translation.
func (n Result) DependsOnEveryService() bool { return n.neighbours.isConsulted }

// isKubernetesOwn reports whether a slice lists the pods that its Service selects. Kubernetes undoes any change to such a one.
func isKubernetesOwn(slice metav1.Object, svc *corev1.Service) bool {
	return svc != nil && len(svc.Spec.Selector) > 0 && !isExternal(svc) &&
		slice.GetLabels()[discoveryv1.LabelManagedBy] == "endpointslice-controller.k8s.io"
}

// findOwners believes only what Kubernetes has written, or one tenant could have another's backend refused.
func (n *neighbours) findOwners(all []metav1.Object) addressOwners {
	owners := addressOwners{}
	add := func(service kube.Ref, texts ...string) {
		for _, text := range texts {
			if addr, err := netip.ParseAddr(text); err == nil && !slices.Contains(owners[addr], service) {
				owners[addr] = append(owners[addr], service)
			}
		}
	}
	for ref, svc := range n.services {
		add(ref, svc.Spec.ClusterIP)
		add(ref, svc.Spec.ClusterIPs...)
	}
	for _, slice := range all {
		if service := serviceOf(slice); isKubernetesOwn(slice, n.services[service]) {
			for _, endpoint := range slice.(*discoveryv1.EndpointSlice).Endpoints {
				add(service, endpoint.Addresses...)
			}
		}
	}
	for _, services := range owners {
		slices.SortFunc(services, func(a, b kube.Ref) int { return strings.Compare(a.String(), b.String()) })
	}
	return owners
}

func (n *neighbours) allOwners() addressOwners {
	if n.owners == nil {
		n.owners = n.findOwners(n.slices)
	}
	return n.owners
}

func (t *translator) ownersOf(addr netip.Addr) []kube.Ref {
	addr = addr.WithZone("")
	t.result.neighbours.asked[addr] = true
	return t.result.neighbours.allOwners()[addr]
}

func (t *translator) hasClusterIP(service kube.Ref, addr netip.Addr) bool {
	spec := t.result.neighbours.services[service].Spec
	return spec.ClusterIP == addr.String() || slices.Contains(spec.ClusterIPs, addr.String())
}

// podInDNS reads a name such as 10-0-0-7.shop.pod. The cluster's DNS may answer it for any namespace.
func podInDNS(name, domain string) (netip.Addr, bool) {
	labels := clusterLabels(name, domain)
	if len(labels) != 3 || labels[2] != "pod" {
		return netip.Addr{}, false
	}
	addr, err := netip.ParseAddr(strings.ReplaceAll(labels[0], "-", "."))
	if err != nil {
		addr, err = netip.ParseAddr(strings.ReplaceAll(labels[0], "-", ":"))
	}
	return addr.Unmap(), err == nil
}

// streamLeave says to which Services the TCP and UDP of one object may lead.
type streamLeave struct {
	from   kube.Ref
	rights tenancy.Rights
	grants map[string][]*Object
}

// covers takes the Services of one address. Leave for one of them is enough.
func (l streamLeave) covers(services []kube.Ref) bool {
	return slices.ContainsFunc(services, func(to kube.Ref) bool {
		grantsIt := func(grant *Object) bool { return len(grant.Invalid) == 0 && grants(grant, l.from, to) }
		return to.Namespace == l.from.Namespace || l.rights.ForwardsTo(to.Namespace) || slices.ContainsFunc(l.grants[to.Namespace], grantsIt)
	})
}

func (l streamLeave) fenceAround(owners addressOwners) *exposure.Fence {
	return &exposure.Fence{Bars: func(addr netip.Addr) bool { return len(owners[addr]) > 0 && !l.covers(owners[addr]) }}
}

// fence returns a Pool like id that keeps to the leave, if id has a name that only DNS can follow.
func (t *translator) fence(id exposure.PoolID, leave streamLeave) exposure.PoolID {
	pool, n := t.spec.Pools[id], t.result.neighbours
	isOpaque := func(e exposure.Endpoint) bool {
		_, isService := t.serviceInDNS(e.Host.Name, leave.from.Namespace)
		return e.Host.Name != "" && !isService
	}
	if !t.InCluster || !slices.ContainsFunc(pool.Endpoints, isOpaque) {
		return id
	}
	id += exposure.PoolID(" of " + leave.from.String())
	pool.Fence = leave.fenceAround(n.allOwners())
	n.fenced[id] = leave
	return t.spec.Pools.Set(id, pool)
}

// handWritten returns the slices that were looked through.
func (n *neighbours) handWritten(all []metav1.Object) map[metav1.Object]bool {
	found := map[metav1.Object]bool{}
	for _, slice := range all {
		if service := serviceOf(slice); n.traced[service] && !isKubernetesOwn(slice, n.services[service]) {
			found[slice] = true
		}
	}
	return found
}

// refresh returns the Fences that other slices change. It fails if they could change a verdict.
func (n *neighbours) refresh(all []metav1.Object) (fences map[exposure.PoolID]*exposure.Fence, ok bool) {
	if len(n.traced) > 0 && !maps.Equal(n.handWritten(n.slices), n.handWritten(all)) {
		return nil, false
	}
	if n.owners == nil {
		return nil, true
	}
	owners := n.findOwners(all)
	for addr := range n.asked {
		if !slices.Equal(owners[addr], n.owners[addr]) {
			return nil, false
		}
	}
	if maps.EqualFunc(owners, n.owners, slices.Equal) {
		return nil, true
	}
	n.owners, fences = owners, map[exposure.PoolID]*exposure.Fence{}
	for id, leave := range n.fenced {
		fences[id] = leave.fenceAround(owners)
	}
	return fences, true
}
