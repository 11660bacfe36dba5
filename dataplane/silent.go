package dataplane

import (
	"container/list"
	"net/netip"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// silentFlows are those whose clients have stopped answering, the longest silent first.
// They are kept for a client that is only asleep, but stand in nobody's way.
type silentFlows struct {
	mu     sync.Mutex
	order  list.List // of silentFlow
	places map[*flow]*list.Element
	byPeer map[netip.Addr]int
}

type silentFlow struct {
	*flow
	lastHeard time.Time
}

func (s *silentFlows) add(f *flow, lastHeard time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.places[f] != nil || f.ctx.Err() != nil {
		return
	}
	if s.places == nil {
		s.places, s.byPeer = map[*flow]*list.Element{}, map[netip.Addr]int{}
	}
	s.byPeer[f.owner.Peer]++
	before := s.order.Back()
	for before != nil && before.Value.(silentFlow).lastHeard.After(lastHeard.Add(time.Second)) {
		before = before.Prev()
	}
	if before == nil {
		s.places[f] = s.order.PushFront(silentFlow{f, lastHeard})
	} else {
		s.places[f] = s.order.InsertAfter(silentFlow{f, lastHeard}, before)
	}
}

func (s *silentFlows) remove(f *flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	place := s.places[f]
	if place == nil {
		return
	}
	s.order.Remove(place)
	delete(s.places, f)
	s.byPeer[f.owner.Peer]--
	if s.byPeer[f.owner.Peer] == 0 {
		delete(s.byPeer, f.owner.Peer)
	}
}

func (s *silentFlows) has(f *flow) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.places[f] != nil
}

func (s *silentFlows) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.places)
}

// longest returns the first flow of peer, or of anybody if peer is the zero value. It may be nil.
func (s *silentFlows) longest(peer netip.Addr) *flow {
	s.mu.Lock()
	defer s.mu.Unlock()
	if peer.IsValid() && s.byPeer[peer] == 0 {
		return nil
	}
	for place := s.order.Front(); place != nil; place = place.Next() {
		if f := place.Value.(silentFlow).flow; !peer.IsValid() || f.owner.Peer == peer {
			return f
		}
	}
	return nil
}

// evictFor ends enough flows to free so many bytes, and reports whether there were that many.
func (s *silentFlows) evictFor(bytes int) bool {
	for ; bytes > 0; bytes -= relayedFlowCost {
		f := s.longest(netip.Addr{})
		if f == nil {
			return false
		}
		f.cancel()
		s.remove(f)
	}
	return true
}

// endServed ends those that are in the hands of an HTTP server, which would wait for them.
func (s *silentFlows) endServed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for f := range s.places {
		if f.admission.Action == exposure.Serve {
			f.cancel()
		}
	}
}
