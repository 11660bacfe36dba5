package serve

import (
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// timeoutStage bounds the time from a request to the end of its answer, unless it asks for an upgrade.
type timeoutStage struct{ passes }

func (timeoutStage) begin(x *exchange) (end func(), _ error) {
	if x.call.Upgrade != "" {
		return nil, nil
	}
	timer := time.AfterFunc(x.route.Filters.Edits.Timeout, contain.Func(func() { x.call.Abort(httpclient.ErrTimeout) }, nil))
	return func() { timer.Stop() }, nil
}
