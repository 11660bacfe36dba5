package group

import (
	"context"
	"crypto/tls"
	"errors"
	"hash/crc32"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// certificateShards is how many Secrets hold the certificates. One would be full at
// some 250, and a Role could not name one for each. The number is part of the format.
const certificateShards = 8

// Account returns the key of the group's ACME account.
func (g *Group) Account() ([]byte, error) {
	for deadline := time.Now().Add(kube.RequestTimeout); time.Now().Before(deadline); time.Sleep(kube.BatchTime) {
		if data, _ := g.shared.read(); len(data[keyAccount]) > 0 {
			return data[keyAccount], nil
		}
	}
	return nil, errors.New("the replicas' ACME account is not in " + g.shared.Ref.String() + " yet")
}

func (g *Group) shard(name string) *sharedSecret {
	return g.shards[crc32.ChecksumIEEE([]byte(name))%certificateShards]
}

func pairIn(data map[string][]byte, name string) exposure.KeyPair {
	return exposure.KeyPair{Cert: string(data[name+".crt"]), Key: string(data[name+".key"])}
}

// ReadCertificate asks the API server before it says that there is none. A new
// leader's watch may not show the old one's last order yet.
func (g *Group) ReadCertificate(name string) (exposure.KeyPair, error) {
	s := g.shard(name)
	if data, _ := s.read(); len(data[name+".crt"]) > 0 {
		return pairIn(data, name), nil
	}
	secret, err := s.Fetch(context.Background())
	if err != nil {
		return exposure.KeyPair{}, err
	}
	return pairIn(secret.Data, name), nil
}

// SaveCertificate hands a certificate to every replica.
func (g *Group) SaveCertificate(name string, pair exposure.KeyPair) {
	g.shard(name).post(map[string][]byte{name + ".crt": []byte(pair.Cert), name + ".key": []byte(pair.Key)})
}

// Certificates returns those that have not expired, by name.
func (g *Group) Certificates() map[string]exposure.KeyPair {
	g.mu.Lock()
	defer g.mu.Unlock()
	pairs, expiries := map[string]exposure.KeyPair{}, map[string]time.Time{}
	for _, s := range g.shards {
		data, _ := s.read()
		for key, text := range data {
			name, isCert := strings.CutSuffix(key, ".crt")
			if !isCert || len(text) == 0 {
				continue
			}
			pair := pairIn(data, name)
			expiry, known := g.expiries[pair.Cert]
			if !known {
				expiry = expiryOf(pair)
			}
			expiries[pair.Cert] = expiry
			if time.Now().Before(expiry) {
				pairs[name] = pair
			}
		}
	}
	g.expiries = expiries
	return pairs
}

// isCertificate reports whether a replica would have put a key into the Secret s.
func (g *Group) isCertificate(s *sharedSecret, key string) bool {
	ext := path.Ext(key)
	name := strings.TrimSuffix(key, ext)
	return (ext == ".crt" || ext == ".key") && strings.Contains(name, ".") && g.shard(name) == s
}

// prune has the leader remove the certificates of Services that are forgotten, a day
// after they expire or once a Secret nears its limit. Until then they spare a Service
// that comes back an order. One that is wanted is only ever replaced, so a leader
// whose clock is ahead takes none away from the other replicas.
func (g *Group) prune(wanted []string) {
	const roomy = corev1.MaxSecretSize * 3 / 4
	if !g.Leading() {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, s := range g.shards {
		data, _ := s.read()
		size, unwanted := 0, map[string][]byte{}
		for _, text := range data {
			size += len(text)
		}
		for key := range data {
			name := strings.TrimSuffix(key, path.Ext(key))
			expiry, known := g.expiries[string(data[name+".crt"])]
			expired := known && time.Since(expiry) > 24*time.Hour
			if (expired || size >= roomy) && g.isCertificate(s, key) && slices.Contains(g.due, serviceOf(name)) && !slices.Contains(wanted, name) {
				unwanted[key] = nil
			}
		}
		if len(unwanted) > 0 {
			s.post(unwanted)
		}
	}
}

// expiryOf returns the zero time for a pair that cannot be used.
func expiryOf(pair exposure.KeyPair) time.Time {
	parsed, err := tls.X509KeyPair([]byte(pair.Cert), []byte(pair.Key))
	if err != nil {
		return time.Time{}
	}
	return parsed.Leaf.NotAfter
}
