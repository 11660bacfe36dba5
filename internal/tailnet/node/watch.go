package node

import (
	"cmp"
	"context"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"tailscale.com/client/local"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnstate"
	"tailscale.com/tailcfg"
	"tailscale.com/tsconst"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

// observed is the latest that has been seen of tsnet.
type observed struct {
	backend      string // an ipn.State, as tsnet's status spells it
	grants       exposure.Grants
	id           string
	tags         []string
	authURL      string
	storedRoutes []netip.Prefix
	// rejected is why control turned the last login down.
	rejected string
	// noKey is why no key could be read or minted for it.
	noKey string
	// apiPause is the last one that kept a key from being minted.
	apiPause retry.PausedError
	// loginErr is why the last login failed, for any cause.
	loginErr     string
	awaitingTags bool
	offline      bool
	noRelay      bool
	// deleted is set while control says that it does not know this node.
	deleted bool
	// tagsRefused is set once control has turned an auth key down for the tags that were asked for.
	tagsRefused bool
	// tagsPending is set until a new node with Config.NeedsTags has had its tags.
	tagsPending bool
	retaggings  retaggings
	upstream.Details
	keyExpiry time.Time
	warnings  []exposure.Problem
	// endpoints are those of Config.Endpoints that peers are told of.
	endpoints        []netip.AddrPort
	endpointProblems []exposure.Problem
	// announced is set once peers can have learnt how to reach this process.
	announced bool
}

// running is false whenever the tailnet lets the node carry nothing, even if tsnet says otherwise.
func (s observed) running() bool {
	return s.backend == ipn.Running.String() && !s.deleted && !s.LogsRequired && !s.lockedOut()
}

func (s observed) lockedOut() bool {
	return s.SignCommand != "" && !s.deleted && (s.backend == ipn.Running.String() || s.backend == ipn.Starting.String())
}

// expired reports whether the node had an identity that now needs a login. A tsnet
// that has stopped itself may say so of a good one.
func (s observed) expired() bool {
	return s.deleted || s.backend == ipn.NeedsLogin.String() && s.grants.FQDN != "" && !s.Stopped
}

func (s observed) problems() []exposure.Problem {
	one := func(reason exposure.Reason, message, cure string) []exposure.Problem {
		return []exposure.Problem{{Reason: reason, Message: message, Cure: cure}}
	}
	const checkControl = "check --control-url, DNS and the way out of this network"
	switch running := s.running(); {
	case running && s.offline:
		return one(exposure.ControlUnreachable, "the control server does not answer; known peers keep working", checkControl)
	case running && s.noRelay:
		return []exposure.Problem{exposure.NewProblem(exposure.Origin{}, exposure.RelayUnreachable,
			"the DERP relay does not answer; only peers that have a direct path keep working", "check DNS and the way out of this network").AsWarning()}
	case running:
		return nil
	case s.LogsRequired && !s.deleted:
		return one(exposure.LogsRequired, "this tailnet has network flow logs on, and stops nodes that upload no logs",
			"add --upload-logs, or turn flow logs off")
	case s.lockedOut():
		return one(exposure.LockedOut, "tailnet lock is on and this node is not signed, so its peers ignore it",
			"on a signing node, run: "+s.SignCommand)
	case s.backend == ipn.NeedsMachineAuth.String():
		return one(exposure.NeedsApproval, "the tailnet has not approved this device", "approve it in the admin console, or use a pre-approved key")
	case strings.HasSuffix(s.noKey, s.apiPause.Error()):
		return one(exposure.LoginFailed, s.noKey, "wait: the node asks again after "+s.apiPause.End())
	case s.rejected != "" || s.noKey != "":
		return one(exposure.LoginFailed, cmp.Or(s.noKey, s.rejected), "supply a valid TS_AUTHKEY, or an OAuth client or federated identity that may use the node's tags")
	case s.authURL != "":
		return one(exposure.NeedsLogin, "log in at "+s.authURL, "open the login URL that `tsappliance status` shows, or set TS_AUTHKEY")
	case s.awaitingTags:
		return one(exposure.Starting, "waiting for an object to say which tags the node gets", "mend the other problems, or set --tags")
	case s.expired():
		return one(exposure.NeedsLogin, "control has deleted this node or expired its key", "wait for the new login; supply credentials if there are none")
	case s.loginErr != "":
		return one(exposure.ControlUnreachable, s.loginErr, checkControl)
	}
	return nil
}

// watch follows tsnet until ctx ends. tsnet drops a watcher that falls behind.
func (n *Node) watch(ctx context.Context, client *local.Client) {
	backoff := retry.Backoff{Min: 50 * time.Millisecond, Max: 2 * time.Second}
	for {
		err := n.watchOnce(ctx, client)
		if !backoff.Wait(ctx) {
			return
		}
		n.log.Debug("watching tsnet again", zap.Error(err))
	}
}

func (n *Node) watchOnce(ctx context.Context, client *local.Client) error {
	watcher, err := client.WatchIPNBus(ctx, ipn.NotifyInitialState|ipn.NotifyInitialHealthState)
	if err != nil {
		return err
	}
	defer watcher.Close()
	var peerNews uint64
	for {
		notify, err := watcher.Next()
		if err != nil {
			return err
		}
		// headscale sends every node an update with nothing in it for each change of a node that it cannot see.
		lastNews := peerNews
		peerNews = n.internals.Load().PeerNews()
		if peerNews == lastNews && isEmpty(notify) {
			continue
		}
		wasStopped := n.internals.Load().IsStopped()
		status, err := client.StatusWithoutPeers(ctx)
		if err != nil {
			return err
		}
		details := n.internals.Load().Details(status.TailscaleIPs)
		details.Stopped = details.Stopped || wasStopped // the status may be of that time, and the start brings news of its own
		routes := n.routing(n.peerRoutes())
		n.changeSeen(func(s *observed) {
			before := *s
			s.Details = details
			n.update(s, &notify, status)
			routes.putIn(&s.grants)
			n.noteRetagging(s, before, &notify)
		})
		if details.Stopped {
			retry.Wake(n.stopped)
		}
	}
}

// isEmpty is true of news about peers and users too, which tsnet takes out for a watcher that has not asked for it.
func isEmpty(notify ipn.Notify) bool {
	notify.Version = ""
	return reflect.ValueOf(notify).IsZero()
}

func (n *Node) changeSeen(change func(*observed)) {
	defer n.hooks.Changed()
	defer retry.Wake(n.seenChanged)
	defer retry.Wake(n.mapChanged)
	n.mu.Lock()
	defer n.mu.Unlock()
	wasRunning := n.seen.running()
	change(&n.seen)
	n.noteTagsLocked()
	if n.seen.running() && !wasRunning {
		n.told = nil
		retry.Wake(n.advertsChanged)
		select {
		case <-n.hasRun:
		default:
			close(n.hasRun)
		}
	}
}

// hostedServices takes a capability that cannot be read to grant nothing.
func hostedServices(caps tailcfg.NodeCapMap) map[exposure.ServiceName][]netip.Addr {
	values, _ := tailcfg.UnmarshalNodeCapJSON[map[exposure.ServiceName][]netip.Addr](caps, tailcfg.NodeAttrServiceHost)
	if len(values) != 1 {
		return nil
	}
	for _, addrs := range values[0] {
		slices.SortFunc(addrs, netip.Addr.Compare)
	}
	return values[0]
}

func (n *Node) update(s *observed, notify *ipn.Notify, status *ipnstate.Status) {
	s.backend, s.authURL = status.BackendState, status.AuthURL
	s.grants = exposure.Grants{Addrs: status.TailscaleIPs, CertDomains: status.CertDomains, PeerAPIPorts: s.PeerAPIPorts}
	s.keyExpiry = time.Time{}
	if self := status.Self; self != nil {
		s.grants.FQDN = plainName(self.DNSName)
		if s.running() { // otherwise they are kept, for the next login
			s.tags = nil
		}
		s.id, s.grants.Hostname = string(self.ID), strings.ToLower(self.HostName)
		if self.KeyExpiry != nil {
			s.keyExpiry = *self.KeyExpiry
		}
		if self.Tags != nil {
			s.tags = self.Tags.AsSlice()
		}
		for _, port := range []uint16{443, 8443, 10000} {
			if ipn.CheckFunnelAccess(port, self) == nil {
				s.grants.FunnelPorts = append(s.grants.FunnelPorts, port)
			}
		}
		s.grants.Services = hostedServices(self.CapMap)
	}
	switch message := notify.ErrMessage; {
	case message == nil || upstream.SaysLogsRequired(*message):
	case n.mendsByDroppingTags(*message):
		s.tagsRefused = true
	default:
		s.rejected = n.secrets.redact(*message)
	}
	if s.running() {
		s.rejected, s.noKey = "", ""
	}
	if health := notify.Health; health != nil {
		s.noRelay = false
		for code := range health.Warnings {
			s.noRelay = s.noRelay || code == tsconst.HealthWarnableNoDERPHome ||
				code == tsconst.HealthWarnableNoDERPConnection || code == tsconst.HealthWarnableDERPTimedOut
		}
		s.loginErr = n.secrets.redact(health.Warnings[tsconst.HealthWarnableLoginState].Args["error"])
		if n.mendsByDroppingTags(s.loginErr) {
			s.loginErr = ""
		}
	}
}

// Peers returns the nodes that have exchanged traffic with this one.
func (n *Node) Peers(ctx context.Context) ([]exposure.Peer, error) {
	peers := []exposure.Peer{}
	client := n.client.Load()
	if client == nil {
		return peers, nil
	}
	status, err := client.Status(ctx)
	if err != nil {
		return peers, err
	}
	for _, p := range status.Peer {
		if p.LastHandshake.IsZero() {
			continue
		}
		peer := exposure.Peer{
			Name: cmp.Or(strings.TrimSuffix(p.DNSName, "."), p.HostName), Addresses: append([]netip.Addr{}, p.TailscaleIPs...),
			Path: exposure.Direct, Via: p.CurAddr, Active: p.Active, RxBytes: p.RxBytes, TxBytes: p.TxBytes,
		}
		if p.CurAddr == "" {
			peer.Path, peer.Via = exposure.Relayed, cmp.Or(p.PeerRelay, viaDERP+p.Relay)
		}
		peers = append(peers, peer)
	}
	slices.SortFunc(peers, func(a, b exposure.Peer) int { return cmp.Compare(a.Name, b.Name) })
	return peers, nil
}
