package cluster

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	productImage = "localhost/tsappliance:test"
	podImage     = "localhost/pod:test" // the sandbox of every pod, and the backend
)

// kubeletSysctls are the machine-wide settings that a kubelet insists on.
var kubeletSysctls = map[string]string{
	"kernel/keys/root_maxbytes": "25000000",
	"kernel/keys/root_maxkeys":  "1000000",
	"kernel/panic":              "10",
	"kernel/panic_on_oops":      "1",
	"vm/overcommit_memory":      "1",
	"vm/panic_on_oom":           "0",
}

func findCNIPlugins(t *testing.T) (dir string) {
	var err error
	for _, dir = range []string{"/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"} {
		if _, err = os.Stat(filepath.Join(dir, "ptp")); err == nil {
			break
		}
	}
	lab.Need(t, "the CNI plugins", err)
	return dir
}

func (c *cluster) buildImages(t *testing.T) {
	c.Build(t, productImage, root)

	build := exec.Command("go", "build", "-o", filepath.Join(c.Dir, "pod"), "./testdata/pod")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build the pod program: %v\n%s", err, out)
	}
	c.Run(t, "bash", "-o", "pipefail", "-c",
		`tar -c --mode=755 -C "$1" pod | podman import --quiet --change 'ENTRYPOINT ["/pod"]' --change 'USER 65532' - "$2"`,
		"import", c.Dir, podImage)
}

// startNode returns when a node that holds both images is ready.
func (c *cluster) startNode(t *testing.T) {
	c.Run(t, "ln", "-s", c.cniPlugins, "/run/cni-plugins")
	c.Run(t, "install", "-D", "-t", "/run/cni-networks", abs(t, "testdata/pods.conflist"))
	// The box has no default route, and kube-proxy only sees what can be routed.
	c.Run(t, "ip", "route", "add", serviceCIDR, "dev", "lo", "src", box.Addr.String())
	for name, value := range kubeletSysctls {
		c.FakeSysctl(t, name, value)
	}

	c.Start(t, "containerd", "--log-level=warn", "--config="+abs(t, "testdata/containerd.toml"))
	await(t, "containerd", func() error {
		_, err := c.Output("ctr", "version")
		return err
	})
	for _, image := range []string{podImage, productImage} {
		c.giveNode(t, image)
	}

	c.Start(t, c.programs["kubelet"], "--kubeconfig="+c.kubeconfig, "--config="+abs(t, "testdata/kubelet.yaml"), "--node-ip="+box.Addr.String())
	// The zeros keep it from tuning conntrack, whose table size is machine-wide.
	c.Start(t, c.programs["kube-proxy"], "--kubeconfig="+c.kubeconfig, "--proxy-mode=nftables", "--oom-score-adj=0",
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0")
	c.awaitKubectl(t, "wait", "--for=condition=Ready", "node/box")
}

// giveNode copies one of podman's images to the node.
func (c *cluster) giveNode(t *testing.T, image string) {
	c.Run(t, "bash", "-o", "pipefail", "-c", `podman save --quiet "$1" | ctr --namespace=k8s.io images import -`, "import", image)
}

// giveNodeOn gives the node an image that is made by a Dockerfile, and that knows the way to the
// stand-ins for Tailscale's service. The Dockerfile can copy from programsDir.
func (c *cluster) giveNodeOn(t *testing.T, network *box.Tailnet, image, dockerfile string) {
	env := append(network.Pebble.Env("/pebble.pem"), "TS_DISABLE_PORTMAPPER=true")
	c.Run(t, "install", "-D", "-m", "644", "-t", c.programsDir(), network.TrustFile)
	file := c.write(t, "Dockerfile", []byte(dockerfile+"\nCOPY pebble.pem /\nENV "+strings.Join(env, " ")))
	c.Run(t, "podman", "build", "--quiet", "--pull=never", "--format=docker", "--layers=false", "--file", file, "--tag", image, c.programsDir())
	c.giveNode(t, image)
}

func (c *cluster) programsDir() string { return filepath.Join(c.Dir, "programs") }

// giveNodeTheDefaultImage lets the chart be installed with no value that is only for tests.
func (c *cluster) giveNodeTheDefaultImage(t *testing.T, network *box.Tailnet) {
	c.giveNodeOn(t, network, "localhost/tsappliance:dev", "FROM "+productImage+"\nENV TS_CONTROL_URL="+network.APIURL)
}
