package manifest

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func (t *translator) connector(o *Object, c *Connector) {
	const reason = exposure.ConnectorInvalid
	spec := c.Spec
	if !t.sound(o) || !t.validRoles(o, spec) || !t.claimTags(o.origin("spec.tags"), reason, strings.Join(spec.Tags, ",")) {
		return
	}
	if spec.Hostname != "" {
		t.claimHostname(o.origin("spec.hostname"), reason, spec.Hostname)
	} else if spec.HostnamePrefix != "" {
		t.claimHostname(o.origin("spec.hostnamePrefix"), reason, spec.HostnamePrefix+"-0")
	}
	for _, key := range slices.Sorted(maps.Keys(c.Annotations)) {
		if isOurKey(key) && plainKey(key) != annotationVIP && plainKey(key) != annotationProxyGroup {
			t.warn(o.origin("metadata.annotations["+key+"]"), exposure.AnnotationIgnored, "this annotation has no effect on a Connector",
				"use the fields of its spec; of the annotations, it takes "+annotationVIP)
		}
	}
	t.suggestHostname(o.Name, "connector")
	if spec.Replicas > 1 || spec.ProxyClass != "" || spec.Tailnet != "" {
		t.warn(o.origin("spec"), exposure.AnnotationIgnored, "replicas, proxyClass and tailnet have no effect here",
			"set them on the appliance's own pod")
	}
	if len(spec.DNAT) == 1 {
		t.forwardAll(o.origin("spec.dnat[0]"), reason, spec.DNAT[0], "")
	}
	if spec.ExitNode {
		t.spec.Routes = append(t.spec.Routes, exposure.ExitRoutes(o.origin("spec.exitNode"))...)
	}
	if spec.SubnetRouter == nil {
		return
	}
	for i, text := range spec.SubnetRouter.AdvertiseRoutes {
		origin := o.origin(fmt.Sprintf("spec.subnetRouter.advertiseRoutes[%d]", i))
		if prefix, err := exposure.ParseRoute(strings.TrimSpace(text)); err != nil {
			t.add(exposure.ProblemFrom(origin, reason, err))
		} else {
			t.spec.Routes = append(t.spec.Routes, exposure.Route{Origin: origin, Prefix: prefix})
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
