package manifest

import (
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// secret returns a function that reads the keys of a Secret.
func (t *translator) secret(namespace, name string) (func(key string) string, error) {
	o := t.find(Ref{KindSecret, namespace, name})
	if o == nil || !t.sound(o) {
		return nil, fmt.Errorf("the Secret %q is missing or unreadable", name)
	}
	secret := o.Value.(*corev1.Secret)
	return func(key string) string {
		if text, ok := secret.StringData[key]; ok {
			return text
		}
		return string(secret.Data[key])
	}, nil
}

func (t *translator) keyPair(origin exposure.Origin, namespace, name string) (exposure.KeyPair, *x509.Certificate, error) {
	if name == "" {
		return exposure.KeyPair{}, nil, errors.New("no secretName is given")
	}
	get, err := t.secret(namespace, name)
	if err != nil {
		return exposure.KeyPair{}, nil, err
	}
	pair := exposure.KeyPair{Cert: get(corev1.TLSCertKey), Key: get(corev1.TLSPrivateKeyKey)}
	parsed, err := parsePair(pair)
	if lastGood := t.byRef[Ref{KindSecret, namespace, name}].lastGood; err != nil && lastGood != (exposure.KeyPair{}) {
		t.report(origin, exposure.ReloadFailed,
			fmt.Sprintf("the Secret %q has no usable tls.crt and tls.key: %v, so the last good pair is still served", name, err),
			"give tls.crt and tls.key in PEM before the pod restarts")
		pair = lastGood
		parsed, err = parsePair(pair)
	}
	if err != nil {
		if !t.InCluster { // this makes an edit a broken one, so the working pair is kept
			t.report(t.byRef[Ref{KindSecret, namespace, name}].origin("data"), exposure.InvalidManifest, err.Error(), "give tls.crt and tls.key in PEM")
		}
		return exposure.KeyPair{}, nil, fmt.Errorf("the Secret %q has no usable tls.crt and tls.key: %w", name, err)
	}
	return pair, parsed.Leaf, nil
}

// tlsEntry adds the certificates of one entry of spec.tls, and returns its hosts.
func (in *ingress) tlsEntry(i int, entry networkingv1.IngressTLS) (hosts []string) {
	field := fmt.Sprintf("spec.tls[%d]", i)
	pair, leaf, pairErr := in.keyPair(in.object.origin(field+".secretName"), in.object.Namespace, entry.SecretName)
	for j, text := range entry.Hosts {
		origin := in.object.origin(fmt.Sprintf("%s.hosts[%d]", field, j))
		host, err := exposure.ParseRuleHost(text)
		if err != nil {
			// Its rules would otherwise count as uncovered, and go to port 80.
			in.add(exposure.ProblemFrom(origin, in.reason, err))
			in.refused = true
			continue
		}
		if label, ok := exposure.TailnetLabel(host); ok && i == 0 && j == 0 && (len(in.at.vips) == 0 || pairErr != nil) {
			// Even a refused Ingress keeps the name, or refusing it would rename the node.
			in.nameless = !in.claimHostname(origin, in.reason, label)
		}
		hosts = append(hosts, host)
	}
	if len(entry.Hosts) == 0 {
		in.allHostsSecure = true
		hosts = []string{exposure.NodeHost}
		if leaf != nil && len(leaf.DNSNames) > 0 {
			hosts = strings.Split(strings.ToLower(strings.Join(leaf.DNSNames, ",")), ",")
		}
	}
	for _, host := range hosts {
		cert := exposure.Certificate{Origin: in.object.origin(field), Host: host, Pair: pair}
		if pairErr != nil {
			cert.Missing = pairErr.Error()
		} else {
			cert.Names = leaf.DNSNames
			in.checkLeaf(cert.Origin.At(field+".secretName"), leaf, host)
		}
		in.certificates = append(in.certificates, cert)
	}
	return hosts
}

// checkLeaf only reports. A client that skips verification can still be served.
func (in *ingress) checkLeaf(origin exposure.Origin, leaf *x509.Certificate, host string) {
	_, isTailnet := exposure.TailnetLabel(host)
	if in.Now.After(leaf.NotAfter) {
		in.report(origin, exposure.CertificateInvalid, "the certificate expired on "+leaf.NotAfter.Format(time.DateOnly), "renew it")
	} else if !isTailnet && host != exposure.NodeHost && leaf.VerifyHostname(strings.Replace(host, "*", "any-name", 1)) != nil {
		in.report(origin, exposure.CertificateInvalid, fmt.Sprintf("the certificate is for %v, not %s", leaf.DNSNames, host), "issue one for the host")
	}
}

// backendCA returns the authority that an annotation names for the backends.
func (in *ingress) backendCA() (ca string, ok bool) {
	name, set := in.lookup(annotationBackendCA)
	if !set {
		return "", true
	}
	get, err := in.secret(in.object.Namespace, name)
	if err == nil && !x509.NewCertPool().AppendCertsFromPEM([]byte(get("ca.crt"))) {
		err = fmt.Errorf("the Secret %q has no certificate in ca.crt", name)
	}
	if err != nil {
		in.report(in.origin(annotationBackendCA), exposure.InvalidIngressBackend,
			err.Error()+", so the backends cannot be verified", "supply a Secret with the authority's PEM in ca.crt")
		return "", false
	}
	return get("ca.crt"), true
}
