package admin

import (
	"context"
	"encoding/json"
	"net/http"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// ForgetTimeout is how long a request to forget a node waits for the removal.
const ForgetTimeout = 25 * time.Second

// forget answers DELETE, which no browser sends to another site without first asking.
func (s *Server) forget(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), ForgetTimeout)
	defer cancel()
	name := r.URL.Query().Get("name")
	if err := s.opts.Forget(ctx, name); err != nil {
		http.Error(w, err.Error(), http.StatusConflict)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(exposure.Forgotten{Name: name}) // fails only if the caller has gone
}
