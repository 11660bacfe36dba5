package dev

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// clientName is the node that egress can reach. It serves the sample.
const clientName = "client"

// serveOnClient ends when the client closes.
func (d *demo) serveOnClient() error {
	web, err := d.client.Server.Listen("tcp", fmt.Sprint(":", sampleWebPort))
	if err != nil {
		return err
	}
	go func() { _ = newSampleServer().Serve(web) }()
	echo, err := d.client.Server.Listen("tcp", fmt.Sprint(":", sampleEchoPort))
	if err != nil {
		return err
	}
	go echoTCP(echo)
	addr, _ := d.client.Server.TailscaleIPs()
	udp, err := d.client.Server.ListenPacket("udp", fmt.Sprint(addr, ":", sampleEchoPort))
	if err != nil {
		return err
	}
	go echoUDP(udp)
	return nil
}

// awaitTargets gives the appliance a moment to see the client, and then takes its status again.
func (d *demo) awaitTargets(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	for {
		d.status = d.appliance.Status(ctx)
		found := true
		for _, p := range d.status.Problems {
			found = found && p.Reason != exposure.TargetUnresolved
		}
		if found || !retry.Sleep(ctx, 10*time.Millisecond, nil) {
			return
		}
	}
}

// egressExample is a way through one egress socket to the client's sample.
type egressExample struct {
	command string
	check   func(context.Context) (string, error)
}

func (d *demo) egressExamples() (examples []egressExample) {
	for _, e := range d.appliance.Plan().Outbound.Sockets {
		addr := e.Socket.Addr
		if e.Socket.IsWildcard() {
			addr = dialable(&net.TCPAddr{IP: net.IPv4zero, Port: int(addr.Port())})
		}
		page := "http://" + clientName + "/"
		switch {
		case e.Role == exposure.EgressSOCKS5:
			examples = append(examples, egressExample{fmt.Sprintf("curl -x socks5h://%s %s", addr, page), fetch(page, "socks5://"+addr.String())})
		case e.Role == exposure.EgressHTTP:
			examples = append(examples, egressExample{fmt.Sprintf("curl -x http://%s %s", addr, page), fetch(page, "http://"+addr.String())})
		case e.Target.Port == sampleWebPort && e.Socket.Protocol == exposure.TCP:
			page = fmt.Sprintf("http://%s/", addr)
			examples = append(examples, egressExample{"curl " + page, fetch(page, "")})
		case e.Target.Port == sampleEchoPort:
			flags := map[exposure.Protocol]string{exposure.TCP: "-w1", exposure.UDP: "-u -w1"}[e.Socket.Protocol]
			command := fmt.Sprintf("echo hello | nc %s %s %d", flags, addr.Addr(), addr.Port())
			examples = append(examples, egressExample{command, hearEcho(e.Socket.Protocol, addr.String())})
		}
	}
	return examples
}

func fetch(page, proxy string) func(context.Context) (string, error) {
	return func(ctx context.Context) (string, error) {
		transport := &http.Transport{DisableKeepAlives: true}
		if proxy != "" {
			transport.Proxy = func(*http.Request) (*url.URL, error) { return url.Parse(proxy) }
		}
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, page, nil)
		if err != nil {
			return "", err
		}
		answer, err := transport.RoundTrip(request)
		if err != nil {
			return "", err
		}
		defer answer.Body.Close()
		body, err := io.ReadAll(answer.Body)
		if err == nil && string(body) != sampleGreeting {
			err = fmt.Errorf("got %s, %.100q", answer.Status, body)
		}
		return "the client's page came out of the tunnel", err
	}
}

func hearEcho(protocol exposure.Protocol, addr string) func(context.Context) (string, error) {
	return func(ctx context.Context) (string, error) {
		conn, err := new(net.Dialer).DialContext(ctx, string(protocol), addr)
		if err != nil {
			return "", err
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		const word = "hello"
		got := make([]byte, len(word))
		if _, err = io.WriteString(conn, word); err == nil {
			_, err = io.ReadFull(conn, got)
		}
		if err == nil && string(got) != word {
			err = fmt.Errorf("got %q", got)
		}
		return "the client's echo came out of the tunnel", err
	}
}
