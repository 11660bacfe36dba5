package manifest

import (
	"cmp"
	"fmt"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// exposeOnOwnNode translates o as if it were the only object.
func (t *translator) exposeOnOwnNode(o *Object) {
	before := len(t.spec.Problems)
	t.expose(o)
	own := exposure.ObjectNode{Node: t.spec.Node, Object: o.String(), File: o.File}
	own.Hostname = cmp.Or(t.hostname.value, own.DefaultHostname)
	if len(own.Tags) == 0 {
		own.Tags = t.Tags
	}
	t.spec.Node = exposure.Node{DefaultTags: own.DefaultTags}
	t.hostname, t.tags = claim{}, claim{}

	own.Refused = !own.Serves()
	if !own.Refused && t.running >= t.MaxNodes {
		own.Refused = true
		t.report(o.origin(""), exposure.NodeLimit, fmt.Sprintf("it gets no node, since older objects have reached the limit of %d", t.MaxNodes),
			"raise --max-nodes and the pod's memory, or give some objects to another appliance")
	}
	if !own.Refused {
		t.running++
		t.noteNodeName(o, own.Hostname)
		own.Problems = slices.Clone(t.spec.Problems[before:])
		t.spec.Problems = t.spec.Problems[:before]
	}
	t.spec.Nodes = append(t.spec.Nodes, own)
}

func (t *translator) noteNodeName(o *Object, name string) {
	first, taken := t.nodeNames[name]
	if !taken {
		t.nodeNames[name] = o.String()
		return
	}
	t.warn(o.origin(""), exposure.IdentityConflict,
		fmt.Sprintf("%s asks for the hostname %q too, so control adds a suffix to one of the two nodes", first, name),
		"give each a name of its own, or join the two objects")
}

// asTheOperatorReads returns ing with its first TLS host cut to one label, if nothing could
// certify all of it. The operator does so with any host, and serves it under the node's name.
func (in *ingress) asTheOperatorReads(ing *networkingv1.Ingress) *networkingv1.Ingress {
	if !in.NodePerObject || in.DefaultTLSSecret.Name != "" || in.HasCertificateFiles || len(ing.Spec.TLS) == 0 || len(ing.Spec.TLS[0].Hosts) == 0 {
		return ing
	}
	written, secretName := ing.Spec.TLS[0].Hosts[0], ing.Spec.TLS[0].SecretName
	host, err := exposure.ParseRuleHost(written)
	label, isTailnet := exposure.TailnetLabel(host)
	hasSecret := in.byRef[in.secretRef(secretName)] != nil || in.awaitsSecret(secretName)
	if err != nil || isTailnet || label == "*" || hasSecret {
		return ing
	}
	in.warn(in.object.origin("spec.tls[0].hosts[0]"), exposure.CertificateMissing,
		fmt.Sprintf("%s has no certificate, so it is served under the tailnet's name for %q", host, label),
		fmt.Sprintf("write the host as %s, or supply a TLS Secret for it", label))
	ing = ing.DeepCopy()
	ing.Spec.TLS[0].Hosts[0] = label
	for i := range ing.Spec.Rules {
		if ing.Spec.Rules[i].Host == written {
			ing.Spec.Rules[i].Host = label
		}
	}
	return ing
}

// WhyNoNode says why an object of the operator's would get no node once it is released, or returns "".
func WhyNoNode(o *Object, classes []string) string {
	group := groupOf(o)
	switch {
	case isEgress(o):
		return "it leads from the cluster into the tailnet; carry it with --watch egress, and remove its finalizer"
	case group != "":
		return "it is a Tailscale Service of the proxy group " + group + "; serve it with --proxy-group, and remove its finalizer"
	case o.Value.GetDeletionTimestamp() != nil:
		return "it is being deleted"
	}
	t := newTranslator(Options{Classes: classes, InCluster: true, NodePerObject: true, MaxNodes: 1})
	if !readers[o.Kind].isOurs(t, o) {
		return fmt.Sprintf("its class %q is not among those of --class", ClassOf(o.Value))
	}
	t.exposeOnOwnNode(o)
	if i := slices.IndexFunc(t.spec.Problems, func(p exposure.Problem) bool { return !p.Warning }); t.spec.Nodes[0].Refused && i >= 0 {
		return Describe(t.spec.Problems[i])
	}
	return ""
}
