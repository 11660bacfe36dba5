package deploy

import (
	"slices"
	"strings"
	"testing"
)

func TestDomainReachesTheCleanupOnlyForRecords(t *testing.T) {
	const domain = `
domain: {name: example.com, existingSecret: dns, directory: "https://ca.example.com/dir", email: ann@example.com, resolver: 192.0.2.53, records: `
	withRecords, without := render(t, "tsappliance", everything+domain+"true}"), render(t, "tsappliance", everything+domain+"false}")
	for _, line := range []string{
		"containers.args=--domain=example.com", "containers.args=--acme-directory=https://ca.example.com/dir",
		"containers.args=--acme-email=ann@example.com", "containers.args=--acme-resolver=192.0.2.53", "containers.args=--dns-records",
		"containers.envFrom.secretRef.name=dns",
	} {
		for _, workload := range []string{"StatefulSet/tsappliance", "Job/tsappliance-cleanup"} {
			if !slices.Contains(withRecords[workload].pod(), line) {
				t.Errorf("%s lacks %s", workload, line)
			}
		}
		if slices.Contains(without["Job/tsappliance-cleanup"].pod(), line) {
			t.Errorf("a cleanup with no records to remove has %s", line)
		}
	}
}

func TestDomainRefusals(t *testing.T) {
	for values, want := range map[string]string{
		`domain: {name: "*.example.com", existingSecret: dns}`:                             "domain",
		`domain: {name: example.com}`:                                                      "needs a DNS provider",
		`domain: {records: true}`:                                                          "without domain.name",
		`domain: {name: example.com, existingSecret: dns, records: true}, ephemeral: true`: "needs stored state",
	} {
		if _, err := helm(t, "{watch: [ingress], "+values+"}", "template", "./chart"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: error = %v, want %q in it", values, err, want)
		}
	}
}
