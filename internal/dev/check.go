package dev

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"text/tabwriter"
	"time"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

const checkTimeout = 20 * time.Second

// errUnknown is the outcome of a check that can prove nothing either way.
var errUnknown = errors.New("no answer, which for UDP proves nothing")

// check sends traffic to each target and reports what came back.
func (d *demo) check(ctx context.Context) error {
	w := tabwriter.NewWriter(d.Out, 0, 0, 2, ' ', 0)
	failed := 0
	run := func(name string, check func(context.Context) (string, error)) {
		ctx, cancel := context.WithTimeout(ctx, checkTimeout)
		defer cancel()
		switch outcome, err := check(ctx); {
		case errors.Is(err, errUnknown):
			console.Fprintf(w, "?\t%s\t%v\n", name, err)
		case err != nil:
			failed++
			console.Fprintf(w, "FAIL\t%s\t%v\n", name, err)
		default:
			console.Fprintf(w, "ok\t%s\t%s\n", name, outcome)
		}
	}
	for _, plan := range d.plans {
		run("ping "+plan.Addrs[0].String(), func(ctx context.Context) (string, error) { return d.checkPing(ctx, plan.Addrs[0]) })
	}
	for _, t := range d.targets() {
		if t.web == nil {
			run(t.String(), func(ctx context.Context) (string, error) { return d.checkTarget(ctx, t) })
			continue
		}
		for _, url := range exampleURLs(t) {
			run(url.String(), func(ctx context.Context) (string, error) { return d.checkURL(ctx, t.dst, url) })
		}
	}
	for _, example := range d.egressExamples() {
		run(example.command, example.check)
	}
	if d.hasWildcard() && len(d.Reach) == 0 {
		console.Fprintf(w, "?\tother ports and hosts\tnot tried; name one with --reach [IP:]PORT\n")
	}
	for _, p := range d.status.Problems {
		if p.Warning {
			console.Fprintf(w, "?\twarning\t%s\n", p)
			continue
		}
		failed++
		console.Fprintf(w, "FAIL\tproblem\t%s\n", p)
	}
	if err := w.Flush(); err != nil || failed == 0 {
		return err
	}
	return fmt.Errorf("%d of the checks failed", failed)
}

func (d *demo) checkPing(ctx context.Context, addr netip.Addr) (string, error) {
	local, err := d.client.Server.LocalClient()
	if err != nil {
		return "", err
	}
	pong, err := local.Ping(ctx, addr, tailcfg.PingICMP)
	if err != nil {
		return "", err
	} else if pong.Err != "" {
		return "", errors.New(pong.Err)
	}
	return "answered through the tunnel", nil
}

func (d *demo) checkTarget(ctx context.Context, t target) (string, error) {
	conn, err := d.client.Dial(ctx, string(t.proto), t.dst)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	isSample := func(port uint16) bool { return d.sample != nil && t.dst == netip.AddrPortFrom(d.nodeAddr(), port) }
	switch {
	case t.proto == exposure.UDP && isSample(sampleEchoPort):
		return checkEcho(conn, 8000, false)
	case t.proto == exposure.UDP:
		return checkUDP(conn)
	case isSample(sampleEchoPort):
		return checkEcho(conn, 4<<20, true)
	case isSample(sampleWebPort):
		return checkGreeting(conn)
	}
	// The appliance answers a SYN only once it has reached the backend.
	return "the backend accepted the connection", nil
}

func checkEcho(conn net.Conn, size int, halfClose bool) (string, error) {
	sent := make([]byte, size)
	_, _ = rand.Read(sent) // never fails
	wrote := make(chan error, 1)
	go func() {
		_, err := conn.Write(sent)
		if err == nil && halfClose {
			err = conn.(halfCloser).CloseWrite()
		}
		wrote <- err
	}()
	got := make([]byte, size)
	if _, err := io.ReadFull(conn, got); err != nil {
		return "", fmt.Errorf("read the echo: %w", err)
	}
	if !bytes.Equal(got, sent) {
		return "", errors.New("the echo differs from what was sent")
	}
	return fmt.Sprintf("%d random bytes came back intact", size), <-wrote
}

func checkGreeting(conn net.Conn) (string, error) {
	if _, err := io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"); err != nil {
		return "", err
	}
	answer, err := io.ReadAll(io.LimitReader(conn, 1<<16))
	if err != nil {
		return "", err
	}
	if !bytes.HasSuffix(answer, []byte(sampleGreeting)) {
		return "", fmt.Errorf("unexpected answer %q", answer)
	}
	return "the sample page came back", nil
}

func checkUDP(conn net.Conn) (string, error) {
	if _, err := io.WriteString(conn, "tsappliance\n"); err != nil {
		return "", err
	}
	if err := conn.SetReadDeadline(time.Now().Add(time.Second)); err != nil {
		return "", err
	}
	buf := make([]byte, maxDatagram)
	n, err := conn.Read(buf)
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		// The client's stack reports an ICMP error only to the next call.
		_, err = io.WriteString(conn, "tsappliance\n")
		return "", cmp.Or(err, errUnknown)
	}
	return fmt.Sprintf("the backend answered with %d bytes", n), err
}
