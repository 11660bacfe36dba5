package sidecar

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// readOutbound reads the variables that lead from the pod into the tailnet.
func (s *Settings) readOutbound() (err error) {
	s.Socket, s.outbound.AcceptDNS = s.env.Setting("TS_SOCKET"), s.boolean("TS_ACCEPT_DNS", false)
	for _, proxy := range []struct {
		name string
		role exposure.EgressRole
	}{{"TS_SOCKS5_SERVER", exposure.EgressSOCKS5}, {"TS_OUTBOUND_HTTP_PROXY_LISTEN", exposure.EgressHTTP}} {
		if err := s.setProxy(proxy.name, proxy.role, s.env.Setting(proxy.name)); err != nil {
			return fmt.Errorf("%s: %w", proxy.name, err)
		}
	}
	for _, name := range []string{"TS_TAILNET_TARGET_IP", "TS_TAILNET_TARGET_FQDN"} {
		text := s.env.Setting(name)
		switch {
		case text == "":
			continue
		case s.outbound.Target != (exposure.Host{}):
			return errors.New("TS_TAILNET_TARGET_IP and TS_TAILNET_TARGET_FQDN are both set; keep one")
		case s.Destination != "":
			return fmt.Errorf("%s and %s are both set; keep one", name, s.destinationFrom)
		case !s.Kernel:
			return fmt.Errorf("%s needs TS_USERSPACE=false; without privilege, put --egress 0.0.0.0:PORT=TARGET:PORT in TSAPPLIANCE_ARGS instead", name)
		}
		s.outbound.TargetOrigin = exposure.Origin{Field: name}
		if s.outbound.Target, err = exposure.ParseTarget(text); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// setProxy replaces any earlier one of the role.
func (s *Settings) setProxy(from string, role exposure.EgressRole, text string) error {
	s.outbound.Egress = slices.DeleteFunc(s.outbound.Egress, func(e exposure.Egress) bool { return e.Role == role })
	if text == "" {
		return nil
	}
	addr, err := exposure.ParseSocketAddr(text)
	s.outbound.Egress = append(s.outbound.Egress, exposure.Egress{
		Origin: exposure.Origin{Field: from}, Role: role, Socket: exposure.Socket{Protocol: exposure.TCP, Addr: addr},
	})
	return err
}

func (s *Settings) readOutboundFlag(name, value string) (err error) {
	switch name {
	case "--accept-routes":
		s.outbound.AcceptRoutes = !isFalse(value)
	case "--accept-dns":
		s.outbound.AcceptDNS = !isFalse(value)
	case "--socket":
		s.Socket = value
	case "--socks5-server":
		return s.setProxy(name, exposure.EgressSOCKS5, value)
	case "--outbound-http-proxy-listen":
		return s.setProxy(name, exposure.EgressHTTP, value)
	case "--exit-node":
		s.outbound.ExitNode = exposure.Host{}
		if strings.HasPrefix(value, "auto:") {
			s.outbound.ExitNode = exposure.AnyExitNode()
		} else if value != "" {
			s.outbound.ExitNode, err = exposure.ParseTarget(value)
		}
	}
	return err
}

// Confirm takes what the flags of run add to the variables. It fails for a protection that would have no effect.
func (s *Settings) Confirm(flags exposure.Outbound) error {
	s.outbound.ExitNode = cmp.Or(flags.ExitNode, s.outbound.ExitNode)
	s.hasOtherEgress = len(flags.Egress) > 0
	return s.checkProtections()
}

// UsesExitNode reports whether the internet is to be reached through a peer.
func (s *Settings) UsesExitNode() bool { return s.outbound.ExitNode != (exposure.Host{}) }

// UseDevice says that the node's addresses are on a TUN of the pod.
func (s *Settings) UseDevice() { s.outbound.OnDevice = true }

// DoWithoutDevice says why TS_USERSPACE=false gets no TUN. It fails if the container then has no purpose.
func (s *Settings) DoWithoutDevice(why error) error {
	const cure = "run as root with NET_ADMIN and /dev/net/tun, as for the stock image"
	if s.outbound.Target != (exposure.Host{}) {
		return fmt.Errorf("%s: %w; %s", s.outbound.TargetOrigin, why, cure)
	}
	if s.UsesExitNode() {
		return fmt.Errorf("--exit-node: %w, so the pod would reach the internet directly; %s", why, cure)
	}
	if s.StatefulFiltering {
		return fmt.Errorf("--stateful-filtering: %w; %s", why, cure)
	}
	s.warn("TS_USERSPACE", why.Error()+", so the pod's programs cannot dial the tailnet, and see the pod's own address in place of each client's", cure)
	return nil
}
