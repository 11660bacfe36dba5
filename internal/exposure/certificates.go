package exposure

import (
	"cmp"
	"fmt"
	"slices"
)

// KeyPair is a certificate chain and its key, in PEM. It prints as a placeholder.
type KeyPair struct {
	Cert, Key string `json:"-"`
}

func (KeyPair) String() string { return "[key pair]" }

// Format covers the verbs that pass String by, such as %#v.
func (p KeyPair) Format(f fmt.State, _ rune) { fmt.Fprint(f, p.String()) }

// Certificate asks for TLS on a host.
type Certificate struct {
	Origin Origin
	// Host is a name, a *.wildcard or NodeHost.
	Host string
	// Pair is the user's own. Without one, only the node's name can be served.
	Pair KeyPair
	// Names are those that Pair is valid for.
	Names []string
	// Missing says why there is no Pair.
	Missing string
	// Awaited is set if something else is to supply the Pair.
	Awaited bool
	// Implied marks one that is welcome but was not asked for.
	Implied bool
	// Default marks a Pair that is for any host with none of its own.
	Default bool
	// SecretName is where the Pair was looked for, if anywhere.
	SecretName string
}

// Supplied is a certificate that the user gives for no host in particular.
type Supplied struct {
	Origin Origin
	// Pair is empty while the certificate is awaited.
	Pair KeyPair
	// Names are those that Pair is valid for. With none, it stands for the node's name.
	Names []string
	// IsFailing is set if there is no Pair, and the last order for one has failed.
	IsFailing bool
}

// DomainOrigin is that of the certificate which the appliance gets for the user's own domain.
func DomainOrigin() Origin { return Origin{Field: "--domain"} }

// suppliedFor returns a Certificate for each name that is supplied, if the Site has a use for any.
func (c *compiler) suppliedFor(site Site) (certs []Certificate) {
	if !slices.ContainsFunc(site.Listeners, Listener.isTLS) {
		return nil
	}
	for _, s := range c.supplied {
		hosts := s.Names
		if len(hosts) == 0 {
			hosts = []string{NodeHost}
		}
		for _, host := range hosts {
			certs = append(certs, Certificate{Origin: s.Origin, Host: host, Pair: s.Pair, Names: s.Names, Implied: true, Default: true})
		}
	}
	return certs
}

// Issued is the outcome so far of asking the tailnet for a certificate.
type Issued struct {
	Pair KeyPair
	Err  string
	// PausedUntil is set if Err is that the authority has asked for a pause, and says when that ends.
	PausedUntil string
}

// certifiedHosts are those that have a certificate or can expect one.
type certifiedHosts struct{ hosts, wildcards map[string]bool }

func (c certifiedHosts) add(host string) { c.hosts[host], c.wildcards[Wildcard(host)] = true, true }

// cover reports whether some name that a rule's host matches is among them.
func (c certifiedHosts) cover(host string) bool {
	if host == "" {
		return len(c.hosts) > 0
	}
	return c.hosts[host] || c.hosts[Wildcard(host)] || c.wildcards[host]
}

// certificates fills in the Site's certificates.
func (c *compiler) certificates(site Site) certifiedHosts {
	p := c.site
	p.Certificates = map[string]KeyPair{}
	hosts := certifiedHosts{map[string]bool{}, map[string]bool{}}
	owners := map[string]Certificate{}
	asked := slices.Concat(site.Certificates, c.suppliedFor(site))
	slices.SortStableFunc(asked, func(a, b Certificate) int {
		return cmp.Or(compareBools(a.Implied, b.Implied), compareBools(a.Default, b.Default))
	})
	for _, cert := range asked {
		host := c.canonical(cert.Host)
		if c.yieldsToTailnet(cert) {
			continue
		}
		if have, taken := p.Certificates[host]; cert.Pair != (KeyPair{}) && !taken {
			p.Certificates[host], owners[host] = cert.Pair, cert
			hosts.add(host)
		} else if cert.Pair != (KeyPair{}) && have != cert.Pair && !cert.Implied && !cert.Default {
			c.report(NewProblem(cert.Origin, RuleConflict,
				fmt.Sprintf("%s already has its certificate from %s", host, owners[host].Origin), "name one Secret for each host"))
		}
	}
	nodeIsRouted := slices.ContainsFunc(site.Listeners, func(l Listener) bool {
		if l.VirtualHost != nil {
			return l.VirtualHost.SiteCertificate
		}
		return l.isTLS() && !l.isPassthrough() && (len(l.Streams) > 0 || slices.ContainsFunc(l.Rules, func(r Rule) bool {
			return (!r.Denies() || !l.Optional) && HostsOverlap(c.canonical(r.Host), p.FQDN)
		}))
	})
	for _, cert := range site.Certificates {
		host := c.canonical(cert.Host)
		owner, covered := owners[host]
		if !covered {
			owner, covered = owners[Wildcard(host)]
		}
		awaited, isAwaited := c.awaitedFor(host)
		switch {
		case owner.Default && cert.SecretName != "" && cert.Missing != "" && host != p.FQDN:
			c.report(NewProblem(cert.Origin, CertificateMissing,
				fmt.Sprintf("%s has the certificate of %s, since %s", host, owner.Origin, cert.Missing),
				"supply the Secret, or remove secretName").AsWarning())
		case covered, host != p.FQDN && cert.Implied:
		case isAwaited && cert.Implied:
		case isAwaited:
			c.report(awaited.lackedBy(cert.Origin, host))
		case host != p.FQDN && cert.Awaited:
			c.report(NewProblem(cert.Origin, CertificateMissing,
				fmt.Sprintf("%s has no certificate yet: %s", host, cert.Missing),
				"let cert-manager make the Secret; outside a cluster, add it to the files").AsWarning())
		case host != p.FQDN:
			c.report(NewProblem(cert.Origin, CertificateMissing,
				fmt.Sprintf("%s has no certificate: %s", host, cert.Missing),
				"supply a TLS Secret, --tls-cert or --domain for the host; the tailnet certifies only its own names"))
		case nodeIsRouted && c.tailnetCertificate(cert):
			hosts.add(host)
		}
	}
	return hosts
}

// yieldsToTailnet reports whether cert is a Secret for the node's name that is not
// valid for it. Charts often bring one, and the operator never reads it.
func (c *compiler) yieldsToTailnet(cert Certificate) bool {
	fqdn := c.site.FQDN
	if cert.Pair == (KeyPair{}) || c.canonical(cert.Host) != fqdn || !slices.Contains(c.facts.Grants.CertDomains, fqdn) ||
		slices.Contains(cert.Names, fqdn) || slices.Contains(cert.Names, Wildcard(fqdn)) {
		return false
	}
	if !cert.Default {
		c.report(NewProblem(cert.Origin, CertificateInvalid, "the Secret is not valid for "+fqdn+", so the tailnet's certificate is used",
			"remove secretName").AsWarning())
	}
	return true
}

// tailnetCertificate reports whether the node's name has a certificate or may get one.
func (c *compiler) tailnetCertificate(cert Certificate) bool {
	p, grants := c.site, c.facts.Grants
	switch listed := slices.Contains(grants.CertDomains, p.FQDN); {
	case cert.Implied && p.VIP.Addr.IsValid():
		return false // the node's name does not lead to this address
	case len(grants.Addrs) == 0:
		return !cert.Implied // before login, the tailnet has said nothing either way
	case p.VIP.Service != "" && len(grants.CertDomains) > 0 && (!listed || !p.State.Hosted()):
		if p.State.Granted() && !cert.Implied {
			c.report(NewProblem(cert.Origin.Whole(), CertificatePending, "the tailnet does not let this node certify "+p.FQDN+" yet", "wait").AsWarning())
		}
		return true
	}
	if !slices.Contains(grants.CertDomains, p.FQDN) {
		if !cert.Implied {
			c.report(NewProblem(cert.Origin.Whole(), HTTPSNotEnabled, "this tailnet issues no certificate for "+p.FQDN,
				"enable HTTPS in the tailnet's DNS settings; headscale cannot, so there supply a TLS Secret or --tls-cert, or serve plain HTTP"))
		}
		return false
	}
	if !slices.Contains(c.plan.WantedCertificates, p.FQDN) {
		c.plan.WantedCertificates = append(c.plan.WantedCertificates, p.FQDN)
	}
	issued := c.facts.Issued[p.FQDN]
	if issued.Pair != (KeyPair{}) {
		p.Certificates[p.FQDN] = issued.Pair
	}
	switch {
	case issued.Err != "":
		failed := NewProblem(cert.Origin.Whole(), CertificateFailed, fmt.Sprintf("get a certificate for %s: %s", p.FQDN, issued.Err),
			"check that the certificate authority can be reached; a rate limit is waited out")
		if issued.PausedUntil != "" {
			failed.Cure = fmt.Sprintf("wait: it is ordered again after %s; a tailnet gets %d new certificates a week",
				issued.PausedUntil, WeeklyCertificates)
		}
		failed.Warning = cert.Implied || issued.Pair != KeyPair{}
		c.report(failed)
	case issued.Pair == KeyPair{}:
		c.report(NewProblem(Origin{}, CertificatePending, "a certificate for "+p.FQDN+" has been ordered", "wait").AsWarning())
	}
	return true
}
