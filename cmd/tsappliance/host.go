package main

import (
	"cmp"
	"net/netip"
	"os"
	"time"

	"github.com/alecthomas/kong"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/source/apps"
	"github.com/tsappliance/tsappliance/internal/source/docker"
)

// containersKeptFor outlasts a holiday with `docker compose down`, which leaves no trace of a container.
const containersKeptFor = 30 * 24 * time.Hour

// appFlags are for a host without Kubernetes.
type appFlags struct {
	Apps          []string      `placeholder:"FILE" sep:"none" help:"Give each app of this short list a node of its own. Repeatable; read again when it changes."`
	Docker        engineAddress `help:"The same for each labelled container. A socket may follow (default: DOCKER_HOST, or /var/run/docker.sock)."`
	DockerFunnel  []string      `placeholder:"[PROJECT/]SERVICE" help:"The containers whose labels may ask for Funnel, or * for all."`
	DockerAuthkey []string      `placeholder:"[PROJECT/]SERVICE" help:"Those whose labels may bring an auth key, as tsdproxy's can."`
	Local         string        `placeholder:"IP" help:"Also serve, on this address of the host, the apps that ask for local callers. Those have no identity."`
}

func (f appFlags) isSet() bool { return len(f.Apps) > 0 || f.Docker != "" }

// engineAddress is the value of a flag that may have none.
type engineAddress string

func (engineAddress) IsBool() bool { return true }

func (a *engineAddress) Decode(ctx *kong.DecodeContext) error {
	*a = engineAddress(cmp.Or(os.Getenv("DOCKER_HOST"), "/var/run/docker.sock"))
	if next := ctx.Scan.Peek(); next.IsValue() && next.String() != "" {
		*a = engineAddress(ctx.Scan.Pop().String())
	}
	return nil
}

// hostFlags are those of appFlags that only run has.
type hostFlags struct {
	Adopt []string `placeholder:"DIR" sep:"none" help:"Give a new app a copy of the node of its name that a sidecar, tsdproxy or tsbridge keeps here. Repeatable."`
}

// AfterApply is called by the parser.
func (s *settings) AfterApply(parsed *kong.Context) error {
	if s.Files.Apps.Docker != "" && !isGiven(parsed, "forget-after") {
		s.PerObject.ForgetAfter = containersKeptFor
	}
	return nil
}

func (s *settings) applyHost(cfg *appliance.Config) (err error) {
	cfg.AdoptFrom = s.Host.Adopt
	for _, dir := range s.Host.Adopt {
		if _, err := os.ReadDir(dir); err != nil {
			return usagef("--adopt: %w; mount the other program's state there, and let user %d read it", err, os.Getuid())
		}
	}
	if len(s.Host.Adopt) > 0 && cfg.Node.StateDir == "" || len(s.Host.Adopt) > 0 && cfg.Node.Ephemeral {
		return usagef("--adopt copies nodes into a directory; give --state-dir, and leave out --ephemeral")
	}
	return s.Files.Apps.applyLocal(cfg)
}

func (f appFlags) applyLocal(cfg *appliance.Config) (err error) {
	if f.Local == "" {
		return nil
	}
	if cfg.PodAddr, err = netip.ParseAddr(f.Local); err != nil {
		return usagef("--local: %q is not an IP address; write 0.0.0.0 for all, with no port, since each app keeps its own", f.Local)
	}
	return nil
}

func (s *settings) appOptions() apps.Options {
	certificates := s.Files.Certificates
	domain, _ := certificates.domainName() // options has checked it
	return apps.Options{Domain: domain, HasCertificates: certificates.isSet(), ServesLocally: s.Files.Apps.Local != ""}
}

// containerEngine returns nil if none is asked for.
func (s *settings) containerEngine() (*docker.Engine, error) {
	f := s.Files.Apps
	if f.Docker == "" {
		return nil, nil
	}
	engine, err := docker.New(string(f.Docker), docker.Options{Options: s.appOptions(), MayPublish: f.DockerFunnel, MayBringKeys: f.DockerAuthkey})
	if err != nil {
		return nil, usagef("--docker: %w", err)
	}
	return engine, nil
}
