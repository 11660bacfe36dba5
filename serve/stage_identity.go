package serve

import (
	"net/http"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// identityStage asks the node who the caller is. A request in flight ends once that has changed,
// since its backend has been told.
type identityStage struct{ passes }

func (identityStage) admit(x *exchange, _ *http.Request) refusal {
	var known bool
	x.who, known = x.identify()
	if !known {
		return refusedUnknownPeer
	}
	return admitted
}

func (identityStage) stillHolds(x *exchange) bool {
	who, known := x.identify()
	return known && who == x.who
}

// identify gives a caller from outside the tailnet an empty Identity.
func (x *exchange) identify() (_ exposure.Identity, known bool) {
	if x.caller.via != viaTailnet {
		return exposure.Identity{}, true
	}
	return x.server.opts.Identify(x.caller.addr.Addr(), x.caller.dialled.Addr(), x.route.Filters.AppCaps)
}
