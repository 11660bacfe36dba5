package manifest

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// LastGood remembers the last usable pair of each TLS Secret in a cluster, so that a broken
// edit takes no host down, and an unchanged one is not parsed again. The zero value is ready to use.
type LastGood struct {
	pairs map[types.UID]*secretPair
}

// secretPair is what a Secret holds.
type secretPair struct {
	written exposure.KeyPair
	// err says why written cannot be used. good is then an earlier pair, or has no Leaf.
	err  error
	good files.KeyPair
}

// Update notes the pairs of the Secrets among objects, and lets Translate fall back
// on them. It forgets every other Secret, so deleting one does withdraw its certificate.
func (l *LastGood) Update(objects []*Object) {
	pairs := map[types.UID]*secretPair{}
	for _, o := range objects {
		if secret, ok := o.Value.(*corev1.Secret); ok {
			o.pair = readPair(secret, l.pairs[secret.UID])
			pairs[secret.UID] = o.pair
		}
	}
	l.pairs = pairs
}

// readPair takes a last that is nil for a Secret that is new.
func readPair(secret *corev1.Secret, last *secretPair) *secretPair {
	written := exposure.KeyPair{Cert: secretValue(secret, corev1.TLSCertKey), Key: secretValue(secret, corev1.TLSPrivateKeyKey)}
	if last != nil && last.written == written {
		return last
	}
	next := &secretPair{written: written}
	next.good, next.err = files.ParseKeyPair(written)
	if next.err != nil && last != nil {
		next.good = last.good
	}
	return next
}

func secretValue(secret *corev1.Secret, key string) string {
	if text, ok := secret.StringData[key]; ok {
		return text
	}
	return string(secret.Data[key])
}
