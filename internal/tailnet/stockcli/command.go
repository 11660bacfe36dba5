// Package stockcli stands in for the tailscale command, as far as health checks use it. It only reads, through
// the socket that package localapi serves, and has stock's flags, formats and exit codes.
//
// The stock command is not linked, since it brings an updater, a tray icon and a cloud's SDK.
package stockcli

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"

	"tailscale.com/client/local"

	"github.com/tsappliance/tsappliance/internal/console"
)

// In the stock image, both of these lead to the container's own node.
const (
	defaultSocket = "/var/run/tailscale/tailscaled.sock"
	imageSocket   = "/tmp/tailscaled.sock"
)

const usage = `This is tsappliance's stand-in for the tailscale command. It only reads.

Usage: tailscale [--socket PATH] COMMAND [FLAGS]

  status           show this node and its peers
  ip [PEER]        print the addresses of this node, or of a peer
  ping PEER        ping a peer, and show the path
  serve status     show what is served
  funnel status    the same
  version          print the version
`

// Command is one run of the program.
type Command struct {
	Stdout, Stderr io.Writer
	// OwnSocket, if set, is tried before either of the stock image's sockets.
	OwnSocket string
	// Version is tsappliance's, and TailscaleVersion that of the module in it.
	Version, TailscaleVersion string

	socket string
	node   *local.Client
}

// exitCode ends a command that has said all that it has to.
type exitCode int

func (code exitCode) Error() string { return fmt.Sprint("exit status ", int(code)) }

// Run returns the exit code: 2 for a bad flag, and 1 for any other failure.
func (c *Command) Run(ctx context.Context, args []string) int {
	err := c.dispatch(ctx, args)
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	} else if err != nil {
		console.Fprintf(c.Stderr, "%s\n", err)
		return 1
	}
	return 0
}

func (c *Command) dispatch(ctx context.Context, args []string) error {
	if len(args) == 1 && (args[0] == "-V" || args[0] == "--version") {
		args = []string{"version"}
	}
	flags := flag.NewFlagSet("tailscale", flag.ContinueOnError)
	flags.StringVar(&c.socket, "socket", defaultSocket, "the `path` of the node's socket")
	if err := c.parse(flags, args); err != nil {
		return err
	}
	if flags.NArg() == 0 || flags.Arg(0) == "help" {
		console.Fprintf(c.Stderr, usage)
		return nil
	}
	c.node = &local.Client{Dial: c.dial, OmitAuth: true}
	switch name, rest := flags.Arg(0), flags.Args()[1:]; name {
	case "status":
		return c.status(ctx, rest)
	case "ip":
		return c.ip(ctx, rest)
	case "ping":
		return c.ping(ctx, rest)
	case "serve", "funnel":
		return c.serve(ctx, name, rest)
	case "version":
		return c.version(ctx, rest)
	default:
		return fmt.Errorf("tailscale %s: tsappliance has only status, ip, ping, serve status, funnel status and version; "+
			"change settings with the container's variables, such as TS_EXTRA_ARGS, or keep the stock image for this", name)
	}
}

// parse prints the mistake itself, since package flag would pass the user's control characters on.
func (c *Command) parse(flags *flag.FlagSet, args []string) error {
	flags.SetOutput(io.Discard)
	err := flags.Parse(args)
	if err == nil {
		return nil
	}
	code := exitCode(0)
	if !errors.Is(err, flag.ErrHelp) {
		code = 2
		console.Fprintf(c.Stderr, "%s\n", err)
	}
	console.Fprintf(c.Stderr, "%s\nThe flags of %s:\n", console.Lines(usage), flags.Name())
	flags.SetOutput(c.Stderr)
	flags.PrintDefaults()
	return code
}

func (c *Command) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	var dialer net.Dialer
	if c.OwnSocket != "" && (c.socket == defaultSocket || c.socket == imageSocket) {
		if conn, err := dialer.DialContext(ctx, "unix", c.OwnSocket); err == nil {
			return conn, nil
		}
	}
	conn, err := dialer.DialContext(ctx, "unix", c.socket)
	if err != nil {
		return nil, fmt.Errorf("%w; start the sidecar in this container, or give its --socket", err)
	}
	return conn, nil
}

func (c *Command) printf(format string, args ...any) { console.Fprintf(c.Stdout, format, args...) }

// printJSON ends the text with end, which differs among stock's commands.
func printJSON[T any](out io.Writer, value *T, indent, end string) error {
	text, err := json.MarshalIndent(value, "", indent)
	if err != nil {
		return err
	}
	_, err = console.JSON{To: out}.Write(append(text, end...))
	return err
}
