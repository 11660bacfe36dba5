package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const (
	appCount = 25
	// The guest may reach every app but the one with the tag private.
	appsPolicy = `{
		"tagOwners": {"tag:k8s": [], "tag:private": [], "tag:admin": [], "tag:guest": [], "tag:egress": [], "tag:db": [], "tag:api": []},
		"autoApprovers": {"routes": {"100.64.200.1/32": ["tag:api"]}},
		"acls": [
			{"action": "accept", "src": ["tag:admin", "tag:api"], "dst": ["100.64.200.1:443", "tag:api:1"]},
			{"action": "accept", "src": ["tag:egress"], "dst": ["tag:db:5432"]},
			{"action": "accept", "src": ["tag:guest"], "dst": ["tag:k8s:443"]},
			{"action": "accept", "src": ["tag:admin"], "dst": ["tag:k8s:443", "tag:private:443"]}
		]
	}`
	adminProxy, guestProxy, laterProxy = "127.0.0.1:1056", "127.0.0.1:1057", "127.0.0.1:1059"
)

// serving matches the state of a node in the table of `tsappliance status`.
var serving = regexp.MustCompile(`(?m)  serving(, not yet called)?(  |$)`)

// headscale is the real one, in the box.
type headscale struct {
	*cluster
	url     string
	command []string
}

func (r *release) startHeadscale(t *testing.T, policy string) *headscale {
	addr, dir := netip.AddrPortFrom(box.Addr, 8085), filepath.Join(r.Dir, "headscale")
	lab.Must(t, "make a directory", os.Mkdir(dir, 0o700))
	for path, text := range lab.HeadscaleFiles(t, addr, "/run", dir, r.tailnet.Tailnet, policy) {
		lab.Must(t, "write "+path, os.WriteFile(path, []byte(text), 0o600))
	}
	h := &headscale{r.cluster, "http://" + addr.String(), []string{filepath.Join(lab.HeadscaleProgram(t), "headscale"), "--config", dir + "/config.yaml"}}
	r.Start(t, h.command[0], append(h.command[1:], "serve")...)
	r.fetch(t, h.url+"/health", box.Addr.String())
	return h
}

func (h *headscale) run(t *testing.T, args ...string) string {
	return strings.TrimSpace(h.Run(t, h.command[0], slices.Concat(h.command[1:], args)...))
}

func (h *headscale) key(t *testing.T, tag string) string {
	return h.run(t, "preauthkeys", "create", "--reusable", "--tags", tag)
}

type headscaleNode struct {
	ID        int
	Name      string
	Addresses []string `json:"ip_addresses"`
}

func (h *headscale) nodes(t *testing.T) map[string]headscaleNode {
	var all []headscaleNode
	lab.Must(t, "list the nodes", json.Unmarshal([]byte(h.run(t, "nodes", "list", "--output=json")), &all))
	byName := map[string]headscaleNode{}
	for _, node := range all {
		byName[node.Name] = node
	}
	return byName
}

// appAddresses waits until each Ingress shows an address, and returns them by the node's name.
func (r *release) appAddresses(t *testing.T) (addrs map[string]string) {
	await(t, "the status of every Ingress", func() error {
		out, err := r.tryKubectl("get", "ingress", "--all-namespaces", `--output=jsonpath={range .items[*].status.loadBalancer.ingress[*]}{.hostname}={.ip} {end}`)
		addrs = map[string]string{}
		for _, entry := range strings.Fields(out) {
			fqdn, addr, _ := strings.Cut(entry, "=")
			if name, isOurs := strings.CutSuffix(fqdn, ".headscale.test"); isOurs && addrs[name] == "" {
				addrs[name] = addr
			}
		}
		if err == nil && len(addrs) != appCount {
			err = fmt.Errorf("%d have one", len(addrs))
		}
		return err
	})
	return addrs
}

func (r *release) reachApps(t *testing.T, addrs map[string]string, proxy string) {
	for name, addr := range addrs {
		team, _, _ := strings.Cut(name, "-")
		if body := r.fetch(t, "https://"+name+".headscale.test", addr, "--socks5", proxy); !strings.HasPrefix(body, team+" node=") {
			t.Errorf("%s answered %q", name, body)
		}
	}
}

// applyTeam makes a namespace with one backend, which answers with its name, and five Ingresses.
func (r *release) applyTeam(t *testing.T, team string) {
	r.kubectl(t, "create", "namespace", team)
	objects := []string{backendObjects(team, team, 1)}
	for i := range appCount / 5 {
		objects = append(objects, fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: app%d},
spec: {ingressClassName: tailscale, tls: [{hosts: [%s-%[1]d]}], defaultBackend: {service: {name: %[2]s, port: {number: 80}}}}}`, i, team))
	}
	r.kubectl(t, "apply", "--namespace="+team, "--filename="+r.write(t, team+".yaml", []byte(strings.Join(objects, "\n---\n"))))
}

// backendObjects is a Deployment and its Service.
func backendObjects(name, answer string, replicas int) string {
	return fmt.Sprintf(`
apiVersion: apps/v1
kind: Deployment
metadata: {name: %[1]s}
spec:
  replicas: %[3]d
  selector: {matchLabels: {app: %[1]s}}
  template:
    metadata: {labels: {app: %[1]s}}
    spec:
      containers:
        - name: backend
          image: %[4]s
          args: [%[2]s]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}
---
{apiVersion: v1, kind: Service, metadata: {name: %[1]s}, spec: {selector: {app: %[1]s}, ports: [{port: 80, targetPort: 8080}]}}`,
		name, answer, replicas, podImage)
}

// serveManyApps installs once, under PodSecurity restricted, and gives each of 25 Ingresses a node on headscale.
func (r *release) serveManyApps(t *testing.T) {
	const name = "apps"
	h := r.headscale
	r.kubectl(t, "delete", "ingress", "--all", "--all-namespaces") // those of the earlier steps
	cert, key := r.issue(t, "apps", "*.headscale.test")
	r.kubectl(t, "create", "secret", "tls", "wildcard", "--cert="+cert, "--key="+key)
	r.Run(t, r.programs["helm"], "install", name, abs(t, root+"/deploy/chart"), "--wait", "--timeout="+patience.String(),
		"--set=watch={ingress},nodePerObject=true,allNamespaces=true,defaultTLSSecret=wildcard,cleanup.enabled=true,handoverSeconds=1,drainSeconds=1",
		"--set=ingressClass.create=true,ingressClass.name=tailscale,image.tag=test,image.pullPolicy=Never",
		"--set=controlURL="+h.url, "--set=auth.authKey="+h.key(t, "tag:k8s"), `--set-json=extraEnv=[{"name":"TS_DISABLE_PORTMAPPER","value":"true"}]`)
	for _, team := range []string{"red", "green", "blue", "black", "white"} {
		r.applyTeam(t, team)
	}
	addrs := r.appAddresses(t)
	// Each client comes after the nodes, since headscale stops telling one that falls behind while many join.
	r.Join(t, "admin", adminProxy, h.url, h.key(t, "tag:admin"))
	r.reachApps(t, addrs, adminProxy)

	const private = "red-0"
	h.run(t, "nodes", "tag", "--identifier", fmt.Sprint(h.nodes(t)[private].ID), "--tags", "tag:private")
	r.Join(t, "guest", guestProxy, h.url, h.key(t, "tag:guest"))
	public := maps.Clone(addrs)
	delete(public, private)
	r.reachApps(t, public, guestProxy)
	for proxy, want := range map[string]bool{adminProxy: true, guestProxy: false} {
		_, err := r.Output("curl", "--silent", "--insecure", "--max-time", "5", "--socks5", proxy,
			"--connect-to", "::"+addrs[private]+":", "https://"+private+".headscale.test")
		if (err == nil) != want {
			t.Errorf("the private app, asked through %s: %v", proxy, err)
		}
	}

	pod := r.awaitPod(t, name)
	r.kubectl(t, "delete", "pod/"+pod)
	pod = r.awaitPod(t, name, pod)
	r.Join(t, "later", laterProxy, h.url, h.key(t, "tag:admin"))
	r.reachApps(t, addrs, laterProxy)
	if now, nodes := r.appAddresses(t), h.nodes(t); !maps.Equal(now, addrs) || len(nodes) != appCount+3 {
		t.Errorf("the new pod has the addresses %v and the tailnet %d nodes; before, %v", now, len(nodes), addrs)
	}
	await(t, "status to say that every node serves", func() error {
		status, err := r.tryKubectl("exec", pod, "--", "tsappliance", "status")
		if err == nil && len(serving.FindAllString(status, -1)) != appCount {
			err = errors.New(status)
		}
		return err
	})
	r.Run(t, r.programs["helm"], "uninstall", name, "--timeout="+patience.String())
	r.awaitGone(t, name+"-tsappliance")
}
