package bench

import (
	"context"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const restartPort = 7

// restarter runs one kind of proxy in a pod, from the state that is there.
type restarter struct {
	title  string
	newPod func(*testing.B, *lab.Headscale) *lab.Pod
	start  func(b *testing.B, p *lab.Pod, h *lab.Headscale, isFirst bool) *lab.Process
}

var restarters = []restarter{
	{
		title:  "Ours",
		newPod: func(b *testing.B, h *lab.Headscale) *lab.Pod { return h.Pod(b, "tag:app") },
		start: func(b *testing.B, p *lab.Pod, _ *lab.Headscale, _ bool) *lab.Process {
			return p.Start(b, "--hostname=app", "--tcp=7=127.0.0.1:7").Process
		},
	},
	{
		title:  "Stock, in userspace",
		newPod: func(b *testing.B, h *lab.Headscale) *lab.Pod { return h.Lab().Pod(b).StockPod(b) },
		start: func(b *testing.B, p *lab.Pod, h *lab.Headscale, isFirst bool) *lab.Process {
			const socket = "--socket=" + lab.StateDir + "/tailscaled.sock"
			daemon := p.Exec(b, "tailscaled", "--no-logs-no-support", "--tun=userspace-networking", "--statedir", lab.StateDir, socket)
			if isFirst {
				key := h.AuthKey(b, "tag:app")
				p.Exec(b, "tailscale", socket, "up", "--login-server", h.URL(), "--hostname=app", "--auth-key", key).WantExit(b, 0)
			}
			return daemon
		},
	},
}

// BenchmarkRestart stops a proxy, and starts it from the same state in a pod with another address.
func BenchmarkRestart(b *testing.B) {
	if !matches(*onlyRows, "restart") {
		b.Skip("-rows does not match restart")
	}
	docsSection := findSection(b, "restart")
	out := newTable("One node, on headscale", "Longest time with no answer, s")
	for _, r := range restarters {
		b.Run(r.title, func(b *testing.B) { out.add(r.title, withRange(r.measure(b))) })
	}
	docsSection.publish(b, out.String())
}

func (r restarter) measure(b *testing.B) (silences []float64) {
	h := lab.NewHeadscale(b, appsApart)
	client := h.Client(b, "tag:member")
	pods := []*lab.Pod{r.newPod(b, h), r.newPod(b, h)}
	for _, p := range pods {
		p.ServeTCP(b, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), restartPort), func(conn net.Conn) { _, _ = conn.Write([]byte("x")) })
	}
	process := r.start(b, pods[0], h, true)
	calls := startCalls(b, client, netip.AddrPortFrom(client.Node4.Next(), restartPort)) // headscale counts up
	for round := range roundsOr(5) {
		calls.awaitAnswer(b)
		time.Sleep(8 * time.Second) // for a direct path, and for the node to have noted its client
		calls.takeSilence()
		process.Signal(b, syscall.SIGTERM)
		process.WantExit(b, 0)
		const file = lab.StateDir + "/tailscaled.state"
		from, to := pods[round%2], pods[1-round%2]
		state, err := os.ReadFile(from.Path(file))
		lab.Must(b, "read the state", err)
		lab.Must(b, "write the state", os.WriteFile(to.Path(file), state, 0o600))
		lab.Must(b, "give it to the pod", os.Chown(to.Path(file), lab.Nobody, lab.Nobody))
		process = r.start(b, to, h, false)
		calls.awaitAnswer(b)
		time.Sleep(3 * time.Second) // a client may drop its session once more
		silences = append(silences, calls.takeSilence().Seconds())
	}
	return silences
}

// calls opens a connection every 50 ms, and notes when one is answered.
type calls struct {
	mu       sync.Mutex
	answered time.Time
	silence  time.Duration
}

func startCalls(b *testing.B, client *lab.Client, to netip.AddrPort) *calls {
	c := &calls{answered: time.Now()}
	var running sync.WaitGroup
	b.Cleanup(running.Wait)
	call := func() {
		ctx, cancel := context.WithTimeout(b.Context(), 10*time.Second)
		defer cancel()
		conn, err := client.DialContext(ctx, "tcp", to.String())
		if err != nil {
			return
		}
		defer conn.Close()
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		if n, _ := conn.Read(make([]byte, 1)); n == 1 {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.silence, c.answered = max(c.silence, time.Since(c.answered)), time.Now()
		}
	}
	running.Go(func() {
		for retry.Sleep(b.Context(), 50*time.Millisecond, nil) {
			running.Go(call)
		}
	})
	return c
}

func (c *calls) awaitAnswer(b *testing.B) {
	since := time.Now()
	lab.WaitFor(b, "an answer", func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.answered.Before(since) {
			return os.ErrDeadlineExceeded
		}
		return nil
	})
}

func (c *calls) takeSilence() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	silence := c.silence
	c.silence = 0
	return silence
}
