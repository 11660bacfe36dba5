package exposure

import (
	"fmt"
	"slices"
)

// publishedPaths returns the prefixes of r that Funnel can serve.
func (c *compiler) publishedPaths(r ruleOffer) []string {
	if !r.tls || !r.hasContent() || !HostsOverlap(r.Host, c.site.FQDN) {
		return nil
	}
	owners := c.site.OwnersOf(c.site.FQDN)
	isAnothersName := len(owners) > 0 && !slices.Contains(owners, r.Origin.Object) && (r.Host == "" || r.Implied)
	if isAnothersName || !c.mayPublish(r.Origin, r.Reach, r.port) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.Reach.Funnel), func(prefix string) bool {
		m := r.Match
		return m.Kind != Default && m.Kind != Pattern && !UnderPrefix(m.Path, prefix) && (m.Kind == Exact || !UnderPrefix(prefix, m.Path))
	})
}

func (c *compiler) mayPublish(origin Origin, reach Reach, port uint16) bool {
	if len(reach.Funnel) == 0 || c.site.IsVIP() {
		return false
	}
	if hosts := reach.FunnelHosts; hosts != nil && !slices.Contains(hosts, NodeHost) && !slices.Contains(hosts, c.site.FQDN) {
		return false
	}
	if grants := c.facts.Grants; len(grants.Addrs) > 0 && !slices.Contains(grants.FunnelPorts, port) {
		c.report(NewProblem(origin.Whole(), FunnelNotEnabled,
			fmt.Sprintf("the tailnet does not allow this node Funnel on port %d", port),
			"enable HTTPS, give the node the funnel attribute in the tailnet's policy, and use port 443, 8443 or 10000"))
		return false
	}
	return true
}

// reaches yields each rule and stream, with its object and whom it is to serve.
func (s Site) reaches(yield func(Origin, Reach) bool) {
	for _, l := range s.Listeners {
		for _, r := range l.Rules {
			if !r.hasContent() {
				r.Reach.Funnel = nil
			}
			if !yield(r.Origin.Whole(), r.Reach) {
				return
			}
		}
		for _, stream := range l.Streams {
			if !yield(stream.Origin.Whole(), stream.Reach) {
				return
			}
		}
	}
}

// reportUnreached finds the objects that ask for callers whom they do not get.
func (c *compiler) reportUnreached(site Site) {
	explained := c.explainedFunnels()
	for origin, reach := range site.reaches {
		switch {
		case len(reach.Funnel) > 0 && c.site.IsVIP():
			c.report(NewProblem(origin, NothingPublished, "Funnel reaches only a node's own name, never a VIP", "turn Funnel off, or use no VIP"))
		case len(reach.Funnel) > 0 && !explained[origin]:
			c.report(NewProblem(origin, NothingPublished, "Funnel is asked for, but no rule is for "+c.site.FQDN+" and a published path",
				"Funnel serves only the node's own name; check the rules' hosts and the funnel paths"))
		}
		if reach.Cluster && c.site.IsVIP() {
			c.report(NewProblem(origin, AnnotationIgnored, "what is on a VIP is not served on the pod's address",
				"call the backend's Service from inside the cluster").AsWarning())
		}
	}
}

// explainedFunnels returns the objects that are published, or have been told why not.
func (c *compiler) explainedFunnels() map[Origin]bool {
	explained := map[Origin]bool{}
	if c.site.IsVIP() {
		return explained
	}
	for _, p := range c.plan.Problems {
		if p.Reason == FunnelNotEnabled || p.Reason == HTTPSNotEnabled {
			explained[p.Origin] = true
		}
	}
	for _, l := range c.site.Listeners {
		for _, r := range l.Rules {
			if len(r.Reach.Funnel) > 0 {
				explained[r.Origin.Whole()] = true
			}
		}
		for _, s := range l.Streams {
			if len(s.Reach.Funnel) > 0 {
				explained[s.Origin.Whole()] = true
			}
		}
	}
	return explained
}
