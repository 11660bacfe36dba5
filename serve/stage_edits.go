package serve

import (
	"maps"
	"net/http"
	"slices"

	"golang.org/x/net/http/httpguts"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// These two make the changes to headers that the rule asks for, and then those of the chosen backend.
type (
	requestEditsStage struct{ passes }
	answerEditsStage  struct{ passes }
)

func (requestEditsStage) editRequest(x *exchange) {
	x.editCall(&x.call, x.route.Filters.Edits)
	x.editCall(&x.call, x.backend.Edits)
}

func (answerEditsStage) editAnswer(x *exchange, h http.Header) {
	if edits := x.route.Filters.Edits; edits != nil {
		x.changeHeader(h, edits.Answer)
	}
	if x.backend != nil && x.backend.Edits != nil {
		x.changeHeader(h, x.backend.Edits.Answer)
	}
}

// editCall also changes the fields that describe the caller, since users set those too.
func (x *exchange) editCall(call *httpclient.Call, edits *exposure.Edits) {
	if edits == nil {
		return
	}
	r := call.Request
	if host := x.fillHeader(edits.Host); host != "" && httpguts.ValidHostHeader(host) {
		call.Request = r.WithContext(r.Context())
		call.Request.Host = host
	}
	if edits.Request.IsEmpty() {
		return
	}
	for _, field := range call.Fields {
		r.Header[field.Name] = []string{field.Value}
	}
	if call.ID != nil {
		r.Header[httpclient.IDField] = []string{string(call.ID)}
	}
	call.Fields, call.ID = nil, nil
	x.changeHeader(r.Header, edits.Request)
}

// changeHeader reads every Variable first, since those may be of the same header. It
// also removes each field that a backend might take for one that is removed or set.
func (x *exchange) changeHeader(h http.Header, changes exposure.HeaderChanges) {
	added := slices.Concat(changes.Set, changes.Add)
	if code := x.out.status(); code < http.StatusBadRequest && code != http.StatusSwitchingProtocols {
		added = append(added, changes.AddIfWell...)
	}
	values := make([]string, len(added))
	for i, field := range added {
		values[i] = x.fillHeader(field.Value)
	}
	maps.DeleteFunc(h, func(name string, _ []string) bool {
		isSet := func(field exposure.Header) bool { return spelledLike(name, []string{field.Name}) }
		return spelledLike(name, changes.Remove) || slices.ContainsFunc(changes.Set, isSet)
	})
	for i, field := range added {
		if values[i] != "" {
			h[field.Name] = append(slices.Clip(h[field.Name]), values[i])
		}
	}
}

// setFields replaces all that a backend might take for one of fields.
func setFields(call *httpclient.Call, fields []httpclient.Field) {
	if len(fields) == 0 {
		return
	}
	isSet := func(name string) bool {
		return slices.ContainsFunc(fields, func(field httpclient.Field) bool { return spelledLike(name, []string{field.Name}) })
	}
	header := call.Request.Header
	maps.DeleteFunc(header, func(name string, _ []string) bool { return isSet(name) })
	if slices.ContainsFunc(call.Fields, func(field httpclient.Field) bool { return isSet(field.Name) }) {
		call.Fields = slices.DeleteFunc(slices.Clone(call.Fields), func(field httpclient.Field) bool { return isSet(field.Name) })
	}
	if isSet(httpclient.IDField) {
		call.ID = nil
	}
	for _, field := range fields {
		header[field.Name] = []string{field.Value}
	}
}
