package manifest

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

const (
	annotationProxySecret    = nginx + "proxy-ssl-secret"
	annotationProxyVerify    = nginx + "proxy-ssl-verify"
	annotationProxyDepth     = nginx + "proxy-ssl-verify-depth"
	annotationProxyName      = nginx + "proxy-ssl-name"
	annotationProxyProtocols = nginx + "proxy-ssl-protocols"

	caKey = "ca.crt"
)

// readBackendTLS reports whether the backends can be reached as the annotations ask.
func (a annotations) readBackendTLS() (settings exposure.BackendTLS, isUsable bool) {
	isUsable = true
	fail := func(key string, err error) {
		if err != nil {
			isUsable = false
			a.add(exposure.ProblemFrom(a.origin(key), exposure.InvalidIngressBackend, fmt.Errorf("no backend gets a request, because %w", err)))
		}
	}
	settings.ServerName = cmp.Or(a.text(annotationBackendName), a.text(annotationProxyName))
	var err error
	if _, isSet := a.lookup(annotationBackendCA); isSet {
		settings.CA, err = a.authorityIn(annotationBackendCA)
		fail(annotationBackendCA, err)
	} else if !isOff(a.text(annotationProxyVerify)) {
		settings.CA, err = a.authorityIn(annotationProxySecret)
		fail(annotationProxySecret, err)
	}
	if a.text(annotationProxySecret) != "" && isUsable {
		settings.Client, err = a.readClientPair()
		fail(annotationProxySecret, err)
	}
	if _, isSet := a.lookup(annotationProxyDepth); isSet && settings.CA != "" {
		settings.LongestChain = a.number(annotationProxyDepth, 1) + 2
	}
	settings.MinVersion, settings.MaxVersion, err = parseVersions(a.text(annotationProxyProtocols))
	fail(annotationProxyProtocols, err)
	return settings, isUsable
}

// ownSecret returns the one that an annotation names.
func (a annotations) ownSecret(key string) (*Object, error) {
	ref, err := a.ownRef(key, kube.KindSecret)
	if err != nil {
		return nil, err
	}
	o, err := a.secret(ref)
	if err != nil {
		return nil, exposure.Mistakef("%w", err).Cure("create it, and in the chart name it in tlsSecrets")
	}
	return o, nil
}

// authorityIn returns the PEM in the Secret that an annotation names.
func (a annotations) authorityIn(key string) (string, error) {
	o, err := a.ownSecret(key)
	if err != nil {
		return "", err
	}
	ca := secretValue(o.Value.(*corev1.Secret), caKey)
	if !x509.NewCertPool().AppendCertsFromPEM([]byte(ca)) {
		return "", exposure.Mistakef("the Secret %q has no certificate in %s", o.Name, caKey).Cure("put the authority's PEM there")
	}
	return ca, nil
}

// readClientPair returns none for a Secret that has only an authority.
func (a annotations) readClientPair() (exposure.KeyPair, error) {
	o, err := a.ownSecret(annotationProxySecret)
	if err != nil || a.pairOf(o).written == (exposure.KeyPair{}) {
		return exposure.KeyPair{}, err
	}
	pair, err := a.keyPair(a.origin(annotationProxySecret), o.Ref)
	return pair.Pair, err
}

// parseVersions returns the oldest and the newest of a list, or zeros for an empty one.
func parseVersions(list string) (oldest, newest uint16, _ error) {
	versions := map[string]uint16{"TLSv1": tls.VersionTLS10, "TLSv1.1": tls.VersionTLS11, "TLSv1.2": tls.VersionTLS12, "TLSv1.3": tls.VersionTLS13}
	for _, name := range splitList(list) {
		version := versions[name]
		if version == 0 {
			return 0, 0, exposure.Mistakef("%.40q is not a version of TLS", name).Cure("write a list such as TLSv1.2 TLSv1.3")
		}
		oldest, newest = min(cmp.Or(oldest, version), version), max(newest, version)
	}
	return oldest, newest, nil
}

// joinBackendTLS takes from outer what inner does not say.
func joinBackendTLS(outer, inner exposure.BackendTLS) exposure.BackendTLS {
	inner.ServerName, inner.Client = cmp.Or(inner.ServerName, outer.ServerName), cmp.Or(inner.Client, outer.Client)
	inner.MinVersion, inner.MaxVersion = cmp.Or(inner.MinVersion, outer.MinVersion), cmp.Or(inner.MaxVersion, outer.MaxVersion)
	if inner.CA == "" && !inner.Public {
		inner.CA, inner.LongestChain = outer.CA, outer.LongestChain
	}
	return inner
}
