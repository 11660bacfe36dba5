package main

import (
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/appliance"
)

// TSAPPLIANCE_ARGS is parsed as the arguments of run.
func TestClientsMaySleepUnlessPeerTimeoutIsGiven(t *testing.T) {
	for args, want := range map[string]time.Duration{
		"run":                    2 * time.Hour,
		"run --dial-timeout 2m":  2 * time.Hour,
		"run --peer-timeout 2m":  0, // the default's own value
		"run --peer-timeout=30s": 0,
		"dev":                    2 * time.Hour,
		"dev --peer-timeout 30s": 0,
	} {
		parser, err := newParser()
		if err != nil {
			t.Fatal(err)
		}
		parsed, err := parser.Parse(strings.Fields(args))
		if err != nil {
			t.Fatal(err)
		}
		limits := parsed.Selected().Target.FieldByName("Limits").Interface().(limitFlags)
		var cfg appliance.Config
		err = limits.apply(&cfg)
		if err != nil || cfg.Limits.SleepTimeout != want {
			t.Errorf("%s: clients may sleep for %v, %v; want %v", args, cfg.Limits.SleepTimeout, err, want)
		}
	}
}
