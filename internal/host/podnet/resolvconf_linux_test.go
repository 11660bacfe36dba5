package podnet

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const podSettings = "search ns.svc.test svc.test\nnameserver 10.96.0.10\nnameserver fd00::a\noptions ndots:2"

func TestResolvConfIsPutBackByAnyProcess(t *testing.T) {
	path := filepath.Join(t.TempDir(), "resolv.conf")
	lab.Must(t, "write the settings", os.WriteFile(path, []byte(podSettings), 0o644))
	const want = heading + "nameserver 100.100.100.100\nsearch tail.test ns.svc.test svc.test\noptions ndots:2\n" + savedPrefix
	for range 2 {
		conf := resolvConf{path}
		lab.Must(t, "take over", conf.takeOver([]string{"tail.test", "bad\nnameserver 10.0.0.1"}))
		if now, _ := conf.read(); !strings.HasPrefix(now, want) {
			t.Errorf("it holds\n%s", now)
		}
		if got := fmt.Sprint(conf.resolvers()); got != "[10.96.0.10:53 [fd00::a]:53]" {
			t.Errorf("the host's own resolvers are %s", got)
		}
	}
	lab.Must(t, "restore", resolvConf{path}.restore())
	if left, err := os.ReadFile(path); err != nil || string(left) != podSettings {
		t.Errorf("it has left %q, %v", left, err)
	}
}

func TestSearchNames(t *testing.T) {
	for name, want := range map[string]string{
		"db":     "db.ns.svc.test. db.svc.test. db.",
		"db.ns":  "db.ns.ns.svc.test. db.ns.svc.test. db.ns.",
		"a.b.c":  "a.b.c. a.b.c.ns.svc.test. a.b.c.svc.test.",
		"whole.": "whole.",
	} {
		if got := strings.Join(searchNames(podSettings, name), " "); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}
