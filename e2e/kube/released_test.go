//go:build linux

package kube

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"flag"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

var record = flag.Bool("record", false, "write the test's file in testdata with the release in TSAPPLIANCE_TEST_PRODUCT")

// stored is what a release wrote, and what it served with that. Its keys belong to no real tailnet.
type stored struct {
	NodeKey string
	// Serial is that of the certificate.
	Serial string
	// Stores holds the keys of each Secret, or the files of a directory.
	Stores map[string]map[string][]byte
}

func storedPath(t *testing.T) string { return filepath.Join("testdata", "format-1", t.Name()+".json") }

func loadStored(t *testing.T) (s stored) {
	if *record {
		return s
	}
	text, err := os.ReadFile(storedPath(t))
	lab.Must(t, "read what the release stored", err)
	lab.Must(t, "decode it", json.Unmarshal(text, &s))
	return s
}

// authority returns nil unless recording, so that a certificate which is not found cannot be ordered again.
func (s *site) authority(t *testing.T) *lab.Pebble {
	if !*record {
		return nil
	}
	return s.Pebble(t, 50*365*24*time.Hour)
}

func restoreDirectory(t *testing.T, p *lab.Pod, stores map[string]map[string][]byte) {
	dir := p.Path(lab.StateDir)
	for name, data := range stores["directory"] {
		path := filepath.Join(dir, name)
		lab.Must(t, "restore "+name, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, data, 0o600)))
		for ; path != dir; path = filepath.Dir(path) {
			lab.Must(t, "give the pod "+path, os.Chown(path, lab.Nobody, lab.Nobody))
		}
	}
}

func readDirectory(t *testing.T, p *lab.Pod) map[string]map[string][]byte {
	dir, files := p.Path(lab.StateDir), map[string][]byte{}
	lab.Must(t, "read the directory", fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name], err = os.ReadFile(filepath.Join(dir, name))
		}
		return err
	}))
	return map[string]map[string][]byte{"directory": files}
}

func (s *site) restoreSecrets(t *testing.T, stores map[string]map[string][]byte) {
	for name, data := range stores {
		text, err := json.Marshal(corev1.Secret{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"}, ObjectMeta: metav1.ObjectMeta{Name: name}, Data: data,
		})
		lab.Must(t, "encode a Secret", err)
		s.apply(t, string(text))
	}
}

func (s *site) readSecrets(t *testing.T) map[string]map[string][]byte {
	list, err := s.resource(secrets).List(t.Context(), metav1.ListOptions{})
	lab.Must(t, "list the Secrets", err)
	stores := map[string]map[string][]byte{}
	for _, secret := range convert[corev1.SecretList](t, list).Items {
		stores[secret.Name] = secret.Data
	}
	return stores
}

// serialOf returns that of the certificate which is served for name at addr.
func (s *site) serialOf(t *testing.T, addr netip.Addr, name string) (serial string) {
	lab.WaitFor(t, "a certificate for "+name, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		conn, err := s.client.DialContext(ctx, "tcp", at(addr, 443).String())
		if err != nil {
			return err
		}
		secure := tls.Client(conn, &tls.Config{ServerName: name + "." + tailnet.Domain, InsecureSkipVerify: true})
		defer secure.Close()
		if err := secure.HandshakeContext(ctx); err != nil {
			return err
		}
		serial = secure.ConnectionState().PeerCertificates[0].SerialNumber.String()
		return nil
	})
	return serial
}

// compareOrRecord finds which node runs, and which certificate it serves for name at addr.
func (s *site) compareOrRecord(t *testing.T, want stored, a *lab.Appliance, addr netip.Addr, name string, stores func() map[string]map[string][]byte) {
	got := stored{NodeKey: s.Tailnet.Node("app").Key.String(), Serial: s.serialOf(t, addr, name)}
	a.Stop(t)
	if !*record {
		want.Stores = nil
		lab.Must(t, "find the same node and certificate", differs(got, want))
		return
	}
	got.Stores = stores()
	text, err := json.MarshalIndent(got, "", " ")
	lab.Must(t, "encode the state", err)
	lab.Must(t, "write it", os.WriteFile(storedPath(t), append(text, '\n'), 0o644))
}

func (s *site) runStored(t *testing.T, p *lab.Pod) *lab.Appliance {
	if pebble := s.authority(t); pebble != nil {
		pebble.Serve(t, p)
	}
	return s.reach(t, p.Start(t, "--hostname", "app", "--https", "443=http://127.0.0.1:9"))
}

func newSiteWithHTTPS(t *testing.T) *site {
	s := newSiteWith(t, sharedCluster, lab.Approving(tailnet.Options{}), watching("ingress"))
	s.watch = nil
	return s
}

func TestReleasedStateDirectory(t *testing.T) {
	s, want := newSiteWithHTTPS(t), loadStored(t)
	p := s.newPodWithDir(t)
	restoreDirectory(t, p, want.Stores)
	a := s.runStored(t, p)
	s.compareOrRecord(t, want, a, a.Node4, "app", func() map[string]map[string][]byte { return readDirectory(t, p) })
}

func TestReleasedStateSecret(t *testing.T) {
	s, want := newSiteWithHTTPS(t), loadStored(t)
	s.restoreSecrets(t, want.Stores)
	a := s.runStored(t, s.newPod(t))
	s.compareOrRecord(t, want, a, a.Node4, "app", func() map[string]map[string][]byte { return s.readSecrets(t) })
}

func TestReleasedGroupSecrets(t *testing.T) {
	g, want := newGroupWith(t, lab.Approving(tailnet.Options{})), loadStored(t)
	g.pebble, g.flags = g.authority(t), append(g.flags, "--hostname", "app")
	g.restoreSecrets(t, want.Stores)
	g.addService(t, "shop", 8080, plain)
	g.apply(t, annotated(ingress("shop", "shop", "shop", "tls: [{hosts: [shop]}]"), inGroup))
	p, _ := g.replicaPod(t)
	if !*record {
		p.Flags = append(p.Flags, briefHandover)
	}
	a := p.Start(t, briefDrain)
	status := a.WaitStatus(t, "the Service to be served", func(s exposure.Status) bool {
		return len(s.VIPs) == 1 && s.VIPs[0].State == exposure.Serving
	})
	g.compareOrRecord(t, want, a, status.VIPs[0].Addresses[0], "shop", func() map[string]map[string][]byte { return g.readSecrets(t) })
	for _, key := range []string{"owner-id", "acme-account.key.pem"} {
		if !*record && !bytes.Equal(g.readSecrets(t)[sharedSecret][key], want.Stores[sharedSecret][key]) {
			t.Errorf("the group has a new %s", key)
		}
	}
}
