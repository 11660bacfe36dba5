package deploy

import (
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// Without the right to read one of these kinds, a cluster that has it would get no route served.
func TestGatewaysBringTheRightToReadEveryForeignPolicy(t *testing.T) {
	role := render(t, "tsappliance", "watch: [gateway]")["Role/tsappliance"]
	for _, info := range kube.Kinds() {
		group, _, _ := strings.Cut(info.Versions[0], "/")
		var verbs []string
		for _, r := range role.Rules {
			if slices.Contains(r.APIGroups, group) && slices.Contains(r.Resources, info.Plural) {
				verbs = append(verbs, r.Verbs...)
			}
		}
		if info.Kind.Info().IsForeignPolicy && !slices.Equal(verbs, []string{"list", "watch"}) {
			t.Errorf("the verbs for %s.%s are %v", info.Plural, group, verbs)
		}
	}
}
