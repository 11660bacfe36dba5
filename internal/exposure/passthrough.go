package exposure

import (
	"fmt"
	"slices"
)

func (l Listener) isPassthrough() bool {
	return l.Gateway == nil && len(l.Streams) > 0 && l.Streams[0].Host != ""
}

// passthrough adds the Streams that take a TLS client by the name that it asks for, beside the
// HTTPS rules of the same port.
func (c *compiler) passthrough(listeners []Listener) {
	for _, l := range listeners {
		for _, s := range l.Streams {
			s.Host = c.canonical(s.Host)
			planned, relayed := c.site.Listener(l.Port), c.site.stream(TCP, l.Port)
			owners := c.site.Hosts[s.Host]
			switch {
			case len(owners) > 0 && owners[0] != s.Origin.Object:
				c.report(NewProblem(s.Origin, RuleConflict, fmt.Sprintf("%s is already routed by %s", s.Host, owners[0]), "give each its own host"))
				continue
			case relayed != nil || planned != nil && (!planned.TLS || planned.Gateways != nil || planned.Streams != nil):
				c.report(NewProblem(s.Origin, PortConflict, fmt.Sprintf("tcp/%d is already taken by another object", l.Port), "give each port one backend"))
				continue
			case planned == nil:
				c.site.Listeners = append(c.site.Listeners, PlannedListener{Port: l.Port, TLS: true})
				planned = c.site.Listener(l.Port)
			}
			if !slices.ContainsFunc(planned.Passthrough, func(other PlannedStream) bool { return other.Host == s.Host }) {
				planned.Open, planned.Passthrough = true, append(planned.Passthrough, PlannedStream{s, StreamID{s.Origin.Object, TCP, l.Port}})
				c.site.serves = c.usePools(s.Origin, s.Backends) || c.site.serves
			}
		}
	}
}

// NamedStreams returns those that are chosen by a TLS client's name.
func (l *PlannedListener) NamedStreams() []PlannedStream {
	streams := l.Passthrough
	for _, g := range l.Gateways {
		streams = append(slices.Clip(streams), g.Streams...)
	}
	return streams
}
