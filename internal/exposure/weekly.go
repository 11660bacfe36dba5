package exposure

import (
	"fmt"
	"net/netip"
	"slices"
)

// WeeklyCertificates is how many new certificates a tailnet gets in a week. Renewals do not count.
const WeeklyCertificates = 50

// WeeklyLimit returns a warning if the Fleet's nodes and Services want more certificates than that.
func WeeklyLimit(fleet Fleet) []Problem {
	wanted := 0
	for n := range fleet.Running {
		wanted += certificatesWanted(fleet.SpecOf(n))
	}
	if wanted <= WeeklyCertificates {
		return nil
	}
	message := fmt.Sprintf("%d nodes and Services want a certificate, and a tailnet gets %d new ones a week", wanted, WeeklyCertificates)
	cure := fmt.Sprintf("add at most %d names a week, or supply TLS Secrets; the rest wait their turn without HTTPS", WeeklyCertificates)
	return []Problem{NewProblem(Origin{}, CertificatePending, message, cure).AsWarning()}
}

// certificatesWanted counts what one node would order on a tailnet that certifies all its names.
func certificatesWanted(spec Spec) int {
	const domain = ".tailnet.ts.net"
	offline := Compile(spec, Facts{})
	grants := Grants{Addrs: []netip.Addr{netip.AddrFrom4([4]byte{100, 64, 0, 1})}, FQDN: offline.Hostname + domain}
	grants.CertDomains = []string{grants.FQDN}
	for _, site := range offline.VIPs {
		if name := site.VIP.Service.Label() + domain; site.VIP.Service != "" && !slices.Contains(grants.CertDomains, name) {
			grants.CertDomains = append(grants.CertDomains, name)
		}
	}
	return len(Compile(spec, Facts{Grants: grants}).WantedCertificates)
}
