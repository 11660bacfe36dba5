package serve

import (
	"maps"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// maxMetered bounds the callers that one limit tells apart, and apart from them those from Funnel. Any more count as one.
const maxMetered = 4096

// Its status is ingress-nginx's.
var refusedRate = refusal{"rate_limit", http.StatusServiceUnavailable, "too many requests"}

// rateStage counts a request against each policy that has a limit. It comes before the logins, so it also slows a guess at a password.
type rateStage struct{ passes }

func (rateStage) admit(x *exchange, _ *http.Request) refusal {
	for _, c := range x.checks {
		if c.Rate == nil || c.Rate.Exempts(x.caller.addr.Addr()) {
			continue
		}
		table := &c.meters.others
		if x.caller.via == viaFunnel {
			table = &c.meters.funnel
		}
		m := table.take(x.rateKey(c.Rate.By), c.Rate, time.Now())
		if m == nil {
			x.out.Header().Set("Retry-After", "1")
			return refusedRate
		}
		x.metered = append(x.metered, m)
	}
	return admitted
}

func (rateStage) release(x *exchange) {
	for _, m := range x.metered {
		m.table.mu.Lock()
		m.inFlight--
		m.table.mu.Unlock()
	}
}

// rateKey has one field set. The zero value stands for all the callers that a full table has no room for.
type rateKey struct {
	user, node string
	addr       netip.Addr
}

func (x *exchange) rateKey(by exposure.RateKey) rateKey {
	addr := x.caller.addr.Addr()
	switch {
	case by == exposure.ByUser && x.who.Login != "":
		return rateKey{user: x.who.Login}
	case by != exposure.ByAddress && x.who.Node != "":
		return rateKey{node: x.who.Node}
	case addr == x.who.Addrs[1] && x.who.Addrs[0].IsValid(): // a peer has one of each family
		addr = x.who.Addrs[0]
	case x.caller.via == viaFunnel && addr.Is6(): // a visitor has a whole network
		addr = netip.PrefixFrom(addr, 64).Masked().Addr()
	}
	return rateKey{addr: addr}
}

// meters are the counts of one object's limit. They outlive a Plan.
type meters struct{ funnel, others meterTable }

type meterTable struct {
	mu    sync.Mutex
	byKey map[rateKey]*meter
	swept time.Time
}

// meter is one caller's. Each time is when the requests that it has made would all be due, at that rate.
type meter struct {
	table                *meterTable
	perSecond, perMinute time.Time
	inFlight             int
}

// take returns nil if the request is over the limit. It then does not count.
func (t *meterTable) take(key rateKey, limit *exposure.RateLimit, now time.Time) *meter {
	t.mu.Lock()
	defer t.mu.Unlock()
	m := t.meterOf(key, now)
	perSecond, fitsSecond := nextDue(m.perSecond, now, limit.PerSecond, time.Second, limit.Burst)
	perMinute, fitsMinute := nextDue(m.perMinute, now, limit.PerMinute, time.Minute, limit.Burst)
	if !fitsSecond || !fitsMinute || limit.InFlight > 0 && m.inFlight >= limit.InFlight {
		return nil
	}
	m.perSecond, m.perMinute = perSecond, perMinute
	m.inFlight++
	return m
}

// nextDue is nginx's leaky bucket: beside the request that is due, burst times the rate may be early.
func nextDue(due, now time.Time, rate int, period time.Duration, burst int) (_ time.Time, fits bool) {
	if rate == 0 {
		return time.Time{}, true
	}
	step, early := period/time.Duration(rate), max(due.Sub(now), 0)
	return now.Add(early + step), early <= step*time.Duration(rate*burst)
}

// meterOf drops only the meters that have nothing to remember, so that no crowd can clear another's.
func (t *meterTable) meterOf(key rateKey, now time.Time) *meter {
	if since := now.Sub(t.swept); since > time.Minute || since > time.Second && len(t.byKey) >= maxMetered {
		t.swept = now
		maps.DeleteFunc(t.byKey, func(_ rateKey, m *meter) bool {
			return m.inFlight == 0 && now.After(m.perSecond) && now.After(m.perMinute)
		})
	}
	if t.byKey[key] == nil && len(t.byKey) >= maxMetered {
		key = rateKey{}
	}
	if t.byKey == nil {
		t.byKey = map[rateKey]*meter{}
	}
	if t.byKey[key] == nil {
		t.byKey[key] = &meter{table: t}
	}
	return t.byKey[key]
}
