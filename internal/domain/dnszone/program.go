package dnszone

import (
	"context"
	"fmt"
	"os/exec"
	"syscall"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const programTimeout = 2 * time.Minute

// Program is one of the user's that sets TXT records, as for lego's provider "exec".
type Program struct {
	Path string
	// Env is its whole environment.
	Env []string
}

// Format prints no variable, whatever the verb.
func (p *Program) Format(f fmt.State, _ rune) { fmt.Fprint(f, p.Path) }

// Add takes only a TXT record.
func (p *Program) Add(ctx context.Context, record Record) error { return p.run(ctx, "present", record) }

// Remove takes only a TXT record.
func (p *Program) Remove(ctx context.Context, record Record) error {
	return p.run(ctx, "cleanup", record)
}

// run drops what the program prints, since that may hold credentials which only the program knows.
func (p *Program) run(ctx context.Context, verb string, record Record) error {
	ctx, cancel := context.WithTimeout(ctx, programTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, p.Path, verb, record.Name+".", record.Value)
	cmd.Env = append([]string{}, p.Env...) // nil would stand for the process's own
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	if err := cmd.Run(); err != nil {
		return exposure.Mistakef("run %s %s: %w", p.Path, verb, err).
			Cure("run EXEC_PATH by hand to see what it prints; it has %v, and must exit with 0", programTimeout)
	}
	return nil
}
