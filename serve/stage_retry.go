package serve

import (
	"net/http"
	"slices"
	"time"

	"github.com/tsappliance/tsappliance/internal/contain"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

// longestRetried bounds the body of a request that may be sent again, unless it is held anyway.
const longestRetried = 64 << 10

// retryStage keeps a short body, so that sendWithRetries can send it again.
type retryStage struct{ passes }

func (retryStage) begin(x *exchange) (end func(), _ error) {
	if length := x.call.Request.ContentLength; x.held != nil || length <= 0 || length > longestRetried {
		return nil, nil
	}
	return x.holdBody()
}

// sendWithRetries returns once there is an answer for the client, or no attempt is left. stop ends the last attempt's timer.
func (x *exchange) sendWithRetries(retry *exposure.Retry) (stop func(), err error) {
	for left := retry.Attempts; ; left-- {
		stop = x.limitAttempt(retry.Timeout)
		err = x.group.Do(&x.call)
		if left == 0 || !x.mayRetry(retry, err) {
			return stop, err
		}
		stop()
		x.call.Again(retry.Backoff)
		if x.held != nil {
			x.call.Body = x.held.reader()
		}
	}
}

// limitAttempt returns a function after which the timer can no longer break anything off.
func (x *exchange) limitAttempt(timeout time.Duration) (stop func()) {
	if timeout == 0 || x.call.Upgrade != "" {
		return func() {}
	}
	fired := make(chan struct{})
	timer := time.AfterFunc(timeout, func() {
		defer close(fired)
		contain.Run(x.call.AbortAttempt, nil)
	})
	return func() {
		if !timer.Stop() {
			<-fired
		}
	}
}

// mayRetry repeats a request that the backend may have acted on only if its method allows that, or the backend's own answer does.
func (x *exchange) mayRetry(retry *exposure.Retry, err error) bool {
	idempotent := []string{http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete}
	switch {
	case x.call.IsAborted(), x.call.PassedOnFIN():
		return false
	case err != nil && !x.call.WasSent():
		return true
	case x.call.Body != nil && x.held == nil:
		return false
	case err != nil:
		return slices.Contains(idempotent, x.request.Method)
	}
	return slices.Contains(retry.Codes, x.call.Response.StatusCode)
}
