package appliance

import (
	"cmp"
	"context"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/domain"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube/group"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

// Domain is the user's own, for which the appliance keeps a certificate and records.
type Domain = domain.Config

// domainKey is where a process that is in no group keeps what it has for its Domain, in the home node's state.
const domainKey ipn.StateKey = "tsappliance-domain"

// domainInState is a domain.Store in the process's own state, which pods that spread apps share.
type domainInState struct{ store *node.Store }

func (s domainInState) Read() (encoded []byte, isKnown bool) {
	encoded, _ = s.store.ReadState(domainKey) // at first there is none
	return encoded, true
}

func (s domainInState) Write(encoded []byte) error {
	if err := s.store.WriteState(domainKey, encoded); err != nil {
		return err
	}
	return cmp.Or(s.store.Damage(), s.store.Unwritable())
}

// StoredDomain returns what a process that is in no group has stored for its Domain, if anything.
func StoredDomain(store *node.Store) []byte {
	encoded, _ := domainInState{store}.Read()
	return encoded
}

// domainInGroup is a domain.Store in the Secret that replicas share.
type domainInGroup struct{ group *group.Group }

func (s domainInGroup) Read() (encoded []byte, isKnown bool) { return s.group.Domain() }
func (s domainInGroup) Write(encoded []byte) error           { return s.group.ShareDomain(encoded) }

func (f *fleet) keepDomain(ctx context.Context) error {
	f.domain.Run(ctx)
	return nil
}

// followDomain reads what is stored for the Domain, and has the Specs assigned again if its certificate has changed.
func (f *fleet) followDomain(store *node.Store) {
	if f.domain == nil {
		return
	}
	leads := f.leads()
	if f.cfg.Group != nil {
		leads = f.cfg.Group.Leading()
		f.domain.Load(domainInGroup{f.cfg.Group})
	} else if store != nil && (f.pods != nil || !f.domain.IsLoaded()) {
		f.domain.Load(domainInState{store})
	}
	f.domain.Lead(leads && !f.draining.Load())
	next := f.domain.Supplied()
	if last := f.ofDomain.Supplied; len(last) == 0 || last[0].Pair != next.Pair || last[0].IsFailing != next.IsFailing {
		f.ofDomain = exposure.Spec{Supplied: []exposure.Supplied{next}}
		f.published.Store(true)
	}
}

// informDomain says which records there should be, and adds the Domain's Problems to next.
func (f *fleet) informDomain(next *fleetState) {
	if f.domain == nil {
		return
	}
	next.problems = append(next.problems, f.domain.Problems()...)
	if !f.domain.KeepsRecords() {
		return
	}
	home, homeName := next.home().Plan, ""
	if f.cfg.Group == nil { // each replica has a name of its own
		homeName = home.Hostname
	}
	goal := domain.GoalOf(f.cfg.Domain.Name, f.assigned, *f.sites.Load(), homeName)
	awaitsHome := f.wantsHome() && len(home.Addrs) == 0 // its name may be in its state
	goal.IsCertain = goal.IsCertain && !awaitsHome && !f.draining.Load()
	f.domain.Pursue(goal)
}
