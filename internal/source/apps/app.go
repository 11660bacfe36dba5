// Package apps turns a short list of apps into a Spec, with a node for each. Its keys are those of the
// file of --apps, and of a container's labels. It is pure.
package apps

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// These bound the ports of one app, and of all.
const maxPorts, maxAllPorts = 4096, 50_000

// App is a name on the tailnet, and what is served under it.
type App struct {
	Origin exposure.Origin
	Name   string
	Ports  []Port
	// Hosts are its names in the user's own domain.
	Hosts    []string
	Tags     []string
	Audience *exposure.Audience
	// Funnel has the path prefixes that its HTTPS ports publish.
	Funnel      []string
	IsLocal     bool
	UserHeaders exposure.UserHeaders
	Joining     exposure.Joining
	// Problems do not keep it from being served.
	Problems []exposure.Problem
}

// Port is one frontend.
type Port struct {
	// Field is the key that asks for it.
	Field   string
	Kind    exposure.Kind
	Number  uint16
	InRange bool
	// To and Backend are unused if Redirect is set. Its source fills in the Backend's Pool.
	To       exposure.Endpoint
	Backend  exposure.Backend
	Redirect exposure.Template
	// Funnel publishes all its paths.
	Funnel bool
}

// Protocol returns what the Port is carried over.
func (p Port) Protocol() exposure.Protocol {
	if p.Kind == exposure.KindUDP {
		return exposure.UDP
	}
	return exposure.TCP
}

// Publishes reports whether the App asks for Funnel.
func (a *App) Publishes() bool {
	return len(a.Funnel) > 0 || slices.ContainsFunc(a.Ports, func(p Port) bool { return p.Funnel })
}

// AddPort refuses one that is taken.
func (a *App) AddPort(p Port) error {
	if len(a.Ports) == maxPorts {
		return exposure.Mistakef("an app may have %d ports", maxPorts).Cure("name fewer")
	}
	if i := slices.IndexFunc(a.Ports, func(have Port) bool { return have.Number == p.Number && have.Protocol() == p.Protocol() }); i >= 0 {
		return exposure.Mistakef("port %d is taken by %s", p.Number, a.Ports[i].Field).Cure("keep one of the two")
	}
	a.Ports = append(a.Ports, p)
	return nil
}

func (a *App) has(kinds ...exposure.Kind) bool {
	return slices.ContainsFunc(a.Ports, func(p Port) bool { return slices.Contains(kinds, p.Kind) })
}

// funnelPort is the one whose paths Funnel names: 443, or else the only HTTPS port. It is 0 if there is none.
func (a *App) funnelPort() uint16 {
	secure := slices.DeleteFunc(slices.Clone(a.Ports), func(p Port) bool { return p.Kind != exposure.KindHTTPS })
	switch {
	case slices.ContainsFunc(secure, func(p Port) bool { return p.Number == 443 }):
		return 443
	case len(secure) == 1:
		return secure[0].Number
	}
	return 0
}

// check finds the keys that do not go together.
func (a *App) check() error {
	publishesAll := slices.Contains(a.Funnel, "/") || slices.ContainsFunc(a.Ports, func(p Port) bool { return p.Funnel })
	switch {
	case len(a.Ports) == 0:
		return exposure.Mistakef("it has no port").Cure("give it one of https, http, tcp and udp")
	case a.Publishes() && !a.has(exposure.KindHTTPS):
		return exposure.Mistakef("funnel has nothing to publish").Cure("add https")
	case publishesAll && a.Audience != nil:
		return exposure.Mistakef("funnel opens to everybody what allow keeps to some").Cure("give funnel a list of paths, or remove one of the two")
	case a.IsLocal && slices.ContainsFunc(a.Ports, func(p Port) bool {
		return p.Kind == exposure.KindHTTP && p.Number == 443 || p.Kind == exposure.KindHTTPS && p.Number == 80
	}):
		return exposure.Mistakef("all apps share the local ports, where 80 is for HTTP and 443 for HTTPS").Cure("use those so, or remove local")
	case len(a.Funnel) > 0 && a.funnelPort() == 0:
		return exposure.Mistakef("funnel does not say which HTTPS port it is for").Cure("put the one to publish on port 443")
	case a.IsLocal && a.Audience != nil:
		return exposure.Mistakef("local callers have no identity, so allow would deny them all").Cure("remove one of the two")
	case a.IsLocal && !a.has(exposure.KindHTTP, exposure.KindHTTPS):
		return exposure.Mistakef("local serves only HTTP and HTTPS").Cure("add one of those, or remove local")
	}
	return nil
}

// Options are the admin's word on all apps.
type Options struct {
	// Domain, if set, gives each app the host NAME.Domain.
	Domain string
	// HasCertificates is set if the user supplies some, and ServesLocally if there is a listener for local callers.
	HasCertificates, ServesLocally bool
}

// List gathers apps into a Spec.
type List struct {
	Options
	Spec exposure.Spec

	ports int
	// names has the app of each host, within a namespace. Between namespaces, Assign decides.
	names map[[2]string]string
}

// NewList returns an empty one.
func NewList(opts Options) *List {
	inventory := exposure.Inventory{Held: map[string]string{}, Stalled: map[string]bool{}}
	return &List{Options: opts, Spec: exposure.Spec{Inventory: inventory}, names: map[[2]string]string{}}
}

// Add serves an App whose Ports have their Pools, or says why it cannot.
func (l *List) Add(a App) error {
	if err := a.check(); err != nil {
		return err
	}
	ownHost := ""
	if l.Domain != "" {
		ownHost = a.Name + "." + l.Domain
	}
	a.Hosts = slices.DeleteFunc(slices.Clone(a.Hosts), func(host string) bool { return host == ownHost }) // Assign keeps that for it
	for _, host := range a.Hosts {
		if other := cmp.Or(l.names[[2]string{a.Origin.Namespace(), host}], a.Name); other != a.Name {
			return exposure.Mistakef("the host %s is that of %s too", host, other).Cure("give each app its own")
		}
	}
	if l.ports+len(a.Ports) > maxAllPorts {
		return exposure.Mistakef("all apps together may have %d ports", maxAllPorts).Cure("name fewer")
	}
	l.ports += len(a.Ports)
	for _, host := range a.Hosts {
		l.names[[2]string{a.Origin.Namespace(), host}] = a.Name
	}
	l.note(a.Origin)
	if ownHost != "" {
		a.Hosts = append(a.Hosts, ownHost)
	}
	o := a.object(l.Options)
	o.Name.OwnHost = ownHost
	l.Spec.Objects = append(l.Spec.Objects, o)
	return nil
}

// Hold is for an app that is still there and is not served. It keeps its name and its node.
func (l *List) Hold(why exposure.Problem) {
	l.note(why.Origin)
	l.Spec.Problems = append(l.Spec.Problems, why)
	l.Spec.Inventory.Stalled[why.Object] = true
	l.Spec.Inventory.Held[why.Object] = fmt.Sprintf("%s is still there, and has the Problem %s", why.Object, why.Reason)
}

func (l *List) note(origin exposure.Origin) {
	kind, _, _ := strings.Cut(origin.Object, "/")
	l.Spec.Resources = append(l.Spec.Resources, exposure.Resource{Kind: kind, Object: origin.Object})
}
