// Pod is the one program of the cluster's other image. With no argument it holds
// a pod's namespaces open; with one, it answers HTTP on port 8080 with that text.
package main

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	if len(os.Args) > 1 {
		log.Fatal(http.ListenAndServe(":8080", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintf(w, "%s node=%s", os.Args[1], r.Header.Get("Tailscale-Node-Name"))
		})))
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	<-stop
}
