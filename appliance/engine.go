package appliance

import (
	"errors"
	"net"
	"syscall"

	"github.com/tailscale/wireguard-go/tun"

	"github.com/tsappliance/tsappliance/dataplane"
	"github.com/tsappliance/tsappliance/dnat"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/host/podnet"
)

// engine is the userspace engine, and the kernel engine in front of it if that is asked for.
type engine struct {
	*dataplane.Engine
	kernel *dnat.Engine    // may be nil
	pod    *podnet.Network // may be nil
}

func (n *nodeLoop) newEngine() (e engine, err error) {
	limits := n.cfg.Limits
	e.pod = n.cfg.PodNetwork
	e.Engine, err = dataplane.New(dataplane.Options{
		Limits: limits, Quotas: &n.quotas, Logger: n.log, Metrics: n.registry, PeerOf: n.node.PeerOf, OnDialFailure: n.resolver.Suspect,
		App: n.cfg.app, Tally: n.tally, Paths: &n.paths, WayTo: n.node.WayTo,
		ServeConn: n.web.ServeConn, OnHeld: n.onHeld, Memory: n.memory, Health: &n.health, Guard: &n.closed, MayOpen: n.node.MayOpen,
	})
	if err != nil || n.cfg.Firewall == "" {
		return e, err
	}
	relay := e.Engine
	e.kernel, err = dnat.New(dnat.Options{
		Firewall: n.cfg.Firewall, DialTimeout: limits.DialTimeout, PeerTimeout: limits.PeerTimeout, UDPIdleTimeout: limits.UDPIdleTimeout,
		SleepTimeout: limits.SleepTimeout,
		ServeConn:    e.sparingReserve(n.web.ServeConn), OnDialFailure: n.resolver.Suspect, Changed: n.changed, Failed: n.fail, Logger: n.log,
		Relay: dnat.Relay{
			Device: relay.Device(), Carries: relay.Carries, Forbid: relay.Forbid,
			Offload: func(proto exposure.Protocol, flow exposure.Flow, end func()) (dnat.Ticket, bool) {
				return relay.Offload(proto, flow, end)
			},
		},
	})
	if err != nil {
		relay.Close()
	}
	return e, err
}

// sparingReserve turns away the accepted connections that took a reserved descriptor.
func (e engine) sparingReserve(serve func(net.Conn)) func(net.Conn) {
	return func(conn net.Conn) {
		raw, err := conn.(syscall.Conn).SyscallConn()
		if err == nil {
			err = backend.CheckReserve(raw)
		}
		if err == nil {
			serve(conn)
			return
		}
		e.NoSocket(err)
		_ = conn.Close()
	}
}

// firewall is "" in userspace.
func (e engine) firewall() string {
	if e.kernel == nil {
		return ""
	}
	return e.kernel.String()
}

func (e engine) device() tun.Device {
	if e.kernel == nil {
		return e.Device()
	}
	return e.kernel.Device()
}

func (e engine) apply(plan *exposure.Plan) {
	e.Apply(plan)
	if e.kernel != nil {
		e.kernel.Apply(plan)
	}
}

func (e engine) problems() []exposure.Problem {
	if e.kernel == nil {
		return nil
	}
	return e.kernel.Problems()
}

func (e engine) beginDrain() {
	if e.kernel != nil {
		e.kernel.BeginDrain()
	}
}

func (e engine) work() []exposure.Work {
	if e.kernel == nil {
		return e.Work()
	}
	return append(e.Work(), e.kernel.Work()...)
}

// reset ends every flow, while the tunnel can still say so.
func (e engine) reset() {
	if e.kernel != nil {
		e.kernel.ResetFlows()
	}
	e.Close()
	if e.pod != nil {
		e.pod.Flush()
	}
}

// release undoes what the engine has done to the host.
func (e engine) release() (err error) {
	if e.pod != nil {
		err = e.pod.Close()
	}
	if e.kernel != nil {
		err = errors.Join(err, e.kernel.Close())
	}
	return err
}
