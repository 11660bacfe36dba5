package secrets

import (
	"fmt"
	"strings"
	"testing"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

func TestHoldersOfKeysPrintOnlyTheirNames(t *testing.T) {
	client, err := kube.NewClient(new(rest.Config), []string{"shop"}, kube.Pod{})
	if err != nil {
		t.Fatal(err)
	}
	secret := NewState(client, "web-0", zap.NewNop())
	secret.data, secret.authKey = map[string][]byte{"_machinekey": []byte("hush")}, []byte("hush")
	object := manifest.Object{Ref: secret.Ref(), Value: &corev1.Secret{Data: secret.data}}
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%d"} {
		got := fmt.Sprintf(strings.Repeat(verb+" ", 3), secret, store{secret}, object)
		if want := strings.Repeat("secret/shop/web-0 ", 3); got != want {
			t.Errorf("%s gives %s", verb, got)
		}
	}
}
