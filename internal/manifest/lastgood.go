package manifest

import (
	"crypto/tls"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// LastGood remembers the last usable pair of each TLS Secret in a cluster, so that
// a broken edit takes no host down. The zero value is ready to use.
type LastGood struct {
	pairs map[types.UID]exposure.KeyPair
}

// Update notes the pairs of the Secrets among objects, and lets Translate fall back
// on them. It forgets every other Secret, so deleting one does withdraw its certificate.
func (l *LastGood) Update(objects []*Object) {
	pairs := map[types.UID]exposure.KeyPair{}
	for _, o := range objects {
		secret, ok := o.Value.(*corev1.Secret)
		if !ok {
			continue
		}
		o.lastGood = l.pairs[secret.UID]
		pair := exposure.KeyPair{Cert: string(secret.Data[corev1.TLSCertKey]), Key: string(secret.Data[corev1.TLSPrivateKeyKey])}
		if pair != o.lastGood {
			if _, err := parsePair(pair); err == nil {
				o.lastGood = pair
			}
		}
		pairs[secret.UID] = o.lastGood
	}
	l.pairs = pairs
}

func parsePair(pair exposure.KeyPair) (tls.Certificate, error) {
	return tls.X509KeyPair([]byte(pair.Cert), []byte(pair.Key))
}
