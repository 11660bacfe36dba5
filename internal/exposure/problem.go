package exposure

import (
	"errors"
	"fmt"
	"strings"
)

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
	LockedOut          Reason = "LockedOut"
	KeyExpiring        Reason = "KeyExpiring"
	TailnetWarning     Reason = "TailnetWarning"
	ControlUnreachable Reason = "ControlUnreachable"
	RelayUnreachable   Reason = "RelayUnreachable"
	MostlyRelayed      Reason = "MostlyRelayed"
	EndpointUnusable   Reason = "EndpointUnusable"
	FirewallFailed     Reason = "FirewallFailed"
	AdvertiseFailed    Reason = "AdvertiseFailed"
	NothingServed      Reason = "NothingServed"
	PortConflict       Reason = "PortConflict"
	PortReserved       Reason = "PortReserved"
	BackendUnresolved  Reason = "BackendUnresolved"
	BackendStale       Reason = "BackendStale"
	BackendDown        Reason = "BackendDown"
	TagsDiffer         Reason = "TagsDiffer"
	NameDiffers        Reason = "NameDiffers"
	NodeFailed         Reason = "NodeFailed"
	NodeLimit          Reason = "NodeLimit"
	NotEnoughMemory    Reason = "NotEnoughMemory"
	NodeNotRemoved     Reason = "NodeNotRemoved"
	NodeMoving         Reason = "NodeMoving"
	PodUnreachable     Reason = "PodUnreachable"

	InvalidManifest          Reason = "InvalidManifest"
	NothingExposed           Reason = "NothingExposed"
	ReloadFailed             Reason = "ReloadFailed"
	InvalidIngress           Reason = "InvalidIngressConfiguration"
	InvalidIngressBackend    Reason = "InvalidIngressBackend"
	NoValidBackends          Reason = "NoValidBackends"
	InvalidService           Reason = "InvalidService"
	ConnectorInvalid         Reason = "ConnectorInvalid"
	BackendGuessed           Reason = "BackendGuessed"
	NoEndpoints              Reason = "NoEndpoints"
	AccessControlNotEnforced Reason = "AccessControlNotEnforced"
	AnnotationIgnored        Reason = "AnnotationIgnored"
	NoTailnetSource          Reason = "NoTailnetSource"
	SettingIgnored           Reason = "SettingIgnored"
	IdentityConflict         Reason = "IdentityConflict"
	HostConflict             Reason = "HostConflict"
	RuleConflict             Reason = "RuleConflict"
	Guarded                  Reason = "Guarded"
	SharedNode               Reason = "SharedNode"
	Skipped                  Reason = "Skipped"
	NotAllowed               Reason = "NotAllowed"
	RuleLimit                Reason = "RuleLimit"

	MissingPermission Reason = "MissingPermission"
	APIUnreachable    Reason = "APIUnreachable"
	ResourceNotFound  Reason = "ResourceNotFound"
	ManagedByOperator Reason = "ManagedByOperator"
	StatusNotWritten  Reason = "StatusNotWritten"
	StateNotSaved     Reason = "StateNotSaved"
	ListenFailed      Reason = "ListenFailed"

	HTTPSNotEnabled    Reason = "HTTPSNotEnabled"
	FunnelNotEnabled   Reason = "FunnelNotEnabled"
	NothingPublished   Reason = "NothingPublished"
	CertificateMissing Reason = "CertificateMissing"
	CertificateInvalid Reason = "CertificateInvalid"
	CertificatePending Reason = "CertificatePending"
	CertificateFailed  Reason = "CertificateFailed"

	CertificateExpiring Reason = "CertificateExpiring"

	RecordConflict   Reason = "RecordConflict"
	RecordNotWritten Reason = "RecordNotWritten"

	RouteNotApproved   Reason = "RouteNotApproved"
	VIPNotApproved     Reason = "VIPNotApproved"
	InvalidVIP         Reason = "InvalidVIP"
	ServiceNotApproved Reason = "ServiceNotApproved"
	ServiceNotOwned    Reason = "ServiceNotOwned"
	ServicePending     Reason = "ServicePending"
	ServiceKept        Reason = "ServiceKept"
	ServiceNotSynced   Reason = "ServiceNotSynced"
	ServicePortsDiffer Reason = "ServicePortsDiffer"
	GroupNotSynced     Reason = "GroupNotSynced"

	InvalidGateway Reason = "InvalidGateway"
	InvalidRoute   Reason = "InvalidRoute"
	InvalidPolicy  Reason = "InvalidPolicy"

	TargetUnresolved    Reason = "TargetUnresolved"
	ExitNodeUnavailable Reason = "ExitNodeUnavailable"
	EgressNotWritten    Reason = "EgressNotWritten"
	PortsGuessed        Reason = "PortsGuessed"
	DeviceFailed        Reason = "DeviceFailed"
)

// Origin says where a part of the Spec was written.
type Origin struct {
	File string `json:"file,omitempty"`
	// Object is KIND/NAMESPACE/NAME, with the kind in lower case.
	Object string `json:"object,omitempty"`
	// Field is a flag, or the path of a field in the object.
	Field string `json:"field,omitempty"`
}

func (o Origin) String() string { return joinNonEmpty(": ", o.File, o.Object, o.Field) }

// Namespace returns that of the object, or "" if there is none.
func (o Origin) Namespace() string {
	_, rest, _ := strings.Cut(o.Object, "/")
	namespace, _, hasName := strings.Cut(rest, "/")
	if !hasName {
		return ""
	}
	return namespace
}

// At returns the origin of another field of the same object.
func (o Origin) At(field string) Origin {
	o.Field = field
	return o
}

// Whole returns the origin of the object that o lies in. A flag is its own.
func (o Origin) Whole() Origin {
	if o.Object == "" {
		return o
	}
	return o.At("")
}

// Problem is something that stands between the Spec and its being served.
type Problem struct {
	Origin
	Reason Reason `json:"reason"`
	// Message may name backends and peers, so it is shown on loopback only.
	Message string `json:"message"`
	// Cure is shown to anyone who can reach the admin port.
	Cure string `json:"cure"`
	// Warning is set if everything is served all the same, or soon will be.
	Warning bool `json:"warning,omitempty"`
}

// NewProblem returns a Problem that is not a warning.
func NewProblem(origin Origin, reason Reason, message, cure string) Problem {
	return Problem{Origin: origin, Reason: reason, Message: message, Cure: cure}
}

// Wait returns the Problem of an appliance that is still doing something at start.
func Wait(doing string) Problem { return NewProblem(Origin{}, Starting, doing, "wait") }

// Mistake is an error in what a user wrote.
type Mistake struct {
	cause error
	cure  string
}

// Mistakef says what is wrong, in the manner of fmt.Errorf.
func Mistakef(format string, args ...any) Mistake { return Mistake{cause: fmt.Errorf(format, args...)} }

// Cure adds what to do about it.
func (m Mistake) Cure(format string, args ...any) error {
	m.cure = fmt.Sprintf(format, args...)
	return m
}

func (m Mistake) Error() string { return m.cause.Error() + "; " + m.cure }
func (m Mistake) Unwrap() error { return m.cause }

// HasCure reports whether there is a Mistake in err.
func HasCure(err error) bool {
	_, ok := errors.AsType[Mistake](err)
	return ok
}

// ProblemFrom takes the cure from the Mistake in err, if there is one.
func ProblemFrom(origin Origin, reason Reason, err error) Problem {
	mistake, ok := errors.AsType[Mistake](err)
	if !ok {
		return NewProblem(origin, reason, err.Error(), "correct the value")
	}
	return NewProblem(origin, reason, strings.TrimSuffix(err.Error(), "; "+mistake.cure), mistake.cure)
}

// AsWarning returns p as a warning.
func (p Problem) AsWarning() Problem {
	p.Warning = true
	return p
}

func (p Problem) String() string {
	return joinNonEmpty(": ", string(p.Reason), p.Origin.String(), joinNonEmpty("; ", p.Message, p.Cure))
}

// Public returns the Problem without the details that stay on loopback.
func (p Problem) Public() Problem {
	p.Message = ""
	return p
}

// WithoutLoginURL returns the Problem as it may be written to a cluster. Whoever opens that URL owns the node.
func (p Problem) WithoutLoginURL() Problem {
	if p.Reason == NeedsLogin {
		p.Message = "the node needs a login"
	}
	return p
}

// JoinRepeated makes one Problem of those that differ only in their objects, as when control is away.
func JoinRepeated(problems []Problem) (joined []Problem) {
	objects := map[Problem][]string{}
	for _, p := range problems {
		object := p.Object
		p.Object = ""
		if objects[p] == nil {
			joined = append(joined, p)
		}
		objects[p] = append(objects[p], object)
	}
	for i, p := range joined {
		joined[i].Object = objects[p][0]
		if more := len(objects[p]) - 1; more > 0 {
			joined[i].Object += fmt.Sprintf(" and %d more", more)
		}
	}
	return joined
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
