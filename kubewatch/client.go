// Package kubewatch is the appliance's side of a Kubernetes API server. A
// [Watcher] turns the objects that it is told to watch into Specs, and writes
// back their status and Events. A [StateSecret] keeps the node's identity, and a
// [Group] what replicas share.
//
// It adds no finalizer, and stays within its namespaces. Nothing in it is on the
// path of traffic, so an API server that is down stops none. Each part runs until
// its context ends.
package kubewatch

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/manifest"
)

const (
	fieldManager    = "tsappliance"
	requestTimeout  = 15 * time.Second
	kindEvent       = manifest.Kind("event")
	kindLease       = manifest.Kind("lease")
	kindPod         = manifest.Kind("pod")
	kindRole        = manifest.Kind("role")
	kindRoleBinding = manifest.Kind("rolebinding")
)

// resource is how the API server knows a kind.
type resource struct {
	schema.GroupVersionResource
	kind string
}

func newResource(group, version, plural, kind string) resource {
	return resource{schema.GroupVersionResource{Group: group, Version: version, Resource: plural}, kind}
}

var resources = map[manifest.Kind]resource{
	manifest.KindIngress:           newResource("networking.k8s.io", "v1", "ingresses", "Ingress"),
	manifest.KindService:           newResource("", "v1", "services", "Service"),
	manifest.KindEndpointSlice:     newResource("discovery.k8s.io", "v1", "endpointslices", "EndpointSlice"),
	manifest.KindSecret:            newResource("", "v1", "secrets", "Secret"),
	manifest.KindConnector:         newResource("tsappliance.io", "v1alpha1", "connectors", "Connector"),
	manifest.KindOperatorConnector: newResource("tailscale.com", "v1alpha1", "connectors", "Connector"),
	kindLease:                      newResource("coordination.k8s.io", "v1", "leases", "Lease"),
	kindEvent:                      newResource("", "v1", "events", "Event"),
	kindPod:                        newResource("", "v1", "pods", "Pod"),
	kindRole:                       newResource("rbac.authorization.k8s.io", "v1", "roles", "Role"),
	kindRoleBinding:                newResource("rbac.authorization.k8s.io", "v1", "rolebindings", "RoleBinding"),
}

func (r resource) typeMeta() metav1.TypeMeta {
	return metav1.TypeMeta{APIVersion: r.GroupVersion().String(), Kind: r.kind}
}

// Pod names the pod that this process runs in. Either field may be empty.
type Pod struct{ Name, UID string }

// Client reaches some namespaces of an API server. It is client-go's dynamic client:
// the typed one would double the size of the binary for kinds that are never used.
type Client struct {
	// Instance, set before use, is the label app.kubernetes.io/instance of all that is created.
	Instance string

	api dynamic.Interface
	// namespace is home: it has the pod's own objects, and those that are watched by name.
	namespace  string
	namespaces []string
	pod        Pod
	// manager owns the fields that are written.
	manager string
}

// NewClient contacts nothing. The first namespace is home.
func NewClient(config *rest.Config, namespaces []string, pod Pod) (*Client, error) {
	config = rest.CopyConfig(config)
	config.UserAgent, config.QPS, config.Burst = fieldManager, 100, 400
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return failureTap{next} })
	api, err := dynamic.NewForConfig(config)
	return &Client{api: api, namespace: namespaces[0], namespaces: namespaces, pod: pod, manager: fieldManager}, err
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

func (c *Client) ref(kind manifest.Kind, name string) manifest.Ref {
	if kind == manifest.KindOperatorConnector {
		return manifest.Ref{Kind: kind, Name: name}
	}
	return manifest.Ref{Kind: kind, Namespace: c.namespace, Name: name}
}

func (c *Client) endpoint(ref manifest.Ref) dynamic.ResourceInterface {
	return c.api.Resource(resources[ref.Kind].GroupVersionResource).Namespace(ref.Namespace)
}

func (c *Client) get(ctx context.Context, ref manifest.Ref, into metav1.Object) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	raw, err := c.endpoint(ref).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	return runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, into)
}

// getOrCreate creates by applying, which unlike a plain create a Role can limit by name.
func (c *Client) getOrCreate(ctx context.Context, ref manifest.Ref, into metav1.Object) error {
	if err := c.get(ctx, ref, into); !apierrors.IsNotFound(err) {
		return err
	}
	meta := c.metadataFor(new(metav1.ObjectMeta))
	meta.Name = ref.Name
	body, err := json.Marshal(metav1.PartialObjectMetadata{TypeMeta: resources[ref.Kind].typeMeta(), ObjectMeta: meta})
	if err != nil {
		return err
	}
	if err := c.patch(ctx, ref, types.ApplyPatchType, body); err != nil {
		return err
	}
	return c.get(ctx, ref, into)
}

// merge patches in the fields that are set. If they include a resource version, it
// fails with a conflict unless the object still has that.
func (c *Client) merge(ctx context.Context, ref manifest.Ref, fields metav1.Object) error {
	body, err := json.Marshal(fields)
	if err != nil {
		return err
	}
	return c.patch(ctx, ref, types.MergePatchType, body)
}

// remove counts an object that is gone as removed.
func (c *Client) remove(ctx context.Context, ref manifest.Ref) error {
	if err := c.endpoint(ref).Delete(ctx, ref.Name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
		return errors.New(access{Ref: ref, verbs: []string{"delete"}}.explain(err, exposure.StateNotSaved).String())
	}
	return nil
}

// applied is the body of a server-side apply.
type applied[S comparable] struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        metav1.ObjectMeta `json:"metadata"`
	Status          S                 `json:"status,omitzero"`
}

// apply makes the fields in status ours, and removes the other ones that were.
func apply[S comparable](ctx context.Context, c *Client, ref manifest.Ref, uid types.UID, status S, subresource ...string) error {
	body, err := json.Marshal(applied[S]{resources[ref.Kind].typeMeta(), metav1.ObjectMeta{Name: ref.Name, UID: uid}, status})
	if err != nil {
		return err
	}
	return c.patch(ctx, ref, types.ApplyPatchType, body, subresource...)
}

func (c *Client) patch(ctx context.Context, ref manifest.Ref, kind types.PatchType, body []byte, subresource ...string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	options := metav1.PatchOptions{FieldManager: c.manager}
	if kind == types.ApplyPatchType {
		options.Force = new(true)
	}
	_, err := c.endpoint(ref).Patch(ctx, ref.Name, kind, body, options, subresource...)
	return err
}
