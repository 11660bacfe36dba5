package kube

import (
	"maps"
	"regexp"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	labelName      = "app.kubernetes.io/name"
	labelInstance  = "app.kubernetes.io/instance"
	labelManagedBy = "app.kubernetes.io/managed-by"
)

// Labels returns those of every object that the appliance creates.
func (c *Client) Labels() map[string]string {
	labels := map[string]string{labelName: FieldManager, labelManagedBy: FieldManager}
	if c.Instance != "" {
		labels[labelInstance] = c.Instance
	}
	return labels
}

// MissingLabels returns those of our labels that an object lacks. One that
// another tool manages is left as it is.
func (c *Client) MissingLabels(have metav1.Object) map[string]string {
	if manager := have.GetLabels()[labelManagedBy]; manager != "" && manager != FieldManager {
		return nil
	}
	missing := c.Labels()
	maps.DeleteFunc(missing, func(key, _ string) bool {
		_, set := have.GetLabels()[key]
		return set
	})
	return missing
}

// MetadataFor returns the metadata of a write to a Secret or Lease of our own. It
// adds the missing labels, and makes the write fail unless the object is still as it was read.
func (c *Client) MetadataFor(read metav1.Object) metav1.ObjectMeta {
	meta := metav1.ObjectMeta{
		ResourceVersion: read.GetResourceVersion(), Labels: c.MissingLabels(read), Annotations: map[string]string{},
	}
	if meta.Labels[labelInstance] != "" {
		// Argo CD can track by this label. It would prune the node's identity, which is in no manifest.
		meta.Annotations["argocd.argoproj.io/compare-options"] = "IgnoreExtraneous"
		meta.Annotations["argocd.argoproj.io/sync-options"] = "Prune=false,Delete=false"
	}
	return meta
}

var illegalInKey = regexp.MustCompile(`[^-._a-zA-Z0-9]`)

// SecretKey makes text fit to be a key of a Secret.
func SecretKey(text string) string { return illegalInKey.ReplaceAllLiteralString(text, "_") }
