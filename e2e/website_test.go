//go:build linux

package e2e

import (
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	manifestDir = "/manifests"
	grpcPort    = 9090
	// longLife is a certificate's lifetime that no test sees a renewal in.
	longLife = 24 * time.Hour
)

// webSite is a site whose backend runs a webApp.
type webSite struct {
	*site
	app *webApp
	// fqdn is the node's name, and plain and secure are its URLs.
	fqdn, plain, secure string
	// roots is what the client trusts.
	roots *x509.CertPool
}

func newWebSite(t *testing.T, opts tailnet.Options) *webSite {
	t.Helper()
	return newWebSiteOn(t, lab.Userspace, opts)
}

func newWebSiteOn(t *testing.T, e lab.Engine, opts tailnet.Options) *webSite {
	t.Helper()
	s := newSiteOn(t, e, opts)
	fqdn := s.pod.Name + "." + tailnet.Domain
	return &webSite{
		site: s, app: serveWebApp(t, s.backend),
		fqdn: fqdn, plain: "http://" + fqdn, secure: "https://" + fqdn, roots: x509.NewCertPool(),
	}
}

func (s *webSite) usePebble(t *testing.T, lifetime time.Duration) *lab.Pebble {
	t.Helper()
	pebble := s.Pebble(t, lifetime)
	pebble.Serve(t, s.pod)
	s.roots = pebble.Roots
	return pebble
}

// toApp is the value of an --http or --https flag.
func (s *webSite) toApp(port uint16) string {
	return fmt.Sprintf("%d=http://%s", port, at(s.backend.IPv4, appPort))
}

// dialer leads every name to the appliance, as the tailnet's DNS would.
func (s *webSite) dialer(a *lab.Appliance) dialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		_, port, err := net.SplitHostPort(addr)
		if err != nil {
			return nil, err
		}
		return s.client.DialContext(ctx, network, net.JoinHostPort(a.Node4.String(), port))
	}
}

func (s *webSite) browser(t *testing.T, a *lab.Appliance, proto string) *browser {
	return newBrowser(t, s.dialer(a), s.roots, proto)
}

// write replaces the manifests at one stroke with docs and the Service "app".
// In them, NODE is the node's short name and BACKEND the backend's address.
func (s *webSite) write(t *testing.T, docs ...string) {
	t.Helper()
	text := strings.Join(append(docs, fmt.Sprintf(`
apiVersion: v1
kind: Service
metadata: {name: app}
spec:
  clusterIP: BACKEND
  ports: [{name: http, port: %d}, {name: grpc, port: %d}]
`, appPort, grpcPort)), "\n---\n")
	s.pod.WriteFile(t, "/next", strings.NewReplacer("NODE", s.pod.Name, "BACKEND", s.backend.IPv4.String()).Replace(text))
	lab.Must(t, "make the directory", os.MkdirAll(s.pod.Path(manifestDir), 0o755))
	lab.Must(t, "replace the manifests", os.Rename(s.pod.Path("/next"), s.pod.Path(manifestDir+"/all.yaml")))
}

// serve runs the appliance on docs.
func (s *webSite) serve(t *testing.T, docs ...string) *lab.Appliance {
	t.Helper()
	s.write(t, docs...)
	return s.run(t, "-f", manifestDir)
}

// ingress is an Ingress that leads prefixes of one host to the Service "app".
type ingress struct {
	name string
	// annotations and tls are the insides of a YAML map and of a list.
	annotations, tls string
	host             string
	// paths go to the webApp, and grpcPaths to grpcPort.
	paths, grpcPaths []string
}

// nodeTLS asks for the tailnet's certificate.
const nodeTLS = "{hosts: [NODE]}"

func (in ingress) yaml() string {
	var paths []string
	add := func(port string, prefixes []string) {
		for _, prefix := range prefixes {
			paths = append(paths, fmt.Sprintf("{path: %s, pathType: Prefix, backend: {service: {name: app, port: {name: %s}}}}", prefix, port))
		}
	}
	add("http", in.paths)
	add("grpc", in.grpcPaths)
	return fmt.Sprintf(`
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: %s, annotations: {%s}}
spec:
  ingressClassName: tailscale
  tls: [%s]
  rules: [{host: %q, http: {paths: [%s]}}]
`, in.name, in.annotations, in.tls, in.host, strings.Join(paths, ", "))
}

// waitSettled waits until no Problem is left, and so no certificate is pending.
func waitSettled(t *testing.T, a *lab.Appliance) {
	t.Helper()
	a.WaitStatus(t, "no problems", func(st exposure.Status) bool { return len(st.Problems) == 0 })
}

func isPublished(st exposure.Status) bool {
	return slices.ContainsFunc(st.Exposures, func(e exposure.Exposure) bool { return len(e.Funnel) > 0 })
}
