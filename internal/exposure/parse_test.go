package exposure

import (
	"fmt"
	"strings"
	"testing"
)

// outcome is the value that was read, or the error.
func outcome[T fmt.Stringer](value T, err error) string {
	if err != nil {
		return "error: " + err.Error()
	}
	return value.String()
}

func TestParse(t *testing.T) {
	host := func(s string) string { return outcome(ParseHost(s)) }
	endpoint := func(s string) string { return outcome(ParseEndpoint(s)) }
	route := func(s string) string { return outcome(ParseRoute(s)) }
	for _, c := range []struct {
		parse         func(string) string
		in, want, err string
	}{
		{parse: host, in: "::ffff:10.0.0.7", want: "10.0.0.7"},
		{parse: host, in: "[fd00::7]", want: "fd00::7"},
		{parse: host, in: "My_DB.internal.", want: "my_db.internal."},
		{parse: host, in: "10.0.0.256", err: "neither an IP address nor a DNS name"},
		{parse: host, in: "0.0.0.0", err: "not the address of one host"},
		{parse: host, in: "a b", err: "neither"},
		{parse: host, in: "", err: "neither"},
		{parse: endpoint, in: "[fd00::7]:53", want: "[fd00::7]:53"},
		{parse: endpoint, in: "db", err: "not HOST:PORT"},
		{parse: endpoint, in: "db:0", err: "from 1 to 65535"},
		{parse: endpoint, in: "db:65536", err: "from 1 to 65535"},
		{parse: route, in: "fd7a:115c:a1e0:b1a:0:7:a01:100/120", want: "fd7a:115c:a1e0:b1a:0:7:a01:100/120"},
		{parse: route, in: "10.0.0.7/24", err: "write 10.0.0.0/24"},
		{parse: route, in: "10.0.0.7", err: "write 10.0.0.7/32"},
		{parse: route, in: "0.0.0.0/0", err: "exit node"},
		{parse: route, in: "169.254.169.254/32", err: "never routed"},
		{parse: route, in: "fd7a:115c:a1e0:b1a:0:7:7f00:0/104", err: "never routed"},
		{parse: route, in: "fd7a:115c:a1e0:b1a::/64", err: "not a 4via6 route"},
	} {
		got := c.parse(c.in)
		if c.err == "" && got != c.want || c.err != "" && (!strings.HasPrefix(got, "error: ") || !strings.Contains(got, c.err)) {
			t.Errorf("%q: got %s; want %s%s", c.in, got, c.want, c.err)
		}
	}
}

func TestTargetSurvivesJSON(t *testing.T) {
	for _, text := range []string{"db", "db:5432", "fd00::7", "[fd00::7]:53", "10.0.0.7"} {
		var endpoint Endpoint
		if err := endpoint.UnmarshalText([]byte(text)); err != nil || endpoint.String() != text {
			t.Errorf("%s became %s: %v", text, endpoint, err)
		}
	}
}

// FuzzParsers holds that what is accepted prints as something that reads the same.
func FuzzParsers(f *testing.F) {
	for _, seed := range []string{"db.internal:5432", "[fe80::1%eth0]:53", "10.0.0.0/24", "svc:web", "100.64.0.1, ::2", "Tag:a,tag:b", "/a%20b/", "*.a.b", "a.b/cap"} {
		f.Add(seed)
	}
	joined := func(list []string, err error) (string, error) { return strings.Join(list, ","), err }
	printed := func(value fmt.Stringer, err error) (string, error) { return value.String(), err }
	parsers := map[string]func(string) (string, error){
		"host":     func(s string) (string, error) { return printed(ParseHost(s)) },
		"endpoint": func(s string) (string, error) { return printed(ParseEndpoint(s)) },
		"route":    func(s string) (string, error) { return printed(ParseRoute(s)) },
		"tags":     func(s string) (string, error) { return joined(ParseTags(s)) },
		"caps":     func(s string) (string, error) { return joined(ParseAppCaps(s)) },
		"name":     ParseHostname, "rule host": ParseRuleHost,
		"service": func(s string) (string, error) { name, err := ParseServiceName(s); return string(name), err },
		"VIPs": func(s string) (string, error) {
			vips, err := ParseVIPs(s)
			return strings.ReplaceAll(strings.Trim(fmt.Sprint(vips), "[]"), " ", ","), err
		},
	}
	f.Fuzz(func(t *testing.T, text string) {
		for name, parse := range parsers {
			if first, err := parse(text); err != nil && !strings.Contains(err.Error(), "; ") {
				t.Errorf("%s: %q has no cure", name, err)
			} else if again, againErr := parse(first); err == nil && (againErr != nil || again != first) {
				t.Errorf("%s: %q reads as %q, and that as %q, %v", name, text, first, again, againErr)
			}
		}
		prefixes, _ := ParsePrefixes(text)
		for _, prefix := range prefixes {
			if !UnderPrefix(prefix, "/") || strings.Contains(prefix+"/", "/../") {
				t.Errorf("%q gives the prefix %q", text, prefix)
			}
		}
	})
}
