package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"syscall"

	"github.com/tsappliance/tsappliance/internal/tailnet/stockcli"
)

// runTailscale is the program when it is called by that name. It returns the exit code.
func runTailscale(args []string) int {
	command := stockcli.Command{
		Stdout: os.Stdout, Stderr: os.Stderr, OwnSocket: containerSocket(),
		Version: ownVersion(), TailscaleVersion: moduleVersion("tailscale.com"),
	}
	return command.Run(context.Background(), args)
}

// containerSocket is where the tailscale command finds the sidecar of its own container. An abstract socket
// needs no directory that can be written. It is named after the root directory, which containers do not
// share even if they share a network or /tmp.
func containerSocket() string {
	var root syscall.Stat_t
	err := syscall.Stat("/", &root)
	if err != nil || runtime.GOOS != "linux" {
		return ""
	}
	return fmt.Sprintf("@tsappliance-tailscale-%x-%x", root.Dev, root.Ino)
}
