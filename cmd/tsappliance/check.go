package main

import (
	"cmp"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/sidecar"
)

type checkCommand struct {
	Files       fileFlags      `embed:""`
	Engine      engineFlags    `embed:""`
	PerObject   perObjectFlags `embed:""`
	ServeConfig string         `placeholder:"FILE" help:"Check a file for TS_SERVE_CONFIG instead."`
	Hostname    string         `placeholder:"NAME" env:"TS_HOSTNAME" help:"The name that run would be given."`
	Tags        []string       `placeholder:"TAG" help:"The tags that run would be given."`
	Output      string         `short:"o" default:"table" enum:"table,json" help:"table or json."`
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
	// Nodes is present only where each object has one. Hostname and Tags are then empty.
	Nodes []checkedNode `json:"nodes,omitzero"`
}

type checkedNode struct {
	Object   string   `json:"object"`
	Hostname string   `json:"hostname"`
	Tags     []string `json:"tags"`

	exposures []exposure.Exposure
}

func tagsOf(n exposure.Node) []string { return append([]string{}, n.ExpectedTags()...) }

func (r *checkReport) add(plan *exposure.Plan) {
	for _, e := range plan.Exposures() {
		e.State = ""
		r.Exposures = append(r.Exposures, e)
	}
	for _, p := range plan.Problems {
		if p.Warning {
			r.Warnings = append(r.Warnings, p)
		} else {
			r.Problems = append(r.Problems, p)
		}
	}
}

func (r *checkReport) addNodes(spec exposure.Spec) {
	r.Hostname, r.Tags, r.Nodes = "", []string{}, []checkedNode{}
	for _, n := range spec.Nodes {
		if !n.Refused {
			plan := exposure.Compile(spec.Of(n), exposure.Facts{})
			r.Nodes = append(r.Nodes, checkedNode{n.Object, n.Hostname, tagsOf(n.Node), plan.Exposures()})
			r.add(plan)
		}
	}
}

func (*checkCommand) Help() string {
	return `It contacts nothing, so it cannot know what the tailnet will grant or what DNS will answer.

Examples:

  tsappliance check -f manifests/
  helm template ./chart | tsappliance check -f - --class nginx -o json`
}

func (c *checkCommand) Run() error {
	firewall, err := c.Engine.firewall()
	if err != nil {
		return err
	}
	if c.PerObject.NodePerObject && (firewall != "" || c.ServeConfig != "") {
		return usagef("--node-per-object is for manifests in the userspace engine; leave out --engine kernel and --serve-config")
	}
	spec, err := c.spec()
	if err != nil {
		return err
	}
	plan := exposure.Compile(spec, exposure.Facts{Hostname: strings.ToLower(c.Hostname)})
	report := checkReport{
		Hostname: plan.Hostname, Tags: tagsOf(spec.Node),
		Exposures: []exposure.Exposure{}, Problems: []exposure.Problem{}, Warnings: []exposure.Problem{},
	}
	report.add(plan)
	if c.PerObject.NodePerObject {
		report.addNodes(spec)
	}
	report.Warnings = append(report.Warnings, exposure.WeeklyLimit(spec)...)
	if firewall != "" {
		report.Ruleset = exampleRuleset(spec, plan)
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

func (c *checkCommand) spec() (spec exposure.Spec, err error) {
	if len(c.Files.File) == 0 && c.ServeConfig == "" {
		return spec, usagef("there is nothing to check; add -f FILE, -f DIR, -f - or --serve-config FILE")
	} else if len(c.Files.File) > 0 && c.ServeConfig != "" {
		return spec, usagef("-f and --serve-config exclude each other; check one at a time")
	}
	c.Files.Select.fromCommand.Hostname = c.Hostname
	tags, err := exposure.ParseTags(strings.Join(c.Tags, ","))
	if err != nil {
		return spec, usagef("--tags: %w", err)
	}
	if err := c.PerObject.applyTo(&c.Files.Select.fromCommand, tags); err != nil {
		return spec, err
	}
	source, _, err := c.Files.source()
	if err != nil {
		return spec, err
	}
	_, supplied, err := c.Files.Certificates.sources()
	if err != nil {
		return spec, err
	}
	if c.ServeConfig != "" {
		spec = c.loadServeConfig()
	} else {
		spec, _ = source.Load()
	}
	spec.Supplied = append(spec.Supplied, supplied...)
	return spec, nil
}

func (c *checkCommand) loadServeConfig() exposure.Spec {
	source := sidecar.ServeConfig(c.ServeConfig, os.Stdin, exposure.Spec{})
	source.MayBeMissing = false
	spec, _ := source.Load()
	if !spec.Listens() && len(spec.Problems) == 0 {
		spec.Problems = append(spec.Problems, exposure.NewProblem(exposure.Origin{File: c.ServeConfig}, exposure.NothingExposed,
			"the serve config is empty", "list a port under TCP, or else a sidecar only forwards each port to the pod"))
	}
	if c.Files.Select.HTTPRedirect {
		spec.RedirectToHTTPS(exposure.Origin{Field: "--http-redirect"})
	}
	return spec
}

func printReport(r checkReport) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	printRows := func(exposures []exposure.Exposure, firstCells ...string) {
		for _, e := range exposures {
			for _, cell := range firstCells {
				console.Fprintf(w, "%s\t", cell)
			}
			console.Fprintf(w, "%s\t%s\t%s\n", e.FullFrontend(), cmp.Or(e.Destination(), "-"), cmp.Or(e.Origin.Object, e.Origin.Field))
		}
	}
	if len(r.Nodes) > 0 {
		console.Fprintf(w, "NODE\tTAGS\tFRONTEND\tBACKEND\tFROM\n")
		for _, n := range r.Nodes {
			printRows(n.exposures, n.Hostname, strings.Join(n.Tags, ","))
		}
	} else if len(r.Exposures) > 0 {
		console.Fprintf(w, "Node:\t%s\nTags:\t%s\n\nFRONTEND\tBACKEND\tFROM\n", r.Hostname, strings.Join(r.Tags, ", "))
		printRows(r.Exposures)
	}
	err := w.Flush()
	if r.Ruleset != "" {
		console.Fprintf(os.Stdout, "\n%s", console.Lines(r.Ruleset))
	}
	printProblems(os.Stdout, slices.Concat(r.Problems, r.Warnings))
	return err
}
