package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	// systemdStartLimit is below systemd's default of 90 seconds, after which it kills a service that has not started.
	systemdStartLimit = time.Minute
	// A status asks every node for its peers, so it is taken less often once the start is over.
	reviewWhileStarting = 200 * time.Millisecond
	reviewOnceStarted   = 5 * time.Second
	// maxProblemRunes keeps a message within the 4 KiB that systemd reads.
	maxProblemRunes = 500
)

// tellSystemd returns when ctx ends. To systemd, READY means that the start is over. So it is also
// sent for a fault, such as a missing login, which a restart would not mend. STATUS tells the two apart.
func tellSystemd(ctx context.Context, a *appliance.Appliance, log *zap.Logger) {
	if os.Getenv("NOTIFY_SOCKET") == "" {
		return
	}
	var told string
	tell := func(message string) {
		if message == told {
			return
		}
		told = message
		if _, err := daemon.SdNotify(false, message); err != nil {
			log.Warn("systemd cannot be told of the appliance's state; check NOTIFY_SOCKET", zap.Error(err))
		}
	}
	began, started, pause := time.Now(), false, reviewWhileStarting
	for retry.Sleep(ctx, pause, nil) {
		status := a.Status(ctx)
		started = started || status.Ready || slices.ContainsFunc(status.Problems, isFault) || time.Since(began) > systemdStartLimit
		message := "STATUS=" + statusLine(status)
		if started {
			message, pause = daemon.SdNotifyReady+"\n"+message, reviewOnceStarted
		}
		tell(message)
	}
	tell(daemon.SdNotifyStopping + "\nSTATUS=Stopping: waiting for open connections to end")
}

func isFault(p exposure.Problem) bool { return !p.Warning && p.Reason != exposure.Starting }

// statusLine is what `systemctl status` shows to every user of the host.
func statusLine(status exposure.Status) string {
	line := "Not ready"
	if status.Ready && len(status.Exposures) == 0 {
		line = "Ready, with nothing to serve"
	} else if status.Ready {
		line = "Ready"
	}
	problems := exposure.JoinRepeated(status.Problems)
	if len(problems) == 0 {
		return line
	}
	worst := problems[max(0, slices.IndexFunc(problems, isFault))]
	line += fmt.Sprintf(". %.*s", maxProblemRunes, console.Line(worst.WithoutLoginURL().String()))
	if len(problems) > 1 {
		line += fmt.Sprintf(" (`tsappliance status` shows %d more)", len(problems)-1)
	}
	return line
}
