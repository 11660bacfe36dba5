package stockcli

import (
	"context"
	"errors"
	"flag"
	"runtime"
	"strings"

	"tailscale.com/tailcfg"
	"tailscale.com/version"
)

// version has Tailscale's on the first line, which is the one that scripts read.
func (c *Command) version(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("version", flag.ContinueOnError)
	asJSON := flags.Bool("json", false, "print JSON")
	ofNode := flags.Bool("daemon", false, "ask the node for its version too")
	if err := c.parse(flags, args); err != nil {
		return err
	} else if flags.NArg() > 0 {
		return errors.New("tailscale version takes only flags; remove the rest")
	}
	number := strings.TrimPrefix(c.TailscaleVersion, "v")
	meta := version.Meta{
		MajorMinorPatch: number, Short: number, Long: number + "-tsappliance-" + c.Version, Cap: int(tailcfg.CurrentCapabilityVersion),
	}
	prefix := ""
	if *ofNode {
		status, err := c.node.StatusWithoutPeers(ctx)
		if err != nil {
			return err
		}
		meta.DaemonLong, prefix = status.Version, "Client: "
	}
	if *asJSON {
		return printJSON(c.Stdout, &meta, "\t", "\n")
	}
	c.printf("%s%s\n  tsappliance version: %s\n  go version: %s\n", prefix, number, c.Version, runtime.Version())
	if *ofNode {
		c.printf("Daemon: %s\n", meta.DaemonLong)
	}
	return nil
}
