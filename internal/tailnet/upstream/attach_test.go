package upstream

import (
	"context"
	"errors"
	"net/netip"
	"os/exec"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tailscale/wireguard-go/device"
	"github.com/tailscale/wireguard-go/tun"
	"github.com/tailscale/wireguard-go/tun/tuntest"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"tailscale.com/hostinfo"
	"tailscale.com/ipn/store/mem"
	"tailscale.com/net/packet"
	"tailscale.com/net/tstun"
	"tailscale.com/tsnet"
	"tailscale.com/types/ipproto"
	"tailscale.com/types/logger"
	"tailscale.com/util/cloudenv"
	"tailscale.com/wgengine/filter"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func awaitCondition(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until", what)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// channelDevice gives tsnet the packets that are sent on outbound.
type channelDevice struct {
	tun.Device
	outbound chan<- []byte
}

// startNode runs a tsnet named "pinned" on a tailnet of its own, and on a device that drops every packet.
func startNode(t *testing.T, hooks Hooks) (*extension, *tailnet.Tailnet) {
	Isolate()
	network, err := tailnet.Start(tailnet.Options{})
	must(t, err)
	t.Cleanup(func() { must(t, network.Close()) })
	hooks.Started = func(*Internals) {}
	if hooks.Attempt == nil {
		hooks.Attempt = func(Source) {}
	}
	if hooks.PollRefused == nil {
		hooks.PollRefused, hooks.UpdateRefused = func() {}, func() {}
	}
	server := &tsnet.Server{
		Dir: t.TempDir(), Store: new(mem.Store), Ephemeral: true, ControlURL: network.URL, Hostname: "pinned",
		Logf: logger.Discard, UserLogf: logger.Discard,
	}
	dev := tuntest.NewChannelTUN()
	go func() {
		for t.Context().Err() == nil {
			select {
			case <-dev.Inbound:
			case <-t.Context().Done():
			}
		}
	}()
	Attach(server, channelDevice{dev.TUN(), dev.Outbound}, "", hooks, zap.NewNop())
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	_, err = server.Up(ctx)
	must(t, err)
	t.Cleanup(func() { must(t, server.Close()) })
	return server.Tun.(*attachedDevice).ext, network
}

func TestEachPrivateFieldIsStillThere(t *testing.T) {
	t.Parallel()
	ext, _ := startNode(t, Hooks{})
	if ext.backend == nil {
		t.Fatal("tsnet did not call the extension")
	}
	if len(ext.missing) > 0 {
		t.Fatal("tsnet no longer has", ext.missing)
	}
	wrapper := ext.backend.Sys().Tun.Get()
	if len(ext.deviceBuffers(wrapper)) == 0 {
		t.Error("the device's buffers are not counted")
	}
	awaitCondition(t, "every reader has taken its buffers from the budget", func() bool {
		ext.buffers.mu.Lock()
		defer ext.buffers.mu.Unlock()
		return ext.buffers.made >= readerBuffers && ext.buffers.first == nil || runtime.GOOS != "linux"
	})
	if !reflect.ValueOf(wrapper).Elem().FieldByName("filterFlags").IsZero() {
		t.Error("the packet filter still prepares a log line for each packet")
	}
	if ext.control.Load() == nil {
		t.Error("the control client was not seen")
	}
	if self, found := ext.Named("pinned"); !found || self.Key() != ext.Self().Key() {
		t.Error("the table of names cannot be read")
	}
}

func TestAFieldThatHasGoneIsLogged(t *testing.T) {
	type inner struct{ count int }
	value := reflect.ValueOf(&struct{ set, unset *inner }{set: &inner{count: 7}})
	core, logs := observer.New(zap.WarnLevel)
	ext := &extension{log: zap.New(core)}
	if count := reach[int](ext, value, "set", "count"); count == nil || *count != 7 {
		t.Error("a field that is there is not found")
	}
	ext.logMissing()
	gone := []string{"gone", "gone.count", "set", "unset.count", "set.count.deeper"}
	for _, path := range gone {
		if reach[int](ext, value, strings.Split(path, ".")...) != nil {
			t.Errorf("%s is found", path)
		}
	}
	ext.logMissing()
	if got := logs.All(); len(got) != 1 || !got[0].Context[0].Equals(zap.Strings("missing", gone)) {
		t.Errorf("the log has %v", got)
	}
}

func TestAPeerReachesTheHooksAndTheCounters(t *testing.T) {
	t.Parallel()
	var routes atomic.Pointer[[]netip.Prefix]
	var attempt atomic.Pointer[Source]
	ext, network := startNode(t, Hooks{
		Routes:  func(now []netip.Prefix) { routes.Store(&now) },
		Attempt: func(from Source) { attempt.Store(&from) },
	})
	peer, err := network.Join(t.Context(), "peer")
	must(t, err)
	t.Cleanup(func() { must(t, peer.Close()) })
	described := network.Node("peer")
	awaitCondition(t, "the router is given a route to the peer", func() bool {
		now := routes.Load()
		return now != nil && slices.ContainsFunc(*now, described.Addresses[0].Overlaps)
	})

	awaitCondition(t, "the node has a relay", func() bool { return network.Node("pinned").HomeDERP != 0 })
	self, handshake := network.Node("pinned"), make([]byte, device.MessageInitiationSize)
	handshake[0] = device.MessageInitiationType
	awaitCondition(t, "a relayed handshake is reported and counted", func() bool {
		_, err := peer.Server.Sys().MagicSock.Get().SendDERPPacketTo(self.Key, self.HomeDERP, handshake)
		must(t, err)
		from, traffic := attempt.Load(), ext.Traffic()
		return from != nil && *from == Source{Peer: described.Key} && traffic.Received > 0 && traffic.Relayed > 0
	})
}

func TestControlsRefusalsAreReadFromTheLog(t *testing.T) {
	t.Parallel()
	var update, poll atomic.Bool
	ext, network := startNode(t, Hooks{
		UpdateRefused: func() { update.Store(true) }, PollRefused: func() { poll.Store(true) },
	})
	awaitCondition(t, "control is heard", ext.HearsControl)
	tailnet.NewAdmin(network).DeleteQuietly(network.Node("pinned").Key)
	ext.SendUpdate()
	awaitCondition(t, "the refused update is reported", update.Load)
	ext.PollAfresh()
	awaitCondition(t, "the refused poll is reported", poll.Load)
}

func TestOnlyControlsOwnAnswerMeansDeleted(t *testing.T) {
	for text, want := range map[string]bool{
		"PollNetMap: initial fetch failed 404: node not found":       true,
		"PollNetMap: initial fetch failed 400: node not found":       true,
		"PollNetMap: initial fetch failed 500: node not found":       false,
		"PollNetMap: initial fetch failed 404: 404 page not found":   false,
		"fetch control key: 404: the balancer's node not found page": false,
		"PollNetMap: dial tcp: connection refused":                   false,
	} {
		if got := saysUnknown(pollFailed, "Received error: %v", []any{errors.New(text)}); got != want {
			t.Errorf("%s: got %v", text, got)
		}
	}
}

func TestTheLinkedVariablesAreStillUpstreams(t *testing.T) {
	defer environment.Store(hostinfo.GetEnvType())
	KeepCertificatesInStore()
	if got := hostinfo.GetEnvType(); got != hostinfo.Kubernetes {
		t.Errorf("the host counts as %q, so certificates would not be kept in the store", got)
	}
	Isolate()
	defer cloud.Store("")
	cloud.Store("pinned")
	if got := cloudenv.Get(); got != "pinned" {
		t.Errorf("the cloud is %q, so Isolate would not keep tsnet from the metadata service", got)
	}
}

func TestUpstreamStillHasTheSettingsAndTextsThatWeUse(t *testing.T) {
	t.Parallel()
	dirs, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "tailscale.com", "github.com/tailscale/wireguard-go").Output()
	must(t, err)
	tailscale, wireguard, _ := strings.Cut(strings.TrimSpace(string(dirs)), "\n")
	for text, dir := range map[string]string{
		`"TS_DEBUG_ACME_FORCE_RENEWAL"`: tailscale + "/feature/acme",
		`"TS_DISABLE_PORTMAPPER"`:       tailscale + "/net/portmapper",
		"tailnet requires logging":      tailscale + "/ipn/ipnlocal",
		receiverStarts:                  wireguard + "/device",
	} {
		if err := exec.Command("grep", "-rqF", "--include=*.go", text, dir).Run(); err != nil {
			t.Errorf("%s does not have %s: %v", dir, text, err)
		}
	}
}

// tsnet parses packets into the same value again and again, and leaves the flags of the last TCP segment in it.
func TestADatagramAfterASYNStillReachesItsHook(t *testing.T) {
	ext := &extension{hooks: Hooks{TakeAnswer: func(exposure.Flow, []byte) bool { return true }}}
	wrapper := new(tstun.Wrapper)
	ext.watchInbound(wrapper)
	datagram := &packet.Parsed{IPProto: ipproto.UDP, TCPFlags: packet.TCPSyn}
	if got := wrapper.PreFilterPacketInboundFromWireGuard(datagram, wrapper); got != filter.DropSilently {
		t.Errorf("the answer is not taken: %v", got)
	}
}
