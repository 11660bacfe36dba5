package stockcli

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/client/local"
	"tailscale.com/ipn/ipnstate"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// pingSeries is the pings of one command.
type pingSeries struct {
	to          netip.Addr
	kind        tailcfg.PingType
	count, size int
	timeout     time.Duration
	untilDirect bool
}

func (c *Command) ping(ctx context.Context, args []string) error {
	series := pingSeries{kind: tailcfg.PingDisco}
	flags := flag.NewFlagSet("ping", flag.ContinueOnError)
	flags.IntVar(&series.count, "c", 10, "the most pings to send; 0 is no limit")
	flags.IntVar(&series.size, "size", 0, "pad a plain ping to this many bytes")
	flags.DurationVar(&series.timeout, "timeout", 5*time.Second, "how long to wait for each answer")
	flags.BoolVar(&series.untilDirect, "until-direct", true, "stop at the first answer on a direct path, and fail without one")
	tsmp := flags.Bool("tsmp", false, "ping the peer's Tailscale, through WireGuard")
	icmp := flags.Bool("icmp", false, "ping the peer's system, through WireGuard")
	peerAPI := flags.Bool("peerapi", false, "not supported")
	verbose := flags.Bool("verbose", false, "show the address that a name leads to")
	if err := c.parse(flags, args); err != nil {
		return err
	}
	switch {
	case *tsmp:
		series.kind = tailcfg.PingTSMP
	case *icmp:
		series.kind = tailcfg.PingICMP
	case *peerAPI: // the node's own TCP connection to the peer gets no answer, which would say that the peer is down
		return errors.New("--peerapi: tsappliance cannot send this kind of ping; use --tsmp")
	}
	status, err := c.node.Status(ctx)
	if err != nil {
		return err
	}
	if err := c.requireRunning(status); err != nil {
		return err
	}
	target := flags.Arg(0)
	if flags.NArg() != 1 || target == "" {
		return errors.New("tailscale ping takes one peer; give its name or address after the flags")
	}
	if series.to, err = resolve(ctx, status, target); err != nil {
		return err
	}
	if slices.Contains(status.TailscaleIPs, series.to) {
		c.printf("%s is local Tailscale IP\n", series.to)
		return nil
	}
	if *verbose && target != series.to.String() {
		console.Fprintf(c.Stderr, "lookup %q => %q\n", target, series.to)
	}
	return c.send(ctx, series)
}

func (c *Command) send(ctx context.Context, series pingSeries) error {
	answered := false
	for sent := 1; ; sent++ {
		isLast := sent == series.count
		pong, err := c.sendOne(ctx, series)
		if errors.Is(err, context.DeadlineExceeded) {
			c.printf("ping %q timed out\n", series.to)
			if isLast && answered { // stock does not ask for a direct path here
				return nil
			} else if isLast {
				return errors.New("no reply")
			}
			continue
		} else if err != nil {
			return err
		}
		answered = true
		c.printPong(pong, series.kind)
		switch {
		case series.kind != tailcfg.PingDisco, series.untilDirect && pong.Endpoint != "", isLast && !series.untilDirect:
			return nil
		case isLast:
			return errors.New("direct connection not established")
		}
		if !retry.Sleep(ctx, time.Second, nil) {
			return ctx.Err()
		}
	}
}

func (c *Command) sendOne(ctx context.Context, series pingSeries) (*ipnstate.PingResult, error) {
	ctx, cancel := context.WithTimeout(ctx, series.timeout)
	defer cancel()
	pong, err := c.node.PingWithOpts(ctx, series.to, series.kind, local.PingOpts{Size: series.size})
	if err == nil && pong.Err != "" {
		return nil, errors.New(pong.Err)
	}
	return pong, err
}

func (c *Command) printPong(pong *ipnstate.PingResult, kind tailcfg.PingType) {
	took := time.Duration(pong.LatencySeconds * float64(time.Second)).Round(time.Millisecond)
	from, path := pong.NodeIP, cmp.Or(pong.Endpoint, string(kind))
	if pong.PeerAPIPort != 0 {
		from += fmt.Sprint(", ", pong.PeerAPIPort)
	}
	if pong.PeerRelay != "" {
		path = "peer-relay(" + pong.PeerRelay + ")"
	} else if pong.DERPRegionID != 0 {
		path = "DERP(" + pong.DERPRegionCode + ")"
	}
	c.printf("pong from %s (%s) via %s in %s\n", pong.NodeName, from, path, took)
}
