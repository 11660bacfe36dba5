package decode

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func documents(text string) (found []Document, err error) {
	err = Each([]byte(text), func(d Document) error {
		found = append(found, d)
		return nil
	})
	return found, err
}

func TestEachFindsTheObjectsOfAFile(t *testing.T) {
	for text, want := range map[string][]string{
		"---\n# nothing\n---\nreplicas: 2":                                          nil,
		"{apiVersion: V1, kind: Service}\n---\n{apiVersion: v1, kind: Secret}":      {"v1 Service", "v1 Secret"},
		"{apiVersion: v1, kind: List, items: [{apiVersion: a/v1, kind: Ingress}]}":  {"a/v1 Ingress"},
		"{apiVersion: v1, kind: ServiceList, items: [{metadata: {name: a}}]}":       {"v1 service"},
		`{"apiVersion": "networking.k8s.io\/v1", "kind": "Ingress", "a": "\u00e9"}`: {"networking.k8s.io/v1 Ingress"},
	} {
		found, err := documents(text)
		var got []string
		for _, d := range found {
			got = append(got, d.APIVersion+" "+d.Kind)
		}
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: got %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestEachNamesWhatItCannotTellApart(t *testing.T) {
	for text, want := range map[string]string{
		"kind: Service\n---\nmetadata: {name: a}": "line 3: this is not a Kubernetes object",
		"kind: Service\nspec: [":                  "line 2",
		"kind: List\nitems: {a: b}":               "looks like a List",
		"kind: A\nspec: " + strings.Repeat("[", maxDepth+1) + strings.Repeat("]", maxDepth+1): "nested deeper",
	} {
		if _, err := documents(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
}

func TestFillKeepsWhatIsSoundAndPlacesEachFault(t *testing.T) {
	found, err := documents(`kind: Service
metadata: {name: db}
spec:
  clusterIp: 10.0.0.1
  ports:
  - {port: 53, protocol: udp}
  - {prot: 80}
  selektor: {}
`)
	if err != nil {
		t.Fatal(err)
	}
	var service corev1.Service
	var places []string
	for _, fault := range found[0].Fill(&service, Choices{reflect.TypeFor[corev1.Protocol](): {"TCP", "UDP"}}) {
		places = append(places, fmt.Sprint(fault.Line, " ", fault.Field))
		if fault.Message == "" || fault.Cure == "" {
			t.Errorf("%+v lacks a message or a cure", fault)
		}
	}
	if want := []string{"7 spec.ports[1].prot", "8 spec.selektor"}; !slices.Equal(places, want) {
		t.Errorf("the faults are at %q, want %q", places, want)
	}
	if service.Name != "db" || service.Spec.ClusterIP != "10.0.0.1" || service.Spec.Ports[0].Protocol != corev1.ProtocolUDP {
		t.Errorf("it has read %+v", service.Spec)
	}
}
