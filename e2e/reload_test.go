//go:build linux

package e2e

import (
	"net/http"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func testReloadEndsOnlyWhatItRemoves(t *testing.T, e lab.Engine) {
	const echo = `
apiVersion: v1
kind: Service
metadata: {name: echo, annotations: {tailscale.com/expose: "true"}}
spec: {clusterIP: BACKEND, ports: [{port: 7}]}
`
	web := func(paths ...string) string { return ingress{name: "web", paths: paths}.yaml() }
	s := newWebSiteOn(t, e, tailnet.Options{})
	s.usePebble(t, longLife)
	ln := s.backend.ListenTCP(t, 7)
	a := s.serve(t, echo, web("/kept", "/removed"))
	b := s.browser(t, a, http1)
	client := s.client.Dial(t, "tcp", at(a.Node4, 7))
	server := lab.Accept(t, ln)
	keptSocket, keptStream := b.openWebSocket(t, s.plain+"/kept"), b.openEvents(t, s.app, s.plain+"/kept")
	removedSocket, removedStream := b.openWebSocket(t, s.plain+"/removed"), b.openEvents(t, s.app, s.plain+"/removed")
	wantKept := func(when string) {
		t.Helper()
		pass(t, client, server, when)
		pass(t, server, client, when)
		keptSocket.echo(t, when)
		keptStream.pass(t, when)
		b.get(t, s.plain+"/added", http.StatusOK)
	}

	b.get(t, s.plain+"/added", http.StatusNotFound)
	s.write(t, echo, web("/kept", "/removed", "/added"))
	b.waitGet(t, s.plain+"/added", http.StatusOK)
	wantKept("after an addition")

	s.write(t, echo, web("/kept"), "kind: [")
	lab.Must(t, "name the file", contains(a.WaitProblem(t, exposure.ReloadFailed).String(), "all.yaml"))
	wantAdmin(t, a, "/readyz", http.StatusOK)
	wantKept("after a broken edit")
	removedSocket.echo(t, "not yet")
	removedStream.pass(t, "not yet")

	s.write(t, echo, web("/kept", "/added"))
	removedStream.wantCut(t)
	removedSocket.wantCut(t)
	b.get(t, s.plain+"/removed", http.StatusNotFound)
	waitSettled(t, a)
	wantKept("after a removal")
}
