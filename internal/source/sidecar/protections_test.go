package sidecar

import (
	"errors"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func TestAProtectionIsEnforcedOrRefused(t *testing.T) {
	const tun, proxy = "TS_USERSPACE=false;", "TS_SOCKS5_SERVER=:1055;"
	// Each case's variables are divided by semicolons. With "" it starts.
	for variables, want := range map[string]string{
		tun + "TS_EXTRA_ARGS=--exit-node=gateway --exit-node-allow-lan-access":       "",
		proxy + "TS_EXTRA_ARGS=--exit-node=auto:any":                                 "",
		"TS_EXTRA_ARGS=--exit-node= --exit-node-allow-lan-access=false":              "",
		"TS_EXTRA_ARGS=--stateful-filtering --netfilter-mode=off --exit-node=":       "",
		"TS_EXTRA_ARGS=--shields-up;TS_SHIELDS_UP=true;TS_EXIT_NODE=false":           "",
		"TS_TAILSCALED_EXTRA_ARGS=--encrypt-state=false --tun=userspace-networking":  "",
		proxy + "TS_EXTRA_ARGS=--exit-node=gateway;TS_EXIT_NODE=gateway":             "",
		"TS_EXTRA_ARGS=--exit-node=gateway":                                          "has nothing to carry",
		"TS_EXTRA_ARGS=--exit-node=auto:any":                                         "has nothing to carry",
		tun + "TS_EXTRA_ARGS=--exit-node --accept-routes":                            "names no node",
		tun + "TS_EXTRA_ARGS=--exit-node=gateway --exit-node-allow-lan-access=false": "never go to an exit node",
		"TS_EXTRA_ARGS=--exitnode=gateway":                                           "write --exit-node",
		"TS_EXTRA_ARGS=--sheilds-up":                                                 "write --shields-up",
		"TS_EXTRA_ARGS=--stateful-filtering=yes":                                     "not a boolean",
		"TS_EXTRA_ARGS=--netfilter-mode=none":                                        "write on, nodivert or off",
		"TS_EXTRA_ARGS=--vip=100.64.200.1":                                           "own address",
		"TS_TAILSCALED_EXTRA_ARGS=--config=/etc/tailscaled.json":                     "the file is not read",
		"TS_TAILSCALED_EXTRA_ARGS=--encrypt-state":                                   "not encrypted",
		"TS_TAILSCALED_EXTRA_ARGS=--hardware-attestation":                            "not bound to hardware",
		"TS_TAILSCALED_EXTRA_ARGS=--tun=tailscale0":                                  "set TS_USERSPACE=false",
		"TS_HOSTNAME=app;TS_EXIT_NODE=gateway":                                       "put --exit-node in TS_EXTRA_ARGS",
		"TS_HOSTNAME=app;TS_EXTRA_ARG=--reset --shields-up":                          "put --shields-up in TS_EXTRA_ARGS",
		tun + "TS_ROUTES=10.0.0.0/24;TS_EXTRA_ARGS=--netfilter-mode=nodivert":        "write them for tsappliance0",
		tun + "TS_TAILNET_TARGET_IP=100.64.0.9;TS_EXTRA_ARGS=--stateful-filtering":   "keep one of the two",
	} {
		settings, err := Read(NewEnvironment(strings.Split(variables, ";")))
		if err == nil {
			err = settings.Confirm(exposure.Outbound{})
		}
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", variables, err, want)
		}
	}
}

func TestAProtectionThatNeedsATUNIsRefusedWithoutOne(t *testing.T) {
	for flag, isRefused := range map[string]bool{"--exit-node=gateway": true, "--stateful-filtering": true, "--accept-routes": false} {
		settings, err := Read(Environment{"TS_USERSPACE": "false", "TS_SOCKS5_SERVER": ":1055", "TS_EXTRA_ARGS": flag})
		if err != nil {
			t.Fatal(err)
		}
		if err := settings.DoWithoutDevice(errors.New("no privilege")); (err != nil) != isRefused {
			t.Errorf("%s: got %v", flag, err)
		}
	}
}
