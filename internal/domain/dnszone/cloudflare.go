package dnszone

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/libdns/cloudflare"
	"github.com/libdns/libdns"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

var cloudflareLimits = retry.Limits{Server: "Cloudflare", Default: time.Minute, Growth: 10 * time.Minute, Max: time.Hour}

// Cloudflare changes a zone through that provider's API.
type Cloudflare struct {
	api      *cloudflare.Provider
	resolver Resolver
}

// NewCloudflare contacts nothing. zoneToken may be empty.
func NewCloudflare(token, zoneToken string, resolver Resolver, transport http.RoundTripper) *Cloudflare {
	client := &http.Client{Timeout: time.Minute, Transport: retry.Transport{Pause: retry.NewPause(cloudflareLimits), Next: transport}}
	return &Cloudflare{&cloudflare.Provider{APIToken: token, ZoneToken: zoneToken, HTTPClient: client}, resolver}
}

// Format prints no token, whatever the verb.
func (*Cloudflare) Format(f fmt.State, _ rune) { fmt.Fprint(f, "Cloudflare") }

// Add fails if the record is there.
func (p *Cloudflare) Add(ctx context.Context, record Record) error {
	return p.change(ctx, record, p.api.AppendRecords)
}

// Remove changes nothing if the record is not there.
func (p *Cloudflare) Remove(ctx context.Context, record Record) error {
	return p.change(ctx, record, p.api.DeleteRecords)
}

type libdnsCall func(ctx context.Context, zone string, records []libdns.Record) ([]libdns.Record, error)

func (p *Cloudflare) change(ctx context.Context, record Record, call libdnsCall) error {
	zone, err := p.resolver.Zone(ctx, record.Name)
	if err != nil {
		return err
	}
	rr := libdns.RR{Name: libdns.RelativeName(record.Name, zone), Type: string(record.Type), Data: record.Value, TTL: ttl}
	typed, err := rr.Parse()
	if err != nil {
		return err
	}
	_, err = call(ctx, zone+".", []libdns.Record{typed})
	return cloudflareFailure(err)
}

// Read lists the whole zone.
func (p *Cloudflare) Read(ctx context.Context, domain string, names []string) (records []Record, err error) {
	zone, err := p.resolver.Zone(ctx, domain)
	if err != nil {
		return nil, err
	}
	all, err := p.api.GetRecords(ctx, zone+".")
	if err != nil {
		return nil, cloudflareFailure(err)
	}
	for _, found := range all {
		rr := found.RR()
		record := Record{plainName(libdns.AbsoluteName(rr.Name, zone+".")), Type(rr.Type), rr.Data}
		if slices.Contains([]Type{A, AAAA, CNAME, TXT}, record.Type) && slices.Contains(names, record.Name) {
			records = append(records, record)
		}
	}
	return records, nil
}

func cloudflareFailure(err error) error {
	if err == nil {
		return nil
	}
	if pause, paused := errors.AsType[retry.PausedError](err); paused {
		return exposure.Mistakef("%w", pause).Cure("wait")
	}
	return exposure.Mistakef("call Cloudflare: %w", err).
		Cure("check that api.cloudflare.com can be reached, and that CF_DNS_API_TOKEN may read the zone and edit its DNS")
}
