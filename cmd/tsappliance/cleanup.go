package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/node"
	"github.com/tsappliance/tsappliance/internal/tsapi"
)

type cleanupCommand struct {
	Node nodeFlags `embed:"" group:"node"`
	// Engine is taken so that the flags of run can be repeated.
	Engine   engineFlags   `embed:"" group:"node"`
	Cluster  clusterFlags  `embed:"" group:"cluster"`
	Select   selectFlags   `embed:""`
	Timeout  time.Duration `default:"1m" help:"When to give up."`
	LogLevel string        `default:"info" help:"debug, info, warn or error."`
}

func (*cleanupCommand) Help() string {
	return `Give it the flags and credentials that run had, once the appliance has stopped. With an OAuth client it deletes ` +
		`the device; otherwise it logs the node out. Once no replica runs, it also releases their Services and deletes what they share. What is gone already counts as done.

Example:

  tsappliance cleanup --namespace shop --watch ingress/web --state-secret web-0`
}

func (c *cleanupCommand) Run() error {
	var cfg appliance.Config
	if err := c.Node.apply(&cfg); err != nil {
		return err
	}
	log, err := newLogger(c.LogLevel)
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
	node.DisableLogUpload()
	ctx, cancel := context.WithTimeout(context.Background(), c.Timeout)
	defer cancel()
	if err := cleanUp(ctx, cfg.Node, kube, log); err != nil {
		log.Error(err.Error())
		return errReported
	}
	log.Info("cleaned up")
	return nil
}

// cleanUp deletes the Secret last, so that a run which fails can be repeated.
func cleanUp(ctx context.Context, cfg node.Config, kube cluster, log *zap.Logger) (err error) {
	_, statErr := os.Stat(cfg.StateDir)
	stored := !cfg.Ephemeral && !errors.Is(statErr, fs.ErrNotExist)
	if kube.secret != nil {
		// This also stops a pod that is still running, and would write status again.
		if stored, err = kube.secret.Claim(ctx); err != nil {
			return err
		}
	}
	if stored {
		err = node.Remove(ctx, cfg, log)
	}
	if err == nil && kube.group != nil {
		var lives bool
		if lives, err = kube.group.Lives(ctx); lives {
			log.Info("other replicas are running, so status and what they share are kept")
			kube.watcher, kube.group = nil, nil
		}
	}
	if err == nil && kube.watcher != nil {
		err = kube.watcher.ClearStatus(ctx)
	}
	if err == nil && kube.group != nil {
		err = kube.group.Dissolve(ctx, func(owner string) error {
			if err := tsapi.Release(ctx, node.New(cfg, log, node.Hooks{}).CallAPI, owner); err != nil {
				return fmt.Errorf("release the group's Services: %w; supply the OAuth client that made them", err)
			}
			return nil
		})
	}
	if err == nil && kube.secret != nil {
		err = kube.secret.Delete(ctx)
	}
	return err
}
