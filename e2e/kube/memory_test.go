//go:build linux

package kube

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var showMemory = flag.Bool("memory", false, "print the resident memory of an idle appliance")

// TestIdleAfterServing is also where `make bench` reads the memory of an appliance that
// watches a cluster.
func TestIdleAfterServing(t *testing.T) {
	s := newSite(t, watching("service", "ingress"))
	s.addService(t, "db", 5432, ourBalancer)
	a := s.run(t)
	s.call(a.Node4, 5432).want(t, "db")
	s.waitQuiet(t)
	a.WaitMetric(t, 0, "tsappliance_flows")
	if *showMemory {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", a.PID()))
		lab.Must(t, "read the process's status", err)
		for line := range strings.Lines(string(status)) {
			if strings.Contains(strings.ToLower(line), "rss") {
				fmt.Print(line)
			}
		}
	}
}
