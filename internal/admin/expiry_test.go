package admin

import (
	"fmt"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
)

const day = 24 * time.Hour

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCertificateExpiryIsAnnounced(t *testing.T) {
	t.Parallel()
	ca, err := pki.NewAuthority("test")
	must(t, err)
	now := time.Now().Truncate(time.Second)
	issue := func(host string, life time.Duration) exposure.KeyPair {
		cert, err := ca.Issue(now.Add(life), host)
		must(t, err)
		return exposure.KeyPair{Cert: string(cert.CertPEM), Key: string(cert.KeyPEM)}
	}
	own, issued := issue("shop", 4*day), issue("node", 90*day)
	origin := exposure.Origin{Object: "ingress/default/shop", Field: "spec.tls[0]"}
	var spec exposure.Spec
	spec.Expose(exposure.Site{Certificates: []exposure.Certificate{{Origin: origin, Host: "shop", Pair: own}}})
	plan := &exposure.Plan{
		PlannedSite: exposure.PlannedSite{Certificates: map[string]exposure.KeyPair{"node": issued}},
		VIPs:        []exposure.PlannedSite{{Certificates: map[string]exposure.KeyPair{"shop": own}}},
	}
	var e Expiries
	at := now
	for _, want := range []string{
		"",
		"CertificateExpiring ingress/default/shop;",
		"CertificateInvalid ingress/default/shop;",
		"CertificateExpiring ;CertificateInvalid ingress/default/shop;",
	} {
		e = FindExpiries(at, time.Time{}, spec, plan, e)
		got := ""
		for _, p := range e.Problems {
			got += fmt.Sprintf("%s %s;", p.Reason, p.Object)
		}
		if got != want || !e.own.Equal(now.Add(4*day)) || !e.tailnet.Equal(now.Add(90*day)) {
			t.Errorf("after %v: got %q, want %q; the expiries are %v and %v", at.Sub(now), got, want, e.own, e.tailnet)
		}
		at = e.Recheck
	}
	if !at.IsZero() {
		t.Errorf("it looks again at %v", at)
	}
}
