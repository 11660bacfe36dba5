package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/proxy"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// rollOutBackend replaces every pod of a backend under steady POSTs, which nobody may send twice.
func (r *release) rollOutBackend(t *testing.T) {
	deploy := func(answer string) {
		r.kubectl(t, "apply", "--filename="+r.write(t, "rolling.yaml", []byte(backendObjects("rolling", answer, 3))))
		r.kubectl(t, "rollout", "status", "deployment/rolling")
	}
	route := func(service string, port int) {
		r.kubectl(t, "patch", "ingress/web", "--type=json", fmt.Sprintf(
			`--patch=[{"op":"replace","path":"/spec/rules/0/http/paths/0/backend/service","value":{"name":%q,"port":{"number":%d}}}]`, service, port))
	}
	awaitAnswer := func(want string) {
		await(t, "the answer "+want, func() error {
			if body := r.fetch(t, "http://"+webHost, r.addr, "--socks5", socks); !strings.HasPrefix(body, want) {
				return fmt.Errorf("it is %q", body)
			}
			return nil
		})
	}
	deploy("old")
	route("rolling", 80)
	awaitAnswer("old")

	ctx, stop := context.WithCancel(t.Context())
	var posters sync.WaitGroup
	defer posters.Wait()
	defer stop()
	var posted atomic.Int64
	for range 4 {
		posters.Go(func() { r.postUntil(ctx, t, &posted) })
	}
	deploy("new")
	await(t, "the old pods to go", func() error {
		pods, err := r.tryKubectl("get", "pods", "--selector=app=rolling", "--output=name")
		if err == nil && len(strings.Fields(pods)) != 3 {
			err = errors.New(pods)
		}
		return err
	})
	awaitAnswer("new")
	stop()
	posters.Wait()
	t.Logf("%d POSTs", posted.Load())
	if posted.Load() == 0 {
		t.Error("nothing was posted")
	}
	route("web", 8000)
	awaitAnswer("hello")
	r.kubectl(t, "delete", "deployment/rolling", "service/rolling")
}

func (r *release) postUntil(ctx context.Context, t *testing.T, posted *atomic.Int64) {
	transport := &http.Transport{DialContext: func(context.Context, string, string) (conn net.Conn, err error) {
		dialer, err := proxy.SOCKS5("tcp", socks, nil, &net.Dialer{Timeout: lab.Patience})
		if err != nil {
			return nil, err
		}
		err = r.Do(func() (err error) {
			conn, err = dialer.Dial("tcp", r.addr+":80")
			return err
		})
		return conn, err
	}}
	defer transport.CloseIdleConnections()
	client := &http.Client{Transport: transport, Timeout: lab.Patience}
	for retry.Sleep(ctx, 10*time.Millisecond, nil) {
		resp, err := client.Post("http://"+webHost, "text/plain", strings.NewReader("an order"))
		if err != nil {
			t.Error(err)
			return
		}
		body, err := io.ReadAll(resp.Body)
		if err := errors.Join(err, resp.Body.Close()); err != nil || resp.StatusCode != http.StatusOK {
			t.Errorf("a POST got %s %q (error: %v)", resp.Status, body, err)
			return
		}
		posted.Add(1)
	}
}
