package tsapi

import (
	"net/http"
	"strings"

	api "tailscale.com/client/tailscale/v2"
)

// Devices returns the nodes that have not been deleted. The control server itself cannot forget one.
func (s *Server) Devices() (devices []api.Device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, node := range s.tailnet.Control.AllNodes() {
		if id := string(node.StableID); !s.deleted[id] {
			devices = append(devices, api.Device{NodeID: id, Name: strings.TrimSuffix(node.Name, "."), Hostname: node.Hostinfo.Hostname()})
		}
	}
	return devices
}

func (s *Server) serveDevices(w http.ResponseWriter, _ *http.Request) {
	reply(w, http.StatusOK, map[string][]api.Device{"devices": s.Devices()})
}

func (s *Server) serveDeleteDevice(_ http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.deleted[r.PathValue("id")] = true
}
