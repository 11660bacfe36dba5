package kube

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// KeptVerbs are those needed on an object of our own.
var KeptVerbs = []string{"get", "create", "patch", "list", "watch"}

// Access is what a request needs, in the terms of a Role.
type Access struct {
	Ref         // Name is empty for all of the kind
	Subresource string
	Verbs       []string
}

func (a Access) rule() string {
	r := resourceOf(a.Kind)
	rule := fmt.Sprintf("{apiGroups: [%q], resources: [%s], verbs: [%s]", r.Group, strings.TrimSuffix(r.Resource+"/"+a.Subresource, "/"), strings.Join(a.Verbs, ", "))
	if a.Name != "" {
		rule += ", resourceNames: [" + a.Name + "]"
	}
	return rule + "}"
}

// LacksPermission tells the authorizer's refusals from those of quotas and admission rules.
func LacksPermission(err error) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), " cannot ")
}

// AsError is Explain for a command that ends with the failure.
func (a Access) AsError(err error, otherwise exposure.Reason) error {
	return errors.New(a.Explain(err, otherwise).String())
}

// Explain turns the failure of a request into a Problem. otherwise is the reason
// for one that the server understood and turned down.
func (a Access) Explain(err error, otherwise exposure.Reason) exposure.Problem {
	what := resourceOf(a.Kind).GroupResource().String()
	refusal, answered := errors.AsType[*apierrors.StatusError](err)
	switch refused := answered && refusal.Status().Code/100 == 4 && !apierrors.IsTooManyRequests(err); {
	case LacksPermission(err):
		role := "the pod's Role in " + a.Namespace
		if a.Namespace == "" {
			role = "a ClusterRole of the pod's"
		}
		return exposure.NewProblem(exposure.Origin{}, exposure.MissingPermission,
			fmt.Sprintf("the pod may not %s %s", strings.Join(a.Verbs, " and "), what), fmt.Sprintf("add to %s: %s", role, a.rule()))
	case apierrors.IsNotFound(err) && slices.Contains(a.Verbs, "list"):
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
