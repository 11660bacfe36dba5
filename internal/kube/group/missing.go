package group

import (
	"encoding/json"
	"maps"
	"strings"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Missing returns the times that a leader last shared. Those that cannot be read start from zero.
func (g *Group) Missing() (times map[string]time.Duration) {
	data, _ := g.shared.read()
	if json.Unmarshal(data[keyMissing], &times) != nil {
		return nil
	}
	return times
}

// ShareMissing leaves the times for the next leader, and lets the certificates of the Services in due be pruned.
func (g *Group) ShareMissing(times map[string]time.Duration, due []exposure.ServiceName) {
	g.mu.Lock()
	g.due = due
	g.mu.Unlock()
	if maps.Equal(g.Missing(), times) {
		return
	}
	var text []byte
	if len(times) > 0 {
		text, _ = json.Marshal(times) // numbers always encode
	}
	g.shared.post(map[string][]byte{keyMissing: text})
}

// CertifiedServices returns the Services that have a certificate stored, whether it has expired or not.
func (g *Group) CertifiedServices() (services []exposure.ServiceName) {
	for _, s := range g.shards {
		data, _ := s.read()
		for key := range data {
			if name, isCert := strings.CutSuffix(key, ".crt"); isCert && g.isCertificate(s, key) {
				services = append(services, serviceOf(name))
			}
		}
	}
	return services
}

// serviceOf returns the Service that has a DNS name.
func serviceOf(host string) exposure.ServiceName {
	label, _, _ := strings.Cut(host, ".")
	name, _ := exposure.ParseServiceName(label) // none is due under the empty name
	return name
}
