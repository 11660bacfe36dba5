package page

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// These bound the page. What is left out is the least urgent, and `status` has it all.
const mostProblems, mostNodes, mostExposures, mostPeers, mostEndpoints = 100, 200, 200, 12, 4

// health orders what is shown, and is its class in the style sheet.
type health uint8

const (
	bad health = iota
	doubtful
	good
)

func (h health) String() string { return [...]string{"bad", "doubtful", "good"}[h] }

// list is the start of a longer one.
type list[T any] struct {
	Items []T
	More  int
}

func firstOf[T any](all []T, most int) list[T] {
	return list[T]{Items: all[:min(len(all), most)], More: max(len(all)-most, 0)}
}

func worstFirst[T any](all []T, most int, healthOf func(T) health) list[T] {
	slices.SortStableFunc(all, func(a, b T) int { return cmp.Compare(healthOf(a), healthOf(b)) })
	return firstOf(all, most)
}

// note is a text with a colour.
type note struct {
	Text   string
	Health health
}

type view struct {
	Version, Taken, Title, Summary string
	State                          note
	Problems                       list[problemView]
	Nodes                          list[nodeView]
}

type problemView struct {
	exposure.Problem
	Health health
}

type nodeView struct {
	Name, Object, Addresses string
	Pod                     string
	State                   note
	Key                     note
	VIPs                    list[note]
	Exposures               list[exposureView]
	Peers                   list[peerView]
	Plot                    plot
}

type exposureView struct {
	Frontend, Link, Origin string
	// Answer stands in place of Backends where the appliance answers by itself.
	Answer      string
	Backends    []backendView
	Marks       []string
	Certificate note
	State       note
}

type backendView struct {
	Name  string
	State note
	Down  list[string]
}

type peerView struct {
	Name, Via, Traffic string
	Path               note
}

func (s Snapshot) view() view {
	v := view{Version: s.Version, Taken: s.Taken.UTC().Format(time.TimeOnly) + " UTC", Title: "tsappliance", State: note{"not ready", bad}}
	if s.Ready {
		v.State = note{"ready", good}
	}
	var problems []problemView
	for _, p := range exposure.JoinRepeated(s.Problems) {
		problems = append(problems, problemView{p, healthOf(p)})
	}
	// Among equals, one that is about no single object comes first, since it may be the cause of the others.
	slices.SortStableFunc(problems, func(a, b problemView) int { return cmp.Compare(min(len(a.Object), 1), min(len(b.Object), 1)) })
	v.Problems = worstFirst(problems, mostProblems, func(p problemView) health { return p.Health })

	own := s.Part()
	nodes, exposures := own.Nodes, own.Exposures
	for _, other := range s.Others {
		nodes = append(nodes, other.Nodes...)
		exposures += other.Exposures
	}
	if len(s.Others) > 0 {
		slices.SortStableFunc(nodes, func(a, b nodeView) int { return cmp.Compare(a.Object, b.Object) })
	}
	v.Nodes = worstFirst(nodes, mostNodes, func(n nodeView) health { return n.State.Health })
	v.Summary = strings.Join([]string{count(len(nodes), "node"), count(exposures, "exposure"), count(len(problems), "problem")}, ", ")
	if len(nodes) == 1 {
		v.Title = nodes[0].Name + " - " + v.Title
	}
	return v
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func healthOf(p exposure.Problem) health {
	if p.Warning || p.Reason == exposure.Starting || p.Reason == exposure.Draining || p.Reason == exposure.NodeMoving {
		return doubtful
	}
	return bad
}

func stateNote(state exposure.State) note {
	if state == exposure.Serving || state == exposure.Standby {
		return note{string(state), good}
	}
	return note{string(state), bad}
}

func (s Snapshot) nodeView(n Node) nodeView {
	v := nodeView{Name: cmp.Or(n.FQDN, n.Hostname, "no name yet"), Object: n.Object, Addresses: joinAddrs(n.Addresses), Plot: plotOf(n.Traffic)}
	v.Pod = n.Pod
	if !n.KeyExpiry.IsZero() {
		v.Key = s.expiry("key", n.KeyExpiry)
	}
	var vips []note
	for _, vip := range n.VIPs {
		vips = append(vips, note{fmt.Sprintf("%s: %s", cmp.Or(vip.FQDN, vip.Name.String()), vip.State), stateNote(vip.State).Health})
	}
	v.VIPs = worstFirst(vips, mostExposures, func(vip note) health { return vip.Health })
	details := worstFirst(n.Exposures, mostExposures, func(d exposure.Detail) health { return stateNote(d.State).Health })
	v.Exposures.More = details.More
	for _, d := range details.Items {
		v.Exposures.Items = append(v.Exposures.Items, s.exposureView(n, d))
	}
	var peers []peerView
	for _, p := range n.Peers {
		peers = append(peers, viewOfPeer(p))
	}
	v.Peers = worstFirst(peers, mostPeers, func(p peerView) health { return p.Path.Health })
	v.State = s.nodeState(n, v.Exposures.Items)
	return v
}

// nodeState names the worst that is known of a node.
func (s Snapshot) nodeState(n Node, exposures []exposureView) note {
	if !n.ForgetAt.IsZero() {
		return note{"gone, kept until " + n.ForgetAt.UTC().Format(time.DateTime), doubtful}
	}
	if n.Kept != "" {
		return note{"kept: " + n.Kept, doubtful}
	}
	state := note{"not ready", doubtful}
	if n.Ready {
		state = note{"ready", good}
	}
	for _, p := range s.Problems {
		if n.Object != "" && (p.Object == n.Object || slices.Contains(n.Objects, p.Object)) && healthOf(p) < state.Health {
			state = note{string(p.Reason), healthOf(p)}
		}
	}
	if n.Object != "" && len(exposures) > 0 && exposures[0].State.Health < state.Health {
		state = exposures[0].State
	}
	return state
}

func (s Snapshot) exposureView(n Node, d exposure.Detail) exposureView {
	v := exposureView{Frontend: d.FullFrontend(), Link: d.Link(), State: stateNote(d.State), Marks: slices.Clone(d.Policy)}
	if link, err := url.Parse(v.Link); err == nil && link.Host != "" {
		v.Frontend = strings.Replace(v.Frontend, "://*", "://"+link.Hostname(), 1) // a reader looks for the name
	}
	if n.Object == "" || len(n.Objects) > 1 {
		v.Origin = cmp.Or(d.Origin.Object, d.Origin.Field)
	}
	if len(d.Funnel) > 0 {
		v.Marks = append(v.Marks, "Funnel "+strings.Join(d.Funnel, " "))
	}
	if leaf := n.Certificates[d.Certificate()]; leaf != nil {
		v.Certificate = s.expiry("certificate", leaf.NotAfter)
	}
	for _, pool := range d.Pools {
		v.Backends = append(v.Backends, s.backendView(pool))
	}
	if len(d.Pools) == 0 {
		d.Policy, d.Funnel = nil, nil
		v.Answer = d.Destination()
	}
	return v
}

func (s Snapshot) backendView(pool *exposure.PlannedPool) backendView {
	var down []string
	for _, addr := range pool.Addrs {
		if cause := s.Down[addr]; cause != "" {
			down = append(down, exposure.EndpointAt(addr).String()+": "+cause)
		}
	}
	v := backendView{Name: string(pool.ID), Down: firstOf(down, mostEndpoints)}
	switch all := len(pool.Addrs); {
	case all == 0:
		v.State = note{"no endpoint", bad}
	case len(down) == 0:
		v.State = note{fmt.Sprintf("%d up", all), good}
	case len(down) < all:
		v.State = note{fmt.Sprintf("%d of %d down", len(down), all), doubtful}
	default:
		v.State = note{"down", bad}
	}
	return v
}

func (s Snapshot) expiry(what string, at time.Time) note {
	const day, soon = 24 * time.Hour, 14 * 24 * time.Hour
	date := at.UTC().Format(time.DateOnly)
	switch left := at.Sub(s.Taken); {
	case left <= 0:
		return note{fmt.Sprintf("%s expired on %s", what, date), bad}
	case left < soon:
		return note{fmt.Sprintf("%s until %s, %s left", what, date, count(int(left/day), "day")), doubtful}
	}
	return note{fmt.Sprintf("%s until %s", what, date), good}
}

func viewOfPeer(p exposure.Peer) peerView {
	v := peerView{Name: p.Name, Via: p.Via, Path: note{string(p.Path), good}, Traffic: size(float64(p.RxBytes)) + " in, " + size(float64(p.TxBytes)) + " out"}
	if !p.Active { // an idle peer has no path, and tsnet calls that relayed
		v.Path, v.Via = note{"idle", good}, ""
	} else if p.Path == exposure.Relayed {
		v.Path.Health = doubtful
	}
	return v
}

func joinAddrs(addrs []netip.Addr) string {
	texts := make([]string, len(addrs))
	for i, addr := range addrs {
		texts[i] = addr.String()
	}
	return strings.Join(texts, ", ")
}
