// Package scratch finds a place for temporary files in a container that may
// have a read-only root and no /tmp.
package scratch

import (
	"fmt"
	"os"
)

// Dir makes a private directory, which the caller removes. It tries the usual
// places first, then fallbacks.
func Dir(fallbacks ...string) (dir string, err error) {
	for _, parent := range append([]string{os.TempDir(), "/dev/shm"}, fallbacks...) {
		if parent == "" {
			continue
		}
		if dir, err = os.MkdirTemp(parent, "tsappliance-"); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("make a scratch directory: %w; mount a writable /tmp or set TMPDIR", err)
}
