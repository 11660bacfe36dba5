package main

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/sidecar"
)

type checkCommand struct {
	Files       fileFlags   `embed:""`
	Engine      engineFlags `embed:""`
	ServeConfig string      `placeholder:"FILE" help:"Check a file for TS_SERVE_CONFIG instead."`
	Hostname    string      `placeholder:"NAME" env:"TS_HOSTNAME" help:"The name that run would be given."`
	Output      string      `short:"o" default:"table" enum:"table,json" help:"table or json."`
}

// checkReport is a public format.
type checkReport struct {
	Hostname  string              `json:"hostname"`
	Tags      []string            `json:"tags"`
	Exposures []exposure.Exposure `json:"exposures"`
	Problems  []exposure.Problem  `json:"problems"`
	Warnings  []exposure.Problem  `json:"warnings"`
	// Ruleset is set for the kernel engine, in the syntax of nft.
	Ruleset string `json:"ruleset,omitempty"`
}

func (*checkCommand) Help() string {
	return `It contacts nothing, so it cannot know what the tailnet will grant or what DNS will answer.

Examples:

  tsappliance check -f manifests/
  helm template ./chart | tsappliance check -f - --class nginx -o json`
}

func (c *checkCommand) Run() error {
	if len(c.Files.File) == 0 && c.ServeConfig == "" {
		return usagef("there is nothing to check; add -f FILE, -f DIR, -f - or --serve-config FILE")
	} else if len(c.Files.File) > 0 && c.ServeConfig != "" {
		return usagef("-f and --serve-config exclude each other; check one at a time")
	}
	c.Files.Select.hostname = c.Hostname
	source, _, err := c.Files.source()
	if c.ServeConfig != "" {
		source = sidecar.ServeConfig(c.ServeConfig, os.Stdin, exposure.Spec{})
		source.MayBeMissing = false
	}
	if err != nil {
		return err
	}
	firewall, err := c.Engine.firewall()
	if err != nil {
		return err
	}
	spec, _ := source.Load()
	if c.ServeConfig != "" && !spec.Listens() && len(spec.Problems) == 0 {
		spec.Problems = append(spec.Problems, exposure.NewProblem(exposure.Origin{File: c.ServeConfig}, exposure.NothingExposed,
			"the serve config is empty", "list a port under TCP, or else a sidecar only forwards each port to the pod"))
	}
	plan := exposure.Compile(spec, exposure.Facts{Hostname: strings.ToLower(c.Hostname)})
	report := checkReport{plan.Hostname, spec.Tags, plan.Exposures(), []exposure.Problem{}, []exposure.Problem{}, ""}
	if firewall != "" {
		report.Ruleset = exampleRuleset(spec, plan)
	}
	if len(report.Tags) == 0 {
		report.Tags = append([]string{}, spec.DefaultTags...)
	}
	for i := range report.Exposures {
		report.Exposures[i].State = ""
	}
	for _, p := range plan.Problems {
		if p.Warning {
			report.Warnings = append(report.Warnings, p)
		} else {
			report.Problems = append(report.Problems, p)
		}
	}
	write := printReport
	if c.Output == "json" {
		write = printJSON
	}
	if err := write(report); err != nil || len(report.Problems) == 0 {
		return err
	}
	return errReported
}

func printReport(r checkReport) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	if len(r.Exposures) > 0 {
		fmt.Fprintf(w, "Node:\t%s\nTags:\t%s\n\nFRONTEND\tBACKEND\tFROM\n", r.Hostname, strings.Join(r.Tags, ", "))
	}
	for _, e := range r.Exposures {
		fmt.Fprintf(w, "%s\t%s\t%s\n", e.FullFrontend(), cmp.Or(e.Destination(), "-"), cmp.Or(e.Origin.Object, e.Origin.Field))
	}
	err := w.Flush()
	if r.Ruleset != "" {
		fmt.Print("\n", r.Ruleset)
	}
	printProblems(os.Stdout, slices.Concat(r.Problems, r.Warnings))
	return err
}
