//go:build linux

package kube

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// apiProxy is the chart's proxy, with the tailnet's certificate.
type apiProxy struct {
	*site
	*lab.Appliance
	pebble *lab.Pebble
}

func newAPIProxy(t *testing.T, mode string) *apiProxy {
	v := values{KubeAPIProxy: apiProxyValues{Mode: mode}}
	p := &apiProxy{site: newSiteWith(t, sharedCluster, tailnet.Options{}, v)}
	pod := p.chartPod(t, p.install(t, v)["StatefulSet"], 0)
	p.pebble = p.Pebble(t, 24*time.Hour)
	p.pebble.Serve(t, pod)
	p.Appliance = p.reach(t, pod.Start(t, "--hostname=kube"))
	return p
}

// whoAmI returns the user and the groups that the API server sees, or the refusal.
func (p *apiProxy) whoAmI(t *testing.T, from *lab.Client, token string) string {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://"+at(p.Node4, 443).String()+"/apis/authentication.k8s.io/v1/selfsubjectreviews",
		strings.NewReader(`{"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}`))
	lab.Must(t, "make a request", err)
	req.Header.Set("Content-Type", "application/json")
	if token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	body, err := bodyOf(&http.Client{Timeout: lab.Patience, Transport: &http.Transport{
		DialContext: from.DialContext, DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: p.pebble.Roots, ServerName: "kube." + tailnet.Domain},
	}}, req)
	var review authenticationv1.SelfSubjectReview
	if json.Unmarshal([]byte(body), &review) != nil {
		return fmt.Sprint(err)
	}
	return fmt.Sprint(review.Status.UserInfo.Username, " ", review.Status.UserInfo.Groups)
}

func (p *apiProxy) waitToBe(t *testing.T, from *lab.Client, token, want string) {
	t.Helper()
	lab.WaitFor(t, want, func() error {
		if got := p.whoAmI(t, from, token); !strings.Contains(got, want) {
			return fmt.Errorf("the answer is %s", got)
		}
		return nil
	})
}

func (p *apiProxy) grantAll(rule string) {
	p.Tailnet.Control.SetGlobalAppCaps(tailcfg.PeerCapMap{tailcfg.PeerCapabilityKubernetes: {tailcfg.RawMessage(rule)}})
}

func TestTheAPIProxyActsAsItsCaller(t *testing.T) {
	p := newAPIProxy(t, "auth")
	user, robot := p.client, p.Client(t, "--advertise-tags=tag:ci")
	robot.Reach(t, p.Appliance)
	login := fmt.Sprintf("user-%d@fake-control.example.net", p.Tailnet.Node(user.Name).User)
	robotName := robot.Name + "." + tailnet.Domain
	ownToken := p.token(t, release)
	p.waitToBe(t, user, ownToken, login+" [system:authenticated]")
	p.waitToBe(t, robot, "", robotName+" [tag:ci system:authenticated]")

	p.grantAll(`{"impersonate": {"groups": ["dev", "ops"]}}`)
	p.waitToBe(t, user, "", login+" [dev ops system:authenticated]")
	p.waitToBe(t, robot, "", robotName+" [dev ops system:authenticated]")

	const tokenFile = "/var/run/secrets/kubernetes.io/serviceaccount/token"
	p.WriteFile(t, tokenFile, "expired")
	p.waitToBe(t, user, "", "401 Unauthorized")
	p.WriteFile(t, tokenFile, ownToken)
	p.waitToBe(t, user, "", login)

	p.grantAll(`{"impersonate": {"groups": "dev"}}`)
	p.waitToBe(t, user, "", "cannot be read")
	p.grantAll(`{"recorder": ["tag:recorder"], "enforceRecorder": true}`)
	p.waitToBe(t, user, "", "records no sessions")

	asItself := p.asked(t, func(r request) bool {
		return r.ObjectRef.Resource == "selfsubjectreviews" && r.ImpersonatedUser.Username == ""
	})
	_, status := p.GetAdmin(t, "/status")
	if len(asItself) > 0 || strings.Contains(status+p.Stderr.String(), ownToken) {
		t.Errorf("the token is in the log or the status, or these ran as the proxy: %v", asItself)
	}
}

func TestTheAPIProxyWithoutAuthAddsNothing(t *testing.T) {
	p := newAPIProxy(t, "noauth")
	p.apply(t, "{apiVersion: v1, kind: ServiceAccount, metadata: {name: robot}}")
	p.waitToBe(t, p.client, p.token(t, "robot"), p.user("robot"))
	p.waitToBe(t, p.client, "", "system:anonymous")
}
