// Pod is the one program of the cluster's other image. With no argument it holds
// a pod's namespaces open; with one, it answers HTTP on port 8080 with that text,
// and echoes UDP there. With `query ADDR`, it prints what PostgreSQL there answers.
// With CoreDNS's arguments it stands in for that, and answers each question with no record.
package main

import (
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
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

// serveHTTP answers every connection that it has taken before stop, and takes no more.
// Server.Shutdown would hang up on one whose request it had yet to read.
func serveHTTP(text string, stop <-chan os.Signal) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{Port: 8080})
	if err != nil {
		log.Fatal(err)
	}
	var open sync.WaitGroup
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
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
	go func() {
		<-stop
		if err := dropSYNs(ln); err != nil {
			log.Fatal(err)
		}
		_ = ln.SetDeadline(time.Now().Add(200 * time.Millisecond)) // for those that wait to be accepted
	}()
	log.Print(server.Serve(closingListener{ln}))
	server.SetKeepAlivesEnabled(false)
	open.Wait()
}

// dropSYNs lets the queue run empty. The kernel resets whatever is in it when a listener closes.
func dropSYNs(ln *net.TCPListener) error {
	const flagsOffset, syn, whole = 13, 0x02, 1<<32 - 1
	program, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: flagsOffset, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: syn, SkipTrue: 1},
		bpf.RetConstant{Val: whole},
		bpf.RetConstant{Val: 0},
	})
	if err != nil {
		return err
	}
	filter := make([]unix.SockFilter, len(program))
	for i, step := range program {
		filter[i] = unix.SockFilter{Code: step.Op, Jt: step.Jt, Jf: step.Jf, K: step.K}
	}
	raw, err := ln.SyscallConn()
	if err != nil {
		return err
	}
	var attachErr error
	err = raw.Control(func(fd uintptr) {
		attachErr = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
	})
	return errors.Join(err, attachErr)
}

// closingListener closes at its deadline.
type closingListener struct{ net.Listener }

func (l closingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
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
