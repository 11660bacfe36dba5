package firewall

import (
	"encoding/binary"
	"net"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// nftBuffer has room for a transaction of some 20,000 rules, and for the answers to it.
const nftBuffer = 32 << 20

var nftHooks = map[Hook]*nftables.ChainHook{
	Prerouting: nftables.ChainHookPrerouting, Input: nftables.ChainHookInput, Forward: nftables.ChainHookForward,
	Output: nftables.ChainHookOutput, Postrouting: nftables.ChainHookPostrouting,
}

// NFTables keeps a Ruleset in a table of its own. The zero value is ready to use.
type NFTables struct{ installed Ruleset }

func (*NFTables) String() string { return "nftables" }

func (r Ruleset) nftTable() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyINet, Name: r.Table}
}

// Install replaces the table in one transaction, whichever process has made it.
func (n *NFTables) Install(r Ruleset) error {
	conn, err := nftables.New(nftables.WithSockOptions(func(c *netlink.Conn) error {
		_, _ = c.SetReadBuffer(nftBuffer), c.SetWriteBuffer(nftBuffer) // a small Ruleset fits without
		return nil
	}))
	if err != nil {
		return err
	}
	table := conn.AddTable(r.nftTable()) // so that there is one to delete
	conn.DelTable(table)
	if len(r.Chains) > 0 {
		conn.AddTable(table)
	}
	for _, c := range r.Chains {
		kind, priority := c.nftType()
		added := conn.AddChain(&nftables.Chain{
			Table: table, Name: c.name(), Type: nftables.ChainType(kind), Hooknum: nftHooks[c.Hook], Priority: new(nftables.ChainPriority(priority)),
		})
		for _, rule := range c.Rules {
			conn.AddRule(&nftables.Rule{Table: table, Chain: added, Exprs: slices.Concat(nftMatch(rule), nftAction(rule))})
		}
	}
	if err := conn.Flush(); err != nil {
		return err
	}
	n.installed = r
	return nil
}

// Intact reports whether what was installed is still there.
func (n *NFTables) Intact() bool {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return true // a lack of descriptors says nothing about the rules
	}
	defer func() { _ = conn.CloseLasting() }()
	if table, err := conn.ListTableOfFamily(n.installed.Table, nftables.TableFamilyINet); err != nil || table.Flags != 0 {
		return false
	}
	return !slices.ContainsFunc(n.installed.Chains, func(c Chain) bool {
		rules, err := conn.GetRules(n.installed.nftTable(), &nftables.Chain{Name: c.name()})
		return err != nil || len(rules) != len(c.Rules)
	})
}

func native(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
func wire(v uint16) []byte   { return binary.BigEndian.AppendUint16(nil, v) }

func equals(data ...byte) expr.Any { return &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: data} }

func masked(mask, xor []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: xor}
}

func anyBitOf(load expr.Any, mask []byte) []expr.Any {
	zero := make([]byte, len(mask))
	return []expr.Any{load, masked(mask, zero), &expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: zero}}
}

func payload(base expr.PayloadBase, offset, size uint32) expr.Any {
	return &expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: size}
}

func (f Family) nfproto() byte {
	if f == IPv4 {
		return unix.NFPROTO_IPV4
	}
	return unix.NFPROTO_IPV6
}

func nftMatch(r Rule) (e []expr.Any) {
	const statusDNAT = 1 << 5
	when := func(is bool, more ...expr.Any) {
		if is {
			e = append(e, more...)
		}
	}
	meta := func(key expr.MetaKey) expr.Any { return &expr.Meta{Key: key, Register: 1} }
	ct := func(key expr.CtKey) expr.Any { return &expr.Ct{Key: key, Register: 1} }
	when(r.In != "", meta(expr.MetaKeyIIFNAME), equals([]byte(r.In+"\x00")...))
	when(r.Out != "", meta(expr.MetaKeyOIFNAME), equals([]byte(r.Out+"\x00")...))
	when(r.family() != bothFamilies, meta(expr.MetaKeyNFPROTO), equals(r.family().nfproto()))
	if addr := r.Dst.Addr().AsSlice(); r.Dst.IsValid() {
		when(r.family() == IPv4, payload(expr.PayloadBaseNetworkHeader, 16, 4))
		when(r.family() == IPv6, payload(expr.PayloadBaseNetworkHeader, 24, 16))
		when(!r.Dst.IsSingleIP(), masked(net.CIDRMask(r.Dst.Bits(), 8*len(addr)), make([]byte, len(addr))))
		e = append(e, equals(addr...))
	}
	when(r.Proto == exposure.TCP, meta(expr.MetaKeyL4PROTO), equals(unix.IPPROTO_TCP))
	when(r.Proto == exposure.UDP, meta(expr.MetaKeyL4PROTO), equals(unix.IPPROTO_UDP))
	when(r.Port != 0, payload(expr.PayloadBaseTransportHeader, 2, 2))
	when(r.Port != 0 && r.MorePorts == 0, equals(wire(r.Port)...))
	when(r.MorePorts > 0, &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: wire(r.Port), ToData: wire(r.Port + r.MorePorts)})
	when(r.Marked, anyBitOf(ct(expr.CtKeyMARK), native(Mark))...)
	when(r.Translated, anyBitOf(ct(expr.CtKeySTATUS), native(statusDNAT))...)
	when(r.Established, anyBitOf(ct(expr.CtKeySTATE), native(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED))...)
	when(r.OneIn > 0, &expr.Numgen{Register: 1, Modulus: r.OneIn, Type: unix.NFT_NG_RANDOM}, equals(native(0)...))
	return e
}

func nftAction(r Rule) []expr.Any {
	setMark := masked(native(^uint32(Mark)), native(Mark))
	switch r.Action {
	case Drop:
		return []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}}
	case MarkConnection:
		return []expr.Any{&expr.Ct{Key: expr.CtKeyMARK, Register: 1}, setMark, &expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true}}
	case MarkPacket:
		return []expr.Any{&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, setMark, &expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true}}
	case ClampMSS: // the kernel only ever lowers it
		const flagsAt, flagSYN, optionMSS = 13, 2, 2
		return append(anyBitOf(payload(expr.PayloadBaseTransportHeader, flagsAt, 1), []byte{flagSYN}),
			&expr.Immediate{Register: 1, Data: wire(r.mss())},
			&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: optionMSS, Offset: 2, Len: 2})
	case Translate:
		e := []expr.Any{&expr.Immediate{Register: 1, Data: r.To.Addr().AsSlice()}}
		dnat := &expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(r.family().nfproto()), RegAddrMin: 1}
		if r.To.Port() != 0 {
			e, dnat.RegProtoMin = append(e, &expr.Immediate{Register: 2, Data: wire(r.To.Port())}), 2
		}
		return append(e, dnat)
	case Masquerade:
		return []expr.Any{&expr.Masq{}}
	}
	return []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}
}
