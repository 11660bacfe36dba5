// Old devices sign their own certificates with any serial number.
//go:debug x509negativeserial=1

// Command tsappliance puts services on a Tailscale network, with no operator and
// no privilege. Run it with --help.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/alecthomas/kong"
	_ "golang.org/x/crypto/x509roots/fallback" // the image has no CA bundle

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
)

// version is set by the linker in release builds.
var version string

const description = `Put TCP, UDP and HTTP services on a Tailscale network, with no operator and no privilege.

Examples:

  tsappliance dev                          try it on a built-in tailnet
  tsappliance run --dnat 10.0.0.7          forward every port to one backend
  tsappliance run --tcp 5432=db:5432       forward one port
  tsappliance run --route 10.0.0.0/24      act as a subnet router
  tsappliance run --https 443=http://web   serve a web app with a certificate
  tsappliance run --egress 5432=db:5432    reach a peer from here
  tsappliance run -f manifests/            serve Ingresses, Services and Connectors
  tsappliance status                       ask a running appliance how it is

With no arguments and a variable of the tailscale/tailscale image, such as TS_AUTHKEY, it stands in for that image.`

type cli struct {
	Run     settings       `cmd:"" help:"Join a tailnet and serve."`
	Dev     devCommand     `cmd:"" help:"Try it on a built-in tailnet, with no account, network or privilege."`
	Check   checkCommand   `cmd:"" help:"Show what manifests would expose, offline. Exits 1 if they have a problem."`
	Status  statusCommand  `cmd:"" help:"Show the state of a running appliance. Exits 1 unless it is ready."`
	Debug   debugCommand   `cmd:"" help:"Change what a running appliance logs."`
	Forget  forgetCommand  `cmd:"" help:"Remove one stored node of a running appliance now."`
	Cleanup cleanupCommand `cmd:"" help:"Remove a stopped appliance's device, status and state."`
	Migrate migrateCommand `cmd:"" help:"Take over the nodes of a stopped Tailscale operator. It only prints, unless --apply is given."`
	Version versionCommand `cmd:"" help:"Print the version."`
}

// usageError is a mistake on the command line or in the environment.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// errReported is a failure that has been explained already.
var errReported = errors.New("reported")

func main() {
	if filepath.Base(os.Args[0]) == "tailscale" {
		os.Exit(runTailscale(os.Args[1:]))
	}
	err := execute(os.Args[1:])
	if err == nil {
		return
	}
	if !errors.Is(err, errReported) {
		console.Fprintf(os.Stderr, "tsappliance: %s\n", console.Lines(err.Error()))
	}
	if _, ok := errors.AsType[usageError](err); ok {
		os.Exit(2)
	}
	os.Exit(1)
}

func newParser() (*kong.Kong, error) {
	return kong.New(new(cli), kong.Name("tsappliance"), kong.Description(description), limitDefaults(),
		kong.Vars{"classes": strings.Join(manifest.DefaultClasses(), ",")},
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, WrapUpperBound: 110}),
		kong.ExplicitGroups([]kong.Group{
			{Key: "expose", Title: "What to expose:"}, {Key: "node", Title: "The node:"}, {Key: "cluster", Title: "Kubernetes:"},
			{Key: "egress", Title: "From here into the tailnet:"}, {Key: "limits", Title: "Limits:"},
		}))
}

func execute(args []string) error {
	parser, err := newParser()
	if err != nil {
		return err
	}
	if len(args) == 0 || args[0] == "run" || args[0] == "cleanup" { // no other command logs in
		if err := adoptSystemdCredentials(); err != nil {
			return err
		}
	}
	if len(args) == 0 && environment().AsksForSidecar() {
		return runSidecar(parser)
	} else if len(args) == 0 {
		return noCommand(parser)
	}
	parsed, err := parser.Parse(respell(args))
	if err != nil {
		return explain(args, err)
	}
	return parsed.Run()
}

type versionCommand struct{}

func (versionCommand) Run() error {
	console.Fprintf(os.Stdout, "tsappliance %s (tailscale.com %s, %s, %s/%s)\n",
		ownVersion(), moduleVersion("tailscale.com"), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return nil
}

func ownVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" && info.Main.Version != "(devel)" {
		return cmp.Or(info.Main.Version, "devel")
	}
	return cmp.Or(version, "devel")
}

func moduleVersion(path string) string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, dep := range info.Deps {
			if dep.Path == path {
				return dep.Version
			}
		}
	}
	return "unknown"
}
