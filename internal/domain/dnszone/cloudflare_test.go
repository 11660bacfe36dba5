package dnszone

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/miekg/dns"
)

type apiRecord struct {
	ID      string `json:"id"`
	Name    string `json:"name"`
	Type    string `json:"type"`
	Content string `json:"content"`
}

// apiStandIn is as much of Cloudflare's API as is used, for the zone example.test.
type apiStandIn struct {
	mu        sync.Mutex
	records   []apiRecord
	requests  int
	isLimited bool
}

func (a *apiStandIn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.requests++
	query, path := r.URL.Query(), strings.TrimPrefix(r.URL.Path, "/client/v4/zones")
	token := map[bool]string{true: "Bearer zone-token", false: "Bearer dns-token"}[path == ""]
	var result any
	switch {
	case a.isLimited:
		w.Header().Set("Retry-After", "300")
		w.WriteHeader(http.StatusTooManyRequests)
	case r.Header.Get("Authorization") != token:
		w.WriteHeader(http.StatusForbidden)
	case path == "" && query.Get("name") == "example.test.":
		result = []apiRecord{{ID: "z", Name: "example.test"}}
	case r.Method == http.MethodPost:
		var record apiRecord
		_ = json.NewDecoder(r.Body).Decode(&record) // the test compares what is stored
		record.ID, record.Name = fmt.Sprint(a.requests), record.Name+".example.test"
		a.records, result = append(a.records, record), record
	case r.Method == http.MethodDelete:
		a.records = slices.DeleteFunc(a.records, func(record apiRecord) bool { return path == "/z/dns_records/"+record.ID })
	default:
		result = slices.DeleteFunc(slices.Clone(a.records), func(record apiRecord) bool {
			return query.Has("name") && (query.Get("name") != record.Name || query.Get("type") != record.Type) ||
				query.Has("content.exact") && query.Get("content.exact") != record.Content
		})
	}
	_ = json.NewEncoder(w).Encode(map[string]any{"result": result, "result_info": map[string]int{"per_page": 100, "total_count": len(a.records)}})
}

// serveZone returns a Resolver for a name server on loopback that has these records.
func serveZone(t *testing.T, records ...string) Resolver {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := &dns.Server{PacketConn: conn, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, request *dns.Msg) {
		reply, question := new(dns.Msg).SetReply(request), request.Question[0]
		reply.Authoritative = true
		for _, record := range records {
			if rr, _ := dns.NewRR(record); rr.Header().Name == question.Name && rr.Header().Rrtype == question.Qtype {
				reply.Answer = append(reply.Answer, rr)
			}
		}
		_ = w.WriteMsg(reply) // the client notices the loss
	})}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.ActivateAndServe() }) // ends with Close
	t.Cleanup(func() {
		_ = conn.Close()
		serving.Wait()
	})
	return Resolver{Servers: []string{conn.LocalAddr().String()}}
}

// newStandIn returns a provider whose every connection leads to the stand-in.
func newStandIn(t *testing.T, token string) (*Cloudflare, *apiStandIn) {
	api := new(apiStandIn)
	server := httptest.NewTLSServer(api)
	t.Cleanup(server.Close)
	transport := server.Client().Transport.(*http.Transport)
	transport.TLSClientConfig.ServerName = "example.com" // which its certificate is for
	transport.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
	}
	return NewCloudflare(token, "zone-token", serveZone(t, "example.test. SOA ns. admin. 1 1 1 1 1"), transport), api
}

func TestCloudflareChangesOnlyTheRecordThatItIsGiven(t *testing.T) {
	p, _ := newStandIn(t, "dns-token")
	const host, challenge = "shop.home.example.test", "_acme-challenge.home.example.test"
	kept := []Record{{host, A, "100.64.0.1"}, {host, AAAA, "fd7a::1"}, {challenge, TXT, "one"}}
	removed := []Record{{host, A, "100.64.0.2"}, {challenge, TXT, "two"}}
	for _, record := range slices.Concat(removed, kept, []Record{{"other.example.test", A, "192.0.2.1"}}) {
		if err := p.Add(t.Context(), record); err != nil {
			t.Fatal(err)
		}
	}
	for _, record := range removed {
		if err := p.Remove(t.Context(), record); err != nil {
			t.Fatal(err)
		}
	}
	got, err := p.Read(t.Context(), "home.example.test", []string{host, challenge})
	if err != nil || !slices.Equal(got, kept) {
		t.Errorf("the records are %v, %v; want %v", got, err, kept)
	}
}

func TestCloudflareRefusals(t *testing.T) {
	record := Record{"shop.example.test", A, "100.64.0.1"}
	p, api := newStandIn(t, "wrong-token")
	err := p.Add(t.Context(), record)
	if text := fmt.Sprintf("%v %#v", err, p); !strings.Contains(text, "403") || strings.Contains(text, "wrong-token") {
		t.Errorf("a wrong token gives %s", text)
	}
	api.isLimited, api.requests = true, 0
	for range 2 {
		if err := p.Add(t.Context(), record); err == nil || !strings.Contains(err.Error(), "is left alone until") {
			t.Errorf("a rate limit gives %v", err)
		}
	}
	if api.requests != 1 {
		t.Errorf("%d requests were made under a rate limit, want 1", api.requests)
	}
}

func TestFollow(t *testing.T) {
	r := serveZone(t, "_c.a.test. CNAME b.test.", "b.test. CNAME C.test.", "loop.a.test. CNAME loop.a.test.",
		"*.wild.test. CNAME proxy.test.", "_c.wild.test. CNAME proxy.test.")
	for name, want := range map[string]string{"_c.a.test": "c.test", "_c.b.test": "_c.b.test", "_c.wild.test": "_c.wild.test", "loop.a.test": ""} {
		if got, err := r.Follow(t.Context(), name); got != want || (err != nil) != (want == "") {
			t.Errorf("%s leads to %q, %v; want %q", name, got, err, want)
		}
	}
}
