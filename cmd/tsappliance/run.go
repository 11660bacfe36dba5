package main

import (
	"cmp"
	"context"
	"net/netip"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/host/memory"
	"github.com/tsappliance/tsappliance/internal/kube/spread"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
	"github.com/tsappliance/tsappliance/internal/tailnet/localapi"
	"github.com/tsappliance/tsappliance/internal/tailnet/upstream"
)

func (*settings) Help() string {
	return `Credentials come from TS_AUTHKEY, or with --tags from TS_CLIENT_ID and either TS_CLIENT_SECRET or TS_ID_TOKEN. Each may be file:PATH. ` +
		`They are used only when a login is needed. With none, the login URL is shown.

Examples:

  TS_AUTHKEY=file:/run/secrets/key tsappliance run --hostname db --dnat 10.0.0.7
  tsappliance run --tcp 5432=db:5432 --udp 53=10.0.0.2:53 --proxy-protocol v2
  tsappliance run --watch ingress/web --state-secret web-0
  tsappliance run --watch ingress --watch service --all-namespaces --node-per-object
  tsappliance run --route 10.0.0.0/24 --exit-node
  tsappliance run --egress 5432=db:5432 --socks5 1055
  tsappliance run --vip 100.64.200.1 --tcp 5432=db:5432
  tsappliance run --proxy-group ingress
  tsappliance run --hostname k8s --kube-api-proxy auth`
}

// Run is the command run.
func (s *settings) Run() error {
	s.takeCredentials()
	opts, err := s.options()
	if err != nil {
		return err
	}
	if !s.Expose.IsSet() && !s.Egress.Listens() && !s.readsObjects() && s.KubeAPIProxy == "" {
		return usagef("nothing is exposed; add --dnat HOST, --tcp, --udp, --http, --https, --route, --exit-node, --egress, -f, --watch, --proxy-group or --kube-api-proxy")
	}
	opts.MaxRules = cmp.Or(opts.MaxRules, manifest.RulesWithin(memory.Limit()))
	cfg, err := s.config(opts, exposure.Spec{})
	if err != nil {
		return err
	}
	return s.serve(cfg, 0)
}

// config contacts nothing. sidecarSpec is what a sidecar's variables expose.
func (s *settings) config(opts manifest.Options, sidecarSpec exposure.Spec) (cfg appliance.Config, err error) {
	cfg = appliance.Config{
		Placement: opts.Placement, ReadsObjects: s.readsObjects(), ForgetAfter: s.PerObject.ForgetAfter, Firewall: s.Engine.firewall(),
		AdminAddr: s.AdminAddr, AccessLog: s.AccessLog, FlowLog: s.FlowLog, Version: ownVersion(),
		LocalAPI: localapi.Config{Path: s.Socket, CertificateUID: os.Getenv("TS_PERMIT_CERT_UID")},
	}
	cfg.PodAddr, _ = netip.ParseAddr(os.Getenv("POD_IP")) // without one, every address
	cfg.Node, err = s.nodeConfig()
	if err := cmp.Or(err, s.PerObject.check(), s.Limits.apply(&cfg), checkListenAddr("--admin-addr", s.AdminAddr)); err != nil {
		return cfg, err
	}
	if len(s.PageAllow) > 0 {
		audience, err := exposure.ParseAudience(strings.Join(s.PageAllow, ","))
		if err != nil {
			return cfg, usagef("--page-allow: %w", err)
		}
		cfg.PageAudience = &audience
	}
	cfg.Placement.MintsKeys = s.credentials.HasOAuth()
	cfg.Node.HasServeConfig = opts.NodePerObject // an object says all that the operator's said
	if s.spreadsApps() {
		if err := checkListenAddr("--replica-addr", s.Cluster.ReplicaAddr); err != nil {
			return cfg, err
		}
	}
	if cfg.Sources, err = s.localSources(opts, sidecarSpec); err != nil {
		return cfg, err
	}
	if cfg.Logger, cfg.LogLevel, err = newLogger(s.LogLevel); err != nil {
		return cfg, err
	}
	cluster, err := s.connect(&cfg.Node, opts, cfg.Logger)
	if err != nil {
		return cfg, err
	}
	cfg.Group, cfg.ManageServices = cluster.group, opts.ProxyGroup != "" && s.credentials.HasOAuth()
	if cluster.spread != nil {
		state := cluster.secret.Share()
		cfg.Spread = &appliance.Spread{ID: spread.IDOf(cluster.client.Pod()), Store: cluster.spread, State: state, Addr: s.Cluster.ReplicaAddr}
		cfg.Recorders, cfg.StoreOf, cfg.Node.OpenStore = append(cfg.Recorders, state), storesBeside(cluster.secret), state.Open
	} else if cluster.secret != nil {
		cluster.secret.Unwatched = s.sidecar != nil
		cfg.Recorders, cfg.StoreOf = append(cfg.Recorders, cluster.secret), storesBeside(cluster.secret)
	}
	if cluster.watcher != nil {
		cfg.Sources, cfg.StatusWriter = append(cfg.Sources, cluster.watcher.Watch), cluster.watcher
		cfg.HoldRules = cluster.watcher.HoldRules
	}
	err = cmp.Or(s.Endpoints.apply(&cfg, &s.Cluster), s.applyDomain(&cfg), s.applyHost(&cfg))
	return cfg, err
}

// serve bounds the time from the signal to the exit by stopLimit, unless that is zero.
func (s *settings) serve(cfg appliance.Config, stopLimit time.Duration) error {
	if !s.Node.UploadLogs {
		upstream.DisableLogUpload()
	}
	warnOfFileLimit(cfg)
	limit, stopFollowing := memory.Follow(os.Getenv("GOMEMLIMIT"), cfg.Placement.NodePerObject)
	defer stopFollowing()
	cfg.MemoryLimit = limit
	a, err := appliance.New(cfg)
	if err == nil {
		ctx, stop := untilSignal(a.SkipDrain)
		defer stop()
		go func(signals <-chan os.Signal) {
			for range signals {
				cfg.Logger.Info("reloading")
				a.Reload()
			}
		}(hangups())
		go tellSystemd(ctx, a, cfg.Logger)
		err = runWithin(ctx, stopLimit, cfg.Logger, a.Run)
	}
	if err != nil {
		cfg.Logger.Error(err.Error())
		return errReported
	}
	cfg.Logger.Info("stopped")
	return nil
}

// warnOfFileLimit says so if the per-peer limits cannot do their job.
func warnOfFileLimit(cfg appliance.Config) {
	var files syscall.Rlimit
	onePeer := min(cfg.Limits.FlowsPerPeer, cfg.Limits.Flows) + min(cfg.Limits.UDPSessionsPerPeer, cfg.Limits.UDPSessions)
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err == nil && files.Cur <= uint64(onePeer) {
		cfg.Logger.Warn("one peer could use up this process's file descriptors; raise the nofile limit or lower --max-flows-per-peer",
			zap.Uint64("nofile", files.Cur), zap.Int("onePeer", onePeer))
	}
}

// hangups returns a channel of its own for SIGHUP, which from then on does not end the process.
func hangups() <-chan os.Signal {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGHUP)
	return signals
}

// untilSignal returns a context that the first SIGTERM or SIGINT ends. A second
// one calls again.
func untilSignal(again func()) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
	go func() {
		<-signals
		cancel()
		<-signals
		again()
	}()
	return ctx, cancel
}
