package manifest

import (
	"crypto/x509"
	"encoding/pem"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	annotationClientCA        = nginx + "auth-tls-secret"
	annotationClientVerify    = nginx + "auth-tls-verify-client"
	annotationClientDepth     = nginx + "auth-tls-verify-depth"
	annotationClientSubject   = nginx + "auth-tls-match-cn"
	annotationClientErrorPage = nginx + "auth-tls-error-page"
	annotationClientPassOn    = nginx + "auth-tls-pass-certificate-to-upstream"
)

// readCertificatePolicy returns nil if no client is asked for a certificate.
func (a annotations) readCertificatePolicy() (_ *exposure.Policy, ok bool) {
	mode, subject := strings.ToLower(a.text(annotationClientVerify)), a.text(annotationClientSubject)
	switch {
	case subject == "" && (mode == "off" || mode == "false" || mode == "" && a.text(annotationClientCA) == ""):
		return nil, true
	case !slices.Contains([]string{"", "on", "true", "optional", "optional_no_ca"}, mode):
		return nil, a.refuse(annotationClientVerify, exposure.Mistakef("%.40q does not ask for a certificate", mode).Cure("use on, optional or optional_no_ca"))
	}
	asked := &exposure.ClientCertificate{
		Optional: strings.HasPrefix(mode, "optional"), AnyIssuer: mode == "optional_no_ca", Subject: strings.Trim(subject, `"'`),
		MostIntermediates: a.number(annotationClientDepth, 1), PassedOn: a.isTrue(annotationClientPassOn),
	}
	var err error
	asked.CA, err = a.authorityIn(annotationClientCA)
	if err == nil {
		asked.Revoked, err = a.readRevoked()
	}
	if err != nil {
		return nil, a.refuse(annotationClientCA, err)
	}
	if err := checkPattern(asked.Subject); err != nil {
		return nil, a.refuse(annotationClientSubject, err)
	}
	asked.ErrorPage, err = parseURLTemplate(a.text(annotationClientErrorPage))
	if err != nil {
		return nil, a.refuse(annotationClientErrorPage, err)
	}
	return &exposure.Policy{Namespace: a.object.Namespace, Certificate: asked}, true
}

// readRevoked fails for a list that cannot be read, since that would let in whom it names.
func (a annotations) readRevoked() (string, error) {
	o, err := a.ownSecret(annotationClientCA)
	if err != nil {
		return "", err
	}
	text := secretValue(o.Value.(*corev1.Secret), "ca.crl")
	for rest := []byte(text); strings.TrimSpace(string(rest)) != ""; {
		var block *pem.Block
		block, rest = pem.Decode(rest)
		if block != nil {
			_, err = x509.ParseRevocationList(block.Bytes)
		}
		if block == nil || err != nil {
			return "", exposure.Mistakef("the Secret %q has no revocation list in ca.crl", o.Name).Cure("put one of version 2 there, in PEM, or remove the key")
		}
	}
	return text, nil
}
