package manifest

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/txtar"
	"go.uber.org/goleak"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func atHome(spec exposure.Spec) exposure.Spec { return exposure.Placement{}.Assign(spec).HomeSpec() }

// translateHome returns the Spec of the home node.
func translateHome(objects []*Object, opts Options) (exposure.Spec, Result) {
	spec, result := Translate(objects, opts)
	return opts.Assign(spec).HomeSpec(), result
}

// planFor compiles spec on a tailnet that grants all that is asked.
func planFor(spec exposure.Spec, https bool) *exposure.Plan {
	offline := exposure.Compile(spec, exposure.Facts{})
	fqdn := offline.Hostname + ".tail.ts.net"
	addrs := []netip.Addr{netip.MustParseAddr("100.64.0.1"), netip.MustParseAddr("fd7a:115c:a1e0::1")}
	facts := exposure.Facts{
		Grants: exposure.Grants{Addrs: addrs, FQDN: fqdn, AllowedIPs: offline.Prefixes()},
		DNS:    map[string]exposure.Answer{},
		Shared: exposure.Shared{Owned: map[exposure.ServiceName]bool{}, Tags: map[exposure.ServiceName][]string{}},
	}
	facts.Grants.Tags = spec.ExpectedTags()
	for _, name := range spec.Pools.Names() {
		facts.DNS[name] = exposure.Answer{Addrs: []netip.Addr{netip.MustParseAddr("10.0.0.1")}}
	}
	if https {
		facts.Grants.CertDomains, facts.Grants.FunnelPorts = []string{fqdn}, []uint16{443}
		facts.Issued = map[string]exposure.Issued{fqdn: {Pair: exposure.KeyPair{Cert: "issued"}}}
	}
	facts.Grants.Services = map[exposure.ServiceName][]netip.Addr{}
	for i, s := range spec.Services {
		facts.Shared.Owned[s.Name], facts.Shared.Tags[s.Name] = true, s.Tags
		name := s.Name.Label() + ".tail.ts.net"
		facts.Grants.Services[s.Name] = []netip.Addr{
			netip.AddrFrom4([4]byte{100, 100, 0, byte(i)}), netip.MustParseAddr(fmt.Sprintf("fd7a:115c:a1e0::100:%x", i)),
		}
		if https {
			facts.Grants.CertDomains, facts.Issued[name] = append(facts.Grants.CertDomains, name), facts.Issued[fqdn]
		}
	}
	return exposure.Compile(spec, facts)
}

func describe(spec exposure.Spec, plan *exposure.Plan) string {
	var b strings.Builder
	fmt.Fprintln(&b, "node", plan.Hostname, spec.Tags)
	for _, s := range spec.Services {
		fmt.Fprintf(&b, "service %q %v %v refused=%t\n", s.Name, s.Tags, s.Ports, s.Refused)
	}
	for _, e := range plan.Exposures() {
		e.Resolved = nil
		fmt.Fprintln(&b, e)
	}
	for _, p := range plan.Problems {
		if p.Warning {
			b.WriteString("warning ")
		}
		fmt.Fprintln(&b, p)
	}
	return b.String()
}

func FuzzDecode(f *testing.F) {
	paths, err := filepath.Glob("testdata/*.txtar")
	must(f, err)
	for _, path := range paths {
		archive, err := txtar.ParseFile(path)
		must(f, err)
		f.Add(archive.Files[0].Data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		objects, err := Decode("fuzz", data)
		if err != nil {
			return
		}
		spec, _ := translateHome(objects, Options{Classes: DefaultClasses()})
		for _, p := range planFor(spec, true).Problems {
			if p.Message == "" || p.Cure == "" {
				t.Errorf("a Problem lacks its message or cure: %+v", p)
			}
		}
	})
}

func rulesOf(t *testing.T, yaml, fqdn string) (rules []string) {
	objects, err := Decode("test", []byte("apiVersion: networking.k8s.io/v1\nkind: Ingress\nmetadata: {name: web}\n"+yaml))
	must(t, err)
	spec, _ := translateHome(objects, Options{})
	grants := exposure.Grants{Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}, FQDN: fqdn}
	for _, l := range exposure.Compile(spec, exposure.Facts{Grants: grants}).Listeners {
		for _, r := range l.Rules {
			rules = append(rules, fmt.Sprintf("%d %s%s", l.Port, r.Host, r.Match.Path))
		}
	}
	return rules
}

// These rules are in the Plan but not in its printed form.
func TestRulesBehindThePrintedPlan(t *testing.T) {
	const path = "http: {paths: [{path: /admin, backend: {service: {name: a, port: {number: 80}}}}]}"
	for _, c := range []struct {
		name, spec, fqdn string
		want             []string
	}{
		{"a rule with no host is bound to the TLS host", "{" + path + "}", "web.tail.ts.net", []string{"443 /admin", "443 web.tail.ts.net/admin"}},
		{"headscale's FQDN is the TLS host", "{host: web.hs.example, " + path + "}", "web.hs.example", nil},
		{"a like name elsewhere is not", "{host: web.hs.example, " + path + "}", "web.tail.ts.net", []string{"80 web.hs.example/admin"}},
	} {
		if got := rulesOf(t, "spec: {tls: [{hosts: [web]}], rules: ["+c.spec+"]}", c.fqdn); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}
