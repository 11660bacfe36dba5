package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// appliance is one node, whose state outlives its process.
type appliance struct {
	trial       *trial
	name, admin string
	args        []string
	process     *exec.Cmd // nil while it is stopped
}

// freeAddr returns a port of loopback that nothing has at the moment.
func freeAddr() (string, error) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return ln.Addr().String(), ln.Close()
}

// add starts a new appliance, and waits until it is ready.
func (t *trial) add(ctx context.Context, role string, args ...string) (*appliance, exposure.Status, error) {
	admin, err := freeAddr()
	if err != nil {
		return nil, exposure.Status{}, err
	}
	a := &appliance{trial: t, name: t.prefix + "-" + role, admin: admin, args: args}
	t.appliances = append(t.appliances, a)
	status, err := a.start(ctx)
	return a, status, err
}

// command leaves out the user's own variables, which may name another node's key or state.
func (a *appliance) command(ctx context.Context, args ...string) *exec.Cmd {
	t := a.trial
	cmd := exec.CommandContext(ctx, t.product, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		isForTests := name == "TS_DISABLE_PORTMAPPER" || name == "TS_DEBUG_ACME_DIRECTORY_URL"
		return !isForTests && (strings.HasPrefix(name, "TS") || strings.HasPrefix(name, "KUBE"))
	})
	cmd.Env = append(cmd.Env, "TS_CLIENT_ID="+t.clientID, "TS_CLIENT_SECRET="+t.clientSecret, "TS_CONTROL_URL="+t.controlURL,
		"TS_STATE_DIR="+filepath.Join(t.dir, a.name), "TSAPPLIANCE_ADMIN_ADDR="+a.admin)
	return cmd
}

func (a *appliance) start(ctx context.Context) (exposure.Status, error) {
	log, err := os.OpenFile(filepath.Join(a.trial.dir, a.name+".log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return exposure.Status{}, err
	}
	defer log.Close()
	process := a.command(context.WithoutCancel(ctx), append([]string{"run", "--hostname", a.name, "--tags", a.trial.tag}, a.args...)...)
	process.Stderr = log
	if err := process.Start(); err != nil {
		return exposure.Status{}, err
	}
	a.process = process
	var status exposure.Status
	err = await(ctx, func() error {
		status = a.status(ctx)
		if !status.Ready {
			return fmt.Errorf("%s is not ready: %v", a.name, status.Problems)
		}
		return nil
	})
	return status, err
}

// status is empty while the process does not answer.
func (a *appliance) status(ctx context.Context) (status exposure.Status) {
	text, _ := a.command(context.WithoutCancel(ctx), "status", "--output", "json").Output() // it exits 1 while unready
	_ = json.Unmarshal(text, &status)
	return status
}

// stop waits for the process to end. Only SIGTERM must end it cleanly.
func (a *appliance) stop(signal syscall.Signal) error {
	if a.process == nil {
		return nil
	}
	err := errors.Join(a.process.Process.Signal(signal), a.process.Wait())
	a.process = nil
	if err != nil && signal == syscall.SIGTERM {
		return fmt.Errorf("stop %s: %w", a.name, err)
	}
	return nil
}
