package serve

import (
	"cmp"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const ownToken = "token-of-the-proxy"

func grant(rule string) string { return `{"tailscale.com/cap/kubernetes":[` + rule + `]}` }

// routeToKubeAPI opens the rule to every kind of caller, which no source does.
func (r *rig) routeToKubeAPI(api exposure.KubeAPI) {
	toAPI := rule("", "/", startBackend(r.t, reporter("api")))
	toAPI.Filters.KubeAPI, toAPI.Reach = &api, exposure.Reach{Cluster: true, Funnel: []string{"/"}}
	r.route(toAPI)
}

// credentialsIn lists the fields that tell an API server who is calling.
func credentialsIn(h http.Header) (fields []string) {
	for name, values := range h {
		if name == "Authorization" || strings.HasPrefix(name, "Impersonate-") {
			fields = append(fields, name+"="+strings.Join(values, ","))
		}
	}
	slices.Sort(fields)
	return fields
}

func TestTheCallerCannotChooseWhomItIsToKubernetes(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.who.Store(&exposure.Identity{Node: "laptop", Login: "ann@example.com", Caps: grant(`{"impersonate":{"groups":["dev","ops"]}}`)})
	r.routeToKubeAPI(exposure.KubeAPI{Impersonate: true, Token: ownToken})
	want := []string{"Authorization=Bearer " + ownToken, "Impersonate-Group=dev,ops", "Impersonate-User=ann@example.com"}
	for _, headers := range []string{
		"",
		"Authorization: Bearer mine\r\n",
		"impersonate-user: admin\r\nIMPERSONATE-GROUP: system:masters\r\nImpersonate-Uid: 0\r\nImpersonate-Extra-Scopes: all\r\n",
		"Connection: Impersonate-User, Impersonate-Group\r\n",
		"Connection: Upgrade, Impersonate-User\r\nUpgrade: SPDY/3.1\r\n",
	} {
		code, got := r.dial(viaTailnet).get(fqdn, "/api", headers)
		if code != http.StatusOK || !slices.Equal(credentialsIn(got.Header), want) {
			t.Errorf("with %q: %d, and the API server got %q", headers, code, credentialsIn(got.Header))
		}
	}
	if logged := fmt.Sprint(r.logs.All()); strings.Contains(logged, ownToken) {
		t.Errorf("the log has the token: %s", logged)
	}
}

func TestWithoutImpersonationTheCallersCredentialsPass(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.routeToKubeAPI(exposure.KubeAPI{})
	for headers, want := range map[string][]string{
		"": nil,
		"Authorization: Bearer mine\r\nImpersonate-User: bob\r\n": {"Authorization=Bearer mine", "Impersonate-User=bob"},
	} {
		code, got := r.dial(viaTailnet).get(fqdn, "/api", headers)
		if code != http.StatusOK || !slices.Equal(credentialsIn(got.Header), want) {
			t.Errorf("with %q: %d, and the API server got %q", headers, code, credentialsIn(got.Header))
		}
	}
}

func TestWhoIsKeptFromKubernetes(t *testing.T) {
	t.Parallel()
	ann := exposure.Identity{Node: "laptop", Login: "ann@example.com"}
	granted := func(rule string) exposure.Identity {
		return exposure.Identity{Node: ann.Node, Login: ann.Login, Caps: grant(rule)}
	}
	for _, c := range []struct {
		name    string
		who     exposure.Identity
		by      via
		headers string
		want    int
	}{
		{"a user", ann, viaTailnet, "", 200},
		{"a host behind a subnet router", exposure.Identity{}, viaTailnet, "", 403},
		{"the cluster", ann, viaCluster, "", 403},
		{"a login that is a service account's", exposure.Identity{Login: "system:serviceaccount:a:b"}, viaTailnet, "", 403},
		{"a grant of the wrong shape", granted(`{"impersonate":{"groups":"dev"}}`), viaTailnet, "", 403},
		{"a group with a line break", granted(`{"impersonate":{"groups":["dev\r\nX: y"]}}`), viaTailnet, "", 403},
		{"a demand for a recorder", granted(`{"recorder":["tag:rec"],"enforceRecorder":true}`), viaTailnet, "", 403},
		{"a wish for a recorder", granted(`{"recorder":["tag:rec"]}`), viaTailnet, "", 200},
		{"another site's page", ann, viaTailnet, "Origin: https://example.com\r\n", 403},
		{"a sandboxed page", ann, viaTailnet, "Origin: null\r\nContent-Type: text/plain\r\n", 403},
		{"a report that a page asked for", ann, viaTailnet, "Origin: https://example.com\r\nContent-Type: application/csp-report\r\n", 403},
		{"an image on another site", ann, viaTailnet, "Sec-Fetch-Site: cross-site\r\n", 403},
		{"an image on another app of the tailnet", ann, viaTailnet, "Sec-Fetch-Site: same-site\r\n", 403},
		{"the address bar", ann, viaTailnet, "Sec-Fetch-Site: none\r\n", 200},
		{"a desktop app", ann, viaTailnet, "Origin: http://localhost:4466\r\n", 200},
		{"its own page", ann, viaTailnet, "Origin: https://" + fqdn + "\r\n", 200},
	} {
		r := newRig(t)
		r.who.Store(&c.who)
		r.routeToKubeAPI(exposure.KubeAPI{Impersonate: true, Token: ownToken})
		if code, _ := r.dial(c.by).get(fqdn, "/api", c.headers); code != c.want {
			t.Errorf("%s: %d, want %d", c.name, code, c.want)
		}
	}
}

func TestAVIPHasTheGrantsOfItsNodeToo(t *testing.T) {
	t.Parallel()
	node := netip.MustParseAddr("100.64.0.1")
	for atNode, want := range map[string]string{`{"impersonate":{"groups":["ops"]}}`: "dev,ops", `{"enforceRecorder":true}`: "refused"} {
		r := newRig(t, func(opts *Options) {
			opts.Identify = func(_, dialled netip.Addr, _ []string) (exposure.Identity, bool) {
				if dialled == node {
					return exposure.Identity{Login: "ann@example.com", Caps: grant(atNode)}, true
				}
				return exposure.Identity{Login: "ann@example.com", Caps: grant(`{"impersonate":{"groups":["dev"]}}`)}, true
			}
		})
		r.routeToKubeAPI(exposure.KubeAPI{Impersonate: true})
		plan := *r.table.Load().plan
		plan.Addrs = append([]netip.Addr{node}, plan.Addrs...)
		r.Apply(&plan)
		_, got := r.dial(viaTailnet).get(fqdn, "/api", "")
		if groups := cmp.Or(strings.Join(got.Header["Impersonate-Group"], ","), "refused"); groups != want {
			t.Errorf("with %s at the node: %s, want %s", atNode, groups, want)
		}
	}
}
