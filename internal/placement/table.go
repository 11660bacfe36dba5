// Package placement shares apps between pods, so that each runs in one. Each pod renews a Lease, and one
// Table says which pod has which app. That changes only by compare-and-swap, and is the only truth: a
// Lease merely shows that its pod lives. The package starts and stops no node, and knows nothing of Kubernetes.
//
// A [Pod] runs until the context of [Pod.Run] ends.
package placement

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"strings"
)

// Lead is the ID of the home node. The pod that has it also keeps the state that all share, and says which apps there are.
const Lead = ""

// Table says where each app runs. Its JSON form is a stored format.
type Table struct {
	// ID tells a Table from one that was deleted, whose Seq it does not continue.
	ID string `json:"id"`
	// Seq counts the changes.
	Seq  uint64            `json:"seq"`
	Apps map[string]Record `json:"apps"`
}

// Record is one app's entry in the Table.
type Record struct {
	Pod PodID `json:"pod"`
	// Since is the Seq at which the pod got the app.
	Since uint64 `json:"since"`
	// From has the pods from which the app was taken without their consent. They are told before it starts.
	From []Contact `json:"from,omitempty"`
	// HadJoined is set if the app was on the tailnet until it left its last pod.
	HadJoined bool `json:"hadJoined,omitempty"`
	// Dropped is the lead's word that the app is to run nowhere.
	Dropped bool `json:"dropped,omitempty"`
	Standing
}

// Standing is what a pod says of an app that it runs.
type Standing struct {
	// HasJoined is set while its node is on the tailnet. The rest is as it last was then.
	HasJoined bool         `json:"joined,omitempty"`
	FQDN      string       `json:"fqdn,omitempty"`
	Tags      []string     `json:"tags,omitzero"`
	Addrs     []netip.Addr `json:"addrs,omitzero"`
	// Cost is in bytes of memory, or zero if it is not known.
	Cost int64 `json:"cost,omitempty"`
}

// PodID is a pod's name, a dot, and what tells it from other pods that have had that name.
type PodID string

// Name returns the pod's.
func (id PodID) Name() string { return string(id[:max(strings.LastIndexByte(string(id), '.'), 0)]) }

// Contact is how to call a pod. Addr may be empty.
type Contact struct {
	Pod  PodID  `json:"pod"`
	Addr string `json:"addr,omitempty"`
}

// Mood is what a pod's Lease says that it is ready for.
type Mood string

// The moods.
const (
	// Unfit has yet to learn what there is to run.
	Unfit Mood = "unfit"
	// Failing keeps its apps, and takes more only while no other pod would.
	Failing Mood = "failing"
	Taking  Mood = "taking"
	Leaving Mood = "leaving"
)

// Member is a pod, as its Lease shows it.
type Member struct {
	Contact
	Mood Mood
	// Version changes with each renewal.
	Version string
}

// Term orders the times that pods have had one app. The zero Term is that of a process which shares with no other.
type Term struct {
	Table string `json:"table"`
	Seq   uint64 `json:"seq"`
}

// IsBefore reports whether other is known to be the later one.
func (t Term) IsBefore(other Term) bool { return t.Table == other.Table && t.Seq < other.Seq }

// OvertakenError says that an app's state was last taken in a later Term than one's own.
type OvertakenError struct{ By Term }

func (e OvertakenError) Error() string {
	return fmt.Sprintf("it has been moved since, in change %d of the placement", e.By.Seq)
}

// Store is where the pods keep their Leases and the Table.
type Store interface {
	// Watch calls changed after each change of what Seen returns, until ctx ends.
	Watch(ctx context.Context, changed func())
	// Seen returns the Members, and the version of the Table. They may be out of date.
	Seen() (members []Member, version string, synced bool)
	// Member reads one afresh. One that has no Lease has no Version.
	Member(context.Context, PodID) (Member, error)
	Renew(context.Context, Member) error
	Remove(context.Context, PodID) error
	// Read reads the Table afresh. One that is missing or damaged has no ID.
	Read(context.Context) (_ Table, version string, _ error)
	// Write fails with ErrChanged unless the Table still has that version. It returns the next.
	Write(_ context.Context, _ Table, version string) (string, error)
}

// next returns a copy to change.
func (t Table) next() Table {
	apps := make(map[string]Record, len(t.Apps))
	maps.Copy(apps, t.Apps)
	return Table{ID: t.ID, Seq: t.Seq + 1, Apps: apps}
}

func (t Table) hasSameApps(other Table) bool {
	return maps.EqualFunc(t.Apps, other.Apps, func(a, b Record) bool { return reflect.DeepEqual(a, b) })
}
