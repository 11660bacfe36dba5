package node

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"tailscale.com/ipn"

	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

// The files of a state directory, beside stateFile, certDir and the logs. All but the lock are tsnet's.
const (
	lockFile = "tsappliance.lock"
	// These two have a directory for each profile.
	tailnetLockDir = "tka-profiles"
	profileDataDir = "profile-data"
)

// copyForTsnet gives a spare directory what tsnet would otherwise have to order or to take on trust again.
func copyForTsnet(spare, dir string) {
	for _, name := range []string{certDir, tailnetLockDir} {
		_ = os.CopyFS(filepath.Join(spare, name), os.DirFS(filepath.Join(dir, name))) // tsnet fetches what is missing
	}
}

// HasStateFile reports whether a directory may hold a node.
func HasStateFile(dir string) bool {
	_, err := os.Lstat(filepath.Join(dir, stateFile))
	return !errors.Is(err, fs.ErrNotExist)
}

// removeFiles deletes what the stored node has in its directory, and nothing else. The state goes
// last, since only that says which the other files are.
func (s *fileStore) removeFiles() error {
	var errs []error
	remove := func(path ...string) {
		if err := os.Remove(filepath.Join(s.dir, filepath.Join(path...))); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	if profile, found := currentProfile(s); found {
		for _, name := range s.certificateFiles(profile) {
			remove(certDir, name)
		}
		_ = syscall.Rmdir(filepath.Join(s.dir, certDir)) // it stays if it has other files
		for _, parent := range []string{tailnetLockDir, profileDataDir} {
			errs = append(errs, os.RemoveAll(filepath.Join(s.dir, parent, string(profile.ID))))
			_ = syscall.Rmdir(filepath.Join(s.dir, parent))
		}
	}
	for _, name := range append([]string{upstream.LogConfigFile}, upstream.LogFiles...) {
		_ = syscall.Unlink(filepath.Join(s.dir, name)) // they hold no key, and a directory is not tsnet's
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	remove(stateFile)
	remove(lockFile)
	return errors.Join(errs...)
}

var profileID = regexp.MustCompile(`^[0-9a-f]+$`)

func currentProfile(store ipn.StateStore) (_ ipn.LoginProfile, found bool) {
	var profiles map[ipn.ProfileID]ipn.LoginProfile
	text, _ := store.ReadState(ipn.KnownProfilesStateKey)
	current, _ := store.ReadState(ipn.CurrentProfileStateKey)
	_ = json.Unmarshal(text, &profiles) // without them there is none
	for _, profile := range profiles {
		if profile.Key == ipn.StateKey(current) && profileID.MatchString(string(profile.ID)) {
			return profile, true
		}
	}
	return ipn.LoginProfile{}, false
}

// certificateFiles names the ACME account, and the certificates of the node's name and of its Services.
func (s *fileStore) certificateFiles(profile ipn.LoginProfile) []string {
	var prefs struct{ Hostname string }
	var serve ipn.ServeConfig
	prefsText, _ := s.ReadState(profile.Key)
	serveText, _ := s.ReadState(ipn.ServeConfigKey(profile.ID))
	_ = json.Unmarshal(prefsText, &prefs) // what cannot be read names no file
	_ = json.Unmarshal(serveText, &serve)
	labels := []string{regexp.QuoteMeta(strings.ToLower(prefs.Hostname)) + `(-[0-9]+)?`} // control numbers a name that is taken
	for name := range serve.Services {
		labels = append(labels, regexp.QuoteMeta(name.WithoutPrefix()))
	}
	domain := regexp.QuoteMeta(profile.NetworkProfile.MagicDNSName)
	ours := regexp.MustCompile(`^(` + strings.Join(labels, "|") + `)\.` + domain + `\.(crt|key)$`)
	names := []string{string(AccountKey)}
	entries, _ := os.ReadDir(filepath.Join(s.dir, certDir))
	for _, entry := range entries {
		if entry.Type().IsRegular() && ours.MatchString(entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	return names
}
