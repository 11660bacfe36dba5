package exposure

import (
	"fmt"
	"net/netip"
	"slices"
)

// Object is one thing that a source wants exposed: what it serves, and the name, tags and addresses
// that it asks for. [Placement.Assign] decides which of those it gets.
type Object struct {
	// Origin has no Field.
	Origin Origin
	Name   Name
	// Tags holds its own, if it asks for any, and those of the objects that join it.
	Tags    []AskedTags
	Address Address
	// StaysHome keeps it on the home node, where others get a node each.
	StaysHome bool
	// SharesWith has the namespaces that may use its name, hosts and addresses too. "*" stands for all.
	SharesWith []string
	// RoutesShareWith has the same for the routes that join it, by object.
	RoutesShareWith map[string][]string
	// IsElsewhere is set if another program may be running its stored node, which no other app may then take.
	IsElsewhere bool
	// Forbidden is set if the admin's settings for its namespace refuse it. It then asks for no name or address, and holds none.
	Forbidden bool
	// MostApps is the most apps that its namespace may have, by the setting maxApps. With 0 there is no limit.
	MostApps int
	// Rights are its namespace's. They are nil without the admin's settings.
	Rights Rights

	Joining Joining
	// Site has no VIP.
	Site     Site
	Routes   []Route
	Problems []Problem
}

// Joining is how an app's node joins the tailnet, where that differs from the others. It prints as a placeholder.
type Joining struct {
	// AuthKey may be file:PATH.
	AuthKey   string `json:"-"`
	Ephemeral bool
}

// Format covers every verb.
func (Joining) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[joining]") }

// Rights judge what an Object does not ask for, but would get with a stored node.
type Rights interface {
	Name(label string) error
	Tags(tags []string) error
}

// Name is what an Object wants its node to be called.
type Name struct {
	// Label is empty if it asks for none. Origin is where it does.
	Label  string
	Origin Origin
	// OwnHost, if set, goes with Label: whoever has that name has this host, and no other app may name it.
	OwnHost string
	// Default names a node for which no object asks for a name.
	Default string
	// IsHost is set if its rules are meant for that name. Where the node has another, they are not served there.
	IsHost bool
	// Yields is set if it names a shared node only when no other kind of Name does.
	Yields bool
	// IsUnreadable is set if it asks for what is no name. It is then treated as one that was denied its name, and its node keeps the one that it has.
	IsUnreadable bool
}

// Address is where an Object wants to be served. With the zero value, that is left to the Placement.
type Address struct {
	// Origin is where it asks.
	Origin Origin
	VIPs   []VIP
	// Service, if set, is a Tailscale Service of its own, for the proxy group to define.
	Service *Service
	// Exclusive shares its address with no other such object. If it names none, it may get one from the pool.
	Exclusive bool
	// Recorded is the address that it has had from the pool, if the source keeps a record of that.
	Recorded netip.Addr
	// Unusable is set if it asks for one that it cannot have. It then gets none: any other would be under other access rules.
	Unusable bool
}

// Serves reports whether the Object has a route, or a Listener that does more than deny.
func (o Object) Serves() bool {
	return len(o.Routes) > 0 || slices.ContainsFunc(o.Site.Listeners, Listener.Serves)
}

// isAdmins reports whether it is from a file. Under the admin's settings, files stand for a cluster's objects.
func (o Object) isAdmins() bool { return o.Origin.File != "" && o.Rights == nil }

func (o Object) ownTags() []string {
	for _, asked := range o.Tags {
		if !asked.Joins {
			return asked.Tags
		}
	}
	return nil
}

// withoutName returns the Site for a node that lacks the object's name. Its rules with no host would take the
// requests of whoever has the node's name. Over TLS, the lack of a certificate closes the name that it asked for.
func (o Object) withoutName() Site {
	site := o.Site
	site.Listeners = nil
	for _, l := range o.Site.Listeners {
		l.Rules = slices.DeleteFunc(slices.Clone(l.Rules), func(r Rule) bool {
			label, isTailnet := TailnetLabel(r.Host)
			return r.Host == "" || l.Kind == KindHTTP && isTailnet && label == o.Name.Label
		})
		if len(l.Rules)+len(l.Streams) > 0 {
			site.Listeners = append(site.Listeners, l)
		}
	}
	return site
}

// Exposes reports whether the Spec, or one of its Objects, does more than deny.
func (s Spec) Exposes() bool { return s.Serves() || slices.ContainsFunc(s.Objects, Object.Serves) }

// AllProblems returns the Spec's own, and those of its Objects.
func (s Spec) AllProblems() []Problem {
	all := slices.Clone(s.Problems)
	for _, o := range s.Objects {
		all = append(all, o.Problems...)
	}
	return all
}
