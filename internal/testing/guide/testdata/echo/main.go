// Echo stands in for hashicorp/http-echo: it answers every request with -text.
package main

import (
	"flag"
	"fmt"
	"log"
	"net/http"
)

func main() {
	listen, text := flag.String("listen", ":5678", "the address"), flag.String("text", "hello-world", "the answer")
	flag.Parse()
	log.Fatal(http.ListenAndServe(*listen, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, *text) })))
}
