package podnet

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

// forwarding sends all that reaches the host from elsewhere to a target, but for some ports.
type forwarding struct {
	to   []netip.Addr
	kept []keptPort
}

type keptPort struct {
	protocol byte
	port     uint16
}

func wantedTarget(plan *exposure.Plan, wireguardPort uint16) forwarding {
	if len(plan.Outbound.TargetAddrs) == 0 {
		return forwarding{}
	}
	f := forwarding{plan.Outbound.TargetAddrs, []keptPort{{unix.IPPROTO_TCP, plan.AdminPort}, {unix.IPPROTO_UDP, wireguardPort}}}
	for _, e := range plan.Outbound.Sockets {
		if e.Socket.IsWildcard() && e.Socket.Protocol == exposure.TCP {
			f.kept = append(f.kept, keptPort{unix.IPPROTO_TCP, e.Socket.Addr.Port()})
		}
	}
	return f
}

// target keeps a forwarding in a table of its own.
type target struct {
	link      netlink.Link
	switches  netdev.Forwarding
	installed forwarding
}

func targetTable() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyINet, Name: "tsappliance-egress"}
}

func removeTarget() error { return forwarding{}.install() }

func (t *target) apply(want forwarding) error {
	if reflect.DeepEqual(want, t.installed) {
		return nil
	}
	err := want.install()
	switch {
	case err != nil:
	case len(want.to) == 0:
		err = t.switches.Restore()
	case want.to[0].Is6():
		err = t.switches.TurnOn("ipv6/conf/all/forwarding")
	default:
		err = t.switches.TurnOnIPv4(t.link)
	}
	if err != nil {
		return fmt.Errorf("forward to the target: %w", err)
	}
	t.installed = want
	return nil
}

func (f forwarding) install() error {
	conn, err := nftables.New()
	if err != nil {
		return err
	}
	table := conn.AddTable(targetTable()) // so that there is one to delete
	conn.DelTable(table)
	if len(f.to) == 0 {
		return conn.Flush()
	}
	conn.AddTable(table)
	chain := func(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority) func(...[]expr.Any) {
		added := conn.AddChain(&nftables.Chain{Table: table, Name: name, Type: kind, Hooknum: hook, Priority: priority})
		return func(parts ...[]expr.Any) {
			conn.AddRule(&nftables.Rule{Table: table, Chain: added, Exprs: slices.Concat(parts...)})
		}
	}
	before := chain("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	through := chain("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	after := chain("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	accept, drop := []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}, []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}}
	name := []byte(deviceName + "\x00")

	before(meta(expr.MetaKeyIIFNAME, expr.CmpOpEq, name), accept)
	for _, kept := range f.kept {
		const portAt = 2
		port := field(expr.PayloadBaseTransportHeader, portAt, binary.BigEndian.AppendUint16(nil, kept.port))
		before(meta(expr.MetaKeyL4PROTO, expr.CmpOpEq, []byte{kept.protocol}), port, accept)
	}
	for _, addr := range f.to {
		family, addrAt := byte(unix.NFPROTO_IPV4), uint32(16)
		if addr.Is6() {
			family, addrAt = unix.NFPROTO_IPV6, 24
		}
		isFamily := meta(expr.MetaKeyNFPROTO, expr.CmpOpEq, []byte{family})
		isFor := slices.Concat(isFamily, field(expr.PayloadBaseNetworkHeader, addrAt, addr.AsSlice()))
		before(isFamily, []expr.Any{
			&expr.Immediate{Register: 1, Data: addr.AsSlice()}, &expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family), RegAddrMin: 1},
		})
		through(isFor, meta(expr.MetaKeyOIFNAME, expr.CmpOpNeq, name), drop) // never through the host's own network
		after(isFor, meta(expr.MetaKeyOIFNAME, expr.CmpOpEq, name), []expr.Any{&expr.Masq{}})
	}
	return conn.Flush()
}

func meta(key expr.MetaKey, op expr.CmpOp, value []byte) []expr.Any {
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: op, Register: 1, Data: value}}
}

func field(base expr.PayloadBase, offset uint32, value []byte) []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: uint32(len(value))}, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value},
	}
}
