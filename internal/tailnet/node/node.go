// Package node is the appliance's membership of a tailnet. It runs tsnet on a
// device that the caller supplies, logs in when it must, advertises what it is
// told to, and reports what the tailnet grants. It forwards nothing.
//
// A [Node] runs until the context of [Node.Run] ends.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
	"tailscale.com/client/local"
	"tailscale.com/ipn"
	"tailscale.com/tsnet"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

// Config is what a Node needs for its whole life.
type Config struct {
	ControlURL string
	// StateDir holds the identity. An Ephemeral node keeps that in memory, and
	// uses the directory only as a last resort for scratch files.
	StateDir string
	// OpenStore, if set, gives the store to use instead of StateDir. It may wait.
	OpenStore func(context.Context) (ipn.StateStore, error)
	// Opened, if set, is that place, which someone else keeps open.
	Opened *Store
	// HasLittleRoom is set if most of that place is for the list of the other nodes.
	HasLittleRoom bool
	// SpareName, if set, is what the node calls itself when it gives up its name.
	SpareName   string
	Ephemeral   bool
	Port        uint16
	Credentials Credentials
	// Endpoints, if set, says where else peers can reach Port. One with no Host is on the public
	// address that STUN finds. It must not block.
	Endpoints func() []exposure.Endpoint
	// Issuer, if set, is asked for certificates instead of the tailnet.
	Issuer Issuer
	// Vault, if set, keeps the ACME account and the certificates of Services.
	Vault Vault
	// Regulars, if set, is shared with the other nodes of the process.
	Regulars *Regulars
	// Orders, if set, spaces the orders for certificates.
	Orders *rate.Limiter
	// NeedsTags holds a new node back until it has been given the tags that it asks for.
	NeedsTags bool
	// HasServeConfig says that the user gives one, so the one that tailscaled stored is not missed.
	HasServeConfig bool
	// ReadsRoutes fills in State.Routes.
	ReadsRoutes bool
}

// Hooks are how a Node calls its owner.
type Hooks struct {
	// Changed is called whenever the State may have changed. It must not block.
	Changed func()
	// Funnel takes over a connection from the internet client at src.
	Funnel func(conn net.Conn, src netip.AddrPort, port uint16)
	// Draining, if set, reports whether the node is on its way out.
	Draining func() bool
	// Displaced, if set, reports whether another process runs the node by now. One that stops then
	// leaves its clients and its state alone.
	Displaced func() bool
	// Moving, if set, reports whether another process is to start the node as soon as this one has stopped it.
	Moving func() bool
	// Unsure, if set, reports whether another process may have the right to the node. Meanwhile
	// the node does not remind control of this process. Otherwise it does, as soon as it sees a rival.
	Unsure func() bool
	// Waking, if set, reports whether the process has just stood still, and is Unsure. Meanwhile the node answers no probe of a path.
	Waking func() bool
	// Rival, if set, is called when control shows that another process has started with the node's key, and
	// each second while it does, but only if Unsure is true. It must not block.
	Rival func()
	// Denied takes a peer's word that its access rules have dropped a TCP flow. TakeAnswer is offered
	// each datagram before ours are applied. Both run on the packet path, and are set together.
	Denied     func(exposure.Flow)
	TakeAnswer func(flow exposure.Flow, packet []byte) bool
}

// Adverts is what the node tells the tailnet about itself.
type Adverts struct {
	// Hostname is empty to keep the one that the node has.
	Hostname string
	// DefaultHostname is for a node that has none.
	DefaultHostname string
	// Provisional says that Tags may be missing, so no key is minted yet.
	Provisional bool
	// Tags are requested at login. Changing them later would expire the node's key.
	Tags []string
	// DefaultTags stand in for Tags when an OAuth client mints a key.
	DefaultTags []string
	Routes      []netip.Prefix
	// Hosted are the Services that the node is set up for. It asks for the traffic
	// of those among them that are Active.
	Hosted, Active []exposure.ServiceName
	// Funnel lists the HOST:PORT names that are open to the internet.
	Funnel []string
	// These say how the node uses the tailnet. ExitNode is control's name for one.
	AcceptRoutes, ShieldsUp bool
	ExitNode                string
}

// State is what the node knows of its place on the tailnet.
type State struct {
	// Grants is empty unless the node is logged in and running.
	Grants exposure.Grants
	// ID is control's stable name for the node.
	ID string
	// LockedOut is set while the node has its addresses, but tailnet lock keeps peers from it.
	LockedOut bool
	// HeldBack is set while the node must serve nothing, for want of its tags.
	HeldBack bool
	// KeyExpiry is zero if the node's key does not expire.
	KeyExpiry time.Time
	// Issued holds the outcome for each name given to Certify, once there is one.
	Issued   map[string]exposure.Issued
	Problems []exposure.Problem
	// Advertised is set while the tailnet has been told the latest Adverts.
	Advertised bool
	// Active is that of the Adverts which it was told last.
	Active []exposure.ServiceName
	// StoredRoutes are those that it had when it last ran.
	StoredRoutes []netip.Prefix
	// Announced is set once peers can have learnt how to reach this process.
	Announced bool
	// Routes are those that lead to peers. The caller must not change them.
	Routes []netip.Prefix
	// Port is WireGuard's.
	Port uint16
	// RunsFromStore is set while the node has only the map that was stored, and none from control.
	RunsFromStore bool
}

// Node is one machine on a tailnet.
type Node struct {
	cfg       Config
	log       *zap.Logger
	hooks     Hooks
	certs     *certificates
	secrets   redactor
	client    atomic.Pointer[local.Client] // nil while tsnet is not running
	internals atomic.Pointer[upstream.Internals]
	file      atomic.Pointer[fileStore] // nil unless the state is in a directory
	routes    atomic.Pointer[[]netip.Prefix]

	advertsChanged chan struct{}
	seenChanged    chan struct{}
	controlChanged chan struct{}
	ungranted      *sign
	shownOffline   *sign
	attempts       *attempts
	stopped        chan struct{}
	updateRefused  chan struct{}
	tagsChanged    chan struct{}
	hadTags        chan struct{}
	retagged       chan struct{}
	hasRun         chan struct{} // closed when the node first runs
	mapChanged     chan struct{}
	rivalry        rivalry
	deleted        atomic.Bool
	session        *APISession
	controlURL     atomic.Pointer[string] // nil until tsnet starts

	mu         sync.Mutex
	want, told *Adverts
	advertErr  string
	seen       observed
}

// New returns a Node that has not started.
func New(cfg Config, log *zap.Logger, hooks Hooks) *Node {
	return &Node{
		cfg: cfg, log: log, hooks: hooks, session: cmp.Or(cfg.Credentials.Session, new(APISession)),
		certs:          &certificates{changed: hooks.Changed, wake: make(chan struct{}, 1), issued: map[string]exposure.Issued{}},
		advertsChanged: make(chan struct{}, 1), seenChanged: make(chan struct{}, 1), controlChanged: make(chan struct{}, 1),
		stopped: make(chan struct{}, 1), updateRefused: make(chan struct{}, 1),
		tagsChanged: make(chan struct{}, 1), hadTags: make(chan struct{}),
		attempts: newAttempts(), retagged: make(chan struct{}, 1),
		hasRun: make(chan struct{}), mapChanged: make(chan struct{}, 1),
		rivalry:      rivalry{changed: make(chan struct{}, 1)},
		shownOffline: newSign(retry.Backoff{Min: 10 * time.Second, Max: 5 * time.Minute}, 5*time.Minute),
		ungranted:    newSign(retry.Backoff{Min: 300 * time.Millisecond, Max: 5 * time.Second}, 10*time.Second),
	}
}

// Run joins the tailnet through device, once Advertise has given it a name.
// It fails only for what no retry can mend.
func (n *Node) Run(ctx context.Context, device tun.Device) (err error) {
	state, err := openStateToRun(ctx, n.cfg, n.hooks.Changed)
	if err != nil {
		return ignoreIfDone(ctx, err)
	}
	defer func() { err = errors.Join(err, state.close()) }()
	if err := checkState(state.store); err != nil {
		return err
	}
	if state.file != nil && state.file.wasEmpty {
		n.log.Warn("the state file is empty, so this joins as a new node; to keep the old one, stop and restore the file",
			zap.String("file", fmt.Sprint(state.file)))
	}
	n.file.Store(state.file)
	if !woken(ctx, n.advertsChanged) {
		return nil
	}
	retry.Wake(n.advertsChanged)
	var key string
	stored, known := state.identity()
	n.changeSeen(func(s *observed) { s.storedRoutes = stored.AdvertiseRoutes })
	if fromStore, _ := state.store.ReadState(authKeyKey); n.cfg.Credentials.empty() {
		n.cfg.Credentials.AuthKey = Secret(fromStore)
	}
	if !known {
		if key, err = n.firstKey(ctx); err != nil || ctx.Err() != nil {
			return err
		}
		stored.AdvertiseTags = n.adverts().Tags
	}
	if err := n.loadTagsPending(state.store, !known); err != nil {
		return err
	}
	n.newMapKeeper(state).restore(ctx)
	server, client, err := n.start(state, stored, key, device)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	n.client.Store(client)
	defer n.client.Store(nil)
	n.work(ctx, state, server, client, key != "", !known)
	return nil
}

// work runs a node that has started until ctx ends, and then hands it over. offered says that tsnet holds an auth key,
// and isNew that the node has never joined.
func (n *Node) work(ctx context.Context, state *state, server *tsnet.Server, client *local.Client, offered, isNew bool) {
	recent := readRecentPeers(state.store, time.Now())
	uncalled := recent
	defer n.cfg.Regulars.follow(n)()
	maps := n.newMapKeeper(state)
	workers := workers{ctx: ctx}
	workers.Go(func() { n.watch(ctx, client) })
	workers.Go(func() { n.keepAdvertised(ctx, client, state.store) })
	workers.Go(func() { n.keepLoggedIn(ctx, client, offered) })
	workers.Go(func() { state.file.keepSaved(ctx) })
	workers.Go(func() { n.watchControl(ctx) })
	workers.Go(func() { n.storeThatItHadTags(ctx, state.store) })
	workers.Go(func() { n.checkMembership(ctx) })
	workers.Go(func() { n.resumeAfterFlowLogs(ctx, client) })
	workers.Go(func() { n.recoverLostUpdates(ctx) })
	workers.Go(func() { n.followPrimaries(ctx) })
	workers.Go(func() { n.awaitAnnounced(ctx) })
	workers.Go(func() { n.keepEndpointsAdvertised(ctx) })
	workers.Go(func() { n.watchRivals(ctx) })
	workers.Go(func() { maps.run(ctx) })
	workers.Go(func() { n.keepRecentPeers(ctx, state.store, recent) })
	workers.Go(func() {
		callees := recent
		if isNew {
			callees.Peers = n.cfg.Regulars.list()
		}
		if n.callRecentPeers(ctx, callees) {
			uncalled = recentPeers{}
		}
	})
	issuer := n.cfg.Issuer
	if issuer == nil {
		issuer = client.CertPairWithValidity
	}
	workers.Go(func() { n.certs.run(ctx, issuer, n.orderSpacer(server.Store)) })
	workers.Wait()
	maps.saveLast(context.WithoutCancel(ctx))
	if !n.cfg.Ephemeral && !n.isDisplaced() {
		n.handOver(state.store, uncalled)
	}
}

func ignoreIfDone(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
}

// start asks for the tags that the node logged in with. Asking for others now
// could make control expire its key.
func (n *Node) start(state *state, stored *ipn.Prefs, key string, device tun.Device) (*tsnet.Server, *local.Client, error) {
	server := &tsnet.Server{
		Dir: state.dir, Store: state.store, Ephemeral: n.cfg.Ephemeral, Port: state.port(n.cfg.Port),
		ControlURL: cmp.Or(n.cfg.ControlURL, stored.ControlURL), AdvertiseTags: stored.AdvertiseTags, AuthKey: key,
		Hostname: cmp.Or(n.adverts().Hostname, stored.Hostname, n.adverts().DefaultHostname, exposure.DefaultHostname),
		Logf:     n.logf, UserLogf: n.logf,
	}
	n.controlURL.Store(&server.ControlURL)
	if n.cfg.Vault != nil {
		upstream.KeepCertificatesInStore()
		upstream.RenewWithAnyAccount()
		server.Store = vaultStore{state.store, n}
	}
	if device != nil {
		var stateDir string
		if state.file != nil {
			stateDir = state.file.dir
		}
		upstream.Attach(server, device, stateDir, n.upstreamHooks(), n.log)
	}
	started := upstream.TakeTurnToStart()
	client, err := server.LocalClient()
	started()
	if err != nil {
		return nil, nil, fmt.Errorf("start tsnet: %s", n.secrets.redact(err.Error()))
	}
	// tsnet's own client may keep a connection that it never used. Closing would wait 5 s for that, and then leak it.
	transport := &http.Transport{DialContext: client.Dial, DisableKeepAlives: true}
	return server, &local.Client{Dial: client.Dial, Transport: transport}, nil
}

func (n *Node) upstreamHooks() upstream.Hooks {
	hooks := upstream.Hooks{
		Started: n.internals.Store,
		Attempt: func(from upstream.Source) { n.attempts.note(from, time.Now()) },
		PollRefused: func() {
			n.deleted.Store(true)
			retry.Wake(n.controlChanged)
		},
		UpdateRefused: func() { retry.Wake(n.updateRefused) },
		Described:     n.rivalry.note, WithholdsPongs: n.hooks.Waking,
		Funnel: n.hooks.Funnel, Denied: n.hooks.Denied, TakeAnswer: n.hooks.TakeAnswer,
	}
	if n.cfg.ReadsRoutes {
		hooks.Routes = func(routes []netip.Prefix) {
			n.routes.Store(&routes)
			n.hooks.Changed()
		}
	}
	return hooks
}

// State returns the node's present state.
func (n *Node) State() State {
	n.mu.Lock()
	defer n.mu.Unlock()
	state := State{ID: n.seen.id, Issued: n.certs.snapshot(), Problems: n.seen.problems(), Advertised: n.want != nil && n.told == n.want}
	state.StoredRoutes = n.seen.storedRoutes
	state.LockedOut, state.KeyExpiry = n.seen.lockedOut(), n.seen.keyExpiry
	state.Announced, state.Port, state.RunsFromStore = n.seen.announced, n.seen.Port, n.seen.IsCached
	if routes := n.routes.Load(); routes != nil {
		state.Routes = *routes
	}
	if n.told != nil {
		state.Active = n.told.Active
	}
	if n.seen.running() {
		state.Grants = n.seen.grants
		state.Grants.Tags, state.Grants.AwaitsRules = n.seen.tags, n.seen.retaggings.awaitRules()
		state.HeldBack = n.seen.tagsPending
		if n.seen.lacksAnyOf(n.want.Tags) {
			state.Problems = append(state.Problems, n.seen.tagsProblem(n.want.Tags))
		}
	}
	state.Problems = slices.Concat(state.Problems, n.seen.warnings, n.seen.endpointProblems, n.file.Load().problems())
	if n.advertErr != "" {
		state.Problems = append(state.Problems, exposure.Problem{
			Reason: exposure.AdvertiseFailed, Message: n.advertErr, Cure: "check that the state store can be written",
		})
	}
	return state
}

// Metrics returns tsnet's own metrics in the Prometheus text format, or nothing
// before tsnet has started.
func (n *Node) Metrics(ctx context.Context) ([]byte, error) {
	client := n.client.Load()
	if client == nil {
		return nil, nil
	}
	return client.UserMetrics(ctx)
}

// DialLocalAPI connects to the interface that Tailscale's command line uses, with every right.
func (n *Node) DialLocalAPI(ctx context.Context, network, addr string) (net.Conn, error) {
	client := n.client.Load()
	if client == nil {
		return nil, errors.New("the node has not started")
	}
	return client.Dial(ctx, network, addr)
}

// logf is tsnet's log, which is chatty and of use only for debugging.
func (n *Node) logf(format string, args ...any) {
	if n.log.Core().Enabled(zap.DebugLevel) {
		n.log.Named("tsnet").Debug(n.secrets.redact(fmt.Sprintf(format, args...)))
	}
}
