package apps

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// served has a line for each exposure and each Problem.
func served(text string, opts Options) (lines []string) {
	spec, _ := Files([]string{"-"}, strings.NewReader(text), opts).Load()
	fleet := exposure.Placement{NodePerObject: true, MaxNodes: 10}.Assign(spec)
	problems := fleet.Shared.Problems
	for n := range fleet.Running {
		plan := exposure.Compile(fleet.SpecOf(n), exposure.Facts{})
		for _, e := range plan.Exposures() {
			lines = append(lines, fmt.Sprintf("%s %s %s", plan.Hostname, e.FullFrontend(), e.Destination()))
		}
		problems = append(problems, plan.Problems...)
	}
	for _, p := range problems {
		lines = append(lines, p.String())
	}
	return lines
}

const clean = `apps:
  tv: http://tv:8096
  git:
    https: http://forgejo:3000
    tcp: {22: 'forgejo:22'}
    allow: [ann@example.com, tag:ci]
    funnel: [/hooks]
`

func TestAFileAsPeopleSaveIt(t *testing.T) {
	want := []string{
		"tv http://*/ redirect to HTTPS", "tv https://tv/ tv:8096",
		"git tcp/22 forgejo:22, behind sources", "git http://*/ redirect to HTTPS",
		"git https://git/ forgejo:3000, behind audience", "git https://git/hooks forgejo:3000, Funnel /hooks",
	}
	for name, text := range map[string]string{
		"clean": clean, "with a mark and CRLF": "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"in capitals":    strings.NewReplacer("apps", "Apps", "https:", "HTTPS:", "git:", "Git:").Replace(clean),
		"with no scheme": strings.ReplaceAll(clean, "http://", ""),
		"as JSON": `{"apps": {"tv": {"https": {"443": "http:\/\/tv:8096"}}, "git": {"https": "forgejo:3000", "tcp.22": "forgejo:22", "udp": {},
			"allow": "ann@example.com, tag:ci", "funnel": "/hooks/", "local": false, "tags": []}}}`,
		"with anchors": "---\nx-team: &team {allow: [ann@example.com], https: 'other:1'}\n" + strings.Replace(clean, "allow: [ann@example.com, tag:ci]", "<<: *team", 1),
	} {
		if diff := cmp.Diff(want, served(text, Options{})); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestAMistakeNamesItsLineAndServesNothingOfItsApp(t *testing.T) {
	for _, c := range []struct{ old, new, want string }{
		{"allow:", "alow:", "line 6: alow: there is no such key; write allow"},
		{"[ann@example.com, tag:ci]", "", "line 6: allow: it needs a value"},
		{"[ann@example.com, tag:ci]", "[]", "line 6: allow: the list is empty"},
		{"    allow", "  allow", "line 7"},
		{"    allow: [ann@example.com, tag:ci]\n    funnel: [/hooks]", "  allow: ann:1", "line 6: allow: this is a key of an app"},
		{"[/hooks]", "true", "line 3: funnel opens to everybody"},
		{"[/hooks]", "[/hooks/../admin]", "line 7: funnel: \"/hooks/../admin\" is not a plain path"},
		{"funnel: [/hooks]", "local: true", "line 3: local callers have no identity"},
		{"funnel: [/hooks]", "allow: bob", "line 7: allow: the key is on line 6 already"},
		{"funnel: [/hooks]", "host: git", "line 7: host: \"git\" is not a name in your own domain"},
		{"{22: 'forgejo:22'}", "{443: 'forgejo:22'}", "line 5: tcp.443: port 443 is taken by https"},
		{"{22: 'forgejo:22'}", "forgejo:22", "line 5: tcp: it names no port"},
		{"{22: 'forgejo:22'}", "{1000-6000: forgejo}", "an app may have 4096 ports"},
		{"http://forgejo:3000", "http://root:secret@forgejo", "line 4: https: the URL holds a user name"},
		{"  git:", "  my_git:", "line 3: apps: \"my_git\" is not a DNS label"},
		{"apps:", "services:", "line 1: services: there is no such key"},
	} {
		got := strings.Join(served(strings.Replace(clean, c.old, c.new, 1), Options{}), "\n")
		if !strings.Contains(got, c.want) || strings.Contains(got, "git http") || strings.Contains(got, "secret") {
			t.Errorf("with %q, want %q and nothing of git, in:\n%s", c.new, c.want, got)
		}
	}
}

func TestAHostHasOneApp(t *testing.T) {
	got := strings.Join(served(clean+"    host: tv.example.com\n", Options{Domain: "example.com"}), "\n")
	if !strings.Contains(got, "the host tv.example.com goes with the app tv") || strings.Contains(got, "git http") {
		t.Error(got)
	}
}

func TestFunnelOpensOnePort(t *testing.T) {
	got := strings.Join(served(strings.Replace(clean, "http://forgejo:3000", "{443: 'forgejo:3000', 9000: 'admin:80'}", 1), Options{}), "\n")
	if !strings.Contains(got, "git/hooks") || strings.Contains(got, "9000/hooks") {
		t.Error(got)
	}
}

func TestAllowHoldsOnTCP(t *testing.T) {
	spec, _ := Files([]string{"-"}, strings.NewReader(clean), Options{}).Load()
	fleet := exposure.Placement{NodePerObject: true, MaxNodes: 10}.Assign(spec)
	git, ann := fleet.SpecOf(fleet.Nodes[1]), netip.MustParseAddr("100.64.0.7")
	admits := func(spec exposure.Spec, src netip.Addr) bool {
		return exposure.Compile(spec, exposure.Facts{}).Streams[0].Admits(src)
	}
	withAnn := git.WithAudiences(func(exposure.Audience) []netip.Prefix { return []netip.Prefix{netip.PrefixFrom(ann, 32)} })
	withNobody := git.WithAudiences(func(exposure.Audience) []netip.Prefix { return nil })
	if !admits(withAnn, ann) || admits(withAnn, ann.Next()) || admits(withNobody, ann) || admits(git, ann) {
		t.Error("the port is not kept to the members")
	}
}

func FuzzFile(f *testing.F) {
	f.Add(clean)
	f.Fuzz(func(t *testing.T, text string) {
		spec, ok := Files([]string{"-"}, strings.NewReader(text), Options{Domain: "example.com"}).Load()
		if ok && len(spec.Resources) != len(spec.Objects)+len(spec.Problems) {
			t.Errorf("of %d apps, %d are served and %d explained", len(spec.Resources), len(spec.Objects), len(spec.Problems))
		}
	})
}
