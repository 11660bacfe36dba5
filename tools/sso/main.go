// Command sso is an OpenID provider for tests, which signs everyone in as one user. Its arguments
// are the address to listen on, and its one client's ID and secret.
package main

import (
	"log"
	"net"
	"os"

	"github.com/oauth2-proxy/mockoidc"
)

func main() {
	provider, err := mockoidc.NewServer(nil)
	if err != nil {
		log.Fatal(err)
	}
	provider.ClientID, provider.ClientSecret = os.Args[2], os.Args[3]
	ln, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	if err := provider.Start(ln, nil); err != nil {
		log.Fatal(err)
	}
	select {}
}
