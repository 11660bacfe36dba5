package egress

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
)

const socksGreeting, socksWelcome = "\x05\x01\x00", "\x05\x00"

func socksName(name string, port uint16) string {
	return string(binary.BigEndian.AppendUint16(append([]byte{kindName, byte(len(name))}, name...), port))
}

func socksAddr(addr netip.AddrPort) string { return string(appendSOCKSAddr(nil, addr)) }

func socksConnect(target string) string { return socksGreeting + "\x05\x01\x00" + target }

func socksAnswer(code byte) string {
	return socksWelcome + string([]byte{5, code}) + "\x00\x01\x00\x00\x00\x00\x00\x00"
}

func httpConnect(target string) string {
	return fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n\r\n", target)
}

func TestATunnelCarriesEarlyDataAndAHalfClose(t *testing.T) {
	r := newRig(t)
	server, proxy := serve(t, shout), r.proxies()
	r.onPeer(80, server)
	const httpOK = "HTTP/1.1 200 OK\r\n\r\n"
	for name, c := range map[string]struct{ request, answer string }{
		"SOCKS5 to a name":             {socksConnect(socksName("db", 80)), socksAnswer(0)},
		"SOCKS5 to IPv4":               {socksConnect("\x01\x64\x40\x00\x02\x00\x50"), socksAnswer(0)},
		"SOCKS5 to IPv6":               {socksConnect(socksAddr(netip.AddrPortFrom(db6, 80))), socksAnswer(0)},
		"SOCKS5 to an address as text": {socksConnect(socksName(db6.String(), 80)), socksAnswer(0)},
		"SOCKS5 outside the tailnet":   {socksConnect(socksAddr(server)), socksAnswer(0)},
		"CONNECT to a name":            {httpConnect("db.tail.test:80"), httpOK},
		"CONNECT outside the tailnet":  {httpConnect(server.String()), httpOK},
	} {
		t.Run(name, func(t *testing.T) { wantText(t, call(t, proxy, c.request+"hello"), c.answer+"HELLO") })
	}
}

func TestATunnelPassesOnAReset(t *testing.T) {
	r := newRig(t)
	conn := connect(t, "tcp", r.proxies())
	server := serve(t, func(conn *net.TCPConn) {
		_, _ = conn.Read(make([]byte, 1))
		reset(conn)
	})
	send(t, conn, httpConnect(server.String())+"x")
	wantReset(t, conn)
}

func TestProxiesSayWhyTheyRefuse(t *testing.T) {
	r := newRig(t)
	proxy := r.proxies()
	closed := serve(t, shout)
	r.server.opts.Guard.Add(exposure.Socket{Protocol: exposure.TCP, Addr: closed})
	for name, c := range map[string]struct {
		host  string
		port  uint16
		socks byte
		http  int
	}{
		"access rules":           {"db", deniedPort, 2, http.StatusForbidden},
		"nobody listens":         {"db", closedPort, 5, http.StatusBadGateway},
		"a limit":                {"db", limitedPort, 1, http.StatusServiceUnavailable},
		"no such peer":           {"gone.tail.test", 80, 4, http.StatusBadGateway},
		"a socket of the node's": {closed.Addr().String(), closed.Port(), 2, http.StatusForbidden},
	} {
		t.Run(name, func(t *testing.T) {
			wantText(t, call(t, proxy, socksConnect(socksName(c.host, c.port))), socksAnswer(c.socks))
			answer := call(t, proxy, httpConnect(fmt.Sprint(c.host, ":", c.port)))
			if !strings.HasPrefix(answer, fmt.Sprint("HTTP/1.1 ", c.http)) {
				t.Errorf("want status %d, got\n%s", c.http, answer)
			}
		})
	}
}

func TestSOCKSRefusesWhatItLacks(t *testing.T) {
	proxy := newRig(t).proxies()
	wantText(t, call(t, proxy, "\x05\x01\x02"), "\x05\xff") // only a password is offered
	wantText(t, call(t, proxy, socksGreeting+"\x05\x02\x00"+socksName("db", 80)), socksAnswer(7))
	wantText(t, call(t, proxy, socksConnect("\x09")), socksAnswer(8))
}

func TestASocketSpeaksOnlyItsOwnProxy(t *testing.T) {
	r := newRig(t)
	r.onPeer(80, serve(t, shout))
	wantText(t, call(t, r.apply(socketFor(exposure.EgressHTTP, exposure.TCP)), socksGreeting), "")
	wantText(t, call(t, r.apply(socketFor(exposure.EgressSOCKS5, exposure.TCP)), httpConnect("db:80")), "")
}

func TestCallersBeyondTheLimitAreRefused(t *testing.T) {
	r := newRig(t)
	proxy := r.proxies()
	for range 10 {
		wantText(t, exchange(t, connect(t, "tcp", proxy), socksGreeting), socksWelcome)
	}
	if conn, err := net.Dial("tcp", proxy.String()); err == nil { // a reset may come before the dial returns
		defer conn.Close()
	}
	eventually(t, "it is refused", func() bool { return len(r.refused()) > 0 })
	if err := r.refused()[0]; !errors.Is(err, dial.ErrLimit) {
		t.Errorf("it is refused with %v", err)
	}
}

func TestTheHTTPProxyFetchesAURLForACallerThatHasHalfClosed(t *testing.T) {
	r := newRig(t)
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, r.Host, r.RequestURI, r.Header["Proxy-Authorization"], r.Header["X-Forwarded-For"])
	}))
	defer web.Close()
	r.onPeer(80, addrOf(web.Listener.Addr()))
	proxy := r.proxies()
	answer := call(t, proxy, "GET http://db/a?b;c HTTP/1.1\r\nHost: db\r\nProxy-Authorization: secret\r\n\r\n")
	response, err := http.ReadResponse(bufio.NewReader(strings.NewReader(answer)), nil)
	must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	must(t, err)
	wantText(t, string(body), "db/a?b;c[] []")
	if answer := call(t, proxy, "GET /a HTTP/1.1\r\nHost: db\r\n\r\n"); !strings.HasPrefix(answer, "HTTP/1.1 400") {
		t.Errorf("a request for the proxy itself got\n%s", answer)
	}
}

func TestSOCKSCarriesOneCallersDatagramsWhileItIsConnected(t *testing.T) {
	r := newRig(t)
	control := connect(t, "tcp", r.proxies())
	send(t, control, socksGreeting+"\x05\x03\x00"+socksName("0", 0))
	in := bufio.NewReader(control)
	head, err := readBytes(in, 5)
	must(t, err)
	wantText(t, string(head), socksWelcome+"\x05\x00\x00")
	bound, err := readSOCKSAddr(in)
	must(t, err)
	relay := netip.AddrPortFrom(bound.Host.Addr, bound.Port)

	const whole, fragment = "\x00\x00\x00", "\x00\x00\x01"
	conn, from := connect(t, "udp", relay), whole+socksAddr(netip.AddrPortFrom(db4, 53))
	wantText(t, exchange(t, conn, whole+socksName("db", 53)+"a"), from+"100.64.0.2:53 got a")
	send(t, connect(t, "udp", relay), whole+socksName("db", 53)+"from a stranger")
	send(t, conn, fragment+socksName("db", 53)+"a fragment")
	wantText(t, exchange(t, conn, whole+socksName("db", 53)+"b"), from+"100.64.0.2:53 got b")

	must(t, control.Close())
	eventually(t, "the session ends", func() bool { return r.openSessions() == 0 })
}
