package manifest

import (
	"fmt"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// maxNamesCompared bounds the search for misspelt Services in one translation.
const maxNamesCompared = 100_000

// guessAt says that a Service is missing. The cure is the nearest name in its own namespace, if one is near.
func (t *translator) guessAt(ref kube.Ref, otherCure string) exposure.Guess {
	guess := exposure.Guess{Mistake: fmt.Sprintf("there is no Service %q", ref.Name), Cure: otherCure}
	names := t.serviceNames[ref.Namespace]
	t.namesCompared += len(names)
	if t.namesCompared > maxNamesCompared {
		return guess
	}
	mostEdits := min(2, len(ref.Name)/2)
	if near := files.Nearest(ref.Name, names, mostEdits); near != "" {
		guess.Cure = fmt.Sprintf("did you mean %q?", near)
	}
	return guess
}

func (t *translator) noService(ref kube.Ref, otherCure string) error {
	guess := t.guessAt(ref, otherCure)
	return exposure.Mistakef("%s", guess.Mistake).Cure("%s", guess.Cure)
}

// guessedPool leads to the name in DNS of a Service that no file defines.
func (t *translator) guessedPool(ref kube.Ref, port int32) (exposure.PoolID, error) {
	id, err := t.fixedPool(ref.Name, port)
	if err != nil {
		return "", err
	}
	pool := t.spec.Pools[id]
	pool.Guess = t.guessAt(ref, "define the Service, or check the name and the DNS server")
	return t.spec.Pools.Set(id, pool), nil
}
