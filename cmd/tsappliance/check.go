package main

import (
	"cmp"
	"context"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/alecthomas/kong"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
	"github.com/tsappliance/tsappliance/internal/source/sidecar"
)

type checkCommand struct {
	Files       fileFlags      `embed:""`
	Engine      engineFlags    `embed:""`
	PerObject   perObjectFlags `embed:""`
	Survey      surveyFlags    `embed:""`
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
	// Nodes is present only where each object has one. Hostname and Tags are then those of the home node, if it runs.
	Nodes []checkedNode `json:"nodes,omitzero"`

	// Verdicts is present only for a cluster.
	Verdicts []verdict `json:"verdicts,omitzero"`

	// all has the home node too.
	all      []checkedNode
	isServed map[string]bool
}

type checkedNode struct {
	Object   string   `json:"object"`
	Hostname string   `json:"hostname"`
	Tags     []string `json:"tags"`

	exposures []exposure.Exposure
}

func newCheckReport(fleet exposure.Fleet, p exposure.Placement) checkReport {
	r := checkReport{Tags: []string{}, Exposures: []exposure.Exposure{}, Problems: []exposure.Problem{}, Warnings: []exposure.Problem{}}
	r.isServed = map[string]bool{}
	if p.NodePerObject {
		r.Nodes = []checkedNode{}
	}
	r.addProblems(fleet.Shared.Problems)
	for n := range fleet.Running {
		var facts exposure.Facts
		if n.Object() == exposure.Home {
			facts.Hostname = p.Hostname
		}
		plan := exposure.Compile(fleet.SpecOf(n), facts)
		checked := checkedNode{n.Object(), plan.Hostname, append([]string{}, n.ExpectedTags()...), plan.Exposures()}
		for i := range checked.exposures {
			checked.exposures[i].State = ""
		}
		r.Exposures, r.all = append(r.Exposures, checked.exposures...), append(r.all, checked)
		r.addProblems(plan.Problems)
		r.noteServed(plan)
		if n.Object() == exposure.Home {
			r.Hostname, r.Tags = checked.Hostname, checked.Tags
		} else {
			r.Nodes = append(r.Nodes, checked)
		}
	}
	r.addProblems(exposure.WeeklyLimit(fleet))
	return r
}

func (r *checkReport) addProblems(problems []exposure.Problem) {
	for _, p := range problems {
		if p.Warning {
			r.Warnings = append(r.Warnings, p)
		} else {
			r.Problems = append(r.Problems, p)
		}
	}
}

func (*checkCommand) Help() string {
	return `It contacts nothing, or with --cluster or --docker only reads, so it cannot know what the tailnet will grant or what DNS will answer.

Examples:

  tsappliance check -f manifests/
  tsappliance check --cluster --all-namespaces
  helm template ./chart | tsappliance check -f - --class nginx -o json`
}

func (c *checkCommand) Run(parsed *kong.Context) error {
	s := settings{
		Files: c.Files, Engine: c.Engine, PerObject: c.PerObject, serveConfig: c.ServeConfig, surveys: c.Survey.Cluster,
		Node: nodeFlags{Hostname: strings.TrimSpace(c.Hostname), Tags: c.Tags},
	}
	if err := c.Survey.check(); err != nil {
		return err
	}
	if !s.hasLocalObjects() && c.ServeConfig == "" && !c.Survey.Cluster {
		return usagef("there is nothing to check; add -f FILE, -f DIR, -f -, --apps FILE, --docker, --cluster or --serve-config FILE")
	}
	opts, err := s.options()
	if err := cmp.Or(err, c.PerObject.check()); err != nil {
		return err
	}
	specs, err := s.loadOnce(opts)
	if err != nil {
		return err
	}
	if c.Survey.Cluster {
		spec, err := c.Survey.survey(opts, !isGiven(parsed, "class"))
		if err != nil {
			return err
		}
		specs = append(specs, spec)
	}
	fleet := opts.Assign(specs...)
	report := newCheckReport(fleet, opts.Placement)
	if c.Engine.firewall() != "" {
		report.Ruleset = exampleRuleset(fleet.HomeSpec(), exposure.Compile(fleet.HomeSpec(), exposure.Facts{Hostname: opts.Hostname}))
	}
	write := printReport
	if c.Survey.Cluster {
		report.Problems = slices.DeleteFunc(report.Problems, func(p exposure.Problem) bool { return p.Reason == exposure.NoEndpoints })
		report.Verdicts, write = verdictsOn(fleet.Shared.Resources, report), printVerdicts
	}
	if c.Output == "json" {
		write = printJSON
	}
	if err := write(report); err != nil || len(report.Problems) == 0 {
		return err
	}
	return errReported
}

// loadOnce leaves the faults of the files that are checked to their Spec's Problems.
func (s *settings) loadOnce(opts manifest.Options) (specs []exposure.Spec, err error) {
	for _, source := range s.Files.Certificates.sources() {
		spec, err := source.load()
		if err := cmp.Or(source.checkRereadable(), err); err != nil {
			return nil, err
		}
		specs = append(specs, spec)
	}
	promised, err := s.Files.Certificates.promised()
	if err != nil {
		return nil, err
	}
	specs = append(specs, promised)
	if s.serveConfig != "" {
		return append(specs, loadServeConfig(s.serveConfig)), nil
	}
	for _, source := range s.objectFiles(opts) {
		spec, _ := source.Load()
		specs = append(specs, spec)
	}
	engine, err := s.containerEngine()
	if engine != nil {
		spec, _ := engine.Load(context.Background())
		specs = append(specs, spec)
	}
	return specs, err
}

func loadServeConfig(path string) exposure.Spec {
	source := sidecar.ServeConfig(path, os.Stdin, exposure.Spec{})
	source.MayBeMissing = false
	spec, _ := source.Load()
	if !spec.Listens() && len(spec.Problems) == 0 {
		spec.Problems = append(spec.Problems, exposure.NewProblem(exposure.Origin{File: path}, exposure.NothingExposed,
			"the serve config is empty", "list a port under TCP, or else a sidecar only forwards each port to the pod"))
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
		for _, n := range r.all {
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
