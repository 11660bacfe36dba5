package box

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// inModule returns the path of a file of a module, at the version that the product links.
func inModule(t testing.TB, module, name string) string {
	t.Helper()
	return filepath.Join(strings.TrimSpace(string(runGo(t, ".", "list", "-m", "-f", "{{.Dir}}", module))), name)
}

// GatewayCRDs returns the directory of the Gateway API's standard CRDs.
func GatewayCRDs(t testing.TB) string {
	t.Helper()
	return inModule(t, "sigs.k8s.io/gateway-api", "config/crd/standard")
}

// OperatorManifests returns the YAML that installs the Tailscale operator.
func OperatorManifests(t testing.TB) string {
	t.Helper()
	text, err := os.ReadFile(inModule(t, "tailscale.com", "cmd/k8s-operator/deploy/manifests/operator.yaml"))
	lab.Must(t, "read the operator's manifests", err)
	return string(text)
}
