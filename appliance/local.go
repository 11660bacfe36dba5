package appliance

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// listenRetry is how soon a port that could not be had is tried again.
const listenRetry = 5 * time.Second

// localPorts listens on the host's own address for callers inside the cluster.
// Only the loop uses it.
type localPorts struct {
	addr  netip.Addr
	serve func(net.Conn)
	retry func()

	open  map[uint16]net.Listener
	timer *time.Timer
	wg    sync.WaitGroup
}

// apply opens and closes ports to match the Plan.
func (l *localPorts) apply(plan *exposure.Plan) (problems []exposure.Problem) {
	next := map[uint16]net.Listener{}
	for _, want := range plan.Listeners {
		if !want.InCluster || !want.Open {
			continue
		}
		ln, err := l.listener(want.Port)
		if err != nil {
			problems = append(problems, exposure.NewProblem(exposure.Origin{}, exposure.ListenFailed,
				fmt.Sprintf("in-cluster callers are not served: %v", err),
				"free the port, and give the pod the sysctl net.ipv4.ip_unprivileged_port_start=0, as the chart's inCluster.enabled does"))
			continue
		}
		next[want.Port] = ln
	}
	for port, ln := range l.open {
		if next[port] == nil {
			_ = ln.Close()
		}
	}
	l.open = next
	if l.timer != nil {
		l.timer.Stop()
	}
	if len(problems) > 0 {
		l.timer = time.AfterFunc(listenRetry, l.retry)
	}
	return problems
}

func (l *localPorts) listener(port uint16) (net.Listener, error) {
	if ln := l.open[port]; ln != nil {
		return ln, nil
	}
	ln, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(l.addr, port)))
	if err != nil {
		return nil, err
	}
	l.wg.Go(func() {
		for {
			switch conn, err := ln.Accept(); {
			case err == nil:
				contain.Run(func() { l.serve(conn) }, func() { _ = conn.Close() })
			case errors.Is(err, net.ErrClosed):
				return
			default:
				time.Sleep(50 * time.Millisecond) // out of descriptors, most likely
			}
		}
	})
	return ln, nil
}

func (l *localPorts) close() {
	l.apply(&exposure.Plan{})
	l.wg.Wait()
}
