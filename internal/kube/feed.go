package kube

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
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/retry"
)

// Feed follows one object by name, all of a kind, or the EndpointSlices of one
// Service. It keeps what it last saw for as long as the API server is away.
type Feed struct {
	// Labels, set before use, is a selector that narrows all of a kind.
	Labels string
	// Turns, if set before use, is the share that its requests count against.
	Turns *Turns

	client  *Client
	ref     Ref
	create  func() metav1.Object
	log     *zap.Logger
	changed func()

	mu      sync.Mutex
	objects map[string]metav1.Object
	sorted  []metav1.Object // nil after a change
	synced  bool
	problem exposure.Problem
	// listed is set if objects came from a list, and not from the lack of their kind.
	listed       bool
	refusedSince time.Time
}

// NewFeed contacts nothing. create makes an empty value of the kind. The Feed calls changed after each change.
func NewFeed(client *Client, ref Ref, create func() metav1.Object, log *zap.Logger, changed func()) *Feed {
	return &Feed{client: client, ref: ref, create: create, log: log, changed: changed}
}

// FeedState is a Feed at one moment.
type FeedState struct {
	Objects []metav1.Object // sorted by namespace and name, and not to be changed
	Synced  bool
	Problem exposure.Problem
}

// Settled reports whether the feed has had an answer, even if that was no.
func (s FeedState) Settled() bool {
	return s.Synced || s.Problem.Reason != "" && s.Problem.Reason != exposure.APIUnreachable
}

// State returns what the Feed last saw.
func (f *Feed) State() FeedState {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.sorted == nil {
		for _, name := range slices.Sorted(maps.Keys(f.objects)) {
			f.sorted = append(f.sorted, f.objects[name])
		}
	}
	return FeedState{f.sorted, f.synced, f.problem}
}

func (f *Feed) update(change func()) {
	f.mu.Lock()
	change()
	f.sorted = nil
	f.mu.Unlock()
	f.changed()
}

// narrow asks by name where it can, so that a Role can be limited by name too.
func (f *Feed) narrow(options metav1.ListOptions) metav1.ListOptions {
	options.LabelSelector = f.Labels
	if f.ref.Kind == KindEndpointSlice && f.ref.Name != "" {
		options.LabelSelector = discoveryv1.LabelServiceName + "=" + f.ref.Name
	} else if f.ref.Name != "" {
		options.FieldSelector = fields.OneTermEqualSelector("metadata.name", f.ref.Name).String()
	}
	return options
}

// List reads the objects once, with no watch. One that cannot be read has an error in unread.
func (f *Feed) List(ctx context.Context) (objects []metav1.Object, unread []error, err error) {
	list, err := f.client.Resource(f.ref).List(ctx, f.narrow(metav1.ListOptions{}))
	if err != nil {
		return nil, nil, err
	}
	for i := range list.Items {
		if value, err := f.convert(&list.Items[i]); err != nil {
			unread = append(unread, err)
		} else {
			objects = append(objects, value)
		}
	}
	return objects, unread, nil
}

// listThenWatch keeps the reflector from streaming its first list, which has no timeout.
type listThenWatch struct{ *cache.ListWatch }

func (listThenWatch) IsWatchListSemanticsUnSupported() bool { return true }

func (f *Feed) newReflector(ctx context.Context, resource dynamic.ResourceInterface) *cache.Reflector {
	return cache.NewReflectorWithOptions(listThenWatch{&cache.ListWatch{
		ListWithContextFunc: func(round context.Context, options metav1.ListOptions) (runtime.Object, error) {
			done, err := f.Turns.take(round, f.State().Problem.Reason == exposure.MissingPermission)
			if err != nil {
				return nil, err
			}
			defer done()
			round, cancel := context.WithTimeout(round, RequestTimeout)
			defer cancel()
			if options.ResourceVersion == "0" {
				options.ResourceVersion = "" // a cache could answer with what has since been removed
			}
			list, err := resource.List(round, f.narrow(options))
			if err != nil {
				f.note(ctx, err)
			}
			return list, err
		},
		WatchFuncWithContext: func(round context.Context, options metav1.ListOptions) (watch.Interface, error) {
			watcher, err := resource.Watch(round, f.narrow(options))
			f.note(ctx, cmp.Or(context.Cause(round), err))
			if err != nil {
				// An error that the reflector knows, it retries by itself up to a minute apart.
				return nil, errors.New(err.Error())
			}
			return watcher, nil
		},
	}}, new(unstructured.Unstructured), f, cache.ReflectorOptions{Name: f.ref.String()})
}

// Run watches until ctx ends.
func (f *Feed) Run(ctx context.Context) {
	resource := resourceOf(f.ref.Kind)
	reflector := f.newReflector(ctx, f.client.Resource(f.ref))
	for backoff := (retry.Backoff{Min: 200 * time.Millisecond, Max: 5 * time.Second}); ; {
		if f.ref.Kind.Info().IsForeignPolicy {
			resource = f.awaitResource(ctx, resource)
			if ctx.Err() != nil {
				return
			}
			reflector = f.newReflector(ctx, f.client.api.Resource(resource).Namespace(f.ref.Namespace))
		}
		began := time.Now()
		round, end := withoutRetries(ctx)
		_ = reflector.ListAndWatchWithContext(round) // note has seen the error
		if err := context.Cause(round); err != nil {
			f.note(ctx, err)
		}
		end(nil)
		if time.Since(began) > time.Minute {
			backoff.Reset()
		}
		if !backoff.Wait(ctx) {
			return
		}
	}
}

func (f *Feed) note(ctx context.Context, err error) {
	var problem exposure.Problem
	if ctx.Err() != nil {
		return
	} else if err != nil {
		f.log.Debug("watch failed", zap.Stringer("of", f.ref), zap.Error(err))
		need := Access{Ref: f.ref, Verbs: []string{"list", "watch"}}
		if f.ref.Kind == KindEndpointSlice {
			need.Name = ""
		}
		problem = need.Explain(err, exposure.APIUnreachable)
	}
	f.mu.Lock()
	synced := f.synced && (!f.ref.Kind.Info().IsForeignPolicy || f.vouchesDespite(problem))
	isNews := synced != f.synced || problem != f.problem
	f.synced, f.problem = synced, problem
	f.mu.Unlock()
	if isNews { // each change costs a translation
		f.changed()
	}
}

func (f *Feed) convert(item any) (metav1.Object, error) {
	raw, ok := item.(*unstructured.Unstructured)
	if !ok {
		return nil, fmt.Errorf("got a %T", item)
	}
	value := f.create()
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

func keyOf(value metav1.Object) string { return value.GetNamespace() + " " + value.GetName() }

// The methods below are the store of client-go's reflector.

func (f *Feed) Replace(items []any, _ string) error {
	objects := make(map[string]metav1.Object, len(items))
	for _, item := range items {
		value, err := f.convert(item)
		if err != nil {
			return err
		}
		objects[keyOf(value)] = value
	}
	f.update(func() { f.objects, f.synced, f.listed, f.refusedSince = objects, true, true, time.Time{} })
	return nil
}

func (f *Feed) Add(item any) error {
	value, err := f.convert(item)
	if err == nil {
		f.update(func() { f.objects[keyOf(value)] = value })
	}
	return err
}

func (f *Feed) Delete(item any) error {
	value, err := f.convert(item)
	if value != nil {
		f.update(func() { delete(f.objects, keyOf(value)) })
	}
	return err
}

func (f *Feed) Update(item any) error { return f.Add(item) }
func (*Feed) Resync() error           { return nil }
