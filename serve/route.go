package serve

import (
	"crypto/sha256"
	"encoding/binary"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// route is a rule, and what serving it needs.
type route struct {
	*exposure.PlannedRule
	// shared is set if its virtual host is.
	shared   bool
	backends []exposure.Backend
	// groups has one for each of backends.
	groups []*httpclient.Group
	stages []stage
	// checks has the rule's own policy, if any. routed is set only at a site that has guards.
	checks []*check
	routed exposure.Routed
	// pattern is the path's, and canary the header's. Either may be nil.
	pattern, canary *regexp.Regexp
	metrics         *resourceMetrics
}

// builder makes a table, and takes over what it can from the last one.
type builder struct {
	*Server
	next, old *table
}

func (b builder) pattern(text string) *regexp.Regexp {
	return carry(b.next.patterns, b.old.patterns, text, regexp.MustCompile) // every source checks its patterns first
}

func (b builder) group(backend exposure.Backend) *httpclient.Group {
	group := b.client.Group(backend, b.next.pools[backend.Pool])
	b.next.groups[group] = true
	return group
}

func (b builder) route(site *site, host *exposure.PlannedHost, rule *exposure.PlannedRule) *route {
	r := &route{PlannedRule: rule, shared: host.Shared, backends: rule.Backends()}
	r.metrics = carry(b.next.counters, b.old.counters, r.Origin.App(), b.metrics.forResource)
	if r.shared { // another virtual host may have thousands of routes, so each gets its series with its first request
		r.metrics.open()
	}
	for _, backend := range r.backends {
		r.groups = append(r.groups, b.group(backend))
		if backend.Canary != nil && backend.Canary.Pattern != "" {
			r.canary = b.pattern(backend.Canary.Pattern)
		}
	}
	if r.Match.Kind == exposure.Pattern {
		r.pattern = b.pattern(r.Match.Path)
	}
	r.checks = b.checks(site.PlannedSite, r.Origin, r.Policy)
	if site.guardIndex != nil {
		r.routed = exposure.NewRouted(&rule.Rule)
	}
	r.stages = b.stages(site, r)
	return r
}

// choose returns the index of the backend for a request. There must be one.
func (r *route) choose(x *exchange, request *http.Request) int {
	if len(r.backends) == 1 {
		return 0
	}
	canary := r.backends[1].Canary
	for i, backend := range r.backends {
		if (canary == nil || !canary.IgnoresAffinity) && r.groups[i].Has(affinityToken(request, backend.Cookie)) {
			return i
		}
	}
	switch {
	case canary == nil:
		return exposure.Weighted(r.backends, r.draw(x))
	case !r.groups[1].IsEmpty() && r.isForCanary(request, r.draw(x)):
		return 1
	}
	return 0
}

// draw returns a random number. It is always the same one for requests that are to stay on one endpoint.
func (r *route) draw(x *exchange) uint64 {
	key := x.call.Key
	if key == "" && slices.ContainsFunc(r.groups, (*httpclient.Group).HasClientAffinity) {
		key = x.caller.addr.Addr().String()
	}
	if key == "" {
		return rand.Uint64()
	}
	sum := sha256.Sum256([]byte(r.Origin.Object + " " + key))
	return binary.BigEndian.Uint64(sum[:])
}

// affinityToken returns "" unless the request has the cookie.
func affinityToken(r *http.Request, cookie exposure.AffinityCookie) string {
	if cookie.Name == "" {
		return ""
	}
	sent, err := r.Cookie(cookie.Name)
	if err != nil {
		return ""
	}
	return sent.Value
}

func (r *route) isForCanary(request *http.Request, drawn uint64) bool {
	const always, never = "always", "never"
	canary := r.backends[1].Canary
	switch value := request.Header.Get(canary.Header); {
	case value == "":
	case canary.Value != "":
		if value == canary.Value {
			return true
		}
	case r.canary != nil:
		if r.canary.MatchString(value) {
			return true
		}
	case value == always, value == never:
		return value == always
	}
	if cookie, err := request.Cookie(canary.Cookie); err == nil && (cookie.Value == always || cookie.Value == never) {
		return cookie.Value == always
	}
	return float64(drawn>>11)/(1<<53) < canary.Share
}
