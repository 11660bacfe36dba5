package main

import (
	"context"
	"os"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
	"github.com/tsappliance/tsappliance/kubewatch"
)

// surveyFlags have check read a live cluster.
type surveyFlags struct {
	Cluster       bool     `help:"Read a cluster, and say what would become of each object if its class were ours. With --class, only of those classes."`
	Namespace     []string `short:"n" placeholder:"NAME" help:"With --cluster, a namespace to read (default: the kubeconfig's). Repeatable."`
	AllNamespaces bool     `short:"A" help:"With --cluster, read every namespace."`
	Kubeconfig    string   `placeholder:"FILE" help:"With --cluster, reach the API server with this, instead of KUBECONFIG."`
}

func (f surveyFlags) check() error {
	if !f.Cluster && (f.AllNamespaces || len(f.Namespace) > 0 || f.Kubeconfig != "") {
		return usagef("--namespace, --all-namespaces and --kubeconfig have no cluster to read; add --cluster")
	}
	return nil
}

func (f surveyFlags) survey(opts manifest.Options, anyClass bool) (exposure.Spec, error) {
	cluster := clusterFlags{Namespace: f.Namespace, Kubeconfig: f.Kubeconfig}
	client, err := cluster.client()
	if err != nil {
		return exposure.Spec{}, err
	}
	opts.AllNamespaces, opts.PoolSuffix = f.AllNamespaces, " in the cluster"
	return kubewatch.Survey(context.Background(), client, opts, anyClass)
}

// judgement says what would become of an object.
type judgement string

const (
	theSame judgement = "the same"
	differs judgement = "differs"
	refused judgement = "refused"
)

// verdict is part of a public format.
type verdict struct {
	Object  string             `json:"object"`
	Verdict judgement          `json:"verdict"`
	Causes  []exposure.Problem `json:"causes"`
}

// noteServed finds the objects of which something leads somewhere. A Gateway has no exposure of its own.
func (r *checkReport) noteServed(plan *exposure.Plan) {
	for object, outcome := range plan.Outcomes {
		r.isServed[object] = r.isServed[object] || outcome.Accepted && strings.HasPrefix(object, string(kube.KindGateway)+"/")
	}
	plan.VisitDetails(func(d exposure.Detail) {
		hasBackend := slices.ContainsFunc(d.Pools, func(pool *exposure.PlannedPool) bool { return pool.ID != "" })
		answers := d.Reply == exposure.ReplyRedirect || d.Pools == nil && d.Scheme == "" && d.Reply == ""
		r.isServed[d.Origin.Object] = r.isServed[d.Origin.Object] || hasBackend || answers
	})
}

// verdictsOn calls an object refused if it has a fault, and nothing of it leads anywhere.
func verdictsOn(resources []exposure.Resource, r checkReport) []verdict {
	causes := map[string][]exposure.Problem{}
	for _, p := range slices.Concat(r.Problems, r.Warnings) {
		causes[p.Object] = append(causes[p.Object], p)
	}
	verdicts := []verdict{}
	for _, resource := range resources {
		v := verdict{resource.Object, theSame, append([]exposure.Problem{}, causes[resource.Object]...)}
		if len(v.Causes) > 0 {
			v.Verdict = differs
		}
		if len(v.Causes) > 0 && !v.Causes[0].Warning && !r.isServed[v.Object] {
			v.Verdict = refused
		}
		verdicts = append(verdicts, v)
	}
	slices.SortFunc(verdicts, func(a, b verdict) int { return strings.Compare(a.Object, b.Object) })
	return verdicts
}

func printVerdicts(r checkReport) error {
	counts, isJudged := map[judgement]int{}, map[string]bool{}
	for _, v := range r.Verdicts {
		counts[v.Verdict]++
		isJudged[v.Object] = true
		console.Fprintf(os.Stdout, "%-9s %s\n", v.Verdict, v.Object)
		for _, cause := range v.Causes {
			console.Fprintf(os.Stdout, "          %s\n", manifest.Describe(cause))
		}
	}
	printProblems(os.Stdout, slices.DeleteFunc(slices.Concat(r.Problems, r.Warnings), func(p exposure.Problem) bool { return isJudged[p.Object] }))
	console.Fprintf(os.Stdout, "\n%d the same, %d differing, %d refused. The old controller's own settings and defaults are not read.\n",
		counts[theSame], counts[differs], counts[refused])
	return nil
}
