package exposure

import (
	"fmt"
	"slices"
)

// The list of nodes shares one Secret with the Holders and the home node's state. This file gives each namespace a share of it.

const (
	// listBytes is what all entries together may take, and entryBytes what one takes beside its ID, objects and tags.
	listBytes, entryBytes = 640 << 10, 160
	// maxListedBytes bounds the objects that one entry names beside its holder.
	maxListedBytes = 1 << 10
	// spareNodes may be stored for a namespace beyond twice its limit of apps.
	spareNodes = 10
)

// storage counts what each namespace has in the list of nodes.
type storage struct {
	nodes, bytes map[string]int
	allBytes     int
}

func newStorage(nodes map[string]StoredNode) *storage {
	s := &storage{nodes: map[string]int{}, bytes: map[string]int{}}
	for id, n := range nodes {
		s.add(id, n)
	}
	return s
}

func (s *storage) add(id string, n StoredNode) {
	size := entryBytes + len(id) + 2*len(n.Name) + textBytes(n.Objects) + textBytes(slices.Concat(n.Tags, n.GivenTags, n.FormerTags))
	s.nodes[n.namespace(id)]++
	s.bytes[n.namespace(id)] += size
	s.allBytes += size
}

func textBytes(texts []string) (size int) {
	for _, text := range texts {
		size += len(text) + len(`"",`)
	}
	return size
}

// isOverShare reports whether a namespace has more than is left for the others.
func (s *storage) isOverShare(namespace string) bool {
	return s.bytes[namespace] > listBytes-s.allBytes
}

// store makes room for an app's entry, or refuses the app. No entry is ever removed for another.
func (a *assignment) store(app *app) (isStored bool) {
	const cure = "ask the admin to run `tsappliance forget` on nodes whose objects have gone, or wait for --forget-after"
	namespace, mostApps := app.holder().Origin.Namespace(), app.holder().MostApps
	last, isListed := a.identities.nodes[app.id]
	isNew := !isListed || last.namespace(app.id) != namespace
	hasMoreTags := last.Name != "" && textBytes(app.askedTags()) > textBytes(last.Tags)
	app.listsNoMore = a.storage.isOverShare(namespace)
	switch {
	case isNew && mostApps > 0 && a.storage.nodes[namespace] >= 2*mostApps+spareNodes:
		app.refuse(NodeLimit, fmt.Sprintf("it gets no node, since its namespace has %d stored, which is all that its maxApps allows",
			a.storage.nodes[namespace]), cure)
		return false
	case app.listsNoMore && (isNew || hasMoreTags):
		app.refuse(NodeLimit, "it gets no node, since its namespace has used its share of the list of stored nodes", cure)
		return false
	case isNew:
		a.storage.add(app.id, StoredNode{Name: app.name, Tags: app.askedTags(), Objects: []string{app.holder().Origin.Object}})
	}
	return true
}

// listed returns the objects that the node's entry names: its holder, and as many others as fit.
func (n FleetNode) listed(last StoredNode) (objects []string) {
	room := maxListedBytes
	for i, object := range n.Objects {
		if i > 0 && n.listsNoMore && !slices.Contains(last.Objects, object) {
			continue
		}
		if i > 0 {
			room -= textBytes([]string{object})
		}
		if room < 0 {
			break
		}
		objects = append(objects, object)
	}
	return objects
}
