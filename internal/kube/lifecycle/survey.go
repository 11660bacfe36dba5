// Package lifecycle has the steps of moving in and out of a cluster. To migrate, it copies the state of each proxy
// of a stopped Tailscale operator to where --node-per-object looks for it, and releases the object. To
// uninstall, it waits for pods and removes Roles. It starts no goroutines.
package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/kube/secrets"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
)

// These are the operator's.
const (
	finalizer      = "tailscale.com/finalizer"
	managed        = "tailscale.com/managed=true"
	labelParent    = "tailscale.com/parent-resource"
	labelNamespace = "tailscale.com/parent-resource-ns"
	labelType      = "tailscale.com/parent-resource-type"
)

var parentKinds = map[string]kube.Kind{
	"ingress": kube.KindIngress, "svc": kube.KindService, "connector": kube.KindOperatorConnector,
}

// MigrateOptions say where the operator is, and where the appliance.
type MigrateOptions struct {
	OperatorNamespace string
	// State is the Secret that the appliance is given as --state-secret.
	State *secrets.State
	// Classes are those that the appliance serves.
	Classes []string
}

// Step is what becomes of one object, or of something else of the operator's.
type Step struct {
	Object string
	// Node is the name that the operator's proxy had.
	Node string
	// Stays says why it is left with the operator. It is empty for one that moves.
	Stays string
	// Done is set if an earlier run has moved it.
	Done bool
	// From and To are the two Secrets of one that moves.
	From, To kube.Ref

	ref    kube.Ref
	value  metav1.Object
	source *corev1.Secret
	target *secrets.State
}

// Format prints no key, whatever the verb.
func (s Step) Format(f fmt.State, _ rune) { fmt.Fprint(f, s.Object) }

// Survey is what a migration would do.
type Survey struct {
	Steps []Step
	// Running names the workloads and pods that must stop first.
	Running []string
}

// SurveyOperator changes nothing.
func SurveyOperator(ctx context.Context, client *kube.Client, opts MigrateOptions) (Survey, error) {
	secrets, err := kube.List[corev1.Secret](ctx, client, kube.Ref{Kind: kube.KindSecret, Namespace: opts.OperatorNamespace}, managed)
	if err != nil {
		return Survey{}, err
	}
	byParent := map[kube.Ref][]*corev1.Secret{}
	for i := range secrets {
		byParent[parentOf(&secrets[i])] = append(byParent[parentOf(&secrets[i])], &secrets[i])
	}
	var survey Survey
	for _, kind := range slices.Sorted(maps.Values(parentKinds)) {
		objects, _, err := kube.NewFeed(client, kube.Ref{Kind: kind}, manifest.Constructor(kind), zap.NewNop(), nil).List(ctx)
		if err != nil && !apierrors.IsNotFound(err) { // the Connector's CRD may be absent
			return Survey{}, fmt.Errorf("list %s: %w", kind.Info().Plural, err)
		}
		for _, value := range objects {
			o := &manifest.Object{Ref: kube.RefOf(kind, value), Role: manifest.Candidate, Value: value}
			steps, err := stepsFor(ctx, o, byParent[o.Ref], opts)
			if err != nil {
				return Survey{}, err
			}
			survey.Steps = append(survey.Steps, steps...)
			delete(byParent, o.Ref)
		}
	}
	for parent := range byParent {
		survey.Steps = append(survey.Steps, leftOver(parent))
	}
	slices.SortStableFunc(survey.Steps, func(a, b Step) int { return cmp.Compare(a.Object, b.Object) })
	survey.Running, err = running(ctx, client, opts.OperatorNamespace, survey.Steps)
	return survey, err
}

func parentOf(child metav1.Object) kube.Ref {
	labels := child.GetLabels()
	parent := kube.Ref{Kind: cmp.Or(parentKinds[labels[labelType]], kube.Kind(labels[labelType])), Name: labels[labelParent]}
	if parent.Kind == kube.KindIngress || parent.Kind == kube.KindService {
		parent.Namespace = labels[labelNamespace]
	}
	if parent.Name == "" {
		return kube.RefOf(kube.KindSecret, child)
	}
	return parent
}

func leftOver(parent kube.Ref) Step {
	step := Step{Object: parent.String(), Stays: "this kind is not served"}
	switch {
	case slices.Contains(slices.Collect(maps.Values(parentKinds)), parent.Kind):
		step.Stays = "the object no longer exists, and only its proxy's state is left"
	case parent.Kind == "proxygroup":
		step.Stays = "a proxy group's replicas are not taken over; run replicas of ours with --proxy-group"
	case parent.Kind == kube.KindSecret:
		step.Stays = "it belongs to no single proxy"
	}
	return step
}

// stepsFor returns none for an object that the operator has nothing to do with.
func stepsFor(ctx context.Context, o *manifest.Object, found []*corev1.Secret, opts MigrateOptions) ([]Step, error) {
	if len(found) == 0 && !manifest.HeldByOperator(o) {
		return nil, nil
	}
	step := Step{Object: o.String(), ref: o.Ref, value: o.Value, Stays: manifest.WhyNoNode(o, opts.Classes)}
	if len(found) == 0 {
		step.Stays = cmp.Or(step.Stays, "it has no state Secret in "+opts.OperatorNamespace+"; to serve it as a new node, remove its finalizer")
		return []Step{step}, nil
	}
	slices.SortFunc(found, func(a, b *corev1.Secret) int { return cmp.Compare(a.Name, b.Name) })
	step.source, step.target = found[0], opts.State.Beside(nodeset.Name(step.Object))
	step.From, step.To = kube.RefOf(kube.KindSecret, step.source), step.target.Ref()
	step.Node = strings.TrimSuffix(string(step.source.Data["device_fqdn"]), ".")
	holding, err := step.target.Holds(ctx, step.source)
	switch {
	case step.Stays != "":
	case !secrets.HasIdentity(step.source):
		step.Stays = "its proxy has never logged in; to serve it as a new node, remove its finalizer"
	case holding == secrets.HoldsAnother:
		step.Stays = step.To.String() + " holds another node; to take over the operator's, stop the appliance and delete that Secret"
	default:
		step.Done = holding == secrets.HoldsSame && !slices.Contains(o.Value.GetFinalizers(), finalizer)
	}
	steps := []Step{step}
	for _, other := range found[1:] {
		steps = append(steps, Step{Object: step.Object, Stays: "an object gets one node, so the replica in " + other.Name + " is left"})
	}
	return steps, err
}
