// Package tenancy reads the admin's settings for namespaces, and says what one namespace may do.
// It knows no object: finding what an object asks for is left to its callers. It is pure.
package tenancy

import (
	"cmp"
	"net/netip"
	"path"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// ownName stands for a namespace's name in a pattern.
const ownName = "${namespace}"

// Settings are the entries of the admin's file, in its order. A nil *Settings allows everything.
type Settings struct{ entries []entry }

type entry struct {
	// Namespaces and Labels choose the namespaces. One of them may be nil.
	Namespaces []string          `json:"namespaces"`
	Labels     map[string]string `json:"labels"`
	limits
}

// limits has a nil for each setting that is not given.
type limits struct {
	Names           *[]string `json:"names"`
	Hosts           *[]string `json:"hosts"`
	VIPs            *[]string `json:"vips"`
	Tags            *[]string `json:"tags"`
	Funnel          *bool     `json:"funnel"`
	Egress          *bool     `json:"egress"`
	OutsideBackends *bool     `json:"outsideBackends"`
	ForwardTo       *[]string `json:"forwardTo"`
	MaxApps         *int32    `json:"maxApps"`
}

func (l limits) or(later limits) limits {
	return limits{
		Names: cmp.Or(l.Names, later.Names), Hosts: cmp.Or(l.Hosts, later.Hosts), VIPs: cmp.Or(l.VIPs, later.VIPs),
		Tags: cmp.Or(l.Tags, later.Tags), Funnel: cmp.Or(l.Funnel, later.Funnel), Egress: cmp.Or(l.Egress, later.Egress),
		OutsideBackends: cmp.Or(l.OutsideBackends, later.OutsideBackends), ForwardTo: cmp.Or(l.ForwardTo, later.ForwardTo),
		MaxApps: cmp.Or(l.MaxApps, later.MaxApps),
	}
}

// UsesLabels reports whether any entry chooses by label.
func (s *Settings) UsesLabels() bool {
	return s != nil && slices.ContainsFunc(s.entries, func(e entry) bool { return e.Labels != nil })
}

// Rights are what one namespace may do. Each method that returns an error names the setting in it.
// The zero value is that of a namespace of which nothing is said.
type Rights struct {
	namespace string
	limits    limits
}

// For takes each setting from the first entry that chooses the namespace and has it. It calls labels
// only if they could change the answer, and is not ok if they are not known then.
func (s *Settings) For(namespace string, labels func() (have map[string]string, known bool)) (r Rights, ok bool) {
	r.namespace = namespace
	if s == nil {
		return r, true
	}
	for _, e := range s.entries {
		joined := r.limits.or(e.limits)
		if joined == r.limits || e.Namespaces != nil && !r.matches(e.Namespaces, namespace) {
			continue
		}
		if e.Labels != nil {
			have, known := labels()
			if !known {
				return Rights{}, false
			}
			if !hasAll(have, e.Labels) {
				continue
			}
		}
		r.limits = joined
	}
	return r, true
}

func hasAll(have, want map[string]string) bool {
	for key, value := range want {
		if own, isSet := have[key]; !isSet || own != value {
			return false
		}
	}
	return true
}

func (r Rights) spell(pattern string) string {
	return strings.ReplaceAll(pattern, ownName, r.namespace)
}

func (r Rights) matches(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := path.Match(r.spell(pattern), name) // Parse has checked it
		return matched
	})
}

// notAmong is the error for a value that a list lacks.
func (r Rights) notAmong(setting string, allowed []string, what string) error {
	const longest = 200
	listed := cmp.Or(r.spell(strings.Join(allowed, ", ")), "none")
	if len(listed) > longest {
		listed = listed[:longest] + "..."
	}
	return exposure.Mistakef("the namespace %s may not have %s: its setting %s allows %s", r.namespace, what, setting, listed).
		Cure("use what the setting allows, or ask the appliance's admin to change %s", setting)
}

func (r Rights) switchedOn(setting string, value *bool, what string) error {
	if value == nil || *value {
		return nil
	}
	return exposure.Mistakef("the namespace %s may not %s: its setting %s is false", r.namespace, what, setting).
		Cure("do without, or ask the appliance's admin to change %s", setting)
}

// Name judges that of a node or of a Tailscale Service.
func (r Rights) Name(label string) error {
	if r.limits.Names == nil || r.matches(*r.limits.Names, label) {
		return nil
	}
	return r.notAmong("names", *r.limits.Names, "the name "+label)
}

// Host judges a name or a wildcard. One of the tailnet's is judged as a Name.
func (r Rights) Host(host string) error {
	if r.limits.Names == nil && r.limits.Hosts == nil {
		return nil
	}
	if label, isTailnet := exposure.TailnetLabel(host); isTailnet {
		return r.Name(label)
	}
	coversTailnet := strings.HasPrefix(host, "*") && (strings.HasSuffix(host, ".ts.net") || host == "*.net")
	if names := r.limits.Names; coversTailnet && names != nil && !slices.Contains(*names, "*") {
		return r.notAmong("names", *names, "every name under "+host)
	}
	covers := func(pattern string) bool { return exposure.Covers(r.spell(pattern), host) }
	if r.limits.Hosts == nil || slices.ContainsFunc(*r.limits.Hosts, covers) {
		return nil
	}
	return r.notAmong("hosts", *r.limits.Hosts, "the host "+host)
}

// AnyHost judges what names no host, at an address that other namespaces share.
func (r Rights) AnyHost() error {
	const what = "every host of a shared address, as a rule or a listener without a host does"
	if hosts := r.limits.Hosts; hosts != nil && !slices.Contains(*hosts, "*") {
		return r.notAmong("hosts", *hosts, what)
	}
	if names := r.limits.Names; names != nil && !slices.Contains(*names, "*") {
		return r.notAmong("names", *names, what)
	}
	return nil
}

// VIP judges an address that an object asks for.
func (r Rights) VIP(vip exposure.VIP) error {
	if vip.Service != "" {
		return r.Name(vip.Service.Label())
	}
	holds := func(text string) bool { return netip.MustParsePrefix(text).Contains(vip.Addr) } // Parse has checked it
	if r.limits.VIPs == nil || slices.ContainsFunc(*r.limits.VIPs, holds) {
		return nil
	}
	return r.notAmong("vips", *r.limits.VIPs, "the address "+vip.String())
}

// Tags judges those that an object asks for.
func (r Rights) Tags(tags []string) error {
	for _, tag := range tags {
		if r.limits.Tags != nil && !r.matches(*r.limits.Tags, tag) {
			return r.notAmong("tags", *r.limits.Tags, tag)
		}
	}
	return nil
}

// Funnel judges publishing on the internet.
func (r Rights) Funnel() error { return r.switchedOn("funnel", r.limits.Funnel, "publish with Funnel") }

// Egress judges a Service that leads into the tailnet.
func (r Rights) Egress() error {
	return r.switchedOn("egress", r.limits.Egress, "lead into the tailnet")
}

// KeepsInside reports whether OutsideBackend refuses every one.
func (r Rights) KeepsInside() bool {
	return r.limits.OutsideBackends != nil && !*r.limits.OutsideBackends
}

// OutsideBackend judges a backend that is not one of the namespace's own pods.
func (r Rights) OutsideBackend(backend string) error {
	return r.switchedOn("outsideBackends", r.limits.OutsideBackends, "lead to "+backend+", which is outside it")
}

// ForwardsTo reports whether the admin lets TCP and UDP lead to another namespace.
func (r Rights) ForwardsTo(namespace string) bool {
	return r.limits.ForwardTo != nil && r.matches(*r.limits.ForwardTo, namespace)
}

// MostApps returns 0 if there is no limit, and an error if the namespace may have no app at all.
func (r Rights) MostApps() (int, error) {
	switch {
	case r.limits.MaxApps == nil:
		return 0, nil
	case *r.limits.MaxApps == 0:
		return 0, exposure.Mistakef("the namespace %s may have no app: its setting maxApps is 0", r.namespace).
			Cure("ask the appliance's admin to change maxApps")
	}
	return int(*r.limits.MaxApps), nil
}
