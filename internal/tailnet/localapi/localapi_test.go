package localapi

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// socketPath is shorter than one in t.TempDir, which may be too long for a socket.
func socketPath(t *testing.T) string {
	dir, err := os.MkdirTemp("", "localapi")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	return filepath.Join(dir, "run", "socket")
}

// serve returns a function that sends a request through the socket, to a node that answers 202 to all.
func serve(t *testing.T, wrap func(net.Listener) net.Listener) (status func(request string) int) {
	return serveAt(t, socketPath(t), wrap)
}

func serveAt(t *testing.T, path string, wrap func(net.Listener) net.Listener) (status func(request string) int) {
	node := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Host == "local-tailscaled.sock" {
			w.WriteHeader(http.StatusAccepted)
		}
	}))
	t.Cleanup(node.Close)
	ln, err := Listen(path)
	must(t, err)
	var serving sync.WaitGroup
	t.Cleanup(serving.Wait)
	serving.Go(func() {
		Serve(t.Context(), wrap(ln), Config{}, func(context.Context, string, string) (net.Conn, error) {
			return net.Dial("tcp", node.Listener.Addr().String())
		})
	})
	transport := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", path) }}
	return func(request string) int {
		method, target, _ := strings.Cut(request, " ")
		r, err := http.NewRequest(method, "http://socket/localapi/v0/"+target, nil)
		must(t, err)
		resp, err := transport.RoundTrip(r)
		must(t, err)
		must(t, resp.Body.Close())
		return resp.StatusCode
	}
}

func TestOnlyReadsReachTheNode(t *testing.T) {
	status := serve(t, func(ln net.Listener) net.Listener { return ln })
	for request, want := range map[string]bool{
		"GET status": true, "GET whois?addr=100.64.0.1": true, "POST ping": true, "GET prefs": true, "GET cert/web": true,
		"PATCH prefs": false, "POST serve-config": false, "POST logout": false, "GET watch-ipn-bus": false,
		"GET status/../profiles": false, "POST cert/web": false,
	} {
		if got := status(request); (got == http.StatusAccepted) != want {
			t.Errorf("%s: got %d", request, got)
		}
	}
}

// anonymous hides what the kernel knows of a connection's user.
type anonymous struct{ net.Listener }

func (ln anonymous) Accept() (net.Conn, error) {
	conn, err := ln.Listener.Accept()
	return struct{ net.Conn }{conn}, err
}

func TestAnUnknownUserGetsNoCertificate(t *testing.T) {
	status := serve(t, func(ln net.Listener) net.Listener { return anonymous{ln} })
	if cert, read := status("GET cert/web"), status("GET status"); cert != http.StatusForbidden || read != http.StatusAccepted {
		t.Errorf("got %d for a certificate, and %d for the status", cert, read)
	}
}

func TestAnAbstractSocketGivesLess(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has abstract sockets")
	}
	status := serveAt(t, "@"+socketPath(t), func(ln net.Listener) net.Listener { return ln })
	if cert, read := status("GET cert/web"), status("GET status"); cert != http.StatusForbidden || read != http.StatusAccepted {
		t.Errorf("got %d for a certificate, and %d for the status", cert, read)
	}
	status = serveAt(t, "@"+socketPath(t), func(ln net.Listener) net.Listener { return anonymous{ln} })
	if read := status("GET status"); read != http.StatusForbidden {
		t.Errorf("a process that cannot be seen got %d for the status", read)
	}
}

func TestOnlyAnAbandonedSocketIsReplaced(t *testing.T) {
	path := socketPath(t)
	first, err := Listen(path)
	must(t, err)
	if _, err := Listen(path); err == nil {
		t.Fatal("a socket in use is replaced")
	}
	first.(*net.UnixListener).SetUnlinkOnClose(false)
	must(t, first.Close())
	second, err := Listen(path)
	must(t, err)
	must(t, second.Close())
	must(t, os.WriteFile(path, nil, 0o600))
	if _, err := Listen(path); err == nil {
		t.Error("a plain file is replaced")
	}
}
