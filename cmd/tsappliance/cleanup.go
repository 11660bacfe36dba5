package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/domain"
	"github.com/tsappliance/tsappliance/internal/kube/group"
	"github.com/tsappliance/tsappliance/internal/kube/lifecycle"
	"github.com/tsappliance/tsappliance/internal/kube/secrets"
	"github.com/tsappliance/tsappliance/internal/placement"
	"github.com/tsappliance/tsappliance/internal/tailnet/node"
	"github.com/tsappliance/tsappliance/internal/tailnet/nodeset"
	"github.com/tsappliance/tsappliance/internal/tailnet/tsapi"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

type cleanupCommand struct {
	Node         nodeFlags        `embed:"" group:"node"`
	Domain       domainFlags      `embed:"" group:"node"`
	Certificates certificateFlags `embed:"" group:"node"`
	// The next two are taken so that the flags of run can be repeated.
	Endpoints  endpointFlags  `embed:"" group:"node"`
	Engine     engineFlags    `embed:"" group:"node"`
	PerObject  perObjectFlags `embed:"" group:"node"`
	Cluster    clusterFlags   `embed:"" group:"cluster"`
	Select     selectFlags    `embed:""`
	WaitForPod []string       `sep:"none" placeholder:"NAME|LABEL=VALUE" group:"cluster" help:"First wait until this pod, or those with these labels, have stopped. Repeatable."`
	DeleteRole string         `placeholder:"NAME" group:"cluster" help:"Last, delete this Role and RoleBinding in each namespace but the first."`
	Timeout    time.Duration  `default:"1m" help:"When to give up. The wait for pods may take as long again, and their grace period."`
	LogLevel   string         `default:"info" help:"debug, info, warn or error."`

	// records says where the records of --domain are. It is empty if none are kept.
	records domain.Config
}

func (*cleanupCommand) Help() string {
	return `Give it the flags and credentials that run had, once the appliance has stopped. With an OAuth client it deletes ` +
		`the device, and that of each object; otherwise it logs them out. It removes the records of --domain. Once no replica runs, it also releases their Services and deletes what they share. What is gone already counts as done, and what is not ours stays.

Example:

  tsappliance cleanup --namespace shop --watch ingress/web --state-secret web-0`
}

func (c *cleanupCommand) Run() error {
	s := settings{Node: c.Node, PerObject: c.PerObject, Cluster: c.Cluster, Files: fileFlags{Select: c.Select}, onlyCleans: true}
	s.takeCredentials()
	opts, err := s.options()
	if err != nil {
		return err
	}
	cfg, err := s.nodeConfig()
	if err != nil {
		return err
	}
	if err := c.findRecords(); err != nil {
		return err
	}
	log, _, err := newLogger(c.LogLevel)
	if err != nil {
		return err
	}
	cluster, err := s.connect(&cfg, opts, log)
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
	if cluster.client == nil && (len(pods) > 0 || c.DeleteRole != "") {
		cluster.client, err = c.Cluster.client()
		if err != nil {
			return err
		}
	}
	upstream.DisableLogUpload()
	if err := c.cleanUp(cfg, cluster, pods, log); err != nil {
		log.Error(err.Error())
		return errReported
	}
	log.Info("cleaned up")
	return nil
}

func (c *cleanupCommand) findRecords() error {
	name, err := c.Certificates.domainName()
	if err != nil || !c.Domain.keepsRecords() {
		return err
	}
	own, err := c.Domain.config(name)
	if err != nil {
		return err
	}
	c.records = *own
	return nil
}

// cleanUp goes on after a step that fails, and keeps only what another run needs to repeat that step.
func (c *cleanupCommand) cleanUp(cfg node.Config, cluster cluster, pods []lifecycle.PodSelector, log *zap.Logger) error {
	if len(pods) > 0 {
		if err := lifecycle.AwaitPods(context.Background(), cluster.client, pods, c.Timeout, log); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.Timeout)
	defer cancel()
	stored := !cfg.Ephemeral && node.HasStateFile(cfg.StateDir)
	if cluster.secret != nil {
		// This also stops a pod that is still running, and would write status again.
		exists, err := cluster.secret.Claim(ctx)
		if err != nil {
			return err
		}
		stored = exists
	}
	// Side by side, so that a control server which does not answer cannot use up the time of the rest.
	var removing sync.WaitGroup
	var nodeErr error
	if stored {
		removing.Go(func() { nodeErr = c.removeNodes(ctx, cfg, cluster.secret, log) })
	}
	sharedErr := c.removeShared(ctx, cfg, cluster, log)
	removing.Wait()
	if stored && nodeErr == nil && cluster.secret != nil {
		nodeErr = cluster.secret.Delete(ctx)
	}
	return errors.Join(nodeErr, sharedErr)
}

// removeNodes keeps the process's own state for as long as it lists a node or a record that could not be removed.
func (c *cleanupCommand) removeNodes(ctx context.Context, cfg node.Config, secret *secrets.State, log *zap.Logger) error {
	var stored nodeset.Config
	if secret != nil {
		stored.StoreOf = func(id string) nodeset.Store { return storesBeside(secret)(id, placement.Term{}) }
	}
	set, err := nodeset.Open(ctx, stored, cfg, func() {})
	if err != nil {
		return err
	}
	recordsErr := domain.RemoveRecords(ctx, c.records, appliance.StoredDomain(set.Store), log)
	err = set.ForgetAll(ctx, log)
	if err := errors.Join(recordsErr, err, set.Close()); err != nil {
		return err
	}
	return node.Remove(ctx, cfg, log)
}

// removeShared removes what belongs to no single node.
func (c *cleanupCommand) removeShared(ctx context.Context, cfg node.Config, cluster cluster, log *zap.Logger) (err error) {
	if cluster.group != nil {
		lives, err := cluster.group.Lives(ctx)
		if err != nil {
			return err
		}
		if lives {
			log.Info("other replicas are running, so status and what they share are kept")
			cluster.watcher, cluster.group = nil, nil
		}
	}
	if cluster.watcher != nil {
		err = cluster.watcher.ClearStatus(ctx)
	}
	if err == nil && c.DeleteRole != "" {
		err = lifecycle.DeleteRole(ctx, cluster.client, c.DeleteRole)
	}
	if cluster.spread != nil {
		err = errors.Join(err, cluster.spread.Dissolve(ctx))
	}
	if cluster.group == nil {
		return err
	}
	return errors.Join(err, cluster.group.Dissolve(ctx, group.Releases{
		Services: func(owner string) error {
			if err := tsapi.Release(ctx, node.New(cfg, log, node.Hooks{}).CallAPI, owner); err != nil {
				return fmt.Errorf("release the group's Services: %w; supply the OAuth client that made them", err)
			}
			return nil
		},
		Domain: func(stored []byte) error { return domain.RemoveRecords(ctx, c.records, stored, log) },
	}))
}
