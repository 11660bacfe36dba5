package dataplane

import (
	"bytes"
	"errors"
	"io"
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/packets"
)

// outlastGrace lets any timer fire that would cut a stream short. No event shows that none has been set.
func outlastGrace() { time.Sleep(backend.ResetGrace + backend.ResetGrace/4) }

func TestADownloadOutlivesItsClosedBackend(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"the backend resets", "the client writes"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			w := newWire(t)
			client, server := w.connect()
			w.setDrop(func(p packets.IP) bool { return len(p.Data) > 100 })
			payload := randomBytes(20000)
			_, err := server.Write(payload)
			must(t, errors.Join(err, server.CloseWrite()))
			h := w.sendHalf(client)
			eventually(t, "the relay has the FIN", func() bool {
				h.mu.Lock()
				defer h.mu.Unlock()
				return h.closed
			})
			if how == "the backend resets" {
				reset(server)
			} else {
				must(t, server.Close())
				for range 3 {
					_, err = client.Write([]byte("ping"))
					must(t, err)
					time.Sleep(backend.ResetGrace / 20) // so that each is a write of its own
				}
			}
			outlastGrace()
			w.drop.Store(nil)
			if got, err := io.ReadAll(client); err != nil || !bytes.Equal(got, payload) {
				t.Errorf("%d of %d bytes arrived: %v", len(got), len(payload), err)
			}
			eventually(t, "the flow ends", func() bool { return w.openFlows() == 0 })
		})
	}
}

func TestAnUploadOutlivesItsClosedClient(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux shows a socket's send queue")
	}
	t.Parallel()
	for _, how := range []string{"the client resets", "the client falls silent", "the backend writes first"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			w := newWire(t, func(l *Limits) { l.PeerTimeout = MinPeerTimeout })
			client, server := w.connect()
			h := w.sendHalf(client)
			payload := w.fillUpload(client)
			must(t, client.CloseWrite())
			eventually(t, "the FIN is acknowledged", func() bool { return tcp.EndpointState(client.ep.State()) == tcp.StateFinWait2 })
			if how == "the client falls silent" {
				w.setDrop(func(packets.IP) bool { return true })
			} else {
				client.ep.Abort()
			}
			<-h.gone
			outlastGrace()
			if how == "the backend writes first" {
				_, err := server.Write(randomBytes(16 << 20))
				must(t, err)
			}
			if got, err := io.ReadAll(server); err != nil || !bytes.Equal(got, payload) {
				t.Errorf("%d of %d bytes arrived: %v", len(got), len(payload), err)
			}
			eventually(t, "the flow ends", func() bool { return w.openFlows() == 0 })
		})
	}
}

func TestALostWindowUpdateIsAskedForAgain(t *testing.T) {
	w := newWire(t)
	client, server := w.connect()
	var closed, lost atomic.Bool
	w.setDrop(func(p packets.IP) bool {
		if tupleIn(&p).src.Addr() != client4 {
			return false
		}
		if p.TCP().WindowSize() == 0 {
			closed.Store(true)
			return false
		}
		return closed.Load() && !lost.Swap(true)
	})
	payload := randomBytes(8 << 20)
	go func() { _, _ = server.Write(payload) }()
	eventually(t, "the window closes", closed.Load)
	got := make([]byte, len(payload))
	if _, err := io.ReadFull(client, got); err != nil || !bytes.Equal(got, payload) || !lost.Load() {
		t.Errorf("with an update lost (%t), the download ended with %v", lost.Load(), err)
	}
}

func TestABackendThatNeverReadsIsGivenUp(t *testing.T) {
	w := newWire(t)
	client, server := w.connect()
	w.fillUpload(client)
	must(t, client.CloseWrite())
	eventually(t, "the FIN is acknowledged", func() bool { return tcp.EndpointState(client.ep.State()) == tcp.StateFinWait2 })
	client.ep.Abort()
	var err error
	for chunk := make([]byte, 1<<20); err == nil; {
		_, err = server.Write(chunk)
	}
	if os.IsTimeout(err) {
		t.Errorf("the backend got %v", err)
	}
}
