package kubestub

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/tsappliance/tsappliance/internal/kube"
)

var objectPath = regexp.MustCompile(`^/(?:api/(v1)|apis/([^/]+/[^/]+))(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?$`)

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	answer, err := s.answer(w, r)
	if err != nil {
		refusal, ok := errors.AsType[*apierrors.StatusError](err)
		if !ok {
			refusal = apierrors.NewBadRequest(err.Error())
		}
		w.WriteHeader(int(refusal.Status().Code))
		answer = statusOf(refusal)
	}
	if answer != nil {
		_ = json.NewEncoder(w).Encode(answer) // the client may have gone
	}
}

func statusOf(refusal *apierrors.StatusError) metav1.Status {
	status := refusal.Status()
	status.APIVersion, status.Kind = "v1", "Status"
	return status
}

func (s *Server) answer(w http.ResponseWriter, r *http.Request) (any, error) {
	req, known := s.parse(r)
	body, _ := io.ReadAll(r.Body) // a short one does not parse
	s.mu.Lock()
	s.requests = append(s.requests, req)
	admit := s.admit
	s.mu.Unlock()
	if admit != nil {
		if err := admit(req); err != nil {
			return nil, err
		}
	}
	if known && req.Verb == "watch" {
		s.watch(w, r, req)
		return nil, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	object := s.objects[req.Ref]
	switch {
	case req.Verb == "discover":
		return s.discover(r.URL.Path)
	case known && req.Verb == "list":
		list := &unstructured.UnstructuredList{Object: map[string]any{"apiVersion": "v1", "kind": "List"}}
		list.SetResourceVersion(strconv.Itoa(len(s.history)))
		for ref, object := range s.objects {
			if selects(r, req, ref, object) {
				list.Items = append(list.Items, *object)
			}
		}
		return list, nil
	case !known || object == nil && r.Header.Get("Content-Type") != string(types.ApplyPatchType):
		return nil, apierrors.NewNotFound(req.resource(), req.Name)
	case req.Verb == "get":
		return object, nil
	case req.Verb == "delete":
		s.remove(req.Ref)
		return object, nil
	case req.Verb == "patch":
		return s.patch(req, types.PatchType(r.Header.Get("Content-Type")), body)
	}
	return nil, apierrors.NewMethodNotSupported(req.resource(), req.Verb)
}

func (s *Server) parse(r *http.Request) (req Request, known bool) {
	parts := objectPath.FindStringSubmatch(r.URL.Path)
	if parts == nil {
		return Request{Verb: "discover"}, false
	}
	req = Request{strings.ToLower(r.Method), kube.Ref{Namespace: parts[3], Name: parts[5]}}
	if req.Verb == "get" && req.Name == "" {
		req.Verb = "list"
		req.Name, _ = fields.ParseSelectorOrDie(r.FormValue("fieldSelector")).RequiresExactMatch("metadata.name")
	}
	if r.FormValue("watch") != "" {
		req.Verb = "watch"
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, info := range kube.Kinds() {
		served := info.Versions[0]
		if info.IsForeignPolicy {
			served = s.installed[info.Kind]
		}
		if info.Plural == parts[4] && served == parts[1]+parts[2] {
			req.Kind, known = info.Kind, true
		}
	}
	return req, known
}

func selects(r *http.Request, req Request, ref kube.Ref, object *unstructured.Unstructured) bool {
	selector, err := labels.Parse(r.FormValue("labelSelector"))
	return err == nil && ref.Kind == req.Kind && slices.Contains([]string{"", ref.Namespace}, req.Namespace) &&
		slices.Contains([]string{"", ref.Name}, req.Name) && selector.Matches(labels.Set(object.GetLabels()))
}

func (s *Server) discover(path string) (any, error) {
	groups := []metav1.APIGroup{{Name: "apps", Versions: []metav1.GroupVersionForDiscovery{{Version: "v1"}}}}
	var resources []metav1.APIResource
	for kind, apiVersion := range s.installed {
		if group, version, ok := strings.Cut(apiVersion, "/"); ok {
			groups = append(groups, metav1.APIGroup{Name: group, Versions: []metav1.GroupVersionForDiscovery{{Version: version}}})
		}
		if path == "/apis/"+apiVersion {
			resources = append(resources, metav1.APIResource{Name: kind.Info().Plural})
		}
	}
	if path == "/apis" {
		return metav1.APIGroupList{Groups: groups}, nil
	} else if resources == nil {
		return nil, apierrors.NewNotFound(schema.GroupResource{}, path)
	}
	return metav1.APIResourceList{APIResources: resources}, nil
}

func (s *Server) watch(w http.ResponseWriter, r *http.Request, req Request) {
	sent, _ := strconv.Atoi(r.FormValue("resourceVersion")) // a reflector always has one
	encoder := json.NewEncoder(w)
	for ; r.Context().Err() == nil && http.NewResponseController(w).Flush() == nil; time.Sleep(2 * time.Millisecond) {
		s.mu.Lock()
		events, expired := s.history[sent:], sent < s.oldest
		s.mu.Unlock()
		if expired {
			status := statusOf(apierrors.NewResourceExpired("too old resource version"))
			_ = encoder.Encode(map[string]any{"type": watch.Error, "object": status}) // the watch ends anyway
			return
		}
		for _, e := range events {
			if e.Object != nil && selects(r, req, e.ref, e.Object) {
				_ = encoder.Encode(e) // the next flush fails too
			}
		}
		sent += len(events)
	}
}

// patch takes an apply for a merge, and knows no JSON patch but that which removes a finalizer.
func (s *Server) patch(req Request, kind types.PatchType, body []byte) (any, error) {
	object := &unstructured.Unstructured{Object: map[string]any{}}
	if have := s.objects[req.Ref]; have != nil {
		object = have.DeepCopy()
	}
	if kind == types.JSONPatchType {
		if err := removeFinalizer(object, body); err != nil {
			return nil, err
		}
		return s.store(req.Ref, object.Object), nil
	}
	var changes map[string]any
	if err := json.Unmarshal(body, &changes); err != nil {
		return nil, err
	}
	version := object.GetResourceVersion()
	merge(object.Object, changes)
	if object.GetResourceVersion() != version {
		return nil, apierrors.NewConflict(req.resource(), req.Name, errors.New("the object has been modified"))
	}
	data, _ := object.Object["data"].(map[string]any)
	for key := range data {
		if faults := validation.IsConfigMapKey(key); faults != nil {
			return nil, fmt.Errorf("data[%s]: %s", key, faults[0])
		}
	}
	return s.store(req.Ref, object.Object), nil
}

// merge follows RFC 7386.
func merge(target, changes map[string]any) {
	for key, change := range changes {
		switch change := change.(type) {
		case nil:
			delete(target, key)
		case map[string]any:
			if _, isObject := target[key].(map[string]any); !isObject {
				target[key] = map[string]any{}
			}
			merge(target[key].(map[string]any), change)
		default:
			target[key] = change
		}
	}
}

func removeFinalizer(object *unstructured.Unstructured, body []byte) error {
	var steps []struct{ Op, Path, Value string }
	if err := json.Unmarshal(body, &steps); err != nil {
		return err
	}
	for _, step := range steps {
		finalizers := object.GetFinalizers()
		i, err := strconv.Atoi(strings.TrimPrefix(step.Path, "/metadata/finalizers/"))
		switch {
		case err == nil && i < len(finalizers) && step.Op == "remove":
			object.SetFinalizers(slices.Delete(finalizers, i, i+1))
		case err != nil || i >= len(finalizers) || step.Op != "test" || finalizers[i] != step.Value:
			return fmt.Errorf("%s %s fails", step.Op, step.Path)
		}
	}
	return nil
}
