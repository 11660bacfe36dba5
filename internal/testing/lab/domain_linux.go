package lab

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
)

const (
	// DomainName is the user's own domain.
	DomainName = "example.test"

	knotProgram = "/usr/sbin/knotd"
	tsigKey     = "lab"
)

// knotConfig's verbs are the address, the key's name and secret, the directory for state, and the zone.
const knotConfig = `
server:
  listen: %[1]s@53
  rundir: %[4]s
  udp-workers: 1
  tcp-workers: 1
  background-workers: 1
log:
  - target: stderr
    any: info
database:
  storage: %[4]s
key:
  - id: %[2]s
    algorithm: hmac-sha256
    secret: %[3]s
acl:
  - id: update
    key: %[2]s
    action: update
template:
  - id: default
    file: /zone
    zonefile-sync: -1
    acl: update
zone:
  - domain: %[5]s
`

// Domain is a name server that takes updates by RFC 2136, and a Pebble that validates against it. The server is Knot.
type Domain struct {
	*Pebble
	// Addr has both. Secret is that of the TSIG key.
	Addr   netip.Addr
	Secret string

	host *Host
}

// Domain starts one on the LAN, whose certificates are valid for lifetime.
func (l *Lab) Domain(t testing.TB, lifetime time.Duration) *Domain {
	t.Helper()
	return l.newHost(t, "domain", l.lan).ServeDomain(t, lifetime)
}

// ServeDomain starts one at the IPv4 address of h, which must have no other name server or Pebble.
func (h *Host) ServeDomain(t testing.TB, lifetime time.Duration) *Domain {
	t.Helper()
	_, err := os.Stat(knotProgram)
	Need(t, "Debian's knot; `make deps` installs it", err)
	d := &Domain{Addr: h.IPv4, Secret: base64.StdEncoding.EncodeToString(Random(32)), host: h}
	c := NewContainer(t, h, t.TempDir(), 0)
	c.Capabilities = []uintptr{unix.CAP_NET_BIND_SERVICE}
	c.bindSystem(t)
	c.Install(t, t.TempDir(), "/tmp")
	c.WriteFile(t, "/zone", fmt.Sprintf("@ 60 SOA ns admin 1 3600 600 86400 1\n@ 60 NS ns\nns 60 A %s\n", d.Addr))
	c.WriteFile(t, "/knot.conf", fmt.Sprintf(knotConfig, d.Addr, tsigKey, d.Secret, StateDir, DomainName))
	c.start(t, knotProgram, "--config", "/knot.conf")
	WaitFor(t, "knot to serve the zone", func() error {
		_, err := d.exchange(new(dns.Msg).SetQuestion(DomainName+".", dns.TypeSOA))
		return err
	})
	d.Pebble = h.servePebble(t, d.Addr, lifetime)
	return d
}

// Directory returns the URL for --acme-directory.
func (d *Domain) Directory() string { return d.url(proxyPort, "/dir") }

// ProviderEnv returns the variables of RFC 2136.
func (d *Domain) ProviderEnv() []string {
	return []string{
		"RFC2136_NAMESERVER=" + d.Addr.String(), "RFC2136_TSIG_KEY=" + tsigKey,
		"RFC2136_TSIG_SECRET=" + d.Secret, "RFC2136_TSIG_ALGORITHM=hmac-sha256",
	}
}

// Serve gives --domain, and all that it needs, to the processes that pod starts from now on.
func (d *Domain) Serve(t testing.TB, pod *Pod) {
	t.Helper()
	pod.WriteFile(t, "/acme.pem", d.TrustPEM())
	pod.Env = slices.Concat(pod.Env, d.ProviderEnv(), []string{"LEGO_CA_CERTIFICATES=/acme.pem"})
	pod.Flags = append(pod.Flags, "--domain", DomainName, "--acme-directory", d.Directory())
}

// Values returns those of a name's records of one type, sorted, as a zone file has them.
func (d *Domain) Values(t testing.TB, name, kind string) (values []string) {
	t.Helper()
	reply, err := d.exchange(new(dns.Msg).SetQuestion(name+".", dns.StringToType[kind]))
	Must(t, "look up "+name, err)
	for _, rr := range reply.Answer {
		values = append(values, strings.TrimPrefix(rr.String(), rr.Header().String()))
	}
	slices.Sort(values)
	return values
}

// Add adds a record to DomainName's zone. It is written as in a zone file, with its name in full.
func (d *Domain) Add(record string) error { return d.update(record, (*dns.Msg).Insert) }

// Remove undoes Add.
func (d *Domain) Remove(record string) error { return d.update(record, (*dns.Msg).Remove) }

func (d *Domain) update(record string, change func(*dns.Msg, []dns.RR)) error {
	rr, err := dns.NewRR(record)
	if err != nil {
		return err
	}
	request := new(dns.Msg).SetUpdate(DomainName + ".")
	change(request, []dns.RR{rr})
	_, err = d.exchange(request.SetTsig(tsigKey+".", dns.HmacSHA256, 300, time.Now().Unix()))
	return err
}

func (d *Domain) exchange(request *dns.Msg) (*dns.Msg, error) {
	conn, err := d.host.DialContext(context.Background(), "tcp", netip.AddrPortFrom(d.Addr, 53).String())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	client := dns.Client{Timeout: Patience, TsigSecret: map[string]string{tsigKey + ".": d.Secret}}
	reply, _, err := client.ExchangeWithConn(request, &dns.Conn{Conn: conn})
	if err == nil && reply.Rcode != dns.RcodeSuccess && reply.Rcode != dns.RcodeNameError {
		err = fmt.Errorf("knot answered %s", dns.RcodeToString[reply.Rcode])
	}
	return reply, err
}
