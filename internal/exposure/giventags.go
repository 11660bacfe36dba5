package exposure

import (
	"fmt"
	"slices"
)

// A node asks for tags only at its first login, so it may have some that no object asks for any more.

// TagLimit keeps an app's objects from being served under tags that its namespace may not have.
type TagLimit struct {
	Objects []Origin
	// Rights are nil if there is no limit.
	Rights Rights
	// Asked are the node's tags by right, and Former those that it once asked for.
	Asked, Former []string
	// IsExact is set if no auth key can have added any.
	IsExact bool
}

func (a *assignment) tagLimit(app *app, stored StoredNode) TagLimit {
	l := TagLimit{Asked: a.wantedTags(app), IsExact: a.MintsKeys}
	l.Former = stored.formerTags(l.Asked)
	if len(l.Asked) == 0 && a.MintsKeys {
		l.Asked = []string{DefaultTag}
	}
	if !a.IgnoreTags {
		l.Rights = app.holder().Rights
	}
	return l
}

// formerTags returns those that the node has asked for and still has, once it asks for these.
func (n StoredNode) formerTags(asked []string) []string {
	return tagsWhere(TagSet(slices.Concat(n.FormerTags, n.Tags)), func(tag string) bool {
		return !slices.Contains(asked, tag) && slices.Contains(n.GivenTags, tag)
	})
}

// strays returns those of a node's tags that a new node of the app would not have. Where an auth key
// may bring tags, a node that has all which it asks for is taken to have got the rest from the key.
func (l TagLimit) strays(given []string) []string {
	mayBeKeys := !l.IsExact && l.isMet(given)
	return tagsWhere(given, func(tag string) bool {
		return !slices.Contains(l.Asked, tag) && (!mayBeKeys || slices.Contains(l.Former, tag))
	})
}

func (l TagLimit) isMet(given []string) bool {
	return !slices.ContainsFunc(l.Asked, func(tag string) bool { return !slices.Contains(given, tag) })
}

// forbids reports whether the node has a tag that its namespace may not have.
func (l TagLimit) forbids(given []string) bool {
	return l.Rights != nil && l.Rights.Tags(l.strays(given)) != nil
}

// problems returns one for each object, if the node's tags are forbidden.
func (l TagLimit) problems(given []string) (problems []Problem) {
	if !l.forbids(given) {
		return nil
	}
	for _, origin := range l.Objects {
		problems = append(problems, NewProblem(origin, NotAllowed,
			fmt.Sprintf("its node has %s, which its namespace's setting tags does not allow, so it is not served", spellTags(given)),
			"ask the admin to change the device's tags, in the admin console or with `headscale nodes tag`, or to allow them in the setting"))
	}
	return problems
}

// mayInherit reports whether an app may have a stored node that was another app's, going by the tags that it has.
func (a *assignment) mayInherit(app *app, n StoredNode, isNeighbours bool) bool {
	limit := a.tagLimit(app, n)
	switch {
	case n.GivenTags == nil:
		return isNeighbours || n.FQDN == "" || app.holder().Origin.File != ""
	case isNeighbours:
		return !limit.forbids(n.GivenTags)
	}
	return limit.isMet(n.GivenTags) && len(limit.strays(n.GivenTags)) == 0
}
