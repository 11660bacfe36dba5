package main

import (
	"net/netip"
	"os"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube/udpservice"
)

// endpointFlags say where peers can reach WireGuard, beyond what STUN finds.
type endpointFlags struct {
	AdvertiseEndpoint []string `placeholder:"[HOST]:PORT" help:"Tell peers that this UDP address leads to WireGuard's port. With no host, it is the public address that STUN finds. Repeatable."`
	EndpointService   string   `placeholder:"NAME" help:"The same for the node port, or the load balancer, of this Service of the pod's namespace."`
}

func (f endpointFlags) isSet() bool { return len(f.AdvertiseEndpoint) > 0 || f.EndpointService != "" }

func parsePublicEndpoint(text string) (exposure.Endpoint, error) {
	text = strings.TrimSpace(text)
	if portText, hasNoHost := strings.CutPrefix(text, ":"); hasNoHost {
		port, err := exposure.ParsePort(portText)
		return exposure.Endpoint{Port: port}, err
	}
	if addr, err := netip.ParseAddrPort(text); err == nil && addr.Addr().IsUnspecified() {
		return exposure.Endpoint{}, exposure.Mistakef("no peer can reach %s", addr).Cure("write :%d for the public address", addr.Port())
	}
	endpoint, err := exposure.ParseEndpoint(text)
	if err == nil && (endpoint.Host.Addr.IsLoopback() || endpoint.Host.Name == "localhost") {
		err = exposure.Mistakef("no peer can reach %s", endpoint).Cure("name the address that is forwarded to this host")
	}
	return endpoint, err
}

// apply makes the first endpoint's port WireGuard's, unless that is given.
func (f endpointFlags) apply(cfg *appliance.Config, cluster *clusterFlags) error {
	var fixed []exposure.Endpoint
	for _, text := range f.AdvertiseEndpoint {
		endpoint, err := parsePublicEndpoint(text)
		if err != nil {
			return usagef("--advertise-endpoint: %w", err)
		}
		fixed = append(fixed, endpoint)
	}
	if len(fixed) > 0 {
		cfg.Node.Endpoints = func() []exposure.Endpoint { return fixed }
	}
	if len(fixed) > 0 && cfg.Node.Port == 0 {
		cfg.Node.Port = fixed[0].Port
	}
	switch {
	case f.EndpointService == "":
		return nil
	case validation.IsDNS1123Label(f.EndpointService) != nil:
		return usagef("--endpoint-service: %q is not the name of a Service; use up to 63 lower-case letters, digits and hyphens", f.EndpointService)
	}
	client, err := cluster.client()
	if err != nil {
		return err
	}
	opts := udpservice.Options{WireGuardPort: cfg.Node.Port}
	opts.HostAddr, _ = netip.ParseAddr(os.Getenv("HOST_IP")) // without one, only the public address is advertised
	service := udpservice.New(client, f.EndpointService, opts, cfg.Logger)
	cfg.Recorders = append(cfg.Recorders, service)
	cfg.Node.Endpoints = func() []exposure.Endpoint { return slices.Concat(fixed, service.Endpoints()) }
	return nil
}
