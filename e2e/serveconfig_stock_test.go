//go:build linux

package e2e

import (
	"bufio"
	"cmp"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/pires/go-proxyproto"
	"tailscale.com/ipn"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// contender is a node that serves the shared config.
type contender struct {
	*lab.Appliance
	site *webSite
	name string
}

// neutral takes the node's own names out of text.
func (c contender) neutral(text string) string {
	return strings.NewReplacer(c.name+"."+tailnet.Domain, "NODE", c.name, "SHORT", c.Node4.String(), "ADDR", c.site.client.Node4.String(), "CLIENT").Replace(text)
}

func (c contender) own(text string) string {
	return strings.NewReplacer("NODE", c.name+"."+tailnet.Domain, "SHORT", c.name, "ADDR", c.Node4.String()).Replace(text)
}

func TestServeConfigAgreesWithStock(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	s.Tailnet.Control.SetGlobalAppCaps(tailcfg.PeerCapMap{"example.com/cap/app": {`{"role":"admin"}`}, "example.com/cap/other": {`{}`}})
	ours, stock := s.startContenders(t)

	for _, row := range sharedRequests {
		urls := map[string]string{row.url: http1}
		if strings.HasPrefix(row.url, "/") {
			urls = map[string]string{"http://NODE" + row.url: http1, "https://NODE" + row.url: http2}
		}
		for url, proto := range urls {
			got, gotDetail := ours.fetch(t, url, proto)
			theirs, theirDetail := stock.fetch(t, url, proto)
			if got != row.want || theirs != cmp.Or(row.stock, row.want) {
				t.Errorf("%s: we answer %q, want %q; stock answers %q, want %q", url, got, row.want, theirs, cmp.Or(row.stock, row.want))
			} else if row.stock == "" && gotDetail != theirDetail {
				t.Errorf("%s:\n   we: %s\nstock: %s", url, gotDetail, theirDetail)
			}
		}
	}
	for _, row := range sharedStreams {
		got, theirs := ours.converse(t, row), stock.converse(t, row)
		if got != row.want || theirs != cmp.Or(row.stock, row.want) {
			t.Errorf("port %d: we answer %q, want %q; stock answers %q, want %q", row.port, got, row.want, theirs, cmp.Or(row.stock, row.want))
		}
	}
}

// startContenders runs both in one pod, so that they have the very same backends.
func (s *webSite) startContenders(t *testing.T) (ours, stock contender) {
	t.Helper()
	app := serveWebApp(t, s.pod.Host)
	trusted := serveTLS(t, s.pod.Host, 8443, app)
	serveTLS(t, s.pod.Host, 8444, app)
	s.pod.ServeTCP(t, everywhere(streamPort), describeStream)
	s.pod.ServeTCP(t, everywhere(streamPort+1), func(conn net.Conn) {
		if all, err := io.ReadAll(conn); err == nil {
			say("at the end: " + string(all))(conn)
		}
	})

	stockPod, pebble := s.pod.StockPod(t), s.usePebble(t, longLife)
	pebble.Serve(t, stockPod)
	roots, err := os.ReadFile(s.pod.Path("/pebble.pem"))
	lab.Must(t, "read the pod's roots", err)
	for _, pod := range []*lab.Pod{s.pod, stockPod} {
		pod.WriteFile(t, "/pebble.pem", string(roots)+string(trusted.PEM()))
		for name, text := range sharedFiles {
			pod.WriteFile(t, name, text)
			lab.Must(t, "date "+name, os.Chtimes(pod.Path(name), time.Time{}, time.Unix(1e9, 0)))
		}
	}

	s.writeServeConfig(t, sharedConfig)
	ours = contender{s.sidecar(t, useServeConfig), s, s.pod.Name}
	node, api := s.StockSidecar(t, stockPod, "--hostname", "theirs")
	stock = contender{node, s, "theirs"}
	config := new(ipn.ServeConfig)
	lab.Must(t, "read the config as containerboot does", json.Unmarshal([]byte(strings.ReplaceAll(sharedConfig, exposure.NodeName, stock.own("NODE"))), config))
	lab.Must(t, "give stock the config", api.SetServeConfig(t.Context(), config))
	s.client.Reach(t, node)
	waitSettled(t, ours.Appliance)
	return ours, stock
}

// serveTLS returns the authority of the backend's certificate.
func serveTLS(t *testing.T, h *lab.Host, port uint16, handler http.Handler) *pki.Authority {
	t.Helper()
	ca, err := pki.NewAuthority(fmt.Sprint("backend ", port))
	lab.Must(t, "make an authority", err)
	cert, err := ca.Issue(time.Now().Add(longLife), "localhost")
	lab.Must(t, "issue a certificate", err)
	server := &httptest.Server{
		Listener: h.ListenTCP(t, port), TLS: &tls.Config{Certificates: []tls.Certificate{cert.TLS}},
		Config: &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0)}, // some handshakes are meant to fail
	}
	server.StartTLS()
	t.Cleanup(server.Close)
	return ca
}

// fetch returns the answer as the table spells it, and all else that must agree.
func (c contender) fetch(t *testing.T, address, proto string) (summary, detail string) {
	t.Helper()
	b := c.site.browser(t, c.Appliance, proto)
	defer b.client.CloseIdleConnections()
	for _, name := range []string{"Tailscale-User-Login", "Tailscale-Funnel-Request", "Tailscale-App-Capabilities", "X-Forwarded-For", "Forwarded", "X-Other"} {
		b.header.Set(name, "from the client")
	}
	req := b.request(t, http.MethodGet, c.own(address), nil)
	got, err := b.try(req)
	lab.Must(t, "get "+req.URL.String(), err)
	var backend seen
	switch {
	case got.code >= http.StatusBadRequest: // each has its own words
		return fmt.Sprint(got.code), ""
	case got.header.Get("Location") != "":
		to, err := url.Parse(got.header.Get("Location"))
		lab.Must(t, "read the Location", err)
		if to.Host == "" {
			to = (&url.URL{Path: req.URL.Path}).ResolveReference(to)
		}
		return c.neutral(fmt.Sprint(got.code, " ", to)), ""
	case json.Unmarshal(got.body, &backend) == nil:
		for _, name := range []string{"Tailscale-Node-Name", "X-Real-Ip", "X-Forwarded-Port", "X-Forwarded-Scheme", "X-Scheme", "X-Request-Id"} { // only we send these
			backend.Header.Del(name)
		}
		backend.Header.Set("X-Forwarded-Proto", cmp.Or(backend.Header.Get("X-Forwarded-Proto"), "http")) // stock leaves that one out
		summary, detail = "backend "+backend.Target, fmt.Sprint(backend)
	default:
		summary, detail = c.neutral(fmt.Sprint(got.code, " ", string(got.body))), got.header.Get("Last-Modified")
		if strings.Contains(summary, "<pre>") {
			summary, detail = "listing", summary
		}
	}
	return summary, c.neutral(fmt.Sprint(got.proto, " ", got.header["Content-Type"], " ", detail))
}

const streamPort = 7000

// describeStream answers one line with the PROXY header that came before it.
func describeStream(conn net.Conn) {
	stream, text := bufio.NewReader(conn), "bare"
	if header, err := proxyproto.Read(stream); err == nil {
		source, _, _ := header.IPs()
		text = fmt.Sprintf("v%d from %s to %s", header.Version, source, header.DestinationAddr)
	}
	if line, err := stream.ReadString('\n'); err == nil {
		say(text + ": " + line)(conn)
	}
}

// sendLine returns all that comes back, without the line's end.
func sendLine(conn net.Conn, halfClose bool) (string, error) {
	_, err := io.WriteString(conn, "hello\n")
	if halfClose {
		err = errors.Join(err, conn.(interface{ CloseWrite() error }).CloseWrite())
	}
	answer, readErr := io.ReadAll(conn)
	return strings.TrimSpace(string(answer)), errors.Join(err, readErr)
}

func (c contender) converse(t *testing.T, row sharedStream) string {
	t.Helper()
	conn := c.site.client.Dial(t, "tcp", at(c.Node4, row.port))
	if row.tls {
		conn = tls.Client(conn, &tls.Config{RootCAs: c.site.roots, ServerName: c.own("NODE")})
	}
	answer, err := sendLine(conn, row.halfClose)
	if answer == "" && !timedOut(err) {
		return "nothing"
	}
	lab.Must(t, fmt.Sprint("talk to port ", row.port, " of ", c.name), err)
	return c.neutral(answer)
}
