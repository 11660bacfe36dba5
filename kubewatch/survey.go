package kubewatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"go.uber.org/zap"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// survey is one look at a cluster.
type survey struct {
	client  *kube.Client
	objects []*manifest.Object
	// isRead has the objects that have been asked for, and with no Name, the whole kinds.
	isRead map[kube.Ref]bool
}

// Survey returns the Spec that a cluster would give, if its other controllers were gone and their objects were of our class. It only
// reads. With anyClass that is all Ingresses and Gateways, and otherwise those of the classes in options.
func Survey(ctx context.Context, client *kube.Client, options manifest.Options, anyClass bool) (exposure.Spec, error) {
	s := &survey{client: client, isRead: map[kube.Ref]bool{}}
	namespaces := client.Namespaces()
	if options.AllNamespaces {
		namespaces = []string{metav1.NamespaceAll}
	}
	for _, info := range kube.Kinds() {
		isRoot := manifest.CanBeExposed(info.Kind) || info.OfGatewayAPI
		if !isRoot && !info.IsForeignPolicy && info.Kind != kube.KindEndpointSlice || info.Kind == kube.KindGatewayClass {
			continue
		}
		for _, namespace := range namespaces {
			if info.ClusterScoped && namespace != metav1.NamespaceAll {
				continue
			}
			if err := s.read(ctx, kube.Ref{Kind: info.Kind, Namespace: namespace}, manifest.Candidate); err != nil {
				return exposure.Spec{}, err
			}
		}
	}
	options.InCluster, options.Now, options.Gateways.ClassesUnread, options.Egress.Namespace = true, time.Now(), true, client.Namespace()
	options.DefaultTLSSecret.Namespace = cmp.Or(options.DefaultTLSSecret.Namespace, client.Namespace())
	var differences []exposure.Problem
	for _, o := range s.objects {
		differences = append(differences, manifest.DifferencesFromNginx(o, options)...)
		takeOver(o.Value, options.Classes[0], anyClass)
	}
	for {
		spec, result := manifest.Translate(slices.Clone(s.objects), options)
		count := len(s.objects)
		for ref := range result.Refs {
			if err := s.read(ctx, ref, manifest.Dependency); err != nil {
				return exposure.Spec{}, err
			}
		}
		if len(s.objects) == count {
			spec.Problems = append(spec.Problems, differences...)
			return spec, nil
		}
	}
}

// takeOver changes only our copy.
func takeOver(value metav1.Object, class string, anyClass bool) {
	value.SetFinalizers(nil)
	if !anyClass {
		return
	}
	switch object := value.(type) {
	case *networkingv1.Ingress:
		object.Spec.IngressClassName = &class
	case *gatewayv1.Gateway:
		object.Spec.GatewayClassName = gatewayv1.ObjectName(class)
	}
}

// read takes a kind or an object that the cluster lacks for an empty answer.
func (s *survey) read(ctx context.Context, ref kube.Ref, role manifest.Role) error {
	if s.isRead[ref] || s.isRead[kube.Ref{Kind: ref.Kind}] || s.isRead[kube.Ref{Kind: ref.Kind, Namespace: ref.Namespace}] {
		return nil
	}
	s.isRead[ref] = true
	values, err := s.fetch(ctx, ref)
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("read %s: %w; use a kubeconfig that may get and list it", ref.Kind.Info().Plural, err)
	}
	for _, value := range values {
		s.objects = append(s.objects, &manifest.Object{Ref: kube.RefOf(ref.Kind, value), Role: role, Value: value})
	}
	return nil
}

func (s *survey) fetch(ctx context.Context, ref kube.Ref) ([]metav1.Object, error) {
	ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	if ref.Name == "" || ref.Kind == kube.KindEndpointSlice {
		values, unread, err := kube.NewFeed(s.client, ref, manifest.Constructor(ref.Kind), zap.NewNop(), nil).List(ctx)
		return values, errors.Join(append(unread, err)...)
	}
	if validation.IsDNS1123Subdomain(ref.Name) != nil {
		return nil, nil
	}
	value := manifest.Constructor(ref.Kind)()
	if err := s.client.Get(ctx, ref, value); err != nil {
		return nil, err
	}
	return []metav1.Object{value}, nil
}
