package manifest

import (
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// acmeChallenges is where a certificate authority looks, over plain HTTP.
const acmeChallenges = "/.well-known/acme-challenge"

func (in *ingress) redirects() bool { return in.redirect || in.nginxRedirect }

// listen puts a rule on port 443, port 80 or both.
func (in *ingress) listen(r ingressRule) {
	r.Filters.AppCaps, r.Filters.NameServer = in.appCaps, true
	if !r.isOpen {
		r.Policy = in.policy
	}
	r.Reach.Cluster = in.onPod && !in.refused
	if in.refused {
		r.Action, r.Policy = exposure.Deny{}, nil
		r.implied = r.implied || r.Match.Kind == exposure.Default
	}
	secure := in.isSecure(r.Host) || r.forName && in.isSecure("")

	// A host that this Ingress leaves plain is still served on 443 if a certificate covers it.
	onTLS := r.Rule
	onTLS.Reach.Funnel = in.funnel
	in.addRule(exposure.Listener{Port: httpsPort, Kind: exposure.KindHTTPS, Optional: !secure, Implied: r.implied}, onTLS)

	plain := exposure.Listener{Port: httpPort, Kind: exposure.KindHTTP, Implied: r.implied}
	switch {
	case r.isOpen:
		in.addRule(plain, r.Rule)
	case in.plainToo || in.refused:
		// Were it served, it would leave other hosts on port 80 to others.
		plain.Implied = plain.Implied || secure && !in.plainToo && r.Host == ""
		in.addRule(plain, r.Rule)
	case !secure:
		plain.Except = in.secureHosts // a short name and an FQDN may turn out to be the same
		in.addRule(plain, r.Rule)
		in.shieldSecureHosts(r.Rule)
	case in.redirects() && exposure.UnderPrefix(r.Match.Path, acmeChallenges):
		in.addRule(plain, r.Rule)
	case in.redirects():
		// One that was not asked for by this Ingress gives way to what another serves on port 80.
		plain.Implied = plain.Implied || !in.redirect
		in.addRule(plain, in.insteadOfPlain(r.Rule))
	}
}

// addRule joins the Ingress's last Listener on the same port, if that is like l.
func (in *ingress) addRule(l exposure.Listener, r exposure.Rule) {
	listeners := in.at.part.Listeners
	for i, last := range slices.Backward(listeners) {
		if last.Port != l.Port {
			continue
		}
		if last.Optional == l.Optional && last.Implied == l.Implied && len(last.Except) == len(l.Except) {
			listeners[i].Rules = append(last.Rules, r)
			return
		}
		break
	}
	l.Rules = []exposure.Rule{r}
	in.at.part.Listeners = append(listeners, l)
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
	r.Filters, r.Policy, r.Action = exposure.Filters{}, nil, exposure.Deny{OnlyThisPort: true}
	if in.redirects() {
		r.Action = exposure.ToHTTPS{KeepMethod: !in.redirect}
	}
	return r
}

// shieldSecureHosts keeps a plain wildcard from serving the TLS hosts under it.
func (in *ingress) shieldSecureHosts(wildcard exposure.Rule) {
	for _, host := range in.secureHosts {
		if wildcard.Host != "" && exposure.Wildcard(host) == wildcard.Host {
			shield := in.insteadOfPlain(wildcard)
			shield.Host = host
			in.addRule(exposure.Listener{Port: httpPort, Kind: exposure.KindHTTP, Implied: true}, shield)
		}
	}
}
