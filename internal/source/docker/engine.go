// Package docker makes a Spec of the labels on containers, and follows them until the context of
// [Engine.Watch] ends. It only reads: the engine's version, its containers, and its events.
package docker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/events"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

const (
	listTimeout = 10 * time.Second
	// pollInterval covers an engine that is away, and events that are lost or forbidden.
	pollInterval = 5 * time.Second
	// settleTime joins the events of one change.
	settleTime = 20 * time.Millisecond
)

// Engine is Docker's, or another that has its API.
type Engine struct {
	translator
	client *client.Client
	isHere bool
	// exposed has the ports of each labelled container that runs, by its ID.
	exposed map[string][]container.PortSummary
}

// New contacts nothing. The address is a socket's path, or a URL of the scheme unix or tcp.
func New(address string, opts Options) (*Engine, error) {
	if !strings.Contains(address, "://") {
		address = "unix://" + address
	}
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "unix" && u.Scheme != "tcp" || u.User != nil {
		return nil, errors.New("it is not a socket's path or a tcp:// address; write one such as /var/run/docker.sock or tcp://socket-proxy:2375")
	}
	c, err := client.New(client.WithHost(address))
	addr, _ := netip.ParseAddr(u.Hostname()) // it may be a name
	return &Engine{translator: translator{Options: opts}, client: c, isHere: u.Scheme == "unix" || addr.IsLoopback() || u.Hostname() == "localhost"}, err
}

// Load lists the containers once. If it cannot, the Spec holds only the reason.
func (e *Engine) Load(ctx context.Context) (exposure.Spec, bool) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	listed, err := e.client.ContainerList(ctx, client.ContainerListOptions{All: true})
	if err == nil {
		err = e.addExposedPorts(ctx, listed.Items)
	}
	if err != nil {
		return exposure.Spec{Problems: []exposure.Problem{unreachable(err)}}, false
	}
	return e.translate(newVantage(listed.Items, ownPrefixes(), e.isHere)), true
}

// addExposedPorts asks once about each container, since podman lists only the ports that are published.
func (e *Engine) addExposedPorts(ctx context.Context, all []container.Summary) error {
	exposed := map[string][]container.PortSummary{}
	for i, c := range all {
		if c.State != container.StateRunning || !isWanted(c) {
			continue
		}
		ports, isKnown := e.exposed[c.ID]
		if !isKnown {
			inspected, err := e.client.ContainerInspect(ctx, c.ID, client.ContainerInspectOptions{})
			if err != nil && !errdefs.IsNotFound(err) { // it may have gone since
				return err
			}
			ports = portsOf(inspected.Container)
		}
		exposed[c.ID], all[i].Ports = ports, slices.Concat(c.Ports, ports)
	}
	e.exposed = exposed
	return nil
}

func portsOf(c container.InspectResponse) (ports []container.PortSummary) {
	var all []network.Port
	if c.Config != nil {
		all = slices.AppendSeq(all, maps.Keys(c.Config.ExposedPorts))
	}
	if c.NetworkSettings != nil {
		all = slices.AppendSeq(all, maps.Keys(c.NetworkSettings.Ports))
	}
	for _, port := range all {
		ports = append(ports, container.PortSummary{PrivatePort: port.Num(), Type: string(port.Proto())})
	}
	return ports
}

func unreachable(err error) exposure.Problem {
	cure := "start the engine, and mount its socket; a socket proxy must allow GET for containers, events and ping"
	if errors.Is(err, fs.ErrPermission) || strings.Contains(err.Error(), "permission denied") {
		cure = fmt.Sprintf("let user %d use the socket, as with Compose's group_add, or use a socket proxy", os.Getuid())
	}
	return exposure.NewProblem(exposure.Origin{Field: "--docker"}, exposure.EngineUnreachable, fmt.Sprintf("list the containers: %.300v", err), cure)
}

func ownPrefixes() (own []netip.Prefix) {
	addrs, _ := net.InterfaceAddrs() // without them, no network is shared
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil && !prefix.Addr().IsLoopback() {
			own = append(own, prefix)
		}
	}
	return own
}

// Watch publishes a Spec now and after each change, until ctx ends. While the engine is away, the last one stays in force.
func (e *Engine) Watch(ctx context.Context, publish func(exposure.Spec)) error {
	changed := make(chan struct{}, 1)
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() { e.followEvents(ctx, changed) })
	var good exposure.Spec
	var published *exposure.Spec
	for again := true; again; again = retry.Sleep(ctx, pollInterval, changed) && retry.Sleep(ctx, settleTime, nil) {
		spec, ok := e.Load(ctx)
		if ok {
			good = spec
		} else {
			problems := slices.Concat(spec.Problems, good.Problems)
			spec = good
			spec.Problems, spec.Inventory.Doubt = problems, "the container engine does not answer"
		}
		if ctx.Err() == nil && !reflect.DeepEqual(published, &spec) {
			published = &spec
			publish(spec)
		}
	}
	return nil
}

func (e *Engine) followEvents(ctx context.Context, changed chan struct{}) {
	filters := make(client.Filters).Add("type", string(events.ContainerEventType), string(events.NetworkEventType))
	for again := true; again; again = retry.Sleep(ctx, time.Second, nil) {
		stream := e.client.Events(ctx, client.EventsListOptions{Filters: filters})
		retry.Wake(changed) // for what happened while nobody listened
		for isOpen := true; isOpen; {
			select {
			case event := <-stream.Messages:
				if action := string(event.Action); !strings.HasPrefix(action, "exec") && !strings.HasPrefix(action, "health_status") {
					retry.Wake(changed)
				}
			case <-stream.Err:
				isOpen = false
			}
		}
	}
}
