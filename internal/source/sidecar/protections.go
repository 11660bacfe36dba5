package sidecar

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// A setting that asks for a protection is never ignored: it is enforced, or the sidecar does not start.

// OnlyOwnAddress is the cure for a setting that would move what a sidecar serves to another address.
const OnlyOwnAddress = "a sidecar serves on the node's own address; use `tsappliance run` with that flag, or Services in the serve config"

// refusedFlags ask for a protection that cannot be had, or name a file that may.
var refusedFlags = map[string]string{
	"--config":               "the file is not read, and may ask for an exit node or for shields; put its settings in the TS_ variables",
	"--syspolicy-file":       "the file is not read, and may ask for an exit node or for shields; put its settings in the TS_ variables",
	"--encrypt-state":        "the state is not encrypted; remove the flag, and keep the state on an encrypted volume",
	"--hardware-attestation": "keys are not bound to hardware; " + keepStock,
	"--vip":                  OnlyOwnAddress,
	"--service":              OnlyOwnAddress,
	"--use-exit-node":        "here the flag is --exit-node",
}

// protectiveFlags are enforced, and so a typo in one of them must not pass for an unknown setting.
var protectiveFlags = []string{"--exit-node", "--shields-up", "--stateful-filtering", "--netfilter-mode"}

// resembled returns the protective flag that name is a typo of, or "".
func resembled(name string) string {
	const mostEdits = 2
	return files.Nearest(name, protectiveFlags, mostEdits)
}

// readOtherFlag takes a flag that readFlags has no use for.
func (s *Settings) readOtherFlag(name, value string) error {
	switch {
	case isFalse(value):
		return nil
	case refusedFlags[name] != "":
		return errors.New(refusedFlags[name])
	case resembled(name) != "":
		return errors.New("there is no such flag; write " + resembled(name))
	case name == "--state" && strings.HasPrefix(value, "mem:"):
		s.StateInMemory = true
	case name == "--tun" && !s.Kernel && !strings.Contains(value, "userspace-networking"):
		return errors.New("without a TUN, peers would reach what listens only on loopback; set TS_USERSPACE=false instead")
	default:
		s.ignore(name, "")
	}
	return nil
}

func (s *Settings) readNetfilterMode(value string) error {
	if !slices.Contains([]string{"on", "nodivert", "off"}, value) {
		return errors.New("its value is not a mode; write on, nodivert or off")
	}
	s.LeaveFirewall = value != "on"
	return nil
}

// checkUnknownVariables fails for one that asks for an exit node or for shields which nothing else asks for.
func (s *Settings) checkUnknownVariables() error {
	inForce := map[string]bool{"--exit-node": s.UsesExitNode() || s.exitNode, "--shields-up": s.ShieldsUp}
	for _, name := range s.env.Unknown() {
		value := s.env.Setting(name)
		var asked []string
		if !isFalse(value) {
			asked = append(asked, resembled("--"+strings.ReplaceAll(strings.TrimPrefix(name, "TS_"), "_", "-")))
		}
		for _, word := range strings.Fields(value) { // as in a misspelt TS_EXTRA_ARGS
			flag, flagValue, hasValue := strings.Cut(word, "=")
			if is, err := strconv.ParseBool(flagValue); !hasValue || is || err != nil && flagValue != "" {
				asked = append(asked, flag)
			}
		}
		for _, flag := range asked {
			if is, protects := inForce[flag]; protects && !is {
				return fmt.Errorf("%s is not read, so it would protect nothing; put %s in TS_EXTRA_ARGS, or remove the variable", name, flag)
			}
		}
	}
	return nil
}

// checkProtections fails for a protection that the other settings would leave without effect.
func (s *Settings) checkProtections() error {
	switch {
	case s.UsesExitNode() && !s.Kernel && len(s.outbound.Egress) == 0 && !s.hasOtherEgress:
		return errors.New("--exit-node has nothing to carry, so the pod would reach the internet directly; " +
			"set TS_USERSPACE=false, or set TS_SOCKS5_SERVER or TS_OUTBOUND_HTTP_PROXY_LISTEN and have the pod's programs use it")
	case s.UsesExitNode() && s.deniesLAN:
		return errors.New("--exit-node-allow-lan-access=false: the pod's own subnets and private addresses never go to an exit node; " +
			"remove the flag, and close them with a firewall if you need to")
	case s.StatefulFiltering && s.outbound.Target != (exposure.Host{}):
		return fmt.Errorf("--stateful-filtering would drop all that %s forwards; keep one of the two", s.outbound.TargetOrigin)
	case s.LeaveFirewall && s.Kernel && !s.ShieldsUp && (s.Destination != "" || len(s.routes) > 0 || s.exitNode):
		return errors.New("--netfilter-mode: routes and destinations do not pass tailscale0, so your own rules for it would not apply; " +
			"remove the flag, and write them for tsappliance0")
	}
	return s.checkUnknownVariables()
}
