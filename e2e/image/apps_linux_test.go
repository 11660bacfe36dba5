package image

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/guide"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const membersReachApps = `{"tagOwners": {"tag:app": [], "tag:member": []}, "acls": [{"action": "accept", "src": ["tag:member"], "dst": ["tag:app:*"]}]}`

// testFiveApps follows the walk-through in a box of its own, with the image that built has.
// A second Compose file gives the appliance pebble's root, and knot as its resolver.
func testFiveApps(t *testing.T, built *box.Box) {
	_, err := exec.LookPath("ssh-keyscan")
	lab.Need(t, "ssh-keyscan", err)
	b := box.New(t)
	reader := guide.Reader{Box: b, Root: root}
	copyImage(t, built, b, "localhost/tsappliance")
	importHAProxy(t, b)
	reader.BuildApp(t)
	reader.BuildForge(t)
	home := b.StartHome(t, membersReachApps)
	b.ServeDockerAPI(t)
	t.Cleanup(func() {
		if t.Failed() {
			log, err := b.Command("podman", "logs", "--names", "apps-tsappliance-1", "apps-socket-proxy-1").CombinedOutput()
			t.Logf("podman logs (error: %v):\n%s", err, log)
		}
	})

	override := filepath.Join(b.Dir, "override.yaml")
	lab.Must(t, "write the second file", os.WriteFile(override, fmt.Appendf(nil, `services: {tsappliance: {dns: [%s],
  environment: [LEGO_CA_CERTIFICATES=/pebble.pem, TS_DISABLE_PORTMAPPER=true], volumes: ["%s:/pebble.pem:ro"]}}`, home.Domain.Addr, home.TrustFile), 0o600))
	reader.Profile = fmt.Sprintf(`
		export DOCKER_HOST=unix://%s COMPOSE_FILE=compose.yaml:%s PATH=%s:$PATH HEADSCALE_CONFIG=%s
		export HEADSCALE_URL=%s DOMAIN=%s ACME_DIRECTORY=%s %s
		docker() { %s "${@:2}"; }
		curl() { command curl --no-progress-meter --max-time 5 --cacert %s "$@"; }
		export -f docker curl
	`, box.EngineSocket, override, lab.HeadscaleProgram(t), home.Config,
		home.URL, lab.DomainName, home.Domain.Directory(), strings.Join(home.Domain.ProviderEnv(), " "),
		box.KubeProgram(t, "docker-compose"), home.TrustFile)
	reader.Follow(t, "start-compose")

	if orders := home.Domain.Orders(); orders != 1 {
		t.Errorf("%d certificates were ordered, want one for all apps", orders)
	}
	if public := home.Domain.Values(t, "wiki."+lab.DomainName, "A"); len(public) > 0 {
		t.Errorf("the public zone has %v for an app, want its name in headscale alone", public)
	}
	checkOnlyReads(t, b)
}

func copyImage(t *testing.T, from, to *box.Box, name string) {
	archive := filepath.Join(to.Dir, "image.tar")
	file, err := os.Create(archive)
	lab.Must(t, "make the archive", err)
	defer file.Close()
	save := from.Command("podman", "save", "--quiet", image)
	save.Stdout = file
	lab.Must(t, "save the image", save.Run())
	to.Run(t, "podman", "load", "--quiet", "--input", archive)
	to.Run(t, "podman", "tag", image, name)
}

func importHAProxy(t *testing.T, b *box.Box) {
	program, err := exec.LookPath("haproxy")
	lab.Need(t, "haproxy", err)
	script, err := filepath.Abs("testdata/haproxy.sh")
	lab.Must(t, "find the working directory", err)
	b.Run(t, "bash", script, "docker.io/library/haproxy:3.0-alpine", program)
}

// checkOnlyReads calls the socket that the example gives the appliance.
func checkOnlyReads(t *testing.T, b *box.Box) {
	socket := b.Run(t, "podman", "volume", "inspect", "--format", "{{.Mountpoint}}", "apps_engine") + "/docker.sock"
	wiki := "/v1.41/containers/" + b.Run(t, "podman", "inspect", "--format", "{{.Id}}", "apps-wiki-1")
	for _, c := range []struct{ method, path, want string }{
		{"GET", wiki + "/json", "200"},
		{"POST", wiki + "/json", "403"},
		{"POST", wiki + "/stop", "403"},
		{"GET", wiki + "/export", "403"},
		{"GET", wiki + "/archive?path=/json", "403"},
	} {
		got := b.Run(t, "curl", "--silent", "--output", "/dev/null", "--write-out", "%{http_code}", "--unix-socket", socket, "--request", c.method, "http://engine"+c.path)
		if got != c.want {
			t.Errorf("the socket proxy answers %s %s with %s, want %s", c.method, c.path, got, c.want)
		}
	}
}
