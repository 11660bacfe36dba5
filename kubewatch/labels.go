package kubewatch

import (
	"maps"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	labelName      = "app.kubernetes.io/name"
	labelInstance  = "app.kubernetes.io/instance"
	labelManagedBy = "app.kubernetes.io/managed-by"
)

// labels returns those of every object that the appliance creates.
func (c *Client) labels() map[string]string {
	labels := map[string]string{labelName: fieldManager, labelManagedBy: fieldManager}
	if c.Instance != "" {
		labels[labelInstance] = c.Instance
	}
	return labels
}

// missingLabels returns those of our labels that an object lacks. One that
// another tool manages is left as it is.
func (c *Client) missingLabels(have metav1.Object) map[string]string {
	if manager := have.GetLabels()[labelManagedBy]; manager != "" && manager != fieldManager {
		return nil
	}
	missing := c.labels()
	maps.DeleteFunc(missing, func(key, _ string) bool {
		_, set := have.GetLabels()[key]
		return set
	})
	return missing
}

// metadataFor returns the metadata of a write to a Secret or Lease of our own. It
// adds the missing labels, and makes the write fail unless the object is still as it was read.
func (c *Client) metadataFor(read metav1.Object) metav1.ObjectMeta {
	meta := metav1.ObjectMeta{
		ResourceVersion: read.GetResourceVersion(), Labels: c.missingLabels(read), Annotations: map[string]string{},
	}
	if meta.Labels[labelInstance] != "" {
		// Argo CD can track by this label. It would prune the node's identity, which is in no manifest.
		meta.Annotations["argocd.argoproj.io/compare-options"] = "IgnoreExtraneous"
		meta.Annotations["argocd.argoproj.io/sync-options"] = "Prune=false,Delete=false"
	}
	return meta
}
