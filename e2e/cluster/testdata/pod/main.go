// Pod is the one program of the cluster's other image. With no argument it holds
// a pod's namespaces open; with one, it answers HTTP on port 8080 with that text,
// and echoes UDP there. With `query ADDR`, it prints what PostgreSQL there answers.
// With CoreDNS's arguments it stands in for that, and answers each question with no record.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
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
	server := &http.Server{Addr: ":8080", Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%s node=%s", os.Args[1], r.Header.Get("Tailscale-Node-Name"))
	})}
	if len(os.Args) > 1 {
		go func() { log.Fatal(serveUDP(":8080", func([]byte) {})) }()
		go func() { log.Print(server.ListenAndServe()) }()
	}
	<-stop
	// As a usual app does, it finishes the requests that it has, and takes no more.
	if err := server.Shutdown(context.Background()); err != nil {
		log.Print(err)
	}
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
