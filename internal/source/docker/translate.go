package docker

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/container"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/apps"
)

// Options are the admin's word on containers.
type Options struct {
	apps.Options
	// MayPublish has the containers whose labels may ask for Funnel, and MayBringKeys those whose labels may have an auth key.
	MayPublish, MayBringKeys Leave
}

// Leave names containers by what no label of ours can choose: SERVICE, PROJECT/SERVICE, or a container's name. "*" stands for all.
type Leave []string

func (l Leave) covers(c container.Summary) bool {
	project, service := serviceOf(c)
	return slices.Contains(l, "*") || slices.Contains(l, service) || slices.Contains(l, project+"/"+service)
}

// translator remembers the last running container of each object, so that a node stays up while that is restarted.
type translator struct {
	Options
	last map[string]container.Summary
}

func (t *translator) translate(v vantage) exposure.Spec {
	var objects []string
	members := map[string][]container.Summary{}
	oldestFirst := func(a, b container.Summary) int {
		return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.ID, b.ID))
	}
	for _, c := range slices.SortedFunc(slices.Values(v.all), oldestFirst) {
		if !isWanted(c) {
			continue
		}
		object := objectOf(c)
		if members[object] == nil {
			objects = append(objects, object)
		}
		members[object] = append(members[object], c)
	}
	list, last := apps.NewList(t.Options.Options), t.last
	t.last = map[string]container.Summary{}
	for _, object := range objects {
		running := slices.DeleteFunc(members[object], func(c container.Summary) bool { return c.State != container.StateRunning })
		model, hasRun := last[object]
		if len(running) > 0 {
			model, hasRun = running[0], true // a newcomer cannot take the app from it
		}
		if !hasRun {
			list.Hold(notRunning(object))
			continue
		}
		t.last[object] = model
		if fault := t.add(list, v, model, running); fault != nil {
			list.Hold(*fault)
		}
	}
	return list.Spec
}

func notRunning(object string) exposure.Problem {
	return exposure.NewProblem(exposure.Origin{Object: object}, exposure.NoEndpoints, "the container is not running", "start it; it keeps its name and address").AsWarning()
}

// add serves the app that model's labels describe, from the running containers that have the same.
func (t *translator) add(list *apps.List, v vantage, model container.Summary, running []container.Summary) *exposure.Problem {
	a, fault := readLabels(model)
	if fault != nil {
		return fault
	}
	name := strings.TrimPrefix(a.Origin.Object, "container/")
	if a.Joining.AuthKey != "" && !t.MayBringKeys.covers(model) {
		return new(exposure.NewProblem(a.Origin, exposure.NotAllowed, "a label brings an auth key, which may be for any tailnet",
			"remove it to use the appliance's own, or run with --docker-authkey "+name))
	}
	if a.Publishes() && !t.MayPublish.covers(model) {
		keepPrivate(&a, name)
	}
	if len(running) == 0 {
		a.Problems = append(a.Problems, notRunning(a.Origin.Object))
	}
	differs := func(c container.Summary) bool {
		return !maps.Equal(labelsUnder(ourPrefix, c), labelsUnder(ourPrefix, model)) || !maps.Equal(labelsUnder(tsdproxyPrefix, c), labelsUnder(tsdproxyPrefix, model))
	}
	if i := slices.IndexFunc(running, differs); i >= 0 {
		a.Problems = append(a.Problems, exposure.NewProblem(a.Origin, exposure.SettingIgnored,
			fmt.Sprintf("%s has other labels than %s, which is older, and gets no traffic", nameOf(running[i]), nameOf(model)), "stop one of the two").AsWarning())
	}
	running = slices.DeleteFunc(running, differs)
	for i := range a.Ports {
		p := &a.Ports[i]
		if p.Redirect != "" {
			continue
		}
		pool, err := poolOf(v, running, *p)
		if err != nil {
			a.Problems = append(a.Problems, exposure.ProblemFrom(a.Origin, exposure.NoSharedNetwork, err))
		}
		p.Backend.Pool = list.Spec.Pools.Set(exposure.PoolID(fmt.Sprintf("%s:%d/%s", a.Origin.Object, p.To.Port, p.Protocol())), pool)
		p.Backend.TLS.ServerName = ""
		if p.Backend.TLS.Public && len(pool.Endpoints) > 0 {
			p.Backend.TLS.ServerName = pool.Endpoints[0].Host.String()
		}
	}
	if err := list.Add(a); err != nil {
		return new(exposure.ProblemFrom(a.Origin, exposure.InvalidLabel, err))
	}
	return nil
}

// poolOf leaves out the containers that cannot be reached, and says why.
func poolOf(v vantage, running []container.Summary, p apps.Port) (pool exposure.Pool, unreached error) {
	pool = exposure.Pool{Author: exposure.ByFile, Pods: true}
	for _, c := range running {
		endpoint, err := v.endpoint(c, p.Protocol(), p.To.Port)
		if err != nil {
			unreached = err
			continue
		}
		pool.Endpoints = append(pool.Endpoints, endpoint)
	}
	return pool, unreached
}

func keepPrivate(a *apps.App, name string) {
	a.Funnel = nil
	for i := range a.Ports {
		a.Ports[i].Funnel = false
	}
	a.Problems = append(a.Problems, exposure.NewProblem(a.Origin.At("funnel"), exposure.NotAllowed,
		"a label asks for Funnel, so far without leave; the app is served on the tailnet only", "if that is meant, run with --docker-funnel "+name))
}
