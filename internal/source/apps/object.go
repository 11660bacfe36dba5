package apps

import (
	"net/http"
	"net/netip"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

var wholeSite = exposure.Match{Kind: exposure.Prefix, Path: "/"}

func (a App) object(opts Options) exposure.Object {
	o := exposure.Object{Origin: a.Origin, Name: exposure.Name{Label: a.Name, Origin: a.Origin}, Joining: a.Joining, Problems: slices.Clip(a.Problems)}
	if len(a.Tags) > 0 {
		o.Tags = []exposure.AskedTags{{Origin: a.Origin.At("tags"), Tags: exposure.TagSet(a.Tags)}}
	}
	if a.IsLocal && !opts.ServesLocally {
		a.IsLocal = false
		o.Problems = append(o.Problems, exposure.NewProblem(a.Origin.At("local"), exposure.SettingIgnored,
			"there is no listener for local callers", "run with --local 0.0.0.0").AsWarning())
	}
	for _, host := range a.Hosts {
		o.Site.Hosts = append(o.Site.Hosts, exposure.NamedHost{Origin: a.Origin, Host: host})
	}
	for _, p := range a.Ports {
		o.Site.Listeners = append(o.Site.Listeners, a.listeners(p)...)
	}
	if a.has(exposure.KindHTTPS) {
		o.Site.Certificates = a.certificates(opts)
	}
	hasPort80 := slices.ContainsFunc(a.Ports, func(p Port) bool { return p.Number == 80 && p.Protocol() == exposure.TCP })
	if !hasPort80 && slices.ContainsFunc(a.Ports, func(p Port) bool { return p.Number == 443 && p.Kind == exposure.KindHTTPS }) {
		redirect := exposure.Rule{Origin: a.Origin, Match: wholeSite, Action: exposure.ToHTTPS{KeepMethod: true}, Reach: exposure.Reach{Cluster: a.IsLocal}}
		o.Site.Listeners = append(o.Site.Listeners, exposure.Listener{Port: 80, Kind: exposure.KindHTTP, Implied: true, Rules: a.plainRules(redirect)})
	}
	return o
}

// certificates leaves the tailnet's alone where one's own wildcard serves, since a tailnet gets few of them a week.
func (a App) certificates(opts Options) (certs []exposure.Certificate) {
	for _, host := range a.Hosts {
		certs = append(certs, exposure.Certificate{Origin: a.Origin.At("host"), Host: host, Missing: "neither --domain nor --tls-cert covers it"})
	}
	if opts.Domain == "" || a.Publishes() {
		certs = append(certs, exposure.Certificate{Origin: a.Origin, Host: exposure.NodeHost, Implied: opts.HasCertificates && !a.Publishes()})
	}
	return certs
}

func (a App) listeners(p Port) []exposure.Listener {
	origin := a.Origin.At(p.Field)
	if p.Kind == exposure.KindTCP || p.Kind == exposure.KindUDP {
		l := exposure.Forward(origin, p.Protocol(), p.Number, p.Backend.Pool, "")
		l.Streams[0].InRange = p.InRange
		if a.Audience != nil {
			l.Streams[0].Audience, l.Streams[0].Allow = a.Audience, []netip.Prefix{}
		}
		return []exposure.Listener{l}
	}
	rule := exposure.Rule{Origin: origin, Match: wholeSite, Action: exposure.ProxyTo(p.Backend), Reach: exposure.Reach{Cluster: a.IsLocal}}
	rule.Filters.UserHeaders = a.UserHeaders
	if p.Redirect != "" {
		rule.Action = exposure.Redirect{Location: p.Redirect, Code: http.StatusMovedPermanently}
	}
	if a.Audience != nil {
		rule.Policy = &exposure.Policy{Audiences: []exposure.Audience{*a.Audience}}
	}
	if p.Kind == exposure.KindHTTP {
		return []exposure.Listener{{Port: p.Number, Kind: p.Kind, Rules: a.plainRules(rule)}}
	}
	byNodeName := exposure.Listener{Port: p.Number, Kind: p.Kind, Optional: len(a.Hosts) > 0 && !a.Publishes(), Rules: a.publishedRules(rule, p)}
	if len(a.Hosts) == 0 {
		return []exposure.Listener{byNodeName}
	}
	return []exposure.Listener{{Port: p.Number, Kind: p.Kind, Rules: onHosts(rule, a.Hosts)}, byNodeName}
}

// publishedRules are those for the node's own name, which is the only one that Funnel reaches. What is public needs no identity.
func (a App) publishedRules(rule exposure.Rule, p Port) []exposure.Rule {
	rule.Host = exposure.NodeHost
	var prefixes []string
	if p.Funnel {
		prefixes = []string{"/"}
	} else if len(a.Funnel) > 0 && p.Number == a.funnelPort() {
		prefixes = a.Funnel
	}
	if a.Audience == nil {
		rule.Reach.Funnel = prefixes
		return []exposure.Rule{rule}
	}
	rules := []exposure.Rule{rule}
	for _, prefix := range prefixes {
		rule.Match.Path, rule.Policy, rule.Reach.Funnel = prefix, nil, []string{prefix}
		rules = append(rules, rule)
	}
	return rules
}

// plainRules answer for any host. A local caller is sorted by its host, so for those each is spelt out.
func (a App) plainRules(rule exposure.Rule) []exposure.Rule {
	var named []string
	if a.IsLocal {
		named = append(slices.Clip(a.Hosts), exposure.NodeHost)
	}
	rules := onHosts(rule, named)
	rule.Reach.Cluster = false
	return append(rules, rule)
}

func onHosts(rule exposure.Rule, hosts []string) (rules []exposure.Rule) {
	for _, rule.Host = range hosts {
		rules = append(rules, rule)
	}
	return rules
}
