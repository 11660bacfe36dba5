package secrets

import (
	"fmt"
	"strings"
	"testing"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/kube/group"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

func TestHoldersOfKeysPrintOnlyTheirNames(t *testing.T) {
	client, err := kube.NewClient(new(rest.Config), []string{"shop"}, kube.Pod{})
	if err != nil {
		t.Fatal(err)
	}
	secret := NewState(client, "web-0", zap.NewNop())
	secret.data, secret.authKey = map[string][]byte{"_machinekey": []byte("hush")}, []byte("hush")
	replicas, err := group.New(client, "web", zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	object := manifest.Object{Ref: secret.ref, Value: &corev1.Secret{Data: secret.data}}
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%d"} {
		got := fmt.Sprintf(strings.Repeat(verb+" ", 4), secret, store{secret}, object, replicas)
		if want := strings.Repeat("secret/shop/web-0 ", 3) + "[group of replicas] "; got != want {
			t.Errorf("%s gives %s", verb, got)
		}
	}
}
