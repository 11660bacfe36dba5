package appliance

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"tailscale.com/ipn"
	"tailscale.com/ipn/store/mem"

	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

func TestDamagedStateIsExplainedAndLeftAlone(t *testing.T) {
	t.Parallel()
	network := startTailnet(t, tailnet.Options{})
	cfg := configFor(t, network)
	first := start(t, cfg)
	addr := first.awaitReady()
	must(t, first.stop())
	file := filepath.Join(cfg.Node.StateDir, "tailscaled.state")
	good, err := os.ReadFile(file)
	must(t, err)
	var stored map[string][]byte
	must(t, json.Unmarshal(good, &stored))
	machineKey, profile := stored["_machinekey"], string(stored["_current-profile"])

	for _, damage := range []struct {
		key   string
		value []byte
	}{
		{"_machinekey", machineKey[:len(machineKey)-1]},
		{"_machinekey", []byte("privkey:" + strings.Repeat("0", 64))},
		{"_machinekey", nil},
		{"_profiles", stored["_profiles"][1:]},
		{"_profiles", nil},
		{"_current-profile", []byte(profile[1:])},
		{profile, stored[profile][:100]},
		{profile, bytes.Replace(stored[profile], []byte("privkey:"), []byte("privkey:0"), 1)},
		{profile, nil},
	} {
		values := maps.Clone(stored)
		values[damage.key] = damage.value
		maps.DeleteFunc(values, func(_ string, value []byte) bool { return value == nil })
		text, err := json.Marshal(values)
		must(t, err)
		must(t, os.WriteFile(file, text, 0o600))
		elsewhere := cfg
		elsewhere.Node.OpenStore = func(context.Context) (ipn.StateStore, error) {
			store := new(mem.Store)
			return store, store.LoadFromJSON(text)
		}
		for cure, cfg := range map[string]Config{"restore the file": cfg, "restore the Secret": elsewhere} {
			a, err := New(cfg)
			must(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			said := fmt.Sprint(a.Run(ctx))
			cancel()
			if !strings.Contains(said, cure) || len(said) > len(file)+200 || strings.Contains(said, "privkey") {
				t.Errorf("with %d bytes in %s, Run = %s", len(damage.value), damage.key, said)
			}
		}
		if left, _ := os.ReadFile(file); !bytes.Equal(left, text) {
			t.Errorf("with %d bytes in %s, the file was changed", len(damage.value), damage.key)
		}
	}
	must(t, os.WriteFile(file, good, 0o600))
	if got := start(t, cfg).awaitReady(); got != addr || network.Control.NumNodes() != 1 {
		t.Errorf("once restored, it is %s among %d nodes, want %s alone", got, network.Control.NumNodes(), addr)
	}
}

func TestEmptyStateFileIsMentioned(t *testing.T) {
	t.Parallel()
	network := startTailnet(t, tailnet.Options{})
	for _, want := range []int{0, 1} {
		cfg := configFor(t, network)
		if want == 1 {
			must(t, os.WriteFile(filepath.Join(cfg.Node.StateDir, "tailscaled.state"), nil, 0o600))
		}
		r := start(t, cfg)
		r.awaitReady()
		if got := r.logs.FilterMessageSnippet("state file is empty").Len(); got != want {
			t.Errorf("%d warnings, want %d", got, want)
		}
	}
}
