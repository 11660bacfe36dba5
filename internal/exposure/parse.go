package exposure

import (
	"cmp"
	"errors"
	"iter"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var (
	dnsLabel = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)
	tagName  = regexp.MustCompile(`^tag:[a-zA-Z][a-zA-Z0-9-]*$`)
)

// ParseHost reads an IP address or a DNS name.
func ParseHost(s string) (Host, error) {
	literal := s
	if strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]") {
		literal = s[1 : len(s)-1]
	}
	if addr, err := netip.ParseAddr(literal); err == nil && !strings.Contains(literal, socketZone) {
		addr = addr.Unmap()
		if !isUnicast(addr) {
			return Host{}, Mistakef("%q is not the address of one host", s).
				Cure("name the backend itself, such as 10.0.0.7 or 127.0.0.1")
		}
		return Host{Addr: addr}, nil
	}
	name := strings.ToLower(s)
	labels := strings.Split(strings.TrimSuffix(name, "."), ".")
	valid := len(name) <= 254
	for _, label := range labels {
		valid = valid && isHostLabel(label)
	}
	// A numeric last label is a mistyped address, such as 10.0.0.256.
	if !valid || strings.Trim(labels[len(labels)-1], "0123456789") == "" {
		return Host{}, Mistakef("%q is neither an IP address nor a DNS name", s).Cure("write one such as 10.0.0.7 or db.internal")
	}
	return Host{Name: name}, nil
}

// isHostLabel allows underscores, which are not legal in host names, since Compose puts them there.
func isHostLabel(label string) bool {
	const longest, allowed = 63, "abcdefghijklmnopqrstuvwxyz0123456789_-"
	return label != "" && len(label) <= longest && strings.Trim(label, allowed) == "" && strings.Trim(label, "-") == label
}

// ParsePort reads a port number.
func ParsePort(s string) (uint16, error) {
	port, err := strconv.ParseUint(s, 10, 16)
	if err != nil || port == 0 {
		return 0, Mistakef("%q is not a port", s).Cure("use a number from 1 to 65535")
	}
	return uint16(port), nil
}

// ParseEndpoint reads HOST:PORT.
func ParseEndpoint(s string) (Endpoint, error) {
	hostText, portText, err := net.SplitHostPort(s)
	if err != nil {
		return Endpoint{}, Mistakef("%q is not HOST:PORT", s).Cure("write one such as 10.0.0.7:5432 or [fd00::7]:5432")
	}
	host, err := ParseHost(hostText)
	if err != nil {
		return Endpoint{}, err
	}
	port, err := ParsePort(portText)
	return Endpoint{host, port}, err
}

// ParseRoute reads the prefix of a subnet route.
func ParseRoute(s string) (netip.Prefix, error) {
	p, err := netip.ParsePrefix(s)
	if err != nil {
		if addr, err := netip.ParseAddr(s); err == nil && addr.Zone() == "" {
			return p, Mistakef("%q has no prefix length", s).Cure("write %s/%d for that one address", addr, addr.BitLen())
		}
		return p, Mistakef("%q is not a prefix", s).Cure("write one such as 10.0.0.0/24")
	}
	switch {
	case p != p.Masked():
		return p, Mistakef("%q has host bits set", s).Cure("write %s", p.Masked())
	case p.Bits() == 0:
		return p, Mistakef("%q is a default route", s).Cure("make the node an exit node instead")
	case p.Addr().Is4In6():
		return p, Mistakef("%q is an IPv4-mapped prefix", s).Cure("write it in IPv4 form")
	case viaRange.Contains(p.Addr()) && !validVia(p):
		return p, Mistakef("%q is not a 4via6 route, which has a site ID up to 65535 and a length of 96 or more", s).
			Cure("`tailscale debug via SITE CIDR` prints one")
	case hostScoped(p):
		return p, Mistakef("%q holds only loopback, link-local or multicast addresses, which are never routed", s).
			Cure("name such an address as a backend instead")
	}
	return p, nil
}

// ParseHostname reads the name of a node, which is one DNS label.
func ParseHostname(s string) (string, error) {
	name := strings.ToLower(s)
	if !dnsLabel.MatchString(name) {
		return "", Mistakef("%q is not a DNS label", s).Cure("use up to 63 letters, digits and inner hyphens, with no dots")
	}
	return name, nil
}

// listOf splits a list at commas and line ends, and drops the spaces around each item.
func listOf(s string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for item := range strings.FieldsFuncSeq(s, func(r rune) bool { return r == ',' || r == '\n' }) {
			item = strings.TrimSpace(item)
			if item != "" && !yield(item) {
				return
			}
		}
	}
}

// ParseTags reads a comma-separated list of ACL tags.
func ParseTags(s string) ([]string, error) {
	var tags []string
	var errs []error
	for tag := range listOf(s) {
		// The name's own case is the policy's to judge.
		if prefix, name, _ := strings.Cut(tag, ":"); tagName.MatchString(strings.ToLower(prefix) + ":" + name) {
			tags = append(tags, "tag:"+name)
		} else {
			errs = append(errs, Mistakef("%q is not a tag", tag).
				Cure("write tag: and then a letter, followed by letters, digits or hyphens, such as tag:k8s"))
		}
	}
	return tags, errors.Join(errs...)
}

// BackendURL is an HTTP backend as a flag or a serve config names it.
type BackendURL struct {
	Scheme Scheme
	// Insecure is set for https+insecure.
	Insecure bool
	// HostPort is not checked yet.
	HostPort string
	URL      *url.URL
}

// ParseBackendURL reads a URL with one of the schemes. Its errors never quote a password.
func ParseBackendURL(text string, schemes ...string) (BackendURL, error) {
	u, err := url.Parse(text)
	switch last := len(schemes) - 1; {
	case strings.Contains(text, "@") && (err != nil || u.User != nil):
		return BackendURL{}, Mistakef("the URL holds a user name").Cure("leave it out")
	case err != nil || u.Host == "":
		return BackendURL{}, Mistakef("%q is not a URL", text).Cure("write one such as http://127.0.0.1:8080")
	case !slices.Contains(schemes, u.Scheme) && u.Scheme != "https+insecure":
		return BackendURL{}, Mistakef("%q has an unknown scheme", text).
			Cure("use %s or %s", strings.Join(schemes[:last], ", "), schemes[last])
	}
	scheme, insecure := strings.CutSuffix(u.Scheme, "+insecure")
	port := "80"
	if Scheme(scheme) == HTTPS {
		port = "443"
	}
	return BackendURL{Scheme(scheme), insecure, net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port)), u}, nil
}

// Backend returns the way to speak to the URL's host, which is not verified.
func (u BackendURL) Backend(pool PoolID) Backend {
	backend := Backend{Pool: pool, Scheme: u.Scheme}
	if u.Scheme == HTTPS {
		backend.TLS.ServerName = u.URL.Hostname()
	}
	return backend
}

// ParseSocketAddr reads [ADDR:]PORT. A port alone is on loopback, and one after a bare colon on every address.
func ParseSocketAddr(s string) (netip.AddrPort, error) {
	hostText, portText, err := net.SplitHostPort(s)
	if err != nil {
		hostText, portText = "localhost", s
	}
	port, err := ParsePort(portText)
	if err != nil || hostText == "" {
		return netip.AddrPortFrom(netip.Addr{}, port), err
	}
	if strings.EqualFold(hostText, "localhost") {
		hostText = "127.0.0.1"
	}
	addr, err := netip.ParseAddr(hostText)
	if err != nil {
		return netip.AddrPort{}, Mistakef("%q is not an address of this host", hostText).Cure("write one such as 127.0.0.1, or 0.0.0.0 for all")
	}
	return netip.AddrPortFrom(addr.Unmap(), port), nil
}

// ParseTarget reads a tailnet's name or address. svc:NAME is the name of that Service.
func ParseTarget(s string) (Host, error) {
	host, err := ParseHost(ServiceName(strings.TrimSpace(s)).Label())
	host.Name = strings.TrimSuffix(host.Name, ".")
	if err == nil && (IsNeverRouted(host.Addr) || host.Name == "localhost") {
		return Host{}, Mistakef("%q is never on a tailnet", s).Cure("name a peer, a Service, or an address behind a subnet router")
	}
	return host, err
}

// ParseTargetPort reads TARGET:PORT.
func ParseTargetPort(s string) (Endpoint, error) {
	name, port, err := net.SplitHostPort(ServiceName(s).Label())
	if err != nil {
		return Endpoint{}, Mistakef("%q is not TARGET:PORT", s).Cure("write one such as db:5432, svc:db:5432 or [fd7a:115c:a1e0::7]:5432")
	}
	host, hostErr := ParseTarget(name)
	number, portErr := ParsePort(port)
	return Endpoint{host, number}, cmp.Or(hostErr, portErr)
}
