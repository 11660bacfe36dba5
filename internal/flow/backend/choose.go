package backend

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// maxAffinities bounds the clients whose endpoint is remembered. Past it, the hash alone decides.
const maxAffinities = 1 << 16

// Order returns the addresses of a Pool in the order to try them for a client: shuffled, with
// those that failed lately last. pool is nil for the one address of a routed flow.
func (d *Dialer) Order(pool *exposure.PlannedPool, addrs []netip.AddrPort, client netip.Addr) []netip.AddrPort {
	if pool == nil || len(addrs) < 2 && pool.Affinity == 0 {
		return addrs
	}
	var good, otherFamily, bad []netip.AddrPort
	for _, addr := range addrs {
		switch {
		case d.Health().Avoided(addr):
			bad = append(bad, addr)
		case pool.Named && addr.Addr().Is6():
			otherFamily = append(otherFamily, addr)
		default:
			good = append(good, addr)
		}
	}
	for _, list := range [][]netip.AddrPort{good, otherFamily, bad} {
		rand.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
	}
	if pool.Affinity > 0 && len(good) > 0 {
		i := slices.Index(good, d.affinities.choose(pool, client, good))
		good[0], good[i] = good[i], good[0]
	}
	return slices.Concat(good, otherFamily, bad)
}

// affinities keeps each client on its endpoint when others are added.
type affinities struct {
	mu     sync.Mutex
	chosen map[affinityKey]affinity
	swept  time.Time
}

type affinityKey struct {
	pool   exposure.PoolID
	client netip.Addr
}

type affinity struct {
	addr  netip.AddrPort
	until time.Time
}

func (a *affinities) choose(pool *exposure.PlannedPool, client netip.Addr, addrs []netip.AddrPort) netip.AddrPort {
	a.mu.Lock()
	defer a.mu.Unlock()
	now, key := time.Now(), affinityKey{pool.ID, client}
	if a.chosen == nil {
		a.chosen = map[affinityKey]affinity{}
	}
	if now.Sub(a.swept) > time.Minute {
		a.swept = now
		maps.DeleteFunc(a.chosen, func(_ affinityKey, old affinity) bool { return now.After(old.until) })
	}
	last, known := a.chosen[key]
	if now.After(last.until) || !slices.Contains(addrs, last.addr) {
		last.addr = slices.MaxFunc(addrs, func(x, y netip.AddrPort) int { return cmp.Compare(score(client, x), score(client, y)) })
	}
	if known || len(a.chosen) < maxAffinities {
		a.chosen[key] = affinity{last.addr, now.Add(pool.Affinity)}
	}
	return last.addr
}

// score is the same on every replica and for every port, so a client starts on the same pod everywhere.
func score(client netip.Addr, endpoint netip.AddrPort) uint64 {
	from, to := client.As16(), endpoint.Addr().As16()
	sum := sha256.Sum256(append(from[:], to[:]...))
	return binary.BigEndian.Uint64(sum[:]) ^ uint64(endpoint.Port())
}
