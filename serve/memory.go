package serve

import (
	"net/http"

	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// What is held apart from socket buffers and copy buffers: goroutines, bufio and state.
const (
	connCost = 28 << 10
	// tlsCost is a record each way, and the goroutines of HTTP/2.
	tlsCost     = 56 << 10
	requestCost = 16 << 10
	// uploadCost is the goroutine that sends a request's body, and what HTTP/2 keeps of it.
	uploadCost = 32 << 10
	// funnelBuffer is what tsnet's own stack may queue each way. It cannot be set.
	funnelBuffer = 1 << 20

	// The HTTP/2 window of each request's body, usually and when memory is short.
	wideUploadWindow, narrowUploadWindow = 1 << 20, 64 << 10
	maxStreams                           = 250
)

// http2Config gives a connection room for all its streams' windows, so that one which stalls holds up no other.
func http2Config(window int) *http.HTTP2Config {
	return &http.HTTP2Config{MaxConcurrentStreams: maxStreams, MaxReceiveBufferPerStream: window, MaxReceiveBufferPerConnection: maxStreams * window}
}

// admit keeps the last quarter of the budget from Funnel, unless someone else has more than the internet does.
func (s *Server) admit(charge *limit.Charge, from *caller, owner limit.Owner, holder limit.Holder, cost int) bool {
	if from.via == viaFunnel && s.memory.NearlyFull() && !s.memory.IsOutweighed(owner) {
		return false
	}
	return s.memory.Admit(charge, owner, holder, cost)
}
