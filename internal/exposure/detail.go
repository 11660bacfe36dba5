package exposure

import (
	"net"
	"net/url"
	"strconv"
	"strings"
)

// Detail is an Exposure, and what a status leaves out of it.
type Detail struct {
	Exposure
	Pools []*PlannedPool

	site *PlannedSite
	// listener is nil unless the appliance itself speaks HTTP or TLS for host.
	listener *PlannedListener
	host     string
	rule     *Rule
}

// Link returns a URL that leads to the exposure, or "" if there is no single one.
func (d Detail) Link() string {
	if d.rule == nil || d.rule.Match.Kind == Pattern || strings.HasPrefix(d.host, "*") || len(d.site.Addrs) == 0 {
		return ""
	}
	host := d.host
	if host == "" && d.site.VIP.Addr.IsValid() {
		host = d.site.VIP.Addr.String()
	} else if host == "" {
		host = d.site.FQDN
	}
	link, usualPort := url.URL{Scheme: "http", Path: d.rule.Match.Path}, ":80"
	if d.listener.TLS {
		link.Scheme, usualPort = "https", ":443"
	}
	link.Host = strings.TrimSuffix(net.JoinHostPort(host, strconv.Itoa(int(d.listener.Port))), usualPort)
	return link.String()
}

// Canary returns the object that takes some of the exposure's requests, and its Pool. The object is "" if there is none.
func (d Detail) Canary() (object string, pool *PlannedPool) {
	if d.rule == nil || len(d.Pools) != 2 || d.rule.Backends()[1].Canary == nil {
		return "", nil
	}
	return d.rule.Backends()[1].Canary.Object, d.Pools[1]
}

// Certificate returns the chain, in PEM, that the exposure's clients are shown, or "".
func (d Detail) Certificate() string {
	if d.listener == nil || !d.listener.TLS {
		return ""
	}
	host := d.host
	if host == "" {
		host = d.site.DefaultHost()
	}
	h := Closest(d.listener.Hosts, d.host, func(h *PlannedHost) string { return h.Host })
	if h != nil && len(h.Pairs) > 0 {
		return h.Pairs[0].Cert
	}
	if pair, has := d.site.Certificates[host]; has {
		return pair.Cert
	}
	return d.site.Certificates[Wildcard(host)].Cert
}
