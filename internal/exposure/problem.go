package exposure

import "strings"

// Reason is the stable name of a kind of Problem.
type Reason string

// The reasons. docs/troubleshooting.md describes each.
const (
	Starting           Reason = "Starting"
	Draining           Reason = "Draining"
	NeedsLogin         Reason = "NeedsLogin"
	LoginFailed        Reason = "LoginFailed"
	NeedsApproval      Reason = "NeedsApproval"
	LogsRequired       Reason = "LogsRequired"
	ControlUnreachable Reason = "ControlUnreachable"
	AdvertiseFailed    Reason = "AdvertiseFailed"
	NothingServed      Reason = "NothingServed"
	PortConflict       Reason = "PortConflict"
	PortReserved       Reason = "PortReserved"
	BackendUnresolved  Reason = "BackendUnresolved"
	BackendStale       Reason = "BackendStale"
	RouteNotApproved   Reason = "RouteNotApproved"
)

// Origin says where a part of the Spec was written.
type Origin struct {
	// Field is a flag, or the path of a field in an object.
	Field string `json:"field,omitempty"`
}

func (o Origin) String() string { return o.Field }

// Problem is something that stands between the Spec and its being served.
type Problem struct {
	Origin
	Reason Reason `json:"reason"`
	// Message may name backends and peers, so it is shown on loopback only.
	Message string `json:"message"`
	// Cure is shown to anyone who can reach the admin port.
	Cure string `json:"cure"`
}

func (p Problem) String() string {
	return joinNonEmpty(": ", string(p.Reason), p.Origin.String(), joinNonEmpty("; ", p.Message, p.Cure))
}

// Public returns the Problem without the details that stay on loopback.
func (p Problem) Public() Problem {
	p.Message = ""
	return p
}

func joinNonEmpty(sep string, parts ...string) string {
	kept := parts[:0]
	for _, part := range parts {
		if part != "" {
			kept = append(kept, part)
		}
	}
	return strings.Join(kept, sep)
}
