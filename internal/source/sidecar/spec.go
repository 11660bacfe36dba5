package sidecar

import (
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/sidecar/serveconfig"
)

// Spec is all that is exposed but the serve config, whose ports win over it. The node's
// other ports lead to pod, unless they are on a device.
func (s *Settings) Spec(pod netip.Addr) (spec exposure.Spec, err error) {
	if s.ShieldsUp {
		s.warn("--shields-up", "no port, destination, route or serve config is served, and stored routes are withdrawn", "remove the flag to serve them")
	}
	spec.Problems, spec.Outbound = s.ignored, s.outbound
	spec.Outbound.ShieldsUp = s.ShieldsUp && s.outbound.OnDevice // elsewhere, an empty Spec refuses every flow
	if s.ShieldsUp {
		return spec, nil
	}
	origin, target := exposure.Origin{Field: s.destinationFrom}, exposure.Host{Addr: pod}
	toKernel := s.Destination == "" && s.outbound.OnDevice
	if s.Destination == "" && !toKernel && !target.Addr.IsValid() {
		return spec, errors.New("TS_USERSPACE=false: the pod has no address for the tailnet to reach; set POD_IP, or remove the variable")
	} else if s.Destination != "" {
		if target, err = exposure.ParseHost(s.Destination); err != nil {
			return spec, fmt.Errorf("%s: %w", origin, err)
		}
	}
	if !toKernel {
		spec.Expose(exposure.Site{Listeners: exposure.ForwardAll(origin, spec.Pools.Add(exposure.Endpoint{Host: target}), "")})
	}
	origin = exposure.Origin{Field: "TS_ROUTES"}
	spec.KeepRoutes = s.routes == nil
	if s.exitNode {
		spec.Routes = exposure.ExitRoutes(exposure.Origin{Field: "--advertise-exit-node"})
	}
	for _, text := range s.routes {
		if prefix, err := netip.ParsePrefix(text); err == nil && prefix.Bits() == 0 {
			spec.Routes = append(spec.Routes, exposure.ExitRoutes(origin)...)
		} else if prefix, err = exposure.ParseRoute(text); err != nil {
			return spec, fmt.Errorf("%s: %w", origin, err)
		} else {
			spec.Routes = append(spec.Routes, exposure.Route{Origin: origin, Prefix: prefix})
		}
	}
	return spec, spec.CheckExitNodes()
}

// ServeConfig adds base to what the file says.
func ServeConfig(path string, stdin io.Reader, base exposure.Spec) files.Source {
	return files.Source{Paths: []string{path}, Stdin: stdin, MayBeMissing: true, Translate: func(all []files.File) (exposure.Spec, *exposure.Problem) {
		if len(all) != 1 || all[0].Path != path {
			return base, new(exposure.NewProblem(exposure.Origin{File: path}, exposure.InvalidManifest, "it is a directory", "name the file in it"))
		}
		spec, err := serveconfig.Translate(path, all[0].Data)
		if err != nil {
			return spec, new(files.Broken(path, err))
		}
		for _, site := range base.Sites {
			spec.Expose(site)
		}
		for id, pool := range base.Pools {
			spec.Pools.Set(id, pool)
		}
		spec.Problems = append(spec.Problems, base.Problems...)
		spec.Routes, spec.KeepRoutes, spec.Outbound = base.Routes, base.KeepRoutes, base.Outbound
		return spec, nil
	}}
}
