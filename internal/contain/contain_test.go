package contain

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

func trap() { panic("a trap") }

func TestAPanicIsCountedAndLoggedWithItsPlace(t *testing.T) {
	core, logs := observer.New(zap.ErrorLevel)
	defer zap.ReplaceGlobals(zap.New(core))()
	const times = 100
	before, ended := testutil.ToFloat64(connection.count), 0
	for range times {
		Run(trap, func() { ended++ })
	}
	if counted := testutil.ToFloat64(connection.count) - before; counted != times || ended != times {
		t.Errorf("%v were counted and %d ended, want %d", counted, ended, times)
	}
	if logs.Len() == 0 || logs.Len() > times/2 {
		t.Fatalf("%d of %d were logged", logs.Len(), times)
	}
	if stack, _ := logs.All()[0].ContextMap()["stack"].(string); !strings.Contains(stack, "contain.trap") {
		t.Errorf("the log has the stack %q", stack)
	}
}

func TestAnAnswerThatIsCutShortIsNoFault(t *testing.T) {
	before := testutil.ToFloat64(connection.count)
	defer func() {
		if !isAbort(recover()) || testutil.ToFloat64(connection.count) != before {
			t.Error("the panic was stopped, or counted")
		}
	}()
	defer Request()
	panic(http.ErrAbortHandler)
}

func TestAWorkersPanicReachesItsNode(t *testing.T) {
	var failure error
	Worker(WithNode(t.Context(), func(err error) { failure = err }), trap)()
	if !errors.Is(failure, ErrPanic) {
		t.Errorf("the node heard %v", failure)
	}
}
