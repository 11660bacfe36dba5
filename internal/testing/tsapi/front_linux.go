package tsapi

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// ServeWithControl returns one URL for both the API and the control server, which runs on h.
func (s *Server) ServeWithControl(t testing.TB, h *lab.Host, caller string) string {
	t.Helper()
	const port = 8443
	control, err := url.Parse(s.tailnet.URL)
	lab.Must(t, "read control's URL", err)
	toControl := httputil.NewSingleHostReverseProxy(control)
	toControl.Transport = &http.Transport{DialContext: h.DialContext}
	mux := http.NewServeMux()
	mux.Handle("/", toControl)
	mux.Handle("/api/", s.Handler(caller))
	server := &httptest.Server{Listener: h.ListenTCP(t, port), Config: &http.Server{Handler: mux}}
	server.Start()
	t.Cleanup(server.Close)
	return "http://" + netip.AddrPortFrom(netip.MustParseAddr(control.Hostname()), port).String()
}
