package admin

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// expiryNotice is how long before an expiry the warning starts.
const expiryNotice = 14 * 24 * time.Hour

// overdueCure is for a certificate that the appliance orders itself.
const overdueCure = "its renewal is overdue; look for CertificateFailed here, or on the replica that leads"

// Expiries is when the node's key and the served certificates end, as of one moment.
type Expiries struct {
	// key is zero if it never expires. tailnet and own are those of the first
	// certificate to expire, and zero if there is none.
	key, tailnet, own time.Time
	Problems          []exposure.Problem
	// Recheck is when time alone changes the Problems. It is zero if it never does.
	Recheck time.Time
	// leaves spares the next turn the parsing. A certificate that cannot be read is nil.
	leaves map[string]*x509.Certificate
}

// FindExpiries looks at what plan serves. key is when the node's key expires.
func FindExpiries(now, key time.Time, spec exposure.Spec, plan *exposure.Plan, last Expiries) Expiries {
	e := Expiries{key: key, leaves: map[string]*x509.Certificate{}}
	if !key.IsZero() && len(plan.Addrs) > 0 && e.reached(now, key.Add(-expiryNotice)) {
		e.warn(exposure.Origin{}, exposure.KeyExpiring, "the node's key expires at "+formatTime(key),
			"disable key expiry for this device, or tag it; otherwise it needs valid credentials to log in again")
	}
	origins := map[exposure.KeyPair]exposure.Origin{}
	for _, supplied := range spec.Supplied {
		origins[supplied.Pair] = supplied.Origin
	}
	for _, site := range slices.Backward(spec.Sites) {
		for _, cert := range slices.Backward(site.Certificates) {
			origins[cert.Pair] = cert.Origin
		}
	}
	for _, site := range plan.Sites() {
		for _, host := range slices.Sorted(maps.Keys(site.Certificates)) {
			pair := site.Certificates[host]
			leaf := e.newLeaf(pair, last)
			origin, isOwn := origins[pair]
			switch {
			case leaf == nil:
			case isOwn:
				e.addOwn(now, host, leaf, origin, plan.Problems)
			default:
				e.addIssued(now, host, leaf)
			}
		}
		for _, l := range site.Listeners {
			e.addVirtualHosts(now, l.Hosts, last, plan.Problems)
		}
	}
	return e
}

// newLeaf returns nil for a certificate that has been seen already, or cannot be read.
func (e *Expiries) newLeaf(pair exposure.KeyPair, last Expiries) *x509.Certificate {
	if _, seen := e.leaves[pair.Cert]; seen {
		return nil
	}
	leaf, parsed := last.leaves[pair.Cert]
	if !parsed {
		leaf = leafOf(pair)
	}
	e.leaves[pair.Cert] = leaf
	return leaf
}

func (e *Expiries) addVirtualHosts(now time.Time, hosts []exposure.PlannedHost, last Expiries, known []exposure.Problem) {
	for _, h := range hosts {
		for _, pair := range h.Pairs {
			if leaf := e.newLeaf(pair, last); leaf != nil {
				e.addOwn(now, cmp.Or(h.Host, "the listener"), leaf, h.Origin, known)
			}
		}
	}
}

func (e *Expiries) addOwn(now time.Time, host string, leaf *x509.Certificate, origin exposure.Origin, known []exposure.Problem) {
	e.own = earliest(e.own, leaf.NotAfter)
	// A source says that a certificate has expired only if it had when the source read it.
	reported := slices.ContainsFunc(known, func(p exposure.Problem) bool {
		return p.Reason == exposure.CertificateInvalid && p.Origin == origin.At(origin.Field+".secretName")
	})
	switch {
	case !e.reached(now, warnFrom(leaf)):
	case origin == exposure.DomainOrigin():
		e.warn(origin, exposure.CertificateExpiring, expiresAt(host, leaf), overdueCure)
	case !e.reached(now, leaf.NotAfter):
		e.warn(origin, exposure.CertificateExpiring, expiresAt(host, leaf), "renew it, and replace it in its Secret or its files")
	case !reported:
		e.Problems = append(e.Problems, exposure.NewProblem(origin, exposure.CertificateInvalid,
			fmt.Sprintf("the certificate for %s expired at %s", host, formatTime(leaf.NotAfter)), "renew it"))
	}
}

func (e *Expiries) addIssued(now time.Time, host string, leaf *x509.Certificate) {
	e.tailnet = earliest(e.tailnet, leaf.NotAfter)
	if e.reached(now, warnFrom(leaf)) {
		e.warn(exposure.Origin{}, exposure.CertificateExpiring, expiresAt(host, leaf), overdueCure)
	}
}

// reached reports whether it is past moment. If not, the outcome is good only until then.
func (e *Expiries) reached(now, moment time.Time) bool {
	if now.Before(moment) {
		e.Recheck = earliest(e.Recheck, moment)
		return false
	}
	return true
}

func (e *Expiries) warn(origin exposure.Origin, reason exposure.Reason, message, cure string) {
	e.Problems = append(e.Problems, exposure.NewProblem(origin, reason, message, cure).AsWarning())
}

// warnFrom leaves a short-lived certificate in peace until its renewal is overdue.
// That is due with a third of its life left, both here and for cert-manager.
func warnFrom(leaf *x509.Certificate) time.Time {
	return leaf.NotAfter.Add(-min(expiryNotice, leaf.NotAfter.Sub(leaf.NotBefore)/4))
}

func expiresAt(host string, leaf *x509.Certificate) string {
	return fmt.Sprintf("the certificate for %s expires at %s", host, formatTime(leaf.NotAfter))
}

func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// orEarlier returns the first expiry of each sort, and no Problems.
func (e Expiries) orEarlier(other Expiries) Expiries {
	return Expiries{key: earliest(e.key, other.key), tailnet: earliest(e.tailnet, other.tailnet), own: earliest(e.own, other.own)}
}

// earliest takes the zero time to mean never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func leafOf(pair exposure.KeyPair) *x509.Certificate {
	parsed, err := tls.X509KeyPair([]byte(pair.Cert), []byte(pair.Key))
	if err != nil {
		return nil
	}
	return parsed.Leaf
}
