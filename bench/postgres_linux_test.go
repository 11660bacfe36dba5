package bench

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// postgres is a server on the backend, and its client programs.
type postgres struct {
	programs string
	server   *lab.Container
}

func startPostgres(b *testing.B, r *rig) *postgres {
	b.Helper()
	// initdb starts the server through /bin/sh.
	bin := b.TempDir()
	lab.Must(b, "provide a shell", errors.Join(os.Chmod(bin, 0o755), os.Symlink("/usr/bin/sh", filepath.Join(bin, "sh"))))
	pg := &postgres{programs: lab.PostgresPrograms(b)}
	pg.server = lab.NewContainer(b, r.backend.Host, bin, lab.Nobody)
	pg.server.WriteFile(b, "/etc/passwd", fmt.Sprintf("postgres:x:%d:%[1]d::/:\n", lab.Nobody))
	pg.server.WriteFile(b, "/hba.conf", "host all all all trust\n")
	sh(b, pg.server, "%s/initdb --no-sync --no-locale --auth trust -D /state/data", pg.programs)
	process := pg.server.Shell(b, "exec "+pg.programs+"/postgres -D /state/data -h 0.0.0.0 -k '' -c hba_file=/hba.conf "+
		"-c dynamic_shared_memory_type=mmap -c fsync=off -c autovacuum=off -c synchronize_seqscans=off")
	// A server that is killed leaves its System V shared memory behind.
	b.Cleanup(func() {
		process.Signal(b, syscall.SIGQUIT)
		process.Wait(b)
	})
	lab.WaitFor(b, "PostgreSQL to start", func() error {
		log := process.Stderr.String()
		if !strings.Contains(log, "ready to accept connections") {
			return errors.New(log)
		}
		return nil
	})
	return pg
}

// psql runs one command from c, and returns the time that psql gives for it, which leaves out logging in.
func (pg *postgres) psql(b *testing.B, c *lab.Container, server netip.Addr, command string) time.Duration {
	b.Helper()
	process := c.Shell(b, fmt.Sprintf(`exec %s/psql -X -U postgres -h %s -c '\timing' -c "%s"`, pg.programs, server, command))
	lab.WaitWithin(b, 5*time.Minute, command, func() error {
		if !process.Exited() {
			return errors.New("it is still running")
		}
		return nil
	})
	process.WantExit(b, 0)
	_, timing, _ := strings.Cut(process.Stdout.String(), "Time: ")
	var milliseconds float64
	_, err := fmt.Sscan(timing, &milliseconds)
	lab.Must(b, "read the time in "+process.Stdout.String(), err)
	return time.Duration(milliseconds * float64(ms))
}

// local runs one command beside the server.
func (pg *postgres) local(b *testing.B, command string) {
	b.Helper()
	pg.psql(b, pg.server, pg.server.IPv4, command)
}
