package kubewatch

import (
	"context"
	"time"

	"go.uber.org/zap"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/kube/cleanup"
	"github.com/tsappliance/tsappliance/internal/kube/group"
	"github.com/tsappliance/tsappliance/internal/kube/statesecret"
)

// Client reaches some namespaces of an API server. Its field Instance, set before use,
// is the label app.kubernetes.io/instance of all that is created.
type Client kube.Client

type (
	// Pod names the pod that this process runs in.
	Pod = kube.Pod
	// PodSelector names one pod, or those with some labels.
	PodSelector = cleanup.PodSelector
	// StateSecret keeps a node's state in a Secret.
	StateSecret = statesecret.StateSecret
	// Group is the replicas that share a Lease, and the Secrets that are named after it.
	Group = group.Group
)

// NewClient contacts nothing. The first namespace has the pod's own objects.
func NewClient(config *rest.Config, namespaces []string, pod Pod) (*Client, error) {
	client, err := kube.NewClient(config, namespaces, pod)
	return (*Client)(client), err
}

// NewStateSecret contacts nothing.
func NewStateSecret(client *Client, name string, log *zap.Logger) *StateSecret {
	return statesecret.New((*kube.Client)(client), name, log)
}

// NewGroup contacts nothing. It makes client write as the group.
func NewGroup(client *Client, name string, log *zap.Logger) (*Group, error) {
	return group.New((*kube.Client)(client), name, log)
}

// ParsePodSelector reads NAME or LABEL=VALUE[,LABEL=VALUE...].
func ParsePodSelector(text string) (PodSelector, error) { return cleanup.ParsePodSelector(text) }

// AwaitPods waits until the selected pods of the first namespace have stopped.
func (c *Client) AwaitPods(ctx context.Context, selectors []PodSelector, patience time.Duration, log *zap.Logger) error {
	return cleanup.AwaitPods(ctx, (*kube.Client)(c), selectors, patience, log)
}

// DeleteRole deletes the Role and the RoleBinding of this name in each namespace but the first.
func (c *Client) DeleteRole(ctx context.Context, name string) error {
	return cleanup.DeleteRole(ctx, (*kube.Client)(c), name)
}
