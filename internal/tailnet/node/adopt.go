package node

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"tailscale.com/atomicfile"
	"tailscale.com/ipn"
	"tailscale.com/util/dnsname"
)

// adoptionDepth reaches tsdproxy's DATADIR/PROVIDER/NAME from the directory above its volume.
const adoptionDepth = 3

// foreignState is another program's node.
type foreignState struct {
	dir  string
	text []byte
}

// Adopt gives a directory that has no node a copy of the one called name, from below roots. It returns where that was,
// or "" if there is none. It fails if one cannot be read, since a new node would take another address.
func Adopt(dir, name string, roots []string) (from string, err error) {
	if len(roots) == 0 || name == "" || hasIdentity(dir) {
		return "", nil
	}
	var found []foreignState
	var unread error
	for _, root := range roots {
		more, err := findStates(filepath.Clean(root), name, adoptionDepth)
		found, unread = append(found, more...), errors.Join(unread, err)
	}
	found = slices.DeleteFunc(found, func(s foreignState) bool { return isAdopted(s, filepath.Dir(dir)) })
	switch {
	case len(found) == 0 && unread != nil:
		return "", fmt.Errorf("--adopt: %w; mount the other program's state there, and let user %d read it", unread, os.Getuid())
	case len(found) == 0:
		return "", nil
	case len(found) > 1:
		return "", fmt.Errorf("--adopt: both %s and %s have a node called %s; name only the one to keep", found[0].dir, found[1].dir, name)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", unwritable(err)
	}
	copyForTsnet(dir, found[0].dir)
	if err := atomicfile.WriteFile(filepath.Join(dir, stateFile), found[0].text, 0o600); err != nil {
		return "", unwritable(err)
	}
	return found[0].dir, nil
}

// isAdopted reports whether one of our nodes, each in a directory of nodes, is that one already. It may have another name by now.
func isAdopted(foreign foreignState, nodes string) bool {
	machineKey := func(text []byte) []byte {
		var values map[ipn.StateKey][]byte
		_ = json.Unmarshal(text, &values) // then there is none
		return values[ipn.MachineKeyStateKey]
	}
	entries, _ := os.ReadDir(nodes) // at first there is none
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		text, _, isNode, _ := readStateOf(filepath.Join(nodes, entry.Name()))
		return isNode && bytes.Equal(machineKey(text), machineKey(foreign.text))
	})
}

// hasIdentity is true of a state that cannot be read too, which must not be overwritten.
func hasIdentity(dir string) bool {
	_, _, isNode, err := readStateOf(dir)
	return isNode || err != nil
}

func readStateOf(dir string) (text []byte, hostname string, isNode bool, err error) {
	path := filepath.Join(dir, stateFile)
	text, err = os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(text) == 0 {
		return nil, "", false, nil
	} else if err != nil {
		return nil, "", false, err
	}
	var values map[ipn.StateKey][]byte
	if json.Unmarshal(text, &values) != nil {
		return nil, "", false, fmt.Errorf("%s is damaged or encrypted", path)
	}
	prefs, isNode := (&state{store: &fileStore{dir: dir, values: values}}).identity()
	return text, prefs.Hostname, isNode, nil
}

// findStates goes by a node's own name. A sidecar that took its container's has stored none, so then its directory's counts.
func findStates(dir, name string, depth int) (found []foreignState, unread error) {
	text, hostname, isNode, err := readStateOf(dir)
	if err != nil {
		return nil, err
	}
	if hostname == "" {
		hostname = filepath.Base(dir)
	}
	if isNode && dnsname.SanitizeHostname(hostname) == name {
		return []foreignState{{dir, text}}, nil
	} else if isNode || depth == 0 {
		return nil, nil
	}
	entries, unread := os.ReadDir(dir)
	for _, entry := range slices.DeleteFunc(entries, func(e fs.DirEntry) bool {
		return !e.IsDir() || e.Name() == "lost+found" || strings.HasPrefix(e.Name(), ".")
	}) {
		more, err := findStates(filepath.Join(dir, entry.Name()), name, depth-1)
		found, unread = append(found, more...), errors.Join(unread, err)
	}
	return found, unread
}
