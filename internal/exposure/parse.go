package exposure

import (
	"errors"
	"fmt"
	"iter"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
)

var (
	// Underscores are not legal in host names, but Compose puts them there.
	hostLabel = regexp.MustCompile(`^[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?$`)
	dnsLabel  = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)
	tagName   = regexp.MustCompile(`^tag:[a-zA-Z][a-zA-Z0-9-]*$`)
)

// ParseHost reads an IP address or a DNS name.
func ParseHost(s string) (Host, error) {
	literal := s
	if strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]") {
		literal = s[1 : len(s)-1]
	}
	if addr, err := netip.ParseAddr(literal); err == nil {
		addr = addr.Unmap()
		if !isUnicast(addr) {
			return Host{}, fmt.Errorf("%q is not the address of one host; name the backend itself, such as 10.0.0.7 or 127.0.0.1", s)
		}
		return Host{Addr: addr}, nil
	}
	name := strings.ToLower(s)
	labels := strings.Split(strings.TrimSuffix(name, "."), ".")
	valid := len(name) <= 254
	for _, label := range labels {
		valid = valid && hostLabel.MatchString(label)
	}
	// A numeric last label is a mistyped address, such as 10.0.0.256.
	if !valid || strings.Trim(labels[len(labels)-1], "0123456789") == "" {
		return Host{}, fmt.Errorf("%q is neither an IP address nor a DNS name; write one such as 10.0.0.7 or db.internal", s)
	}
	return Host{Name: name}, nil
}

// ParsePort reads a port number.
func ParsePort(s string) (uint16, error) {
	port, err := strconv.ParseUint(s, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("%q is not a port; use a number from 1 to 65535", s)
	}
	return uint16(port), nil
}

// ParseEndpoint reads HOST:PORT.
func ParseEndpoint(s string) (Endpoint, error) {
	hostText, portText, err := net.SplitHostPort(s)
	if err != nil {
		return Endpoint{}, fmt.Errorf("%q is not HOST:PORT; write one such as 10.0.0.7:5432 or [fd00::7]:5432", s)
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
			return p, fmt.Errorf("%q has no prefix length; write %s/%d for that one address", s, addr, addr.BitLen())
		}
		return p, fmt.Errorf("%q is not a prefix; write one such as 10.0.0.0/24", s)
	}
	switch {
	case p != p.Masked():
		return p, fmt.Errorf("%q has host bits set; write %s", s, p.Masked())
	case p.Bits() == 0:
		return p, fmt.Errorf("%q is a default route; make the node an exit node instead", s)
	case p.Addr().Is4In6():
		return p, fmt.Errorf("%q is an IPv4-mapped prefix; write it in IPv4 form", s)
	case viaRange.Contains(p.Addr()) && !validVia(p):
		return p, fmt.Errorf("%q is not a 4via6 route, which has a site ID up to 65535 and a length of 96 or more; "+
			"`tailscale debug via SITE CIDR` prints one", s)
	case hostScoped(p):
		return p, fmt.Errorf("%q holds only loopback, link-local or multicast addresses, which are never routed; "+
			"name such an address as a backend instead", s)
	}
	return p, nil
}

// ParseHostname reads the name of a node, which is one DNS label.
func ParseHostname(s string) (string, error) {
	name := strings.ToLower(s)
	if !dnsLabel.MatchString(name) {
		return "", fmt.Errorf("%q is not a DNS label; use up to 63 letters, digits and inner hyphens, with no dots", s)
	}
	return name, nil
}

// listOf splits a list at commas and line ends, and drops the spaces around each item.
func listOf(s string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for item := range strings.FieldsFuncSeq(s, func(r rune) bool { return r == ',' || r == '\n' }) {
			if item = strings.TrimSpace(item); item != "" && !yield(item) {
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
			errs = append(errs, fmt.Errorf("%q is not a tag; write tag: and then a letter, followed by letters, digits or hyphens, such as tag:k8s", tag))
		}
	}
	return tags, errors.Join(errs...)
}
