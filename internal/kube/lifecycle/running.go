package lifecycle

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// workload has what is needed of a Deployment or a StatefulSet.
type workload struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Replicas *int32                 `json:"replicas"`
		Template corev1.PodTemplateSpec `json:"template"`
	} `json:"spec"`
}

func isOperator(pod metav1.ObjectMeta, spec corev1.PodSpec) bool {
	return pod.Labels["app"] == "operator" || slices.ContainsFunc(spec.Containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Env, func(v corev1.EnvVar) bool { return v.Name == "OPERATOR_SECRET" })
	})
}

// running finds the operator, and the proxies of the objects that move or have moved. Two
// processes with one node key would take turns at being reachable.
func running(ctx context.Context, client *kube.Client, namespace string, steps []Step) (names []string, err error) {
	moving := map[kube.Ref]bool{}
	for _, step := range steps {
		moving[step.ref] = moving[step.ref] || step.Stays == ""
	}
	for _, kind := range []kube.Kind{kube.KindDeployment, kube.KindStatefulSet} {
		workloads, err := kube.List[workload](ctx, client, kube.Ref{Kind: kind, Namespace: namespace}, "")
		if err != nil {
			return nil, err
		}
		for _, w := range workloads {
			if ptr.Deref(w.Spec.Replicas, 1) > 0 && (moving[parentOf(&w)] || isOperator(w.Spec.Template.ObjectMeta, w.Spec.Template.Spec)) {
				names = append(names, string(kind)+"/"+w.Name)
			}
		}
	}
	pods, err := kube.List[corev1.Pod](ctx, client, kube.Ref{Kind: kube.KindPod, Namespace: namespace}, "")
	for _, pod := range pods {
		ended := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
		if !ended && (moving[parentOf(&pod)] || isOperator(pod.ObjectMeta, pod.Spec)) {
			names = append(names, "pod/"+pod.Name)
		}
	}
	return names, err
}

// Appliances returns the state Secret of each workload of ours that runs with --node-per-object.
// The namespace may be empty, for all.
func Appliances(ctx context.Context, client *kube.Client, namespace string) (secrets []kube.Ref, err error) {
	var workloads []workload
	for _, kind := range []kube.Kind{kube.KindDeployment, kube.KindStatefulSet} {
		ofKind, err := kube.List[workload](ctx, client, kube.Ref{Kind: kind, Namespace: namespace}, "app.kubernetes.io/name=tsappliance")
		if err != nil {
			return nil, err
		}
		workloads = append(workloads, ofKind...)
	}
	for _, w := range workloads {
		for _, container := range w.Spec.Template.Spec.Containers {
			for _, arg := range container.Args {
				name, isState := strings.CutPrefix(arg, "--state-secret=")
				if isState && slices.Contains(container.Args, "--node-per-object") {
					secrets = append(secrets, kube.Ref{Kind: kube.KindSecret, Namespace: w.Namespace, Name: name})
				}
			}
		}
	}
	return secrets, nil
}
