package dnszone

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/miekg/dns"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	// tsigFudge is how many seconds the two clocks may differ by.
	tsigFudge   = 300
	rfc2136Cure = "check RFC2136_NAMESERVER and the RFC2136_TSIG_ variables, and that the server lets this key update the zone"
)

// TSIGAlgorithms are those that RFC2136 can sign with.
var TSIGAlgorithms = []string{"hmac-sha1", "hmac-sha224", "hmac-sha256", "hmac-sha384", "hmac-sha512"}

// RFC2136 sends dynamic updates to a zone's primary server.
type RFC2136 struct {
	// Server is HOST:PORT.
	Server string
	// Key, if set, names the TSIG key. Secret is in base64.
	Key, Secret, Algorithm string
}

// Format prints no secret, whatever the verb.
func (p *RFC2136) Format(f fmt.State, _ rune) { fmt.Fprint(f, p.Server) }

// Add changes nothing if the record is there.
func (p *RFC2136) Add(ctx context.Context, record Record) error {
	return p.update(ctx, record, (*dns.Msg).Insert)
}

// Remove changes nothing if the record is not there.
func (p *RFC2136) Remove(ctx context.Context, record Record) error {
	return p.update(ctx, record, (*dns.Msg).Remove)
}

func (p *RFC2136) zone(ctx context.Context, name string) (string, error) {
	zone, err := Resolver{Servers: []string{p.Server}}.Zone(ctx, name)
	if err != nil {
		return "", exposure.Mistakef("find the zone: %w", errors.Unwrap(err)).Cure(rfc2136Cure)
	}
	return zone, nil
}

func (p *RFC2136) update(ctx context.Context, record Record, change func(*dns.Msg, []dns.RR)) error {
	zone, err := p.zone(ctx, record.Name)
	if err != nil {
		return err
	}
	request := new(dns.Msg).SetUpdate(dns.Fqdn(zone))
	change(request, []dns.RR{wireForm(record)})
	reply, err := p.send(ctx, request)
	if err == nil && reply.Rcode != dns.RcodeSuccess {
		return p.refusal(reply)
	}
	return err
}

func wireForm(record Record) dns.RR {
	header := dns.RR_Header{
		Name: dns.Fqdn(record.Name), Rrtype: dns.StringToType[string(record.Type)], Class: dns.ClassINET, Ttl: uint32(ttl.Seconds()),
	}
	switch record.Type {
	case A:
		return &dns.A{Hdr: header, A: net.ParseIP(record.Value)}
	case AAAA:
		return &dns.AAAA{Hdr: header, AAAA: net.ParseIP(record.Value)}
	case CNAME:
		return &dns.CNAME{Hdr: header, Target: dns.Fqdn(record.Value)}
	}
	return &dns.TXT{Hdr: header, Txt: []string{record.Value}}
}

// send signs the request, and believes only a signed answer.
func (p *RFC2136) send(ctx context.Context, request *dns.Msg) (*dns.Msg, error) {
	client := dns.Client{Net: "tcp", Timeout: 2 * queryTimeout}
	if p.Key != "" {
		key := dns.CanonicalName(p.Key)
		client.TsigSecret = map[string]string{key: p.Secret}
		request.SetTsig(key, dns.Fqdn(p.Algorithm), tsigFudge, time.Now().Unix())
	}
	reply, _, err := client.ExchangeContext(ctx, request, p.Server)
	switch {
	case reply != nil && (reply.Rcode == dns.RcodeNotAuth || reply.Rcode == dns.RcodeRefused):
		return nil, p.refusal(reply)
	case err != nil:
		return nil, exposure.Mistakef("ask %s: %w", p.Server, withoutAddresses(err)).Cure(rfc2136Cure)
	case p.Key != "" && reply.IsTsig() == nil:
		return nil, exposure.Mistakef("%s did not sign its answer", p.Server).Cure(rfc2136Cure)
	}
	return reply, nil
}

func (p *RFC2136) refusal(reply *dns.Msg) error {
	code := dns.RcodeToString[reply.Rcode]
	if signature := reply.IsTsig(); signature != nil && signature.Error != 0 {
		code += " (" + dns.RcodeToString[int(signature.Error)] + ")"
	}
	return exposure.Mistakef("%s answered %s", p.Server, code).Cure(rfc2136Cure)
}

// Read asks for each name, since a key that may update a zone often may not transfer it.
func (p *RFC2136) Read(ctx context.Context, domain string, names []string) (records []Record, err error) {
	zone, err := p.zone(ctx, domain)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		for _, kind := range []Type{A, AAAA, CNAME, TXT} {
			found, err := p.readSet(ctx, zone, name, kind)
			if err != nil {
				return nil, err
			}
			records = append(records, found...)
		}
	}
	return records, nil
}

func (p *RFC2136) readSet(ctx context.Context, zone, name string, kind Type) (records []Record, err error) {
	reply, err := p.send(ctx, new(dns.Msg).SetQuestion(dns.Fqdn(name), dns.StringToType[string(kind)]))
	if err != nil {
		return nil, err
	}
	if reply.Rcode != dns.RcodeSuccess && reply.Rcode != dns.RcodeNameError {
		return nil, p.refusal(reply)
	}
	for _, rr := range reply.Answer {
		if record, _ := recordOf(rr); record.Name == name && record.Type == kind {
			records = append(records, record)
		}
	}
	if len(records) == 0 {
		return nil, nil
	}
	// A wildcard answers a query, but does not meet an update's prerequisite.
	probe := new(dns.Msg).SetUpdate(dns.Fqdn(zone))
	probe.RRsetUsed([]dns.RR{wireForm(records[0])})
	reply, err = p.send(ctx, probe)
	switch {
	case err != nil:
		return nil, err
	case reply.Rcode == dns.RcodeNXRrset:
		return nil, nil
	case reply.Rcode != dns.RcodeSuccess:
		return nil, p.refusal(reply)
	}
	return records, nil
}
