package exposure

import (
	"net/netip"
	"slices"
)

// WithAudiences has each Stream with an Audience admit the addresses of its members, since engines know only addresses.
func (s Spec) WithAudiences(members func(Audience) []netip.Prefix) Spec {
	hasAudience := func(l Listener) bool { return len(l.Streams) > 0 && l.Streams[0].Audience != nil }
	if !s.HasListener(hasAudience) {
		return s
	}
	found := map[*Audience][]netip.Prefix{}
	s.Sites = slices.Clone(s.Sites)
	for i := range s.Sites {
		listeners := slices.Clone(s.Sites[i].Listeners)
		for j, l := range listeners {
			if !hasAudience(l) {
				continue
			}
			stream := l.Streams[0]
			if found[stream.Audience] == nil {
				found[stream.Audience] = append([]netip.Prefix{}, members(*stream.Audience)...) // nil would admit all
			}
			stream.Allow = found[stream.Audience]
			listeners[j].Streams = []Stream{stream}
		}
		s.Sites[i].Listeners = listeners
	}
	return s
}
