package node

import (
	"encoding/json"
	"fmt"

	"tailscale.com/ipn"
	"tailscale.com/types/key"
	"tailscale.com/types/persist"
)

// checkState fails if tsnet could not be the node that store holds. tsnet itself would
// give no cure, or join as another node and overwrite what is left of this one.
func checkState(store ipn.StateStore) error {
	damage := findDamage(store)
	if damage == "" {
		return nil
	}
	what := "the Secret"
	if _, isFile := store.(*fileStore); isFile {
		what = "the file"
	}
	return fmt.Errorf("the state in %v is damaged: %s; restore %s, or remove it to join as a new node", store, damage, what)
}

// findDamage names the key that is wrong. It passes on no parser's error, which may quote the value.
func findDamage(store ipn.StateStore) string {
	machineText, err := store.ReadState(ipn.MachineKeyStateKey)
	hasMachineKey := err == nil
	var machineKey key.MachinePrivate
	if hasMachineKey && (machineKey.UnmarshalText(machineText) != nil || machineKey.IsZero()) {
		return "_machinekey is not a valid key"
	}
	var profiles map[ipn.ProfileID]ipn.LoginProfile
	profilesText, err := store.ReadState(ipn.KnownProfilesStateKey)
	if err == nil && json.Unmarshal(profilesText, &profiles) != nil {
		return "_profiles cannot be read"
	}
	current, _ := store.ReadState(ipn.CurrentProfileStateKey)
	if len(current) == 0 {
		return "" // the node has never logged in, or has logged out
	}
	listed := false
	for _, profile := range profiles {
		listed = listed || profile.Key == ipn.StateKey(current)
	}
	prefsText, _ := store.ReadState(ipn.StateKey(current))
	switch {
	case len(profiles) == 0 && len(prefsText) == 0:
		return "" // some versions of tailscaled leave the name behind at a logout
	case !listed:
		return "_current-profile names a profile that _profiles lacks"
	case !hasMachineKey:
		return "_machinekey is missing"
	case !isProfile(prefsText):
		return "the profile that _current-profile names is missing or cannot be read"
	}
	return ""
}

// isProfile skips stock tailscaled's attestation key, as tsnet does.
func isProfile(text []byte) bool {
	var prefs struct {
		ipn.Prefs
		Config struct {
			persist.Persist
			AttestationKey json.RawMessage
		}
	}
	return json.Unmarshal(text, &prefs) == nil
}
