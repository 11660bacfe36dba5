package main

import (
	"context"
	"slices"
	"sync"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// certificateFlags name certificates that are in files.
type certificateFlags struct {
	TLSCert []string `name:"tls-cert" placeholder:"FILE" sep:"none" help:"Serve this certificate chain for the hosts that it covers. Repeatable; read again when it changes."`
	TLSKey  []string `name:"tls-key" placeholder:"FILE" sep:"none" help:"The key of the --tls-cert in the same position."`
}

// sources fails for files that cannot be used now.
func (f certificateFlags) sources() (sources []files.Source, supplied []exposure.Supplied, err error) {
	if len(f.TLSCert) != len(f.TLSKey) {
		return nil, nil, usagef("there are %d --tls-cert and %d --tls-key; give one key for each certificate, in the same order", len(f.TLSCert), len(f.TLSKey))
	}
	for i, cert := range f.TLSCert {
		source := files.KeyPairSource(cert, f.TLSKey[i])
		if err := checkRereadable("--tls-cert", source.Paths); err != nil {
			return nil, nil, err
		}
		spec, err := load("--tls-cert", source)
		if err != nil {
			return nil, nil, err
		}
		sources, supplied = append(sources, source), append(supplied, spec.Supplied...)
	}
	return sources, supplied, nil
}

// addTo returns source with the certificates in each of its Specs.
func (f certificateFlags) addTo(source appliance.Source) (appliance.Source, error) {
	certificates, supplied, err := f.sources()
	if err != nil || len(certificates) == 0 || source == nil {
		return source, err
	}
	return func(ctx context.Context, publish func(exposure.Spec)) error {
		merger := &specMerger{publish: publish}
		for _, s := range supplied {
			merger.parts = append(merger.parts, exposure.Spec{Supplied: []exposure.Supplied{s}})
		}
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		var watching sync.WaitGroup
		defer watching.Wait()
		for i, certificate := range certificates {
			watching.Go(func() { _ = certificate.Watch(ctx, merger.takePart(i)) }) // it ends only with ctx
		}
		err := source(ctx, merger.takeMain)
		if err != nil {
			stop()
		}
		return err
	}, nil
}

// specMerger adds the certificates and Problems of some Specs to a main one.
type specMerger struct {
	publish func(exposure.Spec)

	mu    sync.Mutex
	main  *exposure.Spec
	parts []exposure.Spec
}

func (m *specMerger) takeMain(spec exposure.Spec) { m.change(func() { m.main = &spec }) }

func (m *specMerger) takePart(i int) func(exposure.Spec) {
	return func(spec exposure.Spec) { m.change(func() { m.parts[i] = spec }) }
}

func (m *specMerger) change(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	if m.main == nil {
		return
	}
	merged := *m.main
	for _, part := range m.parts {
		merged.Supplied = slices.Concat(merged.Supplied, part.Supplied)
		merged.Problems = slices.Concat(merged.Problems, part.Problems)
	}
	m.publish(merged)
}

// redirecting returns source with port 80 sent to HTTPS.
func redirecting(source appliance.Source) appliance.Source {
	return func(ctx context.Context, publish func(exposure.Spec)) error {
		return source(ctx, func(spec exposure.Spec) {
			spec.RedirectToHTTPS(exposure.Origin{Field: "--http-redirect"})
			publish(spec)
		})
	}
}
