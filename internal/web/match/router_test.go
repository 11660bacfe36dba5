package match

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func newRule(host string, kind exposure.PathKind, path string) Rule {
	return Rule{Rule: exposure.Rule{Host: host, Match: exposure.Match{Kind: kind, Path: path}}}
}

// modelFind is the Ingress specification read literally: every rule is tried,
// element by element, and the best match wins.
func modelFind(routes []Rule, host, path string) (best *Rule) {
	elements := func(p string) []string { return strings.Split(strings.TrimSuffix(p, "/"), "/") }
	var bestScore []int
	for i, r := range routes {
		hostScore := 0
		switch labels, want := strings.Split(host, "."), strings.Split(r.Host, "."); {
		case r.Host == "":
		case r.Host == host:
			hostScore = 2
		case want[0] == "*" && slices.Equal(labels[1:], want[1:]):
			hostScore = 1
		default:
			continue
		}
		var score []int
		switch have, want := elements(path), elements(r.Match.Path); {
		case r.Match.Kind == exposure.Default:
			score = []int{0, hostScore}
		case r.Match.Kind == exposure.Exact && path == r.Match.Path:
			score = []int{1, hostScore, 1}
		case r.Match.Kind == exposure.Prefix && len(have) >= len(want) && slices.Equal(have[:len(want)], want):
			score = []int{1, hostScore, 0, len(want)}
		}
		if slices.Compare(score, bestScore) > 0 {
			best, bestScore = &routes[i], score
		}
	}
	return best
}

func TestRouterMatchesModel(t *testing.T) {
	path := rapid.Custom(func(t *rapid.T) string {
		return "/" + strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "ab", "A"}), 0, 3).Draw(t, "segments"), "/")
	})
	slash := rapid.SampledFrom([]string{"", "/"})
	rule := rapid.Custom(func(t *rapid.T) Rule {
		host := rapid.SampledFrom([]string{"", "x.com", "a.x.com", "*.x.com", "*.a.x.com"}).Draw(t, "host")
		switch match := rapid.SampledFrom([]exposure.PathKind{exposure.Prefix, exposure.Exact, exposure.Default}).Draw(t, "match"); match {
		case exposure.Default:
			return newRule(host, match, "")
		case exposure.Exact:
			return newRule(host, match, path.Draw(t, "path")+slash.Draw(t, "slash"))
		default:
			return newRule(host, match, path.Draw(t, "path"))
		}
	})
	rapid.Check(t, func(t *rapid.T) {
		routes := rapid.SliceOfDistinct(rule, Rule.ID).Draw(t, "rules")
		r := NewRouter(routes, nil, regexp.MustCompile)
		for range 50 {
			host := rapid.SampledFrom([]string{"", "x.com", "a.x.com", "b.x.com", "b.a.x.com", "c.b.a.x.com", "ax.com"}).Draw(t, "host")
			target := path.Draw(t, "target") + slash.Draw(t, "slash")
			if got, want := r.Find(host, target, nil), modelFind(routes, host, target); got != want {
				t.Fatalf("%s%s: got %+v, want %+v", host, target, got, want)
			}
		}
	})
}

func TestRulesWithConditionsAndDeepWildcards(t *testing.T) {
	post := []exposure.Condition{{Part: exposure.InMethod, Value: "POST"}}
	rules := []Rule{
		newRule("", exposure.Prefix, "/"),
		newRule("*.com", exposure.Prefix, "/a"),
		newRule("*.com", exposure.Prefix, "/a"),
		newRule("*.com", exposure.Prefix, "/a"),
		newRule("*.com", exposure.Prefix, "/a/long/prefix/below"),
		newRule("*.com", exposure.Pattern, `^.*\.js$`),
		newRule("*.com", exposure.Exact, "/a/x.js"),
		newRule("*.x.com", exposure.Prefix, "/a/near"),
		newRule("*.org", exposure.Prefix, "/"),
	}
	for i := range rules[:8] {
		rules[i].ManyLabels = true
	}
	rules[3].When, rules[3].Priority = post, 1
	router := NewRouter(rules, nil, regexp.MustCompile)
	for request, want := range map[string]int{
		"GET b.x.com /a": 1, "POST b.x.com /a": 3, "GET b.x.com /A": 0, "POST b.x.com /a/long/prefix/below": 4,
		"GET b.x.com /a/long/prefix/below/x.js": 5, "GET b.x.com /a/x.js": 6, "GET c.b.x.com /a/near/x.js": 7,
		"GET com /a": 0, "GET x.org /": 8, "GET b.x.org /": 0,
	} {
		words := strings.Fields(request)
		if got := router.Find(words[1], words[2], &Request{Method: words[0]}); got != &rules[want] {
			t.Errorf("%s: got %+v, want rule %d", request, got, want)
		}
	}
}

func TestHostName(t *testing.T) {
	for header, want := range map[string]string{
		"App.Example.COM.:443": "app.example.com", "web:": "web", "[FD00::1]:80": "[fd00::1]", "10.0.0.1": "10.0.0.1", "": "",
	} {
		if got, ok := HostName(header); !ok || got != want {
			t.Errorf("%q: got %q, %v; want %q", header, got, ok, want)
		}
	}
	for _, header := range []string{"a.com:80:80", "a.com..", ".a.com", "a..com", "a.com:x", "*.a.com", "a%2ecom", "a.com,b.com", ":80", ".", "[a.com]", "[::1", "u@a.com"} {
		if got, ok := HostName(header); ok {
			t.Errorf("%q was read as %q", header, got)
		}
	}
}

func FuzzReadings(f *testing.F) {
	for _, seed := range []string{"a/../b", "%2e%2e/%2f;x", "/\\%252e#", "%"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, rest string) {
		raw := "/" + rest
		all := Readings(raw)
		if IsPlain(raw) && !slices.Equal(all, []string{raw}) {
			t.Errorf("%q takes the short cut, but reads as %q", raw, all)
		}
		for _, path := range all {
			if !strings.HasPrefix(path, "/") {
				t.Errorf("%q reads as %q", raw, path)
			}
		}
	})
}

// BenchmarkRoute puts half of the rules on one host and gives each of the rest
// a host of its own. Requests go to all of them in turn.
func BenchmarkRoute(b *testing.B) {
	for _, n := range []int{10, 100, 1000, 10000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			rules, paths := make([]Rule, n), make([]string, n)
			for i := range rules {
				rules[i] = newRule(fmt.Sprintf("app%05d.example.com", i*(i%2)), exposure.Prefix, fmt.Sprintf("/api/v%05d", i))
				paths[i] = rules[i].Match.Path + "/users/7"
			}
			router := NewRouter(rules, nil, regexp.MustCompile)
			b.ReportAllocs()
			for i := 0; b.Loop(); i = (i + 1) % n {
				if router.Find(rules[i].Host, paths[i], nil) != &rules[i] {
					b.Fatal("wrong route")
				}
			}
		})
	}
}

// A chain of servers may apply any normalizations, in any order and more than once.
func TestNoReadingLeavesTheFloor(t *testing.T) {
	piece := rapid.SampledFrom([]string{"/", "/", "/", "a", "b", "..", ".", "%2F", "%2e", "%252f", "%5c", `\`, ";", "%3b", "#"})
	rapid.Check(t, func(t *rapid.T) {
		raw := "/a/b/" + strings.Join(rapid.SliceOfN(piece, 0, 12).Draw(t, "pieces"), "")
		path, floor := raw, Floor(raw)
		for _, i := range rapid.SliceOfN(rapid.IntRange(0, len(normalizations)-1), 0, 20).Draw(t, "normalizations") {
			if path = normalizations[i](path); !exposure.UnderPrefix(path, floor) {
				t.Fatalf("%q reads as %q, outside %q", raw, path, floor)
			}
		}
	})
	if got := Floor("/bucket/logs%2F..%2Fold"); got != "/bucket" {
		t.Errorf("an S3 key has the floor %q", got)
	}
}
