package dnat

import (
	"errors"
	"fmt"
	"os/exec"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/host/firewall"
)

// installer holds one Ruleset.
type installer interface {
	Install(firewall.Ruleset) error
	// Intact reports whether what was installed is still there.
	Intact() bool
	String() string
}

// opened is an installer whose packets also get through the host's own. The Ruleset still
// decides which of them pass.
type opened struct{ installer }

func keepOpenings(open bool) error {
	openings := firewall.Openings{Device: deviceName, IsEngines: true}
	if !open {
		return openings.Keep()
	}
	return openings.Keep(firewall.Opening{Hook: firewall.Input}, firewall.Opening{Hook: firewall.Forward},
		firewall.Opening{Hook: firewall.Forward, Outward: true})
}

func (o opened) Install(r firewall.Ruleset) error {
	err := o.installer.Install(r)
	return errors.Join(err, keepOpenings(err == nil && len(r.Chains) > 0))
}

// Intact puts back the openings that a reload has removed. Open flows need not end for that.
func (o opened) Intact() bool { return o.installer.Intact() && keepOpenings(true) == nil }

// openFirewall finds out what the host supports by installing rules.
func openFirewall(choice Firewall, l *link, rules firewall.Ruleset, log *zap.Logger) (installer, error) {
	if l.inherited { // the killed process may have used another one
		_ = new(firewall.NFTables).Install(noRules)
		if x, err := firewall.NewIPTables("iptables", l.hasIPv6()); err == nil {
			_ = x.Install(noRules)
		}
	}
	why := "--firewall asks for it"
	var nftErr error
	if choice != IPTables {
		n := new(firewall.NFTables)
		nftErr = n.Install(rules)
		if nftErr == nil {
			if choice == Auto {
				why = "the kernel accepts its rules, and it needs no program"
			}
			log.Info("using nftables", zap.String("why", why))
			return opened{n}, nil
		} else if choice == NFTables {
			return nil, fmt.Errorf("nftables: %w; load the host's nf_tables, nft_chain_nat, nft_nat, nft_masq and nft_ct modules, or use --firewall iptables", nftErr)
		}
		why = "nftables failed: " + nftErr.Error()
	}
	var failures error
	for _, program := range []string{"iptables", "iptables-legacy"} {
		x, err := firewall.NewIPTables(program, l.hasIPv6())
		if err == nil {
			if err = x.Install(rules); err == nil {
				log.Info("using "+program, zap.String("why", why))
				return opened{x}, nil
			}
			_ = x.Install(noRules)
		}
		if failures == nil || !errors.Is(err, exec.ErrNotFound) {
			failures = errors.Join(failures, err)
		}
	}
	if nftErr != nil {
		failures = fmt.Errorf("%s, and %w", why, failures)
	}
	if errors.Is(failures, exec.ErrNotFound) {
		return nil, lack(failures.Error(), "use the compat image, or --firewall nftables", "use the compat image, or set the chart's firewall to nftables")
	}
	return nil, lack(failures.Error()+"; iptables-legacy also needs CAP_NET_RAW and a writable /run",
		"add --cap-add NET_RAW --tmpfs /run", "add NET_RAW to securityContext.capabilities.add, and mount an emptyDir on /run")
}

// lack explains something that the container has not been given.
func lack(what, docker, kubernetes string) error {
	return fmt.Errorf("--engine kernel: %s. With Docker, %s. In Kubernetes, %s. --engine userspace needs none of this", what, docker, kubernetes)
}
