package dnszone

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	queryTimeout = 5 * time.Second
	maxAliases   = 8
	// maxServers bounds the name servers of a zone that are waited for.
	maxServers   = 16
	pollInterval = 2 * time.Second
	resolverCure = "check that the domain is in public DNS; if this host's resolver has another view of it, give --acme-resolver"
)

// Resolver finds zones and their name servers.
type Resolver struct {
	// Servers are HOST:PORT. The first that answers is believed.
	Servers []string
	// ResolvConf, if set, is a file that names further servers. It is read at each use.
	ResolvConf string
}

func (r Resolver) servers() []string {
	servers := slices.Clone(r.Servers)
	config, err := dns.ClientConfigFromFile(r.ResolvConf)
	if err != nil {
		return servers
	}
	for _, server := range config.Servers {
		servers = append(servers, net.JoinHostPort(server, config.Port))
	}
	return servers
}

func plainName(fqdn string) string { return strings.ToLower(strings.TrimSuffix(fqdn, ".")) }

// query fails unless the server knows the answer, which may be that there is no such record.
func query(ctx context.Context, server, name string, kind uint16) ([]dns.RR, error) {
	question := new(dns.Msg).SetQuestion(dns.Fqdn(name), kind)
	client := dns.Client{Timeout: queryTimeout}
	reply, _, err := client.ExchangeContext(ctx, question, server)
	if err == nil && reply.Truncated {
		client.Net = "tcp"
		reply, _, err = client.ExchangeContext(ctx, question, server)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("ask %s: %w", server, withoutAddresses(err))
	case reply.Rcode != dns.RcodeSuccess && reply.Rcode != dns.RcodeNameError:
		return nil, fmt.Errorf("%s answered %s", server, dns.RcodeToString[reply.Rcode])
	case !reply.Authoritative && !reply.RecursionAvailable:
		return nil, fmt.Errorf("%s does not serve the name", server)
	}
	return reply.Answer, nil
}

// withoutAddresses drops the local port, which would make each failure look like a new one.
func withoutAddresses(err error) error {
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		return failure.Err
	}
	return err
}

func (r Resolver) lookUp(ctx context.Context, name string, kind uint16) ([]dns.RR, error) {
	failure := errors.New("no resolver is known")
	for _, server := range r.servers() {
		answer, err := query(ctx, server, name, kind)
		if err == nil {
			return answer, nil
		}
		failure = err
	}
	return nil, exposure.Mistakef("look up %s of %s: %w", dns.TypeToString[kind], name, failure).Cure(resolverCure)
}

// ownedBy returns the records of one type that name has itself.
func ownedBy[T dns.RR](name string, answer []dns.RR) (records []T) {
	for _, rr := range answer {
		if record, ok := rr.(T); ok && plainName(rr.Header().Name) == name {
			records = append(records, record)
		}
	}
	return records
}

// Follow returns the name at the end of name's CNAMEs, which may be name itself.
func (r Resolver) Follow(ctx context.Context, name string) (string, error) {
	for range maxAliases {
		answer, err := r.lookUp(ctx, name, dns.TypeCNAME)
		if err != nil {
			return "", err
		}
		aliases := ownedBy[*dns.CNAME](name, answer)
		if len(aliases) == 0 || r.isWildcards(ctx, name, aliases[0].Target) {
			return name, nil
		}
		name = plainName(aliases[0].Target)
	}
	return "", exposure.Mistakef("%s is behind more than %d CNAMEs", name, maxAliases).Cure("remove the loop")
}

// isWildcards reports whether the CNAME of name is that of the wildcard beside it. A record at name itself then takes its place.
func (r Resolver) isWildcards(ctx context.Context, name, target string) bool {
	wildcard := exposure.Wildcard(name)
	answer, _ := r.lookUp(ctx, wildcard, dns.TypeCNAME) // with no answer, the CNAME is followed
	return slices.ContainsFunc(ownedBy[*dns.CNAME](wildcard, answer), func(alias *dns.CNAME) bool { return alias.Target == target })
}

// Zone returns the one that name lies in.
func (r Resolver) Zone(ctx context.Context, name string) (string, error) {
	for zone := name; strings.Contains(zone, "."); _, zone, _ = strings.Cut(zone, ".") {
		answer, err := r.lookUp(ctx, zone, dns.TypeSOA)
		if err != nil {
			return "", err
		}
		if len(ownedBy[*dns.SOA](zone, answer)) > 0 {
			return zone, nil
		}
	}
	return "", exposure.Mistakef("no DNS zone holds %s", name).Cure(resolverCure)
}

// nameServers returns the addresses of each server of the zone that name lies in.
func (r Resolver) nameServers(ctx context.Context, name string) (map[string][]string, error) {
	zone, err := r.Zone(ctx, name)
	if err != nil {
		return nil, err
	}
	answer, err := r.lookUp(ctx, zone, dns.TypeNS)
	if err != nil {
		return nil, err
	}
	all := ownedBy[*dns.NS](zone, answer)
	servers := map[string][]string{}
	for _, server := range all[:min(len(all), maxServers)] {
		host := plainName(server.Ns)
		v4, _ := r.lookUp(ctx, host, dns.TypeA) // a server with no address is not waited for
		v6, _ := r.lookUp(ctx, host, dns.TypeAAAA)
		for _, rr := range slices.Concat(v4, v6) {
			if record, ok := recordOf(rr); ok && (record.Type == A || record.Type == AAAA) {
				servers[host] = append(servers[host], net.JoinHostPort(record.Value, "53"))
			}
		}
	}
	return servers, nil
}

// Await waits until each of the zone's name servers has a TXT record, or until deadline. If only servers
// that cannot be reached from here are left by then, it succeeds: the caller's peer may well reach them.
func (r Resolver) Await(ctx context.Context, record Record, deadline time.Time) error {
	servers, err := r.nameServers(ctx, record.Name)
	if err != nil {
		return err
	}
	for {
		lacking := ""
		for host, addrs := range servers {
			has, answered := serves(ctx, addrs, record)
			if has {
				delete(servers, host)
			} else if answered {
				lacking = max(lacking, host)
			}
		}
		isLate := time.Now().After(deadline)
		if len(servers) == 0 || isLate && lacking == "" {
			return ctx.Err()
		}
		if isLate {
			return exposure.Mistakef("the name server %s still lacks the TXT record of %s", lacking, record.Name).
				Cure("check that the provider's variables are for the zone that the public sees")
		}
		if !retry.Sleep(ctx, pollInterval, nil) {
			return ctx.Err()
		}
	}
}

// serves believes the first of a server's addresses that answers.
func serves(ctx context.Context, addrs []string, record Record) (has, answered bool) {
	for _, addr := range addrs {
		answer, err := query(ctx, addr, record.Name, dns.TypeTXT)
		if err != nil {
			continue
		}
		return slices.ContainsFunc(answer, func(rr dns.RR) bool {
			found, _ := recordOf(rr)
			return found == record
		}), true
	}
	return false, false
}

func recordOf(rr dns.RR) (_ Record, isKnown bool) {
	name := plainName(rr.Header().Name)
	switch rr := rr.(type) {
	case *dns.A:
		return Record{name, A, rr.A.String()}, true
	case *dns.AAAA:
		return Record{name, AAAA, rr.AAAA.String()}, true
	case *dns.CNAME:
		return Record{name, CNAME, plainName(rr.Target)}, true
	case *dns.TXT:
		return Record{name, TXT, strings.Join(rr.Txt, "")}, true
	}
	return Record{}, false
}
