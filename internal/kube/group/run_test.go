package group

import (
	"fmt"
	"sync"
	"testing"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/kubestub"
)

func TestReplicasAgreeOnAnOwnerAndShareCertificates(t *testing.T) {
	api := kubestub.Start(t)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	var replicas [2]*Group
	for i := range replicas {
		g, err := New(api.Client(fmt.Sprint("web-", i), "shop"), "edge", zap.NewNop())
		if err != nil {
			t.Fatal(err)
		}
		replicas[i] = g
		running.Go(func() { _ = g.Run(t.Context(), func() {}) }) // it never fails
	}
	first, second := replicas[0], replicas[1]
	api.Await("they have one owner", func() bool { return first.Owner() != "" && first.Owner() == second.Owner() })

	const name = "shop.example.ts.net"
	pair := exposure.KeyPair{Cert: "public", Key: "private"}
	first.SaveCertificate(name, pair)
	api.Await("the other's watch shows the certificate", func() bool {
		data, _ := second.shard(name).read()
		return pairIn(data, name) == pair
	})
	api.Delete(first.shard(name).Ref)
	api.Await("the deleted Secret is restored", func() bool {
		var secret corev1.Secret
		return api.Get(first.shard(name).Ref, &secret) && pairIn(secret.Data, name) == pair
	})
}
