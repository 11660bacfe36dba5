package upstream

import (
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
	_ "unsafe" // for go:linkname

	"tailscale.com/envknob"
	"tailscale.com/hostinfo"
	"tailscale.com/ipn/ipnext"
	"tailscale.com/logtail"
	"tailscale.com/net/netmon"
	"tailscale.com/net/netns"
	"tailscale.com/syncs"
	"tailscale.com/types/logger"
	"tailscale.com/util/cloudenv"
)

func init() {
	// Marking sockets needs privilege, and is only of use beside kernel routes.
	netns.SetEnabled(false)
	// tsnet writes nothing to this directory. But unless it exists, tsnet makes
	// one somewhere, and panics on a read-only root.
	envknob.Setenv("TS_LOGS_DIR", "/")
	ipnext.RegisterExtension("tsappliance", newExtension)
}

// MarkSockets gives tsnet's own sockets the mark by which they get past the routes of the
// tailnet, as tailscaled's do. It needs CAP_NET_ADMIN. Call it before any node starts.
//
// Keys are minted through Go's default transport, before there is any exit node to go through.
func MarkSockets() {
	netns.SetEnabled(true)
	if transport, ok := http.DefaultTransport.(*http.Transport); ok {
		const timeout = 30 * time.Second
		dialer := net.Dialer{Timeout: timeout, Control: netns.Listener(logger.Discard, netmon.NewStatic()).Control}
		transport.DialContext = dialer.DialContext
	}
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

// KeepCertificatesInStore makes tsnet put certificates in a store of ours, which
// it does only if it finds itself in a pod.
func KeepCertificatesInStore() { environment.Store(hostinfo.Kubernetes) }

// RenewWithAnyAccount stops tsnet from telling the authority which certificate an
// order replaces. That fails if another account ordered the first.
func RenewWithAnyAccount() { envknob.Setenv("TS_DEBUG_ACME_FORCE_RENEWAL", "true") }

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

// unlinkedVariables names those that tsnet no longer reads. The linker makes a variable of ours in their place.
func unlinkedVariables() (names []string) {
	if inUse := hostinfo.GetEnvType(); environment.Load() != inUse {
		names = append(names, "hostinfo.envType")
	}
	if inUse := cloudenv.Get(); cloud.Load() != inUse {
		names = append(names, "cloudenv.cloudAtomic")
	}
	return names
}
