package serve

import (
	"net/http"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// These two make the changes to headers that the rule asks for, and then those of the chosen backend.
type (
	requestEditsStage struct{ passes }
	answerEditsStage  struct{ passes }
)

func (requestEditsStage) editRequest(x *exchange) {
	editCall(&x.call, x.route.Filters.Edits)
	editCall(&x.call, x.backend.Edits)
}

func (answerEditsStage) editAnswer(x *exchange, h http.Header) {
	if edits := x.route.Filters.Edits; edits != nil {
		changeHeader(h, edits.Answer)
	}
	if x.backend != nil && x.backend.Edits != nil {
		changeHeader(h, x.backend.Edits.Answer)
	}
}

// editCall also changes the fields that describe the caller, since users set those too.
func editCall(call *httpclient.Call, edits *exposure.Edits) {
	if edits == nil {
		return
	}
	r := call.Request
	for _, field := range call.Fields {
		r.Header[field.Name] = []string{field.Value}
	}
	call.Fields = nil
	changeHeader(r.Header, edits.Request)
	if edits.Host != "" {
		call.Request = r.WithContext(r.Context())
		call.Request.Host = edits.Host
	}
}

func changeHeader(h http.Header, changes exposure.HeaderChanges) {
	for _, name := range changes.Remove {
		delete(h, name)
	}
	for _, field := range changes.Set {
		h[field.Name] = []string{field.Value}
	}
	for _, field := range changes.Add {
		h[field.Name] = append(slices.Clip(h[field.Name]), field.Value)
	}
}
