package kubewatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/manifest"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// feed follows one object by name, all of a kind, or the EndpointSlices of one
// Service. It keeps what it last saw for as long as the API server is away.
type feed struct {
	client  *Client
	ref     manifest.Ref
	log     *zap.Logger
	changed func()

	mu      sync.Mutex
	objects map[string]metav1.Object
	synced  bool
	problem exposure.Problem
}

// feedState is a feed at one moment.
type feedState struct {
	objects []metav1.Object // sorted by name
	synced  bool
	problem exposure.Problem
}

// settled reports whether the feed has had an answer, even if that was no.
func (s feedState) settled() bool {
	return s.synced || s.problem.Reason != "" && s.problem.Reason != exposure.APIUnreachable
}

func (f *feed) state() feedState {
	f.mu.Lock()
	defer f.mu.Unlock()
	s := feedState{synced: f.synced, problem: f.problem}
	for _, name := range slices.Sorted(maps.Keys(f.objects)) {
		s.objects = append(s.objects, f.objects[name])
	}
	return s
}

func (f *feed) update(change func()) {
	f.mu.Lock()
	change()
	f.mu.Unlock()
	f.changed()
}

// narrow asks by name where it can, so that a Role can be limited by name too.
func (f *feed) narrow(options metav1.ListOptions) metav1.ListOptions {
	if f.ref.Kind == manifest.KindEndpointSlice {
		options.LabelSelector = discoveryv1.LabelServiceName + "=" + f.ref.Name
	} else if f.ref.Name != "" {
		options.FieldSelector = fields.OneTermEqualSelector("metadata.name", f.ref.Name).String()
	}
	return options
}

func (f *feed) run(ctx context.Context) {
	endpoint := f.client.endpoint(f.ref)
	reflector := cache.NewReflectorWithOptions(&cache.ListWatch{
		ListWithContextFunc: func(round context.Context, options metav1.ListOptions) (runtime.Object, error) {
			round, cancel := context.WithTimeout(round, requestTimeout)
			defer cancel()
			if options.ResourceVersion == "0" {
				options.ResourceVersion = "" // a cache could answer with what has since been removed
			}
			list, err := endpoint.List(round, f.narrow(options))
			if err != nil {
				f.note(ctx, err)
			}
			return list, err
		},
		WatchFuncWithContext: func(round context.Context, options metav1.ListOptions) (watch.Interface, error) {
			watcher, err := endpoint.Watch(round, f.narrow(options))
			if f.note(ctx, cmp.Or(context.Cause(round), err)); err != nil {
				// An error that the reflector knows, it retries by itself up to a minute apart.
				return nil, errors.New(err.Error())
			}
			return watcher, nil
		},
	}, new(unstructured.Unstructured), f, cache.ReflectorOptions{Name: f.ref.String()})

	for backoff := (retry.Backoff{Min: 200 * time.Millisecond, Max: 5 * time.Second}); ; {
		began := time.Now()
		round, end := withoutRetries(ctx)
		_ = reflector.ListAndWatchWithContext(round) // note has seen the error
		if err := context.Cause(round); err != nil {
			f.note(ctx, err)
		}
		if end(nil); time.Since(began) > time.Minute {
			backoff.Reset()
		}
		if !backoff.Wait(ctx) {
			return
		}
	}
}

func (f *feed) note(ctx context.Context, err error) {
	var problem exposure.Problem
	if ctx.Err() != nil {
		return
	} else if err != nil {
		f.log.Debug("watch failed", zap.Stringer("of", f.ref), zap.Error(err))
		need := access{Ref: f.ref, verbs: []string{"list", "watch"}}
		if f.ref.Kind == manifest.KindEndpointSlice {
			need.Name = ""
		}
		problem = need.explain(err, exposure.APIUnreachable)
	}
	f.update(func() { f.problem = problem })
}

func (f *feed) convert(item any) (metav1.Object, error) {
	raw, ok := item.(*unstructured.Unstructured)
	if !ok {
		return nil, fmt.Errorf("got a %T", item)
	}
	value := manifest.New(f.ref.Kind)
	err := runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, value)
	var ours []metav1.ManagedFieldsEntry // the rest only takes up memory
	for _, entry := range value.GetManagedFields() {
		if entry.Manager == f.client.manager {
			ours = append(ours, metav1.ManagedFieldsEntry{Manager: entry.Manager})
		}
	}
	value.SetManagedFields(ours)
	return value, err
}

// The methods below are the store of client-go's reflector.

func (f *feed) Replace(items []any, _ string) error {
	objects := make(map[string]metav1.Object, len(items))
	for _, item := range items {
		value, err := f.convert(item)
		if err != nil {
			return err
		}
		objects[value.GetName()] = value
	}
	f.update(func() { f.objects, f.synced = objects, true })
	return nil
}

func (f *feed) Add(item any) error {
	value, err := f.convert(item)
	if err == nil {
		f.update(func() { f.objects[value.GetName()] = value })
	}
	return err
}

func (f *feed) Delete(item any) error {
	value, err := f.convert(item)
	if value != nil {
		f.update(func() { delete(f.objects, value.GetName()) })
	}
	return err
}

func (f *feed) Update(item any) error { return f.Add(item) }
func (*feed) Resync() error           { return nil }
