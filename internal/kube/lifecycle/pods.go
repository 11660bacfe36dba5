package lifecycle

import (
	"context"
	"fmt"
	"strings"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const podPollInterval = 500 * time.Millisecond

// PodSelector names one pod, which a Role can allow by name, or those with some labels.
type PodSelector struct{ name, labels string }

// ParsePodSelector reads NAME or LABEL=VALUE[,LABEL=VALUE...].
func ParsePodSelector(text string) (PodSelector, error) {
	if validation.IsDNS1123Subdomain(text) == nil {
		return PodSelector{name: text}, nil
	}
	if _, err := labels.Parse(text); err != nil || !strings.Contains(text, "=") {
		return PodSelector{}, fmt.Errorf("%q selects no pods; give a pod's name, or LABEL=VALUE", text)
	}
	return PodSelector{labels: text}, nil
}

// AwaitPods waits until the selected pods of the first namespace have stopped. It
// fails if one is not even being deleted after patience. One that is gets its own grace
// period on top, and then counts as stopped: on a node that is lost, it would never go.
func AwaitPods(ctx context.Context, c *kube.Client, selectors []PodSelector, patience time.Duration, log *zap.Logger) error {
	deadline := time.Now().Add(patience)
	for _, selector := range selectors {
		if err := awaitSelected(ctx, c, selector, deadline, log); err != nil {
			return err
		}
	}
	return nil
}

func awaitSelected(ctx context.Context, c *kube.Client, selector PodSelector, deadline time.Time, log *zap.Logger) error {
	var grace time.Duration
	for announced := false; ; {
		pods, err := runningPods(ctx, c, selector)
		if err == nil && len(pods) == 0 {
			return nil
		}
		if err == nil && !announced {
			announced = true
			log.Info("waiting for a pod to stop", zap.String("pod", pods[0].GetName()))
		}
		for _, pod := range pods {
			grace = max(grace, time.Duration(ptr.Deref(pod.GetDeletionGracePeriodSeconds(), 0))*time.Second)
			if pod.GetDeletionTimestamp() == nil && time.Now().After(deadline) {
				return fmt.Errorf("the pod %s is running and is not being deleted, so nothing was removed; stop it first", pod.GetName())
			}
		}
		if time.Now().After(deadline.Add(grace)) {
			if err == nil {
				log.Warn("going on without a pod that has outlasted its grace period", zap.String("pod", pods[0].GetName()))
			}
			return err
		}
		if !retry.Sleep(ctx, podPollInterval, nil) {
			return ctx.Err()
		}
	}
}

func runningPods(ctx context.Context, c *kube.Client, selector PodSelector) (running []unstructured.Unstructured, err error) {
	ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	ref, options := c.Ref(kube.KindPod, selector.name), metav1.ListOptions{LabelSelector: selector.labels}
	if selector.name != "" {
		options.FieldSelector = fields.OneTermEqualSelector("metadata.name", selector.name).String()
	}
	list, err := c.Resource(ref).List(ctx, options)
	if err != nil {
		return nil, kube.Access{Ref: ref, Verbs: []string{"list"}}.AsError(err, exposure.APIUnreachable)
	}
	for _, pod := range list.Items {
		phase, _, _ := unstructured.NestedString(pod.Object, "status", "phase") // a pod with none has yet to run
		if phase != string(corev1.PodSucceeded) && phase != string(corev1.PodFailed) {
			running = append(running, pod)
		}
	}
	return running, nil
}
