// Package udpservice follows the Service through which peers reach a pod's WireGuard port, since
// its node port and its load balancer's address are known only once it exists. A [Follower] runs
// until its context ends.
package udpservice

import (
	"context"
	"net/netip"
	"slices"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// Options describe the pod.
type Options struct {
	WireGuardPort uint16
	// HostAddr is that of the pod's node. It may be invalid.
	HostAddr netip.Addr
}

// Follower watches one Service of the pod's namespace.
type Follower struct {
	Options
	ref     kube.Ref
	feed    *kube.Feed
	changed func() // set by Run, before the watch starts
}

// New contacts nothing.
func New(client *kube.Client, name string, opts Options, log *zap.Logger) *Follower {
	f := &Follower{Options: opts, ref: client.Ref(kube.KindService, name)}
	f.feed = kube.NewFeed(client, f.ref, kube.New[corev1.Service], log, func() { f.changed() })
	return f
}

// Run calls changed whenever the Problems may have changed.
func (f *Follower) Run(ctx context.Context, changed func()) error {
	f.changed = changed
	f.feed.Run(ctx)
	return nil
}

// Endpoints returns those of the Service as it was last seen.
func (f *Follower) Endpoints() []exposure.Endpoint {
	endpoints, _ := f.read(f.feed.State())
	return endpoints
}

// Record returns why there are no endpoints. That is a warning, since the relay still carries all traffic.
func (f *Follower) Record(exposure.Report) []exposure.Problem {
	state := f.feed.State()
	if state.Problem.Reason != "" {
		return []exposure.Problem{state.Problem.AsWarning()}
	}
	if _, err := f.read(state); err != nil && state.Synced {
		return []exposure.Problem{exposure.ProblemFrom(exposure.Origin{Field: "--endpoint-service"}, exposure.EndpointUnusable, err).AsWarning()}
	}
	return nil
}

func (f *Follower) read(state kube.FeedState) ([]exposure.Endpoint, error) {
	if len(state.Objects) == 0 {
		return nil, exposure.Mistakef("%s does not exist", f.ref).Cure("create it, or correct the name")
	}
	return f.endpointsOf(state.Objects[0].(*corev1.Service))
}

func (o Options) endpointsOf(service *corev1.Service) (endpoints []exposure.Endpoint, err error) {
	i := slices.IndexFunc(service.Spec.Ports, func(p corev1.ServicePort) bool {
		return p.Protocol == corev1.ProtocolUDP && (p.TargetPort.Type == intstr.String || p.TargetPort.IntValue() == int(o.WireGuardPort))
	})
	if i < 0 {
		return nil, exposure.Mistakef("the Service %s has no UDP port that leads to %d", service.Name, o.WireGuardPort).Cure("give it one, or change --wireguard-port")
	}
	port := service.Spec.Ports[i]
	hosts := slices.Clone(service.Spec.ExternalIPs)
	for _, entry := range service.Status.LoadBalancer.Ingress {
		hosts = append(hosts, entry.IP, entry.Hostname)
	}
	for _, text := range hosts {
		if host, err := exposure.ParseHost(text); err == nil {
			endpoints = append(endpoints, exposure.Endpoint{Host: host, Port: uint16(port.Port)})
		}
	}
	if service.Spec.Type == corev1.ServiceTypeNodePort {
		endpoints = append(endpoints, exposure.Endpoint{Port: uint16(port.NodePort)})
		if o.HostAddr.IsValid() {
			endpoints = append(endpoints, exposure.EndpointAt(netip.AddrPortFrom(o.HostAddr, uint16(port.NodePort))))
		}
	}
	if len(endpoints) == 0 {
		return nil, exposure.Mistakef("the Service %s has no address outside the cluster yet", service.Name).
			Cure("make it a NodePort, or a LoadBalancer of a class that carries UDP")
	}
	return endpoints, nil
}
