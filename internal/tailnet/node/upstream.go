package node

// The files named upstream hold every reach into the parts of a running tsnet. Check
// each when that module is upgraded; upstream_test.go fails for those that would break in silence.

import (
	"fmt"
	"net"
	"net/netip"
	"reflect"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	_ "unsafe" // for go:linkname

	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/zap"
	"tailscale.com/control/controlclient"
	"tailscale.com/envknob"
	"tailscale.com/health"
	"tailscale.com/hostinfo"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnext"
	"tailscale.com/ipn/ipnlocal"
	"tailscale.com/logtail"
	"tailscale.com/net/netmon"
	"tailscale.com/net/netns"
	"tailscale.com/net/packet"
	"tailscale.com/net/tstun"
	"tailscale.com/syncs"
	"tailscale.com/tailcfg"
	"tailscale.com/types/ipproto"
	"tailscale.com/types/logger"
	"tailscale.com/util/cloudenv"
	"tailscale.com/wgengine/filter"
	"tailscale.com/wgengine/netstack/gro"
)

func init() {
	// Marking sockets needs privilege, and is only of use beside kernel routes.
	netns.SetEnabled(false)
	// tsnet writes nothing to this directory. But unless it exists, tsnet makes
	// one somewhere, and panics on a read-only root.
	envknob.Setenv("TS_LOGS_DIR", "/")
	ipnext.RegisterExtension("tsappliance", attach)
}

// ownedDevice lets attach tell which Node a backend belongs to.
type ownedDevice struct {
	tun.Device
	node *Node
}

// ownedTUN also passes on tsnet's wish to turn offloads off.
type ownedTUN struct {
	tun.GRODevice
	node *Node
}

func (n *Node) own(device tun.Device) tun.Device {
	if kernel, ok := device.(tun.GRODevice); ok {
		return &ownedTUN{kernel, n}
	}
	return &ownedDevice{device, n}
}

// internals are the parts of tsnet that it does not hand out.
type internals struct {
	localBackend *ipnlocal.LocalBackend
	buffers      *bufferBudget
	control      atomic.Pointer[controlclient.Client]
}

// attach runs inside tsnet's start-up, before any peer can send a packet. That
// is the only moment at which the hooks below can be set without a data race.
func attach(_ logger.Logf, safe ipnext.SafeBackend) (ipnext.Extension, error) {
	// This is for every tsnet in the process, and none starts without it.
	if err := guardAgainstWeakKeys(safe.Sys().MagicSock.Get()); err != nil {
		return nil, err
	}
	wrapper := safe.Sys().Tun.Get()
	var n *Node
	switch device := wrapper.Unwrap().(type) {
	case *ownedDevice:
		n = device.node
	case *ownedTUN:
		n = device.node
	default:
		return nil, ipnext.SkipExtension
	}
	backend := safe.(*ipnlocal.LocalBackend)
	n.internals.Store(&internals{localBackend: backend})

	if !n.log.Core().Enabled(zap.DebugLevel) {
		muteFilterLog(wrapper)
	}

	// tsnet's own stack needs only the peer API. It would take 4via6 and a Service's pings
	// as well, and look for a socket for every packet. This hook runs after the access rules.
	toNetstack := wrapper.PostFilterPacketInboundFromWireGuard
	wrapper.PostFilterPacketInboundFromWireGuard = func(p *packet.Parsed, w *tstun.Wrapper, g *gro.GRO) (filter.Response, *gro.GRO) {
		if p.IPProto != ipproto.TCP {
			return filter.Accept, g
		}
		if port, ok := backend.GetPeerAPIPort(p.Dst.Addr()); !ok || port != p.Dst.Port() {
			return filter.Accept, g
		}
		// The access rules let every peer through to this port, so the device must never get it.
		_, g = toNetstack(p, w, g)
		return filter.DropSilently, g
	}
	// This would give tsnet's stack the host's DNS questions, and look at every packet for them.
	wrapper.PreFilterPacketOutboundToWireGuardNetstackIntercept = nil
	n.hearOfCalls(wrapper)
	n.calls.hearOfHandshakes(safe.Sys().MagicSock.Get())
	n.calls.hearOfRefusals(wrapper, backend)
	if n.cfg.ReadsRoutes {
		n.readRoutes(safe.Sys().Engine.Get())
	}
	n.budgetBuffers(safe.Sys().Engine.Get(), wrapper)
	return extension{n}, nil
}

// muteFilterLog stops the packet filter from preparing a debug log line for every
// packet, which takes a clock reading and a process-wide lock. If the field has
// gone, only speed is lost.
func muteFilterLog(wrapper *tstun.Wrapper) {
	if field := reflect.ValueOf(wrapper).Elem().FieldByName("filterFlags"); field.IsValid() && field.Type() == reflect.TypeFor[filter.RunFlags]() {
		*(*filter.RunFlags)(field.Addr().UnsafePointer()) = 0
	}
}

// extension hears of each control client. Its Init is also the first call after
// tsnet has set its own Funnel handler, which cannot work beside a device.
type extension struct{ node *Node }

func (extension) Name() string    { return "tsappliance" }
func (extension) Shutdown() error { return nil }

func (h extension) Init(host ipnext.Host) error {
	// Certificates stay in the state directory when tsnet's logs cannot.
	if file := h.node.file.Load(); file != nil {
		h.node.internals.Load().localBackend.SetVarRoot(file.dir)
	}
	host.Hooks().NewControlClient.Add(func(client controlclient.Client, _ ipn.LoginProfileView) func() {
		h.node.internals.Load().control.Store(&client)
		return func() { h.node.internals.Load().control.CompareAndSwap(&client, nil) }
	})
	h.node.internals.Load().localBackend.SetTCPHandlerForFunnelFlow(func(src netip.AddrPort, port uint16) func(net.Conn) {
		if h.node.hooks.Funnel == nil {
			return nil
		}
		return func(conn net.Conn) {
			if wrapped, ok := conn.(*ipn.FunnelConn); ok {
				conn = wrapped.Conn // the wrapper hides CloseWrite
			}
			h.node.hooks.Funnel(conn, src, port)
		}
	})
	return nil
}

// Unlike WhoIs, these three do not take tsnet's main lock, which is held while
// the state store is written.

func (inner *internals) peer(src netip.Addr) (tailcfg.NodeView, bool) {
	peer, ok := inner.localBackend.PeerForIP(src)
	return peer.Node, ok
}

func (inner *internals) user(id tailcfg.UserID) (tailcfg.UserProfileView, bool) {
	return inner.localBackend.UserProfile(id)
}

func (inner *internals) caps(src, dst netip.Addr) tailcfg.PeerCapMap {
	return inner.localBackend.PeerCapsForIP(src, dst)
}

// hearsControl is current, where tsnet's health warning waits eight minutes.
func (inner *internals) hearsControl() bool {
	return inner.localBackend.HealthTracker().GetInPollNetMap()
}

// pollAfresh ends the poll for the network map. The next one starts with all of it.
func (inner *internals) pollAfresh() {
	if client := inner.control.Load(); client != nil && inner.hearsControl() {
		(*client).SetPaused(true)
		(*client).SetPaused(false)
	}
}

// sendUpdate has tsnet repeat to control what it last said of this node, as it does
// whenever an endpoint changes. That is one small request, in order with its others.
func (inner *internals) sendUpdate() {
	if client := inner.control.Load(); client != nil && inner.hearsControl() {
		(*client).SetDiscoPublicKey(inner.localBackend.MagicConn().DiscoPublicKey())
	}
}

// pollWhileStopped fetches one network map, after which a stopped tsnet pauses again.
func (inner *internals) pollWhileStopped() {
	if client := inner.control.Load(); client != nil {
		(*client).SetPaused(false)
	}
}

func (inner *internals) health() *health.State {
	return inner.localBackend.HealthTracker().CurrentState()
}

// forgetLogsRequired clears a warning that tsnet would keep for good.
func (inner *internals) forgetLogsRequired() {
	inner.localBackend.HealthTracker().SetLocalLogConfigHealth(nil)
}

// standing is what tsnet knows of the node, and its status does not say.
type standing struct {
	// logsRequired is set while the tailnet has flow logs on, and this node uploads none.
	logsRequired bool
	// stopped is set from when tsnet stops itself for that, until it is started again.
	stopped bool
	// signCommand is set while tailnet lock shuts the node out, and lets it in.
	signCommand  string
	peerAPIPorts []uint16
	port         uint16
}

func (inner *internals) isStopped() bool { return !inner.localBackend.Prefs().WantRunning() }

// standing takes tsnet's main lock.
func (inner *internals) standing(addrs []netip.Addr) standing {
	s := standing{stopped: inner.isStopped(), port: inner.wireguardPort()}
	for _, addr := range addrs {
		if port, ok := inner.localBackend.GetPeerAPIPort(addr); ok {
			s.peerAPIPorts = append(s.peerAPIPorts, port)
		}
	}
	nm := inner.localBackend.NetMapNoPeers()
	if nm == nil || !nm.SelfNode.Valid() {
		return s
	}
	s.logsRequired = envknob.NoLogsNoSupport() && nm.HasCap(tailcfg.CapabilityDataPlaneAuditLogs)
	// tsnet checks its signature only if it could fetch and store the lock's authority.
	unsigned := nm.TKAEnabled && nm.HasCap(tailcfg.CapabilityTailnetLock) && nm.SelfNode.KeySignature().Len() == 0
	if unsigned || inner.localBackend.HealthTracker().TKAHealth() != nil { //nolint:staticcheck // the lock sets no newer kind of warning
		rotationKey := inner.localBackend.TailnetLockStatus().PublicKey
		s.signCommand = fmt.Sprintf("tailscale lock sign %s %s", nm.SelfNode.Key(), rotationKey.CLIString())
	}
	return s
}

// saysLogsRequired reports whether an error that tsnet announces is about flow logs, not the login.
func saysLogsRequired(message string) bool {
	return strings.Contains(message, "tailnet requires logging")
}

// self returns this node as control last described it.
func (inner *internals) self() tailcfg.NodeView {
	if nm := inner.localBackend.NetMapNoPeers(); nm != nil {
		return nm.SelfNode
	}
	return tailcfg.NodeView{}
}

// accessRules returns the packet filter as control wrote it. The map without peers has that of the last full update.
func (inner *internals) accessRules() (rules accessRules) {
	if nm := inner.localBackend.NetMapWithPeers(); nm != nil {
		return nm.PacketFilterRules
	}
	return rules
}

// onlinePeers leaves out the peers that control says are offline.
func (inner *internals) onlinePeers() []tailcfg.NodeView {
	return inner.localBackend.NodeBackend().AppendMatchingPeers(nil, func(peer tailcfg.NodeView) bool { return peer.Online().GetOr(true) })
}

// These start the lines that tsnet logs when a request to control fails.
const (
	pollFailed   = "Received error"
	updateFailed = "lite map update error"
)

// unknownNode matches an answer inside the encrypted session, which no proxy on the way can give.
var unknownNode = regexp.MustCompile(`initial fetch failed 4\d\d: .*node not found`)

// saysUnknown reports whether a line of tsnet's log is control's word that it does
// not know this node. tsnet only logs that, and tries again for ever.
func saysUnknown(failure, format string, args []any) bool {
	return strings.Contains(format, failure) && unknownNode.MatchString(fmt.Sprint(args...))
}

// DisableLogUpload stops every node in the process from sending logs to
// Tailscale. Call it before any of them starts.
func DisableLogUpload() {
	envknob.SetNoLogsNoSupport()
	logtail.Disable()
}

// environment caches what kind of host this is.
//
//go:linkname environment tailscale.com/hostinfo.envType
var environment atomic.Value

// keepCertificatesInStore makes tsnet put certificates in a store of ours, which
// it does only if it finds itself in a pod.
func keepCertificatesInStore() { environment.Store(hostinfo.Kubernetes) }

// renewWithAnyAccount stops tsnet from telling the authority which certificate an
// order replaces. That fails if another account ordered the first.
func renewWithAnyAccount() { envknob.Setenv("TS_DEBUG_ACME_FORCE_RENEWAL", "true") }

// cloud caches which cloud this is. Finding that out, and knowing it, both lead
// to requests for the metadata service, and there is no setting against them.
//
//go:linkname cloud tailscale.com/util/cloudenv.cloudAtomic
var cloud syncs.AtomicValue[cloudenv.Cloud]

// Isolate confines every node in the process to loopback: no logs, no port
// mapping, no cloud metadata, no certificate authority, and no need for a
// network. Call it before any of them starts.
func Isolate() { isolate() }

var isolate = sync.OnceFunc(func() {
	DisableLogUpload()
	envknob.Setenv("TS_DISABLE_PORTMAPPER", "true")
	envknob.Setenv("TS_ASSUME_NETWORK_UP_FOR_TEST", "true")
	envknob.Setenv("TS_DEBUG_ACME_DIRECTORY_URL", "https://127.0.0.1:1")
	cloud.Store("")
	netmon.RegisterInterfaceGetter(func() ([]netmon.Interface, error) {
		all, err := net.Interfaces()
		var loopback []netmon.Interface
		for _, i := range all {
			if i.Flags&net.FlagLoopback != 0 {
				loopback = append(loopback, netmon.Interface{Interface: &i})
			}
		}
		return loopback, err
	})
})
