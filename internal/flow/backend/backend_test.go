package backend

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestMain(m *testing.M) {
	// The parallel tests mostly wait for timers, so far more of them fit than there are CPUs.
	if err := flag.Set("test.parallel", "32"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

func TestResolver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, second := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
		var mu sync.Mutex
		var addrs []netip.Addr
		var failure error
		r := NewResolver(func(ctx context.Context, family, name string) ([]netip.Addr, error) {
			if name == "slow" {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			if family == "ip6" {
				return nil, &net.DNSError{IsNotFound: true}
			}
			mu.Lock()
			defer mu.Unlock()
			return append([]netip.Addr{}, addrs...), failure
		}, time.Minute, func() {})
		defer r.Close()
		step := func(want string, wait time.Duration, err error, answer ...netip.Addr) {
			t.Helper()
			mu.Lock()
			addrs, failure = answer, err
			mu.Unlock()
			r.Follow([]string{"db", "slow"})
			time.Sleep(wait) // on the test's own clock
			synctest.Wait()
			if got := fmt.Sprint(r.Answers([]string{"db", "slow"})["db"]); got != want {
				t.Fatalf("got %s, want %s", got, want)
			}
		}
		step("{[10.0.0.1 10.0.0.2] }", 0, nil, second, first)
		step("{[10.0.0.1 10.0.0.2] }", 30*time.Second, nil, second)
		step("{[10.0.0.2] }", 30*time.Second, nil, second)
		r.Suspect(netip.AddrPortFrom(second, 80))
		step("{[10.0.0.1] }", minInterval, nil, first)
		step("{[10.0.0.1] the DNS server gave no usable answer}", time.Minute, &net.DNSError{IsTemporary: true})
		step("{[] no such host}", minInterval, &net.DNSError{IsNotFound: true})
		step("{[10.0.0.2] }", 2*minInterval, nil, second)
		step("{[10.0.0.2] the DNS server gave no usable answer}", staleFor-2*time.Minute, &net.DNSError{IsTimeout: true})
		step("{[] the DNS server gave no usable answer}", 3*time.Minute, &net.DNSError{IsTimeout: true})
		step("{[10.0.0.1] }", time.Minute, nil, first)
	})
}

func TestFailedAddressGoesLastForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		addrs := []netip.AddrPort{netip.MustParseAddrPort("10.0.0.1:1"), netip.MustParseAddrPort("10.0.0.2:1")}
		var d Dialer
		firsts := func() int {
			n := 0
			for range 100 {
				if d.Order(new(exposure.PlannedPool), addrs, netip.Addr{})[0] == addrs[0] {
					n++
				}
			}
			return n
		}
		d.Failed(addrs[0], syscall.ECONNREFUSED)
		if n := firsts(); n != 0 {
			t.Errorf("the failed address came first %d times", n)
		}
		time.Sleep(avoidFor)
		if n := firsts(); n == 0 || n == 100 {
			t.Errorf("later it came first %d times of 100", n)
		}
	})
}

func TestSparePortIsReusedFromTimeWait(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux chooses its own source ports")
	}
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer ln.Close()
	d := &Dialer{Timeout: time.Minute}
	ports := map[string]bool{}
	for range 3 {
		d.spare.window, d.spare.dials, d.spare.next = time.Now(), autoPortBudget, 1234
		conn, err := d.DialTCP(t.Context(), []netip.AddrPort{netip.MustParseAddrPort(ln.Addr().String())})
		if err != nil {
			t.Fatal(err)
		}
		ports[conn.LocalAddr().String()] = true
		// We close first, so the TIME-WAIT is ours.
		far, err := ln.Accept()
		if err = errors.Join(err, conn.CloseWrite()); err != nil {
			t.Fatal(err)
		}
		_, farErr := io.ReadAll(far)
		closeErr := far.Close()
		_, nearErr := io.ReadAll(conn)
		if err := errors.Join(farErr, closeErr, nearErr, conn.Close()); err != nil {
			t.Fatal(err)
		}
	}
	if len(ports) != 1 {
		t.Errorf("source addresses: %v, want one", ports)
	}
}
