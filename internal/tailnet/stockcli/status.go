package stockcli

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/net/idna"
	"tailscale.com/ipn"
	"tailscale.com/ipn/ipnstate"
	"tailscale.com/types/key"
	"tailscale.com/util/dnsname"

	"github.com/tsappliance/tsappliance/internal/console"
)

func (c *Command) status(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("status", flag.ContinueOnError)
	asJSON := flags.Bool("json", false, "print JSON, and exit 0 even if the node is logged out")
	onlyActive := flags.Bool("active", false, "leave out the peers with no recent traffic")
	withSelf := flags.Bool("self", true, "list this node")
	withPeers := flags.Bool("peers", true, "list the peers")
	withHeader := flags.Bool("header", false, "name the columns")
	if err := c.parse(flags, args); err != nil {
		return err
	} else if flags.NArg() > 0 {
		return errors.New("tailscale status takes only flags; remove the rest")
	}
	ask := c.node.StatusWithoutPeers
	if *withPeers {
		ask = c.node.Status
	}
	status, err := ask(ctx)
	if err != nil {
		return err
	}
	maps.DeleteFunc(status.Peer, func(_ key.NodePublic, peer *ipnstate.PeerStatus) bool { return *onlyActive && !peer.Active })
	if *asJSON {
		return printJSON(c.Stdout, status, "  ", "")
	}
	if status.BackendState == ipn.NoState.String() && len(status.Health) > 0 {
		c.printHealth(status.Health)
		c.printf("\n")
	}
	if err := c.requireRunning(status); err != nil {
		return err
	}
	if err := c.printTable(status, *withSelf, *withHeader); err != nil {
		return err
	}
	if len(status.Health) > 0 {
		c.printf("\n")
		c.printHealth(status.Health)
	}
	if config, err := c.node.GetServeConfig(ctx); err == nil { // the node's health does not depend on it
		c.printFunnel(config)
	}
	return nil
}

// requireRunning says why a node is not on its tailnet.
func (c *Command) requireRunning(status *ipnstate.Status) error {
	switch status.BackendState {
	case ipn.Running.String(), ipn.Starting.String():
		return nil
	case ipn.NeedsLogin.String():
		c.printf("Logged out.\n")
		if status.AuthURL != "" {
			c.printf("Log in at: %s\n", status.AuthURL)
		}
	case ipn.NeedsMachineAuth.String():
		c.printf("Machine is not yet approved by tailnet admin.\n")
	case ipn.Stopped.String():
		c.printf("Tailscale is stopped.\n")
	default:
		c.printf("unexpected state: %s\n", status.BackendState)
	}
	return exitCode(1)
}

func (c *Command) printHealth(warnings []string) {
	c.printf("# Health check:\n")
	for _, warning := range warnings {
		c.printf("#     - %s\n", warning)
	}
}

func (c *Command) printTable(status *ipnstate.Status, withSelf, withHeader bool) error {
	nodes := slices.DeleteFunc(slices.Collect(maps.Values(status.Peer)), isUnlisted)
	ipnstate.SortPeers(nodes)
	if withSelf && status.Self != nil {
		nodes = slices.Insert(nodes, 0, status.Self)
	}
	table := tabwriter.NewWriter(c.Stdout, 0, 0, 2, ' ', 0)
	if withHeader {
		console.Fprintf(table, "IP\tHostname\tOwner\tOS\tStatus\t\n--\t--------\t-----\t--\t------\t\n")
	}
	for _, node := range nodes {
		addr := ""
		if len(node.TailscaleIPs) > 0 {
			addr = node.TailscaleIPs[0].String()
		}
		console.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t\n", addr, shortName(status, node), owner(status, node), node.OS, activity(node))
	}
	return table.Flush()
}

// isUnlisted is true of the devices of those whom a node is shared with, and of Mullvad's hundreds of exit nodes.
func isUnlisted(peer *ipnstate.PeerStatus) bool {
	return peer.ShareeNode || peer.ExitNodeOption && !peer.ExitNode && strings.HasSuffix(peer.DNSName, "mullvad.ts.net.")
}

func tailnetDomain(status *ipnstate.Status) string {
	if status.CurrentTailnet == nil {
		return ""
	}
	return status.CurrentTailnet.MagicDNSSuffix
}

func shortName(status *ipnstate.Status, node *ipnstate.PeerStatus) string {
	name := dnsname.TrimSuffix(node.DNSName, tailnetDomain(status))
	if name == "" {
		return fmt.Sprintf("(%q)", dnsname.SanitizeHostname(node.HostName))
	}
	if decoded, err := idna.ToUnicode(name); err == nil && strings.HasPrefix(name, "xn-") {
		return name + " (" + decoded + ")"
	}
	return name
}

// owner leaves out the domain of a login name.
func owner(status *ipnstate.Status, node *ipnstate.PeerStatus) string {
	id := cmp.Or(node.AltSharerUserID, node.UserID)
	switch user, known := status.User[id]; {
	case id.IsZero():
		return "-"
	case known:
		return strings.SplitAfter(user.LoginName, "@")[0]
	default:
		return id.String()
	}
}

// activity is the table's last column.
func activity(node *ipnstate.PeerStatus) string {
	hasTraffic := node.TxBytes != 0 || node.RxBytes != 0
	var parts []string
	if node.Active {
		parts = append(parts, "active")
	} else if hasTraffic || node.ExitNode || node.ExitNodeOption {
		parts = append(parts, "idle")
	}
	if node.ExitNode {
		parts = append(parts, "exit node")
	} else if node.ExitNodeOption {
		parts = append(parts, "offers exit node")
	}
	if node.Active {
		parts = append(parts, pathTo(node))
	}
	if !node.Online {
		parts = append(parts, "offline"+lastSeen(node.LastSeen))
	}
	text := cmp.Or(strings.Join(parts, "; "), "-")
	if hasTraffic {
		text += fmt.Sprintf(", tx %d rx %d", node.TxBytes, node.RxBytes)
	}
	return text
}

func pathTo(node *ipnstate.PeerStatus) string {
	switch {
	case node.CurAddr != "":
		return "direct " + node.CurAddr
	case node.PeerRelay != "":
		return "peer-relay " + node.PeerRelay
	case node.Relay != "":
		return fmt.Sprintf("relay %q", node.Relay)
	}
	return ""
}

func lastSeen(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	const day = 24 * time.Hour
	ago, unit, letter := time.Since(at), time.Minute, "m"
	if ago >= day {
		unit, letter = day, "d"
	} else if ago >= time.Hour {
		unit, letter = time.Hour, "h"
	}
	return fmt.Sprintf(", last seen %d%s ago", max(1, int64(ago/unit)), letter)
}
