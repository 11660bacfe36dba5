package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/admin"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

const defaultAdminAddr = ":9002"

// adminFlags are shared by the commands that ask a running appliance.
type adminFlags struct {
	AdminAddr string `default:":9002" env:"TSAPPLIANCE_ADMIN_ADDR" help:"The appliance's admin address."`
}

// dial may try a sidecar's socket first. The usual port may then be the pod's own.
func (f adminFlags) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	if f.AdminAddr == defaultAdminAddr && sidecarSocket() != "" {
		if conn, err := new(net.Dialer).DialContext(ctx, "unix", sidecarSocket()); err == nil {
			return conn, nil
		}
	}
	return new(net.Dialer).DialContext(ctx, network, addr)
}

func askAdmin[T exposure.Status | exposure.Logging | exposure.Forgotten](f adminFlags, method, path string, body io.Reader) (answer T, err error) {
	addr := f.AdminAddr
	if err := checkListenAddr("--admin-addr", addr); err != nil {
		return answer, err
	}
	host, port, _ := net.SplitHostPort(addr)
	if ip, err := netip.ParseAddr(host); host == "" || err == nil && ip.IsUnspecified() {
		addr = net.JoinHostPort("127.0.0.1", port)
	}
	req, err := http.NewRequest(method, "http://"+addr+path, body)
	if err != nil {
		return answer, usagef("--admin-addr: %w", err)
	}
	client := &http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{DialContext: f.dial}} // no proxy
	if method == http.MethodDelete {
		client.Timeout += admin.ForgetTimeout
	}
	resp, err := client.Do(req)
	if err != nil {
		return answer, fmt.Errorf("no appliance answers: %w; start one, or give its --admin-addr", err)
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusForbidden {
		return answer, fmt.Errorf("%s answers this on loopback only; run this beside it, with an --admin-addr that includes loopback", addr)
	}
	if resp.StatusCode == http.StatusConflict {
		why, err := io.ReadAll(io.LimitReader(resp.Body, 4<<10))
		return answer, cmp.Or(err, errors.New(strings.TrimSpace(string(why))))
	}
	if err := json.NewDecoder(io.LimitReader(resp.Body, 64<<20)).Decode(&answer); err != nil || resp.StatusCode != http.StatusOK {
		return answer, fmt.Errorf("%s is not an appliance's admin port (%s); give its --admin-addr", addr, resp.Status)
	}
	return answer, nil
}
