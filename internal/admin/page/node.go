package page

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

type nodeView struct {
	Name, Object, Addresses string
	Pod                     string
	// State is the node's own, until followApps has been called.
	State note
	// Apps names those that it serves.
	Apps  []string
	Key   note
	VIPs  list[note]
	Peers list[peerView]
	Plot  plot
}

type peerView struct {
	Name, Via, Traffic string
	Path               note
}

// ID has the pod in it, since two may show a node while it moves.
func (v nodeView) ID() string { return "node/" + v.Pod + "/" + v.Object }

func (s Snapshot) nodeView(n Node) nodeView {
	v := nodeView{
		Name: cmp.Or(n.FQDN, n.Hostname, "no name yet"), Object: n.Object, Addresses: joinAddrs(n.Addresses), Pod: n.Pod,
		State: nodeState(n), Apps: appsOf(n), Plot: plotOf(n.Traffic),
	}
	if !n.KeyExpiry.IsZero() {
		v.Key = s.expiry("key", n.KeyExpiry)
	}
	var vips []note
	for _, vip := range n.VIPs {
		vips = append(vips, vipNote(vip))
	}
	v.VIPs = worstFirst(vips, mostVIPs, func(vip note) health { return vip.Health })
	var peers []peerView
	for _, p := range n.Peers {
		peers = append(peers, viewOfPeer(p))
	}
	v.Peers = worstFirst(peers, mostPeers, func(p peerView) health { return p.Path.Health })
	return v
}

func nodeState(n Node) note {
	switch {
	case !n.ForgetAt.IsZero():
		return note{"gone, kept until " + n.ForgetAt.UTC().Format(time.DateTime), doubtful}
	case n.Kept != "":
		return note{"kept: " + n.Kept, doubtful}
	case !n.Ready:
		return note{"not ready", doubtful}
	}
	return note{"ready", good}
}

func appsOf(n Node) []string {
	apps := append([]string{n.Object}, n.Objects...)
	for _, d := range n.Exposures {
		apps = append(apps, d.App)
	}
	slices.Sort(apps)
	return slices.Compact(apps)
}

// followApps gives the node the state of its worst app, unless its own is as bad.
func (v *nodeView) followApps(apps map[string]*appView) {
	worst := exposure.Serving
	for _, name := range v.Apps {
		if app := apps[name]; app != nil && exposure.CompareStates(app.State, worst) < 0 {
			worst = app.State
		}
	}
	v.State = worstNote(v.State, stateNote(worst))
	for _, vip := range v.VIPs.Items {
		if vip.Health == bad {
			v.State = worstNote(v.State, vip)
		}
	}
}

// vipNote is never green: that the node has an address says nothing of the apps behind it.
func vipNote(vip exposure.VIPStatus) note {
	name := cmp.Or(vip.FQDN, vip.Name.String())
	if vip.State == exposure.Serving {
		return note{name, neutral}
	}
	return note{fmt.Sprintf("%s: %s", name, vip.State), min(stateNote(vip.State).Health, neutral)}
}

func viewOfPeer(p exposure.Peer) peerView {
	v := peerView{Name: p.Name, Via: p.Via, Path: note{string(p.Path), neutral}, Traffic: size(float64(p.RxBytes)) + " in, " + size(float64(p.TxBytes)) + " out"}
	if !p.Active { // an idle peer has no path, and tsnet calls that relayed
		v.Path, v.Via = note{"idle", neutral}, ""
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
