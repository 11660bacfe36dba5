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
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

func (t *translator) secret(ref kube.Ref) (*Object, error) {
	o := t.find(ref)
	if o == nil || !t.sound(o) {
		return nil, fmt.Errorf("the Secret %q is missing or unreadable", ref.Name)
	}
	return o, nil
}

func (t *translator) keyPair(origin exposure.Origin, ref kube.Ref) (files.KeyPair, error) {
	if ref.Name == "" {
		return files.KeyPair{}, errors.New("no secretName is given")
	}
	o, err := t.secret(ref)
	if err != nil {
		return files.KeyPair{}, err
	}
	pair := t.pairOf(o)
	switch {
	case pair.err == nil:
		return pair.good, nil
	case pair.good.Leaf != nil:
		t.report(origin, exposure.ReloadFailed,
			fmt.Sprintf("the Secret %q has no usable tls.crt and tls.key: %v, so the last good pair is still served", ref.Name, pair.err),
			"give tls.crt and tls.key in PEM before the pod restarts")
		return pair.good, nil
	case !t.InCluster: // this makes an edit a broken one, so the working pair is kept
		t.report(o.origin("data"), exposure.InvalidManifest, pair.err.Error(), "give tls.crt and tls.key in PEM")
	}
	return files.KeyPair{}, fmt.Errorf("the Secret %q has no usable tls.crt and tls.key: %w", ref.Name, pair.err)
}

func (t *translator) pairOf(secret *Object) *secretPair {
	if t.pairs[secret.Ref] == nil {
		t.pairs[secret.Ref] = readPair(secret.Value.(*corev1.Secret), secret.pair)
	}
	return t.pairs[secret.Ref]
}

// readDefaultSecret leaves t.defaultPair without a Leaf if there is none that can be used.
func (t *translator) readDefaultSecret() {
	if t.DefaultTLSSecret.Name == "" {
		return
	}
	origin := exposure.Origin{Field: "--default-tls-secret"}
	pair, err := t.keyPair(origin, t.DefaultTLSSecret)
	if err != nil {
		t.report(origin, exposure.CertificateMissing, fmt.Sprintf("in the namespace %s, %v", t.DefaultTLSSecret.Namespace, err),
			"create it, or correct the flag")
		return
	}
	t.defaultPair = pair
	t.spec.Supplied = append(t.spec.Supplied, exposure.Supplied{Origin: origin, Pair: pair.Pair, Names: pair.Names()})
}

func (in *ingress) secretRef(name string) kube.Ref {
	return kube.Ref{Kind: kube.KindSecret, Namespace: in.object.Namespace, Name: name}
}

// tlsEntry adds the certificates of one entry of spec.tls, and returns its hosts.
func (in *ingress) tlsEntry(i int, entry networkingv1.IngressTLS) (hosts []string) {
	field := fmt.Sprintf("spec.tls[%d]", i)
	pair, pairErr := in.keyPair(in.object.origin(field+".secretName"), in.secretRef(entry.SecretName))
	for j, text := range entry.Hosts {
		origin := in.object.origin(fmt.Sprintf("%s.hosts[%d]", field, j))
		host, err := exposure.ParseRuleHost(text)
		if err != nil {
			// Its rules would otherwise count as uncovered, and go to port 80.
			in.add(exposure.ProblemFrom(origin, in.reason, err))
			in.refused = true
			continue
		}
		label, isTailnet := exposure.TailnetLabel(host)
		namesNode := isTailnet && (!in.isOnVIP() || pairErr != nil) || in.GivesNode(in.at.Object) && label != "*"
		if namesNode && i == 0 && j == 0 {
			in.askForName(origin, in.reason, label)
		}
		hosts = append(hosts, host)
	}
	if len(entry.Hosts) == 0 {
		in.allHostsSecure = true
		hosts = []string{exposure.NodeHost}
		if pairErr == nil && len(pair.Leaf.DNSNames) > 0 {
			hosts = pair.Names()
		}
	}
	for _, host := range hosts {
		cert := exposure.Certificate{Origin: in.object.origin(field), Host: host, SecretName: entry.SecretName}
		switch {
		case pairErr == nil:
			cert.Pair, cert.Names = pair.Pair, pair.Leaf.DNSNames
			in.checkLeaf(cert.Origin.At(field+".secretName"), pair.Leaf, host)
		case entry.SecretName == "" && in.defaultPair.Leaf != nil:
			cert.Pair, cert.Names, cert.Default = in.defaultPair.Pair, in.defaultPair.Names(), true
			if !covers(in.defaultPair.Leaf, host) {
				in.warn(cert.Origin, exposure.CertificateInvalid, fmt.Sprintf("the default certificate is for %v, not %s", cert.Names, host),
					"name a Secret for the host, or add it to the default certificate")
			}
		default:
			cert.Missing = pairErr.Error()
		}
		in.certificates = append(in.certificates, cert)
	}
	return hosts
}

// covers is true of a tailnet's name too, which only the tailnet can spell in full.
func covers(leaf *x509.Certificate, host string) bool {
	_, isTailnet := exposure.TailnetLabel(host)
	return isTailnet || host == exposure.NodeHost || leaf.VerifyHostname(strings.Replace(host, "*", "any-name", 1)) == nil
}

// checkLeaf only reports. A client that skips verification can still be served.
func (in *ingress) checkLeaf(origin exposure.Origin, leaf *x509.Certificate, host string) {
	if in.checkExpiry(origin, leaf) && !covers(leaf, host) {
		in.report(origin, exposure.CertificateInvalid, fmt.Sprintf("the certificate is for %v, not %s", leaf.DNSNames, host), "issue one for the host")
	}
}

func (t *translator) checkExpiry(origin exposure.Origin, leaf *x509.Certificate) (isCurrent bool) {
	if t.Now.After(leaf.NotAfter) {
		t.report(origin, exposure.CertificateInvalid, "the certificate expired on "+leaf.NotAfter.Format(time.DateOnly), "renew it")
	}
	return !t.Now.After(leaf.NotAfter)
}
