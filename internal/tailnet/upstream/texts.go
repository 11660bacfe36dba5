package upstream

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
)

// These are in lines that tsnet logs.
const (
	// receiverStarts is logged by each of WireGuard's readers of the network.
	receiverStarts = "Routine: receive incoming %s - started"
	// pollFailed and updateFailed are logged when a request to control fails.
	pollFailed   = "Received error"
	updateFailed = "lite map update error"
)

// unknownNode matches an answer inside the encrypted session, which no proxy on the way can give.
var unknownNode = regexp.MustCompile(`initial fetch failed 4\d\d: .*node not found`)

// readLog acts on what tsnet shows only in its log.
func (ext *extension) readLog(format string, args []any) {
	switch {
	case strings.Contains(format, receiverStarts):
		ext.awaitBudget()
	case saysUnknown(pollFailed, format, args):
		ext.hooks.PollRefused()
	case saysUnknown(updateFailed, format, args):
		ext.hooks.UpdateRefused()
	}
}

// saysUnknown reports whether a line of tsnet's log is control's word that it does
// not know this node. tsnet only logs that, and tries again for ever.
func saysUnknown(failure, format string, args []any) bool {
	return strings.Contains(format, failure) && unknownNode.MatchString(fmt.Sprint(args...))
}

// SaysLogsRequired reports whether an error that tsnet announces is about flow logs, not the login.
func SaysLogsRequired(message string) bool {
	return strings.Contains(message, "tailnet requires logging")
}

// IsForAuthority reports whether a request comes from tsnet's ACME client.
func IsForAuthority(r *http.Request) bool {
	return strings.Contains(r.UserAgent(), "golang.org/x/crypto/acme")
}

// IsForToken reports whether a request is the API client's for an OAuth token.
func IsForToken(r *http.Request) bool { return strings.HasSuffix(r.URL.Path, "/api/v2/oauth/token") }
