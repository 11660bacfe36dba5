// Package conformance is the Gateway API's own suite, in a module apart since it needs
// controller-runtime. e2e/cluster builds it, and runs it in a cluster.
package conformance

import (
	"testing"

	"sigs.k8s.io/gateway-api/conformance"
)

func TestConformance(t *testing.T) { conformance.RunConformance(t) }
