package egress

import (
	"context"
	"net/netip"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// reviewInterval is how soon a target that has moved is followed, and a port that was taken is tried again.
const reviewInterval = 250 * time.Millisecond

// Options configure a Server. All but PodAddr are required.
type Options struct {
	Stack   dial.Stack
	Tailnet Tailnet
	Guard   *backend.ClosedSockets
	// Dialer is for what a proxy's caller wants outside the tailnet. Its Health hears of the targets.
	Dialer *backend.Dialer
	Memory *limit.Budget
	// Callers bounds the connections to the proxies.
	Callers                       *limit.Quota
	HeaderTimeout, UDPIdleTimeout time.Duration
	// PodAddr is what the DNS responder gives for a socket that is on every address.
	PodAddr netip.Addr
	// Changed is called when Facts would differ. It must not block.
	Changed func()
	// Failed hears of a panic after which the Server cannot go on. It must not block.
	Failed func(error)
	Logger *zap.Logger
}

// Server keeps the sockets of a Plan open.
type Server struct {
	opts       Options
	plan       atomic.Pointer[exposure.Plan]
	failureLog rate.Sometimes
	wake       chan struct{}
	ctx        context.Context // ends with Close
	stop       context.CancelFunc
	wg         sync.WaitGroup
	// directCalls counts the proxies' tunnels that the Stack knows nothing of.
	directCalls atomic.Int64

	mu        sync.Mutex
	listeners map[exposure.Socket]*listener
	// asked and told are the argument and the result of the last call to Facts.
	asked exposure.Outbound
	told  exposure.EgressFacts
}

// New returns a Server that listens nowhere until it is given a Plan.
func New(opts Options) *Server {
	s := &Server{
		opts: opts, failureLog: rate.Sometimes{Interval: 10 * time.Second}, wake: make(chan struct{}, 1),
		listeners: map[exposure.Socket]*listener{},
	}
	s.plan.Store(new(exposure.Plan))
	s.ctx, s.stop = context.WithCancel(contain.WithNode(context.Background(), opts.Failed))
	s.wg.Go(contain.Worker(s.ctx, s.keepReviewing))
	return s
}

// Apply installs a Plan. The flows of a socket that has gone, or has another target, are reset.
// Those of a target that has moved stay where they are.
func (s *Server) Apply(plan *exposure.Plan) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.opts.Guard.Add(guarded(plan)...)
	last := s.plan.Swap(plan)
	defer s.opts.Guard.Remove(guarded(last)...)
	uses := usesOf(plan)
	for socket, l := range s.listeners {
		if uses[socket] != l.use {
			l.close()
			delete(s.listeners, socket)
		}
	}
	for _, e := range plan.Outbound.Sockets {
		if s.listeners[e.Socket] == nil {
			s.listeners[e.Socket] = s.newListener(e.Socket, uses[e.Socket])
		}
		s.listeners[e.Socket].to.Store(&e.To)
	}
	s.reviewLocked()
	retry.Wake(s.wake)
}

// Facts says how the sockets are, and where the targets are now.
func (s *Server) Facts(out exposure.Outbound) exposure.EgressFacts {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.asked = out
	s.told = s.factsLocked()
	return s.told
}

func (s *Server) factsLocked() (facts exposure.EgressFacts) {
	out := s.asked
	if !out.Uses() {
		return facts
	}
	facts.Sockets, facts.Targets = map[exposure.Socket]string{}, map[exposure.Host]exposure.Answer{}
	for socket, l := range s.listeners {
		facts.Sockets[socket] = l.failure
	}
	find := func(target exposure.Host) {
		if _, known := facts.Targets[target]; !known && target != (exposure.Host{}) {
			facts.Targets[target] = s.findTarget(target)
		}
	}
	for _, e := range out.Egress {
		find(e.Target.Host)
	}
	find(out.Target)
	if out.ExitNode == (exposure.Host{}) || len(s.plan.Load().Addrs) == 0 {
		return facts
	}
	var err error
	facts.ExitNode, err = s.opts.Tailnet.FindExitNode(out.ExitNode)
	if err != nil {
		facts.ExitNodeErr = err.Error()
	}
	return facts
}

func (s *Server) reviewLocked() {
	for _, l := range s.listeners {
		l.open()
	}
	if !reflect.DeepEqual(s.told, s.factsLocked()) {
		s.opts.Changed()
	}
}

// keepReviewing polls. To be told of a change, the node would have to hear of every change of every peer.
func (s *Server) keepReviewing() {
	for wait := time.Hour; retry.Sleep(s.ctx, wait, s.wake); {
		wait = s.review()
	}
}

// review returns how soon the next is due.
func (s *Server) review() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reviewLocked()
	if s.asked.Uses() {
		return reviewInterval
	}
	return time.Hour
}

// Work stands for the tunnels that do not lead into the tailnet, whatever their age. The engine has the others.
func (s *Server) Work() []exposure.Work {
	if s.directCalls.Load() == 0 {
		return nil
	}
	return []exposure.Work{{Kind: exposure.Lasting}}
}

// Close resets every flow.
func (s *Server) Close() {
	s.stop()
	s.Apply(new(exposure.Plan))
	s.wg.Wait()
}

// guarded returns the sockets of a Plan, and the ClusterIP Services that lead to them.
func guarded(plan *exposure.Plan) (sockets []exposure.Socket) {
	for _, e := range plan.Outbound.Sockets {
		if e.Role == exposure.EgressDNS {
			continue
		}
		if !e.Failed { // or it is another program's; a listener guards itself once it has it
			sockets = append(sockets, e.Socket)
		}
		for _, clusterIP := range e.ClusterIPs {
			sockets = append(sockets, exposure.Socket{Protocol: e.Socket.Protocol, Addr: clusterIP})
		}
	}
	return sockets
}
