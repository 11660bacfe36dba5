package serve

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// app is an Ingress whose backend has its name. In spec, TO stands for that backend,
// and ROOT and API for a rule's one path.
func app(name, spec string) string {
	spec = strings.NewReplacer("ROOT", "http: {paths: [{path: /, backend: TO}]}", "API", "http: {paths: [{path: /api, backend: TO}]}").Replace(spec)
	spec = strings.ReplaceAll(spec, "TO", "{service: {name: "+name+", port: {number: 80}}}")
	return fmt.Sprintf("{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s}, spec: {%s}}", name, spec)
}

// planOf compiles docs for the node web, which has its certificate.
func planOf(t *testing.T, docs []string) *exposure.Plan {
	objects, err := manifest.Decode("apps.yaml", []byte(strings.Join(docs, "\n---\n")))
	must(t, err)
	spec := homeSpec(objects, manifest.Options{Placement: exposure.Placement{Hostname: "web"}})
	return exposure.Compile(spec, exposure.Facts{
		Hostname: "web",
		Grants:   exposure.Grants{Addrs: []netip.Addr{netip.MustParseAddr("100.64.0.1")}, FQDN: fqdn, CertDomains: []string{fqdn}},
		Issued:   map[string]exposure.Issued{fqdn: {Pair: exposure.KeyPair{Cert: "issued"}}},
	})
}

// whoAnswers returns the name of the app that gets url, or the status of the refusal.
func whoAnswers(s *Server, url string) string {
	scheme, rest, _ := strings.Cut(url, "://")
	host, path, _ := strings.Cut(rest, "/")
	port := map[string]uint16{"http": 80, "https": 443}[scheme]
	x := &exchange{caller: &caller{dialled: netip.AddrPortFrom(netip.MustParseAddr("100.64.0.1"), port), via: viaTailnet}}
	x.tls, x.host, x.path = port == 443, host, "/"+path
	rt, _, why := s.table.Load().siteOf(x.caller).decide(x)
	if why != admitted {
		return fmt.Sprint(why.code)
	}
	return strings.TrimSuffix(string(rt.Backends()[0].Pool), ":80")
}

func TestNoObjectAnswersForAnothersHost(t *testing.T) {
	t.Parallel()
	wiki, admin := app("wiki", "tls: [{hosts: [web]}], defaultBackend: TO"), app("admin", "rules: [{ROOT}]")
	for name, c := range map[string]struct {
		docs []string
		want map[string]string
		// problems are the reason and the object of each.
		problems []string
		// byAge is set if the order of docs is meant to matter.
		byAge bool
	}{
		"three apps": {
			docs: []string{wiki, app("photos", "tls: [{hosts: [photos]}], defaultBackend: TO"), admin},
			want: map[string]string{
				"https://web/": "wiki", "https://" + fqdn + "/a": "wiki", "http://web/": "404", "http://100.64.0.1/": "admin",
				"https://photos/": "404", "http://photos/": "404",
			},
			problems: []string{"CertificateMissing photos", "IdentityConflict photos", "SharedNode admin"},
		},
		"a path that the host lacks": {
			docs: []string{app("api", "rules: [{host: a.test, API}, {host: bare.test}]"), app("rest", "rules: [{API}], defaultBackend: TO")},
			want: map[string]string{"http://a.test/api": "api", "http://a.test/": "404", "http://bare.test/api": "404", "http://b.test/": "rest"},
		},
		"an object's own rules with no host": {
			docs: []string{app("own", "rules: [{host: a.test}, {API}]"), admin},
			want: map[string]string{"http://a.test/api": "own", "http://a.test/": "404"},
		},
		"a wildcard is named too": {
			docs: []string{app("any", `rules: [{host: "*.a.test", API}]`), admin},
			want: map[string]string{"http://x.a.test/api": "any", "http://x.a.test/": "404", "http://y.x.a.test/": "admin"},
		},
		"a wildcard gets only what a host's owner leaves": {
			docs: []string{
				app("any", `rules: [{host: "*.a.test", API}], defaultBackend: TO`),
				app("whole", "rules: [{host: whole.a.test}], defaultBackend: TO"), app("bare", "rules: [{host: bare.a.test}]"),
			},
			want: map[string]string{
				"http://whole.a.test/api": "whole", "http://bare.a.test/api": "any", "http://bare.a.test/": "404", "http://x.a.test/": "any",
			},
			problems: []string{"NoValidBackends bare", "RuleConflict whole"}, byAge: true,
		},
		"a younger object names the same host": {
			docs:     []string{wiki, app("late", "tls: [{hosts: [web]}], rules: [{ROOT}, {API}]")},
			want:     map[string]string{"https://web/": "wiki", "https://web/api": "late"},
			problems: []string{"RuleConflict late"}, byAge: true,
		},
		"a rule for the host hides a default backend": {
			docs:     []string{wiki, app("root", "tls: [{hosts: [web]}], rules: [{host: web, ROOT}]")},
			want:     map[string]string{"https://web/": "root"},
			problems: []string{"RuleConflict wiki"},
		},
		"neither names a host": {
			docs:     []string{app("rest", "defaultBackend: TO"), admin},
			want:     map[string]string{"http://web/": "admin", "https://web/": "admin"},
			problems: []string{"RuleConflict rest"},
		},
		"a refused object keeps its host": {
			docs:     []string{app("bad", "tls: [{hosts: [web]}], defaultBackend: TO, unknown: 1"), admin},
			want:     map[string]string{"https://web/": "403", "http://web/": "403"},
			problems: []string{"InvalidManifest bad", "SharedNode admin"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, docs := newRig(t).Server, slices.Clone(c.docs)
			for range 2 {
				plan := planOf(t, docs)
				s.Apply(plan)
				for url, want := range c.want {
					if got := whoAnswers(s, url); got != want {
						t.Errorf("%s goes to %s, want %s, in:\n%s", url, got, want, plan)
					}
				}
				var problems []string
				for _, p := range plan.Problems {
					problems = append(problems, string(p.Reason)+" "+strings.TrimPrefix(p.Object, "ingress/default/"))
				}
				slices.Sort(problems)
				if !slices.Equal(problems, c.problems) {
					t.Errorf("the Problems are %q, want %q, in:\n%s", problems, c.problems, plan)
				}
				if c.byAge {
					break
				}
				slices.Reverse(docs)
			}
		})
	}
}

func TestAnIngressAnswersAtTheNameOfItsAnnotation(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	hostless := func(name, path string, annotations ...string) string {
		return strings.Replace(ingress(name, path, name, annotations...), "host: "+appHost+",", "", 1) + "\n---\n" + r.service(name, reporter(name))
	}
	const named = "tailscale.com/hostname=web"
	r.load(80, hostless("older", "/"), hostless("app", "/", named), hostless("login", "/login", named))
	for host, want := range map[string]string{"web": "app login", fqdn: "app login", "100.64.0.1": "older login"} {
		_, root := r.dial(viaTailnet).get(host, "/", "")
		_, login := r.dial(viaTailnet).get(host, "/login", "")
		if got := root.Backend + " " + login.Backend; got != want {
			t.Errorf("%s is served by %q, want %q", host, got, want)
		}
	}
}
