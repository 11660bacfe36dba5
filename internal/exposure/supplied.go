package exposure

import (
	"fmt"
	"slices"
)

// takeSupplied gives a virtual host the supplied certificates that cover its hostname, and never an object's Secret.
// It gives none if they cover none of the hosts of its rules and streams.
func (c *compiler) takeSupplied(h *PlannedHost) {
	for _, s := range c.supplied {
		names := s.Names
		if len(names) == 0 {
			names = []string{c.site.FQDN}
		}
		if s.Pair != (KeyPair{}) && certifies(names, h.Host) {
			h.Pairs = append(h.Pairs, s.Pair)
			h.suppliedNames = append(h.suppliedNames, names...)
		}
	}
	hosts := h.routedHosts()
	if len(hosts) == 0 {
		hosts = []string{h.Host}
	}
	uncovered := slices.DeleteFunc(slices.Clone(hosts), func(host string) bool {
		// Before login, the node's name cannot be spelt in full.
		return certifies(h.suppliedNames, host) || host == c.site.FQDN && len(c.facts.Grants.Addrs) == 0
	})
	if len(uncovered) == 0 {
		return
	}
	if len(uncovered) == len(hosts) {
		h.Pairs, h.suppliedNames = nil, nil
	}
	var missing []string
	for _, host := range uncovered {
		if awaited, isAwaited := c.awaitedFor(host); isAwaited {
			c.report(awaited.lackedBy(h.Origin, "the listener"))
		} else {
			missing = append(missing, host)
		}
	}
	if len(missing) == 0 {
		return
	}
	message := "no certificate of --tls-cert or --default-tls-secret covers " + describeHosts(missing)
	problem := NewProblem(h.Origin, CertificateMissing, message, "supply one that does, or name a Secret in certificateRefs")
	problem.Warning = len(missing) < len(hosts)
	c.report(problem)
}

// awaitedFor returns the certificate that has yet to come, and will then cover host.
func (c *compiler) awaitedFor(host string) (_ Supplied, isAwaited bool) {
	for _, s := range c.supplied {
		if s.Pair == (KeyPair{}) && certifies(s.Names, host) {
			return s, true
		}
	}
	return Supplied{}, false
}

// lackedBy leaves out why an order has failed, since that is for the admin and this is for the object's owner.
func (s Supplied) lackedBy(origin Origin, subject string) Problem {
	if s.IsFailing {
		return NewProblem(origin, CertificateFailed, fmt.Sprintf("%s needs the certificate of %s, whose order has failed", subject, s.Origin),
			fmt.Sprintf("mend the problem of %s in `tsappliance status`", s.Origin))
	}
	return NewProblem(origin, CertificatePending, fmt.Sprintf("%s awaits the certificate of %s", subject, s.Origin), "wait").AsWarning()
}

// certifies reports whether a certificate for names is valid for some name that a virtual host's host matches.
func certifies(names []string, host string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return Covers(host, name) || name == Wildcard(host) })
}

// routedHosts returns the hosts of the rules and streams, sorted.
func (h *PlannedHost) routedHosts() (hosts []string) {
	for i := range h.Rules {
		hosts = append(hosts, h.Rules[i].Host)
	}
	for i := range h.Streams {
		hosts = append(hosts, h.Streams[i].Host)
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

func describeHosts(hosts []string) string {
	switch {
	case hosts[0] == "":
		return "any host"
	case len(hosts) > 1:
		return fmt.Sprintf("%s, or %d more of its hosts", hosts[0], len(hosts)-1)
	}
	return hosts[0]
}

// lacksSupplied reports whether host is left to the supplied certificates, and none covers it.
func (l *PlannedListener) lacksSupplied(host string) bool {
	h := Closest(l.Hosts, host, func(h *PlannedHost) string { return h.Host })
	return h != nil && h.TakesSupplied && !certifies(h.suppliedNames, host)
}
