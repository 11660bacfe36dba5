// Package contain keeps a panic from ending more than the connection or the node in whose code it
// began. It logs the panic to zap's global logger and counts it. Whatever else the goroutine holds
// is for that goroutine's own deferred calls to release.
//
// [Connection], [AsError] and [Request] work only if they are deferred directly.
package contain

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
)

// ErrPanic is in every error that stands for a panic.
var ErrPanic = errors.New("internal error")

// Panics counts those of the whole process.
var Panics = prometheus.NewCounterVec(prometheus.CounterOpts{
	Name: "tsappliance_panics_total", Help: "Internal errors, by what each has ended.",
}, []string{"scope"})

// scope is what a panic ends.
type scope struct {
	name  string
	count prometheus.Counter
	// logs keeps a client that can cause a panic from flooding the log.
	logs *rate.Limiter
}

var connection, node = newScope("connection"), newScope("node")

func newScope(name string) scope {
	const burst = 20
	return scope{name, Panics.WithLabelValues(name), rate.NewLimiter(rate.Every(10*time.Second), burst)}
}

// report must be called while the stack of the panic is still there.
func (s scope) report(value any) error {
	err := fmt.Errorf("%w: %v", ErrPanic, value)
	if isAbort(value) {
		return err
	}
	s.count.Inc()
	if s.logs.Allow() {
		zap.L().Error("a panic has ended one "+s.name+"; please report it", zap.Error(err), zap.Stack("stack"))
	}
	return err
}

// isAbort is true of the panic by which a handler cuts its answer short on purpose.
func isAbort(value any) bool {
	err, _ := value.(error)
	return errors.Is(err, http.ErrAbortHandler)
}

// Connection stops a panic, and then calls end, which breaks the connection off. end may be nil.
func Connection(end func()) {
	value := recover()
	if value == nil {
		return
	}
	_ = connection.report(value) // nobody waits for it
	if end != nil {
		Run(end, nil)
	}
}

// Run calls work for one connection, and end if that panics. end may be nil.
func Run(work, end func()) {
	defer Connection(end)
	work()
}

// Func returns Run as the function for a goroutine or a timer.
func Func(work, end func()) func() { return func() { Run(work, end) } }

// AsError makes a panic in one connection's code the error that the function returns.
func AsError(err *error) {
	if value := recover(); value != nil {
		*err = connection.report(value)
	}
}

// Request is for an HTTP handler. It has the server cut the answer short.
func Request() {
	if value := recover(); value != nil {
		_ = connection.report(value) // the server takes no error
		panic(http.ErrAbortHandler)
	}
}

// Node calls work for one node, and returns a panic as its error.
func Node(work func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = node.report(value)
		}
	}()
	return work()
}

type failKey struct{}

// WithNode returns the context of a node that fail stops. fail must not block.
func WithNode(ctx context.Context, fail func(error)) context.Context {
	return context.WithValue(ctx, failKey{}, fail)
}

// Worker returns the function for a goroutine whose panic stops the node of ctx. If ctx has no
// node, a panic takes its usual course.
func Worker(ctx context.Context, work func()) func() {
	fail, _ := ctx.Value(failKey{}).(func(error))
	if fail == nil {
		return work
	}
	return func() {
		defer func() {
			if value := recover(); value != nil {
				fail(node.report(value))
			}
		}()
		work()
	}
}
