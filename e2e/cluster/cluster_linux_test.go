package cluster

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	root        = "../.."
	namespace   = "shop"
	serviceCIDR = "10.96.0.0/24"
	apiService  = "10.96.0.1"
	// patience is longer than the lab's, because a pod's start involves six daemons.
	patience = 2 * time.Minute
)

// cluster is Kubernetes in a box. kubectl and helm act as its administrator, in
// a namespace that enforces PodSecurity "restricted".
type cluster struct {
	*box.Box
	programs   map[string]string // paths, by name
	cniPlugins string
	kubeconfig string
	ca         *pki.Authority
	caFile     string
}

// newCluster checks that the machine has all that a cluster takes, and starts
// only the box.
func newCluster(t *testing.T) *cluster {
	c := &cluster{Box: box.New(t), programs: map[string]string{}, cniPlugins: findCNIPlugins(t)}
	for _, name := range []string{"conntrack", "containerd", "ctr", "nft"} {
		_, err := exec.LookPath(name)
		lab.Need(t, name, err)
	}
	for _, name := range []string{"etcd", "helm", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubectl", "kubelet"} {
		c.programs[name] = box.KubeProgram(t, name)
	}
	var err error
	c.ca, err = pki.NewAuthority("test cluster")
	lab.Must(t, "make the cluster's CA", err)
	c.caFile = c.write(t, "ca.crt", c.ca.PEM())
	c.kubeconfig = filepath.Join(c.Dir, "kubeconfig")
	c.Env = append(c.Env, "KUBECONFIG="+c.kubeconfig)
	return c
}

func (c *cluster) startControlPlane(t *testing.T) {
	cert, key := c.issue(t, "api", box.Addr.String(), apiService)
	token := rand.Text()
	c.Start(t, c.programs["etcd"], "--data-dir=/var/lib/etcd", "--unsafe-no-fsync", "--log-level=error")
	c.Start(t, c.programs["kube-apiserver"], "--etcd-servers=http://127.0.0.1:2379",
		"--advertise-address="+box.Addr.String(), "--service-cluster-ip-range="+serviceCIDR,
		"--tls-cert-file="+cert, "--tls-private-key-file="+key, "--authorization-mode=RBAC", "--allow-privileged",
		"--kubelet-preferred-address-types=InternalIP",
		"--token-auth-file="+c.write(t, "tokens.csv", []byte(token+",admin,admin,system:masters\n")),
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file="+cert, "--service-account-signing-key-file="+key)

	c.kubectl(t, "config", "set-cluster", "box", "--server=https://"+box.Addr.String()+":6443", "--certificate-authority="+c.caFile)
	c.kubectl(t, "config", "set-credentials", "admin", "--token="+token)
	c.kubectl(t, "config", "set-context", "box", "--cluster=box", "--user=admin", "--namespace="+namespace)
	c.kubectl(t, "config", "use-context", "box")
	c.awaitKubectl(t, "get", "--raw=/readyz")

	c.Start(t, c.programs["kube-controller-manager"], "--kubeconfig="+c.kubeconfig, "--leader-elect=false", "--secure-port=0",
		"--root-ca-file="+c.caFile, "--service-account-private-key-file="+key, "--flex-volume-plugin-dir=/var/lib/kubelet/volumeplugins")
	c.Start(t, c.programs["kube-scheduler"], "--kubeconfig="+c.kubeconfig, "--leader-elect=false", "--secure-port=0")

	c.kubectl(t, "create", "namespace", namespace)
	c.kubectl(t, "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted", "pod-security.kubernetes.io/warn=restricted")
	c.awaitKubectl(t, "get", "serviceaccount/default")
}

// issue returns the files of a new certificate from the cluster's CA.
func (c *cluster) issue(t *testing.T, name string, hosts ...string) (certFile, keyFile string) {
	t.Helper()
	cert, err := c.ca.Issue(time.Now().AddDate(0, 3, 0), hosts...)
	lab.Must(t, "issue a certificate", err)
	return c.write(t, name+".crt", cert.CertPEM), c.write(t, name+".key", cert.KeyPEM)
}

func (c *cluster) write(t *testing.T, name string, data []byte) (path string) {
	t.Helper()
	path = filepath.Join(c.Dir, name)
	lab.Must(t, "write "+name, os.WriteFile(path, data, 0o600))
	return path
}

func (c *cluster) tryKubectl(args ...string) (string, error) {
	return c.Output("timeout", append([]string{fmt.Sprint(patience.Seconds()), c.programs["kubectl"]}, args...)...)
}

func (c *cluster) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	out, err := c.tryKubectl(args...)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

// awaitKubectl repeats a command until it succeeds.
func (c *cluster) awaitKubectl(t *testing.T, args ...string) {
	t.Helper()
	await(t, "kubectl to succeed", func() error {
		_, err := c.tryKubectl(args...)
		return err
	})
}

// loadBalancer is the status that Ingresses and Services have in common.
type loadBalancer struct {
	Ingress []struct {
		Hostname, IP, IPMode string
		Ports                []struct{ Port int }
	}
}

func (c *cluster) loadBalancer(object string) (status loadBalancer, err error) {
	out, err := c.tryKubectl("get", object, "--output=jsonpath={.status.loadBalancer}")
	if err == nil && out != "" {
		err = json.Unmarshal([]byte(out), &status)
	}
	return status, err
}

// explainFailure has a test that fails show the objects and the pods' logs.
func (c *cluster) explainFailure(t *testing.T) {
	t.Cleanup(func() {
		if !t.Failed() {
			return
		}
		out, err := c.tryKubectl("get", "--all-namespaces", "pods,jobs,services,ingresses,secrets,events")
		t.Logf("the objects (error: %v):\n%s", err, out)
		out, err = c.Output("sh", "-c", "tail -v -n 60 /var/log/pods/*/*/*.log")
		t.Logf("the pods' logs (error: %v):\n%s", err, out)
	})
}

func await(t *testing.T, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for %s: %v", patience, what, err)
		}
		time.Sleep(300 * time.Millisecond)
	}
}

// abs makes a path usable in the box, where commands start in the root directory.
func abs(t *testing.T, path string) string {
	t.Helper()
	path, err := filepath.Abs(path)
	lab.Must(t, "find the working directory", err)
	return path
}
