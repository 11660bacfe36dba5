package page

import (
	"cmp"
	"slices"
)

// These bound the page. What is left out is the least urgent, and `status` has it all.
const (
	mostProblems, mostApps, mostNodes = 100, 500, 250
	// These are for each app,
	mostAppProblems, mostExposures = 4, 20
	// these for each exposure,
	mostBackends, mostEndpoints = 4, 4
	// and these for each node.
	mostPeers, mostVIPs = 12, 12
)

// list is the start of a longer one.
type list[T any] struct {
	Items []T
	More  int
}

func firstOf[T any](all []T, most int) list[T] {
	return list[T]{Items: all[:min(len(all), most)], More: max(len(all)-most, 0)}
}

func worstFirst[T any](all []T, most int, healthOf func(T) health) list[T] {
	slices.SortStableFunc(all, func(a, b T) int { return cmp.Compare(healthOf(a), healthOf(b)) })
	return firstOf(all, most)
}
