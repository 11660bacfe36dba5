// Package upstream holds every reach into the parts of tsnet that it does not offer: private fields, linked
// variables, settings of the whole process, and texts that are matched. Each has a test, which must pass when
// tailscale.com is upgraded. What a node does with them is left to package node. It leaves no goroutines running.
package upstream

import (
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"unsafe"

	"github.com/tailscale/wireguard-go/tun"
	"go.uber.org/zap"
	"tailscale.com/control/controlclient"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnext"
	"tailscale.com/ipn/ipnlocal"
	"tailscale.com/tailcfg"
	"tailscale.com/tsnet"
	"tailscale.com/types/key"
	"tailscale.com/types/logger"
	"tailscale.com/wgengine/router"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Hooks are how tsnet's insides call a node. Those up to UpdateRefused must be set. None but Funnel may block.
type Hooks struct {
	// Started is called inside tsnet's start-up, before any peer can send a packet.
	Started func(*Internals)
	// Attempt is told of each handshake that a relay brings, and each connection that the access rules refuse.
	Attempt func(Source)
	// PollRefused and UpdateRefused are called when control answers that it does not know the node.
	// tsnet may hold its main lock.
	PollRefused, UpdateRefused func()
	// Described is given the disco key with which each of control's maps describes the node, and
	// this process's own. tsnet holds its main lock.
	Described func(shown, own key.DiscoPublic)
	// WithholdsPongs reports whether probes of direct paths are to go unanswered. It must not stay true for long.
	WithholdsPongs func() bool
	// Funnel takes over a connection from the internet client at src.
	Funnel func(conn net.Conn, src netip.AddrPort, port uint16)
	// Denied takes a peer's word that its access rules have dropped a TCP flow. TakeAnswer is offered
	// each datagram before ours are applied. They are set together.
	Denied     func(exposure.Flow)
	TakeAnswer func(flow exposure.Flow, packet []byte) bool
	// Routes is given those that lead to peers, under tsnet's main lock.
	Routes func([]netip.Prefix)
}

// Source is a peer that starts a WireGuard session, or an address that the access rules refuse.
type Source struct {
	Peer key.NodePublic
	Addr netip.Addr
}

// Attach makes a server that has not started run on dev, and call hooks. Its Logf must be set. It keeps
// certificates in stateDir, unless that is empty. A reach that no longer works is logged when the server starts.
func Attach(server *tsnet.Server, dev tun.Device, stateDir string, hooks Hooks, log *zap.Logger) {
	ext := &extension{hooks: hooks, stateDir: stateDir, log: log, budgeted: make(chan struct{})}
	server.Tun = &attachedDevice{dev, ext}
	if kernel, ok := dev.(tun.GRODevice); ok {
		server.Tun = &attachedTUN{kernel, ext}
	}
	logf := server.Logf
	server.Logf = func(format string, args ...any) {
		ext.readLog(format, args)
		logf(format, args...)
	}
}

// attachedDevice lets newExtension tell which extension a tsnet belongs to.
type attachedDevice struct {
	tun.Device
	ext *extension
}

// attachedTUN also passes on tsnet's wish to turn offloads off.
type attachedTUN struct {
	tun.GRODevice
	ext *extension
}

// extension ties one tsnet to its Hooks.
type extension struct {
	Internals
	hooks    Hooks
	stateDir string
	log      *zap.Logger
	budgeted chan struct{} // closed once WireGuard's readers may take their buffers
	staging  *staging
	pongs    *pongGate
	// missing names the reaches that found nothing.
	missing []string
}

// newExtension runs inside tsnet's start-up, before any peer can send a packet. That
// is the only moment at which tsnet's hooks can be set without a data race.
func newExtension(_ logger.Logf, safe ipnext.SafeBackend) (ipnext.Extension, error) {
	conn, wrapper := safe.Sys().MagicSock.Get(), safe.Sys().Tun.Get()
	// This is for every tsnet in the process, and none starts without it.
	if err := guardAgainstWeakKeys(conn); err != nil {
		return nil, err
	}
	var ext *extension
	switch dev := wrapper.Unwrap().(type) {
	case *attachedDevice:
		ext = dev.ext
	case *attachedTUN:
		ext = dev.ext
	default:
		return nil, ipnext.SkipExtension
	}
	ext.backend, ext.missing = safe.(*ipnlocal.LocalBackend), unlinkedVariables()
	engine := reflect.ValueOf(safe.Sys().Engine.Get())
	ext.muteFilterLog(wrapper)
	ext.bypassNetstack(wrapper)
	ext.watchInbound(wrapper)
	ext.watchHandshakes(conn)
	ext.findCounters(conn)
	ext.readRoutes(engine)
	ext.budgetBuffers(engine, wrapper)
	ext.boundStaging(engine)
	ext.findSessions(engine)
	ext.findDisco(conn)
	ext.gatePongs(conn)
	ext.adoptFirstBatch(wrapper)
	ext.logMissing()
	ext.hooks.Started(&ext.Internals)
	return ext, nil
}

// reach returns the private field at the end of path. If that has gone or has
// another type, it notes the path as missing and returns nil.
func reach[T any](ext *extension, value reflect.Value, path ...string) *T {
	for _, name := range path {
		value = reflect.Indirect(value)
		if value.Kind() != reflect.Struct {
			value = reflect.Value{}
			break
		}
		value = value.FieldByName(name)
	}
	if !value.IsValid() || value.Type() != reflect.TypeFor[T]() {
		ext.missing = append(ext.missing, strings.Join(path, "."))
		return nil
	}
	return (*T)(value.Addr().UnsafePointer())
}

// offsetOf is reach for a field of every value of a type. Its result is for fieldAt.
func offsetOf[Struct, Field any](ext *extension, path ...string) (offset uintptr) {
	within := reflect.TypeFor[Struct]()
	for _, name := range path {
		var field reflect.StructField
		if within != nil && within.Kind() == reflect.Struct {
			field, _ = within.FieldByName(name)
		}
		if len(field.Index) != 1 {
			field = reflect.StructField{}
		}
		within, offset = field.Type, offset+field.Offset
	}
	if within != reflect.TypeFor[Field]() {
		ext.missing = append(ext.missing, reflect.TypeFor[Struct]().String()+"."+strings.Join(path, "."))
	}
	return offset
}

func fieldAt[Field, Struct any](value *Struct, offset uintptr) *Field {
	return (*Field)(unsafe.Add(unsafe.Pointer(value), offset))
}

func (ext *extension) logMissing() {
	if len(ext.missing) > 0 {
		ext.log.Warn("this build's tailscale.com is not as expected, so parts of the node do not work; "+
			"build with the version in go.mod", zap.Strings("missing", ext.missing))
	}
}

func (*extension) Name() string { return "tsappliance" }

func (ext *extension) Shutdown() error {
	ext.staging.close()
	return nil
}

// Init follows tsnet's control clients. It is also the first call after
// tsnet has set its own Funnel handler, which cannot work beside a device.
func (ext *extension) Init(host ipnext.Host) error {
	// Certificates stay in the state directory when tsnet's logs cannot.
	if ext.stateDir != "" {
		ext.backend.SetVarRoot(ext.stateDir)
	}
	host.Hooks().NewControlClient.Add(func(client controlclient.Client, _ ipn.LoginProfileView) func() {
		ext.control.Store(&client)
		return func() { ext.control.CompareAndSwap(&client, nil) }
	})
	host.Hooks().OnSelfChange.Add(func(self tailcfg.NodeView) {
		// tsnet loads a map from its cache before it has a control client.
		if ext.hooks.Described != nil && self.Valid() && ext.control.Load() != nil {
			ext.hooks.Described(self.DiscoKey(), ext.DiscoKey())
		}
	})
	host.Hooks().MutateNotifyLocked.Add(func(notify *ipn.Notify) {
		ext.pongs.shutIfWithheld() // each network map resets the gate's switch
		if len(notify.PeersChanged)+len(notify.PeersRemoved)+len(notify.PeerChangedPatch) > 0 {
			ext.peerNews.Add(1)
		}
	})
	ext.backend.SetTCPHandlerForFunnelFlow(func(src netip.AddrPort, port uint16) func(net.Conn) {
		if ext.hooks.Funnel == nil {
			return nil
		}
		return func(conn net.Conn) {
			if wrapped, ok := conn.(*ipn.FunnelConn); ok {
				conn = wrapped.Conn // the wrapper hides CloseWrite
			}
			ext.hooks.Funnel(conn, src, port)
		}
	})
	return nil
}

// routeReader stands in for the router that would set up the host, of which tsnet has none.
type routeReader func([]netip.Prefix)

func (routeReader) Up() error    { return nil }
func (routeReader) Close() error { return nil }

func (read routeReader) Set(config *router.Config) error {
	var routes []netip.Prefix
	if config != nil {
		routes = slices.Clone(config.Routes)
	}
	read(routes)
	return nil
}

func (ext *extension) readRoutes(engine reflect.Value) {
	if field := reach[router.Router](ext, engine, "router"); field != nil && ext.hooks.Routes != nil {
		*field = routeReader(ext.hooks.Routes)
	}
}
