package podnet

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/host/netdev"
)

// firewallReview is the least time between two looks at a firewall that was in order.
const firewallReview = time.Second

// firewall is what the TUN needs of the host's, apart from a target.
type firewall struct {
	cfg      Config
	openings []netdev.Opening
	reviewed time.Time
}

func wantedOpenings(plan *exposure.Plan, wireguardPort uint16) []netdev.Opening {
	openings := []netdev.Opening{{Hook: netdev.Input}}
	if wireguardPort != 0 {
		openings = append(openings, netdev.Opening{Hook: netdev.Input, UDPPort: wireguardPort})
	}
	if len(plan.Outbound.TargetAddrs) > 0 {
		openings = append(openings, netdev.Opening{Hook: netdev.Forward}, netdev.Opening{Hook: netdev.Forward, Outward: true})
	}
	return openings
}

// apply also puts back what a reload of the host's firewall has removed.
func (f *firewall) apply(openings []netdev.Opening) error {
	if f.cfg.LeaveFirewall {
		openings = nil
	}
	if slices.Equal(openings, f.openings) && time.Since(f.reviewed) < firewallReview {
		return nil
	}
	err := netdev.Openings{Device: deviceName}.Keep(openings...)
	if f.cfg.StatefulFiltering && !hasStatefulFilter() {
		err = errors.Join(err, setStatefulFilter(true))
	}
	if err == nil {
		f.openings, f.reviewed = openings, time.Now()
	}
	return err
}

func (f *firewall) close() error {
	err := netdev.Openings{Device: deviceName}.Keep()
	if f.cfg.StatefulFiltering {
		err = errors.Join(err, setStatefulFilter(false))
	}
	return err
}

func statefulChain() *nftables.Chain {
	return &nftables.Chain{
		Table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "tsappliance-stateful"}, Name: "forward",
		Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter,
	}
}

func hasStatefulFilter() bool {
	chain := statefulChain()
	rules, err := new(nftables.Conn).GetRules(chain.Table, chain)
	return err == nil && len(rules) > 0
}

// setStatefulFilter drops what the host would forward into the TUN, unless it answers a peer.
func setStatefulFilter(on bool) error {
	conn, chain := new(nftables.Conn), statefulChain()
	conn.AddTable(chain.Table) // so that there is one to delete
	conn.DelTable(chain.Table)
	if on {
		answers, none := binaryutil.NativeEndian.PutUint32(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), make([]byte, 4)
		conn.AddTable(chain.Table)
		conn.AddChain(chain)
		conn.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: append(
			meta(expr.MetaKeyOIFNAME, expr.CmpOpEq, []byte(deviceName+"\x00")),
			&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
			&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: answers, Xor: none},
			&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: none},
			&expr.Verdict{Kind: expr.VerdictDrop},
		)})
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("stateful filtering needs nftables: %w", err)
	}
	return nil
}
