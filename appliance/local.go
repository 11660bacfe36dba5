package appliance

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/serve"
)

const (
	// listenRetry is how soon a port that could not be had is tried again.
	listenRetry = 5 * time.Second
	// maxUngreeted bounds the connections that have yet to name a host.
	maxUngreeted = 1024
)

// localPorts listens on the host's own address, for callers in the cluster, in other containers or on the LAN. All nodes share it.
type localPorts struct {
	addr          netip.Addr
	headerTimeout time.Duration
	ungreeted     *limit.Quota
	accepting     sync.WaitGroup

	mu   sync.Mutex
	open map[uint16]*localPort
}

type localPort struct {
	net.Listener
	isTLS bool
	// users has the first to ask first.
	users []localUser
}

// localUser is a node, and the hosts that it serves on a port.
type localUser struct {
	node  *nodeLoop
	hosts []string
}

func newLocalPorts(cfg Config) *localPorts {
	return &localPorts{addr: cfg.PodAddr, headerTimeout: cfg.HeaderTimeout, ungreeted: limit.NewQuota(maxUngreeted, maxUngreeted), open: map[uint16]*localPort{}}
}

// apply opens and closes ports to match a node's Plan.
func (l *localPorts) apply(n *nodeLoop, plan *exposure.Plan) (problems []exposure.Problem) {
	l.mu.Lock()
	defer l.mu.Unlock()
	wanted := map[uint16]bool{}
	for _, want := range plan.Listeners {
		if !want.InCluster || !want.Open {
			continue
		}
		err := l.use(want, localUser{n, localHosts(plan, want)})
		if err != nil {
			problems = append(problems, exposure.ProblemFrom(exposure.Origin{}, exposure.ListenFailed, fmt.Errorf("local callers are not served: %w", err)))
		}
		wanted[want.Port] = err == nil
	}
	for number, port := range l.open {
		port.users = slices.DeleteFunc(port.users, func(u localUser) bool { return u.node == n && !wanted[number] })
		if len(port.users) == 0 {
			_ = port.Close()
			delete(l.open, number)
		}
	}
	return problems
}

func localHosts(plan *exposure.Plan, l exposure.PlannedListener) (hosts []string) {
	for _, r := range l.Rules {
		if r.Reach.Cluster && r.Host == plan.FQDN {
			hosts = append(hosts, plan.Aliases...)
		}
		if r.Reach.Cluster && r.Host != "" {
			hosts = append(hosts, r.Host)
		}
	}
	return hosts
}

func (l *localPorts) use(want exposure.PlannedListener, user localUser) error {
	port := l.open[want.Port]
	if port == nil {
		network := "tcp"
		if l.addr.Is4() { // or 0.0.0.0 would take in the IPv6 addresses, which may be public
			network = "tcp4"
		}
		ln, err := net.ListenTCP(network, net.TCPAddrFromAddrPort(netip.AddrPortFrom(l.addr, want.Port)))
		if err != nil {
			return exposure.Mistakef("%w", err).
				Cure("free the port, and allow it with the sysctl net.ipv4.ip_unprivileged_port_start=0, as Docker and the chart's inCluster.enabled do")
		}
		port = &localPort{Listener: ln}
		l.open[want.Port] = port
		l.accepting.Go(func() { l.accept(port) })
	}
	isOther := func(u localUser) bool { return u.node != user.node }
	if port.isTLS != want.TLS && slices.ContainsFunc(port.users, isOther) {
		return exposure.Mistakef("port %d cannot be both HTTP and HTTPS, and another app has it", want.Port).Cure("give one of them another port")
	}
	port.isTLS = want.TLS
	if i := slices.IndexFunc(port.users, func(u localUser) bool { return !isOther(u) }); i >= 0 {
		port.users[i] = user
	} else {
		port.users = append(port.users, user)
	}
	return nil
}

func (l *localPorts) accept(port *localPort) {
	for {
		switch conn, err := port.Accept(); {
		case err == nil:
			go contain.Run(func() { l.handOn(port, conn) }, func() { _ = conn.Close() }) // the header timeout bounds it
		case errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(50 * time.Millisecond) // out of descriptors, most likely
		}
	}
}

// handOn gives a connection to the node that has the host which it names, or else to the home node.
func (l *localPorts) handOn(port *localPort, conn net.Conn) {
	l.mu.Lock()
	isTLS, onlyHome := port.isTLS, len(port.users) == 1 && port.users[0].node.isHome()
	l.mu.Unlock()
	var greeting serve.Greeting
	if !onlyHome {
		greeting = l.greet(conn, isTLS)
	}
	n := l.nodeFor(port, greeting.Host)
	if n == nil {
		_ = conn.Close()
		return
	}
	n.engine.sparingReserve(func(conn net.Conn) { n.web.ServeCluster(conn, greeting) })(conn)
}

func (l *localPorts) greet(conn net.Conn, isTLS bool) serve.Greeting {
	var slot limit.Hold
	hangUp := limit.Ender(func() { _ = conn.Close() })
	if l.ungreeted.Take(&slot, limit.Owner{Peer: conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()}, hangUp) != limit.Taken {
		hangUp()
		return serve.Greeting{}
	}
	defer slot.Release()
	return serve.ReadGreeting(conn, isTLS, l.headerTimeout)
}

func (l *localPorts) nodeFor(port *localPort, host string) (found *nodeLoop) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, u := range port.users {
		if slices.Contains(u.hosts, host) {
			return u.node
		} else if u.node.isHome() {
			found = u.node
		}
	}
	return found
}
