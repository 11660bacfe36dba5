//go:build linux

package fault

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/soak"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const stateFile = "tailscaled.state"

func TestFaultKilledDuringStateWrites(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		s.run(t)
		traffic, random := s.send(t, s.client, steady, soak.Recovers), soak.Rand(t)
		unfinished := func() []string {
			names, err := filepath.Glob(s.pod.Path(lab.StateDir + "/" + stateFile + "?*"))
			lab.Must(t, "list the state directory", err)
			return names
		}
		kills, torn := 0, 0
		soak.Repeat(t, func() {
			// The first is killed as it saves a new route. The others are killed as they
			// start, when they write at least twice.
			s.killAtWrite(t, 1, func() *lab.Process {
				s.write(t, steady.yaml(), router(nthRoute(kills)))
				return s.a.Process
			})
			torn += len(unfinished())
			// A quick disk may finish a write before the signal lands, so some runs need more tries.
			for try := 0; try < 4 || torn == 0 && try < 30; try++ {
				kills++
				s.killAtWrite(t, 1+random.IntN(2), func() *lab.Process {
					s.write(t, steady.yaml(), router(nthRoute(kills)))
					return s.pod.Exec(t, "tsappliance", append([]string{"run"}, s.pod.Flags...)...)
				})
				torn += len(unfinished())
			}
			kills++
			s.write(t, steady.yaml())
			s.run(t)
			s.waitWell(t)
			traffic.WaitFlowing(t)
			lab.WaitFor(t, "the unfinished files to go", func() error {
				if left := unfinished(); len(left) > 0 {
					return fmt.Errorf("there are %v", left)
				}
				return nil
			})
		})
		t.Logf("%d of %d kills left a write unfinished", torn, kills)
	})
}

// killAtWrite kills the process that cause returns, as it begins its nth write of the state.
func (s *site) killAtWrite(t *testing.T, n int, cause func() *lab.Process) {
	t.Helper()
	watcher, err := fsnotify.NewWatcher()
	lab.Must(t, "watch the state", err)
	defer watcher.Close()
	lab.Must(t, "watch the state", watcher.Add(s.pod.Path(lab.StateDir)))
	process := cause()
	for timeout := time.After(lab.Patience); n > 0; {
		select {
		case event := <-watcher.Events:
			if event.Has(fsnotify.Create) && strings.Contains(event.Name, stateFile+".") {
				n--
			}
		case <-timeout:
			t.Fatal("the state was not written")
		}
	}
	process.Kill(t)
}

func TestFaultStateVolumeIsFullOrReadOnly(t *testing.T) {
	onEachEngine(t, func(t *testing.T, s *site) {
		volume, routes := s.pod.Volume(t), 0
		// A change must be served and advertised at once, and saved after mend.
		changeUnsaved := func(traffic *soak.Traffic, mend func()) {
			t.Helper()
			routes++
			s.write(t, steady.yaml(), router(nthRoute(routes)))
			s.waitAdvertised(t, nthRoute(routes))
			s.waitReported(t, exposure.StateNotSaved)
			traffic.WaitFlowing(t)
			if isStored(t, volume, nthRoute(routes)) {
				t.Fatal("the volume can still be written")
			}
			mend()
			s.waitWell(t)
			if !isStored(t, volume, nthRoute(routes)) {
				t.Error("the problem has gone, but the change is not saved")
			}
		}
		s.run(t, "--drain-timeout", "0")
		traffic := s.send(t, s.client, steady, soak.Unharmed)
		s.endure(t, traffic, func() {
			volume.SetFull(t, true)
			changeUnsaved(traffic, func() { volume.SetFull(t, false) })
		})
		traffic.Stop()

		for _, set := range []func(testing.TB, bool){volume.SetFull, volume.SetReadOnly} {
			s.a.Stop(t)
			set(t, true)
			s.run(t, "--drain-timeout", "0")
			s.waitReported(t, exposure.StateNotSaved)
			traffic = s.send(t, s.client, steady, soak.Unharmed)
			changeUnsaved(traffic, func() { set(t, false) })
			traffic.Stop()
		}
	})
}

func TestFaultNewNodeNeedsAWritableVolume(t *testing.T) {
	t.Parallel()
	pod := lab.New(t, tailnet.Options{}).Pod(t)
	volume := pod.Volume(t)
	for _, set := range []func(testing.TB, bool){volume.SetReadOnly, volume.SetFull} {
		set(t, true)
		p := pod.Exec(t, "tsappliance", append([]string{"run", "--dnat", lab.Silent.String()}, pod.Flags...)...)
		if p.WantExit(t, 1); !strings.Contains(p.Stderr.String(), "mount a volume") {
			t.Errorf("it said %s", &p.Stderr)
		}
		set(t, false)
	}
}

func isStored(t *testing.T, volume *lab.Volume, route netip.Prefix) bool {
	t.Helper()
	text, err := os.ReadFile(volume.Path(stateFile))
	lab.Must(t, "read the state", err)
	var state map[string][]byte
	lab.Must(t, "decode the state", json.Unmarshal(text, &state))
	return strings.Contains(string(state[string(state["_current-profile"])]), route.String())
}
