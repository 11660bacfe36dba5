//go:build linux

package kube

import (
	"fmt"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const connectorCreated = "ConnectorCreated"

// roles is the part of a Connector's status that follows from its spec.
type roles struct {
	DNAT         string `json:"dnat"`
	SubnetRoutes string `json:"subnetRoutes"`
	IsExitNode   bool   `json:"isExitNode"`
}

type connectorStatus struct {
	roles
	Hostname   string             `json:"hostname"`
	TailnetIPs []string           `json:"tailnetIPs"`
	Conditions []metav1.Condition `json:"conditions"`
}

type connectorObject struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
	Status   connectorStatus   `json:"status"`
}

// waitConnector waits until ConnectorReady gives reason for the current generation.
func (s scope) waitConnector(t *testing.T, r schema.GroupVersionResource, name, reason string) (status connectorStatus) {
	t.Helper()
	lab.WaitFor(t, "connector/"+name+" to say "+reason, func() error {
		o := get[connectorObject](t, s, r, name)
		status = o.Status
		c := meta.FindStatusCondition(status.Conditions, "ConnectorReady")
		if c == nil || c.Reason != reason || c.ObservedGeneration != o.Metadata.Generation || (c.Status == metav1.ConditionTrue) != (reason == connectorCreated) {
			return fmt.Errorf("at generation %d its status is %+v", o.Metadata.Generation, status)
		}
		return nil
	})
	return status
}

func waitGauges(t *testing.T, a *lab.Appliance, routers, exits, dnats float64) {
	t.Helper()
	a.WaitMetric(t, routers, "tsappliance_subnet_routers")
	a.WaitMetric(t, exits, "tsappliance_exit_nodes")
	a.WaitMetric(t, dnats, "tsappliance_dnats")
}

func TestConnectorSchema(t *testing.T) {
	t.Parallel()
	s := scope{sharedCluster(t), metav1.NamespaceDefault}
	const router = "subnetRouter: {advertiseRoutes: [10.0.0.0/24]}"
	for spec, valid := range map[string]bool{
		"dnat: [10.0.0.1]":          true,
		`dnat: ["fd00::1"]`:         true,
		"dnat: [db.example.com]":    true,
		"exitNode: true":            true,
		router:                      true,
		router + ", exitNode: true": true,
		`subnetRouter: {advertiseRoutes: ["fd00::/64"]}`:           true,
		`exitNode: true, hostname: gate-1, tags: ["tag:k8s-prod"]`: true,

		"":                                    false,
		"hostname: idle":                      false,
		"exitNode: false":                     false,
		"dnat: []":                            false,
		"dnat: [10.0.0.1, 10.0.0.2]":          false,
		"dnat: [10.0.0.1], exitNode: true":    false,
		"dnat: [10.0.0.1], " + router:         false,
		"subnetRouter: {}":                    false,
		"subnetRouter: {advertiseRoutes: []}": false,
		"subnetRouter: {advertiseRoutes: [10.0.0.1]}":    false,
		"subnetRouter: {advertiseRoutes: [10.0.0.0/33]}": false,
		"subnetRouter: {advertiseRoutes: [office]}":      false,
		"exitNode: true, tags: [k8s]":                    false,
		`exitNode: true, tags: ["tag:"]`:                 false,
		"exitNode: true, hostname: Not_A_Label":          false,
	} {
		_, err := s.resource(connectors).Create(t.Context(), parse(t, connector("c", spec))[0], metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if valid && err != nil || !valid && !apierrors.IsInvalid(err) {
			t.Errorf("spec {%s}: %v; want valid to be %t", spec, err, valid)
		}
	}
}

func TestConnectorChangesRoleLive(t *testing.T) {
	s := newSite(t, watching("connector/gate"))
	one, two := s.backend, s.Backend(t)
	serveName(t, one, at(one.IPv4, 8080), "one")
	serveName(t, two, at(two.IPv4, 8080), "two")
	become := func(spec string, want roles) connectorStatus {
		t.Helper()
		s.apply(t, connector("gate", `hostname: gate, tags: ["tag:gate"], `+spec))
		status := s.waitConnector(t, connectors, "gate", connectorCreated)
		lab.Must(t, "the status for "+spec, differs(status.roles, want))
		return status
	}
	dnat := func(h *lab.Host) (string, roles) {
		return "dnat: [" + h.IPv4.String() + "]", roles{DNAT: h.IPv4.String()}
	}
	spec, want := dnat(one)
	s.apply(t, connector("gate", `hostname: gate, tags: ["tag:gate"], `+spec))
	a := s.run(t)

	status := become(spec, want)
	lab.Must(t, "the hostname", differs(status.Hostname, "gate."+tailnet.Domain))
	lab.Must(t, "the addresses", differs(status.TailnetIPs, []string{a.Node4.String(), a.Node6.String()}))
	lab.Must(t, "the node's tags", differs(s.Tailnet.Node("gate").Tags, []string{"tag:gate"}))
	s.call(a.Node4, 8080).want(t, "one")
	a.WaitMetric(t, 1, "tsappliance_resources", "kind=connector")
	waitGauges(t, a, 0, 0, 1)

	become(dnat(two))
	s.call(a.Node4, 8080).want(t, "two")

	become("subnetRouter: {advertiseRoutes: ["+lab.LAN.String()+"]}", roles{SubnetRoutes: lab.LAN.String()})
	s.call(one.IPv4, 8080).wait(t, "one")
	s.call(a.Node4, 8080).wantNoAnswer(t)
	waitGauges(t, a, 1, 0, 0)

	become("exitNode: true", roles{IsExitNode: true})
	s.call(one.IPv4, 8080).wantNoAnswer(t)
	waitGauges(t, a, 0, 1, 0)

	become(dnat(one))
	s.call(a.Node4, 8080).want(t, "one")
	waitGauges(t, a, 0, 0, 1)

	s.delete(t, connectors, "gate")
	a.WaitMetric(t, 0, "tsappliance_resources", "kind=connector")
	waitGauges(t, a, 0, 0, 0)
	s.call(a.Node4, 8080).waitNoAnswer(t)
}

func TestConnectorReportsAnUnapprovedRoute(t *testing.T) {
	s := newSiteWith(t, sharedCluster, tailnet.Options{Configure: withoutHTTPS}, watching("connector"))
	serveName(t, s.backend, at(s.backend.IPv4, 8080), "backend")
	s.apply(t, connector("lan", "hostname: lan, subnetRouter: {advertiseRoutes: ["+lab.LAN.String()+"]}"))
	s.run(t)
	s.waitConnector(t, connectors, "lan", string(exposure.RouteNotApproved))
	wantText(t, "the Event's message", s.waitEvent(t, "lan", exposure.RouteNotApproved).Message, lab.LAN.String())

	s.Tailnet.Approve(s.Tailnet.Node("lan"), lab.LAN)
	s.waitConnector(t, connectors, "lan", connectorCreated)
	s.call(s.backend.IPv4, 8080).wait(t, "backend")

	s.Tailnet.Approve(s.Tailnet.Node("lan"))
	s.waitConnector(t, connectors, "lan", string(exposure.RouteNotApproved))
}

// operatorCRD is as much of the operator's CRD as the appliance depends on.
const operatorCRD = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: connectors.tailscale.com}
spec:
  group: tailscale.com
  scope: Cluster
  names: {kind: Connector, plural: connectors}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {status: {}}
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
          status:
            type: object
            properties:
              subnetRoutes: {type: string}
              isExitNode: {type: boolean}
              hostname: {type: string}
              tailnetIPs: {type: array, items: {type: string}}
              conditions: {type: array, items: {type: object, x-kubernetes-preserve-unknown-fields: true}}`

func TestOperatorsConnectorIsRead(t *testing.T) {
	s := newSite(t, watching("connector.tailscale.com/office"))
	serveName(t, s.backend, at(s.backend.IPv4, 8080), "backend")
	s.installCRD(t, operatorCRD, "v1alpha1")
	put := func(spec string) {
		t.Helper()
		s.global().apply(t, "{apiVersion: tailscale.com/v1alpha1, kind: Connector, metadata: {name: office}, spec: {"+spec+"}}")
	}
	put("subnetRouter: {advertiseRoutes: [" + lab.LAN.String() + "]}")
	a := s.run(t)
	s.call(s.backend.IPv4, 8080).wait(t, "backend")
	status := s.global().waitConnector(t, operatorConnectors, "office", connectorCreated)
	lab.Must(t, "the status", differs(status.roles, roles{SubnetRoutes: lab.LAN.String()}))
	lab.Must(t, "the hostname", differs(status.Hostname, fqdnOf(t, a)))

	put("appConnector: {}")
	status = s.global().waitConnector(t, operatorConnectors, "office", string(exposure.ConnectorInvalid))
	lab.Must(t, "the status of an invalid Connector", differs(status.roles, roles{}))
	s.call(s.backend.IPv4, 8080).wantNoAnswer(t)
}
