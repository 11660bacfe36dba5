package exposure

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// identities finds stored nodes by their names and their objects.
type identities struct {
	nodes            map[string]StoredNode
	byName, byObject map[string][]string
}

// name is the one under which an app finds it.
func (n StoredNode) name() string { return cmp.Or(n.Name, n.Label()) }

func newIdentities(nodes map[string]StoredNode) identities {
	all := identities{nodes, map[string][]string{}, map[string][]string{}}
	for _, id := range slices.Sorted(maps.Keys(nodes)) {
		if name := nodes[id].name(); name != "" {
			all.byName[name] = append(all.byName[name], id)
		}
		for _, object := range nodes[id].ObjectsOf(id) {
			all.byObject[object] = append(all.byObject[object], id)
		}
	}
	return all
}

// holdings says that each node's object holds its name, and the one that control gave it. That decides where no Holders were stored.
func (all identities) holdings() (holdings []Holding) {
	for _, name := range slices.Sorted(maps.Keys(all.byName)) {
		id := all.byName[name][0]
		holdings = append(holdings, Holding{Asset: Asset{Kind: assetName, Name: name}, Object: all.nodes[id].ObjectsOf(id)[0]})
	}
	for _, id := range slices.Sorted(maps.Keys(all.nodes)) {
		if n := all.nodes[id]; n.Label() != "" && n.Label() != n.name() {
			holdings = append(holdings, Holding{Asset: Asset{Kind: assetName, Name: n.Label()}, Object: n.ObjectsOf(id)[0]})
		}
	}
	return holdings
}

// givenTo returns the name that control has given an app's node in place of the one that it asks for, or "".
func (all identities) givenTo(a *app) string {
	for _, id := range all.byName[a.name] {
		n := all.nodes[id]
		if n.Label() != a.name && n.namespace(id) == a.holder().Origin.Namespace() {
			return n.Label()
		}
	}
	return ""
}

// ledBy returns a node whose holder is the object.
func (all identities) ledBy(object string) (_ StoredNode, found bool) {
	for _, id := range all.byObject[object] {
		if n := all.nodes[id]; n.ObjectsOf(id)[0] == object && n.FQDN != "" {
			return n, true
		}
	}
	return StoredNode{}, false
}

// nameInPlaceOf returns a node of the app's that may have got another name for its label. It returns none if one has the label itself.
func (all identities) nameInPlaceOf(a *app) (found StoredNode) {
	for _, o := range a.members {
		switch n, _ := all.ledBy(o.Origin.Object); {
		case n.name() == a.label:
			return StoredNode{}
		case found.FQDN == "" && (n.Name == "" || n.Alias == a.label):
			found = n
		}
	}
	return found
}

// keepName has an object whose name cannot be read ask for that of its stored node. With no name at all, it is not served.
func (a *assignment) keepName(o *Object, holdings []Holding) {
	for _, id := range a.identities.byObject[o.Origin.Object] {
		n := a.identities.nodes[id]
		name := cmp.Or(n.Alias, n.name())
		isInUse := slices.Contains(holdings, o.bid(Asset{Kind: assetName, Name: n.name()}).Holding) // it may have a spare node too
		if name != "" && (o.Name.Label == "" || isInUse) && (o.Rights == nil || o.Rights.Name(name) == nil) {
			o.Name.Label, o.Name.Origin = name, o.Origin
		}
	}
	if o.Name.Label == o.Name.Default { // it has had no name of its own, and asking for this one would draw other objects to it
		o.Name.Label = ""
	}
	if o.Name.Label == "" && o.Name.Default == "" {
		o.Address = Address{Unusable: true}
	}
}

// fit says how good an app's right to an identity is. The lower wins.
type fit int

const (
	fitPinned fit = iota
	fitOwnName
	fitNameInNamespace
	fitHoldersBefore
	fitMembersBefore
	fitName
	noFit
)

func (a *assignment) fitOf(app *app, id string) fit {
	n := a.identities.nodes[id]
	objects := n.ObjectsOf(id)
	isMember := func(object string) bool {
		return slices.ContainsFunc(app.members, func(o *placed) bool { return o.Origin.Object == object })
	}
	isOwn, hasName := slices.ContainsFunc(objects, isMember), !app.isRefused && app.name != "" && n.name() == app.name
	isNeighbours := n.namespace(id) == app.holder().Origin.Namespace()
	// Format 2 does not say which tags a node has. They stay within their namespace, or within the admin's files.
	tagsAgree := isNeighbours || app.holder().Origin.File != ""
	if n.Name != "" {
		tagsAgree = slices.Equal(n.Tags, a.wantedTags(app)) && a.mayInherit(app, n, isNeighbours)
	}
	switch {
	case isOwn && app.holder().IsElsewhere:
		return fitPinned
	case isOwn && hasName:
		return fitOwnName
	case hasName && tagsAgree && isNeighbours:
		return fitNameInNamespace
	case isMember(objects[0]):
		return fitHoldersBefore
	case isOwn:
		return fitMembersBefore
	case hasName && tagsAgree:
		return fitName
	}
	return noFit
}

// identify gives each app the stored identity that has its name, or else one that its objects had, or else a new one.
func (a *assignment) identify(apps []*app) {
	type match struct {
		app *app
		id  string
		fit fit
	}
	var matches []match
	for _, app := range apps {
		ids := slices.Clone(a.identities.byName[app.name])
		for _, o := range app.members {
			ids = append(ids, a.identities.byObject[o.Origin.Object]...)
		}
		for _, id := range ids {
			matches = append(matches, match{app, id, a.fitOf(app, id)})
		}
	}
	slices.SortStableFunc(matches, func(a, b match) int { return cmp.Compare(a.fit, b.fit) })
	taken := map[string]bool{}
	for _, m := range matches {
		if m.fit != noFit && m.app.id == "" && !taken[m.id] {
			m.app.id, taken[m.id] = m.id, true
		}
	}
	for _, app := range apps {
		// The first choice is the holder's own name, under which format 2 and `migrate` store a node.
		for id, n := app.holder().Origin.Object, 2; app.id == ""; n++ {
			if _, isStored := a.identities.nodes[id]; !isStored && !taken[id] {
				app.id, taken[id] = id, true
			}
			id = fmt.Sprint(app.holder().Origin.Object, "#", n)
		}
	}
}
