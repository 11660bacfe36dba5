package bench

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"testing"
	"time"
)

// stalled is when a request counts as failed.
const stalled = 2 * time.Second

// takeTurns repeats an exchange on each of some connections.
func (p *proxy) takeTurns(b *testing.B, port uint16, connections int, length time.Duration, exchange func(net.Conn, *bufio.Reader) error) sample {
	var exchanges []func() error
	for range connections {
		conn := p.client.Dial(b, "tcp", netip.AddrPortFrom(p.addr, port))
		defer conn.Close()
		in := bufio.NewReaderSize(conn, 64<<10)
		exchanges = append(exchanges, func() error { return exchange(conn, in) })
	}
	return repeat(exchanges, length)
}

// repeat runs each exchange again and again. Unlike wrk it waits for the last answers, so a request that hangs
// is seen. The rate leaves that wait out.
func repeat(exchanges []func() error, length time.Duration) (s sample) {
	var (
		mu      sync.Mutex
		took    []float64
		inTime  int
		clients sync.WaitGroup
	)
	end := time.Now().Add(length)
	for _, exchange := range exchanges {
		clients.Go(func() {
			for err, began := error(nil), time.Now(); err == nil && began.Before(end); began = time.Now() {
				err = exchange()
				now := time.Now()
				mu.Lock()
				if took = append(took, now.Sub(began).Seconds()*1e3); err != nil || now.Sub(began) > stalled {
					s.Errors++
				} else if now.Before(end) {
					inTime++
				}
				mu.Unlock()
			}
		})
	}
	clients.Wait()
	s.Rate, s.Done, s.P50, s.P99 = float64(inTime)/length.Seconds(), float64(len(took)), median(took), percentile(took, 99)
	return s
}

func (p *proxy) largeBodies(b *testing.B) sample {
	return p.takeTurns(b, httpPort, 32, runLength(), func(conn net.Conn, in *bufio.Reader) error {
		if _, err := fmt.Fprintf(conn, "GET /large HTTP/1.1\r\nHost: %s\r\n\r\n", p.fqdn); err != nil {
			return err
		}
		resp, err := http.ReadResponse(in, nil) //nolint:bodyclose // the body is skipped below, without a copy
		if err != nil || resp.ContentLength != largeSize {
			return errors.Join(err, errors.New("the answer is not the file"))
		}
		_, err = in.Discard(largeSize)
		return err
	})
}

func (p *proxy) roundTrips(b *testing.B) sample {
	return p.takeTurns(b, echoPort, 1, runLength()*2/3, func(conn net.Conn, in *bufio.Reader) error {
		_, err := io.WriteString(conn, "1")
		if err == nil {
			_, err = in.ReadByte()
		}
		return err
	})
}

func (p *proxy) besideBulk(b *testing.B) sample {
	wait := p.startIperf(b, p.addr, "-R")
	defer wait()
	time.Sleep(runLength() / 6) // for the download to reach its speed
	s := p.roundTrips(b)
	s.Done = 0 // the CPU is the download's
	return s
}
