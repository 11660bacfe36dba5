package manifest

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// Result is what a translation gives beside its Spec.
type Result struct {
	// Subjects are the objects whose status may be ours to write, in the order in which they were given.
	Subjects []*Subject
	// Refs holds the other objects that the translation looked for, found or not. A Ref to an
	// EndpointSlice stands for all those of the Service with that name.
	// It is false for one that the translation can do without.
	Refs map[kube.Ref]bool
	// ProxyServices are for the leader to write.
	ProxyServices ProxyServiceChanges
	followed      map[exposure.PoolID]*followedPool
	neighbours    *neighbours
	// isShortOfRules is set if an object did not fit MaxRules, with heldRules as the HeldRules.
	isShortOfRules bool
	heldRules      map[string]int
}

// followedPool is one port of a Service's EndpointSlices.
type followedPool struct {
	service kube.Ref
	port    corev1.ServicePort
	// base has all of the Pool but its endpoints.
	base   exposure.Pool
	slices []*Object
	// faulty is set if the slices gave Problems.
	faulty bool
}

func serviceOf(slice metav1.Object) kube.Ref {
	return kube.Ref{Kind: kube.KindService, Namespace: slice.GetNamespace(), Name: slice.GetLabels()[discoveryv1.LabelServiceName]}
}

// followEndpoints makes the Pool of a Service's pods, once for all who name it.
func (t *translator) followEndpoints(service kube.Ref, port corev1.ServicePort, base exposure.Pool) exposure.PoolID {
	id := exposure.PoolID(fmt.Sprintf("%s:%d/%s", service, port.Port, strings.ToLower(string(protocolOf(port)))))
	optional := base.ClusterIP != exposure.Endpoint{}
	if optional {
		id += exposure.PoolID(" (" + base.ClusterIP.Host.String() + ")")
	}
	id += t.PoolSuffix
	slicesRef := kube.Ref{Kind: kube.KindEndpointSlice, Namespace: service.Namespace, Name: service.Name}
	t.result.Refs[slicesRef] = t.result.Refs[slicesRef] || !optional
	if t.result.followed[id] == nil {
		base.Pods, base.Author = true, t.author()
		followed := &followedPool{service: service, port: port, base: base, slices: t.slices[service]}
		pool, problems := followed.read()
		followed.faulty = len(problems) > 0
		t.result.followed[id] = followed
		t.spec.Pools.Set(id, pool)
		t.add(problems...)
	}
	return id
}

// Refresh returns the Pools of a translation for other EndpointSlices, and whether any
// differs. It fails if more would change than the Pools; the objects must then be translated again.
func (n Result) Refresh(pools exposure.Pools, all []metav1.Object) (_ exposure.Pools, changed, ok bool) {
	fences, ok := n.neighbours.refresh(all)
	if !ok {
		return nil, false, false
	}
	if len(fences) > 0 {
		pools, changed = maps.Clone(pools), true
	}
	for id, fence := range fences {
		pool := pools[id]
		pool.Fence = fence
		pools[id] = pool
	}
	byService := make(map[kube.Ref][]metav1.Object, len(n.followed))
	for _, slice := range all {
		byService[serviceOf(slice)] = append(byService[serviceOf(slice)], slice)
	}
	for id, followed := range n.followed {
		now := byService[followed.service]
		if slices.EqualFunc(followed.slices, now, func(o *Object, value metav1.Object) bool { return o.Value == value }) {
			continue
		}
		if len(now) == 0 || len(followed.slices) == 0 {
			return nil, false, false
		}
		followed.slices = nil
		for _, value := range now {
			followed.slices = append(followed.slices, &Object{Ref: kube.RefOf(kube.KindEndpointSlice, value), Value: value})
		}
		pool, problems := followed.read()
		if followed.faulty || len(problems) > 0 || (len(pool.Endpoints) == 0) != (len(pools[id].Endpoints) == 0) {
			return nil, false, false
		}
		if pool.Equal(pools[id]) {
			continue
		}
		if !changed {
			pools, changed = maps.Clone(pools), true
		}
		pools[id] = pool
	}
	return pools, changed, true
}

// read falls back on the endpoints that are terminating but still serve, as kube-proxy does.
func (f *followedPool) read() (pool exposure.Pool, problems []exposure.Problem) {
	pool = f.base
	var serving []exposure.Endpoint
	for _, o := range f.slices {
		slice := o.Value.(*discoveryv1.EndpointSlice)
		number := endpointPort(slice, f.port)
		problems = append(problems, o.Invalid...)
		if len(o.Invalid) > 0 || !validPort(number) || !f.takes(slice.AddressType) {
			continue
		}
		for _, endpoint := range slice.Endpoints {
			if len(endpoint.Addresses) == 0 {
				continue
			}
			host, err := exposure.ParseHost(strings.TrimSpace(endpoint.Addresses[0])) // any others are the same endpoint
			switch found := (exposure.Endpoint{Host: host, Port: uint16(number)}); {
			case err != nil:
				problems = append(problems, exposure.ProblemFrom(o.origin("endpoints"), exposure.InvalidService, err))
			case ptr.Deref(endpoint.Conditions.Ready, true):
				pool.Endpoints = append(pool.Endpoints, found)
			case ptr.Deref(endpoint.Conditions.Serving, false):
				serving = append(serving, found)
			}
		}
	}
	if len(pool.Endpoints) == 0 {
		pool.Endpoints = serving
	}
	return pool, problems
}

// takes keeps to the family of the Service's address, since a pod of two families is in two slices.
func (f *followedPool) takes(family discoveryv1.AddressType) bool {
	addr := f.base.ClusterIP.Host.Addr
	return !addr.IsValid() || addr.Is4() && family == discoveryv1.AddressTypeIPv4 || addr.Is6() && family == discoveryv1.AddressTypeIPv6
}

func endpointPort(slice *discoveryv1.EndpointSlice, want corev1.ServicePort) int32 {
	for _, p := range slice.Ports {
		if ptr.Deref(p.Name, "") == want.Name && ptr.Deref(p.Protocol, corev1.ProtocolTCP) == protocolOf(want) {
			return ptr.Deref(p.Port, 0)
		}
	}
	return 0
}
