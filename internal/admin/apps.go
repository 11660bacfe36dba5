package admin

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/tally"
)

// appFacts is what the Plans and the Problems say of one app.
type appFacts struct {
	// states are those of its exposures that lead somewhere, or else that of the node which it has joined.
	states []exposure.State
	pools  []*exposure.PlannedPool
	expiry time.Time
	// denies is set if some rule of it only refuses.
	denies, hasFault, lacksEndpoints bool
	// node is nil unless one runs for it.
	node *Node
}

type factsByApp map[string]*appFacts

func (all factsByApp) of(app string) *appFacts {
	if all[app] == nil {
		all[app] = new(appFacts)
	}
	return all[app]
}

func (s Snapshot) appFacts() factsByApp {
	all := factsByApp{}
	for _, r := range s.Resources {
		all.of(r.Object)
	}
	for object := range s.PodOf {
		all.of(object)
	}
	for i := range s.Nodes {
		all.addNode(&s.Nodes[i])
	}
	for _, p := range s.Problems {
		if facts := all[p.App()]; facts != nil {
			facts.hasFault = facts.hasFault || !p.Warning && p.Reason != exposure.Starting
			facts.lacksEndpoints = facts.lacksEndpoints || p.Reason == exposure.NoEndpoints
		}
	}
	delete(all, "")
	return all
}

func (all factsByApp) addNode(n *Node) {
	for _, object := range n.Objects {
		all.of(object).node = n
	}
	n.Plan.VisitDetails(func(d exposure.Detail) {
		facts := all.of(d.App)
		facts.node, facts.denies = n, facts.denies || d.State == exposure.Refused
		if leaf := n.Expiries.leaves[d.Certificate()]; leaf != nil {
			facts.expiry = earliest(facts.expiry, leaf.NotAfter)
		}
		if d.Reply != exposure.ReplyDeny && !slices.Contains(facts.states, d.State) {
			facts.states = append(facts.states, d.State)
		}
		facts.pools = append(facts.pools, d.Pools...)
	})
	for object, outcome := range n.Plan.Outcomes { // a Gateway or a canary has no exposure of its own
		if facts := all[object]; facts != nil && outcome.Accepted && facts.states == nil && !facts.denies && len(n.Plan.Addrs) > 0 {
			facts.node, facts.states = n, []exposure.State{exposure.Serving}
		}
	}
}

// state joins the facts with what the app's requests say.
func (f *appFacts) state(endpoints exposure.EndpointCounts, byRequests exposure.State) exposure.State {
	isStarting := f.node != nil && len(f.node.Plan.Addrs) == 0 && !f.hasFault
	switch {
	case isStarting:
		return exposure.StillStarting
	case f.states == nil && f.lacksEndpoints && !f.hasFault:
		return exposure.NoBackend
	case f.states == nil && (f.hasFault || f.denies):
		return exposure.Refused
	case f.states == nil:
		return exposure.NoBackend
	}
	states := append(slices.Clip(f.states), byRequests)
	if f.hasFault || f.denies || endpoints.Down > 0 {
		states = append(states, exposure.Degraded)
	}
	if endpoints.Up == 0 && endpoints.NotCalled > 0 && !slices.Contains(states, exposure.Standby) {
		states = append(states, exposure.NotCalled)
	}
	return slices.MinFunc(states, exposure.CompareStates)
}

// AppNames returns all that the process knows of.
func (s Snapshot) AppNames() map[string]bool {
	names := map[string]bool{}
	for name := range s.appFacts() {
		names[name] = true
	}
	return names
}

// isAnothers reports whether a pod that is known to be there has the app.
func (s Snapshot) isAnothers(pod string) bool {
	return len(s.Pods) > 0 && slices.ContainsFunc(s.Pods[1:], func(other Pod) bool { return other.Name == pod })
}

// now is the latest Snapshot, with all that has been heard of the backends.
func (s *Server) now() Snapshot {
	now := s.opts.Snapshot()
	now.Answered = s.opts.Answered()
	return now
}

// apps returns those that this pod speaks for, the worst first.
func (s *Server) apps(now Snapshot) []exposure.AppStatus {
	waiting := map[string]tally.Waiting{}
	for _, n := range now.Nodes {
		if n.Live != nil {
			n.Live.AddWaiting(waiting)
		}
	}
	apps := []exposure.AppStatus{}
	for name, facts := range now.appFacts() {
		pod, isElsewhere := now.PodOf[name]
		isElsewhere = isElsewhere && facts.node == nil
		if isElsewhere && now.isAnothers(pod) {
			continue
		}
		app := exposure.AppStatus{App: name, Endpoints: now.Count(facts.pools...), CertificateExpiry: facts.expiry}
		app.State = facts.state(app.Endpoints, s.opts.Book.Fill(&app, waiting[name], time.Now()))
		if isElsewhere && !facts.hasFault {
			app.State = exposure.NoHolder
		} else if facts.node != nil {
			app.Pod = now.podName()
		}
		apps = append(apps, app)
	}
	slices.SortFunc(apps, compareApps)
	return apps
}

func compareApps(a, b exposure.AppStatus) int {
	return cmp.Or(exposure.CompareStates(a.State, b.State), cmp.Compare(a.App, b.App))
}

// joinApps makes one list of those of several pods. The pod that runs an app knows best, and an app that none has shown has no holder.
func joinApps(apps []exposure.AppStatus, podOf map[string]string) []exposure.AppStatus {
	byName := map[string]exposure.AppStatus{}
	for object := range podOf {
		byName[object] = exposure.AppStatus{App: object, State: exposure.NoHolder}
	}
	for _, app := range slices.Backward(slices.SortedFunc(slices.Values(apps), compareApps)) {
		if app.Pod != "" || byName[app.App].Pod == "" {
			byName[app.App] = app
		}
	}
	return append([]exposure.AppStatus{}, slices.SortedFunc(maps.Values(byName), compareApps)...)
}
