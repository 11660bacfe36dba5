//go:build linux

package kube

import (
	"flag"
	"log"
	"os"
	"sync"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// shared is the cluster of every test that does not stop its API server.
var shared struct {
	mu      sync.Mutex
	cluster *cluster
	ends    []func()
}

func TestMain(m *testing.M) {
	// These tests mostly wait, so the number of CPUs is too low a default.
	if err := flag.Set("test.parallel", "6"); err != nil {
		log.Fatal(err)
	}
	code := m.Run()
	for _, end := range shared.ends {
		end()
	}
	os.Exit(code)
}

// sharedCluster starts the cluster on first use, so that tests which skip cost nothing.
func sharedCluster(t *testing.T) *cluster {
	t.Helper()
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if shared.cluster == nil {
		c := newCluster(t, lab.NewHost(lasting{t}, "api"))
		shared.ends = append(shared.ends, c.close)
		c.start(t)
		shared.cluster = c
	}
	return shared.cluster
}

// privateCluster returns a cluster that ends with the test.
func privateCluster(t *testing.T) *cluster {
	t.Helper()
	c := newCluster(t, lab.NewHost(t, "api"))
	t.Cleanup(c.close)
	c.start(t)
	return c
}

// lasting makes a lab host outlive the test that made it, and end with the process.
type lasting struct{ testing.TB }

func (lasting) Cleanup(func()) {}
