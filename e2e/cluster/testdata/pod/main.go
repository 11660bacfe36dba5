// Pod is the one program of the cluster's other image. With no argument it holds
// a pod's namespaces open; with one, it answers HTTP on port 8080 with that text,
// and echoes UDP there. For /sum it adds the checksum of the body. With `query ADDR`, it prints what PostgreSQL there answers.
// With CoreDNS's arguments it stands in for that, and answers each question with no record.
package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

func main() {
	if len(os.Args) == 3 && os.Args[1] == "-conf" {
		log.Fatal(serveUDP(":53", markAsAnswer))
	} else if len(os.Args) == 3 {
		fmt.Println(query(os.Args[2]))
		return
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	if len(os.Args) == 1 {
		<-stop
		return
	}
	go func() { log.Fatal(serveUDP(":8080", func([]byte) {})) }()
	serveHTTP(os.Args[1], stop)
}

// serveHTTP ends after stop, once no new connection comes. Closing at once, as Server.Shutdown
// does, has the kernel reset those in the queue, and no proxy may then send their POSTs again.
func serveHTTP(text string, stop <-chan os.Signal) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{Port: 8080})
	if err != nil {
		log.Fatal(err)
	}
	var open sync.WaitGroup
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/sum" {
				sum := sha256.New()
				_, _ = io.Copy(sum, r.Body) // the client compares the sum
				fmt.Fprintf(w, "%s %x", text, sum.Sum(nil))
				return
			}
			fmt.Fprintf(w, "%s node=%s", text, r.Header.Get("Tailscale-Node-Name"))
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				open.Add(1)
			} else if state == http.StateClosed {
				open.Done()
			}
		},
	}
	draining := &drainingListener{TCPListener: ln}
	go func() {
		<-stop
		draining.stopping.Store(true)
		draining.extend()
	}()
	log.Print(server.Serve(draining))
	server.SetKeepAlivesEnabled(false)
	open.Wait()
}

// drainingListener closes at the first lull after it has begun to stop.
type drainingListener struct {
	*net.TCPListener
	stopping atomic.Bool
}

func (l *drainingListener) extend() {
	const lull = 300 * time.Millisecond
	_ = l.SetDeadline(time.Now().Add(lull)) // a closed listener shows in Accept
}

func (l *drainingListener) Accept() (net.Conn, error) {
	if l.stopping.Load() {
		l.extend()
	}
	conn, err := l.TCPListener.Accept()
	if os.IsTimeout(err) {
		return nil, errors.Join(net.ErrClosed, l.Close())
	}
	return conn, err
}

func markAsAnswer(message []byte) {
	if len(message) > 2 {
		message[2] |= 0x80
	}
}

func serveUDP(addr string, change func([]byte)) error {
	conn, err := net.ListenPacket("udp", addr)
	if err != nil {
		return err
	}
	for buf := make([]byte, 2048); ; {
		n, from, err := conn.ReadFrom(buf)
		if err == nil {
			change(buf[:n])
			_, err = conn.WriteTo(buf[:n], from)
		}
		if err != nil {
			return err
		}
	}
}
