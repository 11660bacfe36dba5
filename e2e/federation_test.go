//go:build linux

package e2e

import (
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

func jwtOf(subject string) string {
	part := base64.RawURLEncoding.EncodeToString
	claims := fmt.Appendf(nil, `{"sub":%q,"exp":%d}`, subject, time.Now().Add(time.Hour).Unix())
	return part([]byte(`{"alg":"RS256"}`)) + "." + part(claims) + "." + part(lab.Random(32))
}

func TestManyNodesLogInWithOneExchangeOfAToken(t *testing.T) {
	s := newWebSite(t, tailnet.Options{})
	api, stranger, trusted := tsapi.New(s.Tailnet), jwtOf("stranger"), jwtOf("pod")
	api.Federate(func(jwt string) error {
		if jwt != trusted {
			return errors.New("its subject is another")
		}
		return nil
	})
	s.pod.Env = append(s.pod.Env, "TS_ID_TOKEN=file:/token", "TS_CLIENT_ID="+tsapi.ClientID+"?baseURL="+api.ServeWithControl(t, s.Hub(), "pod"))
	s.pod.WriteFile(t, "/token", stranger)
	s.write(t, app("wiki", ""), app("photos", ""), app("music", ""))
	a := s.startNodes(t)
	refusal := a.WaitProblem(t, exposure.LoginFailed)
	lab.Must(t, "the refusal", contains(refusal.Message, "its subject is another"))

	s.pod.WriteFile(t, "/token", trusted+"\n")
	s.waitApps(t, a.WaitNodes(t, "wiki", "photos", "music"))
	exchanges := len(api.Requests(tsapi.Request.IsExchange))
	s.write(t, app("wiki", ""), app("later", ""))
	s.waitApps(t, a.WaitNodes(t, "wiki", "later"))
	if now := len(api.Requests(tsapi.Request.IsExchange)); now != exchanges {
		t.Errorf("a later node took %d more exchanges", now-exchanges)
	}
	for _, jwt := range []string{stranger, trusted} {
		if signature := jwt[strings.LastIndex(jwt, "."):]; strings.Contains(a.Stderr.String()+refusal.String(), signature) {
			t.Error("a token is in the log or the status")
		}
	}
}
