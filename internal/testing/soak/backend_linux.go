package soak

import (
	"encoding/binary"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// WebPort is where a Backend speaks HTTP.
const WebPort = 8080

// Backend sends back what it gets. To a datagram it adds the port that it came from.
type Backend struct {
	*lab.Host
	echoPort uint16

	wg sync.WaitGroup
	// hang is locked while the backend hangs.
	hang sync.RWMutex

	mu      sync.Mutex
	sockets map[io.Closer]struct{} // nil while it is down
}

// NewBackend returns a backend that has not started. echoPort is for both TCP and UDP.
func NewBackend(t *testing.T, h *lab.Host, echoPort uint16) *Backend {
	b := &Backend{Host: h, echoPort: echoPort}
	t.Cleanup(b.Kill)
	return b
}

// Start listens on every address of the host.
func (b *Backend) Start(t *testing.T) {
	t.Helper()
	echo, udp, web := b.ListenTCP(t, b.echoPort), b.ListenUDP(t, b.echoPort), b.ListenTCP(t, WebPort)
	server := &http.Server{Handler: http.HandlerFunc(b.echoBody), ReadHeaderTimeout: time.Hour, ErrorLog: log.New(io.Discard, "", 0), Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sockets = map[io.Closer]struct{}{echo: {}, udp: {}, web: {}, server: {}}
	b.wg.Go(func() { _ = server.Serve(web) }) // ends with Kill
	b.wg.Go(func() { b.echoDatagrams(udp) })
	b.wg.Go(func() {
		for conn, err := echo.AcceptTCP(); err == nil; conn, err = echo.AcceptTCP() {
			b.wg.Go(func() { b.echoStream(conn) })
		}
	})
}

// Kill closes every socket, whatever it was doing.
func (b *Backend) Kill() {
	b.mu.Lock()
	for socket := range b.sockets {
		_ = socket.Close() // the clients report what matters
	}
	b.sockets = nil
	b.mu.Unlock()
	b.wg.Wait()
}

// Hang stops the answers while during runs. The host still accepts connections.
func (b *Backend) Hang(during func()) {
	b.hang.Lock()
	defer b.hang.Unlock()
	during()
}

// awake waits out a hang.
func (b *Backend) awake() {
	b.hang.RLock()
	defer b.hang.RUnlock()
}

func (b *Backend) track(conn io.Closer, open bool) (up bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if delete(b.sockets, conn); open && b.sockets != nil {
		b.sockets[conn] = struct{}{}
	}
	return b.sockets != nil
}

func (b *Backend) echoStream(conn *net.TCPConn) {
	defer conn.Close()
	defer b.track(conn, false)
	buf := make([]byte, 16<<10)
	for up := b.track(conn, true); up; {
		n, err := conn.Read(buf)
		if b.awake(); err == nil {
			_, err = conn.Write(buf[:n])
		}
		up = err == nil
	}
}

func (b *Backend) echoDatagrams(conn *net.UDPConn) {
	for buf := make([]byte, 1<<16); ; {
		n, from, err := conn.ReadFromUDPAddrPort(buf)
		if err != nil {
			return
		}
		b.awake()
		_, _ = conn.WriteToUDPAddrPort(binary.BigEndian.AppendUint16(buf[:n], from.Port()), from) // the sender asks again
	}
}

func (b *Backend) echoBody(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if b.awake(); err != nil {
		panic(http.ErrAbortHandler)
	}
	_, _ = w.Write(body) // the client notices
}
