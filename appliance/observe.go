package appliance

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tally"
)

const (
	// pruneInterval is half of how long the counts of an app outlast it.
	pruneInterval = time.Minute
	// maxUnlogged bounds a node's flows that wait for their lines.
	maxUnlogged = 1024
)

// backends returns the addresses that any node may dial.
func (f *fleet) backends() map[netip.AddrPort]bool {
	addrs := map[netip.AddrPort]bool{}
	for _, n := range f.state.Load().nodes {
		for _, pool := range n.Plan.Pools {
			for _, addr := range pool.Addrs {
				addrs[addr] = true
			}
		}
	}
	return addrs
}

func (f *fleet) pruneBook(ctx context.Context) error {
	for retry.Sleep(ctx, pruneInterval, nil) {
		f.book.Keep(f.snapshot().AppNames())
	}
	return nil
}

// flowLog keeps the writing of lines off the packets' path.
type flowLog struct {
	events chan tally.Event
	lost   atomic.Int64
}

// newTally returns the node's. With FlowLog, logFlows must run.
func (n *nodeLoop) newTally() *tally.Flows {
	flows := &tally.Flows{Book: &n.book}
	if !n.cfg.FlowLog {
		return flows
	}
	n.flowLog.events = make(chan tally.Event, maxUnlogged)
	flows.Note = func(e tally.Event) {
		select {
		case n.flowLog.events <- e:
		default:
			n.flowLog.lost.Add(1)
		}
	}
	return flows
}

// logFlows writes what is left when ctx ends.
func (n *nodeLoop) logFlows(ctx context.Context) error {
	for ctx.Err() == nil || len(n.flowLog.events) > 0 {
		select {
		case e := <-n.flowLog.events:
			n.logFlow(e)
		case <-ctx.Done():
		}
		if lost := n.flowLog.lost.Swap(0); lost > 0 {
			n.log.Warn("flows came faster than they could be logged", zap.Int64("lost", lost))
		}
	}
	return nil
}

func (n *nodeLoop) logFlow(e tally.Event) {
	fields := []zap.Field{
		zap.String("protocol", string(e.Protocol)), zap.Stringer("client", e.Src), zap.String("resource", e.App), zap.Uint16("port", e.Dst.Port()),
	}
	if e.Dst.Addr().IsValid() { // Funnel's visitors have none, and no identity
		who, _ := n.node.Identify(e.Src.Addr(), e.Dst.Addr(), nil)
		fields = append(fields, zap.Stringer("to", e.Dst.Addr()), zap.String("user", who.Login), zap.String("node", who.Node), zap.String("tags", who.Tags))
	}
	if e.Ended.IsZero() {
		n.log.Info("flow opened", fields...)
		return
	}
	n.log.Info("flow closed", append(fields, zap.Int64("bytesToBackend", e.ToBackend), zap.Int64("bytesToClient", e.ToClient), zap.Duration("duration", e.Ended.Sub(e.Began)))...)
}
