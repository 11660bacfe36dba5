package appliance

import (
	"bytes"
	"slices"

	"go.uber.org/zap"
	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube/group"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
)

// holdersKey is where a process that is in no group keeps its Holders, in the home node's state.
const holdersKey ipn.StateKey = "tsappliance-holders"

// holderStore keeps who holds what: in the Secret that a group's replicas share, or else in the process's own state.
type holderStore struct {
	group *group.Group
	log   *zap.Logger

	// isStale is set once another pod may have written the process's own state.
	isLoaded, isStale bool
	// encoded is as it was last read or written, and saved is what it says.
	encoded []byte
	saved   exposure.Holders
	isCut   bool
}

// load puts what is stored before what the process has settled by itself. It reports whether that has changed anything.
func (s *holderStore) load(own *node.Store, into *exposure.Holders) (changed bool) {
	encoded, isKnown := s.encoded, s.isLoaded
	if s.group != nil {
		encoded, isKnown = s.group.Holders()
	} else if own != nil && (!s.isLoaded || s.isStale) {
		encoded, _ = own.ReadState(holdersKey) // at first there are none
		isKnown, s.isStale = true, false
	}
	if !isKnown || s.isLoaded && bytes.Equal(encoded, s.encoded) {
		return false
	}
	saved, err := exposure.DecodeHolders(encoded)
	if err != nil {
		s.log.Warn("the stored holders cannot be read, so the oldest objects become the holders", zap.Error(err))
	}
	s.isLoaded, s.encoded, s.saved = true, encoded, saved
	into.Holdings = slices.Concat(saved.Holdings, into.Holdings)
	if into.HomeNames == nil || s.group == nil {
		into.HomeNames = saved.HomeNames
	}
	return true
}

// save leaves a group's Holders to its leader.
func (s *holderStore) save(own *node.Store, holders exposure.Holders) (problems []exposure.Problem) {
	if len(holders.Holdings) == 0 {
		holders = exposure.Holders{}
	}
	if s.isLoaded && !holders.Equal(s.saved) && (s.group == nil || s.group.Leading()) {
		encoded, isWhole := holders.Encode()
		s.encoded, s.saved, s.isCut = encoded, holders, !isWhole
		if s.group != nil {
			s.group.ShareHolders(encoded)
		} else if err := own.WriteState(holdersKey, encoded); err != nil {
			problems = append(problems, listNotSaved(err))
		}
	}
	if s.isCut {
		problems = append(problems, exposure.NewProblem(exposure.Origin{}, exposure.StateNotSaved,
			"too many hosts and ports are held to store them all, so after a restart age decides the newest of the largest namespace",
			"give some objects to another appliance").AsWarning())
	}
	return problems
}

// recall gives the assigner what is stored, and the names that the home node has turned out to have.
func (f *fleet) recall(store *node.Store) {
	if !f.cfg.ReadsObjects {
		return
	}
	holders := &f.assigner.Stored.Holders
	changed := f.holders.load(store, holders)
	if plan := f.state.Load().home().Plan; len(plan.Addrs) > 0 && !slices.Equal(holders.HomeNames, []string{plan.Hostname, plan.FQDN}) {
		holders.HomeNames, changed = []string{plan.Hostname, plan.FQDN}, true
	}
	if changed {
		f.reconsider()
	}
	if f.cfg.HoldRules != nil && f.holders.isLoaded {
		f.cfg.HoldRules(holders.Rules())
	}
}

// reconsider has the objects assigned again, since what is stored has changed.
func (f *fleet) reconsider() {
	f.assigner.Reconsider()
	f.signal(&f.published)
}
