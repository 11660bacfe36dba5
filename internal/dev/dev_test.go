package dev

import (
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/dataplane"
	"github.com/tsappliance/tsappliance/internal/source/flags"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

func TestMain(m *testing.M) {
	upstream.Isolate()
	os.Exit(m.Run())
}

func runOnce(t *testing.T, sources ...appliance.Source) (report string, err error) {
	var out strings.Builder
	opts := Options{ServesSample: len(sources) == 0, Once: true, Out: &out}
	err = Run(t.Context(), opts, appliance.Config{Sources: sources, Logger: zap.NewNop(), Limits: dataplane.DefaultLimits(), ResolveInterval: time.Minute})
	return strings.Join(strings.Fields(out.String()), " "), err
}

func TestTheSamplePassesEveryCheck(t *testing.T) {
	report, err := runOnce(t)
	for _, want := range []string{"ok ping", "ok tcp", "ok udp"} {
		if err != nil || !strings.Contains(report, want) {
			t.Errorf("%v, and no %q in: %s", err, want, report)
		}
	}
}

func TestABackendThatRefusesFailsItsCheck(t *testing.T) {
	closed, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	closed.Close()
	spec, err := flags.Expose{TCP: []string{"5432=" + closed.Addr().String()}}.Spec(nil, false)
	if err != nil {
		t.Fatal(err)
	}
	if report, err := runOnce(t, appliance.Fixed(spec)); err == nil || !strings.Contains(report, "FAIL tcp") {
		t.Errorf("%v: %s", err, report)
	}
}
