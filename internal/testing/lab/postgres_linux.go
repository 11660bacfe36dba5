package lab

import (
	"os"
	"path/filepath"
	"testing"
)

// PostgresPrograms returns the directory of Debian's newest PostgreSQL.
func PostgresPrograms(t testing.TB) string {
	t.Helper()
	found, err := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if len(found) == 0 {
		err = os.ErrNotExist
	}
	Need(t, "Debian's postgresql; `make deps` installs it", err)
	return filepath.Dir(found[len(found)-1])
}
