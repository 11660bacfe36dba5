package dataplane

import (
	"errors"
	"net/netip"
	"testing"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestAScanDoesNotWaitForTheTunnel(t *testing.T) {
	engine, err := New(Options{Limits: DefaultLimits(), PeerOf: func(src netip.Addr) netip.Addr { return src }})
	must(t, err)
	engine.Apply(compile(forward(exposure.TCP, 1, netip.MustParseAddrPort("127.0.0.1:1"))))
	done := make(chan error, 1)
	go func() {
		var err error
		for port := range uint16(2 * linkQueue) { // nothing reads the resets
			syn := segment{src: netip.AddrPortFrom(client4, 4000), dst: netip.AddrPortFrom(node4, 1000+port), flags: header.TCPFlagSyn}
			_, failed := engine.Device().Write([][]byte{syn.encode()}, wireOffset)
			err = errors.Join(err, failed)
		}
		done <- err
	}()
	defer engine.Close()
	defer engine.Device().Close()
	eventually(t, "the scan to end", func() bool { return len(done) == 1 })
	must(t, <-done)
	if queued := len(engine.link.out); queued != linkQueue {
		t.Errorf("%d resets are queued, want %d", queued, linkQueue)
	}
}
