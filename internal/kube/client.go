// Package kube is the client of a Kubernetes API server: requests, watches, and what to
// tell the user when one is refused. It leaves the meaning
// of objects to its callers. A [Feed] runs until its context ends.
package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	// FieldManager owns the fields that an appliance writes, unless it is one of a group.
	FieldManager = "tsappliance"
	// RequestTimeout bounds each request but a watch.
	RequestTimeout = 15 * time.Second
	// BatchTime spaces the work on changes that come in a burst.
	BatchTime = 20 * time.Millisecond
)

// Pod names the pod that this process runs in. Either field may be empty.
type Pod struct{ Name, UID string }

// Client reaches some namespaces of an API server. It is client-go's dynamic client:
// the typed one would double the size of the binary for kinds that are never used.
type Client struct {
	// Instance, set before use, is the label app.kubernetes.io/instance of all that is created.
	Instance string

	config     *rest.Config
	api        dynamic.Interface
	discovery  *discovery
	namespaces []string
	pod        Pod
	// manager owns the fields that are written.
	manager string
}

// NewClient contacts nothing. The first namespace is home.
func NewClient(config *rest.Config, namespaces []string, pod Pod) (*Client, error) {
	config = rest.CopyConfig(config)
	config.UserAgent, config.QPS, config.Burst = FieldManager, 100, 400
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return failureTap{next} })
	api, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	plain, err := rest.UnversionedRESTClientFor(dynamic.ConfigFor(config))
	return &Client{config: config, api: api, discovery: &discovery{api: plain}, namespaces: namespaces, pod: pod, manager: FieldManager}, err
}

// Unqueued returns a Client whose requests do not wait behind those of c.
func (c *Client) Unqueued() *Client {
	other := *c
	other.api = dynamic.NewForConfigOrDie(c.config) // NewClient has made one of the same
	return &other
}

// failureTap ends a request's retries at its first broken connection, if its
// context came from withoutRetries. client-go would try for ten seconds, and then
// report a watch that failed as one that is empty.
type failureTap struct{ next http.RoundTripper }

type failKey struct{}

func withoutRetries(ctx context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, fail := context.WithCancelCause(ctx)
	return context.WithValue(ctx, failKey{}, fail), fail
}

func (t failureTap) RoundTrip(r *http.Request) (*http.Response, error) {
	resp, err := t.next.RoundTrip(r)
	if fail, ok := r.Context().Value(failKey{}).(context.CancelCauseFunc); ok && err != nil {
		fail(err)
	}
	return resp, err
}

// Namespace returns the first namespace, which has the pod's own objects.
func (c *Client) Namespace() string { return c.namespaces[0] }

// Namespaces returns all that are watched. The caller must not change them.
func (c *Client) Namespaces() []string { return c.namespaces }

// Pod returns the pod that this process runs in.
func (c *Client) Pod() Pod { return c.pod }

// Manager returns the field manager of all writes.
func (c *Client) Manager() string { return c.manager }

// WriteAsGroup, called before use, gives all replicas of a group the same field manager.
func (c *Client) WriteAsGroup(name string) { c.manager = FieldManager + "-" + name }

// Ref names an object in the first namespace, or one that has none.
func (c *Client) Ref(kind Kind, name string) Ref {
	if kind.Info().ClusterScoped {
		return Ref{Kind: kind, Name: name}
	}
	return Ref{Kind: kind, Namespace: c.Namespace(), Name: name}
}

// Resource reaches the objects of ref's kind and namespace.
func (c *Client) Resource(ref Ref) dynamic.ResourceInterface {
	return c.api.Resource(resourceOf(ref.Kind)).Namespace(ref.Namespace)
}

// Get reads one object.
func (c *Client) Get(ctx context.Context, ref Ref, into metav1.Object) error {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	raw, err := c.Resource(ref).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	return runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, into)
}

// List reads the objects of ref's kind and namespace that have some labels.
func List[T any](ctx context.Context, c *Client, ref Ref, selector string) ([]T, error) {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	list, err := c.Resource(ref).List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", resourceOf(ref.Kind).Resource, err)
	}
	items := make([]T, len(list.Items))
	for i, raw := range list.Items {
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, &items[i]); err != nil {
			return nil, err
		}
	}
	return items, nil
}

// GetOrCreate creates by applying, which unlike a plain create a Role can limit by name.
func (c *Client) GetOrCreate(ctx context.Context, ref Ref, into metav1.Object) error {
	if err := c.Get(ctx, ref, into); !apierrors.IsNotFound(err) {
		return err
	}
	meta := c.MetadataFor(new(metav1.ObjectMeta))
	meta.Name = ref.Name
	body, err := json.Marshal(metav1.PartialObjectMetadata{TypeMeta: TypeMeta(ref.Kind), ObjectMeta: meta})
	if err != nil {
		return err
	}
	if err := c.Patch(ctx, ref, types.ApplyPatchType, body); err != nil {
		return err
	}
	return c.Get(ctx, ref, into)
}

// Merge patches in the fields that are set. If they include a resource version, it
// fails with a conflict unless the object still has that. It gives them the new version.
func (c *Client) Merge(ctx context.Context, ref Ref, fields metav1.Object) error {
	body, err := json.Marshal(fields)
	if err != nil {
		return err
	}
	written, err := c.patch(ctx, ref, types.MergePatchType, body)
	if err == nil {
		fields.SetResourceVersion(written.GetResourceVersion())
	}
	return err
}

// Save creates an object, or replaces the version of it that value names. It gives value the new version.
func (c *Client) Save(ctx context.Context, ref Ref, value metav1.Object) error {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(value)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	raw := &unstructured.Unstructured{Object: fields}
	if value.GetResourceVersion() == "" {
		raw, err = c.Resource(ref).Create(ctx, raw, metav1.CreateOptions{FieldManager: c.manager})
	} else {
		raw, err = c.Resource(ref).Update(ctx, raw, metav1.UpdateOptions{FieldManager: c.manager})
	}
	if err == nil {
		value.SetResourceVersion(raw.GetResourceVersion())
	}
	return err
}

// Delete deletes one object.
func (c *Client) Delete(ctx context.Context, ref Ref) error {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	return c.Resource(ref).Delete(ctx, ref.Name, metav1.DeleteOptions{})
}

// Remove counts an object that is gone as removed.
func (c *Client) Remove(ctx context.Context, ref Ref) error {
	if err := c.Delete(ctx, ref); err != nil && !apierrors.IsNotFound(err) {
		return Access{Ref: ref, Verbs: []string{"delete"}}.AsError(err, exposure.StateNotSaved)
	}
	return nil
}

// applied is the body of a server-side apply.
type applied[S comparable] struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        metav1.ObjectMeta `json:"metadata"`
	Status          S                 `json:"status,omitzero"`
}

// Apply makes the fields in status ours, and removes the other ones that were.
func Apply[S comparable](ctx context.Context, c *Client, ref Ref, uid types.UID, status S, subresource ...string) error {
	body, err := json.Marshal(applied[S]{TypeMeta(ref.Kind), metav1.ObjectMeta{Name: ref.Name, UID: uid}, status})
	if err != nil {
		return err
	}
	return c.Patch(ctx, ref, types.ApplyPatchType, body, subresource...)
}

// Patch writes one object. An apply takes fields from other managers.
func (c *Client) Patch(ctx context.Context, ref Ref, kind types.PatchType, body []byte, subresource ...string) error {
	_, err := c.patch(ctx, ref, kind, body, subresource...)
	return err
}

func (c *Client) patch(ctx context.Context, ref Ref, kind types.PatchType, body []byte, subresource ...string) (*unstructured.Unstructured, error) {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	options := metav1.PatchOptions{FieldManager: c.manager}
	if kind == types.ApplyPatchType {
		options.Force = new(true)
	}
	return c.Resource(ref).Patch(ctx, ref.Name, kind, body, options, subresource...)
}
