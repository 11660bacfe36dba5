package manifest

import (
	"fmt"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// asTheOperatorReads returns ing with its first TLS host cut to one label, if nothing could
// certify all of it. The operator does so with any host, and serves it under the node's name.
func (in *ingress) asTheOperatorReads(ing *networkingv1.Ingress) *networkingv1.Ingress {
	if !in.GivesNode(in.at.Object) || in.DefaultTLSSecret.Name != "" || in.HasCertificateFiles || len(ing.Spec.TLS) == 0 || len(ing.Spec.TLS[0].Hosts) == 0 {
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
	in.cutHost, in.cutTo = host, label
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
	t := newTranslator(Options{Classes: classes, InCluster: true, Placement: exposure.Placement{NodePerObject: true}})
	if !readers[o.Kind].isOurs(t, o) {
		return fmt.Sprintf("its class %q is not among those of --class", ClassOf(o.Value))
	}
	t.expose(o)
	asked := t.drafts[0]
	if i := slices.IndexFunc(asked.Problems, func(p exposure.Problem) bool { return !p.Warning }); !asked.Serves() && i >= 0 {
		return Describe(asked.Problems[i])
	}
	return ""
}
