package exposure

import (
	"iter"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"
)

// GuardIndex finds the guards that a request meets. A nil one has none.
type GuardIndex struct {
	site *PlannedSite
	// hosts keys a wildcard by what follows its star, so a lookup builds no string.
	hosts               map[string]*hostGuards
	asksForCertificates bool
}

type hostGuards struct {
	all, patterns []*indexedGuard
	// byPath has the guards that are no patterns, and lengths the lengths of its keys.
	byPath  map[string][]*indexedGuard
	lengths []int
}

type indexedGuard struct {
	*Guard
	namespace string
	// path is in one case, and has no slash at its end. A pattern is there as written, and blind to case.
	path     string
	patterns []*regexp.Regexp
}

// NewGuardIndex returns nil for a Site that has no Guards.
func NewGuardIndex(site *PlannedSite, compile func(pattern string) *regexp.Regexp) *GuardIndex {
	if len(site.Guards) == 0 {
		return nil
	}
	index := &GuardIndex{site: site, hosts: map[string]*hostGuards{}}
	for i := range site.Guards {
		g := &indexedGuard{Guard: &site.Guards[i], namespace: site.Guards[i].Origin.Namespace()}
		index.asksForCertificates = index.asksForCertificates || g.Policy.has(func(p *Policy) bool { return p.Certificate != nil })
		key := strings.TrimPrefix(g.Host, "*")
		if index.hosts[key] == nil {
			index.hosts[key] = &hostGuards{byPath: map[string][]*indexedGuard{}}
		}
		h := index.hosts[key]
		h.all = append(h.all, g)
		if g.Match.Kind == Pattern {
			g.patterns = []*regexp.Regexp{compile(g.Match.Path), compile("(?i)" + g.Match.Path)}
			h.patterns = append(h.patterns, g)
			continue
		}
		g.path = strings.TrimSuffix(oneCase(g.Match.Path), "/")
		h.byPath[g.path] = append(h.byPath[g.path], g)
		if !slices.Contains(h.lengths, len(g.path)) {
			h.lengths = append(h.lengths, len(g.path))
		}
	}
	return index
}

// oneCase gives all the letters that some server takes for the same one spelling.
func oneCase(path string) string {
	return strings.Map(func(letter rune) rune { return unicode.ToLower(unicode.ToUpper(letter)) }, path)
}

// covers takes a path as it is, and in one case.
func (g *indexedGuard) covers(path, folded string) bool {
	for _, pattern := range g.patterns {
		if pattern.MatchString(path) || pattern.MatchString(strings.TrimSuffix(folded, "/")) {
			return true
		}
	}
	rest, begins := strings.CutPrefix(folded, g.path)
	switch {
	case g.patterns != nil || !begins:
		return false
	case g.OpenEnded:
		return true
	case g.Match.Kind == Exact:
		return rest == "" || rest == "/"
	}
	return rest == "" || rest[0] == '/'
}

// Routed is the rule that a request is routed to, as a guard sees it.
type Routed struct {
	rule                 *Rule
	namespace, beginning string
}

// NewRouted is slow for a pattern, so its result is worth keeping.
func NewRouted(r *Rule) Routed { return Routed{r, r.Origin.Namespace(), r.Match.beginning()} }

// beginning returns the text with which every path that the Match takes begins.
func (m Match) beginning() string {
	text := m.Path
	if m.Kind == Pattern {
		text = ""
		if parsed, err := syntax.Parse(m.Path, syntax.Perl); err == nil {
			text, _ = literalBeginning(parsed)
		}
	}
	if !strings.HasPrefix(text, "/") {
		return "/"
	}
	return text
}

// literalBeginning also reports whether the text is all that the pattern matches.
func literalBeginning(pattern *syntax.Regexp) (text string, isWhole bool) {
	switch pattern.Op {
	case syntax.OpLiteral:
		return oneCase(string(pattern.Rune)), true
	case syntax.OpBeginText, syntax.OpEmptyMatch:
		return "", true
	case syntax.OpConcat, syntax.OpCapture:
		for _, part := range pattern.Sub {
			more, isWhole := literalBeginning(part)
			text += more
			if !isWhole {
				return text, false
			}
		}
		return text, true
	default:
		return "", false
	}
}

// isHole reports whether a rule was deliberately written inside the guard: in the same
// namespace, for the same host or a narrower one, and beginning at or inside its path.
func (g *indexedGuard) isHole(r Routed) bool {
	switch kind := r.rule.Match.Kind; {
	case g.namespace != r.namespace || !g.coversHost(r.rule.Host):
		return false
	case g.Match.First: // its path could not be read, so nothing is known to lie inside
		return false
	case !g.covers(r.beginning, oneCase(r.beginning)):
		return false
	case g.hasAConditionBeyond(r):
		return false
	case kind == Exact:
		return true
	case kind == Default && g.Match.Kind != Default && g.Host == r.rule.Host: // it names neither a path nor a host of its own
		return false
	case g.Match.Kind == Exact:
		return false
	}
	// A rule for every path is wider than a pattern that matches only the root.
	return r.beginning != "/" || g.covers("/x", "/x")
}

// hasAConditionBeyond reports whether r is for the guard's own path, and lacks one of its conditions.
func (g *indexedGuard) hasAConditionBeyond(r Routed) bool {
	lacks := func(c Condition) bool { return !slices.Contains(r.rule.When, c) }
	return slices.ContainsFunc(g.When, lacks) && strings.TrimSuffix(oneCase(r.beginning), "/") == g.path
}

// binds reports whether a request for host that is routed to r must pass g, if g covers its path.
func (index *GuardIndex) binds(g *indexedGuard, r Routed, host string) bool {
	switch {
	case g.spares(r.rule.Host) && g.namespace != r.namespace, g.isForAnothersAlias(r.namespace):
		return false
	case g.Origin.Object == r.rule.Origin.Object && r.rule.Policy.has(func(own *Policy) bool { return own == g.Policy }):
		return false // the rule has that policy itself
	case g.Origin == r.rule.Origin && r.rule.Unenforced:
		return false // the rule left the guard, and has its own way to refuse
	case r.rule.LeadsToHTTPS():
		return false // the request comes again, and meets the guard then
	case g.Host == "" && g.namespace != r.namespace && index.site.OwnersOf(host) != nil:
		return false // a rule with no host never answers for this one
	}
	return !g.isHole(r)
}

// LeadsToHTTPS reports whether the Rule only sends the client to the same host and path over TLS.
func (r *Rule) LeadsToHTTPS() bool {
	switch action := r.Action.(type) {
	case ToHTTPS:
		return true
	case Relocate:
		keepsPath := r.Filters.Mount == Mount{} && (r.Filters.Edits == nil || r.Filters.Edits.Target == "")
		return action.Scheme == "https" && action.Host == "" && keepsPath
	}
	return false
}

// tables yields the guards that are kept under host, and under each wildcard above it.
func (index *GuardIndex) tables(host string, yield func(*hostGuards) bool) {
	for key := strings.TrimPrefix(host, "*"); ; key = DomainOf(key) {
		if h := index.hosts[key]; h != nil && !yield(h) {
			return
		}
		if key == "" {
			return
		}
	}
}

// ofHost yields every guard that covers a host. A nil index has none.
func (index *GuardIndex) ofHost(host string) iter.Seq[*indexedGuard] {
	return func(yield func(*indexedGuard) bool) {
		if index == nil {
			return
		}
		index.tables(host, func(h *hostGuards) bool {
			for _, g := range h.all {
				if g.coversHost(host) && !yield(g) {
					return false
				}
			}
			return true
		})
	}
}

// CertificatesFor returns what the guards of a host ask of a TLS client.
func (index *GuardIndex) CertificatesFor(host string) (asked []*ClientCertificate) {
	if index == nil || !index.asksForCertificates {
		return nil
	}
	for g := range index.ofHost(host) {
		for p := range g.Policy.Chain {
			if p.Certificate != nil && !slices.Contains(asked, p.Certificate) {
				asked = append(asked, p.Certificate)
			}
		}
	}
	return asked
}

// AppendMet adds the guards that a request for a host and a decoded path meets on its way to r,
// and that met does not have yet. Their conditions are left to the caller.
func (index *GuardIndex) AppendMet(met []*Guard, r Routed, host, path string) []*Guard {
	if index == nil {
		return met
	}
	folded := oneCase(path)
	add := func(guards []*indexedGuard) {
		for _, g := range guards {
			if g.coversHost(host) && g.covers(path, folded) && index.binds(g, r, host) && !slices.Contains(met, g.Guard) {
				met = append(met, g.Guard)
			}
		}
	}
	index.tables(host, func(h *hostGuards) bool {
		add(h.patterns)
		for _, length := range h.lengths {
			if length <= len(folded) {
				add(h.byPath[folded[:length]])
			}
		}
		return true
	})
	return met
}

// HasNothingBelow reports whether all the paths under prefix meet the same guards on their way to r.
func (index *GuardIndex) HasNothingBelow(r Routed, host, prefix string) bool {
	if index == nil {
		return true
	}
	below := strings.TrimSuffix(oneCase(prefix), "/") + "/"
	for g := range index.ofHost(host) {
		if (g.patterns != nil || strings.HasPrefix(g.path, below)) && index.binds(g, r, host) {
			return false
		}
	}
	return true
}
