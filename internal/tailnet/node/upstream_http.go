package node

import (
	"net/http"
	"strings"

	"github.com/tsappliance/tsappliance/internal/tailnet/tsapi"
)

// tsnet's ACME client, and the API client's requests for a token, use http.DefaultClient and take no other.
func init() { http.DefaultClient.Transport = upstreamTransport{} }

// upstreamTransport makes those two obey Retry-After, and leaves other requests as they are.
type upstreamTransport struct{}

func (upstreamTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	switch {
	case strings.Contains(r.UserAgent(), "golang.org/x/crypto/acme"):
		return authorityTransport{authorityPause, http.DefaultTransport}.RoundTrip(r)
	case strings.HasSuffix(r.URL.Path, "/api/v2/oauth/token"):
		return tsapi.PausingTransport{}.RoundTrip(r)
	}
	return http.DefaultTransport.RoundTrip(r)
}
