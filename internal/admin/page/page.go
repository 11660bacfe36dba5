// Package page draws the admin port's page from a [Snapshot]. It is one embedded template, whose
// escaping keeps every name as text. Who may see it is for the caller to say.
//
// Its script fetches it again, and changes what differs with idiomorph 0.8.0, which is in assets as npm has it.
package page

import (
	"compress/gzip"
	"crypto/x509"
	"embed"
	"errors"
	"html/template"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// AssetPrefix starts the paths that ServeAsset answers.
const AssetPrefix = "/assets/"

// policy lets the page load nothing but its own assets, and itself again.
const policy = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"

//go:embed page.html assets
var embedded embed.FS

var layout = sync.OnceValue(func() *template.Template { return template.Must(template.ParseFS(embedded, "page.html")) })

// Snapshot is an appliance at one moment.
type Snapshot struct {
	Version  string
	Ready    bool
	Taken    time.Time
	Problems []exposure.Problem
	Nodes    []Node
	exposure.EndpointNews
	// Apps are the rows of the page, so they include those of the Others.
	Apps []exposure.AppStatus
	// Others are drawn beside Nodes. Their Problems are not, unless they are among the Snapshot's.
	Others []Part
}

// Part is what one pod adds to the page of another. It is sent as JSON.
type Part struct {
	Problems []exposure.Problem
	Apps     []exposure.AppStatus
	// Exposed is by app.
	Exposed map[string]exposedView
	Nodes   []nodeView
}

// Part leaves out the Others.
func (s Snapshot) Part() Part {
	part := Part{Problems: s.Problems, Apps: s.Apps, Exposed: s.exposedViews()}
	for _, n := range s.Nodes {
		part.Nodes = append(part.Nodes, s.nodeView(n))
	}
	return part
}

// Running returns the holder of each app that the pod runs.
func (p Part) Running() (objects []string) {
	for _, n := range p.Nodes {
		if n.Pod != "" {
			objects = append(objects, n.Object)
		}
	}
	return objects
}

// Node is one of its machines on the tailnet.
type Node struct {
	exposure.NodeStatus
	VIPs      []exposure.VIPStatus
	Exposures []exposure.Detail
	// Certificates are keyed by their chains, in PEM.
	Certificates map[string]*x509.Certificate
	// KeyExpiry is zero if the key does not expire.
	KeyExpiry time.Time
	// Traffic has up to Samples entries, oldest first.
	Traffic []Sample
}

func setHeaders(w http.ResponseWriter) {
	w.Header().Set("Content-Security-Policy", policy)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Referrer-Policy", "no-referrer")
	w.Header().Set("Cache-Control", "no-store")
}

// Serve answers with the page. It is fetched again and again, so it is compressed for those who take that.
func Serve(w http.ResponseWriter, r *http.Request, s Snapshot) error {
	setHeaders(w)
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	if !strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
		return layout().Execute(w, s.view())
	}
	w.Header().Set("Content-Encoding", "gzip")
	packed := gzip.NewWriter(w)
	err := layout().Execute(packed, s.view())
	return errors.Join(err, packed.Close())
}

// ServeAsset answers with the style sheet or a script.
func ServeAsset(w http.ResponseWriter, r *http.Request) {
	setHeaders(w)
	http.ServeFileFS(w, r, embedded, strings.TrimPrefix(r.URL.Path, "/"))
}
