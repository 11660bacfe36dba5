package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/console"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/kube/lifecycle"
	"github.com/tsappliance/tsappliance/internal/kube/secrets"
)

type migrateCommand struct {
	Apply             bool     `help:"Copy the state and remove the finalizers. Without this, nothing is changed."`
	OperatorNamespace string   `placeholder:"NAME" default:"tailscale" help:"Where the operator keeps its proxies (default ${default})."`
	Namespace         string   `short:"n" placeholder:"NAME" help:"The appliance's namespace (default: that of the chart's release, or else the kubeconfig's)."`
	StateSecret       string   `placeholder:"NAME" help:"The appliance's --state-secret (default: that of the one release with nodePerObject)."`
	Class             []string `placeholder:"NAME" default:"${classes}" help:"The classes that the appliance serves (default ${default})."`
	Kubeconfig        string   `placeholder:"FILE" help:"Reach the API server with this, instead of KUBECONFIG."`
}

func (*migrateCommand) Help() string {
	return `Each app keeps its name, address and certificate. It can be repeated, deletes nothing, and exits 1 while the ` +
		`operator or one of the proxies that it would take over still runs.

Examples:

  tsappliance migrate
  tsappliance migrate --apply
  tsappliance migrate --apply --namespace edge --state-secret edge-0`
}

func (c *migrateCommand) Run() error {
	ctx := context.Background()
	client, err := c.connect(ctx)
	if err != nil {
		return err
	}
	state := secrets.NewState(client, c.StateSecret, zap.NewNop())
	survey, err := lifecycle.SurveyOperator(ctx, client, lifecycle.MigrateOptions{OperatorNamespace: c.OperatorNamespace, State: state, Classes: c.Class})
	if err != nil {
		return fmt.Errorf("%w; use the kubeconfig of a cluster administrator", err)
	}
	if len(survey.Steps) == 0 {
		return fmt.Errorf("the operator has no proxy in the namespace %s; name its own with --operator-namespace", c.OperatorNamespace)
	}
	failed := c.carryOut(ctx, client, survey)
	switch {
	case len(survey.Running) > 0:
		console.Fprintf(os.Stdout, "\n%s", console.Lines(c.howToStop(survey.Running)))
		return errReported
	case failed > 0:
		return fmt.Errorf("%d objects were not moved; mend the causes above, and run this again", failed)
	case !c.Apply:
		console.Fprintf(os.Stdout, "\nNothing was changed. Add --apply to do this.\n")
	default:
		console.Fprintf(os.Stdout, "\nThe operator's Secrets are kept. Do not start it again while these objects are of its class.\n")
	}
	return nil
}

// connect finds the appliance, unless the flags name it.
func (c *migrateCommand) connect(ctx context.Context) (*kube.Client, error) {
	if validation.IsDNS1123Label(c.OperatorNamespace) != nil {
		return nil, usagef("--operator-namespace: %q is not the name of a namespace; give one, in lower case", c.OperatorNamespace)
	}
	client, err := c.client()
	if err != nil {
		return nil, err
	}
	if c.StateSecret != "" {
		return client, checkSecretName(c.StateSecret)
	}
	found, err := lifecycle.Appliances(ctx, client, c.Namespace)
	if err != nil {
		return nil, fmt.Errorf("look for the appliance: %w; give --namespace and --state-secret", err)
	}
	if len(found) != 1 {
		return nil, usagef("%d releases of the chart have nodePerObject; install one first, or give --namespace and --state-secret as the appliance has them", len(found))
	}
	c.Namespace, c.StateSecret = found[0].Namespace, found[0].Name
	return c.client()
}

func (c *migrateCommand) client() (*kube.Client, error) {
	flags := clusterFlags{Kubeconfig: c.Kubeconfig, Namespace: strings.Fields(c.Namespace)}
	return flags.client()
}

// carryOut prints each step, and applies it if that is asked for and safe.
func (c *migrateCommand) carryOut(ctx context.Context, client *kube.Client, survey lifecycle.Survey) (failed int) {
	for _, step := range survey.Steps {
		outcome := "would move"
		switch {
		case step.Stays != "":
			continue
		case step.Done:
			outcome = "has moved already"
		case c.Apply && len(survey.Running) == 0:
			outcome = "has moved"
			if err := step.Apply(ctx, client); err != nil {
				outcome = "has not moved: " + err.Error()
				failed++
			}
		}
		console.Fprintf(os.Stdout, "%s (%s) %s\n  from %s\n  to   %s\n", step.Object, cmp.Or(step.Node, "no name yet"), outcome, step.From, step.To)
		if name, isConnector := strings.CutPrefix(step.Object, string(kube.KindOperatorConnector)+"/"); isConnector {
			console.Fprintf(os.Stdout, "  the appliance needs --watch %s/%s\n", kube.KindOperatorConnector, name)
		}
	}
	for _, step := range survey.Steps {
		if step.Stays != "" {
			console.Fprintf(os.Stdout, "%s stays with the operator\n  %s\n", step.Object, step.Stays)
		}
	}
	return failed
}

func (c *migrateCommand) howToStop(running []string) string {
	text := "Nothing was changed, since these still run: " + strings.Join(running, ", ") + "\n"
	workloads := slices.DeleteFunc(slices.Clone(running), func(name string) bool { return strings.HasPrefix(name, "pod/") })
	if len(workloads) == 0 {
		return text + "Wait for them to end, or delete them.\n"
	}
	// The operator would scale its proxies up again, so it comes first.
	return text + fmt.Sprintf("Stop the operator and then its proxies, until none is left:\n  kubectl -n %s scale --replicas=0 %s\n", c.OperatorNamespace, strings.Join(workloads, " "))
}
