package dnat

import (
	"fmt"
	"strings"
)

// String prints the Ruleset as nft reads it.
func (r Ruleset) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "table inet %s {\n", tableName)
	for _, c := range r.chains {
		kind, priority := c.nftType()
		fmt.Fprintf(&b, "\tchain %s {\n\t\ttype %s hook %s priority %d; policy accept;\n", c.name(), kind, c.hook, priority)
		for _, rule := range c.rules {
			fmt.Fprintf(&b, "\t\t%s\n", rule)
		}
		b.WriteString("\t}\n")
	}
	b.WriteString("}\n")
	return b.String()
}

func (r rule) String() string {
	var words []string
	when := func(is bool, text string) {
		if is {
			words = append(words, text)
		}
	}
	ip, nfproto := "ip", "ipv4"
	if r.family == ipv6 {
		ip, nfproto = "ip6", "ipv6"
	}
	when(r.fromTUN, fmt.Sprintf("iifname %q", deviceName))
	when(r.toTUN, fmt.Sprintf("oifname %q", deviceName))
	when(r.family != bothFamilies && !r.dst.IsValid(), "meta nfproto "+nfproto)
	when(r.dst.IsSingleIP(), fmt.Sprintf("%s daddr %s", ip, r.dst.Addr()))
	when(r.dst.IsValid() && !r.dst.IsSingleIP(), fmt.Sprintf("%s daddr %s", ip, r.dst))
	when(r.proto != "" && r.port == 0 && r.action != clampMSS, "meta l4proto "+string(r.proto))
	when(r.port != 0, fmt.Sprintf("%s dport %s", r.proto, r.ports("-")))
	when(r.marked, fmt.Sprintf("ct mark & %#x != 0", mark))
	when(r.translated, "ct status dnat")
	when(r.established, "ct state established,related")
	when(r.oneIn > 0, fmt.Sprintf("numgen random mod %d 0", r.oneIn))
	when(r.action == accept, "accept")
	when(r.action == drop, "drop")
	when(r.action == markConnection, fmt.Sprintf("ct mark set ct mark | %#x", mark))
	when(r.action == markPacket, fmt.Sprintf("meta mark set meta mark | %#x", mark))
	when(r.action == clampMSS, fmt.Sprintf("tcp flags syn tcp option maxseg size set %d", r.family.mss()))
	when(r.action == translate, fmt.Sprintf("dnat %s to %s", ip, r.target()))
	when(r.action == masquerade, "masquerade")
	return strings.Join(words, " ")
}

func (r rule) target() string {
	if r.to.Port() == 0 {
		return r.to.Addr().String()
	}
	return r.to.String()
}

// ports writes the rule's port, or its range with through between the ends.
func (r rule) ports(through string) string {
	if r.morePorts == 0 {
		return fmt.Sprint(r.port)
	}
	return fmt.Sprint(r.port, through, r.port+r.morePorts)
}
