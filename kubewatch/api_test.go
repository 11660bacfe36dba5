package kubewatch

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strconv"
	"sync"
	"testing"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/kube"
)

// fakeAPI lists and watches what a test puts in it, for tests that need no root.
// The tests in e2e/kube use the real server.
type fakeAPI struct {
	mu       sync.Mutex
	version  int
	objects  map[string]map[string]map[string]json.RawMessage // by resource and name
	watchers map[chan []byte]*http.Request
	// statuses holds the last that was written for each name.
	statuses map[string]string
}

func newFakeAPI(t testing.TB) (*fakeAPI, *kube.Client) {
	f := &fakeAPI{objects: map[string]map[string]map[string]json.RawMessage{}, watchers: map[chan []byte]*http.Request{}, statuses: map[string]string{}}
	server := httptest.NewServer(f)
	t.Cleanup(server.Close)
	client, err := kube.NewClient(&rest.Config{Host: server.URL}, []string{"shop"}, kube.Pod{})
	if err != nil {
		t.Fatal(err)
	}
	return f, client
}

func encode[T any](value T) json.RawMessage {
	text, _ := json.Marshal(value) // the tests' own values always encode
	return text
}

// put takes the object's fields apart from its kind and metadata, as JSON.
func (f *fakeAPI) put(kind kube.Kind, name, service, fields string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.version++
	info := kind.Info()
	var object map[string]json.RawMessage
	if err := json.Unmarshal([]byte(fields), &object); err != nil {
		panic(err)
	}
	object["apiVersion"], object["kind"] = encode(info.Versions[0]), encode(info.Name)
	object["metadata"] = encode(metav1.ObjectMeta{
		Name: name, Namespace: "shop", UID: types.UID(name), ResourceVersion: strconv.Itoa(f.version),
		Labels: map[string]string{discoveryv1.LabelServiceName: service},
	})
	if f.objects[info.Plural] == nil {
		f.objects[info.Plural] = map[string]map[string]json.RawMessage{}
	}
	f.objects[info.Plural][name] = object
	for events, r := range f.watchers {
		if path.Base(r.URL.Path) == info.Plural && selects(r, object) {
			events <- fmt.Appendf(nil, `{"type": "MODIFIED", "object": %s}`, encode(object))
		}
	}
}

func selects(r *http.Request, object map[string]json.RawMessage) bool {
	var meta metav1.ObjectMeta
	_ = json.Unmarshal(object["metadata"], &meta) // put has encoded it
	fields, labels := r.FormValue("fieldSelector"), r.FormValue("labelSelector")
	return (fields == "" || fields == "metadata.name="+meta.Name) &&
		(labels == "" || labels == discoveryv1.LabelServiceName+"="+meta.Labels[discoveryv1.LabelServiceName])
}

func (f *fakeAPI) status(name string) string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.statuses[name]
}

func (f *fakeAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	body, _ := io.ReadAll(r.Body) // a short one fails the test later
	if r.FormValue("watch") != "" {
		f.watch(w, r)
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if r.Method != http.MethodGet {
		f.statuses[path.Base(path.Dir(r.URL.Path))] = string(body)
		_, _ = w.Write(body)
		return
	}
	items := []map[string]json.RawMessage{}
	for _, object := range f.objects[path.Base(r.URL.Path)] {
		if selects(r, object) {
			items = append(items, object)
		}
	}
	fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "List", "metadata": {"resourceVersion": "%d"}, "items": %s}`, f.version, encode(items))
}

func (f *fakeAPI) watch(w http.ResponseWriter, r *http.Request) {
	events := make(chan []byte, 1024)
	since, _ := strconv.Atoi(r.FormValue("resourceVersion")) // none is the start
	f.mu.Lock()
	f.watchers[events] = r
	for _, object := range f.objects[path.Base(r.URL.Path)] {
		if since < f.version && selects(r, object) {
			fmt.Fprintf(w, `{"type": "MODIFIED", "object": %s}`, encode(object))
		}
	}
	f.mu.Unlock()
	defer func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watchers, events)
	}()
	for http.NewResponseController(w).Flush() == nil {
		select {
		case event := <-events:
			_, _ = w.Write(event) // the next flush fails too
		case <-r.Context().Done():
			return
		}
	}
}
