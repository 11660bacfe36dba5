package lab

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// Prometheus scrapes one appliance from beside it, and has the shipped alerts. Each needs to hold for only 2 seconds.
type Prometheus struct{ host *Host }

// Prometheus starts the real one. root is the module's directory.
func (a *Appliance) Prometheus(t testing.TB, root string) *Prometheus {
	t.Helper()
	_, err := exec.LookPath("prometheus")
	Need(t, "Prometheus", err)
	rules, err := os.ReadFile(filepath.Join(root, "deploy/monitoring/alerts.yaml"))
	Must(t, "read the alerts", err)
	c := NewContainer(t, a.Host, Product(t), Nobody)
	c.WriteFile(t, "/alerts.yaml", regexp.MustCompile(`(?m)for: \w+$`).ReplaceAllString(string(rules), "for: 2s"))
	c.WriteFile(t, "/prometheus.yaml", `
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [/alerts.yaml]
scrape_configs: [{job_name: edge, static_configs: [{targets: ["127.0.0.1:9002"]}]}]`)
	c.Shell(t, "exec prometheus --config.file=/prometheus.yaml --web.listen-address=127.0.0.1:9090 --storage.tsdb.path="+StateDir)
	return &Prometheus{a.Host}
}

// Firing returns the alerts that are, each followed by its app, if it has one.
func (p *Prometheus) Firing(t testing.TB) (firing []string, err error) {
	_, body, err := p.host.Get(t.Context(), "http://127.0.0.1:9090/api/v1/alerts")
	if err != nil {
		return nil, err
	}
	var answer struct {
		Data struct {
			Alerts []struct {
				State  string
				Labels struct{ Alertname, Resource string }
			}
		}
	}
	err = json.Unmarshal([]byte(body), &answer)
	for _, alert := range answer.Data.Alerts {
		if alert.State == "firing" {
			firing = append(firing, strings.TrimSpace(alert.Labels.Alertname+" "+alert.Labels.Resource))
		}
	}
	return firing, err
}

// WaitAlert waits until an alert fires, or until it does not.
func (p *Prometheus) WaitAlert(t testing.TB, alert string, fires bool) {
	t.Helper()
	WaitWithin(t, 2*Patience, fmt.Sprintf("%s to be %t", alert, fires), func() error {
		firing, err := p.Firing(t)
		if err == nil && slices.Contains(firing, alert) != fires {
			return fmt.Errorf("these fire: %q", firing)
		}
		return err
	})
}
