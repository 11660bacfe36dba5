package main

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"net"
	"net/mail"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/domain"
	"github.com/tsappliance/tsappliance/internal/domain/dnszone"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
)

const letsEncrypt = "https://acme-v02.api.letsencrypt.org/directory"

// domainFlags say how the certificate and the records of --domain are kept.
type domainFlags struct {
	ACMEDirectory string `name:"acme-directory" placeholder:"URL" help:"The authority that certifies --domain, whose terms you accept (default: Let's Encrypt)."`
	ACMEEmail     string `name:"acme-email" placeholder:"ADDRESS" help:"The contact of a new account with that authority."`
	ACMEResolver  string `name:"acme-resolver" placeholder:"HOST[:PORT]" help:"Find the zone of --domain with this resolver, if the host's own has a private view of it."`
	DNSRecords    bool   `name:"dns-records" help:"Keep A and AAAA records for the hosts under --domain, with its DNS provider."`
	ExtraRecords  string `placeholder:"FILE" help:"Keep those records in this file, which is headscale's dns.extra_records_path."`
}

// domainName returns --domain as DNS spells it, or "".
func (f certificateFlags) domainName() (string, error) {
	if f.Domain == "" {
		return "", nil
	}
	const longest = 253 - len("_acme-challenge.")
	name := strings.ToLower(strings.TrimSuffix(strings.TrimSpace(f.Domain), "."))
	_, addrErr := netip.ParseAddr(name)
	isName := addrErr != nil && len(name) <= longest && strings.Contains(name, ".")
	for label := range strings.SplitSeq(name, ".") {
		isName = isName && validation.IsDNS1123Label(label) == nil
	}
	switch {
	case !isName:
		return "", usagef("--domain: %q is not a domain; write one such as home.example.com, with no *", f.Domain)
	case strings.HasSuffix("."+name, ".ts.net"):
		return "", usagef("--domain: %s is Tailscale's, and the tailnet certifies its names; give a domain whose DNS you control", name)
	}
	return name, nil
}

// promised stands, in check, for the certificate that run would get.
func (f certificateFlags) promised() (exposure.Spec, error) {
	name, err := f.domainName()
	if name == "" {
		return exposure.Spec{}, err
	}
	standIn, err := pki.SelfSigned(time.Now().AddDate(1, 0, 0), "*."+name)
	pair := exposure.KeyPair{Cert: string(standIn.CertPEM), Key: string(standIn.KeyPEM)}
	return exposure.Spec{Supplied: []exposure.Supplied{{Origin: exposure.DomainOrigin(), Pair: pair, Names: domain.Names(name)}}}, err
}

func (s *settings) applyDomain(cfg *appliance.Config) error {
	name, err := s.Files.Certificates.domainName()
	if err != nil || name == "" && s.Domain == (domainFlags{}) {
		return err
	}
	if name != "" && s.Domain.keepsRecords() && cfg.Node.Ephemeral && cfg.Group == nil {
		return usagef("--dns-records and --extra-records need stored state, to know their records after a restart; give --state-dir, and no --ephemeral")
	}
	cfg.Domain, err = s.Domain.config(name)
	return err
}

func (f domainFlags) keepsRecords() bool { return f.DNSRecords || f.ExtraRecords != "" }

// config reads the provider's variables too.
func (f domainFlags) config(name string) (own *domain.Config, err error) {
	if name == "" {
		return nil, usagef("--acme-directory, --acme-email, --acme-resolver, --dns-records and --extra-records have no effect without --domain; add it")
	}
	own = &domain.Config{Name: name, Directory: cmp.Or(f.ACMEDirectory, letsEncrypt), Email: f.ACMEEmail, ExtraRecords: f.ExtraRecords}
	if err := f.check(); err != nil {
		return nil, err
	}
	if own.Resolver, err = f.resolver(); err != nil {
		return nil, err
	}
	if own.Roots, err = authorityRoots(); err != nil {
		return nil, err
	}
	variables := new(providerVariables)
	if err := variables.apply(own); err != nil {
		return nil, err
	}
	if editor, isEditor := own.Provider.(dnszone.Editor); f.DNSRecords && !isEditor {
		return nil, usagef("--dns-records: EXEC_PATH sets only the records of challenges; use Cloudflare or RFC 2136, or --extra-records")
	} else if f.DNSRecords {
		own.Zone = editor
	}
	digest := sha256.Sum256(fmt.Appendf(nil, "%q", append(variables.values,
		name, own.Directory, f.ACMEEmail, f.ACMEResolver, os.Getenv("LEGO_CA_CERTIFICATES"))))
	own.Digest = fmt.Sprintf("%x", digest[:4])
	return own, nil
}

func (f domainFlags) check() error {
	if u, err := url.Parse(f.ACMEDirectory); f.ACMEDirectory != "" && (err != nil || u.Scheme != "https" || u.Host == "" || u.User != nil) {
		return usagef("--acme-directory: it is not an HTTPS URL with no login; write one such as %s", letsEncrypt)
	}
	if address, err := mail.ParseAddress(f.ACMEEmail); f.ACMEEmail != "" && (err != nil || address.Address != f.ACMEEmail) {
		return usagef("--acme-email: %q is not an e-mail address; write one such as ann@example.com", f.ACMEEmail)
	}
	if info, err := os.Stat(f.ExtraRecords); err == nil && !info.Mode().IsRegular() {
		return usagef("--extra-records: %s is not a file; name the one that headscale has as dns.extra_records_path", f.ExtraRecords)
	}
	return nil
}

func (f domainFlags) resolver() (dnszone.Resolver, error) {
	if f.ACMEResolver == "" {
		return dnszone.Resolver{ResolvConf: resolvConf}, nil
	}
	server, err := dnsServer("--acme-resolver", f.ACMEResolver)
	return dnszone.Resolver{Servers: []string{server}}, err
}

// dnsServer returns HOST:PORT.
func dnsServer(setting, text string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.Trim(text, "[]"), "53"
	}
	_, addrErr := netip.ParseAddr(host)
	_, portErr := exposure.ParsePort(port)
	isName := validation.IsDNS1123Subdomain(strings.ToLower(strings.TrimSuffix(host, "."))) == nil
	if portErr != nil || addrErr != nil && !isName {
		return "", usagef("%s: %q is not HOST[:PORT]; write one such as 192.0.2.53 or ns.example.com:53", setting, text)
	}
	return net.JoinHostPort(host, port), nil
}

// authorityRoots returns nil for the system's.
func authorityRoots() (*x509.CertPool, error) {
	paths := filepath.SplitList(os.Getenv("LEGO_CA_CERTIFICATES"))
	if len(paths) == 0 {
		return nil, nil //nolint:nilnil // the system's
	}
	roots := x509.NewCertPool()
	for _, path := range paths {
		text, err := readSmallFile(path)
		if err != nil {
			return nil, usagef("LEGO_CA_CERTIFICATES: %w; mount the file", err)
		}
		if !roots.AppendCertsFromPEM([]byte(text)) {
			return nil, usagef("LEGO_CA_CERTIFICATES: %s holds no certificate; give the authority's root in PEM", path)
		}
	}
	return roots, nil
}
