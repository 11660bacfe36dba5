package cluster

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/proxy"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// boxDialer opens connections from inside the box.
type boxDialer struct{ *cluster }

func (d boxDialer) Dial(network, addr string) (conn net.Conn, err error) {
	err = d.Do(func() (err error) {
		conn, err = net.Dial(network, addr)
		return err
	})
	return conn, err
}

// dialThrough calls an address on the tailnet by way of a client's SOCKS proxy.
func (c *cluster) dialThrough(ctx context.Context, socksAddr, addr string) (net.Conn, error) {
	dialer, err := proxy.SOCKS5("tcp", socksAddr, nil, boxDialer{c})
	if err != nil {
		return nil, err
	}
	return dialer.(proxy.ContextDialer).DialContext(ctx, "tcp", addr)
}

func (c *cluster) giveUpOn(ctx context.Context, socksAddr, addr string) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if conn, err := c.dialThrough(ctx, socksAddr, addr); err == nil {
		conn.Close()
	}
}

// load sends checksummed uploads to the backend called shop, each on a new connection, until its test ends.
type load struct {
	mu       sync.Mutex
	passed   int
	slowest  time.Duration
	failures []error
}

// startLoad calls the app that has a name and an address. A request fails unless it is done within timeout.
func (r *release) startLoad(t *testing.T, name, addr string, timeout time.Duration) *load {
	r.fetch(t, "http://"+name, addr, "--socks5", socks)
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return r.dialThrough(ctx, socks, addr+":80") }
	client := &http.Client{Timeout: timeout, Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
	l := new(load)
	var sending sync.WaitGroup
	t.Cleanup(sending.Wait)
	sending.Go(func() {
		for retry.Sleep(t.Context(), 20*time.Millisecond, nil) {
			began := time.Now()
			l.note(upload(client, name), time.Since(began))
		}
	})
	return l
}

func upload(client *http.Client, host string) error {
	body := lab.Random(64 << 10)
	resp, err := client.Post("http://"+host+"/sum", "application/octet-stream", bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if want := fmt.Sprintf("shop %x", sha256.Sum256(body)); err == nil && string(answer) != want {
		err = fmt.Errorf("%s: %.100q", resp.Status, answer)
	}
	return err
}

func (l *load) note(err error, took time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.slowest = max(l.slowest, took)
	if err != nil {
		l.failures = append(l.failures, err)
	} else {
		l.passed++
	}
}

// check waits for twenty more requests, and fails the test if any has failed since the last check.
func (l *load) check(t *testing.T) {
	done := func() int {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.passed + len(l.failures)
	}
	before := done()
	await(t, "more requests", func() error {
		if more := done() - before; more < 20 {
			return fmt.Errorf("there were %d", more)
		}
		return nil
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	t.Logf("%d requests passed, the slowest in %v", l.passed, l.slowest.Round(time.Millisecond))
	if len(l.failures) > 0 {
		t.Errorf("%d requests failed, the first with: %v", len(l.failures), l.failures[0])
	}
	l.passed, l.slowest, l.failures = 0, 0, nil
}
