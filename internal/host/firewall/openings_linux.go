package firewall

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Opening accepts the packets that come from a device.
type Opening struct {
	// Hook is Input or Forward.
	Hook Hook
	// Outward takes the packets that go to the device instead.
	Outward bool
	// UDPPort, if set, takes the datagrams for that port instead, wherever they come from.
	UDPPort uint16
}

// Openings lets a device's packets through the host's own firewall, such as Docker's or ufw's.
// A drop in any chain is final, so a table of our own could not do that.
//
// The rules go first in each chain that drops by default. A chain that accepts by default is left
// alone. So is a table that names the device, since its owner has said what the device may do.
type Openings struct {
	Device string
	// IsEngines is set for the kernel engine's device.
	IsEngines bool
}

// Keep makes the host's firewall hold these Openings and no others of the device, such as those
// that a killed process has left. Call it from time to time, since a reload removes them.
func (o Openings) Keep(wanted ...Opening) (err error) {
	const tries = 3 // the firewall may change between a look and a write
	for range tries {
		err = errors.Join(o.keepInNFTables(wanted), o.keepInLegacy(legacyIPv4, wanted), o.keepInLegacy(legacyIPv6, wanted))
		if err == nil {
			return nil
		}
	}
	return fmt.Errorf("let %s through the host's firewall: %w", o.Device, err)
}

// commentPrefix begins the comment by which a rule is known as ours.
func (o Openings) commentPrefix() string { return "tsappliance:" + o.Device + ":" }

// comment says all that the rule does, so two rules with one comment are the same.
func (o Openings) comment(opening Opening) string {
	what := "in"
	if opening.UDPPort != 0 {
		what = fmt.Sprint("udp-", opening.UDPPort)
	} else if opening.Outward {
		what = "out"
	}
	return o.commentPrefix() + what
}

// rule returns the Opening that has a comment of ours.
func (o Openings) rule(comment string) Rule {
	what := strings.TrimPrefix(comment, o.commentPrefix())
	if port, err := strconv.ParseUint(strings.TrimPrefix(what, "udp-"), 10, 16); err == nil {
		return Rule{Proto: exposure.UDP, Port: uint16(port)}
	}
	if what == "out" {
		return Rule{Out: o.Device}
	}
	return Rule{In: o.Device}
}

func (o Openings) owns(comment string) bool { return strings.HasPrefix(comment, o.commentPrefix()) }

// hostChain is what matters of a chain of the host's firewall.
type hostChain struct {
	hook Hook
	// isClosed is set if its policy or its last rule stops every packet.
	isClosed bool
	// hasEngine is set if it leads to the kernel engine's own chain. That accepts and drops for
	// the engine's device, and no Opening may come before it.
	hasEngine bool
	// ours are the comments of the device's Openings in it.
	ours []string
}

// changes returns the Openings that the chain lacks, and the indexes in ours of those that must go.
func (o Openings) changes(c hostChain, wanted []Opening) (missing []Opening, stale []int) {
	needsThem := c.isClosed && (!c.hasEngine || !o.IsEngines)
	isWanted := map[string]bool{}
	for _, opening := range wanted {
		if opening.Hook == c.hook && needsThem {
			isWanted[o.comment(opening)] = true
		}
	}
	for i, comment := range c.ours {
		if !isWanted[comment] {
			stale = append(stale, i)
		}
		delete(isWanted, comment)
	}
	for _, opening := range wanted {
		if opening.Hook == c.hook && isWanted[o.comment(opening)] {
			missing = append(missing, opening)
		}
	}
	return missing, stale
}
