package kubewatch

import (
	"context"
	"encoding/json"
	"errors"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// writeProxyServices makes each write on condition that the object is as it was seen. If it is
// not, the watch is about to show how it is.
func (w *writer) writeProxyServices(ctx context.Context, p *pass, changes manifest.ProxyServiceChanges) {
	note := func(namespace string, err error, verbs ...string) {
		if err == nil || apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) {
			return
		}
		w.log.Debug("write for an egress Service", zap.Error(err))
		need := kube.Access{Ref: kube.Ref{Kind: kube.KindService, Namespace: namespace}, Verbs: verbs}
		p.fail(need.Explain(err, exposure.EgressNotWritten))
	}
	for _, ref := range changes.Delete {
		note(ref.Namespace, w.client.Delete(ctx, ref), "delete")
	}
	for _, proxy := range changes.Save {
		note(proxy.Namespace, w.saveProxyService(ctx, proxy), "create", "update")
	}
	for _, pointing := range changes.Point {
		note(pointing.Object.Namespace, w.point(ctx, pointing), "patch")
	}
}

func (w *writer) saveProxyService(ctx context.Context, proxy *corev1.Service) error {
	proxy = proxy.DeepCopy()
	proxy.TypeMeta = kube.TypeMeta(kube.KindService)
	ours := w.client.MetadataFor(proxy)
	for key, value := range ours.Labels {
		metav1.SetMetaDataLabel(&proxy.ObjectMeta, key, value)
	}
	for key, value := range ours.Annotations {
		metav1.SetMetaDataAnnotation(&proxy.ObjectMeta, key, value)
	}
	return w.client.Save(ctx, kube.RefOf(kube.KindService, proxy), proxy)
}

// point rewrites a Service as the operator does. The API server drops what an ExternalName cannot have.
func (w *writer) point(ctx context.Context, pointing manifest.Pointing) error {
	var patch struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Spec     struct {
			Type         corev1.ServiceType `json:"type"`
			ExternalName string             `json:"externalName"`
			Selector     map[string]string  `json:"selector"`
		} `json:"spec"`
	}
	patch.Metadata.ResourceVersion = pointing.Object.Value.GetResourceVersion()
	patch.Spec.Type, patch.Spec.ExternalName = corev1.ServiceTypeExternalName, pointing.ExternalName
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return w.client.Patch(ctx, pointing.Object.Ref, types.MergePatchType, body)
}

// deleteProxyServices leaves the egress Services pointing at nothing.
func (w *Watcher) deleteProxyServices(ctx context.Context) error {
	if len(w.options.Egress.Pods) == 0 {
		return nil
	}
	proxies, err := kube.List[corev1.Service](ctx, w.client, w.client.Ref(kube.KindService, ""), w.options.Egress.ProxyServiceLabel())
	for _, proxy := range proxies {
		err = errors.Join(err, w.client.Remove(ctx, w.client.Ref(kube.KindService, proxy.Name)))
	}
	return err
}
