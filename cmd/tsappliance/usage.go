package main

import (
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// stockFlags says what stands here for a flag of tailscale or tailscaled.
var stockFlags = map[string]string{
	"login-server":        "use --control-url, or set TS_CONTROL_URL",
	"authkey":             keyCure,
	"auth-key":            keyCure,
	"client-id":           "set TS_CLIENT_ID and TS_CLIENT_SECRET",
	"client-secret":       "set TS_CLIENT_ID and TS_CLIENT_SECRET",
	"id-token":            "set TS_CLIENT_ID, and TS_ID_TOKEN to file:PATH",
	"advertise-tags":      "use --tags",
	"advertise-routes":    "use --route",
	"advertise-exit-node": "use --exit-node",
	"statedir":            "use --state-dir",
}

const keyCure = "set TS_AUTHKEY to the key or to file:PATH, since anyone on the host can read a command line"

// explain words the parser's refusal of args. It never repeats the value of a stock flag, which may be a key.
func explain(args []string, refusal error) error {
	var hints []string
	for _, arg := range args {
		name, _, _ := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		if cure := stockFlags[name]; cure != "" && strings.HasPrefix(arg, "-") {
			hints = append(hints, "--"+name+" is a flag of stock Tailscale; with `tsappliance run`, "+cure)
		}
	}
	if len(hints) > 0 {
		return usagef("%s", strings.Join(hints, "\n"))
	}
	return usagef("%w\nSee `tsappliance --help`.", refusal)
}

// respell turns the other usual ways to ask for help or the version into the parser's.
func respell(args []string) []string {
	switch args[0] {
	case "help", "-help":
		return slices.Concat(args[1:], []string{"--help"})
	case "--version", "-version", "-v", "-V":
		return []string{"version"}
	}
	return args
}

// noCommand prints the usage to standard error.
func noCommand(parser *kong.Kong) error {
	parser.Stdout = os.Stderr
	parsed, err := kong.Trace(parser, nil)
	if err != nil {
		return err
	}
	if err := parsed.PrintUsage(false); err != nil {
		return err
	}
	if unknown := environment().Unknown(); len(unknown) > 0 {
		return usagef("no command was given, and none of these is a variable of the stock image: %s", strings.Join(unknown, ", "))
	}
	return usagef("no command was given; try `tsappliance dev`")
}
