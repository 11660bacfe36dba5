package dev

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	sampleWebPort  = 80
	sampleEchoPort = 7
	sampleGreeting = "Hello from tsappliance. This answer crossed a WireGuard tunnel.\n"
)

// sample is the backend that dev exposes when it is given none: a web page,
// and an echo service over TCP and UDP.
type sample struct {
	web, echo *net.TCPListener
	udp       *net.UDPConn
	server    *http.Server
	wg        sync.WaitGroup
}

func startSample() (*sample, error) {
	anyPort := netip.MustParseAddrPort("127.0.0.1:0")
	web, webErr := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(anyPort))
	echo, echoErr := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(anyPort))
	udp, udpErr := net.ListenUDP("udp", net.UDPAddrFromAddrPort(anyPort))
	if err := errors.Join(webErr, echoErr, udpErr); err != nil {
		return nil, fmt.Errorf("start the sample backend: %w", err)
	}
	s := &sample{web: web, echo: echo, udp: udp}
	s.server = newSampleServer()
	s.wg.Go(func() { _ = s.server.Serve(web) })
	s.wg.Go(func() { echoTCP(echo) })
	s.wg.Go(func() { echoUDP(udp) })
	return s, nil
}

func newSampleServer() *http.Server {
	return &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, sampleGreeting)
	})}
}

func echoTCP(ln net.Listener) {
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		go func() { // ends when the appliance closes the connection
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}()
	}
}

func echoUDP(socket net.PacketConn) {
	buf := make([]byte, maxDatagram)
	for {
		n, from, err := socket.ReadFrom(buf)
		if err != nil {
			return
		}
		_, _ = socket.WriteTo(buf[:n], from)
	}
}

func (s *sample) spec() (spec exposure.Spec) {
	forward := func(proto exposure.Protocol, port uint16, addr net.Addr) exposure.Listener {
		to := netip.MustParseAddrPort(addr.String())
		pool := spec.Pools.Add(exposure.EndpointAt(to))
		return exposure.Forward(exposure.Origin{Field: "sample"}, proto, port, pool, "")
	}
	spec.Expose(exposure.Site{Listeners: []exposure.Listener{
		forward(exposure.TCP, sampleWebPort, s.web.Addr()),
		forward(exposure.TCP, sampleEchoPort, s.echo.Addr()),
		forward(exposure.UDP, sampleEchoPort, s.udp.LocalAddr()),
	}})
	return spec
}

func (s *sample) close() {
	_, _, _ = s.server.Close(), s.echo.Close(), s.udp.Close()
	s.wg.Wait()
}
