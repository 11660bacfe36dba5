package firewall

import (
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"
)

// ownTables begins the names of this program's tables.
const ownTables = "tsappliance"

// keepInNFTables also covers the tables of iptables-nft.
func (o Openings) keepInNFTables(wanted []Opening) error {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return nil // a kernel without nftables has no such firewall
	}
	defer func() { _ = conn.CloseLasting() }()
	chains, err := conn.ListChains()
	if err != nil {
		return nil // as above
	}
	for _, chain := range chains {
		if hookOf(chain) == "" {
			continue
		}
		if err := o.keepInChain(conn, chain, chains, wanted); err != nil {
			return fmt.Errorf("chain %s of table %s drops by default, and needs rules that accept the device: %w",
				chain.Name, chain.Table.Name, err)
		}
	}
	return nil
}

// hookOf returns "" unless the chain is someone else's, and filters IP packets where an Opening may go.
func hookOf(chain *nftables.Chain) Hook {
	families := []nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6, nftables.TableFamilyINet}
	switch {
	case chain.Hooknum == nil || chain.Type != nftables.ChainTypeFilter:
	case !slices.Contains(families, chain.Table.Family) || strings.HasPrefix(chain.Table.Name, ownTables):
	case *chain.Hooknum == *nftables.ChainHookInput:
		return Input
	case *chain.Hooknum == *nftables.ChainHookForward:
		return Forward
	}
	return ""
}

func (o Openings) keepInChain(conn *nftables.Conn, chain *nftables.Chain, all []*nftables.Chain, wanted []Opening) error {
	found := hostChain{hook: hookOf(chain), isClosed: chain.Policy != nil && *chain.Policy == nftables.ChainPolicyDrop}
	rules, err := conn.GetRules(chain.Table, chain)
	if err != nil && found.isClosed && len(wanted) > 0 {
		return err
	}
	found.isClosed = found.isClosed || len(rules) > 0 && stopsAll(rules[len(rules)-1])
	found.hasEngine = slices.ContainsFunc(rules, leadsToEngine)
	var ours []*nftables.Rule
	for _, rule := range rules {
		if comment := commentOf(rule); o.owns(comment) {
			ours, found.ours = append(ours, rule), append(found.ours, comment)
		}
	}
	missing, stale := o.changes(found, wanted)
	if len(missing) > 0 && o.isNamedIn(conn, chain.Table, all) {
		missing = nil
	}
	for _, i := range stale {
		if err := conn.DelRule(ours[i]); err != nil {
			return err
		}
	}
	for _, opening := range missing {
		// These are expressions that iptables-nft can read back. Any other would break it for the whole table.
		comment := o.comment(opening)
		conn.InsertRule(&nftables.Rule{
			Table: chain.Table, Chain: chain, UserData: userdata.AppendString(nil, userdata.TypeComment, comment),
			Exprs: append(nftMatch(o.rule(comment)), &expr.Counter{}, &expr.Verdict{Kind: expr.VerdictAccept}),
		})
	}
	return conn.Flush()
}

// isNamedIn reports whether someone else's rule in the table names the device.
func (o Openings) isNamedIn(conn *nftables.Conn, table *nftables.Table, chains []*nftables.Chain) bool {
	namesDevice := func(e expr.Any) bool {
		compared, ok := e.(*expr.Cmp)
		return ok && compared.Op == expr.CmpOpEq && unix.ByteSliceToString(compared.Data) == o.Device
	}
	for _, chain := range chains {
		if chain.Table.Name != table.Name || chain.Table.Family != table.Family || strings.HasPrefix(chain.Name, chainPrefix) {
			continue
		}
		rules, _ := conn.GetRules(table, chain) // one that has gone names nothing
		for _, rule := range rules {
			if !o.owns(commentOf(rule)) && slices.ContainsFunc(rule.Exprs, namesDevice) {
				return true
			}
		}
	}
	return false
}

// commentOf also finds the comment of a rule that iptables has saved and restored.
func commentOf(rule *nftables.Rule) string {
	for _, e := range rule.Exprs {
		if match, ok := e.(*expr.Match); ok {
			if comment, ok := match.Info.(*xt.Comment); ok {
				return string(*comment)
			}
		}
	}
	// Some programs keep plain text there, on which userdata.Get would panic.
	const textAt = 2
	if len(rule.UserData) > textAt && userdata.Type(rule.UserData[0]) == userdata.TypeComment {
		return unix.ByteSliceToString(rule.UserData[textAt:])
	}
	return ""
}

func leadsToEngine(rule *nftables.Rule) bool {
	return slices.ContainsFunc(rule.Exprs, func(e expr.Any) bool {
		verdict, ok := e.(*expr.Verdict)
		return ok && strings.HasPrefix(verdict.Chain, chainPrefix)
	})
}

// stopsAll reports whether a rule drops or rejects with no condition.
func stopsAll(rule *nftables.Rule) (stops bool) {
	for _, e := range rule.Exprs {
		switch e := e.(type) {
		case *expr.Counter, *expr.Log:
		case *expr.Match:
			if e.Name != "comment" {
				return false
			}
		case *expr.Reject:
			stops = true
		case *expr.Target:
			stops = e.Name == "REJECT"
		case *expr.Verdict:
			stops = e.Kind == expr.VerdictDrop
		default:
			return false
		}
	}
	return stops
}
