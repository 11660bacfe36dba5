package domain

import (
	"context"
	"errors"
	"maps"
	"slices"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// RemoveRecords deletes the records that a Keeper has listed in stored, which is about to be deleted.
// It warns of those in a place that cfg does not name.
func RemoveRecords(ctx context.Context, cfg Config, stored []byte, log *zap.Logger) error {
	k := New(cfg, log, func() {})
	k.Load(lastState(stored))
	k.Pursue(Goal{IsCertain: true})
	var errs []error
	for flag, names := range k.state.latest().Records {
		if len(names) == 0 {
			continue
		}
		i := slices.IndexFunc(k.writers, func(w *recordWriter) bool { return w.flag == flag })
		if i < 0 {
			log.Warn("these names keep their records, since "+flag+" is not given; delete them by hand",
				zap.Strings("names", slices.Sorted(maps.Keys(names))))
			continue
		}
		if _, err := k.writeRecords(ctx, k.writers[i]); err != nil {
			problem := k.explain(exposure.Origin{Field: flag}, exposure.RecordNotWritten, err, "the state is kept, so mend that and try again")
			errs = append(errs, errors.New(problem.String()))
		}
	}
	return errors.Join(errs...)
}

// lastState is a Store to which nothing more is saved.
type lastState []byte

func (s lastState) Read() (encoded []byte, isKnown bool) { return s, true }
func (lastState) Write([]byte) error                     { return nil }
