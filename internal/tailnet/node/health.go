package node

import (
	"maps"
	"slices"
	"strings"
	"time"

	"tailscale.com/health"
	"tailscale.com/tsconst"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	// warningGrace is how long a warning must last to be passed on.
	warningGrace = 3 * time.Second
	// Control may send any number of warnings, of any length.
	maxWarnings, maxWarningLength = 16, 500
)

// unreported are the warnings of tsnet that are not passed on.
var unreported = []health.WarnableCode{
	// These have a Problem of their own.
	tsconst.HealthWarnableLoginState, tsconst.HealthWarnableWantRunningFalse, tsconst.HealthWarnableWarmingUp,
	tsconst.HealthWarnableNotInMapPoll, tsconst.HealthWarnableMapResponseTimeout,
	tsconst.HealthWarnableNoDERPHome, tsconst.HealthWarnableNoDERPConnection, tsconst.HealthWarnableDERPTimedOut,
	tsconst.HealthWarnableLocalLogConfigError, tsconst.HealthWarnableTLSCertPending, health.WarnableCode(health.SysTKA),
	// These are about tailscaled's releases, and about settings of the host that tsnet does not use.
	tsconst.HealthWarnableUpdateAvailable, tsconst.HealthWarnableIsUsingUnstableVersion,
	"ip-forwarding-off", "dns-read-os-config-failed", "dns-set-os-config-failed",
}

// warnings turns tsnet's health warnings into Problems.
type warnings struct {
	redact func(string) string
	since  map[health.WarnableCode]time.Time
}

// lasting returns a Problem for each warning that has been in every state since warningGrace ago.
func (w *warnings) lasting(state *health.State, now time.Time) (problems []exposure.Problem) {
	since := map[health.WarnableCode]time.Time{}
	for _, code := range slices.Sorted(maps.Keys(state.Warnings)) {
		if slices.Contains(unreported, code) || len(since) == maxWarnings {
			continue
		}
		first, known := w.since[code]
		if !known {
			first = now
		}
		since[code] = first
		if now.Sub(first) >= warningGrace {
			problems = append(problems, w.problem(state.Warnings[code]))
		}
	}
	w.since = since
	return problems
}

// problem leaves out the warning's link. That may be a login URL, and messages go into Events.
func (w *warnings) problem(warning health.UnhealthyState) exposure.Problem {
	text := strings.Trim(warning.Title+": "+warning.Text, ": ")
	text = strings.Join(strings.Fields(w.redact(text)), " ")
	text = loginURL.ReplaceAllLiteralString(text, redacted)
	if len(text) > maxWarningLength {
		text = strings.ToValidUTF8(text[:maxWarningLength], "") + "..."
	}
	cure := "see this device in the admin console, and run with --log-level debug for more"
	if warning.WarnableCode == tsconst.HealthWarnableSecurityUpdateAvailable {
		text, cure = "the version of Tailscale that is built in has a security update", "upgrade tsappliance"
	}
	return exposure.Problem{
		Reason: exposure.TailnetWarning, Message: text, Cure: cure, Warning: warning.Severity != health.SeverityHigh,
	}
}
