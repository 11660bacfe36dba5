package kube

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
)

// discoveryInterval is how soon a CRD is noticed. For two seconds after a CRD is
// installed, the API server holds back the creation of its objects.
const discoveryInterval = time.Second

// discovery asks which resources an API server has, which takes no right. Its answers are shared by all Feeds.
type discovery struct {
	api rest.Interface

	// mu is held during a request, so that each is made once.
	mu    sync.Mutex
	pages map[string]*discoveryPage // by path
	// expires is when pages are dropped.
	expires time.Time
}

// discoveryPage is the list of all groups, or of the resources of one version of a group.
type discoveryPage struct {
	Groups    []metav1.APIGroup    `json:"groups"`
	Resources []metav1.APIResource `json:"resources"`
	err       error
}

func (d *discovery) page(ctx context.Context, path string) *discoveryPage {
	d.mu.Lock()
	defer d.mu.Unlock()
	if time.Now().After(d.expires) {
		d.pages = map[string]*discoveryPage{}
	}
	if page := d.pages[path]; page != nil {
		return page
	}
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	page := new(discoveryPage)
	var text []byte
	text, page.err = d.api.Get().AbsPath(path).MaxRetries(0).DoRaw(ctx)
	if page.err == nil {
		page.err = json.Unmarshal(text, page)
	}
	if page.err == nil && page.Groups == nil && page.Resources == nil {
		page.err = errors.New("the answer lists no group and no resource")
	}
	if len(d.pages) == 0 {
		d.expires = time.Now().Add(discoveryInterval)
	}
	d.pages[path] = page
	return page
}

// untilNext returns how long the present answers last.
func (d *discovery) untilNext() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	return max(time.Until(d.expires), BatchTime)
}

// version returns one at which a resource is served, or "" if there is none. The resource's own Version, if it has one,
// is asked for by name, since an API server that is starting leaves groups out of its list.
func (d *discovery) version(ctx context.Context, r schema.GroupVersionResource) (string, error) {
	all := d.page(ctx, "/apis")
	if all.err != nil {
		return "", all.err
	}
	var versions []string
	if r.Version != "" {
		versions = append(versions, r.Version)
	}
	if i := slices.IndexFunc(all.Groups, func(g metav1.APIGroup) bool { return g.Name == r.Group }); i >= 0 {
		for _, v := range all.Groups[i].Versions {
			versions = append(versions, v.Version)
		}
	}
	var failure error
	for _, version := range versions {
		page := d.page(ctx, "/apis/"+r.Group+"/"+version)
		if slices.ContainsFunc(page.Resources, func(have metav1.APIResource) bool { return have.Name == r.Resource }) {
			return version, nil
		} else if page.err != nil && !apierrors.IsNotFound(page.err) {
			failure = page.err
		}
	}
	return "", failure
}
