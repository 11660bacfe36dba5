package box

import (
	"path/filepath"
	"strings"
	"testing"
)

// GatewayCRDs returns the directory of the Gateway API's standard CRDs, at the version that the product links.
func GatewayCRDs(t testing.TB) string {
	t.Helper()
	dir := runGo(t, ".", "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/gateway-api")
	return filepath.Join(strings.TrimSpace(string(dir)), "config/crd/standard")
}
