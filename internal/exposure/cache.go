package exposure

import (
	"maps"
	"reflect"
	"slices"
)

// Cache compiles like Compile, but a change of endpoints alone costs it only the Pools.
// The zero value is ready to use.
type Cache struct {
	spec  Spec
	facts Facts
	plan  *Plan
}

// Compile returns its last Plan if the new one would be equal.
func (c *Cache) Compile(spec Spec, facts Facts) *Plan {
	plan := c.withNewPools(spec, facts)
	if plan == nil {
		plan = Compile(spec, facts)
		if c.plan != nil && plan.Equal(c.plan) {
			plan = c.plan
		}
	}
	c.spec, c.facts, c.plan = spec, facts, plan
	return plan
}

// withNewPools returns nil if more than the Pools may have changed. Comparing is quick
// for the slices that two Specs share.
func (c *Cache) withNewPools(spec Spec, facts Facts) *Plan {
	lastSpec, lastFacts := c.spec, c.facts
	lastSpec.Pools, lastFacts.DNS, lastFacts.Down = spec.Pools, facts.DNS, facts.Down
	if c.plan == nil || !reflect.DeepEqual(lastFacts, facts) || !reflect.DeepEqual(lastSpec, spec) {
		return nil
	}
	if len(spec.Logins) > 0 && !reflect.DeepEqual(facts.DNS, c.facts.DNS) { // DNS may decide among them
		return nil
	}
	sameHealth := maps.Equal(facts.Down, c.facts.Down)
	if !sameHealth && len(spec.Outbound.Egress) > 0 {
		return nil
	}
	changed := map[PoolID]*PlannedPool{}
	for id, last := range c.plan.Pools {
		if last.Equal(spec.Pools[id]) && !last.Named && sameHealth {
			continue
		}
		next := planPool(id, spec.Pools[id], facts)
		// These reach into the rest of the Plan.
		if (len(next.Addrs) == 0) != (len(last.Addrs) == 0) || next.Down != last.Down || !slices.Equal(next.problems, last.problems) {
			return nil
		}
		if !next.Equal(last.Pool) || !slices.Equal(next.Addrs, last.Addrs) {
			changed[id] = next
		}
	}
	if len(changed) == 0 {
		return c.plan
	}
	return c.plan.WithPoolsOf(&Plan{Pools: changed})
}
