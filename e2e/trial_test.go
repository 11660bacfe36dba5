//go:build linux

package e2e

import (
	"io"
	"net"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

// trialSite has what `make hosted-test` needs of Tailscale's service, as stand-ins. Control moves clients 15 s late.
type trialSite struct {
	*webSite
	api *tsapi.Server
}

func newTrialSite(t *testing.T) trialSite {
	program := lab.HostedTrial(t)
	s := trialSite{webSite: newWebSite(t, tailnet.Options{AutoApprove: true})}
	s.api = tsapi.New(s.Tailnet)
	s.usePebble(t, longLife)
	s.pod.Install(t, program, "/trial")
	s.pod.Env = append(s.pod.Env, "TMPDIR="+lab.StateDir, "HOSTED_CONTROL_URL="+s.api.ServeWithControl(t, s.Hub(), "trial"))
	return s
}

func (s trialSite) start(t *testing.T, secret string) *lab.Process {
	s.pod.Env = append(s.pod.Env, "HOSTED_CLIENT_ID="+tsapi.ClientID, "HOSTED_CLIENT_SECRET="+secret, "HOSTED_TAG=tag:trial")
	return s.pod.Shell(t, "exec /trial/hosted /bin/tsappliance")
}

// awaitStep returns the output once it has a step's verdict, or the trial has ended.
func awaitStep(t *testing.T, p *lab.Process, name string) string {
	t.Helper()
	lab.WaitWithin(t, 5*time.Minute, "the step "+name, func() error {
		if p.Exited() {
			return nil
		}
		return contains(p.Stdout.String(), "  "+name+" ")
	})
	return p.Stdout.String()
}

func (s trialSite) wantOnlyTheBystander(t *testing.T) {
	t.Helper()
	if devices, services := s.api.Devices(), s.api.Services(); len(devices) != 1 || devices[0].Hostname != s.client.Name || len(services) > 0 {
		t.Errorf("the tailnet is left with the devices %v and the Services %v", devices, services)
	}
}

func TestHostedTrialPassesOnTheStandIns(t *testing.T) {
	s := newTrialSite(t)
	p := s.start(t, tsapi.ClientSecret)
	web := regexp.MustCompile(`tsappliance-test-\w+`).FindString(awaitStep(t, p, "login")) + "-web"
	if s.Tailnet.Node(web) == nil {
		t.Fatal("there is no node", web)
	}
	relay := s.funnelTo(s.Tailnet.Node(web).Addresses[0].Addr(), web)
	s.backend.ServeTCP(t, everywhere(443), func(visitor net.Conn) {
		if node, err := relay(t.Context(), "tcp", ""); err == nil {
			defer node.Close()
			go func() { _, _ = io.Copy(node, visitor) }() // the visitor reports what matters
			_, _ = io.Copy(visitor, node)
		}
	})
	s.DNS.Set(web+"."+tailnet.Domain, s.backend.IPv4)

	out := awaitStep(t, p, "clean-up")
	p.WantExit(t, 0)
	t.Log(out)
	if strings.Count(out, "\nok ") != 6 {
		t.Error("want six steps that passed")
	}
	s.wantOnlyTheBystander(t)
}

func TestHostedTrialLeavesNothingBehind(t *testing.T) {
	s := newTrialSite(t)
	unset := s.start(t, "")
	unset.WantExit(t, 2)
	lab.Must(t, "the refusal", contains(unset.Stderr.String(), "HOSTED_CLIENT_SECRET"))
	s.start(t, "tskey-client-wrong").WantExit(t, 1)
	if nodes := s.Tailnet.Control.NumNodes(); nodes != 1 {
		t.Errorf("%d nodes have joined", nodes-1)
	}

	interrupted := s.start(t, tsapi.ClientSecret)
	awaitStep(t, interrupted, "login")
	interrupted.Signal(t, os.Interrupt)
	lab.Must(t, "the clean-up", contains(awaitStep(t, interrupted, "clean-up"), "FAIL", "ok    clean-up"))
	interrupted.WantExit(t, 1)
	s.wantOnlyTheBystander(t)
}
