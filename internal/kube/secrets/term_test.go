package secrets

import (
	"errors"
	"testing"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/testing/kubestub"
)

func TestALaterTermDisplacesAnEarlier(t *testing.T) {
	server := kubestub.Start(t)
	for i, step := range []struct {
		pod      string
		term     placement.Term
		isBehind bool
	}{
		{"lone", placement.Term{}, false},
		{"a", placement.Term{Table: "t", Seq: 5}, false},
		{"lone", placement.Term{}, true},
		{"b", placement.Term{Table: "t", Seq: 7}, false},
		{"a", placement.Term{Table: "t", Seq: 5}, true},
		{"b", placement.Term{Table: "t", Seq: 7}, false}, // its container has restarted
		{"a", placement.Term{Table: "t", Seq: 9}, false}, // the app has come back
		{"b", placement.Term{Table: "another", Seq: 1}, false},
		{"rolled-back", placement.Term{}, false},
		{"b", placement.Term{Table: "another", Seq: 1}, true},
	} {
		state := NewState(server.Client(step.pod, "shop"), "state", zap.NewNop())
		state.holder, state.Term = step.pod, step.term
		if err := state.claim(t.Context()); errors.Is(err, errDisplaced) != step.isBehind || err != nil && !step.isBehind {
			t.Fatalf("step %d, %+v: %v", i, step, err)
		}
	}
}
