package cluster

import (
	"flag"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var (
	report    = flag.String("report", "", "where the conformance suite is to write its report")
	suiteArgs = flag.String("suite-args", "", "more flags for the conformance suite, such as -run-test=HTTPRouteCORS")
)

// inSuite runs the go command in the suite's module, and returns its output.
func inSuite(t *testing.T, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Env, cmd.Stderr = root+"/tools/conformance", append(os.Environ(), "CGO_ENABLED=0"), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// suiteImages returns the names that the suite's manifests use.
func suiteImages(t *testing.T) []string {
	dir := inSuite(t, "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/gateway-api/conformance")
	names := map[string]bool{}
	for _, part := range []string{"base", "tests"} {
		files, err := fs.Glob(os.DirFS(dir), part+"/*.yaml")
		lab.Must(t, "list the manifests", err)
		for _, file := range files {
			text, err := os.ReadFile(filepath.Join(dir, file))
			lab.Must(t, "read "+file, err)
			for _, found := range regexp.MustCompile(`image: (\S+)`).FindAllSubmatch(text, -1) {
				names[string(found[1])] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(names))
}

// importSuiteImages builds the echo server from the suite's source. The pod program stands in for
// CoreDNS, which the suite would have ask public resolvers.
func (c *cluster) importSuiteImages(t *testing.T) {
	inSuite(t, "build", "-o", c.Dir+"/", "sigs.k8s.io/gateway-api/conformance/echo-basic")
	for _, image := range suiteImages(t) {
		program := "echo-basic"
		if strings.Contains(image, "coredns") {
			program = "pod"
		}
		c.Run(t, "bash", "-o", "pipefail", "-ec", `
			tar -c --mode=755 -C "$1" "$2" | podman import --quiet --change "ENTRYPOINT [\"/$2\"]" - "$3"
			podman save --quiet "$3" | ctr --namespace=k8s.io images import -`, "import", c.Dir, program, image)
	}
}

// joinWithTUN makes the box's own sockets those of a tailnet client.
func (c *cluster) joinWithTUN(t *testing.T, controlURL string) {
	const socket = "--socket=/run/suite.sock"
	bin := lab.Stock(t)
	c.Start(t, filepath.Join(bin, "tailscaled"), socket, "--state=mem:", "--no-logs-no-support")
	await(t, "the suite's client to log in", func() error {
		_, err := c.Output(filepath.Join(bin, "tailscale"), socket, "up", "--login-server="+controlURL, "--auth-key="+authKey,
			"--hostname=suite", "--accept-routes", "--accept-dns=false", "--netfilter-mode=off", "--timeout=20s")
		return err
	})
}

// TestConformance takes the features to test from the status of the chart's GatewayClass.
func TestConformance(t *testing.T) {
	if *report == "" {
		t.Skip("make conformance runs it")
	}
	c := newCluster(t)
	suite := filepath.Join(c.Dir, "suite")
	inSuite(t, "test", "-c", "-o", suite)
	c.buildImages(t)
	c.startControlPlane(t)
	c.startNode(t)
	c.importSuiteImages(t)
	network := startTailnet(t, c.Box)
	c.joinWithTUN(t, network.URL)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(c.tryKubectl("logs", "statefulset/tsappliance", "--tail=100"))
		}
	})

	c.kubectl(t, "apply", "--server-side", "--kustomize="+filepath.Join(box.GatewayCRDs(t), "../experimental")) // only those have retry
	c.awaitKubectl(t, "wait", "--for=condition=Established", "crd", "--all")
	c.Run(t, c.programs["helm"], "install", "tsappliance", abs(t, root+"/deploy/chart"),
		"--set=watch={gateway},allNamespaces=true,anyTLSSecret=true,gatewayServices=true,vipPool=100.64.200.0/24,image.tag=test,image.pullPolicy=Never",
		"--set=controlURL="+network.URL, "--set=auth.authKey="+authKey, `--set-json=extraEnv=[{"name":"TS_DISABLE_PORTMAPPER","value":"true"}]`)
	c.awaitKubectl(t, "wait", "--for=condition=Accepted", "gatewayclass/tsappliance")

	run := c.Command(suite, slices.Concat([]string{
		"-test.v", "-test.timeout=40m", "-test.parallel=8", "-gateway-class=tsappliance", "-cleanup-base-resources=false",
		"-conformance-profiles=GATEWAY-HTTP,GATEWAY-GRPC,GATEWAY-TLS,GATEWAY-TCP,GATEWAY-UDP",
		"-usable-address=100.64.201.1", "-unusable-address=169.254.0.1", "-report-output=" + *report,
		"-organization=tsappliance", "-project=tsappliance", "-contact=tsappliance", "-version=main", "-url=https://github.com/tsappliance/tsappliance",
	}, strings.Fields(*suiteArgs))...)
	run.Stdout, run.Stderr = t.Output(), t.Output()
	lab.Must(t, "the suite", run.Run())
}
