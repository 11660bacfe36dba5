package serve

import (
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
)

// timeoutStage bounds the time from a request to the end of its answer, unless it asks for an upgrade.
type timeoutStage struct{ passes }

func (timeoutStage) begin(x *exchange) (end func()) {
	if x.call.Upgrade != "" {
		return nil
	}
	timer := time.AfterFunc(x.route.Filters.Edits.Timeout, contain.Func(func() { x.call.Abort(errTimeout) }, nil))
	return func() { timer.Stop() }
}
