package tsapi

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"

	api "tailscale.com/client/tailscale/v2"
	"tailscale.com/tailcfg"
)

// Put creates or replaces a Service as someone else would, unseen by the log,
// and returns it with its addresses.
func (s *Server) Put(service api.Service) api.Service {
	s.mu.Lock()
	defer s.mu.Unlock()
	v4, v6 := s.tailnet.DefineService(tailcfg.ServiceName(service.Name))
	ports, _ := requiredPorts(service) // servePut has checked those of the product
	s.tailnet.RequirePorts(tailcfg.ServiceName(service.Name), ports)
	service.Addrs = []string{v4.String(), v6.String()}
	s.services[service.Name] = clone(service)
	return service
}

func requiredPorts(service api.Service) ([]tailcfg.ProtoPortRange, error) {
	if slices.Equal(service.Ports, []string{"do-not-validate"}) {
		return nil, nil
	}
	return tailcfg.ParseProtoPortRanges(service.Ports)
}

// Delete removes a Service, unseen by the log, and reports whether it existed.
func (s *Server) Delete(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, found := s.services[name]
	delete(s.services, name)
	s.tailnet.DeleteService(tailcfg.ServiceName(name))
	return found
}

// Service returns a copy of a Service.
func (s *Server) Service(name string) (_ api.Service, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	service, found := s.services[name]
	return clone(service), found
}

// Services returns a copy of every Service, sorted by name.
func (s *Server) Services() (all []api.Service) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(s.services)) {
		all = append(all, clone(s.services[name]))
	}
	return all
}

func clone(s api.Service) api.Service {
	s.Addrs, s.Ports, s.Tags, s.Annotations = slices.Clone(s.Addrs), slices.Clone(s.Ports), slices.Clone(s.Tags), maps.Clone(s.Annotations)
	return s
}

func (s *Server) serveList(w http.ResponseWriter, _ *http.Request) {
	reply(w, http.StatusOK, map[string][]api.Service{"vipServices": s.Services()})
}

func (s *Server) serveGet(w http.ResponseWriter, r *http.Request) {
	if service, found := s.Service(r.PathValue("name")); found {
		reply(w, http.StatusOK, service)
	} else {
		fail(w, http.StatusNotFound, "service not found")
	}
}

func (s *Server) servePut(w http.ResponseWriter, r *http.Request) {
	var service api.Service
	err := json.NewDecoder(r.Body).Decode(&service)
	if err == nil {
		_, err = requiredPorts(service)
	}
	switch old, exists := s.Service(service.Name); {
	case err != nil:
		fail(w, http.StatusBadRequest, err.Error())
	case service.Name != r.PathValue("name") || tailcfg.ServiceName(service.Name).Validate() != nil:
		fail(w, http.StatusBadRequest, "invalid service name")
	case slices.ContainsFunc(service.Tags, func(tag string) bool { return !strings.HasPrefix(tag, "tag:") }):
		fail(w, http.StatusBadRequest, "invalid tag")
	case exists && !slices.Equal(service.Addrs, old.Addrs):
		// Tailscale's operator always sends them back, so nothing else is known to work.
		fail(w, http.StatusBadRequest, "an update must repeat the service's addrs")
	default:
		s.Put(service)
	}
}

func (s *Server) serveDelete(w http.ResponseWriter, r *http.Request) {
	if !s.Delete(r.PathValue("name")) {
		fail(w, http.StatusNotFound, "service not found")
	}
}
