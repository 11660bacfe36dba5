package appliance

import (
	"context"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"

	"github.com/tsappliance/tsappliance/internal/admin"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/placement"
)

// describePods adds the pods' Problems to next, and the apps that are not in this one.
func (f *fleet) describePods(next *fleetState, mood placement.Mood) {
	view, self := f.part.view, f.pods.ID()
	next.jobs = f.servingJobs()
	next.problems = append(next.problems, added(next.problems, f.pods.Store.Problems(view.Failure))...)
	if f.part.lead != nil && !f.part.leads {
		next.problems = append(next.problems, f.part.lead.problems()...)
	}
	switch {
	case f.draining.Load():
	case mood == placement.Failing:
		next.problems = append(next.problems, nothingServed())
	case view.Announced != placement.Taking:
		next.problems = append(next.problems, exposure.Wait("joining the other pods"))
	}
	lead := view.Apps[placement.Lead].Pod
	next.pods = []admin.Pod{{PodStatus: exposure.PodStatus{Name: self.Name(), Leads: lead == self}}}
	for _, m := range view.Others {
		next.pods = append(next.pods, admin.Pod{
			PodStatus: exposure.PodStatus{Name: m.Pod.Name(), Leads: lead == m.Pod},
			Ask: func(ctx context.Context, path string) ([]byte, error) {
				return f.pods.Store.Link.Call(ctx, m.Addr, http.MethodGet, path)
			},
		})
		if m.Pod == lead {
			next.lead = m.Contact
		}
	}
	next.podOf = map[string]string{}
	for n := range f.assigned.Running {
		pod := view.Apps[n.ID].Pod
		if n.ID == exposure.Home {
			pod = lead
		}
		for _, object := range n.AllObjects() {
			if object != "" && next.nodes[n.ID] == nil {
				next.podOf[object] = pod.Name()
			}
		}
		if r := view.Apps[n.ID]; n.ID != exposure.Home && next.nodes[n.ID] == nil {
			next.elsewhere = append(next.elsewhere, exposure.NodeStatus{
				Object: n.Object(), Objects: n.Objects, Hostname: n.Hostname, FQDN: r.FQDN, Pod: r.Pod.Name(),
				Addresses: []netip.Addr{}, Peers: []exposure.Peer{},
			})
		}
	}
}

// speakers says, for each object that is on an app's node, whether this pod writes its status.
// A route that is on several is left to the pod of the first.
func (f *fleet) speakers(next *fleetState) map[string]bool {
	speakers := map[string]bool{}
	for _, n := range slices.Backward(f.assigned.Nodes) {
		if n.Refused || n.ID == exposure.Home {
			continue
		}
		_, isRefused := f.room.refused[n.ID]
		for _, object := range n.AllObjects() {
			speakers[object] = next.nodes[n.ID] != nil || isRefused
		}
	}
	for _, p := range f.unlisted {
		delete(speakers, p.Object)
	}
	return speakers
}

// serve answers the other pods. What they ask of the admin port goes to that.
func (p *pods) serve(ctx context.Context, ofAdmin http.Handler) error {
	mux := http.NewServeMux()
	mux.Handle("/", ofAdmin)
	mux.HandleFunc("POST /dismiss", func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		seq, err := strconv.ParseUint(query.Get("seq"), 10, 64)
		if err == nil {
			err = p.Dismiss(r.Context(), placement.PodID(query.Get("pod")), placement.Term{Table: query.Get("table"), Seq: seq})
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
		}
	})
	return p.Store.Link.Serve(ctx, p.listener, mux)
}

func (p *pods) tell(ctx context.Context, to placement.Contact, in placement.Term) error {
	query := url.Values{"pod": {string(to.Pod)}, "table": {in.Table}, "seq": {strconv.FormatUint(in.Seq, 10)}}
	_, err := p.Store.Link.Call(ctx, to.Addr, http.MethodPost, "/dismiss?"+query.Encode())
	return err
}

func (p *pods) askToForget(ctx context.Context, lead placement.Contact, name string) error {
	_, err := p.Store.Link.Call(ctx, lead.Addr, http.MethodDelete, "/nodes?name="+url.QueryEscape(name))
	return err
}
