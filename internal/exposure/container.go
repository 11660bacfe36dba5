package exposure

// The reasons that only containers have.
const (
	EngineUnreachable Reason = "EngineUnreachable"
	InvalidLabel      Reason = "InvalidLabel"
	NoSharedNetwork   Reason = "NoSharedNetwork"
)
