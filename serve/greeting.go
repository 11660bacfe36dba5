package serve

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// Greeting is the first that a client has said. The zero value stands for one that was not read.
type Greeting struct {
	// Host is in lower case, and empty if it names none.
	Host    string
	isWhole bool
	read    []byte
}

// greetingReader keeps what is read, and answers nothing.
type greetingReader struct {
	net.Conn
	read bytes.Buffer
}

func (g *greetingReader) Read(b []byte) (int, error) {
	n, err := g.Conn.Read(b)
	g.read.Write(b[:n])
	return n, err
}

func (*greetingReader) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

// ReadGreeting reads a TLS client's hello, which TLS bounds, or the head of a plain request.
func ReadGreeting(conn net.Conn, isTLS bool, timeout time.Duration) (g Greeting) {
	reader := &greetingReader{Conn: conn}
	_ = conn.SetReadDeadline(time.Now().Add(timeout)) // a closed connection shows in the read
	if isTLS {
		_ = tls.Server(reader, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			g.Host, g.isWhole = hello.ServerName, true
			return nil, errors.ErrUnsupported
		}}).Handshake() // it always fails
	} else if r, err := http.ReadRequest(bufio.NewReader(io.LimitReader(reader, maxHeaderBytes))); err == nil {
		g.Host, g.isWhole = strings.TrimSuffix((&url.URL{Host: r.Host}).Hostname(), "."), true
	}
	_ = conn.SetReadDeadline(time.Time{})
	g.Host, g.read = strings.ToLower(g.Host), reader.read.Bytes()
	return g
}
