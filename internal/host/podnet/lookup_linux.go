package podnet

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/egress"
)

const (
	// ownResolverTimeout leaves the rest of a lookup's time to the tailnet's resolver.
	ownResolverTimeout = 3 * time.Second
	maxOwnNames        = 4096
)

// Lookup resolves a backend's name. While resolv.conf names the tailnet's resolver, the resolvers
// that the host had are still asked first, since only they know the names of its neighbours.
func (n *Network) Lookup(ctx context.Context, family, name string) ([]netip.Addr, error) {
	own := ownResolver{servers: n.resolvConf.resolvers()}
	_, isTailnets := egress.ResolversFor(*n.tailnetDNS.Load(), strings.ToLower(strings.TrimSuffix(name, ".")))
	if !n.plan.Load().Outbound.AcceptDNS || len(own.servers) == 0 || isTailnets || isInHostsFile(ctx, name) {
		return backend.SystemLookup(ctx, family, name)
	}
	_, original := n.resolvConf.read()
	own.names = searchNames(original, name)
	addrs, err := own.lookup(ctx, family)
	if err == nil {
		n.ownNames.add(name)
	}
	// A container that has stopped must not be replaced by a peer of the same name.
	if err == nil || n.ownNames.has(name) {
		return addrs, err
	}
	otherFamily := map[string]string{"ip4": "ip6", "ip6": "ip4"}[family]
	if _, otherErr := own.lookup(ctx, otherFamily); otherErr == nil {
		return nil, err
	}
	return backend.SystemLookup(ctx, family, name)
}

func isInHostsFile(ctx context.Context, name string) bool {
	withoutDNS := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.ErrUnsupported
	}}
	_, err := withoutDNS.LookupNetIP(ctx, "ip", name)
	return err == nil
}

// searchNames returns the full names that a resolver with these settings would try, in order.
func searchNames(settings, name string) (names []string) {
	if strings.HasSuffix(name, ".") {
		return []string{name}
	}
	var domains []string
	dots := 1
	for line := range strings.Lines(settings) {
		keyword, values := cutWord(line)
		if keyword == "search" || keyword == "domain" {
			domains = values
		}
		for _, value := range values {
			if number, isDots := strings.CutPrefix(value, "ndots:"); isDots && keyword == "options" {
				dots, _ = strconv.Atoi(number) // package net also takes 0 for what it cannot read
			}
		}
	}
	for _, domain := range domains {
		if domain != "." {
			names = append(names, name+"."+strings.TrimSuffix(domain, ".")+".")
		}
	}
	if strings.Count(name, ".") >= dots {
		return slices.Insert(names, 0, name+".")
	}
	return append(names, name+".")
}

// ownResolver asks the host's own servers for the full forms of one name.
type ownResolver struct {
	servers []netip.AddrPort
	names   []string
}

// lookup gives each server its share of the time, and goes on to the next only after a failure.
func (r ownResolver) lookup(ctx context.Context, family string) (addrs []netip.Addr, err error) {
	for _, server := range r.servers {
		limited, cancel := context.WithTimeout(ctx, ownResolverTimeout/time.Duration(len(r.servers)))
		addrs, err = r.ask(limited, server, family)
		cancel()
		if err == nil || isNotFound(err) {
			break
		}
	}
	return addrs, err
}

// ask returns the first failure if no name is found. Docker fails for the search domains that it cannot pass on.
func (r ownResolver) ask(ctx context.Context, server netip.AddrPort, family string) (_ []netip.Addr, failure error) {
	resolver := net.Resolver{PreferGo: true, StrictErrors: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.String())
	}}
	for _, name := range r.names {
		addrs, err := resolver.LookupNetIP(ctx, family, name)
		if err == nil {
			return addrs, nil
		}
		if failure == nil || isNotFound(failure) {
			failure = err
		}
	}
	return nil, failure
}

func isNotFound(err error) bool {
	dnsErr, ok := errors.AsType[*net.DNSError](err)
	return ok && dnsErr.IsNotFound
}

// nameSet holds the names that the host's own resolvers have known. The zero value is ready to use.
type nameSet struct {
	mu    sync.Mutex
	names map[string]bool
}

func (s *nameSet) add(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.names == nil || len(s.names) >= maxOwnNames {
		s.names = map[string]bool{}
	}
	s.names[name] = true
}

func (s *nameSet) has(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.names[name]
}
