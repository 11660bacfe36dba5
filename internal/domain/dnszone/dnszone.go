// Package dnszone reads and changes the DNS zone of the user's own domain: through Cloudflare,
// by RFC 2136, or with a program of the user's. Which records there should be is left to
// the caller. Nothing in it outlasts a call.
//
// Names are in lower case, and have no final dot.
package dnszone

import (
	"context"
	"time"
)

// ttl is the least that Cloudflare allows.
const ttl = time.Minute

// Type is that of a Record.
type Type string

// The types that are read or written.
const (
	A     Type = "A"
	AAAA  Type = "AAAA"
	CNAME Type = "CNAME"
	TXT   Type = "TXT"
)

// Record is one value of a name. That of a TXT record has no quotes.
type Record struct {
	Name  string
	Type  Type
	Value string
}

// Provider changes a zone. It touches no record but the one that it is given.
type Provider interface {
	Add(ctx context.Context, record Record) error
	Remove(ctx context.Context, record Record) error
}

// Editor is a Provider that can also read, and that takes records of every Type.
type Editor interface {
	Provider
	// Read returns the records that these names have themselves, and none that a wildcard lends them. All lie in domain.
	Read(ctx context.Context, domain string, names []string) ([]Record, error)
}
