package node

import (
	"context"
	"os/exec"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/tailscale/wireguard-go/tun/tuntest"
	"go.uber.org/zap"
	"tailscale.com/hostinfo"
	"tailscale.com/util/cloudenv"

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

// startNode runs a node on a tailnet of its own.
func startNode(t *testing.T) (*Node, *tailnet.Tailnet) {
	Isolate()
	network, err := tailnet.Start(tailnet.Options{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := network.Close(); err != nil {
			t.Error(err)
		}
	})
	return joinNode(t, network, "pinned"), network
}

// joinNode runs a node on a device that drops every packet.
func joinNode(t *testing.T, network *tailnet.Tailnet, hostname string) *Node {
	n := New(Config{ControlURL: network.URL, StateDir: t.TempDir()}, zap.NewNop(), Hooks{Changed: func() {}})
	n.Advertise(Adverts{Hostname: hostname})
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan error)
	device := tuntest.NewChannelTUN()
	go func() { done <- n.Run(ctx, device.TUN()) }()
	go func() {
		for {
			select {
			case <-device.Inbound:
			case <-ctx.Done():
				return
			}
		}
	}()
	t.Cleanup(func() {
		stop()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	awaitCondition(t, "the node has joined", func() bool { return len(n.State().Grants.Addrs) > 0 })
	return n
}

func TestEachReachIntoTsnetStillWorks(t *testing.T) {
	n, network := startNode(t)
	inner := n.internals.Load()
	if inner == nil {
		t.Fatal("tsnet did not call the extension")
	}
	system := inner.localBackend.Sys()
	if inner.buffers == nil || len(deviceBuffersOf(system.Tun.Get())) == 0 {
		t.Fatal("WireGuard's buffers are not under the budget")
	}
	awaitCondition(t, "every reader of the network has taken its buffers from the budget", func() bool {
		inner.buffers.mu.Lock()
		defer inner.buffers.mu.Unlock()
		return inner.buffers.made >= readerBuffers-bufferBatch || runtime.GOOS != "linux"
	})
	if flags := reflect.ValueOf(system.Tun.Get()).Elem().FieldByName("filterFlags"); !flags.IsValid() || !flags.IsZero() {
		t.Error("the packet filter still prepares a log line for each packet")
	}
	for _, path := range countedPaths {
		if inner.byteCounter("inbound", path) == nil || inner.byteCounter("outbound", path) == nil {
			t.Errorf("the bytes over %s are not counted", path)
		}
	}
	if inner.control.Load() == nil {
		t.Error("the control client was not seen")
	}
	awaitCondition(t, "control is heard", inner.hearsControl)
	if ports := n.State().Grants.PeerAPIPorts; len(ports) == 0 || !inner.self().Valid() {
		t.Errorf("the node does not know itself, or its peer API: %v", ports)
	}

	// Only a refused update and a refused poll show this, and tsnet only logs them.
	tailnet.NewAdmin(network).DeleteQuietly(network.Node("pinned").Key)
	first := inner.control.Load()
	inner.sendUpdate()
	awaitCondition(t, "the deletion is noticed", func() bool { return n.latest().deleted || inner.control.Load() != first })
}

func TestTheLinkedVariablesAreStillUpstreams(t *testing.T) {
	defer environment.Store(hostinfo.GetEnvType())
	keepCertificatesInStore()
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

func TestUpstreamStillReadsTheSettingsThatWeMake(t *testing.T) {
	for pkg, setting := range map[string]string{"feature/acme": "TS_DEBUG_ACME_FORCE_RENEWAL", "net/portmapper": "TS_DISABLE_PORTMAPPER"} {
		dir, err := exec.Command("go", "list", "-f", "{{.Dir}}", "tailscale.com/"+pkg).Output()
		if err == nil {
			err = exec.Command("grep", "-rq", "--include=*.go", `"`+setting+`"`, strings.TrimSpace(string(dir))).Run()
		}
		if err != nil {
			t.Errorf("%s does not read %s: %v", pkg, setting, err)
		}
	}
}
