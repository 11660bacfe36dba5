package lifecycle

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// patchStep is an operation of a JSON patch.
type patchStep struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value string `json:"value,omitempty"`
}

// Apply copies the state, and only then releases the object, which an appliance may serve at once.
func (s Step) Apply(ctx context.Context, client *kube.Client) error {
	if err := s.target.CopyFrom(ctx, s.source); err != nil {
		return err
	}
	i := slices.Index(s.value.GetFinalizers(), finalizer)
	if i < 0 {
		return nil
	}
	path := fmt.Sprint("/metadata/finalizers/", i)
	body, err := json.Marshal([]patchStep{{"test", path, finalizer}, {Op: "remove", Path: path}})
	if err != nil {
		return err
	}
	if err := client.Patch(ctx, s.ref, types.JSONPatchType, body); err != nil {
		return fmt.Errorf("remove its finalizer: %w", err)
	}
	return nil
}
