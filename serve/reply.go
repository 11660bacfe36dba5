package serve

import (
	"io"
	"net/http"
	"os"
	"path"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// reply answers for a rule that has no backend, as `tailscale serve` does.
func (s *site) reply(x *exchange, w *recorder, r *http.Request) refusal {
	switch action := x.route.Action.(type) {
	case exposure.ToHTTPS:
		return s.toHTTPS(x, action, w, r)
	case exposure.Respond:
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		w.WriteHeader(http.StatusOK)
		_, _ = io.WriteString(w, action.Text) // fails only if the client has gone
	case exposure.Redirect:
		http.Redirect(w, r, x.fillURL(action.Location), action.Code)
	case exposure.Relocate:
		return s.relocate(x, action, w, r)
	case exposure.Files:
		serveStatic(w, r, action.Root, action.Mount)
	}
	return admitted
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
