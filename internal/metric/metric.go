// Package metric lets the nodes of one process count into the same series.
package metric

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"
)

// Shared registers c and returns it, or else returns the one like it that is registered
// already. The registry may be nil.
func Shared[C prometheus.Collector](registry prometheus.Registerer, c C) C {
	if registry == nil {
		return c
	}
	err := registry.Register(c)
	if earlier, ok := errors.AsType[prometheus.AlreadyRegisteredError](err); ok {
		return earlier.ExistingCollector.(C)
	}
	if err != nil {
		panic(err) // a name or a label in the source is wrong
	}
	return c
}
