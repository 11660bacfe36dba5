package podlink

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"testing"
)

func newLink(t *testing.T) *Link {
	t.Helper()
	link := new(Link)
	pem, err := NewCertificate()
	if err == nil {
		err = link.Use(pem)
	}
	if err != nil {
		t.Fatal(err)
	}
	return link
}

func TestOnlyHoldersOfTheCertificateTalk(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ours, addr := newLink(t), ln.Addr().String()
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan error)
	go func() {
		done <- ours.Serve(ctx, ln, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/" {
				http.Error(w, "no such thing", http.StatusConflict)
				return
			}
			_, _ = w.Write([]byte("hello"))
		}))
	}()
	if body, err := ours.Call(ctx, addr, http.MethodGet, "/"); string(body) != "hello" || err != nil {
		t.Errorf("a pod got %q, %v", body, err)
	}
	if _, err := ours.Call(ctx, addr, http.MethodGet, "/other"); err == nil || err.Error() != "no such thing" {
		t.Errorf("a refusal is %v", err)
	}

	// These trust the server, and show it no certificate, or another.
	anonymous, impostor := new(Link), newLink(t)
	anonymous.config.Store(&tls.Config{ServerName: serverName, RootCAs: ours.config.Load().RootCAs})
	impostor.config.Load().RootCAs = ours.config.Load().RootCAs
	// This one is let in, and does not trust the server.
	doubter := newLink(t)
	doubter.config.Load().Certificates = ours.config.Load().Certificates
	for name, link := range map[string]*Link{"anonymous": anonymous, "impostor": impostor, "doubter": doubter, "unprepared": new(Link)} {
		if body, err := link.Call(ctx, addr, http.MethodGet, "/"); err == nil {
			t.Errorf("the %s caller got %q", name, body)
		}
	}
	stop()
	if err := <-done; err != nil {
		t.Error(err)
	}
}
