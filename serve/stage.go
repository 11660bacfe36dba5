package serve

import (
	"cmp"
	"net/http"
	"reflect"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// stages returns those that a route needs, in their order.
func (b builder) stages(site *site, r *route) []stage {
	edits := r.edits()
	backendsHaveEdits := slices.ContainsFunc(r.backends, func(to exposure.Backend) bool { return to.Edits != nil })
	hasChecks := r.Policy != nil || site.guardIndex != nil
	hasLogins := hasChecks && !r.LeadsToHTTPS() // the request comes again, over TLS
	all := []stage{
		identityStage{},
		onlyIf(r.Filters.UserHeaders != "", userStage{}),
		onlyIf(edits.HSTS != "", hstsStage{}),
		onlyIf(hasChecks, policyStage{}),
		onlyIf(hasLogins, certificateStage{}),
		onlyIf(edits.CORS != nil, corsStage{}),
		onlyIf(backendsHaveEdits || !edits.Answer.IsEmpty(), answerEditsStage{}),
		onlyIf(edits.CORS != nil, preflightStage{}),
		onlyIf(hasChecks, rateStage{}),
		onlyIf(edits.Limits.BodyBytes > 0, bodySizeStage{}),
		onlyIf(hasLogins, loginStage{}),
		onlyIf(backendsHaveEdits || !edits.Request.IsEmpty() || edits.Host != "", requestEditsStage{}),
		b.kubeAPIStage(r), // after every edit, so that none can take its fields away again
		onlyIf(edits.Timeout > 0, timeoutStage{}),
		onlyIf(edits.BuffersBody, bufferStage{}),
		onlyIf(edits.Retry != nil, retryStage{}),
		onlyIf(edits.Limits.Connect+edits.Limits.Send+edits.Limits.Read > 0, pauseStage{}),
		b.mirrorStage(edits.Mirrors),
	}
	return slices.Clone(slices.DeleteFunc(all, func(s stage) bool { return s == nil }))
}

var noEdits = new(exposure.Edits)

func (r *route) edits() *exposure.Edits { return cmp.Or(r.Filters.Edits, noEdits) }

func onlyIf(needed bool, s stage) stage {
	if !needed {
		return nil
	}
	return s
}

// A stage is one step between a request's route and its action. Each method is called for all of a route's
// stages in order, and from many goroutines. A stage embeds passes, and adds the methods that it needs.
type stage interface {
	// admit may refuse the request, or answer it. No later stage then sees it.
	admit(x *exchange, r *http.Request) refusal
	// editRequest changes the call to the backend, once that is chosen.
	editRequest(x *exchange)
	// begin is called as the request goes to the backend. end, unless it is nil, is called when that is over. An error fails the request.
	begin(x *exchange) (end func(), _ error)
	// editAnswer changes the header of any answer, ours included, if the request has reached the stage.
	editAnswer(x *exchange, h http.Header)
	// stillHolds reports whether a request that is in flight may go on.
	stillHolds(x *exchange) bool
	// release gives back what admit has taken, once the request has ended in any way.
	release(x *exchange)
}

// passes is a stage that does nothing.
type passes struct{}

func (passes) admit(*exchange, *http.Request) refusal { return admitted }
func (passes) editRequest(*exchange)                  {}
func (passes) begin(*exchange) (func(), error)        { return nil, nil }
func (passes) release(*exchange)                      {}
func (passes) editAnswer(*exchange, http.Header)      {}
func (passes) stillHolds(*exchange) bool              { return true }

// stageKey names a stage that has state.
type stageKey struct {
	rule exposure.RuleID
	kind reflect.Type
}

// kept returns the stage of this type that the rule had under the last Plan, or else fresh. Rules with one ID share
// it, whatever their ports and conditions. Its settings may change, so it reads them from the request's route.
func kept[S stage](b builder, r *route, fresh S) stage {
	key := stageKey{r.ID(), reflect.TypeFor[S]()}
	return carry(b.next.stages, b.old.stages, key, func(stageKey) stage { return fresh })
}

// admit takes a request through its route's stages.
func (x *exchange) admit(r *http.Request) refusal {
	for i, s := range x.route.stages {
		x.reached = x.route.stages[:i+1]
		if why := s.admit(x, r); why != admitted {
			return why
		}
	}
	return admitted
}

func (x *exchange) editAnswer(h http.Header) {
	for _, s := range x.reached {
		s.editAnswer(x, h)
	}
}

func (x *exchange) release() {
	for _, s := range x.reached {
		s.release(x)
	}
}
