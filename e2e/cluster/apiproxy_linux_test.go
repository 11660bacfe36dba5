package cluster

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

// remoteKubectl is the flags of one that reaches the cluster through a tailnet client's SOCKS proxy.
func (r *release) remoteKubectl(t *testing.T, addr, name, caFile, proxy string) []string {
	return []string{"--kubeconfig=" + r.write(t, name+".kubeconfig", fmt.Appendf(nil, `
clusters: [{name: a, cluster: {server: "https://%s", tls-server-name: %s, certificate-authority: %s, proxy-url: "socks5://%s"}}]
users: [{name: a, user: {token: unused}}]
contexts: [{name: a, context: {cluster: a, user: a, namespace: %s}}]
current-context: a`, addr, name, caFile, proxy, namespace))}
}

func (r *release) awaitOutput(t *testing.T, want string, args ...string) {
	t.Helper()
	await(t, want, func() error {
		out, err := r.tryKubectl(args...)
		if !strings.Contains(fmt.Sprint(out, err), want) {
			return fmt.Errorf("kubectl printed %q, %w", out, err)
		}
		return nil
	})
}

// stream starts a kubectl that lasts as long as the box, and returns a wait for its output.
func (r *release) stream(t *testing.T, args ...string) (awaitText func(string)) {
	path := r.write(t, t.Name()[strings.LastIndex(t.Name(), "/")+1:]+args[1], nil)
	r.Start(t, "sh", slices.Concat([]string{"-c", `exec "$@" >"$0" 2>&1`, path, r.programs["kubectl"]}, args)...)
	return func(want string) {
		t.Helper()
		await(t, args[1]+" to print "+want, func() error {
			if out := r.Run(t, "cat", path); !strings.Contains(out, want) {
				return fmt.Errorf("it has printed %q", out)
			}
			return nil
		})
	}
}

// useAPI does through the proxy what people do with kubectl, to one of the proxy's own pods.
func (r *release) useAPI(t *testing.T, remote []string, pod, user string) {
	as := func(args ...string) []string { return slices.Concat(remote, args) }
	r.awaitOutput(t, user, as("auth", "whoami")...)
	r.awaitOutput(t, `User "`+user+`" cannot list resource "pods"`, as("get", "pods")...)
	r.awaitOutput(t, `User "`+user+`" cannot list resource "pods"`, as("get", "pods", "--as=admin", "--as-group=system:masters")...)
	r.kubectl(t, "create", "rolebinding", "editor-"+user, "--clusterrole=edit", "--user="+user)
	r.awaitOutput(t, pod, as("get", "pods")...)

	watched := r.stream(t, as("get", "pod/"+pod, "--watch", "--label-columns=mood")...)
	watched(pod)
	r.kubectl(t, as("label", "pod/"+pod, "mood=seen-live")...)
	watched("seen-live")

	logged := r.stream(t, as("logs", "--follow", pod)...)
	logged("admin listening")
	for _, webSockets := range []string{"true", "false"} { // or else SPDY
		out := r.Run(t, "env", slices.Concat([]string{"KUBECTL_REMOTE_COMMAND_WEBSOCKETS=" + webSockets, r.programs["kubectl"]},
			as("exec", pod, "--", "tsappliance", "debug", "--access-log"))...)
		if !strings.Contains(out, "Access log:  yes") {
			t.Errorf("exec printed %q", out)
		}
	}
	logged("the logging is changed")

	forwarding := r.stream(t, as("port-forward", pod, "19002:9002")...)
	forwarding("Forwarding from 127.0.0.1:19002")
	if page := r.fetch(t, "http://localhost:19002/", "127.0.0.1"); !strings.Contains(page, "impersonation") {
		t.Errorf("the forwarded port gave:\n%s", page)
	}
}

func (r *release) installAPIProxy(t *testing.T, name string, values ...string) {
	r.Run(t, r.programs["helm"], "install", name, abs(t, root+"/deploy/chart"), "--wait", "--timeout="+patience.String(),
		"--set=kubeAPIProxy.mode=auth,replicas=2,drainSeconds=1,handoverSeconds=1,"+strings.Join(values, ","))
}

func (r *release) proxyAPIBehindVIP(t *testing.T) {
	const name, host, vip, proxy = "api", "kube.example.test", "100.64.200.1", "127.0.0.1:1060"
	h := r.headscale
	cert, key := r.issue(t, "proxy", host)
	r.kubectl(t, "create", "secret", "tls", "api-tls", "--cert="+cert, "--key="+key)
	r.installAPIProxy(t, name, "vips={"+vip+"},kubeAPIProxy.tlsSecret=api-tls,direct.via=NodePort,direct.nodePort=30641",
		"controlURL="+h.url, "auth.authKey="+h.key(t, "tag:api"))
	r.Join(t, "desk", proxy, h.url, h.key(t, "tag:admin"))
	remote := r.remoteKubectl(t, vip, host, r.caFile, proxy)
	r.useAPI(t, remote, name+"-tsappliance-0", "desk.headscale.test")

	for ordinal, pod := range []string{name + "-tsappliance-0", name + "-tsappliance-1"} {
		r.awaitOutput(t, fmt.Sprintf("%s:%d", box.Addr, 30641+ordinal), "logs", pod)
		r.kubectl(t, "delete", "pod/"+pod)
		r.awaitOutput(t, "tag:admin", append(remote, "auth", "whoami", "--request-timeout=2s")...)
		r.awaitKubectl(t, "wait", "--for=condition=Ready", "pod/"+pod)
	}
	r.Run(t, r.programs["helm"], "uninstall", name)
}

// trustAccounts has the API server judge each token, as Tailscale would by the cluster's keys.
func (r *release) trustAccounts(audience, prefix string) func(jwt string) error {
	return func(jwt string) error {
		out, err := r.Output("sh", "-c", `echo "$1" | "$0" create --output=jsonpath={.status.user.username} --filename=-`, r.programs["kubectl"],
			fmt.Sprintf("{apiVersion: authentication.k8s.io/v1, kind: TokenReview, spec: {token: %q, audiences: [%q]}}", jwt, audience))
		if err == nil && !strings.HasPrefix(out, "system:serviceaccount:"+namespace+":"+prefix) {
			err = fmt.Errorf("its subject is %q", out)
		}
		return err
	}
}

func (r *release) proxyAPIBehindService(t *testing.T) {
	const name, audience = "federated", "api.tailscale.com/" + tsapi.ClientID
	r.tailnet.API.Federate(r.trustAccounts(audience, name+"-tsappliance"))
	vip, _ := r.tailnet.DefineService("svc:kube")
	r.installAPIProxy(t, name, "service=svc:kube,tags={tag:api},cleanup.enabled=true", "auth.clientID="+tsapi.ClientID, "auth.audience="+audience)
	if exchanges := r.tailnet.API.Requests(tsapi.Request.IsExchange); len(exchanges) != 2 {
		t.Errorf("two pods made the exchanges %v", exchanges)
	}
	remote := r.remoteKubectl(t, vip.String(), "kube."+tailnet.Domain, r.tailnet.TrustFile, socks)
	r.awaitOutput(t, fmt.Sprintf("user-%d@", r.tailnet.Node("laptop").User), append(remote, "auth", "whoami")...)

	r.Run(t, r.programs["helm"], "uninstall", name, "--timeout="+patience.String())
	devices, err := json.Marshal(r.tailnet.API.Devices())
	lab.Must(t, "list the devices", err)
	if strings.Contains(string(devices), name) {
		t.Errorf("the hook has left a device: %s", devices)
	}
}
