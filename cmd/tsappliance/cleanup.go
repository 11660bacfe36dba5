package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/kube/lifecycle"
	"github.com/tsappliance/tsappliance/internal/kube/secrets"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
	"github.com/tsappliance/tsappliance/internal/tailnet/tsapi"
)

type cleanupCommand struct {
	Node nodeFlags `embed:"" group:"node"`
	// The next three are taken so that the flags of run can be repeated.
	Endpoints  endpointFlags  `embed:"" group:"node"`
	Engine     engineFlags    `embed:"" group:"node"`
	PerObject  perObjectFlags `embed:"" group:"node"`
	Cluster    clusterFlags   `embed:"" group:"cluster"`
	Select     selectFlags    `embed:""`
	WaitForPod []string       `sep:"none" placeholder:"NAME|LABEL=VALUE" group:"cluster" help:"First wait until this pod, or those with these labels, have stopped. Repeatable."`
	DeleteRole string         `placeholder:"NAME" group:"cluster" help:"Last, delete this Role and RoleBinding in each namespace but the first."`
	Timeout    time.Duration  `default:"1m" help:"When to give up. The wait for pods may take as long again, and their grace period."`
	LogLevel   string         `default:"info" help:"debug, info, warn or error."`
}

func (*cleanupCommand) Help() string {
	return `Give it the flags and credentials that run had, once the appliance has stopped. With an OAuth client it deletes ` +
		`the device, and that of each object; otherwise it logs them out. Once no replica runs, it also releases their Services and deletes what they share. What is gone already counts as done, and what is not ours stays.

Example:

  tsappliance cleanup --namespace shop --watch ingress/web --state-secret web-0`
}

func (c *cleanupCommand) Run() error {
	var cfg appliance.Config
	if err := c.Node.apply(&cfg); err != nil {
		return err
	}
	log, _, err := newLogger(c.LogLevel)
	if err != nil {
		return err
	}
	opts, err := c.Select.options()
	if err != nil {
		return err
	}
	kube, err := c.Cluster.connect(&cfg.Node, opts, false, log)
	if err != nil {
		return err
	}
	var pods []lifecycle.PodSelector
	for _, text := range c.WaitForPod {
		selector, err := lifecycle.ParsePodSelector(text)
		if err != nil {
			return usagef("--wait-for-pod: %w", err)
		}
		pods = append(pods, selector)
	}
	if kube.client == nil && (len(pods) > 0 || c.DeleteRole != "") {
		kube.client, err = c.Cluster.client()
		if err != nil {
			return err
		}
	}
	node.DisableLogUpload()
	if err := c.cleanUp(cfg.Node, kube, pods, log); err != nil {
		log.Error(err.Error())
		return errReported
	}
	log.Info("cleaned up")
	return nil
}

// cleanUp goes on after a step that fails, and keeps only what another run needs to repeat that step.
func (c *cleanupCommand) cleanUp(cfg node.Config, kube cluster, pods []lifecycle.PodSelector, log *zap.Logger) error {
	if len(pods) > 0 {
		if err := lifecycle.AwaitPods(context.Background(), kube.client, pods, c.Timeout, log); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.Timeout)
	defer cancel()
	stored := !cfg.Ephemeral && node.HasStateFile(cfg.StateDir)
	if kube.secret != nil {
		// This also stops a pod that is still running, and would write status again.
		exists, err := kube.secret.Claim(ctx)
		if err != nil {
			return err
		}
		stored = exists
	}
	// Side by side, so that a control server which does not answer cannot use up the time of the rest.
	var removing sync.WaitGroup
	var nodeErr error
	if stored {
		removing.Go(func() { nodeErr = removeNodes(ctx, cfg, kube.secret, log) })
	}
	sharedErr := c.removeShared(ctx, cfg, kube, log)
	removing.Wait()
	if stored && nodeErr == nil && kube.secret != nil {
		nodeErr = kube.secret.Delete(ctx)
	}
	return errors.Join(nodeErr, sharedErr)
}

// removeNodes keeps the process's own state for as long as it lists a node that could not be removed.
func removeNodes(ctx context.Context, cfg node.Config, secret *secrets.State, log *zap.Logger) error {
	set, err := nodeset.Open(ctx, nodeset.Config{StoreOf: storesBeside(secret)}, cfg, func() {})
	if err != nil {
		return err
	}
	err = set.ForgetAll(ctx, log)
	if err := errors.Join(err, set.Close()); err != nil {
		return err
	}
	return node.Remove(ctx, cfg, log)
}

// removeShared removes what belongs to no single node.
func (c *cleanupCommand) removeShared(ctx context.Context, cfg node.Config, kube cluster, log *zap.Logger) (err error) {
	if kube.group != nil {
		lives, err := kube.group.Lives(ctx)
		if err != nil {
			return err
		}
		if lives {
			log.Info("other replicas are running, so status and what they share are kept")
			kube.watcher, kube.group = nil, nil
		}
	}
	if kube.watcher != nil {
		err = kube.watcher.ClearStatus(ctx)
	}
	if err == nil && c.DeleteRole != "" {
		err = lifecycle.DeleteRole(ctx, kube.client, c.DeleteRole)
	}
	if kube.group == nil {
		return err
	}
	return errors.Join(err, kube.group.Dissolve(ctx, func(owner string) error {
		if err := tsapi.Release(ctx, node.New(cfg, log, node.Hooks{}).CallAPI, owner); err != nil {
			return fmt.Errorf("release the group's Services: %w; supply the OAuth client that made them", err)
		}
		return nil
	}))
}
