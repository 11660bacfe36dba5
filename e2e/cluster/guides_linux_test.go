package cluster

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/guide"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

const openPolicy = `{"tagOwners": {"tag:k8s": []}, "acls": [{"action": "accept", "src": ["*"], "dst": ["*:*"]}]}`

// TestGuides follows the walk-throughs that need a cluster.
func TestGuides(t *testing.T) {
	c := newCluster(t)
	c.buildImages(t)
	c.startControlPlane(t)
	c.startNode(t)
	r := &release{cluster: c, tailnet: startTailnet(t, c.Box)}
	c.giveNodeTheDefaultImage(t, r.tailnet)
	r.reader(t, socks).BuildApp(t)
	c.giveNode(t, guide.AppImage)
	c.explainFailure(t)

	plain := func(t *testing.T) guide.Reader { return r.reader(t, socks) }
	for _, page := range []struct {
		name    string
		prepare func(*testing.T) guide.Reader
	}{
		{"manifests", plain}, {"start-helm", plain}, {"api-proxy", plain}, {"start-headscale", r.prepareHeadscale},
		{"start-nginx", r.prepareNginx}, {"start-operator", r.prepareOperator},
	} {
		t.Run(page.name, func(t *testing.T) { page.prepare(t).Follow(t, page.name) })
		c.kubectl(t, "delete", "ingress", "--all", "--all-namespaces")
	}
}

// reader has a machine that is on a tailnet by way of proxy, and trusts the authorities of the test.
func (r *release) reader(t *testing.T, proxy string) guide.Reader {
	trust := r.write(t, "trust.pem", append(r.ca.PEM(), r.tailnet.Pebble.TrustPEM()...))
	return guide.Reader{Box: r.Box, Root: root, Profile: fmt.Sprintf(`
		export PATH=%s:%s:$PATH SSL_CERT_FILE=%s CURL_CA_BUNDLE=%[3]s NO_PROXY=%s
		export HTTPS_PROXY=socks5://%s REPOSITORY=localhost/tsappliance TS_AUTHKEY=%s
		curl() { command curl --no-progress-meter --max-time 5 --proxy socks5h://%[5]s "$@"; }
		export -f curl
	`, filepath.Dir(r.programs["kubectl"]), lab.Product(t), trust, box.Addr, proxy, authKey)}
}

func (r *release) prepareHeadscale(t *testing.T) guide.Reader {
	const proxy = "127.0.0.1:1056"
	h := r.startHeadscale(t, openPolicy)
	r.Join(t, "desk", proxy, h.url, h.key(t, "tag:k8s"))
	cert, key := r.issue(t, "wildcard", "*.headscale.test")
	reader := r.reader(t, proxy)
	reader.Profile += fmt.Sprintf("export PATH=%s:$PATH HEADSCALE_CONFIG=%s HEADSCALE_URL=%s CERT=%s KEY=%s", filepath.Dir(h.command[0]), h.command[2], h.url, cert, key)
	return reader
}

// prepareNginx makes the objects of an app that ingress-nginx serves. The controller itself is not there.
func (r *release) prepareNginx(t *testing.T) guide.Reader {
	cert, key := r.issue(t, "blog", "blog.example.com")
	r.kubectl(t, "create", "namespace", "blog")
	r.kubectl(t, "create", "--namespace=blog", "secret", "tls", "blog-tls", "--cert="+cert, "--key="+key)
	r.kubectl(t, "apply", "--namespace=blog", "--filename="+abs(t, root+"/deploy/examples/app.yaml"))
	r.kubectl(t, "create", "--namespace=blog", "ingress", "blog", "--class=nginx", "--rule=blog.example.com/*=web:80,tls=blog-tls",
		"--annotation=nginx.ingress.kubernetes.io/proxy-body-size=50m", "--annotation=nginx.ingress.kubernetes.io/limit-rate=100")
	return r.reader(t, socks)
}

// prepareOperator has the real operator serve an app, with a real proxy.
func (r *release) prepareOperator(t *testing.T) guide.Reader {
	const env = "ENV PATH=/ HOME=/ TS_NO_LOGS_NO_SUPPORT=true TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV=true\n"
	r.Run(t, "sh", "-c", `cp "$0"/* "$1"/* "$2"`, lab.Stock(t), lab.Operator(t), r.programsDir())
	r.giveNodeOn(t, r.tailnet, "docker.io/tailscale/k8s-operator:stable", "FROM scratch\n"+env+"COPY k8s-operator /\nCMD [\"/k8s-operator\"]")
	r.giveNodeOn(t, r.tailnet, "docker.io/tailscale/tailscale:stable", "FROM scratch\n"+env+"WORKDIR /tmp\nCOPY containerboot tailscale tailscaled /\nCMD [\"/containerboot\"]")

	manifests := strings.NewReplacer(
		"imagePullPolicy: Always", "imagePullPolicy: Never",
		"\n    replicas: 1\n", "\n    replicas: 0\n", // until it knows the test's control server
		"client_id: # SET CLIENT ID HERE", "client_id: "+tsapi.ClientID,
		"client_secret: # SET CLIENT SECRET HERE", "client_secret: "+tsapi.ClientSecret,
	).Replace(box.OperatorManifests(t))
	r.kubectl(t, "apply", "--namespace=", "--server-side", "--filename="+r.write(t, "operator.yaml", []byte(manifests)))
	r.kubectl(t, "set", "env", "--namespace=tailscale", "deployment/operator", "OPERATOR_LOGIN_SERVER="+r.tailnet.APIURL, "PROXY_DEFAULT_CLASS=local")
	r.awaitKubectl(t, "apply", "--filename="+r.write(t, "class.yaml", []byte(
		"apiVersion: tailscale.com/v1alpha1\nkind: ProxyClass\nmetadata: {name: local}\nspec: {statefulSet: {pod: {tailscaleContainer: {imagePullPolicy: Never}}}}")))
	r.kubectl(t, "scale", "--namespace=tailscale", "deployment/operator", "--replicas=1")
	r.awaitKubectl(t, "wait", "--for=condition=ProxyClassReady", "proxyclass/local")
	r.kubectl(t, "apply", "--filename="+abs(t, root+"/deploy/examples/app.yaml"))
	r.kubectl(t, "apply", "--filename="+r.write(t, "store.yaml", []byte(`{"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": "store"},
		"spec": {"ingressClassName": "tailscale", "tls": [{"hosts": ["store"]}], "defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}}}`)))

	reader := r.reader(t, socks)
	reader.Profile += "export CLIENT_ID=" + tsapi.ClientID + " CLIENT_SECRET=" + tsapi.ClientSecret
	return reader
}
