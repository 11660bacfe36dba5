package cluster

import (
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
)

// testExamples has the API server judge the plain manifests. PodSecurity only
// warns about a workload's template, so a warning counts as an error.
func testExamples(t *testing.T, c *cluster) {
	c.kubectl(t, "apply", "--server-side", "--filename="+box.GatewayCRDs(t))
	c.awaitKubectl(t, "wait", "--for=condition=Established", "crd", "--all")
	c.kubectl(t, "apply", "--dry-run=server", "--warnings-as-errors", "--filename="+abs(t, root+"/deploy/examples"))
}

func testConnectorRules(t *testing.T, c *cluster) {
	for spec, refusal := range map[string]string{
		`{dnat: [10.0.0.7], hostname: db, tags: ["tag:k8s"]}`: "",
		`{dnat: ["fd00::7"], exitNode: false}`:                "",
		`{dnat: [db.shop.svc]}`:                               "",
		`{exitNode: true, subnetRouter: {advertiseRoutes: [10.0.0.0/24, "fd7a:115c:a1e0:b1a:0:7:a01:100/120"]}}`: "",

		`{exitNode: false}`:            "needs a role",
		`{dnat: []}`:                   "at least 1",
		`{dnat: [a, b]}`:               "at most 1",
		`{dnat: [10.0.0.256]}`:         "IP address or a DNS name",
		`{dnat: ["db:5432"]}`:          "IP address or a DNS name",
		`{dnat: [db], exitNode: true}`: "dnat excludes",
		`{dnat: [db], subnetRouter: {advertiseRoutes: [10.0.0.0/8]}}`: "dnat excludes",
		`{subnetRouter: {advertiseRoutes: [10.0.0.0]}}`:               "must be a CIDR",
		`{subnetRouter: {advertiseRoutes: [10.0.0.1/24]}}`:            "no host bits",
		`{subnetRouter: {advertiseRoutes: ["::/0"]}}`:                 "set exitNode",
		`{exitNode: true, tags: [k8s]}`:                               "a tag is",
		`{exitNode: true, hostname: a.b}`:                             "spec.hostname",
	} {
		file := c.write(t, "connector.yaml", []byte("apiVersion: tsappliance.io/v1alpha1\nkind: Connector\nmetadata: {name: c}\nspec: "+spec))
		switch _, err := c.tryKubectl("create", "--dry-run=server", "--validate=false", "--filename="+file); {
		case refusal == "" && err != nil:
			t.Errorf("%s was refused: %v", spec, err)
		case refusal != "" && (err == nil || !strings.Contains(err.Error(), refusal)):
			t.Errorf("%s: error = %v, want %q in it", spec, err, refusal)
		}
	}
}
