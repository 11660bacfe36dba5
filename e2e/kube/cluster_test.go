//go:build linux

package kube

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var (
	// apiAddr is the API server's address on its own host, and on every pod.
	apiAddr    = netip.MustParseAddrPort("127.0.0.1:6443")
	clusterIPs = netip.MustParsePrefix("10.96.0.0/20")
)

const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- {level: Metadata, userGroups: ["system:serviceaccounts"]}
`

// cluster is etcd and kube-apiserver on a host with nothing but loopback.
type cluster struct {
	host *lab.Host
	dir  string
	ca   *pki.Authority
	// admin and http may do anything.
	admin *dynamic.DynamicClient
	http  *http.Client

	etcd, server *daemon
}

// newCluster starts nothing. The caller closes it.
func newCluster(t *testing.T, host *lab.Host) *cluster {
	t.Helper()
	ca, err := pki.NewAuthority("cluster")
	lab.Must(t, "make an authority", err)
	cert, err := ca.Issue(time.Now().AddDate(0, 0, 1), apiAddr.Addr().String())
	lab.Must(t, "issue a certificate", err)
	token := rand.Text()
	config := &rest.Config{
		Host: "https://" + apiAddr.String(), BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAData: ca.PEM()},
		Dial: host.DialContext, QPS: -1, Timeout: lab.Patience, WarningHandler: rest.NoWarnings{},
	}
	c := &cluster{host: host, ca: ca}
	c.http, err = rest.HTTPClientFor(config)
	lab.Must(t, "make a client", err)
	c.admin, err = dynamic.NewForConfigAndClient(config, c.http)
	lab.Must(t, "make a client", err)

	c.dir, err = os.MkdirTemp("", "kube")
	lab.Must(t, "make a directory", err)
	for name, content := range map[string][]byte{
		"tls.crt": cert.CertPEM, "tls.key": cert.KeyPEM,
		"tokens.csv": []byte(token + ",admin,admin,system:masters\n"), "audit.yaml": []byte(auditPolicy),
	} {
		lab.Must(t, "write "+name, os.WriteFile(filepath.Join(c.dir, name), content, 0o600))
	}
	return c
}

// start also installs the chart's CRDs.
func (c *cluster) start(t *testing.T) {
	t.Helper()
	box.KubeProgram(t, "helm")
	c.etcd = startDaemon(t, c.host, c.dir, box.KubeProgram(t, "etcd"), "--data-dir=etcd", "--unsafe-no-fsync",
		"--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379",
		"--listen-peer-urls=http://127.0.0.1:2380")
	c.startServer(t)
	files, err := filepath.Glob(filepath.Join(chartDir, "crds/*.yaml"))
	lab.Must(t, "list the CRDs", err)
	for _, file := range files {
		text, err := os.ReadFile(file)
		lab.Must(t, "read a CRD", err)
		c.installCRD(t, string(text), "v1alpha1")
	}
}

func (c *cluster) startServer(t *testing.T) {
	t.Helper()
	c.server = startDaemon(t, c.host, c.dir, box.KubeProgram(t, "kube-apiserver"),
		"--etcd-servers=http://127.0.0.1:2379", "--bind-address="+apiAddr.Addr().String(), fmt.Sprint("--secure-port=", apiAddr.Port()),
		"--advertise-address="+apiAddr.Addr().String(), "--endpoint-reconciler-type=none",
		"--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc", "--service-account-key-file=tls.crt", "--service-account-signing-key-file=tls.key",
		"--service-cluster-ip-range="+clusterIPs.String(), "--audit-policy-file=audit.yaml", "--audit-log-path=audit.log",
		"--enable-priority-and-fairness=false", "--allow-privileged")
	// It takes seconds of CPU, so on a busy machine lab.Patience is not enough.
	for deadline := time.Now().Add(4 * lab.Patience); ; time.Sleep(100 * time.Millisecond) {
		c.etcd.wantRunning(t)
		c.server.wantRunning(t)
		err := c.ready(t.Context())
		if err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("the API server is not ready: %v", err)
		}
	}
}

func (c *cluster) ready(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+apiAddr.String()+"/readyz", nil)
	if err != nil {
		return err
	}
	_, err = bodyOf(c.http, req)
	return err
}

func (c *cluster) close() {
	c.server.kill()
	c.etcd.kill()
	if err := os.RemoveAll(c.dir); err != nil {
		log.Print(err)
	}
}

// request is an entry of the audit log.
type request struct {
	Verb, RequestURI string
	User             struct{ Username string }
	ImpersonatedUser struct{ Username string }
	ObjectRef        struct{ Resource, Subresource, Name string }
	ResponseStatus   struct{ Code int }
}

func (r request) String() string {
	return fmt.Sprint(r.Verb, " ", r.RequestURI, ": ", r.ResponseStatus.Code)
}

func (r request) isWrite() bool { return !slices.Contains([]string{"get", "list", "watch"}, r.Verb) }

// requests returns what a user has asked so far, oldest first, if keep accepts it.
func (c *cluster) requests(t *testing.T, user string, keep func(request) bool) (kept []request) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(c.dir, "audit.log"))
	lab.Must(t, "read the audit log", err)
	for line := range strings.Lines(string(text)) {
		if !strings.HasSuffix(line, "\n") || !strings.Contains(line, user) {
			continue // half written, or not worth decoding
		}
		var r request
		lab.Must(t, "decode the audit log", json.Unmarshal([]byte(line), &r))
		if r.User.Username == user && keep(r) {
			kept = append(kept, r)
		}
	}
	return kept
}
