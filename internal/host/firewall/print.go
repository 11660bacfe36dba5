package firewall

import (
	"fmt"
	"strings"
)

// String prints the Ruleset as nft reads it.
func (r Ruleset) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "table inet %s {\n", r.Table)
	for _, c := range r.Chains {
		kind, priority := c.nftType()
		fmt.Fprintf(&b, "\tchain %s {\n\t\ttype %s hook %s priority %d; policy accept;\n", c.name(), kind, c.Hook, priority)
		for _, rule := range c.Rules {
			fmt.Fprintf(&b, "\t\t%s\n", rule)
		}
		b.WriteString("\t}\n")
	}
	b.WriteString("}\n")
	return b.String()
}

func (r Rule) String() string {
	var words []string
	when := func(is bool, text string) {
		if is {
			words = append(words, text)
		}
	}
	ip, nfproto := "ip", "ipv4"
	if r.family() == IPv6 {
		ip, nfproto = "ip6", "ipv6"
	}
	when(r.In != "", fmt.Sprintf("iifname %q", r.In))
	when(r.Out != "", fmt.Sprintf("oifname %q", r.Out))
	when(r.family() != bothFamilies && !r.Dst.IsValid(), "meta nfproto "+nfproto)
	when(r.Dst.IsSingleIP(), fmt.Sprintf("%s daddr %s", ip, r.Dst.Addr()))
	when(r.Dst.IsValid() && !r.Dst.IsSingleIP(), fmt.Sprintf("%s daddr %s", ip, r.Dst))
	when(r.Proto != "" && r.Port == 0 && r.Action != ClampMSS, "meta l4proto "+string(r.Proto))
	when(r.Port != 0, fmt.Sprintf("%s dport %s", r.Proto, r.ports("-")))
	when(r.Marked, fmt.Sprintf("ct mark & %#x != 0", Mark))
	when(r.Translated, "ct status dnat")
	when(r.Established, "ct state established,related")
	when(r.OneIn > 0, fmt.Sprintf("numgen random mod %d 0", r.OneIn))
	when(r.Action == Accept, "accept")
	when(r.Action == Drop, "drop")
	when(r.Action == MarkConnection, fmt.Sprintf("ct mark set ct mark | %#x", Mark))
	when(r.Action == MarkPacket, fmt.Sprintf("meta mark set meta mark | %#x", Mark))
	when(r.Action == ClampMSS, fmt.Sprintf("tcp flags syn tcp option maxseg size set %d", r.mss()))
	when(r.Action == Translate, fmt.Sprintf("dnat %s to %s", ip, r.target()))
	when(r.Action == Masquerade, "masquerade")
	return strings.Join(words, " ")
}

func (r Rule) target() string {
	if r.To.Port() == 0 {
		return r.To.Addr().String()
	}
	return r.To.String()
}

// ports writes the rule's port, or its range with through between the ends.
func (r Rule) ports(through string) string {
	if r.MorePorts == 0 {
		return fmt.Sprint(r.Port)
	}
	return fmt.Sprint(r.Port, through, r.Port+r.MorePorts)
}
