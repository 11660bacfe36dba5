package page

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// nodeExposure is an exposure, and the node that has it.
type nodeExposure struct {
	*exposure.Detail
	node *Node
}

// exposedView is what one pod exposes of one app.
type exposedView struct {
	Pod string
	// Link is the app's URL. One that has none is known by its Address.
	Link, Address string
	// HasRules is set if it is served as HTTP, and HasStreams if as TCP or UDP.
	HasRules, HasStreams bool
	Exposures            list[exposureView]
}

type exposureView struct {
	// Frontend is all of it if there is no Link, and otherwise what the Link does not say.
	Link, Frontend string
	// Answer stands in place of Backends where the appliance answers by itself.
	Answer      string
	Backends    list[backendView]
	Marks       []note
	Certificate note
}

type backendView struct {
	Name  string
	State note
	Down  list[string]
}

func (s Snapshot) exposedViews() map[string]exposedView {
	byApp := map[string][]nodeExposure{}
	for i := range s.Nodes {
		n := &s.Nodes[i]
		for j := range n.Exposures {
			d := &n.Exposures[j]
			byApp[d.App] = append(byApp[d.App], nodeExposure{d, n})
		}
	}
	views := map[string]exposedView{}
	for app, exposures := range byApp {
		views[app] = s.exposedView(exposures)
	}
	return views
}

func (s Snapshot) exposedView(exposures []nodeExposure) exposedView {
	v := exposedView{
		Pod: exposures[0].node.Pod, Link: bestLink(exposures), Address: exposures[0].address(),
		HasRules: slices.ContainsFunc(exposures, nodeExposure.isRule), HasStreams: slices.ContainsFunc(exposures, nodeExposure.isStream),
	}
	shown := worstFirst(exposures, mostExposures, func(e nodeExposure) health { return stateNote(e.State).Health })
	v.Exposures.More = shown.More
	for _, e := range shown.Items {
		v.Exposures.Items = append(v.Exposures.Items, s.exposureView(e))
	}
	return v
}

func (e nodeExposure) isRule() bool { return strings.HasPrefix(e.Frontend, "http") }

func (e nodeExposure) isStream() bool { return !e.isRule() && len(e.Pools) > 0 }

// address says where a client finds an exposure that has no link.
func (e nodeExposure) address() string {
	if e.isStream() && e.VIP == (exposure.VIP{}) {
		return strings.TrimSpace(e.node.FQDN + " " + e.Frontend)
	}
	return e.FullFrontend()
}

// bestLink prefers a full host name that the app has asked for to its node's, then HTTPS, then the shortest.
func bestLink(exposures []nodeExposure) (best string) {
	bestScore := -1
	for _, e := range exposures {
		link := e.Link()
		parsed, err := url.Parse(link)
		if link == "" || err != nil {
			continue
		}
		score := 0
		if !strings.Contains(e.Frontend, "://*") && strings.Contains(parsed.Hostname(), ".") {
			score += 2
		}
		if parsed.Scheme == "https" {
			score++
		}
		if score > bestScore || score == bestScore && len(link) < len(best) {
			best, bestScore = link, score
		}
	}
	return best
}

func (s Snapshot) exposureView(e nodeExposure) exposureView {
	v := exposureView{Link: e.Link(), Frontend: e.FullFrontend(), Marks: e.marks()}
	if v.Link != "" {
		_, conditions, _ := strings.Cut(e.Frontend, " ")
		v.Frontend = strings.TrimSpace(conditions + " " + e.VIP.String())
	}
	if leaf := e.node.Certificates[e.Certificate()]; leaf != nil {
		v.Certificate = s.expiry("certificate", leaf.NotAfter)
	}
	var backends []backendView
	for _, pool := range e.Pools {
		backends = append(backends, s.backendView(pool))
	}
	v.Backends = worstFirst(backends, mostBackends, func(b backendView) health { return b.State.Health })
	if len(backends) == 0 {
		bare := e.Exposure
		bare.Policy, bare.Funnel = nil, nil
		v.Answer = bare.Destination()
	}
	return v
}

// marks leaves out "serving", which is for the app's badge to say.
func (e nodeExposure) marks() (marks []note) {
	if e.State != exposure.Serving && e.State != "" {
		marks = append(marks, note{string(e.State), min(stateNote(e.State).Health, neutral)})
	}
	for _, check := range e.Policy {
		marks = append(marks, note{check, neutral})
	}
	if len(e.Funnel) > 0 {
		marks = append(marks, note{"Funnel " + strings.Join(e.Funnel, " "), neutral})
	}
	return marks
}

func (s Snapshot) backendView(pool *exposure.PlannedPool) backendView {
	var down []string
	for _, addr := range pool.Addrs {
		if cause := s.Down[addr]; cause != "" {
			down = append(down, exposure.EndpointAt(addr).String()+": "+cause)
		}
	}
	return backendView{Name: string(pool.ID), State: endpointsNote(s.Count(pool)), Down: firstOf(down, mostEndpoints)}
}

// endpointsNote is never green, since an endpoint that is up may answer nothing but errors.
func endpointsNote(counts exposure.EndpointCounts) note {
	parts := []string{countIfAny(counts.Down, "down"), countIfAny(counts.Up, "up"), countIfAny(counts.NotCalled, "not yet called")}
	parts = slices.DeleteFunc(parts, func(part string) bool { return part == "" })
	text := cmp.Or(strings.Join(parts, ", "), "no endpoint")
	switch {
	case counts.Up+counts.NotCalled == 0:
		return note{text, bad}
	case counts.Down > 0:
		return note{text, doubtful}
	}
	return note{text, neutral}
}

func countIfAny(n int, what string) string {
	if n == 0 {
		return ""
	}
	return fmt.Sprint(n, " ", what)
}
