// Package kubewatch is the appliance's side of a Kubernetes API server. A
// [Watcher] turns the objects that it is told to watch into Specs, and writes
// back their status and Events. A [StateSecret] keeps the node's identity.
//
// It adds no finalizer, and stays within one namespace. Nothing in it is on the
// path of traffic, so an API server that is down stops none. Each part runs until
// its context ends.
package kubewatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/manifest"
)

const (
	fieldManager   = "tsappliance"
	requestTimeout = 15 * time.Second
	kindEvent      = manifest.Kind("event")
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
	kindEvent:                      newResource("", "v1", "events", "Event"),
}

func (r resource) typeMeta() metav1.TypeMeta {
	return metav1.TypeMeta{APIVersion: r.GroupVersion().String(), Kind: r.kind}
}

// Pod names the pod that this process runs in. Either field may be empty.
type Pod struct{ Name, UID string }

// Client reaches one namespace of an API server. It is client-go's dynamic client:
// the typed one would double the size of the binary for kinds that are never used.
type Client struct {
	api       dynamic.Interface
	namespace string
	pod       Pod
}

// NewClient contacts nothing.
func NewClient(config *rest.Config, namespace string, pod Pod) (*Client, error) {
	config = rest.CopyConfig(config)
	config.UserAgent, config.QPS, config.Burst = fieldManager, 100, 400
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return failureTap{next} })
	api, err := dynamic.NewForConfig(config)
	return &Client{api, namespace, pod}, err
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
	options := metav1.PatchOptions{FieldManager: fieldManager}
	if kind == types.ApplyPatchType {
		options.Force = new(true)
	}
	_, err := c.endpoint(ref).Patch(ctx, ref.Name, kind, body, options, subresource...)
	return err
}

// access is what a request needs, in the terms of a Role.
type access struct {
	manifest.Ref // Name is empty for all of the kind
	subresource  string
	verbs        []string
}

func (a access) rule() string {
	r := resources[a.Kind]
	rule := fmt.Sprintf("{apiGroups: [%q], resources: [%s], verbs: [%s]", r.Group, strings.TrimSuffix(r.Resource+"/"+a.subresource, "/"), strings.Join(a.verbs, ", "))
	if a.Name != "" {
		rule += ", resourceNames: [" + a.Name + "]"
	}
	return rule + "}"
}

// explain turns the failure of a request into a Problem. otherwise is the reason
// for one that the server understood and turned down.
func (a access) explain(err error, otherwise exposure.Reason) exposure.Problem {
	what := resources[a.Kind].GroupResource().String()
	refusal, answered := errors.AsType[*apierrors.StatusError](err)
	switch refused := answered && refusal.Status().Code/100 == 4 && !apierrors.IsTooManyRequests(err); {
	case apierrors.IsForbidden(err) && strings.Contains(err.Error(), " cannot "):
		role := "the pod's Role in " + a.Namespace
		if a.Namespace == "" {
			role = "a ClusterRole of the pod's"
		}
		return exposure.NewProblem(exposure.Origin{}, exposure.MissingPermission,
			fmt.Sprintf("the pod may not %s %s", strings.Join(a.verbs, " and "), what), fmt.Sprintf("add to %s: %s", role, a.rule()))
	case apierrors.IsNotFound(err) && slices.Contains(a.verbs, "list"):
		return exposure.NewProblem(exposure.Origin{}, exposure.ResourceNotFound, "the cluster has no resource "+what, "install its CRD")
	case apierrors.IsUnauthorized(err):
		return exposure.NewProblem(exposure.Origin{}, exposure.APIUnreachable, "the API server does not accept the pod's credentials",
			"check its service account, or the kubeconfig").AsWarning()
	case !refused || otherwise == exposure.APIUnreachable:
		// The error's own text differs for each request, and would make many Problems of one.
		return exposure.NewProblem(exposure.Origin{}, exposure.APIUnreachable, "the API server gives no answer, so changes are not seen",
			"check the API server and the way to it; --log-level debug shows the errors").AsWarning()
	}
	return exposure.NewProblem(exposure.Origin{}, otherwise, fmt.Sprintf("write %s %s: %v", what, a.Name, err), "check the cluster's quotas and admission rules")
}
