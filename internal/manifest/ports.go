package manifest

import (
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// place puts a rule on port 443, port 80 or both.
func (in *ingress) place(r exposure.Rule) {
	r.Rank, r.AppCaps, r.InCluster = in.rank, in.appCaps, in.onPod && !in.refused
	if in.refused {
		r.Reply, r.Upstream = exposure.Deny, exposure.Upstream{}
		r.Implied = r.Implied || r.Match == exposure.Default
	}
	secure := in.isSecure(r.Host)

	// A host that this Ingress leaves plain is still served on 443 if a certificate
	// covers it.
	onTLS := r
	onTLS.Port, onTLS.TLS, onTLS.Funnel = httpsPort, true, in.funnel
	onTLS.Optional = !secure
	in.at.part.Rules = append(in.at.part.Rules, onTLS)

	r.Port = httpPort
	switch {
	case in.isLostName(r.Host): // over TLS, the lack of a certificate keeps it closed
	case in.plainToo || in.refused:
		in.at.part.Rules = append(in.at.part.Rules, r)
	case !secure:
		label, _, _ := strings.Cut(r.Host, ".")
		if i := slices.IndexFunc(in.secureHosts, func(h string) bool { return h == label || strings.HasPrefix(h, r.Host+".") }); i >= 0 {
			r.NotFor = in.secureHosts[i]
		}
		in.at.part.Rules = append(in.at.part.Rules, r)
		in.shieldSecureHosts(r)
	case in.redirect:
		in.at.part.Rules = append(in.at.part.Rules, in.insteadOfPlain(r))
	}
}

// isLostName reports whether host is the name that the Ingress asked for and the node does not have.
func (in *ingress) isLostName(host string) bool {
	if !in.nameless {
		return false
	}
	label, isTailnet := exposure.TailnetLabel(host)
	asked, _ := exposure.TailnetLabel(in.secureHosts[0])
	return isTailnet && label == asked
}

// isSecure reports whether a rule's host is one that the Ingress wants on HTTPS.
func (in *ingress) isSecure(host string) bool {
	label, isTailnet := exposure.TailnetLabel(host)
	switch {
	case in.allHostsSecure || host == exposure.NodeHost:
		return true
	case host == "":
		return len(in.secureHosts) > 0 || in.redirect
	case isTailnet && len(in.secureHosts) == 0:
		return in.redirect
	}
	return slices.ContainsFunc(in.secureHosts, func(secure string) bool {
		secureLabel, secureIsTailnet := exposure.TailnetLabel(secure)
		return secure == host || secure == exposure.Wildcard(host) || isTailnet && secureIsTailnet && label == secureLabel
	})
}

func (in *ingress) insteadOfPlain(r exposure.Rule) exposure.Rule {
	r.Upstream, r.AppCaps, r.Reply = exposure.Upstream{}, nil, exposure.Deny
	if in.redirect {
		r.Reply = exposure.RedirectToHTTPS
	}
	return r
}

// shieldSecureHosts keeps a plain wildcard from serving the TLS hosts under it.
func (in *ingress) shieldSecureHosts(wildcard exposure.Rule) {
	for _, host := range in.secureHosts {
		if wildcard.Host != "" && exposure.Wildcard(host) == wildcard.Host {
			shield := in.insteadOfPlain(wildcard)
			shield.Host, shield.Implied = host, true
			in.at.part.Rules = append(in.at.part.Rules, shield)
		}
	}
}
