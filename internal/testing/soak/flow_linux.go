package soak

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"time"

	"golang.org/x/net/http2"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// errCorrupt is the one failure that no fault excuses.
var errCorrupt = errors.New("the bytes that came back are not those that were sent")

// Target is where a client finds a Backend through the appliance.
type Target struct {
	From      *lab.Host
	Echo, Web netip.AddrPort
	// Host is the name in HTTP requests.
	Host string
}

// exchange sends a payload and checks what comes back, before ctx ends.
type exchange func(ctx context.Context, payload []byte) error

// opener starts a flow that lasts until ctx ends.
type opener func(ctx context.Context, to Target) (exchange, error)

func (to Target) dial(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error) {
	conn, err := to.From.DialContext(ctx, network, addr.String())
	if err == nil {
		context.AfterFunc(ctx, func() { _ = conn.Close() })
	}
	return conn, err
}

// compare takes an answer that broke off for a failure, but not for corruption.
func compare(sent, got []byte, readErr error) error {
	if !bytes.HasPrefix(sent, got) {
		return errCorrupt
	} else if readErr == nil && len(got) < len(sent) {
		return io.ErrUnexpectedEOF
	}
	return readErr
}

func openTCP(ctx context.Context, to Target) (exchange, error) {
	conn, err := to.dial(ctx, "tcp", to.Echo)
	return func(ctx context.Context, payload []byte) error {
		deadline, _ := ctx.Deadline()
		if err := conn.SetDeadline(deadline); err != nil {
			return err
		}
		if _, err := conn.Write(payload); err != nil {
			return err
		}
		got := make([]byte, len(payload))
		n, err := io.ReadFull(conn, got)
		return compare(payload, got[:n], err)
	}, err
}

// openShortTCP makes a connection for each exchange.
func openShortTCP(_ context.Context, to Target) (exchange, error) {
	return func(ctx context.Context, payload []byte) error {
		conn, err := to.dial(ctx, "tcp", to.Echo)
		if err != nil {
			return err
		}
		if _, err := conn.Write(payload); err != nil {
			return err
		}
		if err := conn.(*net.TCPConn).CloseWrite(); err != nil {
			return err
		}
		got, err := io.ReadAll(conn)
		return compare(payload, got, err)
	}, nil
}

// openUDP repeats a datagram that is lost. It fails if the backend sees another
// source port, since that is how a dropped session shows.
func openUDP(ctx context.Context, to Target) (exchange, error) {
	conn, err := to.dial(ctx, "udp", to.Echo)
	var source []byte
	return func(ctx context.Context, payload []byte) error {
		// Some are large enough to be fragmented.
		sent := bytes.Clone(payload[:1+(len(payload)-1)%2000])
		sent = binary.BigEndian.AppendUint32(sent, crc32.ChecksumIEEE(sent))
		for ctx.Err() == nil {
			port, err := askUDP(conn, sent)
			if errors.Is(err, os.ErrDeadlineExceeded) {
				continue
			} else if err == nil && source != nil && !bytes.Equal(source, port) {
				return errors.New("the session was replaced")
			}
			source = port
			return err
		}
		return ctx.Err()
	}, err
}

func askUDP(conn net.Conn, sent []byte) (port []byte, err error) {
	if err := conn.SetDeadline(time.Now().Add(250 * time.Millisecond)); err != nil {
		return nil, err
	}
	if _, err := conn.Write(sent); err != nil {
		return nil, err
	}
	for buf := make([]byte, 4096); ; {
		n, err := conn.Read(buf)
		if err != nil {
			return nil, err
		}
		const trailer = crc32.Size + 2
		if n <= trailer || crc32.ChecksumIEEE(buf[:n-trailer]) != binary.BigEndian.Uint32(buf[n-trailer:]) {
			return nil, errCorrupt
		} else if bytes.Equal(buf[:n-2], sent) { // any other is a late answer
			return buf[n-2 : n], nil
		}
	}
}

// openHTTP1 uses no Transport, which on a busy machine gives up connections that are sound.
func openHTTP1(ctx context.Context, to Target) (exchange, error) {
	conn, err := to.dial(ctx, "tcp", to.Web)
	answers := bufio.NewReader(conn)
	return to.post(func(req *http.Request) (*http.Response, error) {
		deadline, _ := req.Context().Deadline()
		if err := errors.Join(conn.SetDeadline(deadline), req.Write(conn)); err != nil {
			return nil, err
		}
		return http.ReadResponse(answers, req)
	}), err
}

func openHTTP2(ctx context.Context, to Target) (exchange, error) {
	conn, err := to.dial(ctx, "tcp", to.Web)
	if err != nil {
		return nil, err
	}
	client, err := (&http2.Transport{AllowHTTP: true}).NewClientConn(conn) //nolint:staticcheck // net/http's own cannot be given a connection that is open
	return to.post(client.RoundTrip), err
}

func (to Target) post(roundTrip func(*http.Request) (*http.Response, error)) exchange {
	return func(ctx context.Context, payload []byte) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+to.Host+"/", bytes.NewReader(payload))
		if err != nil {
			return err
		}
		resp, err := roundTrip(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		got, err := io.ReadAll(resp.Body)
		if resp.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s", resp.Status, got)
		}
		return compare(payload, got, err)
	}
}
