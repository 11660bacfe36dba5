package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// This file follows a backend to where it really leads: through ExternalNames, and through EndpointSlices that a person wrote.

// maxAliases bounds a chain of ExternalNames. A resolver follows no more.
const maxAliases = 10

// namedBackend is a Service or a host, as an object names it.
type namedBackend struct {
	origin  exposure.Origin
	service kube.Ref
	host    exposure.Host
}

// destination is a place to which a backend leads.
type destination struct {
	// text is for a message.
	text string
	// services are those that it belongs to. With none, it is outside the cluster for all that is known.
	services []kube.Ref
	// namedIn is the namespace whose object names it.
	namedIn string
	// isUnknown is set for a Service that has not been read.
	isUnknown bool
}

func (d destination) isIn(namespace string) bool {
	return slices.ContainsFunc(d.services, func(service kube.Ref) bool { return service.Namespace == namespace })
}

// fencesNamespaces is false for files, which have one author, unless they stand for a cluster's objects.
func (t *translator) fencesNamespaces() bool { return t.InCluster || t.Settings != nil }

func (t *translator) noteBackend(named namedBackend) {
	noted := t.backends[named.origin.Object]
	isRepeated := len(noted) > 0 && noted[len(noted)-1].service == named.service && noted[len(noted)-1].host == named.host
	if t.fencesNamespaces() && !isRepeated {
		t.backends[named.origin.Object] = append(noted, named)
	}
}

// hostPool is fixedPool for a host that an object names by itself, and not through a Service.
func (t *translator) hostPool(origin exposure.Origin, host string, port int32) (exposure.PoolID, error) {
	id, err := t.fixedPool(host, port)
	if err == nil {
		t.noteBackend(namedBackend{origin: origin, host: t.spec.Pools[id].Endpoints[0].Host})
	}
	return id, err
}

// tracer collects the destinations of one backend.
type tracer struct {
	*translator
	// asks has the Services on the way read. Otherwise only those count that are read anyway, since the pod may lack the right.
	asks    bool
	visited map[kube.Ref]bool
	found   []destination
}

func (t *translator) trace(from *Object, named namedBackend, asks bool) []destination {
	tr := tracer{translator: t, asks: asks, visited: map[kube.Ref]bool{}}
	if named.service.Name != "" {
		tr.service(named.service, from.Namespace, 0)
	} else {
		tr.host(named.host, from.Namespace, 0)
	}
	return tr.found
}

func (tr *tracer) host(host exposure.Host, namedIn string, depth int) {
	tr.result.neighbours.isConsulted = true
	if service, ok := tr.serviceInDNS(host.Name, namedIn); ok {
		tr.service(service, namedIn, depth+1)
		return
	}
	addr, isPodName := podInDNS(host.Name, tr.ClusterDomain)
	if !isPodName {
		addr = host.Addr
	}
	d := destination{text: host.String(), namedIn: namedIn}
	if addr.IsValid() {
		d.services = tr.ownersOf(addr)
	}
	if len(d.services) == 1 && tr.hasClusterIP(d.services[0], addr) {
		tr.service(d.services[0], namedIn, depth+1)
		return
	}
	if len(d.services) > 0 {
		d.text += ", a pod of " + d.services[0].String()
	}
	tr.found = append(tr.found, d)
}

func (tr *tracer) service(ref kube.Ref, namedIn string, depth int) {
	if tr.visited[ref] {
		return
	}
	tr.visited[ref] = true
	o := tr.byRef[ref]
	if o != nil || tr.asks && ref.Namespace == namedIn {
		o = tr.find(ref)
	}
	isUnknown := o == nil && tr.InCluster && depth > 0 || depth > maxAliases
	tr.found = append(tr.found, destination{text: ref.String(), services: []kube.Ref{ref}, namedIn: namedIn, isUnknown: isUnknown})
	if o == nil || isUnknown {
		return
	}
	svc := o.Value.(*corev1.Service)
	if isExternal(svc) {
		tr.alias(o, svc.Spec.ExternalName, depth)
		return
	}
	tr.result.neighbours.traced[ref] = true
	slicesRef := kube.Ref{Kind: kube.KindEndpointSlice, Namespace: ref.Namespace, Name: ref.Name}
	if _, isFollowed := tr.result.Refs[slicesRef]; !isFollowed && tr.InCluster {
		tr.result.Refs[slicesRef] = false
	}
	for _, slice := range tr.slices[ref] {
		if written := slice.Value.(*discoveryv1.EndpointSlice); !isKubernetesOwn(written, svc) {
			tr.endpoints(written, ref.Namespace, depth)
		}
	}
}

func (tr *tracer) alias(o *Object, name string, depth int) {
	host, err := exposure.ParseHost(strings.TrimSpace(name))
	if err != nil {
		return // nothing is dialled
	}
	if target, _ := tr.serviceInDNS(host.Name, o.Namespace); isEgress(o) && len(tr.Egress.Pods) > 0 && target == tr.proxyRef(o) {
		tr.found = append(tr.found, destination{text: "the tailnet", namedIn: o.Namespace})
		return
	}
	tr.host(host, o.Namespace, depth)
}

func (tr *tracer) endpoints(slice *discoveryv1.EndpointSlice, namedIn string, depth int) {
	for _, endpoint := range slice.Endpoints {
		for _, text := range endpoint.Addresses {
			if host, err := exposure.ParseHost(strings.TrimSpace(text)); err == nil {
				tr.host(host, namedIn, depth)
			}
		}
	}
}

// serviceInDNS returns the Service that a name stands for in the appliance's pod, with its search list. namedIn is the namespace that names it.
func (t *translator) serviceInDNS(name, namedIn string) (ref kube.Ref, ok bool) {
	labels := clusterLabels(name, t.ClusterDomain)
	ref.Kind = kube.KindService
	switch n := len(labels); {
	case name == "":
		return ref, false
	case n >= 3 && labels[n-1] == "svc":
		ref.Name, ref.Namespace = labels[n-3], labels[n-2]
		return ref, true
	case strings.HasSuffix(name, "."):
		return ref, false
	case n == 1:
		ref.Name, ref.Namespace = name, t.Egress.Namespace
		return ref, t.InCluster
	default: // NAME.NAMESPACE looks like any domain
		ref.Name, ref.Namespace = labels[n-2], labels[n-1]
		return ref, t.byRef[ref] != nil && (n == 2 || n == 3 && t.hasPodName(ref, labels[0], namedIn))
	}
}

// hasPodName reports whether the cluster's DNS answers LABEL.SERVICE.NAMESPACE. If it does not, that is an outside host's name.
// Another namespace's Service counts only once a slice shows the pod. Until then the Fence holds.
func (t *translator) hasPodName(service kube.Ref, label, namedIn string) bool {
	if t.byRef[service].Value.(*corev1.Service).Spec.ClusterIP == corev1.ClusterIPNone && service.Namespace == namedIn {
		return true
	}
	addr, _ := podInDNS(label+"."+service.Namespace+".pod", t.ClusterDomain)
	isNamed := func(e discoveryv1.Endpoint) bool {
		return e.Hostname != nil && *e.Hostname == label || slices.Contains(e.Addresses, addr.String())
	}
	return slices.ContainsFunc(t.slices[service], func(slice *Object) bool {
		return slices.ContainsFunc(slice.Value.(*discoveryv1.EndpointSlice).Endpoints, isNamed)
	})
}

// clusterLabels splits a name, less the cluster's domain.
func clusterLabels(name, domain string) []string {
	return strings.Split(strings.TrimSuffix(strings.TrimSuffix(name, "."), "."+cmp.Or(domain, "cluster.local")), ".")
}

// judgeOutside holds the backends of o, and the routes of a Connector, against the setting outsideBackends.
func (t *translator) judgeOutside(o *Object, routes []exposure.Route) *refusal {
	rights := t.rightsOf(o.Namespace)
	if !rights.KeepsInside() {
		return nil
	}
	if len(routes) > 0 {
		return forbid(routes[0].Origin, rights.OutsideBackend(routes[0].Prefix.String()))
	}
	return t.firstRefusal(o, true, func(origin exposure.Origin, d destination) *refusal {
		if !d.isIn(o.Namespace) {
			return forbid(origin, rights.OutsideBackend(d.text))
		} else if d.isUnknown {
			return &refusal{Problem: exposure.NewProblem(origin, exposure.NotAllowed,
				fmt.Sprintf("the setting outsideBackends is false, and %s cannot be followed to its pods", d.text), "create that Service, or correct the name")}
		}
		return nil
	})
}

func (t *translator) firstRefusal(o *Object, asks bool, judge func(exposure.Origin, destination) *refusal) *refusal {
	traced := map[namedBackend]bool{}
	for _, named := range t.backends[o.String()] {
		key := namedBackend{service: named.service, host: named.host}
		if traced[key] {
			continue
		}
		traced[key] = true
		for _, d := range t.trace(o, named, asks) {
			if refused := judge(named.origin, d); refused != nil {
				return refused
			}
		}
	}
	return nil
}

// judgeStreams refuses TCP or UDP to another namespace, where a client could write the identity headers that only we should.
// It fences the backends whose addresses only DNS can tell.
func (t *translator) judgeStreams(o *Object, backends []exposure.Backend) *refusal {
	if !t.fencesNamespaces() || o.Namespace == "" || len(backends) == 0 {
		return nil
	}
	leave := streamLeave{from: o.Ref, rights: t.rightsOf(o.Namespace).Rights, grants: t.gateways.grants}
	mayAsk := o.Kind != kube.KindService && o.Kind != kube.KindConnector // whoever serves the other kinds may read every Service
	refused := t.firstRefusal(o, mayAsk, func(origin exposure.Origin, d destination) *refusal {
		if len(d.services) == 0 || leave.covers(d.services) || d.namedIn != o.Namespace && d.isIn(d.namedIn) {
			return nil
		}
		return &refusal{Problem: exposure.NewProblem(origin, exposure.BackendForbidden,
			fmt.Sprintf("it leads to %s, in another namespace, where a client could write its own identity headers", d.text), exposure.CureOtherNamespace)}
	})
	if refused != nil {
		return refused
	}
	for i := range backends {
		backends[i].Pool = t.fence(backends[i].Pool, leave)
	}
	return nil
}

// judgeOwnStreams is for the object in hand. A Gateway's streams are its routes'.
func (t *translator) judgeOwnStreams() *refusal {
	var streams []*exposure.Stream
	var backends []exposure.Backend
	for _, l := range t.at.part.Listeners {
		for i := 0; i < len(l.Streams) && l.VirtualHost == nil; i++ {
			streams, backends = append(streams, &l.Streams[i]), append(backends, l.Streams[i].Backends...)
		}
	}
	refused := t.judgeStreams(t.at.source, backends)
	for _, stream := range streams {
		backends = backends[copy(stream.Backends, backends):]
	}
	return refused
}
