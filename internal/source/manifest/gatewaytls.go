package manifest

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// optionCertificate, with the value tailnet, serves the certificate that the tailnet issues.
const optionCertificate = "tsappliance.io/certificate"

func (g *gateway) readTLS(l *gatewayListener) {
	config, served := ptr.Deref(l.TLS, gatewayv1.ListenerTLSConfig{}), l.served.VirtualHost
	served.Passthrough = l.Protocol == gatewayv1.TLSProtocolType && ptr.Deref(config.Mode, "") == gatewayv1.TLSModePassthrough
	if served.Passthrough {
		return
	}
	served.SiteCertificate = strings.EqualFold(string(config.Options[optionCertificate]), "tailnet")
	switch {
	case served.SiteCertificate:
		g.at.part.Certificates = append(g.at.part.Certificates, exposure.Certificate{Origin: g.own.origin(l.field), Host: exposure.NodeHost})
	case len(config.CertificateRefs) > 0:
	case g.HasCertificateFiles || g.DefaultTLSSecret.Name != "":
		served.TakesSupplied = true
	default:
		l.resolved = g.reject(l.field+".tls", string(gatewayv1.ListenerReasonInvalidCertificateRef),
			exposure.Mistakef("it has no certificate").
				Cure("name a Secret in certificateRefs, run with --tls-cert, or give options the entry %s: tailnet", optionCertificate))
	}
	for i, named := range config.CertificateRefs {
		field := fmt.Sprintf("%s.tls.certificateRefs[%d]", l.field, i)
		pair, why := g.readSecretRef(field, named, string(gatewayv1.ListenerReasonInvalidCertificateRef))
		l.resolved = cmp.Or(why, l.resolved)
		if why.holds() {
			served.Pairs = append(served.Pairs, pair.Pair)
			g.checkExpiry(g.object.origin(field), pair.Leaf)
		}
	}
	l.isClosed = !served.SiteCertificate && !served.TakesSupplied && len(served.Pairs) == 0
	if l.Protocol == gatewayv1.HTTPSProtocolType {
		whole := *g
		whole.object = g.own
		whole.readClientValidation(l)
	}
}

func (g *gateway) readSecretRef(field string, named gatewayv1.SecretObjectReference, reason string) (files.KeyPair, verdict) {
	ref := refTo(kube.KindSecret, g.object, named.Namespace, named.Name)
	switch {
	case ptr.Deref(named.Group, "") != "" || ptr.Deref(named.Kind, "Secret") != "Secret":
		return files.KeyPair{}, g.reject(field, reason, exposure.Mistakef("it is not a Secret").Cure("name one, of the core group"))
	case !g.permits(g.object, ref):
		return files.KeyPair{}, g.reject(field, string(gatewayv1.ListenerReasonRefNotPermitted), notPermitted(g.object, ref))
	}
	pair, err := g.keyPair(g.object.origin(field), ref)
	if err != nil {
		return pair, g.reject(field, reason, exposure.Mistakef("%w", err).Cure("supply a TLS Secret, and in the chart name it in tlsSecrets"))
	}
	return pair, verdict{}
}

func (g *gateway) readClientCertificate() verdict {
	if g.spec.TLS == nil || g.spec.TLS.Backend == nil || g.spec.TLS.Backend.ClientCertificateRef == nil {
		return verdict{}
	}
	pair, why := g.readSecretRef("spec.tls.backend.clientCertificateRef", *g.spec.TLS.Backend.ClientCertificateRef, string(gatewayv1.GatewayReasonInvalidClientCertificateRef))
	g.clientPair = pair.Pair
	return why
}

func (g *gateway) readClientValidation(l *gatewayListener) {
	if g.spec.TLS == nil || g.spec.TLS.Frontend == nil {
		return
	}
	const field = "spec.tls.frontend"
	frontend := g.spec.TLS.Frontend
	validation := frontend.Default.Validation
	if i := slices.IndexFunc(frontend.PerPort, func(c gatewayv1.TLSPortConfig) bool { return c.Port == l.Port }); i >= 0 {
		validation = frontend.PerPort[i].TLS.Validation
	}
	if validation == nil {
		return
	}
	var all string
	for _, named := range validation.CACertificateRefs {
		ref := refTo(kube.Kind(strings.ToLower(string(named.Kind))), g.object, named.Namespace, named.Name)
		switch {
		case !holdsCA(named.Group, named.Kind):
			l.resolved = g.reject(field, string(gatewayv1.ListenerReasonInvalidCACertificateKind), errCAKind)
		case !g.permits(g.object, ref):
			l.resolved = g.reject(field, string(gatewayv1.ListenerReasonRefNotPermitted), notPermitted(g.object, ref))
		default:
			ca, err := g.authority(ref)
			all += ca
			if err != nil {
				l.resolved = g.reject(field, string(gatewayv1.ListenerReasonInvalidCACertificateRef), err)
			}
		}
	}
	switch {
	case all == "":
		l.isClosed, l.accepted = true, verdict{string(gatewayv1.ListenerReasonNoValidCACertificate), "no authority for clients' certificates can be read"}
	case validation.Mode == gatewayv1.AllowInsecureFallback:
		g.subject(g.object).verdicts.isInsecure, l.served.VirtualHost.AsksForCertificate = true, true
	default:
		l.served.VirtualHost.ClientCA = all
	}
}

var errCAKind = exposure.Mistakef("an authority is neither a ConfigMap nor a Secret").Cure("name one of those, with its PEM in ca.crt")

func holdsCA(group gatewayv1.Group, kind gatewayv1.Kind) bool {
	return group == "" && (kind == "ConfigMap" || kind == "Secret")
}

// authority returns the PEM of a ConfigMap or a Secret.
func (t *translator) authority(ref kube.Ref) (string, error) {
	var ca string
	if o := t.find(ref); o != nil && t.sound(o) {
		switch value := o.Value.(type) {
		case *corev1.ConfigMap:
			ca = value.Data[caKey]
		case *corev1.Secret:
			ca = secretValue(value, caKey)
		}
	}
	if !x509.NewCertPool().AppendCertsFromPEM([]byte(ca)) {
		return "", exposure.Mistakef("%.200q is missing, or has no certificate in %s", ref, caKey).Cure("put the authority's PEM there")
	}
	return ca + "\n", nil
}

func (l *gatewayListener) passesThrough() bool {
	return l.served.VirtualHost != nil && l.served.VirtualHost.Passthrough
}

// backendPolicy returns the BackendTLSPolicy that has a port of a Service, or nil. If the Service is not defined,
// a policy for any of its ports may be for this one.
func (g *gateway) backendPolicy(service kube.Ref, portName string) (winner *Object) {
	if untargeted := g.gateways.policies[kube.Ref{Kind: kube.KindService, Namespace: service.Namespace}]; len(untargeted) > 0 {
		g.judgePolicy(untargeted[0], untargeted[0])
		return untargeted[0]
	}
	isDefined := g.byRef[service] != nil
	for _, section := range []string{portName, ""} {
		var first *Object
		for _, o := range g.gateways.policies[service] {
			targets := func(target gatewayv1.LocalPolicyTargetReferenceWithSectionName) bool {
				return string(target.Name) == service.Name && (!isDefined || string(ptr.Deref(target.SectionName, "")) == section)
			}
			if !slices.ContainsFunc(o.Value.(*gatewayv1.BackendTLSPolicy).Spec.TargetRefs, targets) {
				continue
			}
			first = cmp.Or(first, o)
			g.judgePolicy(o, first)
		}
		winner = cmp.Or(winner, first)
	}
	return winner
}

// judgePolicy reads a policy once, and notes that it concerns the Gateway.
func (g *gateway) judgePolicy(o, oldest *Object) {
	a, v := annotations{g.translator, o, exposure.InvalidPolicy}, g.subject(o).verdicts
	if !v.isJudged {
		v.isJudged = true
		a.readBackendPolicy()
	}
	if o != oldest && v.accepted.holds() {
		v.accepted = a.reject("spec.targetRefs", string(gatewayv1.PolicyReasonConflicted), exposure.Mistakef("%s has the same target", oldest).Cure("keep one of the two"))
	}
	ancestor := gatewayv1.ParentReference{
		Group: new(gatewayv1.Group(gatewayv1.GroupName)), Kind: new(gatewayv1.Kind("Gateway")),
		Namespace: new(gatewayv1.Namespace(g.object.Namespace)), Name: gatewayv1.ObjectName(g.object.Name),
	}
	if !slices.ContainsFunc(v.parents, func(p parentVerdict) bool { return sameParent(p.ref, ancestor) }) {
		v.parents = append(v.parents, parentVerdict{ref: ancestor})
	}
}

// readBackendPolicy leaves the settings empty unless they can be used.
func (a annotations) readBackendPolicy() {
	const field = "spec.validation"
	v, spec := a.subject(a.object).verdicts, a.object.Value.(*gatewayv1.BackendTLSPolicy).Spec
	validation := spec.Validation
	settings := exposure.BackendTLS{
		ServerName: string(validation.Hostname), Public: ptr.Deref(validation.WellKnownCACertificates, "") == gatewayv1.WellKnownCACertificatesSystem,
	}
	for _, name := range validation.SubjectAltNames {
		settings.AltNames += " " + string(name.Hostname) + " " + string(name.URI)
	}
	for _, named := range validation.CACertificateRefs {
		if !holdsCA(named.Group, named.Kind) {
			v.resolved = a.reject(field, string(gatewayv1.BackendTLSPolicyReasonInvalidKind), errCAKind)
			continue
		}
		ca, err := a.authority(kube.Ref{Kind: kube.Kind(strings.ToLower(string(named.Kind))), Namespace: a.object.Namespace, Name: string(named.Name)})
		settings.CA += ca
		if err != nil {
			v.resolved = a.reject(field, string(gatewayv1.BackendTLSPolicyReasonInvalidCACertificateRef), err)
		}
	}
	switch {
	case !a.sound(a.object) || settings.ServerName == "":
		v.accepted = a.reject(field, string(gatewayv1.PolicyReasonInvalid), exposure.Mistakef("it cannot be read, or has no hostname").Cure("correct it"))
	case len(spec.TargetRefs) == 0:
		v.accepted = a.reject("spec.targetRefs", string(gatewayv1.PolicyReasonInvalid),
			exposure.Mistakef("it has no target, so no backend of its namespace gets a request").Cure("name a Service"))
	case settings.CA == "" && !settings.Public:
		v.accepted = a.reject(field, string(gatewayv1.BackendTLSPolicyReasonNoValidCACertificate),
			exposure.Mistakef("it has no authority that can be read, so its backends get no request").Cure("name one, or trust the System's"))
	default:
		v.backendTLS = settings
	}
}
