package podnet

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/host/firewall"
)

// firewallReview is the least time between two looks at a firewall that was in order.
const firewallReview = time.Second

// hostFirewall is what the TUN needs of the host's firewall, apart from a target.
type hostFirewall struct {
	cfg      Config
	openings []firewall.Opening
	stateful firewall.NFTables
	reviewed time.Time
}

func wantedOpenings(plan *exposure.Plan, wireguardPort uint16) []firewall.Opening {
	openings := []firewall.Opening{{Hook: firewall.Input}}
	if wireguardPort != 0 {
		openings = append(openings, firewall.Opening{Hook: firewall.Input, UDPPort: wireguardPort})
	}
	if len(plan.Outbound.TargetAddrs) > 0 {
		openings = append(openings, firewall.Opening{Hook: firewall.Forward}, firewall.Opening{Hook: firewall.Forward, Outward: true})
	}
	return openings
}

// apply also puts back what a reload of the host's firewall has removed.
func (f *hostFirewall) apply(openings []firewall.Opening) error {
	if f.cfg.LeaveFirewall {
		openings = nil
	}
	if slices.Equal(openings, f.openings) && time.Since(f.reviewed) < firewallReview {
		return nil
	}
	err := firewall.Openings{Device: deviceName}.Keep(openings...)
	if f.cfg.StatefulFiltering && !f.stateful.Intact() {
		err = errors.Join(err, f.setStatefulFilter(true))
	}
	if err == nil {
		f.openings, f.reviewed = openings, time.Now()
	}
	return err
}

func (f *hostFirewall) close() error {
	err := firewall.Openings{Device: deviceName}.Keep()
	if f.cfg.StatefulFiltering {
		err = errors.Join(err, f.setStatefulFilter(false))
	}
	return err
}

// setStatefulFilter drops what the host would forward into the TUN, unless it answers a peer.
func (f *hostFirewall) setStatefulFilter(on bool) error {
	want := firewall.Ruleset{Table: "tsappliance-stateful"}
	if on {
		rules := []firewall.Rule{{Out: deviceName, Established: true}, {Out: deviceName, Action: firewall.Drop}}
		want.Chains = []firewall.Chain{{Stage: firewall.Filter, Hook: firewall.Forward, Rules: rules}}
	}
	if err := f.stateful.Install(want); err != nil {
		return fmt.Errorf("stateful filtering needs nftables: %w", err)
	}
	return nil
}
