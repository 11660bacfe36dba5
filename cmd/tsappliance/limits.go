package main

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"github.com/alecthomas/kong"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/dataplane"
)

type limitFlags struct {
	MaxFlows               int           `placeholder:"N" default:"${flows}" help:"Open TCP connections (default ${default})."`
	MaxFlowsPerPeer        int           `placeholder:"N" default:"${peerFlows}" help:"The same, for one peer (default ${default})."`
	MaxUDPSessions         int           `placeholder:"N" default:"${sessions}" name:"max-udp-sessions" help:"Open UDP sessions (default ${default})."`
	MaxUDPSessionsPerPeer  int           `placeholder:"N" default:"${peerSessions}" name:"max-udp-sessions-per-peer" help:"The same, for one peer (default ${default})."`
	MaxPendingDials        int           `placeholder:"N" default:"${dials}" help:"Connections that are still being set up (default ${default})."`
	MaxPendingDialsPerPeer int           `placeholder:"N" default:"${peerDials}" help:"The same, for one peer (default ${default})."`
	DialTimeout            time.Duration `default:"${dialTimeout}" help:"How long to try a backend."`
	UDPIdleTimeout         time.Duration `default:"${udpIdle}" name:"udp-idle-timeout" help:"When a silent UDP session ends."`
	PeerTimeout            time.Duration `default:"${peerTimeout}" help:"When a client or backend that answers no probe counts as dead. Unless this is given, an idle client may sleep for 2h."`
	HeaderTimeout          time.Duration `default:"10s" help:"How long a TLS handshake, or a request's headers, may take."`
	ResolveInterval        time.Duration `default:"10s" help:"How often backend names are resolved again."`
	HandoverDelay          time.Duration `default:"20s" help:"How long to serve on after SIGTERM has withdrawn a Tailscale Service, while control moves its clients."`
	DrainTimeout           time.Duration `default:"25s" help:"How long open flows may go on after SIGTERM."`

	peerTimeoutGiven bool
}

// sleepTimeout is how long Linux lets a connection be idle before its first keep-alive.
const sleepTimeout = 2 * time.Hour

// AfterApply is called by kong, which alone can tell a flag that was given from its default.
func (f *limitFlags) AfterApply(parsed *kong.Context) error {
	f.peerTimeoutGiven = isGiven(parsed, "peer-timeout")
	return nil
}

func isGiven(parsed *kong.Context, flag string) bool {
	return slices.ContainsFunc(parsed.Path, func(p *kong.Path) bool { return p.Flag != nil && p.Flag.Name == flag })
}

func limitDefaults() kong.Vars {
	l := dataplane.DefaultLimits()
	return kong.Vars{
		"flows": strconv.Itoa(l.Flows), "peerFlows": strconv.Itoa(l.FlowsPerPeer),
		"sessions": strconv.Itoa(l.UDPSessions), "peerSessions": strconv.Itoa(l.UDPSessionsPerPeer),
		"dials": strconv.Itoa(l.PendingDials), "peerDials": strconv.Itoa(l.PendingDialsPerPeer),
		"dialTimeout": l.DialTimeout.String(), "udpIdle": l.UDPIdleTimeout.String(), "peerTimeout": l.PeerTimeout.String(),
	}
}

func (f *limitFlags) apply(cfg *appliance.Config) error {
	cfg.HeaderTimeout, cfg.ResolveInterval, cfg.DrainTimeout = f.HeaderTimeout, f.ResolveInterval, f.DrainTimeout
	cfg.HandoverDelay = f.HandoverDelay
	cfg.Limits = dataplane.Limits{
		Flows: f.MaxFlows, FlowsPerPeer: f.MaxFlowsPerPeer,
		UDPSessions: f.MaxUDPSessions, UDPSessionsPerPeer: f.MaxUDPSessionsPerPeer,
		PendingDials: f.MaxPendingDials, PendingDialsPerPeer: f.MaxPendingDialsPerPeer,
		DialTimeout: f.DialTimeout, UDPIdleTimeout: f.UDPIdleTimeout, PeerTimeout: f.PeerTimeout,
	}
	if !f.peerTimeoutGiven {
		cfg.Limits.SleepTimeout = sleepTimeout
	}
	const shortest = 10 * time.Millisecond
	return cmp.Or(
		atLeast("--max-flows", f.MaxFlows, 1),
		atLeast("--max-flows-per-peer", f.MaxFlowsPerPeer, 1),
		atLeast("--max-udp-sessions", f.MaxUDPSessions, 1),
		atLeast("--max-udp-sessions-per-peer", f.MaxUDPSessionsPerPeer, 1),
		atLeast("--max-pending-dials", f.MaxPendingDials, 1),
		atLeast("--max-pending-dials-per-peer", f.MaxPendingDialsPerPeer, 1),
		atLeast("--dial-timeout", f.DialTimeout, shortest),
		atLeast("--udp-idle-timeout", f.UDPIdleTimeout, shortest),
		atLeast("--peer-timeout", f.PeerTimeout, dataplane.MinPeerTimeout),
		atLeast("--header-timeout", f.HeaderTimeout, shortest),
		atLeast("--resolve-interval", f.ResolveInterval, shortest),
		atLeast("--handover-delay", f.HandoverDelay, 0),
		atLeast("--drain-timeout", f.DrainTimeout, 0),
	)
}

func atLeast[T int | time.Duration](flag string, value, least T) error {
	if value < least {
		return usagef("%s: %v is too small; use %v or more", flag, value, least)
	}
	return nil
}
