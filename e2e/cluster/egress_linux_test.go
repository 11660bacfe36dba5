package cluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/retry"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const egressServices = `
{apiVersion: v1, kind: Service, metadata: {name: orders, annotations: {tailscale.com/tailnet-fqdn: database.headscale.test}},
  spec: {type: ExternalName, externalName: placeholder, ports: [{port: 5432}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: denied, annotations: {tailscale.com/tailnet-fqdn: database.headscale.test}},
  spec: {type: ExternalName, externalName: placeholder, ports: [{port: 5433}]}}`

// startPostgres runs Debian's on the box's loopback, where a stock peer in userspace finds it.
func (r *release) startPostgres(t *testing.T) {
	const asNobody = "exec setpriv --reuid=65534 --regid=65534 --clear-groups "
	programs := lab.PostgresPrograms(t)
	r.Run(t, "install", "-d", "-o", "65534", "/run/orders")
	r.Run(t, "sh", "-c", asNobody+programs+"/initdb --no-sync --no-locale --auth trust -U postgres -D /run/orders")
	r.Start(t, "sh", "-c", asNobody+programs+"/postgres -D /run/orders -h 127.0.0.1 -k '' -c dynamic_shared_memory_type=mmap -c fsync=off")
}

// proxyAddr follows a Service's externalName, as the cluster's DNS would.
// It waits for kube-proxy, which may be a second behind the status.
func (r *release) proxyAddr(t *testing.T, service, port string) string {
	r.awaitKubectl(t, "wait", "--for=condition=TailscaleProxyReady", "service/"+service)
	proxy, _, _ := strings.Cut(r.kubectl(t, "get", "service/"+service, "--output=jsonpath={.spec.externalName}"), ".")
	ip := r.kubectl(t, "get", "service/"+proxy, "--output=jsonpath={.spec.clusterIP}")
	await(t, "kube-proxy's rules", func() error {
		_, err := r.Output("bash", "-c", `: </dev/tcp/"$0"/"$1"`, ip, port)
		return err
	})
	return ip + ":" + port
}

// askFromPod returns what a new pod prints of its query.
func (r *release) askFromPod(t *testing.T, name, addr string) string {
	r.kubectl(t, "apply", "--filename="+r.write(t, name+".yaml", fmt.Appendf(nil, `{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {restartPolicy: Never,
containers: [{name: query, image: %s, args: [query, %q], securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false,
  capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}}]}}`, name, podImage, addr)))
	r.awaitKubectl(t, "wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/"+name)
	return r.kubectl(t, "logs", "pod/"+name)
}

// carryEgress has two replicas lead to PostgreSQL on a stock peer, under headscale's access rules.
func (r *release) carryEgress(t *testing.T) {
	const name, set = "out", "statefulset/out-tsappliance"
	h := r.headscale
	r.startPostgres(t)
	r.Run(t, r.programs["helm"], "install", name, abs(t, root+"/deploy/chart"), "--wait", "--timeout="+patience.String(),
		"--set=watch={egress},replicas=2,handoverSeconds=3,drainSeconds=1,cleanup.enabled=true,egress.dns.enabled=true,image.tag=test,image.pullPolicy=Never",
		"--set=controlURL="+h.url, "--set=auth.authKey="+h.key(t, "tag:egress"), `--set-json=extraEnv=[{"name":"TS_DISABLE_PORTMAPPER","value":"true"}]`)
	// It joins last, since headscale may forget to tell it of the rule for a later node.
	r.Join(t, "database", "127.0.0.1:1058", h.url, h.key(t, "tag:db"))
	r.kubectl(t, "apply", "--filename="+r.write(t, "egress.yaml", []byte(egressServices)))
	orders := r.proxyAddr(t, "orders", "5432")
	if got := r.askFromPod(t, "allowed", orders); !strings.Contains(got, "PostgreSQL") {
		t.Errorf("the pod got %q", got)
	}
	if got := r.askFromPod(t, "denied", r.proxyAddr(t, "denied", "5433")); !strings.Contains(got, "connection reset") {
		t.Errorf("against the access rules, the pod got %q", got)
	}
	await(t, "a log line that says why", func() error {
		logs, err := r.tryKubectl("logs", "--selector=app.kubernetes.io/instance="+name, "--tail=-1")
		if err == nil && !strings.Contains(logs, "access rules refuse") {
			err = fmt.Errorf("the logs have only:\n%s", logs)
		}
		return err
	})

	ctx, stop := context.WithCancel(t.Context())
	var caller sync.WaitGroup
	defer caller.Wait()
	defer stop()
	calls := 0
	caller.Go(func() {
		for ; retry.Sleep(ctx, 20*time.Millisecond, nil); calls++ {
			if err := r.Do(func() error { return greetPostgres(orders) }); err != nil {
				t.Errorf("connection %d: %v", calls, err)
			}
		}
	})
	r.kubectl(t, "rollout", "restart", set)
	r.kubectl(t, "rollout", "status", set)
	stop()
	caller.Wait()
	t.Logf("%d connections during the rollout", calls)

	r.Run(t, r.programs["helm"], "uninstall", name, "--timeout="+patience.String())
	r.awaitGone(t, name+"-tsappliance")
	r.awaitGone(t, "ts-orders")
}

// greetPostgres asks for TLS, which gets an answer of one byte.
func greetPostgres(addr string) error {
	conn, err := net.DialTimeout("tcp", addr, lab.Patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(lab.Patience)) // a closed connection shows in the read
	_, err = conn.Write([]byte{0, 0, 0, 8, 4, 210, 22, 47})
	if err == nil {
		_, err = io.ReadFull(conn, make([]byte, 1))
	}
	return err
}
