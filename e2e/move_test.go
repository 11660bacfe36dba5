//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const storedState = lab.StateDir + "/tailscaled.state"

// copyIdentity gives a pod the node that another has, as a state Secret would.
func copyIdentity(t *testing.T, from, to *lab.Pod) {
	t.Helper()
	text, err := os.ReadFile(from.Path(storedState))
	lab.Must(t, "read the state", err)
	lab.Must(t, "write the state", os.WriteFile(to.Path(storedState), text, 0o600))
	lab.Must(t, "give the state to the pod", os.Chown(to.Path(storedState), lab.Nobody, lab.Nobody))
}

// bestAddressWasDeleted reports whether a client has dropped its direct path to addr at that node's word.
// Its status would not tell that from a path whose time has run out.
func bestAddressWasDeleted(t *testing.T, c *lab.Client, addr netip.Addr) error {
	t.Helper()
	command := c.Tailscale(t, "debug", "peer-endpoint-changes", addr.String())
	command.WantExit(t, 0)
	return contains(command.Stdout.String(), "deleteEndpointLocked-bestAddr-handleCallMeMaybe")
}

func TestAStoppingNodeSendsItsClientsToTheRelay(t *testing.T) {
	for name, newPod := range map[string]func(*testing.T, *lab.Lab) *lab.Pod{
		"on the client's network": func(t *testing.T, l *lab.Lab) *lab.Pod { return l.Pod(t) },
		// The client then uses an address that is none of the node's endpoints.
		"behind a NAT": func(t *testing.T, l *lab.Lab) *lab.Pod {
			pod, _ := l.PodBehindNAT(t)
			return pod
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, tailnet.Options{})
			client := l.Client(t)
			a := newPod(t, l).Run(t, "--tcp", "7=127.0.0.1:7")
			client.Reach(t, a)
			a.Stop(t)
			lab.WaitFor(t, "the client to leave the direct path", func() error { return bestAddressWasDeleted(t, client, a.Node4) })
			if path := client.PeerAt(t, a.Node4).CurAddr; path != "" {
				t.Errorf("the client still sends to %s", path)
			}
		})
	}
}

func TestAMovedNodeCallsAClientThatSendsNothing(t *testing.T) {
	for name, end := range map[string]func(*testing.T, *lab.Appliance){
		"after a stop": func(t *testing.T, a *lab.Appliance) { a.Stop(t) },
		"after a kill": func(t *testing.T, a *lab.Appliance) {
			lab.WaitFor(t, "the node to store its peers", func() error {
				text, err := os.ReadFile(a.Path(storedState))
				return errors.Join(err, contains(string(text), "tsappliance-peers"))
			})
			a.Kill(t)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			first := s.dnat(t)
			end(t, first)
			moved, next := time.Now(), s.Pod(t)
			copyIdentity(t, s.pod, next)
			next.Run(t, "--dnat", s.backend.IPv4.String())
			lab.WaitFor(t, "a handshake with the new process", func() error {
				if last := s.client.PeerAt(t, first.Node4).LastHandshake; !last.After(moved) {
					return fmt.Errorf("the last was at %v", last)
				}
				return nil
			})
		})
	}
}

// logsRival is a part of the warning of a node that has seen a rival.
const logsRival = "control describes this node as another process does"

func TestANodeSeesASecondProcessWithItsKeyOnHeadscale(t *testing.T) {
	const policy = `{"tagOwners": {"tag:app": [], "tag:member": []}, "acls": [{"action": "accept", "src": ["tag:member"], "dst": ["tag:app:*"]}]}`
	for version, start := range map[string]func(testing.TB, string) *lab.Headscale{"0.28": lab.NewHeadscale, "0.29": lab.NewHeadscale29} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			h := start(t, policy)
			client, backend := h.Client(t, "tag:member"), h.Backend(t)
			serveName(t, backend, namePort, "app")
			args := []string{"--hostname", "app", "--dnat", backend.IPv4.String()}
			first := h.Pod(t, "tag:app").Run(t, args...)
			client.Reach(t, first)
			if contains(first.Stderr.String(), logsRival) == nil {
				t.Fatal("a node that is alone has seen a rival")
			}

			pod := h.Pod(t, "tag:app")
			copyIdentity(t, first.Pod, pod)
			began := time.Now()
			second := pod.Start(t, args...)
			lab.WaitFor(t, "the first to see the second", func() error { return contains(first.Stderr.String(), logsRival) })
			t.Logf("the first saw the second after %v", time.Since(began).Round(time.Millisecond))
			lab.WaitFor(t, "the first to take the node back", func() error { return contains(second.Stderr.String(), logsRival) })
			t.Logf("the second saw the first after %v", time.Since(began).Round(time.Millisecond))

			second.Kill(t)
			began = time.Now()
			waitName(t, client, at(first.Node4, namePort), "app")
			t.Logf("the first served %v after the second had gone", time.Since(began).Round(time.Millisecond))
		})
	}
}

// headscale 0.28 looks for a node once a second after its poll has ended, and
// calls it offline a second after the tenth look, even if it is back by then.
func TestANodeThatReturnsAsHeadscaleGivesUpIsShownOnline(t *testing.T) {
	t.Parallel()
	const lastSecond = 9 * time.Second
	h := newHeadscale(t)
	client, pod := h.Client(t, "tag:member"), h.Pod(t, "tag:app")
	first := pod.Run(t, "--dnat", lab.Silent.String())
	client.Reach(t, first)
	first.Kill(t)
	killed := time.Now()
	time.Sleep(lastSecond - 400*time.Millisecond) // this is the fault; a start then takes 0.5 to 1 s to reach headscale
	pod.Run(t, "--dnat", lab.Silent.String())
	wasOffline := false
	lab.WaitFor(t, "the client to see the node online, after headscale's wait", func() error {
		online := client.PeerAt(t, first.Node4).Online
		wasOffline = wasOffline || !online
		if since := time.Since(killed); !online || since < lastSecond+4*time.Second {
			return fmt.Errorf("online is %t after %v", online, since)
		}
		return nil
	})
	t.Logf("online %v after the kill; the start hit the fault: %t", time.Since(killed).Round(time.Second), wasOffline)
}
