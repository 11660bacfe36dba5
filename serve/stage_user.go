package serve

import (
	"maps"
	"net/http"
	"slices"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/web/httpclient"
)

// userHeaders are tsdproxy's names for three of ours.
var userHeaders = map[string][]string{
	"Tailscale-User-Login":       {"Remote-User", "X-Forwarded-User", "X-Auth-Request-User", "X-Forwarded-Email", "X-Auth-Request-Email", "X-Tsdproxy-Username"},
	"Tailscale-User-Name":        {"X-Forwarded-Preferred-Username", "X-Tsdproxy-Displayname"},
	"Tailscale-User-Profile-Pic": {"X-Tsdproxy-Profilepicurl"},
}

// userStage is for an app that trusts those.
type userStage struct{ passes }

func (userStage) admit(_ *exchange, r *http.Request) refusal {
	maps.DeleteFunc(r.Header, func(name string, _ []string) bool {
		return spelledLike(name, userHeaders["Tailscale-User-Login"]) || beginsLike(name, "x-tsdproxy-")
	})
	return admitted
}

func (userStage) editRequest(x *exchange) {
	if x.route.Filters.UserHeaders != exposure.UserHeadersSet {
		return
	}
	fields := slices.Clip(x.call.Fields)
	for _, field := range x.call.Fields {
		for _, name := range userHeaders[field.Name] {
			fields = append(fields, httpclient.Field{Name: name, Value: field.Value})
		}
	}
	x.call.Fields = fields
}
