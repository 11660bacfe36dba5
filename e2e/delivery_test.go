//go:build linux

package e2e

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// readerPause outlasts FIN-WAIT-2 and a keep-alive, which take a second each here, and
// then every grace that the appliance or TLS might give.
const readerPause = 8 * time.Second

// streamEnd is one end of a connection through the appliance, above any TLS.
type streamEnd struct {
	net.Conn
	socket *net.TCPConn
}

// deliverySite leads every kind of frontend to one listener.
type deliverySite struct {
	*webSite
	a  *lab.Appliance
	ln *net.TCPListener
}

func newDeliverySite(t *testing.T, e lab.Engine) *deliverySite {
	t.Helper()
	s := &deliverySite{webSite: newWebSiteOn(t, e, tailnet.Options{})}
	s.usePebble(t, longLife)
	for _, h := range []*lab.Host{s.client.Host, s.backend} {
		h.Sysctl(t, "ipv4/tcp_fin_timeout", "1")
		h.Sysctl(t, "ipv4/tcp_rmem", "4096 16384 16384") // so that the appliance holds what a reader has not taken
	}
	s.ln = s.backend.ListenTCP(t, 7100)
	s.writeServeConfig(t, fmt.Sprintf(`{
		"TCP": {
			"5000": {"TCPForward": %[1]q}, "443": {"TCPForward": %[1]q},
			"5001": {"TCPForward": %[1]q, "TerminateTLS": "${TS_CERT_DOMAIN}"}, "80": {"HTTP": true}
		},
		"Web": {"${TS_CERT_DOMAIN}:80": {"Handlers": {"/": {"Proxy": "http://%[1]s"}}}},
		"AllowFunnel": {"${TS_CERT_DOMAIN}:443": true}
	}`, at(s.backend.IPv4, 7100)))
	args := "TSAPPLIANCE_ARGS=--peer-timeout 2s"
	if e != lab.Userspace {
		args += " --engine kernel --firewall " + e.Firewall()
	}
	s.a = s.sidecar(t, useServeConfig, args)
	waitSettled(t, s.a)
	return s
}

// open returns both ends of a new connection of that kind, with any HTTP heads behind them.
// An HTTP body goes only one way, and an upload has size bytes.
func (s *deliverySite) open(t *testing.T, kind string, upload bool, size int) (client, server streamEnd) {
	t.Helper()
	var conn net.Conn
	if kind == "funnel" {
		lab.WaitFor(t, "Funnel to open", func() (err error) {
			conn, err = s.funnel(s.a)(t.Context(), "tcp", "")
			return err
		})
		t.Cleanup(func() { _ = conn.Close() }) // the test may have closed it
	} else {
		conn = s.client.Dial(t, "tcp", at(s.a.Node4, map[string]uint16{"relay": 5000, "tls": 5001, "upgrade": 80, "http": 80}[kind]))
	}
	client = streamEnd{conn, conn.(*net.TCPConn)}
	const upgrade = "Connection: Upgrade\r\nUpgrade: test\r\n\r\n"
	var request, answer string
	switch host := "Host: " + s.fqdn + "\r\n"; {
	case kind == "tls":
		secure := tls.Client(conn, &tls.Config{RootCAs: s.roots, ServerName: s.fqdn})
		lab.Must(t, "shake hands", secure.HandshakeContext(t.Context()))
		client.Conn = secure
	case kind == "upgrade":
		request, answer = "GET / HTTP/1.1\r\n"+host+upgrade, "HTTP/1.1 101 Switching Protocols\r\n"+upgrade
	case kind == "http" && upload:
		request = fmt.Sprintf("POST / HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n", host, size)
	case kind == "http":
		request, answer = "GET / HTTP/1.0\r\n"+host+"\r\n", "HTTP/1.0 200 OK\r\n\r\n"
	}
	_, err := io.WriteString(client, request)
	lab.Must(t, "send the request", err)
	accepted := lab.Accept(t, s.ln)
	server = streamEnd{accepted, accepted}
	if request != "" {
		skipHead(t, server)
	}
	if answer != "" {
		_, err := io.WriteString(server, answer)
		lab.Must(t, "answer", err)
		skipHead(t, client)
	}
	if kind != "http" {
		pass(t, server, client, "hello") // takes TLS's tickets too, which would turn a close into a reset
	}
	return client, server
}

func skipHead(t *testing.T, conn net.Conn) {
	t.Helper()
	var head []byte
	for next := make([]byte, 1); !bytes.HasSuffix(head, []byte("\r\n\r\n")); head = append(head, next[0]) {
		_, err := io.ReadFull(conn, next)
		lab.Must(t, "read on from "+string(head), err)
	}
}

func (s *deliverySite) openFor(t *testing.T, kind, direction string, size int) (sender, reader streamEnd) {
	t.Helper()
	client, server := s.open(t, kind, direction == "upload", size)
	if direction == "upload" {
		return client, server
	}
	return server, client
}

func waitAcknowledged(t *testing.T, conn *net.TCPConn) {
	t.Helper()
	raw, err := conn.SyscallConn()
	lab.Must(t, "reach the socket", err)
	lab.WaitFor(t, "the appliance to take all that was sent", func() (err error) {
		var queued int
		controlErr := raw.Control(func(fd uintptr) { queued, err = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
		if queued > 0 {
			return fmt.Errorf("%d bytes are left", queued)
		}
		return errors.Join(controlErr, err)
	})
}

var streamKinds = []string{"relay", "tls", "funnel", "upgrade", "http"}

func TestDelivery(t *testing.T) {
	runOn(t, []lab.Engine{lab.Userspace, lab.NFTables}, map[string]func(*testing.T, lab.Engine){
		"AllBeforeAFIN":    testAllBeforeAFINIsDelivered,
		"ResetStaysAReset": testResetStaysAReset,
	})
}

// delivery is what a sender has written before closing, and the end that has yet to read it.
type delivery struct {
	sent   []byte
	reader streamEnd
	// endless is set if only a length says where the data ends.
	endless bool
	closed  chan error
}

// A small transfer fits in the appliance, so the sender's socket is gone by the time that
// the reader wakes. A reader that talks is answered with a reset at once.
func (s *deliverySite) sendAndClose(t *testing.T, kind, direction, manner string) delivery {
	t.Helper()
	size := map[string]int{"small": 60_000, "talking": 60_000, "medium": 200_000, "large": 1_000_000}[manner]
	sender, reader := s.openFor(t, kind, direction, size)
	d := delivery{lab.Random(size), reader, kind == "http" && direction == "upload", make(chan error, 1)}
	if manner != "talking" {
		go func() {
			_, err := sender.Write(d.sent)
			d.closed <- errors.Join(err, sender.socket.Close())
		}()
		return d
	}
	_, err := sender.Write(d.sent)
	lab.Must(t, "send", errors.Join(err, sender.socket.CloseWrite()))
	waitAcknowledged(t, sender.socket)
	d.closed <- sender.socket.Close()
	return d
}

func testAllBeforeAFINIsDelivered(t *testing.T, e lab.Engine) {
	s := newDeliverySite(t, e)
	deliveries := map[string]delivery{}
	var talkers []streamEnd
	for _, kind := range streamKinds {
		for _, direction := range []string{"download", "upload"} {
			for _, manner := range []string{"small", "medium", "large", "talking"} {
				// The kernel engine's NAT holds no data, and HTTP has no talking out of turn.
				if manner == "talking" && (kind == "http" || kind == "relay" && e != lab.Userspace) {
					continue
				}
				d := s.sendAndClose(t, kind, direction, manner)
				deliveries[kind+"/"+direction+"/"+manner] = d
				if manner == "talking" {
					talkers = append(talkers, d.reader)
				}
			}
		}
	}
	const remarks = 8
	for range remarks {
		for _, reader := range talkers {
			_, _ = io.WriteString(reader, "still here") // it may be told that nobody listens
		}
		time.Sleep(readerPause / remarks)
	}
	for name, d := range deliveries {
		t.Run(name, func(t *testing.T) {
			lab.Must(t, "set a deadline", d.reader.SetDeadline(time.Now().Add(lab.Patience)))
			got := make([]byte, len(d.sent))
			if n, err := io.ReadFull(d.reader, got); err != nil || !bytes.Equal(got, d.sent) {
				t.Fatalf("read %d of %d bytes, %v", n, len(d.sent), err)
			}
			lab.Must(t, "send and close", <-d.closed)
			if !d.endless {
				wantReadError(t, d.reader, io.EOF)
			}
		})
	}
}

func testResetStaysAReset(t *testing.T, e lab.Engine) {
	s := newDeliverySite(t, e)
	for _, kind := range streamKinds {
		for _, direction := range []string{"download", "upload"} {
			// tsnet's stack cannot be made to send a reset, and an upload's length shows that it is short.
			if kind == "funnel" && direction == "download" || kind == "http" && direction == "upload" {
				continue
			}
			t.Run(kind+"/"+direction, func(t *testing.T) {
				sender, reader := s.openFor(t, kind, direction, 0)
				pass(t, sender, reader, "the first half")
				lab.Must(t, "reset", errors.Join(sender.socket.SetLinger(0), sender.socket.Close()))
				wantReadError(t, reader, syscall.ECONNRESET)
			})
			if kind != "http" {
				t.Run(kind+"/"+direction+"/during a write", func(t *testing.T) { s.resetDuringAWrite(t, kind, direction) })
			}
		}
	}
}

// A stack reports a reset once, to the appliance's write or to its read, whichever wakes first.
func (s *deliverySite) resetDuringAWrite(t *testing.T, kind, direction string) {
	for range 5 {
		sender, reader := s.openFor(t, kind, direction, 0)
		var err error
		for chunk := make([]byte, 64<<10); err == nil; {
			lab.Must(t, "set a deadline", reader.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
			_, err = reader.Write(chunk)
		}
		lab.Must(t, "reset", errors.Join(sender.socket.SetLinger(0), sender.socket.Close()))
		wantReadError(t, reader, syscall.ECONNRESET)
	}
}
