// Package manifest turns Kubernetes objects into a Spec, the same way whether
// they come from files or from an API server. It starts no goroutines, and
// [Translate] is pure.
package manifest

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
)

// Role says why an object is among the inputs.
type Role uint8

// The roles, from the weakest claim to be exposed to the strongest.
const (
	// Dependency is an object that is there only because another names it.
	Dependency Role = iota
	// Member is exposed if it is annotated for our proxy group.
	Member
	// Candidate is exposed for that too, or if it is of one of our classes.
	Candidate
	// Named is exposed whatever its class or type.
	Named
)

// Object is one input of Translate.
type Object struct {
	kube.Ref
	File string
	Role Role
	// Value is of the Kind's own type.
	Value metav1.Object
	// Invalid says why Value may be incomplete. Such an object is never served.
	Invalid []exposure.Problem
	// Unselected is set for one in a namespace that is not served. It gets no Problem.
	Unselected bool
	// pair is what a Secret holds, if LastGood has read that.
	pair *secretPair
	// unread is set for a kind that is not read. Value is then empty.
	unread *exposure.Problem
	// misspelt is set if the file has another kind than Kind, and mentionsUs if its text names Tailscale.
	misspelt, mentionsUs bool
}

func (o *Object) origin(field string) exposure.Origin {
	return exposure.Origin{File: o.File, Object: o.String(), Field: field}
}
