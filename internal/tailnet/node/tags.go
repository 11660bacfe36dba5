package node

import (
	"context"
	"fmt"
	"slices"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// tagsPendingKey is in the store from a node's first login until it has the tags that it asks for.
// An auth key may bring other tags, under which other access rules would apply.
const tagsPendingKey ipn.StateKey = "tsappliance-tags-pending"

func (s observed) lacksAnyOf(tags []string) bool {
	return slices.ContainsFunc(tags, func(tag string) bool { return !slices.Contains(s.tags, tag) })
}

func (s observed) tagsProblem(want []string) exposure.Problem {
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
	n.changeSeen(func(s *observed) { s.tagsPending = len(pending) > 0 })
	return nil
}

// noteTagsLocked ends the wait for tags. After it, Compile alone keeps an object from tags that it did not ask for.
func (n *Node) noteTagsLocked() {
	if n.seen.tagsPending && n.seen.running() && !n.seen.lacksAnyOf(n.want.Tags) && !n.seen.retaggings.awaitRules() {
		n.seen.tagsPending = false
		close(n.hadTags)
	}
}

func (n *Node) storeThatItHadTags(ctx context.Context, store ipn.StateStore) {
	if woken(ctx, n.hadTags) {
		_ = store.WriteState(tagsPendingKey, nil) // the next start would only look at the tags again
	}
}

// retaggings counts the changes of a running node's tags. headscale 0.28 may send the new tags without
// their access rules, so the node asks for the whole network map after each.
type retaggings struct {
	// seen is how many there have been, polled how many when the map was last asked for, and ruled when it came.
	seen, polled, ruled int
}

// awaitRules reports whether the node may still have the access rules of its former tags.
func (r retaggings) awaitRules() bool { return r.ruled != r.seen }

// noteRetagging takes what is observed after a notification, and what was before.
func (n *Node) noteRetagging(s *observed, before observed, notify *ipn.Notify) {
	if notify.SelfChange != nil {
		s.retaggings.ruled = s.retaggings.polled
	}
	changed := before.running() && s.running() && !slices.Equal(exposure.TagSet(before.tags), exposure.TagSet(s.tags))
	if changed && !n.hasHostedControl() {
		s.retaggings.seen++
		retry.Wake(n.retagged)
	}
}
