package exposure

import (
	"cmp"
	"maps"
	"slices"
)

// joinSpecs makes one Spec of several, and changes none of them. It has no Objects until each source is complete.
func joinSpecs(specs []Spec) Spec {
	all := Spec{Pools: joinPools(specs), Inventory: Inventory{Held: map[string]string{}, Stalled: map[string]bool{}, Unended: map[string]bool{}}}
	for _, s := range specs {
		all.join(s.Node)
		all.Objects = append(all.Objects, s.Objects...)
		all.Supplied = append(all.Supplied, s.Supplied...)
		all.Resources = append(all.Resources, s.Resources...)
		all.Problems = append(all.Problems, s.Problems...)
		all.GivesServices = all.GivesServices || s.GivesServices
		all.Revision += s.Revision
		all.Incomplete = all.Incomplete || s.Incomplete
		all.Inventory.Doubt = cmp.Or(all.Inventory.Doubt, s.Doubt())
		all.Inventory.IsPartial = all.Inventory.IsPartial || s.Inventory.Doubt != ""
		maps.Copy(all.Inventory.Held, s.Inventory.Held)
		maps.Copy(all.Inventory.Stalled, s.Inventory.Stalled)
		if s.Inventory.Rules != nil { // only the cluster has any
			all.Inventory.Rules = s.Inventory.Rules
		}
		maps.Copy(all.Inventory.Unended, s.Inventory.Unended)
	}
	if all.Incomplete {
		all.Objects = nil
	}
	return all
}

func (n *Node) join(other Node) {
	n.Hostname, n.DefaultHostname = cmp.Or(n.Hostname, other.Hostname), cmp.Or(n.DefaultHostname, other.DefaultHostname)
	n.Tags, n.DefaultTags = TagSet(slices.Concat(n.Tags, other.Tags)), TagSet(slices.Concat(n.DefaultTags, other.DefaultTags))
	n.Provisional, n.KeepRoutes = n.Provisional || other.Provisional, n.KeepRoutes || other.KeepRoutes
	for _, site := range other.Sites {
		n.Expose(site, site.VIP)
	}
	n.Routes = append(n.Routes, other.Routes...)

	out, more := &n.Outbound, other.Outbound
	out.Egress, out.Closed = append(out.Egress, more.Egress...), append(out.Closed, more.Closed...)
	out.AcceptRoutes, out.AcceptDNS = out.AcceptRoutes || more.AcceptRoutes, out.AcceptDNS || more.AcceptDNS
	out.OnDevice, out.ShieldsUp = out.OnDevice || more.OnDevice, out.ShieldsUp || more.ShieldsUp
	out.ExitNode = cmp.Or(out.ExitNode, more.ExitNode)
	out.Target, out.TargetOrigin = cmp.Or(out.Target, more.Target), cmp.Or(out.TargetOrigin, more.TargetOrigin)
}

// joinPools gives a Pool that several Specs have the least trusted of its authors.
func joinPools(specs []Spec) (all Pools) {
	for _, s := range specs {
		if len(all) == 0 {
			all = s.Pools
			continue
		} else if len(s.Pools) > 0 {
			all = maps.Clone(all)
		}
		for id, pool := range s.Pools {
			pool.Author = max(pool.Author, all[id].Author)
			all[id] = pool
		}
	}
	return all
}

// dropCopies leaves out the cluster's Object if a file has one of its name, and returns the Problem of each.
// They would share one node. The file wins, or whoever may write to the cluster could remove its policy.
func (s *Spec) dropCopies() map[string]Problem {
	files, copies := map[string]string{}, map[string]Problem{}
	for _, o := range s.Objects {
		if o.Origin.File != "" {
			files[o.Origin.Object] = o.Origin.File
		}
	}
	s.Objects = slices.DeleteFunc(s.Objects, func(o Object) bool {
		file := files[o.Origin.Object]
		if file == "" || o.Origin.File != "" {
			return false
		}
		copies[o.Origin.Object] = NewProblem(o.Origin, IdentityConflict, "it is in "+file+" too, and that one counts", "remove or rename one of the two")
		s.Problems = append(s.Problems, copies[o.Origin.Object])
		return true
	})
	return copies
}
