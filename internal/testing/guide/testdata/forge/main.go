// Forge stands in for gitea/gitea: it answers HTTP on port 3000, and shows a host key over SSH on port 22.
package main

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"

	"golang.org/x/crypto/ssh"
)

func main() {
	go func() { log.Fatal(serveSSH()) }()
	log.Fatal(http.ListenAndServe(":3000", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "forge") })))
}

func serveSSH() error {
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return err
	}
	signer, err := ssh.NewSignerFromKey(key)
	if err != nil {
		return err
	}
	config := &ssh.ServerConfig{PublicKeyCallback: func(ssh.ConnMetadata, ssh.PublicKey) (*ssh.Permissions, error) {
		return nil, errors.New("it has no users")
	}}
	config.AddHostKey(signer)
	ln, err := net.Listen("tcp", ":22")
	if err != nil {
		return err
	}
	for {
		conn, err := ln.Accept()
		if err != nil {
			return err
		}
		go ssh.NewServerConn(conn, config) // it closes a connection that fails to log in, as all do
	}
}
