package node

import (
	"context"
	"fmt"
	"slices"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// tagsPendingKey is in the store from a node's first login until it has the tags that it asks for.
// An auth key may bring other tags, under which other access rules would apply.
const tagsPendingKey ipn.StateKey = "tsappliance-tags-pending"

func (s view) lacksAnyOf(tags []string) bool {
	return slices.ContainsFunc(tags, func(tag string) bool { return !slices.Contains(s.tags, tag) })
}

func (s view) tagsProblem(want []string) exposure.Problem {
	message := fmt.Sprintf("the node has the tags %v, not %v", s.tags, want)
	if s.tagsPending {
		return exposure.NewProblem(exposure.Origin{}, exposure.TagsDiffer, message+", so it serves nothing",
			"an auth key brings its own tags; give the device the right ones in the admin console, or with `headscale nodes tag`")
	}
	return exposure.NewProblem(exposure.Origin{}, exposure.TagsDiffer, message,
		"tags are set at login, and an auth key may bring its own; change them in the admin console").AsWarning()
}

func (n *Node) loadTagsPending(store ipn.StateStore, isNew bool) error {
	if !n.cfg.NeedsTags {
		return nil
	}
	if isNew {
		if err := store.WriteState(tagsPendingKey, []byte("true")); err != nil {
			return err
		}
	}
	pending, _ := store.ReadState(tagsPendingKey)
	n.changeView(func(s *view) { s.tagsPending = len(pending) > 0 })
	return nil
}

// noteTagsLocked ends the wait for tags. Those that change later only get a warning.
func (n *Node) noteTagsLocked() {
	if n.view.tagsPending && n.view.running() && !n.view.lacksAnyOf(n.want.Tags) {
		n.view.tagsPending = false
		close(n.hadTags)
	}
}

func (n *Node) storeThatItHadTags(ctx context.Context, store ipn.StateStore) {
	select {
	case <-n.hadTags:
		_ = store.WriteState(tagsPendingKey, nil) // the next start would only look at the tags again
	case <-ctx.Done():
	}
}
