package manifest

import (
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// A Gateway has no pod or load balancer of its own to bear the labels and annotations of its infrastructure. If the
// admin allows it, they go on an ExternalName Service for its address, which is where external-dns looks for them.

// gatewayService is the one for a Gateway.
type gatewayService struct {
	ref kube.Ref
	// have is nil if there is none yet.
	have     *corev1.Service
	isWanted bool
}

func infrastructureOf(o *Object) gatewayv1.GatewayInfrastructure {
	return ptr.Deref(o.Value.(*gatewayv1.Gateway).Spec.Infrastructure, gatewayv1.GatewayInfrastructure{})
}

func (g *gateway) readInfrastructure() {
	infrastructure, origin := infrastructureOf(g.object), g.object.origin("spec.infrastructure")
	isWanted := len(infrastructure.Labels)+len(infrastructure.Annotations) > 0
	for _, key := range slices.Sorted(maps.Keys(infrastructure.Annotations)) {
		if isOurKey(string(key)) && !g.enforces(string(key), string(infrastructure.Annotations[key])) {
			g.warn(origin, exposure.AnnotationIgnored, fmt.Sprintf("%.100q has no effect there", key), "put it among the Gateway's own annotations")
		}
	}
	if !g.Gateways.MakesServices || !g.InCluster {
		if isWanted && !g.Gateways.MakesServices {
			g.warn(origin, exposure.SettingIgnored, "its labels and annotations are put on nothing",
				"if external-dns or another tool needs them, run with --gateway-services")
		}
		return
	}
	service := &gatewayService{ref: kube.Ref{Kind: kube.KindService, Namespace: g.object.Namespace, Name: joinLabel("ts", g.object.Name)}, isWanted: isWanted}
	if o := g.find(service.ref); o != nil && metav1.IsControlledBy(o.Value, g.object.Value) {
		service.have = o.Value.(*corev1.Service)
	} else if o != nil {
		if isWanted {
			g.warn(origin, exposure.SettingIgnored, fmt.Sprintf("its labels and annotations are put on nothing, since %s is another's", service.ref),
				"delete that Service, or rename the Gateway")
		}
		return
	}
	g.subject(g.object).service = service
}

// ServiceChange returns the Service to save for a Gateway, or the one to delete. Both are nil if all is as it should be.
func (s *Subject) ServiceChange(standing Standing) (save *corev1.Service, remove *kube.Ref) {
	switch {
	case s.service == nil || !s.service.isWanted && s.service.have == nil:
		return nil, nil
	case !s.service.isWanted:
		return nil, &s.service.ref
	case !standing.live():
		return nil, nil
	}
	infrastructure, have := infrastructureOf(s.Object), ptr.Deref(s.service.have, corev1.Service{})
	labels, annotations := plainMap(infrastructure.Labels), plainMap(infrastructure.Annotations)
	isOurs := func(key, _ string) bool { return isOurKey(key) } // it must not be exposed in its turn
	maps.DeleteFunc(labels, isOurs)
	maps.DeleteFunc(annotations, isOurs)
	labels[gatewayv1.GatewayNameLabelKey] = joinLabel(s.Name)
	address := standing.addressesOf(corev1.IPv4Protocol)[0]
	if hasLabels(have.Labels, labels) && hasLabels(have.Annotations, annotations) && have.Spec.ExternalName == address &&
		have.Annotations[annotationServiceOf] == fmt.Sprint(s.Value.GetGeneration()) {
		return nil, nil
	}
	annotations[annotationServiceOf] = fmt.Sprint(s.Value.GetGeneration())
	gateway := kube.TypeMeta(kube.KindGateway)
	return &corev1.Service{
		TypeMeta: kube.TypeMeta(kube.KindService),
		ObjectMeta: metav1.ObjectMeta{
			Namespace: s.Namespace, Name: s.service.ref.Name, ResourceVersion: have.ResourceVersion, Labels: labels, Annotations: annotations,
			OwnerReferences: []metav1.OwnerReference{{APIVersion: gateway.APIVersion, Kind: gateway.Kind, Name: s.Name, UID: s.Value.GetUID(), Controller: new(true)}},
		},
		Spec: corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: address},
	}, nil
}

// annotationServiceOf has the generation of the Gateway that a Service was made from, so that a label which is removed goes.
const annotationServiceOf = "gateway.tsappliance.io/generation"
