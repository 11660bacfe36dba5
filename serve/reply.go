package serve

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// reply answers for a rule that has no backend, as `tailscale serve` does.
func (s *site) reply(x *exchange, w *recorder, r *http.Request) {
	switch action := x.route.Action.(type) {
	case exposure.ToHTTPS:
		w.Header().Set("Location", s.secureURL(x, r))
		code := http.StatusMovedPermanently
		if action.KeepMethod {
			code = http.StatusPermanentRedirect
		}
		w.WriteHeader(code)
	case exposure.Respond:
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		w.WriteHeader(http.StatusOK)
		_, _ = io.WriteString(w, action.Text) // fails only if the client has gone
	case exposure.Redirect:
		http.Redirect(w, r, x.fillVariables(action.Location, r), action.Code)
	case exposure.Relocate:
		w.Header().Set("Location", x.relocate(action, r, s.DefaultHost()))
		w.WriteHeader(action.Code)
	case exposure.Files:
		serveStatic(w, r, action.Root, action.Mount)
	}
}

func (x *exchange) relocate(to exposure.Relocate, r *http.Request, defaultHost string) string {
	usualPorts := map[string]uint16{"http": 80, "https": 443}
	scheme, host := cmp.Or(to.Scheme, x.scheme()), cmp.Or(to.Host, x.host, defaultHost)
	if port := cmp.Or(to.Port, usualPorts[to.Scheme], x.caller.dialled.Port()); port != usualPorts[scheme] {
		host += fmt.Sprint(":", port)
	}
	return scheme + "://" + host + x.backendTarget(r)
}

func serveStatic(w *recorder, r *http.Request, root, mount string) {
	switch info, err := os.Stat(root); {
	case err == nil && info.IsDir() && r.URL.Path+"/" == mount:
		http.Redirect(w, r, mount, http.StatusFound)
	case err == nil && info.IsDir():
		http.StripPrefix(strings.TrimSuffix(mount, "/"), http.FileServer(http.Dir(root))).ServeHTTP(w, r)
	case err == nil && info.Mode().IsRegular() && r.URL.Path == mount:
		file, err := os.Open(root)
		if err != nil {
			http.Error(w, "the file cannot be read", http.StatusInternalServerError)
			return
		}
		defer file.Close()
		http.ServeContent(w, r, path.Base(mount), info.ModTime(), file)
	default:
		http.NotFound(w, r)
	}
}

// secureURL never names a host that the client made up.
func (s *site) secureURL(x *exchange, r *http.Request) string {
	host := x.fullHost
	if host == "" || x.route.Host == "" && !s.Certified(host) {
		host = s.DefaultHost()
	}
	url := "https://" + host + x.path
	if r.URL.RawQuery != "" {
		url += "?" + r.URL.RawQuery
	}
	return url
}
