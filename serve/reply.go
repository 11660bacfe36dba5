package serve

import (
	"io"
	"net/http"
	"os"
	"path"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/match"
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
		http.Redirect(w, r, strings.NewReplacer("${HOST}", r.Host, "${REQUEST_URI}", r.RequestURI).Replace(action.Location), action.Code)
	case exposure.Files:
		serveStatic(w, r, action.Root, action.Mount)
	}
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

// backendPath returns what the backend is asked for, still as the client encoded it. It
// fails for a path that does not spell its mount plainly, or could climb out of the
// backend's own.
func (x *exchange) backendPath() (string, bool) {
	mount, base := strings.TrimSuffix(x.route.Filters.Mount.From, "/"), x.route.Filters.Mount.To
	if mount == "" && base == "" {
		return x.path, true
	}
	segments := strings.SplitAfterN(x.path, "/", strings.Count(mount, "/")+2)
	head := strings.TrimSuffix(strings.Join(segments[:min(len(segments), strings.Count(mount, "/")+1)], ""), "/")
	rest := x.path[len(head):]
	switch {
	case exposure.DecodePath(head) != mount || base != "" && match.HasParent(rest):
		return "", false
	case rest == "" && base != "":
		return base, true
	}
	return strings.TrimSuffix(base, "/") + "/" + strings.TrimPrefix(rest, "/"), true
}

// secureURL never names a host that the client made up.
func (s *site) secureURL(x *exchange, r *http.Request) string {
	host := s.fullName(x.host)
	if host == "" || x.route.Host == "" && !s.Certified(host) {
		host = s.DefaultHost()
	}
	url := "https://" + host + x.path
	if r.URL.RawQuery != "" {
		url += "?" + r.URL.RawQuery
	}
	return url
}
