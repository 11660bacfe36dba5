package exposure

import (
	"fmt"
	"slices"
)

func (l Listener) isPassthrough() bool {
	return l.VirtualHost == nil && len(l.Streams) > 0 && l.Streams[0].Host != ""
}

// passthrough adds the Streams that take a TLS client by the name that it asks for to the shared
// virtual host of their port.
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
			case relayed != nil || planned != nil && (!planned.TLS || !planned.isShared() || planned.Streams != nil):
				c.report(NewProblem(s.Origin, PortConflict, fmt.Sprintf("tcp/%d is already taken by another object", l.Port), "give each port one backend"))
				continue
			case planned == nil:
				hosts := []PlannedHost{SharedHost(nil)}
				c.site.Listeners = append(c.site.Listeners, PlannedListener{Port: l.Port, TLS: true, Hosts: hosts})
				planned = c.site.Listener(l.Port)
			}
			h := &planned.Hosts[0]
			if !slices.ContainsFunc(h.Streams, func(other PlannedStream) bool { return other.Host == s.Host }) {
				planned.Open = true
				h.Streams = append(h.Streams, PlannedStream{s, StreamID{s.Origin.Object, TCP, l.Port}})
				c.site.serves = c.usePools(s.Origin, s.Backends) || c.site.serves
			}
		}
	}
}
