package main

import (
	"cmp"
	"os"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/apiproxy"
	"github.com/tsappliance/tsappliance/internal/source/apps"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/manifest"
	"github.com/tsappliance/tsappliance/internal/source/sidecar"
)

// certificateFlags say which certificates there are, besides the tailnet's and those of objects.
type certificateFlags struct {
	Domain  string   `placeholder:"DOMAIN" env:"TSAPPLIANCE_DOMAIN" help:"Get a certificate for *.DOMAIN by ACME's DNS-01. Each app of --apps and --docker is also NAME.DOMAIN."`
	TLSCert []string `name:"tls-cert" placeholder:"FILE" sep:"none" help:"Serve this certificate chain for the hosts that it covers. Repeatable; read again when it changes."`
	TLSKey  []string `name:"tls-key" placeholder:"FILE" sep:"none" help:"The key of the --tls-cert in the same position."`
}

func (f certificateFlags) isSet() bool { return len(f.TLSCert) > 0 || f.Domain != "" }

// fileSource is some files, and the setting that names them.
type fileSource struct {
	setting string
	files.Source
}

// load fails for files that are broken now: there is no last good version to fall back on yet.
func (f fileSource) load() (exposure.Spec, error) {
	spec, ok := f.Load()
	if !ok {
		return spec, usagef("%s %s: %s; %s", f.setting, spec.Problems[0].File, spec.Problems[0].Message, spec.Problems[0].Cure)
	}
	return spec, nil
}

func (f fileSource) checkRereadable() error {
	for _, path := range f.Paths {
		if info, err := os.Stat(path); path == "-" || err == nil && !info.IsDir() && !info.Mode().IsRegular() {
			return usagef("%s: %q cannot be read again when it changes; save it to a file", f.setting, path)
		}
	}
	return nil
}

// localSources returns all but the cluster, in order of precedence. sidecarSpec is what a sidecar's variables expose.
func (s *settings) localSources(opts manifest.Options, sidecarSpec exposure.Spec) ([]appliance.Source, error) {
	fromFlags, err := s.Expose.Spec(opts.VIPs, opts.HasCertificateFiles)
	if err == nil {
		fromFlags.Outbound, err = s.Egress.Outbound()
	}
	if err != nil {
		return nil, usageError{err}
	}
	sources, inFiles := []appliance.Source{appliance.Fixed(fromFlags)}, s.Files.Certificates.sources()
	switch {
	case s.KubeAPIProxy != "":
		credentials, err := s.apiProxySource(opts)
		if err != nil {
			return nil, err
		}
		inFiles = append(inFiles, credentials)
	case s.sidecar != nil && s.sidecar.ServeConfig != "" && !s.sidecar.ShieldsUp:
		inFiles = append(inFiles, fileSource{"TS_SERVE_CONFIG", sidecar.ServeConfig(s.sidecar.ServeConfig, os.Stdin, sidecarSpec)})
	case s.sidecar != nil:
		sources = append(sources, appliance.Fixed(sidecarSpec))
	}
	inFiles = append(inFiles, s.objectFiles(opts)...)
	for _, source := range inFiles {
		if err := source.checkRereadable(); err != nil {
			return nil, err
		}
		if _, err := source.load(); err != nil {
			return nil, err
		}
		source.Reload = hangups()
		sources = append(sources, source.Watch)
	}
	engine, err := s.containerEngine()
	if engine != nil {
		sources = append(sources, engine.Watch)
	}
	return sources, err
}

func (f certificateFlags) sources() (sources []fileSource) {
	for i, cert := range f.TLSCert {
		sources = append(sources, fileSource{"--tls-cert", files.KeyPairSource(cert, f.TLSKey[i])})
	}
	return sources
}

// objectFiles returns the sources of objects that are in files.
func (s *settings) objectFiles(opts manifest.Options) (sources []fileSource) {
	if len(s.Files.File) > 0 {
		sources = append(sources, s.manifests(opts))
	}
	if paths := s.Files.Apps.Apps; len(paths) > 0 {
		sources = append(sources, fileSource{"--apps", apps.Files(paths, os.Stdin, s.appOptions())})
	}
	return sources
}

// hasLocalObjects reports whether objects come from anywhere but a cluster.
func (s *settings) hasLocalObjects() bool { return len(s.Files.File) > 0 || s.Files.Apps.isSet() }

// manifests leaves the default certificate to the cluster, if that is watched too.
func (s *settings) manifests(opts manifest.Options) fileSource {
	opts.DefaultTLSSecret.Namespace = cmp.Or(opts.DefaultTLSSecret.Namespace, "default")
	if len(s.Cluster.Watch) > 0 && opts.DefaultTLSSecret.Name != "" {
		opts.DefaultTLSSecret.Name, opts.HasCertificateFiles = "", true
	}
	return fileSource{"-f", manifest.Files(s.Files.File, os.Stdin, opts)}
}

func (s *settings) apiProxySource(opts manifest.Options) (source fileSource, err error) {
	if s.KubeAPIProxy != apiproxy.Auth && s.KubeAPIProxy != apiproxy.NoAuth {
		return source, usagef("--kube-api-proxy: %q is not a mode; use auth or noauth", s.KubeAPIProxy)
	}
	config, _, err := s.Cluster.restConfig()
	if err != nil {
		return source, usagef("--kube-api-proxy: %w; run it in a pod, or give --kubeconfig", err)
	}
	source.setting = "--kube-api-proxy"
	source.Source, err = apiproxy.Source(config, apiproxy.Options{Mode: s.KubeAPIProxy, VIPs: opts.VIPs, HasCertificateFiles: opts.HasCertificateFiles})
	if err != nil {
		return source, usagef("--kube-api-proxy: %w", err)
	}
	return source, nil
}
