package node

import (
	"sync/atomic"
	"testing"

	"tailscale.com/types/key"
)

func TestWhichDiscoKeysAreARivals(t *testing.T) {
	own, last, other := key.NewDisco().Public(), key.NewDisco().Public(), key.NewDisco().Public()
	for name, c := range map[string]struct {
		shown         []key.DiscoPublic
		present, seen bool
	}{
		"our own":                           {shown: []key.DiscoPublic{own, own}},
		"the last process's, and then ours": {shown: []key.DiscoPublic{last, own}},
		"the last process's for good":       {shown: []key.DiscoPublic{last, last}},
		"none":                              {shown: []key.DiscoPublic{{}, own, {}}},
		"another after ours":                {[]key.DiscoPublic{own, other}, true, true},
		"another before ours":               {[]key.DiscoPublic{last, other}, true, true},
		"the last process's after ours":     {[]key.DiscoPublic{last, own, last}, true, true},
		"another for a moment":              {[]key.DiscoPublic{own, other, own}, false, true},
	} {
		var r rivalry
		for _, shown := range c.shown {
			r.note(shown, own)
		}
		if present, seen := r.look(); present != c.present || seen != c.seen {
			t.Errorf("%s: present is %t, and seen is %t", name, present, seen)
		}
	}
}

func TestTheRightfulHolderPrevailsAndTheOtherIsTold(t *testing.T) {
	t.Parallel()
	network, store := startTailnet(t), newMemoryStore()
	var firstTold, secondTold atomic.Bool
	first := runStored(t, network, store, Hooks{Unsure: func() bool { return false }, Rival: func() { firstTold.Store(true) }})
	isShown := func() bool { return network.Node("pinned").DiscoKey == first.internals.Load().DiscoKey() }
	awaitCondition(t, "the first has announced itself", func() bool { return first.State().Announced && isShown() })

	second := runStored(t, network, store.clone(), Hooks{Unsure: func() bool { return true }, Rival: func() { secondTold.Store(true) }})
	awaitCondition(t, "the second is told of its rival", secondTold.Load)
	second.stop()
	awaitCondition(t, "control shows the first again", isShown)
	if firstTold.Load() {
		t.Error("the rightful holder was told of a rival")
	}
}

func TestARestartOrAnOutageOfControlIsNoRival(t *testing.T) {
	t.Parallel()
	network, store := startTailnet(t), newMemoryStore()
	var told atomic.Bool
	for range 3 {
		n := runStored(t, network, store, Hooks{Unsure: func() bool { return true }, Rival: func() { told.Store(true) }})
		inner := n.internals.Load()
		awaitCondition(t, "control shows this process", func() bool { return n.State().Announced && inner.Self().DiscoKey() == inner.DiscoKey() })
		network.ControlGate.SetShut(true)
		awaitCondition(t, "control is away", func() bool { return !inner.HearsControl() })
		network.ControlGate.SetShut(false)
		awaitCondition(t, "control is back", inner.HearsControl)
		n.stop()
	}
	if told.Load() {
		t.Error("a node was told of a rival")
	}
}

func TestAnUnsureNodeDoesNotPollAfresh(t *testing.T) {
	t.Parallel()
	var sure atomic.Bool
	var asked atomic.Int64
	network := startTailnet(t)
	server := runStored(t, network, newMemoryStore(), Hooks{Unsure: func() bool {
		asked.Add(1)
		return !sure.Load()
	}})
	newcomer := joinUnannounced(t, network, server)
	awaitCondition(t, "the node has had several reasons to poll", func() bool {
		server.NoteUngranted()
		return asked.Load() >= 3
	})
	if server.knows(newcomer) {
		t.Error("the node has polled")
	}
	sure.Store(true)
	awaitCondition(t, "the node polls once it is sure", func() bool {
		server.NoteUngranted()
		return server.knows(newcomer)
	})
}
