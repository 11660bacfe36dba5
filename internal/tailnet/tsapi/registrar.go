package tsapi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	api "tailscale.com/client/tailscale/v2"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// reviewInterval is how often the Services are compared though nothing has changed.
	reviewInterval = 5 * time.Minute
	// recheckAfter follows a write. The API has no compare-and-swap, so another
	// cluster's write may have undone it.
	recheckAfter = 15 * time.Second
)

// Goal is the Services that a group wants. The zero value leaves the API alone.
type Goal struct {
	// Owner names the group in owner references.
	Owner    string
	Services []exposure.Service
	// Release names those that the group lets go of. It keeps any other that Services lacks.
	Release []exposure.ServiceName
}

// Registrar creates, updates and deletes Services.
type Registrar struct {
	call CallFunc
	wake chan struct{}

	mu       sync.Mutex
	goal     Goal
	problems []exposure.Problem
	// unwanted is nil until the API has listed the Services for this leader.
	unwanted map[exposure.ServiceName]bool
}

// NewRegistrar contacts nothing.
func NewRegistrar(call CallFunc) *Registrar {
	return &Registrar{call: call, wake: make(chan struct{}, 1)}
}

// Pursue sets the Goal, and returns the Problems of reaching the last one. It does not block.
func (r *Registrar) Pursue(goal Goal) []exposure.Problem {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !reflect.DeepEqual(goal, r.goal) {
		r.goal = goal
		retry.Wake(r.wake)
	}
	if goal.Owner == "" {
		r.problems, r.unwanted = nil, nil
	}
	return r.problems
}

// Unwanted returns the group's Services that the Goal lacked when the API last listed them, and
// whether it has. A nil Registrar has none.
func (r *Registrar) Unwanted() (names []exposure.ServiceName, listed bool) {
	if r == nil {
		return nil, true
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Keys(r.unwanted)), r.unwanted != nil
}

func (r *Registrar) current() Goal {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.goal
}

// Run calls learnt whenever it has heard from the API; with the zero value, if it has only failed to.
func (r *Registrar) Run(ctx context.Context, learnt func(Learnt)) {
	backoff := retry.Backoff{Min: time.Second, Max: time.Minute}
	for wait := reviewInterval; retry.Sleep(ctx, wait, r.wake); {
		goal := r.current()
		wait = reviewInterval
		if goal.Owner == "" {
			continue
		}
		p := &pass{call: r.call, Goal: goal, outdated: func() bool { return !reflect.DeepEqual(goal, r.current()) }}
		err := p.run(ctx)
		if err != nil && ctx.Err() == nil {
			p.fail(exposure.Origin{}, "reach the Services API", err)
		}
		r.mu.Lock()
		if p.unwanted != nil {
			r.unwanted = p.unwanted
		}
		r.problems = slices.Concat(p.problems, p.warnings)
		r.mu.Unlock()
		learnt(Learnt{p.owned, p.tags})
		switch down, _ := errors.AsType[unavailableError](err); {
		case err != nil: // a change is no reason to ask sooner
			retry.Sleep(ctx, max(backoff.Next(), down.retryAfter), nil)
			wait = 0
		case len(p.problems) > 0:
			wait = backoff.Next()
		case p.wrote:
			wait = recheckAfter
			fallthrough
		default:
			backoff.Reset()
		}
	}
}

// Release takes owner off every Service, and deletes those that had no other.
func Release(ctx context.Context, call CallFunc, owner string) error {
	p := &pass{call: call, Goal: Goal{Owner: owner}, releasesAll: true, outdated: func() bool { return false }}
	err := retry.WaitOut(ctx, func() error { return p.run(ctx) })
	if err == nil && len(p.problems) > 0 {
		err = errors.New(p.problems[0].String())
	}
	return err
}

// pass is one comparison of all Services.
type pass struct {
	Goal
	call     CallFunc
	outdated func() bool
	// releasesAll stands for a Release that names every Service.
	releasesAll bool
	// unwanted holds the group's Services that the Goal lacks, and that are not released yet.
	unwanted map[exposure.ServiceName]bool

	owned    map[exposure.ServiceName]bool
	tags     map[exposure.ServiceName][]string
	problems []exposure.Problem
	// warnings are no reason to ask again.
	warnings []exposure.Problem
	wrote    bool
}

func (p *pass) fail(origin exposure.Origin, doing string, err error) {
	p.problems = append(p.problems, exposure.NewProblem(origin, exposure.ServiceNotSynced, fmt.Sprintf("%s: %v", doing, err),
		"check that the API is up, and that the OAuth client has the services scope and owns the tags"))
}

func portsDiffer(want *exposure.Service, unlisted []string) exposure.Problem {
	return exposure.NewProblem(want.Origin, exposure.ServicePortsDiffer,
		fmt.Sprintf("%s has other owners, whose hosts may lack %s, so that is not added to its ports", want.Name, strings.Join(unlisted, ", ")),
		"serve the same ports in every cluster, and then add them to the Service in the admin console").AsWarning()
}

// run fails if the API as a whole does. A Service that it refuses holds up no other.
func (p *pass) run(ctx context.Context) error {
	var list []api.Service
	if err := p.call(ctx, func(ctx context.Context, c *api.Client) (err error) {
		list, err = c.Services().List(ctx)
		return err
	}); err != nil {
		return err
	}
	have, want := map[exposure.ServiceName]*api.Service{}, map[exposure.ServiceName]*exposure.Service{}
	for i := range list {
		have[exposure.ServiceName(list[i].Name)] = &list[i]
	}
	for i, s := range p.Services {
		want[s.Name] = &p.Services[i]
	}
	delete(want, "")
	p.owned, p.tags = map[exposure.ServiceName]bool{}, map[exposure.ServiceName][]string{}
	var pending []exposure.ServiceName
	for _, name := range slices.Sorted(maps.Keys(want)) {
		s := decide(have[name], want[name], p.Owner)
		if s.writes() {
			pending = append(pending, name)
		}
		if len(s.unlisted) > 0 {
			p.warnings = append(p.warnings, portsDiffer(want[name], s.unlisted))
		}
		// One that is open to us, but not yet joined, is neither ours nor another's.
		if have[name] != nil {
			if _, index, _ := ownersOf(have[name], p.Owner); index >= 0 || !s.writes() && !want[name].Refused {
				p.owned[name], p.tags[name] = s.owned, have[name].Tags
			}
		}
	}
	p.unwanted = map[exposure.ServiceName]bool{}
	for _, name := range slices.Sorted(maps.Keys(have)) {
		if want[name] != nil || !decide(have[name], nil, p.Owner).writes() {
			continue
		}
		p.unwanted[name] = true
		if p.releasesAll || slices.Contains(p.Release, name) {
			pending = append(pending, name)
		}
	}
	for _, name := range pending {
		if p.outdated() {
			return nil
		} else if err := p.update(ctx, name, want[name]); err != nil {
			return err
		}
	}
	return nil
}

// update reads the Service again first, since a write replaces all of it.
func (p *pass) update(ctx context.Context, name exposure.ServiceName, want *exposure.Service) error {
	var s step
	err := p.call(ctx, func(ctx context.Context, c *api.Client) error {
		have, err := c.Services().Get(ctx, string(name))
		if api.IsNotFound(err) {
			have = nil
		} else if err != nil {
			return err
		}
		s = decide(have, want, p.Owner)
		if s.put != nil {
			return c.Services().CreateOrUpdate(ctx, *s.put)
		} else if !s.delete {
			return nil
		}
		if err := c.Services().Delete(ctx, string(name)); !api.IsNotFound(err) {
			return err
		}
		return nil
	})
	refusal, refused := errors.AsType[api.APIError](err)
	switch {
	case refused && refusal.Status != http.StatusUnauthorized && want != nil:
		p.fail(want.Origin, "write "+string(name), err)
	case refused && refusal.Status != http.StatusUnauthorized:
		p.fail(exposure.Origin{}, "release "+string(name), err)
	case err != nil:
		return err
	case want == nil:
		delete(p.unwanted, name)
	default:
		p.owned[name], p.tags[name] = s.owned, s.tags
	}
	p.wrote = true
	return nil
}
