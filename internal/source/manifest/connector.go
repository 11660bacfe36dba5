package manifest

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// Connector is the resource of both tailscale.com and tsappliance.io.
type Connector struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              ConnectorSpec   `json:"spec"`
	Status            ConnectorStatus `json:"status,omitzero"`
}

// ConnectorStatus is what is really served.
type ConnectorStatus struct {
	DNAT         string             `json:"dnat,omitempty"`
	SubnetRoutes string             `json:"subnetRoutes,omitempty"`
	IsExitNode   bool               `json:"isExitNode"`
	Hostname     string             `json:"hostname,omitempty"`
	TailnetIPs   []string           `json:"tailnetIPs,omitempty"`
	Conditions   []metav1.Condition `json:"conditions,omitempty"`
}

// ConnectorSpec has the operator's fields, and DNAT.
type ConnectorSpec struct {
	Hostname       string        `json:"hostname,omitempty"`
	HostnamePrefix string        `json:"hostnamePrefix,omitempty"`
	Tags           []string      `json:"tags,omitempty"`
	SubnetRouter   *SubnetRouter `json:"subnetRouter,omitempty"`
	ExitNode       bool          `json:"exitNode,omitempty"`
	DNAT           []string      `json:"dnat,omitempty"`

	AppConnector *AppConnector `json:"appConnector,omitempty"`
	ProxyClass   string        `json:"proxyClass,omitempty"`
	Replicas     int32         `json:"replicas,omitempty"`
	Tailnet      string        `json:"tailnet,omitempty"`
}

// SubnetRouter is the role of routing subnets.
type SubnetRouter struct {
	AdvertiseRoutes []string `json:"advertiseRoutes"`
}

// AppConnector is a role that is read only to be refused by name.
type AppConnector struct {
	Routes []string `json:"routes,omitempty"`
}

func (t *translator) connector(o *Object) {
	const reason = exposure.ConnectorInvalid
	c := o.Value.(*Connector)
	spec := c.Spec
	a := annotations{t, o, reason}
	if !t.sound(o) || !a.vetPlainObject() || !t.validRoles(o, spec) || !t.askForTags(o.origin("spec.tags"), reason, strings.Join(spec.Tags, ",")) {
		return
	}
	if spec.Hostname != "" {
		t.askForName(o.origin("spec.hostname"), reason, spec.Hostname)
	} else if spec.HostnamePrefix != "" {
		t.askForName(o.origin("spec.hostnamePrefix"), reason, spec.HostnamePrefix+"-0")
	}
	for _, key := range slices.Sorted(maps.Keys(c.Annotations)) {
		if isOurKey(key) && plainKey(key) != annotationVIP && plainKey(key) != annotationProxyGroup {
			t.warn(o.origin("metadata.annotations["+key+"]"), exposure.AnnotationIgnored, "this annotation has no effect on a Connector",
				"use the fields of its spec; of the annotations, it takes "+annotationVIP)
		}
	}
	t.suggestName(o.Name, "connector")
	if spec.Replicas > 1 || spec.ProxyClass != "" || spec.Tailnet != "" {
		t.warn(o.origin("spec"), exposure.AnnotationIgnored, "replicas, proxyClass and tailnet have no effect here",
			"set them on the appliance's own pod")
	}
	if len(spec.DNAT) == 1 {
		t.forwardAll(o.origin("spec.dnat[0]"), reason, spec.DNAT[0], "")
	}
	if spec.ExitNode {
		t.at.Routes = append(t.at.Routes, exposure.ExitRoutes(o.origin("spec.exitNode"))...)
	}
	if spec.SubnetRouter == nil {
		return
	}
	for i, text := range spec.SubnetRouter.AdvertiseRoutes {
		origin := o.origin(fmt.Sprintf("spec.subnetRouter.advertiseRoutes[%d]", i))
		if prefix, err := exposure.ParseRoute(strings.TrimSpace(text)); err != nil {
			t.add(exposure.ProblemFrom(origin, reason, err))
		} else {
			t.at.Routes = append(t.at.Routes, exposure.Route{Origin: origin, Prefix: prefix})
		}
	}
}

func (t *translator) validRoles(o *Object, spec ConnectorSpec) bool {
	var field, message, cure string
	switch routes := spec.SubnetRouter != nil || spec.ExitNode; {
	case spec.AppConnector != nil:
		field, message, cure = "spec.appConnector", "app connectors are not supported", "use subnetRouter, exitNode or dnat"
	case spec.DNAT != nil && len(spec.DNAT) != 1:
		field, message, cure = "spec.dnat", fmt.Sprintf("it has %d addresses", len(spec.DNAT)), "give exactly one address or DNS name"
	case spec.DNAT != nil && routes:
		field, message, cure = "spec.dnat", "dnat excludes subnetRouter and exitNode", "keep one or the other"
	case spec.DNAT == nil && !routes:
		field, message, cure = "spec", "the Connector has no role", "set subnetRouter, exitNode or dnat"
	case spec.SubnetRouter != nil && len(spec.SubnetRouter.AdvertiseRoutes) == 0:
		field, message, cure = "spec.subnetRouter.advertiseRoutes", "there is no route", "list at least one"
	default:
		return true
	}
	t.report(o.origin(field), exposure.ConnectorInvalid, message, cure)
	return false
}

var connectorReadiness = readiness{"ConnectorReady", "ConnectorCreated", "ConnectorCreating"}

func observeConnector(o *Subject) *Status {
	c := o.Value.(*Connector).Status
	return &Status{
		DNAT: c.DNAT, SubnetRoutes: c.SubnetRoutes, IsExitNode: &c.IsExitNode, Hostname: c.Hostname, TailnetIPs: c.TailnetIPs,
		Conditions: ownCondition(c.Conditions, connectorReadiness.kind),
	}
}

func renderConnector(o *Subject, s *Standing) *Status {
	status := &Status{IsExitNode: new(s.live() && s.ExitNode), Conditions: connectorReadiness.conditions(o, s)}
	if !s.live() {
		return status
	}
	status.Hostname, status.TailnetIPs, status.SubnetRoutes = s.Hostname, texts(s.Addrs), strings.Join(texts(s.Routes), ",")
	if o.Kind == kube.KindConnector { // the operator's CRD has no such field
		status.DNAT = s.DNAT
	}
	return status
}

func texts[T fmt.Stringer](values []T) (out []string) {
	for _, v := range values {
		out = append(out, v.String())
	}
	return out
}
