package dnat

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

var nftHooks = map[hook]*nftables.ChainHook{
	prerouting: nftables.ChainHookPrerouting, input: nftables.ChainHookInput, forward: nftables.ChainHookForward,
	output: nftables.ChainHookOutput, postrouting: nftables.ChainHookPostrouting,
}

// nft keeps a Ruleset in one table of its own.
type nft struct{ installed Ruleset }

func (*nft) String() string { return string(NFTables) }

func nftTable() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyINet, Name: tableName}
}

func (n *nft) install(r Ruleset) error {
	conn, err := nftables.New(nftables.WithSockOptions(func(c *netlink.Conn) error {
		_, _ = c.SetReadBuffer(nftBuffer), c.SetWriteBuffer(nftBuffer) // a small Ruleset fits without
		return nil
	}))
	if err != nil {
		return err
	}
	table := conn.AddTable(nftTable()) // so that there is one to delete
	conn.DelTable(table)
	if len(r.chains) > 0 {
		conn.AddTable(table)
	}
	for _, c := range r.chains {
		kind, priority := c.nftType()
		added := conn.AddChain(&nftables.Chain{
			Table: table, Name: c.name(), Type: nftables.ChainType(kind), Hooknum: nftHooks[c.hook], Priority: new(nftables.ChainPriority(priority)),
		})
		for _, rule := range c.rules {
			conn.AddRule(&nftables.Rule{Table: table, Chain: added, Exprs: slices.Concat(nftMatch(rule), nftAction(rule))})
		}
	}
	if err := conn.Flush(); err != nil {
		return err
	}
	n.installed = r
	return nil
}

func (n *nft) intact() bool {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return true // a lack of descriptors says nothing about the rules
	}
	defer func() { _ = conn.CloseLasting() }()
	if table, err := conn.ListTableOfFamily(tableName, nftables.TableFamilyINet); err != nil || table.Flags != 0 {
		return false
	}
	return !slices.ContainsFunc(n.installed.chains, func(c chain) bool {
		rules, err := conn.GetRules(nftTable(), &nftables.Chain{Name: c.name()})
		return err != nil || len(rules) != len(c.rules)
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

func (f family) nfproto() byte {
	if f == ipv4 {
		return unix.NFPROTO_IPV4
	}
	return unix.NFPROTO_IPV6
}

func nftMatch(r rule) (e []expr.Any) {
	const statusDNAT = 1 << 5
	when := func(is bool, more ...expr.Any) {
		if is {
			e = append(e, more...)
		}
	}
	meta := func(key expr.MetaKey) expr.Any { return &expr.Meta{Key: key, Register: 1} }
	ct := func(key expr.CtKey) expr.Any { return &expr.Ct{Key: key, Register: 1} }
	name := make([]byte, unix.IFNAMSIZ)
	copy(name, deviceName)
	when(r.fromTUN, meta(expr.MetaKeyIIFNAME), equals(name...))
	when(r.toTUN, meta(expr.MetaKeyOIFNAME), equals(name...))
	when(r.family != bothFamilies, meta(expr.MetaKeyNFPROTO), equals(r.family.nfproto()))
	if addr := r.dst.Addr().AsSlice(); r.dst.IsValid() {
		when(r.family == ipv4, payload(expr.PayloadBaseNetworkHeader, 16, 4))
		when(r.family == ipv6, payload(expr.PayloadBaseNetworkHeader, 24, 16))
		when(!r.dst.IsSingleIP(), masked(net.CIDRMask(r.dst.Bits(), 8*len(addr)), make([]byte, len(addr))))
		e = append(e, equals(addr...))
	}
	when(r.proto == exposure.TCP, meta(expr.MetaKeyL4PROTO), equals(unix.IPPROTO_TCP))
	when(r.proto == exposure.UDP, meta(expr.MetaKeyL4PROTO), equals(unix.IPPROTO_UDP))
	when(r.port != 0, payload(expr.PayloadBaseTransportHeader, 2, 2))
	when(r.port != 0 && r.morePorts == 0, equals(wire(r.port)...))
	when(r.morePorts > 0, &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: wire(r.port), ToData: wire(r.port + r.morePorts)})
	when(r.marked, anyBitOf(ct(expr.CtKeyMARK), native(mark))...)
	when(r.translated, anyBitOf(ct(expr.CtKeySTATUS), native(statusDNAT))...)
	when(r.established, anyBitOf(ct(expr.CtKeySTATE), native(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED))...)
	when(r.oneIn > 0, &expr.Numgen{Register: 1, Modulus: r.oneIn, Type: unix.NFT_NG_RANDOM}, equals(native(0)...))
	return e
}

func nftAction(r rule) []expr.Any {
	setMark := masked(native(^uint32(mark)), native(mark))
	switch r.action {
	case drop:
		return []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}}
	case markConnection:
		return []expr.Any{&expr.Ct{Key: expr.CtKeyMARK, Register: 1}, setMark, &expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true}}
	case markPacket:
		return []expr.Any{&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, setMark, &expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true}}
	case clampMSS: // the kernel only ever lowers it
		const flagsAt, flagSYN, optionMSS = 13, 2, 2
		return append(anyBitOf(payload(expr.PayloadBaseTransportHeader, flagsAt, 1), []byte{flagSYN}),
			&expr.Immediate{Register: 1, Data: wire(r.family.mss())},
			&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: optionMSS, Offset: 2, Len: 2})
	case translate:
		e := []expr.Any{&expr.Immediate{Register: 1, Data: r.to.Addr().AsSlice()}}
		dnat := &expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(r.family.nfproto()), RegAddrMin: 1}
		if r.to.Port() != 0 {
			e, dnat.RegProtoMin = append(e, &expr.Immediate{Register: 2, Data: wire(r.to.Port())}), 2
		}
		return append(e, dnat)
	case masquerade:
		return []expr.Any{&expr.Masq{}}
	}
	return []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}
}
