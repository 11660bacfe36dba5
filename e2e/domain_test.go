//go:build linux

package e2e

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	shopHost      = "shop." + lab.DomainName
	shopURL       = "https://" + shopHost + "/"
	challengeName = "_acme-challenge." + lab.DomainName
)

// newDomainSite has a tailnet that certifies nothing, and a pod with --domain.
func newDomainSite(t *testing.T, lifetime time.Duration) (*webSite, *lab.Domain) {
	s := newWebSite(t, tailnet.Options{Configure: func(c *testcontrol.Server) { c.DNSConfig = nil }})
	d := s.Domain(t, lifetime)
	d.Serve(t, s.pod)
	s.roots = d.Roots
	return s, d
}

// domainApp is an Ingress for NAME.DOMAIN, with no Secret.
func domainApp(name string) string {
	host := name + "." + lab.DomainName
	return ingress{name: name, host: host, tls: "{hosts: [" + host + "]}", paths: []string{"/"}}.yaml()
}

// waitDomainFailure returns the Problem of --domain itself.
func waitDomainFailure(t *testing.T, a *lab.Appliance) exposure.Problem {
	t.Helper()
	isIt := func(p exposure.Problem) bool { return p.Reason == exposure.CertificateFailed && p.Field == "--domain" }
	status := a.WaitStatus(t, "a failure", func(s exposure.Status) bool { return slices.ContainsFunc(s.Problems, isIt) })
	return status.Problems[slices.IndexFunc(status.Problems, isIt)]
}

func TestDomainIsCertifiedOnceAndKept(t *testing.T) {
	s, d := newDomainSite(t, longLife)
	lab.Must(t, "delegate the challenge", d.Add(challengeName+". CNAME proof."+lab.DomainName+"."))
	a := s.run(t, "--https", s.toApp(443))
	waitSettled(t, a)
	b := s.browser(t, a, http1)
	b.get(t, "https://"+lab.DomainName+"/", http.StatusOK)
	first := ownHost{url: shopURL, leaf: b.leaf(t, shopURL)}
	if left := d.Values(t, "proof."+lab.DomainName, "TXT"); len(left) > 0 {
		t.Errorf("the challenges %v are left", left)
	}

	a.Stop(t)
	a = s.run(t, "--https", s.toApp(443))
	lab.Must(t, "serve the stored certificate", first.checkServed(t, s.browser(t, a, http1)))
	waitSettled(t, a)
	lab.Must(t, "order once", checkOrders(d.Pebble, 1))
}

func TestDomainOfASidecarIsRenewedLive(t *testing.T) {
	s, d := newDomainSite(t, 20*time.Second)
	s.pod.WriteFile(t, "/serve.json", fmt.Sprintf(`{"TCP": {"443": {"HTTPS": true}},
"Web": {"%s:443": {"Handlers": {"/": {"Proxy": "http://%s"}}}}}`, shopHost, at(s.backend.IPv4, appPort)))
	a := s.Sidecar(t, s.pod, "TS_SERVE_CONFIG=/serve.json", "TSAPPLIANCE_ARGS=--domain "+lab.DomainName+" --acme-directory "+d.Directory())
	s.client.Reach(t, a)
	b := s.browser(t, a, http1)
	b.waitGet(t, shopURL, http.StatusOK)
	first := ownHost{url: shopURL, leaf: b.leaf(t, shopURL)}
	lab.WaitFor(t, "the renewal", func() error {
		if first.checkServed(t, b) == nil { // it ends the test if a handshake fails
			return fmt.Errorf("it still expires at %v", first.leaf.NotAfter)
		}
		return nil
	})
	if accounts := d.Accounts(); accounts != 1 {
		t.Errorf("there are %d accounts, want 1", accounts)
	}
}

func TestDomainWithAWrongSecretFailsAlone(t *testing.T) {
	s, d := newDomainSite(t, longLife)
	wrong, right := base64.StdEncoding.EncodeToString(lab.Random(32)), s.pod.Env
	s.pod.Env = append(slices.Clone(right), "RFC2136_TSIG_SECRET="+wrong)
	s.pod.Flags = append(s.pod.Flags, "--log-level=debug", "--dns-records")
	a := s.serve(t, domainApp("shop"), ingress{name: "plain", host: "plain.example.org", paths: []string{"/"}}.yaml())
	failure := waitDomainFailure(t, a)
	if !strings.Contains(failure.Message, "BADSIG") || !strings.Contains(failure.Cure, "RFC2136_TSIG_") || failure.Warning {
		t.Errorf("the problem is %v", failure)
	}
	a.WaitProblem(t, exposure.RecordNotWritten)
	a.WaitStatus(t, "the Ingress to blame --domain", func(st exposure.Status) bool {
		return slices.ContainsFunc(st.Problems, func(p exposure.Problem) bool {
			return p.Reason == exposure.CertificateFailed && p.Object == "ingress/default/shop"
		}) && !slices.ContainsFunc(st.Problems, func(p exposure.Problem) bool { return p.Reason == exposure.CertificateMissing })
	})
	s.browser(t, a, http1).get(t, "http://plain.example.org/", http.StatusOK)
	_, status := a.GetAdmin(t, "/status")
	_, metrics := a.GetAdmin(t, "/metrics")
	if strings.Contains(status+metrics+a.Stderr.String()+a.Stdout.String(), wrong) {
		t.Error("the secret is shown")
	}

	a.Kill(t)
	a = s.run(t, "-f", manifestDir)
	if again := waitDomainFailure(t, a); again != failure {
		t.Errorf("after a crash the problem is %v, want %v", again, failure)
	}
	lab.Must(t, "keep the back-off", checkOrders(d.Pebble, 1))

	a.Stop(t)
	s.pod.Env = right
	a = s.run(t, "-f", manifestDir)
	s.browser(t, a, http1).waitGet(t, shopURL, http.StatusOK)
}

func TestDomainObeysARateLimitAcrossRestarts(t *testing.T) {
	s, d := newDomainSite(t, longLife)
	d.LimitOrders(time.Hour)
	a := s.pod.Run(t, "--http", s.toApp(80))
	failure := waitDomainFailure(t, a)
	if !strings.Contains(failure.Message, "429") || !strings.HasPrefix(failure.Cure, "wait") {
		t.Errorf("the problem is %v", failure)
	}
	a.Kill(t)
	a = s.run(t, "--http", s.toApp(80), "--acme-email", "ann@example.com")
	if again := waitDomainFailure(t, a); again != failure || d.Refused() != 1 {
		t.Errorf("after a restart with other settings, %d orders have been refused and the problem is %v", d.Refused(), again)
	}
}

func TestDomainThroughAProgram(t *testing.T) {
	s, d := newDomainSite(t, longLife)
	var mu sync.Mutex
	var calls []string
	api := &httptest.Server{Listener: s.pod.ListenTCP(t, 8053), Config: &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		change := map[string]func(string) error{"present": d.Add, "cleanup": d.Remove}[r.FormValue("verb")]
		calls = append(calls, r.FormValue("verb")+" "+r.FormValue("name"))
		if err := change(r.FormValue("name") + " TXT " + r.FormValue("value")); err != nil {
			t.Error(err)
		}
	})}}
	api.Start()
	t.Cleanup(api.Close)
	s.pod.WriteFile(t, "/hook", "#!/usr/bin/sh\n/usr/bin/env >"+lab.StateDir+"/env\necho $OWN_TOKEN\n"+
		`exec /usr/bin/curl -sf "http://127.0.0.1:8053/?verb=$1&name=$2&value=$3"`+"\n")
	lab.Must(t, "let the program run", os.Chmod(s.pod.Path("/hook"), 0o755))
	s.pod.Shell(t, "true").WantExit(t, 0) // the machine's programs stay
	s.pod.Env = append(s.pod.Env, "RFC2136_NAMESERVER=", "EXEC_PATH=/hook", "EXEC_SEQUENCE_INTERVAL=1",
		"OWN_TOKEN=for-the-program", "TS_AUTHKEY=for-the-tailnet")

	a := s.run(t, "--https", s.toApp(443), "--acme-resolver", d.Addr.String())
	s.browser(t, a, http1).get(t, shopURL, http.StatusOK)
	mu.Lock()
	defer mu.Unlock()
	round := []string{"present " + challengeName + ".", "cleanup " + challengeName + "."}
	if want := slices.Concat(round, round); !slices.Equal(calls, want) {
		t.Errorf("the calls are %q, want %q", calls, want)
	}
	env, err := os.ReadFile(s.pod.Path(lab.StateDir + "/env"))
	lab.Must(t, "read the program's environment", err)
	if text := string(env); !strings.Contains(text, "for-the-program") || strings.Contains(text, "for-the-tailnet") {
		t.Errorf("the program's environment is:\n%s", text)
	}
	if strings.Contains(a.Stderr.String()+a.Stdout.String(), "for-the-program") {
		t.Error("what the program prints is logged")
	}
}
