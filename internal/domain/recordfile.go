package domain

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"tailscale.com/atomicfile"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const maxRecordFile = 8 << 20

// recordFile is the one that headscale's dns.extra_records_path names.
type recordFile struct{ path string }

// fileRecord is an entry of it. headscale ignores the Owner.
type fileRecord struct {
	Name  string `json:"name"`
	Type  string `json:"type"`
	Value string `json:"value"`
	Owner string `json:"tsappliance"`
}

// apply makes the file even with no records, since headscale does not start without it.
func (f recordFile) apply(_ context.Context, owner string, names map[string][]netip.Addr) (taken []string, err error) {
	path, err := filepath.EvalSymlinks(f.path)
	if err != nil {
		path = f.path
	}
	text, mode, err := readRecordFile(path)
	if err != nil {
		return nil, exposure.Mistakef("%w", err).Cure("let user %d read the file", os.Getuid())
	}
	next, taken, err := editRecordFile(text, owner, names)
	if err != nil {
		return nil, exposure.Mistakef("%s is left alone, since it is not a JSON array of records: %w", path, err).Cure("mend the file, or delete it")
	}
	if next == nil {
		return taken, nil
	}
	if err := atomicfile.WriteFile(path, next, mode); err != nil {
		for errors.Unwrap(err) != nil { // the temporary file's name would make each failure look like a new one
			err = errors.Unwrap(err)
		}
		return nil, exposure.Mistakef("write %s: %w", path, err).Cure("mount the file's directory, not the file, and let user %d write there", os.Getuid())
	}
	return taken, nil
}

// readRecordFile takes a file that is missing for an empty one, which anyone may read.
func readRecordFile(path string) ([]byte, fs.FileMode, error) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, 0o644, nil
	} else if err != nil {
		return nil, 0, err
	}
	if !info.Mode().IsRegular() || info.Size() > maxRecordFile {
		return nil, 0, fmt.Errorf("%s is not a file of up to %d MiB", path, maxRecordFile>>20)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxRecordFile))
	return text, info.Mode().Perm(), err
}

// editRecordFile returns no text if the file is right. Others' entries come first, in their order, and then ours by name.
func editRecordFile(text []byte, owner string, names map[string][]netip.Addr) (next []byte, taken []string, err error) {
	var entries []json.RawMessage
	if len(bytes.TrimSpace(text)) > 0 {
		if err := json.Unmarshal(text, &entries); err != nil {
			return nil, nil, err
		}
	}
	kept, isTaken := []json.RawMessage{}, map[string]bool{}
	var before []fileRecord
	for _, entry := range entries {
		var record fileRecord
		if err := json.Unmarshal(entry, &record); err != nil {
			return nil, nil, err
		}
		if record.Owner == owner {
			before = append(before, record)
		} else {
			kept = append(kept, entry)
			isTaken[strings.ToLower(strings.TrimSuffix(record.Name, "."))] = true
		}
	}
	after := slices.DeleteFunc(slices.Clone(before), func(r fileRecord) bool {
		_, isChanged := names[r.Name]
		return isChanged
	})
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if isTaken[name] && names[name] != nil {
			taken = append(taken, name)
			continue
		}
		for _, addr := range names[name] {
			after = append(after, fileRecord{name, string(addressRecord(name, addr).Type), addr.String(), owner})
		}
	}
	slices.SortStableFunc(after, func(a, b fileRecord) int { return cmp.Compare(a.Name, b.Name) })
	if entries != nil && slices.Equal(before, after) {
		return nil, taken, nil
	}
	for _, record := range after {
		entry, _ := json.Marshal(record) // strings always encode
		kept = append(kept, entry)
	}
	next, err = json.MarshalIndent(kept, "", "  ")
	return append(next, '\n'), taken, err
}
