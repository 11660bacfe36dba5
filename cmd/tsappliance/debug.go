package main

import (
	"bytes"
	"encoding/json"
	"net/http"
	"os"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
)

type debugCommand struct {
	Admin     adminFlags `embed:""`
	LogLevel  string     `placeholder:"LEVEL" help:"debug, info, warn or error."`
	AccessLog *bool      `negatable:"" help:"Log each HTTP request, or stop."`
}

func (*debugCommand) Help() string {
	return `With no flag it prints both settings. A change lasts until the appliance restarts.

Examples:

  tsappliance debug --log-level debug --access-log
  tsappliance debug --log-level info --no-access-log`
}

func (c *debugCommand) Run() error {
	if _, err := parseLogLevel(c.LogLevel); err != nil {
		return err
	}
	if c.AccessLog != nil && *c.AccessLog && (c.LogLevel == "warn" || c.LogLevel == "error") {
		return usagef("--access-log: its lines are at the level info, which --log-level %s hides; leave out one of the two", c.LogLevel)
	}
	change, method := exposure.Logging{Level: c.LogLevel, AccessLog: c.AccessLog}, http.MethodPatch
	if change == (exposure.Logging{}) {
		method = http.MethodGet
	}
	body, err := json.Marshal(change)
	if err != nil {
		return err
	}
	now, err := askAdmin[exposure.Logging](c.Admin, method, "/debug/logging", bytes.NewReader(body))
	if err != nil {
		return err
	}
	console.Fprintf(os.Stdout, "Log level:   %s\nAccess log:  %s\n", now.Level, yesOrNo(now.AccessLog != nil && *now.AccessLog))
	return nil
}
