package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"

	api "tailscale.com/client/tailscale/v2"
)

// handover is the chart's minReadySeconds for a Service.
const handover = 20 * time.Second

// trial is one run, and all that it has made.
type trial struct {
	settings
	prefix, dir string
	api         *api.Client
	// backend says how each request came.
	backend    *httptest.Server
	appliances []*appliance
	// inside makes each request over a new connection, from a node of the tailnet.
	inside *http.Transport

	web      *appliance
	webName  string
	replicas []*appliance
	// service is set once it may exist.
	service, serviceURL string
}

func newTrial(s settings, prefix string) (*trial, error) {
	base, err := url.Parse(cmp.Or(s.controlURL, "https://api.tailscale.com"))
	if err != nil {
		return nil, fmt.Errorf("HOSTED_CONTROL_URL: %w", err)
	}
	t := &trial{settings: s, prefix: prefix}
	t.api = &api.Client{Tailnet: "-", BaseURL: base, Auth: &api.OAuth{ClientID: s.clientID, ClientSecret: s.clientSecret}}
	t.backend = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/plain")
		if r.Header.Get("Tailscale-Funnel-Request") != "" {
			fmt.Fprint(w, "from the internet")
		} else {
			fmt.Fprint(w, "from ", r.Header.Get("Tailscale-Node-Name"))
		}
	}))
	t.dir, err = os.MkdirTemp("", prefix)
	return t, err
}

func fetch(ctx context.Context, via *http.Transport, url, want string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := (&http.Client{Transport: via, Timeout: 10 * time.Second}).Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, 1<<10))
	if err == nil && !strings.HasPrefix(string(body), want) {
		err = fmt.Errorf("%s answered %s %q, want %q", url, resp.Status, body, want)
	}
	return err
}

func (t *trial) fetchAsPeer(ctx context.Context, url string) error {
	return fetch(ctx, t.inside, url, "from "+t.prefix+"-client.")
}

func (t *trial) logIn(ctx context.Context) (string, error) {
	// Nothing is made unless the client is able to remove it again.
	_, devicesErr := t.api.Devices().List(ctx)
	_, servicesErr := t.api.Services().List(ctx)
	if err := cmp.Or(devicesErr, servicesErr); err != nil {
		return "", fmt.Errorf("%w; give an OAuth client with the scopes auth_keys, devices:core and services", err)
	}
	proxy, err := freeAddr()
	if err != nil {
		return "", err
	}
	t.inside = &http.Transport{Proxy: http.ProxyURL(&url.URL{Scheme: "socks5h", Host: proxy}), DisableKeepAlives: true}
	if _, _, err := t.add(ctx, "client", "--socks5", proxy, "--accept-routes"); err != nil {
		return "", err
	}
	web, status, err := t.add(ctx, "web", "--http", "80="+t.backend.URL, "--https", "443="+t.backend.URL, "--funnel")
	if err != nil {
		return "", err
	}
	t.web, t.webName = web, status.FQDN
	err = await(ctx, func() error { return t.fetchAsPeer(ctx, "http://"+t.webName) })
	return t.webName + " knows its caller", withProblems(ctx, err, web)
}

func withProblems(ctx context.Context, err error, a *appliance) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w; the Problems of %s: %v", err, a.name, a.status(ctx).Problems)
}

func (t *trial) fetchOverHTTPS(ctx context.Context) (string, error) {
	err := await(ctx, func() error { return t.fetchAsPeer(ctx, "https://"+t.webName) })
	return "this machine trusts it", withProblems(ctx, err, t.web)
}

func (t *trial) fetchThroughFunnel(ctx context.Context) (string, error) {
	var dialer net.Dialer
	if t.resolver != "" {
		dialer.Resolver = &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, net.JoinHostPort(t.resolver, "53"))
		}}
	}
	outside := &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}
	err := await(ctx, func() error { return fetch(ctx, outside, "https://"+t.webName, "from the internet") })
	return "a visitor is served, with no identity", withProblems(ctx, err, t.web)
}

func (t *trial) hostService(ctx context.Context) (string, error) {
	t.service = "svc:" + t.prefix + "-service"
	if err := t.api.Services().CreateOrUpdate(ctx, api.Service{Name: t.service, Ports: []string{"tcp:80"}, Tags: []string{t.tag}}); err != nil {
		return "", fmt.Errorf("define %s: %w", t.service, err)
	}
	for _, role := range []string{"replica-0", "replica-1"} {
		replica, status, err := t.add(ctx, role, "--service", t.service, "--http", "80="+t.backend.URL)
		if err != nil {
			return "", err
		}
		if len(status.VIPs) == 0 || len(status.VIPs[0].Addresses) == 0 {
			return "", fmt.Errorf("%s is ready, but knows no address of %s", role, t.service)
		}
		t.replicas = append(t.replicas, replica)
		t.serviceURL = "http://" + status.VIPs[0].Addresses[0].String()
	}
	err := await(ctx, func() error { return t.fetchAsPeer(ctx, t.serviceURL) })
	return t.service + " has two hosts", withProblems(ctx, err, t.replicas[0])
}

// rollOut does what the chart's StatefulSet would. It fails if a new connection does.
func (t *trial) rollOut(ctx context.Context) (string, error) {
	var all traffic
	var errs []error
	for i, replica := range t.replicas {
		during, err := t.callDuring(ctx, func() error { return restart(ctx, replica) })
		if err != nil {
			errs = append(errs, fmt.Errorf("restart %d: %w", i+1, err))
		}
		all.requests += during.requests
		all.cut += during.cut
	}
	return fmt.Sprintf("all %d requests connected, and a move cut %d", all.requests, all.cut), errors.Join(errs...)
}

func restart(ctx context.Context, replica *appliance) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(handover):
	}
	if err := replica.stop(syscall.SIGTERM); err != nil {
		return err
	}
	_, err := replica.start(ctx)
	return err
}

// callDuring sends requests to the Service for as long as one restart takes.
func (t *trial) callDuring(ctx context.Context, restart func() error) (sent traffic, _ error) {
	restarted := make(chan error)
	go func() { restarted <- restart() }()
	for {
		select {
		case err := <-restarted:
			return sent, errors.Join(err, sent.err())
		case <-time.After(100 * time.Millisecond):
		}
		sent.call(func() error { return t.fetchAsPeer(ctx, t.serviceURL) })
	}
}

// cleanUp lets the product remove its devices. One that it leaves is a failure, and is deleted too.
func (t *trial) cleanUp(ctx context.Context) (string, error) {
	defer t.backend.Close()
	if len(t.appliances) == 0 {
		return "nothing was made", nil
	}
	var errs []error
	for _, a := range t.appliances {
		errs = append(errs, a.stop(syscall.SIGKILL))
		if out, err := a.command(ctx, "cleanup", "--timeout=20s").CombinedOutput(); err != nil {
			errs = append(errs, fmt.Errorf("tsappliance cleanup for %s: %w: %s", a.name, err, out))
		}
	}
	if t.service != "" {
		if err := t.api.Services().Delete(ctx, t.service); err != nil && !api.IsNotFound(err) {
			errs = append(errs, fmt.Errorf("%w; delete %s in the admin console", err, t.service))
		}
	}
	devices, err := t.api.Devices().List(ctx)
	errs = append(errs, err)
	for _, device := range devices {
		if strings.HasPrefix(device.Hostname, t.prefix+"-") {
			errs = append(errs, errors.New("tsappliance cleanup left "+device.Hostname), t.api.Devices().Delete(ctx, device.NodeID))
		}
	}
	return "no device or Service is left", errors.Join(errs...)
}
