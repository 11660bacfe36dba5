package serve

import "net/http"

// refusal is an answer of ours, and the reason under which it is counted. It holds nothing
// of the request. A stage declares those that only it gives.
type refusal struct {
	reason string
	code   int
	text   string
}

const (
	forbidden   = "forbidden"
	notFound    = "not found"
	tooManyOpen = "too many requests are in flight"
)

var (
	// admitted lets a request go on, and answered says that a stage has written the answer itself.
	admitted = refusal{}
	answered = refusal{reason: "answered"}

	refusedBadTarget   = refusal{"bad_target", http.StatusBadRequest, "the request's host or target is malformed"}
	refusedAmbiguous   = refusal{"ambiguous_path", http.StatusBadRequest, "the path can be read in ways that lead to different rules"}
	refusedMisdirected = refusal{"misdirected", http.StatusMisdirectedRequest, "this connection is for another host"}
	refusedNoRule      = refusal{"no_rule", http.StatusNotFound, notFound}
	// The internet learns nothing of what is not published.
	refusedNotPublished = refusal{"not_published", http.StatusNotFound, notFound}
	refusedDenied       = refusal{"denied", http.StatusForbidden, forbidden}
	refusedUnknownPeer  = refusal{"unknown_peer", http.StatusForbidden, forbidden}
	refusedBadBackend   = refusal{"invalid_backend", http.StatusInternalServerError, "the route has no valid backend"}
	// A client of gRPC takes this status for UNAVAILABLE.
	refusedBadGRPCBackend = refusal{"invalid_backend", http.StatusServiceUnavailable, "the route has no valid backend"}
	refusedNoBackend      = refusal{"no_backend", http.StatusServiceUnavailable, "no backend is available"}
	refusedRequestLimit   = refusal{"request_limit", http.StatusServiceUnavailable, tooManyOpen}
	refusedMemoryLimit    = refusal{"memory_limit", http.StatusServiceUnavailable, tooManyOpen}
	refusedGaveWay        = refusal{reason: "gave_way"}
	refusedConnLimit      = refusal{reason: "connection_limit"}
)
