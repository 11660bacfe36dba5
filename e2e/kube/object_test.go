//go:build linux

package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/dynamic"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var (
	ingresses          = schema.GroupVersionResource{Group: "networking.k8s.io", Version: "v1", Resource: "ingresses"}
	services           = schema.GroupVersionResource{Version: "v1", Resource: "services"}
	secrets            = schema.GroupVersionResource{Version: "v1", Resource: "secrets"}
	events             = schema.GroupVersionResource{Version: "v1", Resource: "events"}
	serviceAccounts    = schema.GroupVersionResource{Version: "v1", Resource: "serviceaccounts"}
	accessReviews      = schema.GroupVersionResource{Group: "authorization.k8s.io", Version: "v1", Resource: "subjectaccessreviews"}
	connectors         = schema.GroupVersionResource{Group: "tsappliance.io", Version: "v1alpha1", Resource: "connectors"}
	operatorConnectors = schema.GroupVersionResource{Group: "tailscale.com", Version: "v1alpha1", Resource: "connectors"}
)

// scope is the administrator's view of one namespace, or of what is in none.
type scope struct {
	*cluster
	namespace string
}

func (c *cluster) global() scope { return scope{cluster: c} }

func (s scope) resource(r schema.GroupVersionResource) dynamic.ResourceInterface {
	return s.admin.Resource(r).Namespace(s.namespace)
}

// parse splits a YAML stream into its objects.
func parse(t *testing.T, text string) (objects []*unstructured.Unstructured) {
	t.Helper()
	for decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(text)); ; {
		o := new(unstructured.Unstructured)
		err := decoder.Decode(&o.Object)
		if errors.Is(err, io.EOF) {
			return objects
		}
		lab.Must(t, "parse "+text, err)
		if o.Object != nil {
			objects = append(objects, o)
		}
	}
}

// convert gives an object, or a list, the type T.
func convert[T any](t *testing.T, from json.Marshaler) (to T) {
	t.Helper()
	text, err := from.MarshalJSON()
	lab.Must(t, "encode", err)
	lab.Must(t, "decode", json.Unmarshal(text, &to))
	return to
}

func (s scope) put(ctx context.Context, o *unstructured.Unstructured) error {
	r, _ := meta.UnsafeGuessKindToResource(o.GroupVersionKind())
	if o.GetKind() == "Gateway" {
		r.Resource = "gateways" // the guess is "gatewaies"
	}
	_, err := s.resource(r).Apply(ctx, o.GetName(), o, metav1.ApplyOptions{FieldManager: "test", Force: true})
	return err
}

// apply creates or replaces the objects of some YAML streams.
func (s scope) apply(t *testing.T, texts ...string) {
	t.Helper()
	for _, o := range parse(t, strings.Join(texts, "\n---\n")) {
		lab.Must(t, "apply "+o.GetKind()+" "+o.GetName(), s.put(t.Context(), o))
	}
}

// patch applies a merge patch, which is written in YAML.
func (s scope) patch(t *testing.T, r schema.GroupVersionResource, name, patch string, subresource ...string) {
	t.Helper()
	body, err := json.Marshal(parse(t, patch)[0].Object)
	lab.Must(t, "encode "+patch, err)
	_, err = s.resource(r).Patch(t.Context(), name, types.MergePatchType, body, metav1.PatchOptions{FieldManager: "test"}, subresource...)
	lab.Must(t, "patch "+name, err)
}

func (s scope) delete(t *testing.T, r schema.GroupVersionResource, name string) {
	t.Helper()
	lab.Must(t, "delete "+name, s.resource(r).Delete(t.Context(), name, metav1.DeleteOptions{}))
}

func get[T any](t *testing.T, s scope, r schema.GroupVersionResource, name string) T {
	t.Helper()
	o, err := s.resource(r).Get(t.Context(), name, metav1.GetOptions{})
	lab.Must(t, "get "+r.Resource+"/"+name, err)
	return convert[T](t, o)
}

// installCRD waits until the new resource can be listed.
func (c *cluster) installCRD(t *testing.T, text, version string) {
	t.Helper()
	c.global().apply(t, text)
	plural, group, _ := strings.Cut(parse(t, text)[0].GetName(), ".")
	lab.WaitFor(t, "the CRD of "+group, func() error {
		_, err := c.admin.Resource(schema.GroupVersionResource{Group: group, Version: version, Resource: plural}).List(t.Context(), metav1.ListOptions{})
		return err
	})
}

// differs returns an error unless got equals want. Nil equals empty.
func differs[T any](got, want T) error {
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		return fmt.Errorf("(-want +got)\n%s", diff)
	}
	return nil
}
