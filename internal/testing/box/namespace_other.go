//go:build !linux

package box

import (
	"errors"
	"os/exec"
)

func isolate(cmd *exec.Cmd) { cmd.Err = errors.ErrUnsupported }

func joinNetwork(int) error { return errors.ErrUnsupported }
