// Package kubestub stands in for a Kubernetes API server, in tests that need no root. Like the real one it refuses
// stale writes, illegal keys and what no rule allows, and forgets its history. The tests in e2e/kube use the real one.
package kubestub

import (
	"encoding/json"
	"fmt"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// Request is what an authorizer sees. Name is also that of a field selector.
type Request struct {
	Verb string
	kube.Ref
}

// Forbidden is the authorizer's refusal.
func (r Request) Forbidden() error {
	cause := fmt.Errorf("User %q cannot %s resource %q", "pod", r.Verb, r.Kind.Info().Plural) //nolint:staticcheck // the server's words
	return apierrors.NewForbidden(r.resource(), r.Name, cause)
}

func (r Request) resource() schema.GroupResource {
	return schema.GroupResource{Resource: r.Kind.Info().Plural}
}

type event struct {
	Type   watch.EventType            `json:"type"`
	Object *unstructured.Unstructured `json:"object"`
	ref    kube.Ref
}

// Server holds objects of the kinds that package kube knows.
type Server struct {
	t   testing.TB
	url string

	mu sync.Mutex
	// objects are replaced, and never changed.
	objects map[kube.Ref]*unstructured.Unstructured
	// history has an event for each resource version. No watch can go on from before oldest.
	history   []event
	oldest    int
	installed map[kube.Kind]string // the apiVersion of each foreign policy
	admit     func(Request) error
	requests  []Request
}

// Start serves until the test ends.
func Start(t testing.TB) *Server {
	s := &Server{t: t, objects: map[kube.Ref]*unstructured.Unstructured{}, installed: map[kube.Kind]string{}, history: []event{{}}}
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	s.url = server.URL
	return s
}

// Client returns that of a pod, whose name is also its UID.
func (s *Server) Client(pod string, namespaces ...string) *kube.Client {
	client, err := kube.NewClient(&rest.Config{Host: s.url}, namespaces, kube.Pod{Name: pod, UID: pod})
	s.must(err)
	return client
}

func (s *Server) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// Await waits until holds, and fails the test if that takes too long.
func (s *Server) Await(what string, holds func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatal("gave up waiting until", what)
		}
	}
}

// Admit has each later request pass check first, which may block. Nil allows all.
func (s *Server) Admit(check func(Request) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.admit = check
}

// Count returns how many requests have had a verb.
func (s *Server) Count(verb string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(s.requests), func(r Request) bool { return r.Verb != verb }))
}

// Install serves a foreign policy's kind at apiVersion alone, or not at all if that is empty.
func (s *Server) Install(kind kube.Kind, apiVersion string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.installed[kind] = apiVersion
}

// Compact ends every watch, and forgets what they have not sent.
func (s *Server) Compact() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.history = append(s.history, event{})
	s.oldest = len(s.history)
}

// Put creates or replaces an object, whose fields are given as JSON.
func (s *Server) Put(ref kube.Ref, text string) {
	s.t.Helper()
	var object map[string]any
	s.must(json.Unmarshal([]byte(text), &object))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.store(ref, object)
}

// Get reports whether an object exists, and reads it into a value.
func (s *Server) Get(ref kube.Ref, into metav1.Object) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objects[ref] != nil {
		s.must(runtime.DefaultUnstructuredConverter.FromUnstructured(s.objects[ref].Object, into))
	}
	return s.objects[ref] != nil
}

// Delete deletes an object that exists.
func (s *Server) Delete(ref kube.Ref) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(ref)
}

func (s *Server) remove(ref kube.Ref) {
	last := s.objects[ref].DeepCopy()
	last.SetResourceVersion(strconv.Itoa(len(s.history) + 1))
	s.history = append(s.history, event{watch.Deleted, last, ref})
	delete(s.objects, ref)
}

func (s *Server) store(ref kube.Ref, content map[string]any) *unstructured.Unstructured {
	object, change := &unstructured.Unstructured{Object: content}, watch.Modified
	if s.objects[ref] == nil {
		change = watch.Added
	}
	object.SetAPIVersion(ref.Kind.Info().Versions[0])
	object.SetKind(ref.Kind.Info().Name)
	object.SetNamespace(ref.Namespace)
	object.SetName(ref.Name)
	object.SetUID(types.UID(ref.String()))
	object.SetResourceVersion(strconv.Itoa(len(s.history) + 1))
	s.objects[ref], s.history = object, append(s.history, event{change, object, ref})
	return object
}
