package cluster

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

// These follow from testdata/kernel.yaml. The namespace has no PodSecurity label.
const (
	kernelName      = "kernel"
	kernelPod       = "pod/" + kernelName + "-tsappliance-0"
	kernelNamespace = "--namespace=" + kernelName
)

func (r *release) testKernelEngine(t *testing.T) {
	chart := []string{
		kernelName, abs(t, root+"/deploy/chart"), kernelNamespace,
		"--values=" + abs(t, "testdata/kernel.yaml"), "--set=controlURL=" + r.tailnet.URL, "--set=auth.authKey=" + authKey,
	}
	r.kubectl(t, "create", "namespace", kernelName)
	r.Run(t, r.programs["helm"], append([]string{"install"}, chart...)...)
	r.awaitKubectl(t, "apply", kernelNamespace, "--filename="+abs(t, "testdata/kernel-app.yaml"))

	// This node needs none of the options, so the API server only judges them.
	options := r.Run(t, r.programs["helm"], append([]string{
		"template", "--set=firewall=iptables,kernel.privileged=true,kernel.ipv6Forwarding=true",
	}, chart...)...)
	r.kubectl(t, "replace", "--dry-run=server", "--filename="+r.write(t, "options.yaml", []byte(options)))

	r.awaitKubectl(t, "wait", kernelNamespace, "--for=condition=Ready", kernelPod, "pod/backend")
	status := r.kernelStatus(t)
	if status.Engine != "kernel" || status.Firewall != "nftables" {
		t.Errorf("status says engine %q and firewall %q, want kernel and nftables", status.Engine, status.Firewall)
	}
	r.reachKernel(t, status.Addresses[0])

	r.Run(t, r.programs["helm"], "uninstall", kernelName, kernelNamespace)
	r.kubectl(t, "wait", kernelNamespace, "--for=delete", "--timeout="+patience.String(), kernelPod)
}

// kernelStatus goes through containerd, since the kubelet does not serve exec.
func (r *release) kernelStatus(t *testing.T) (status exposure.Status) {
	id := r.kubectl(t, "get", kernelNamespace, kernelPod, "--output=jsonpath={.status.containerStatuses[0].containerID}")
	out := r.Run(t, "ctr", "--namespace=k8s.io", "tasks", "exec", "--exec-id=status", strings.TrimPrefix(id, "containerd://"),
		"tsappliance", "status", "-o", "json")
	if err := json.Unmarshal([]byte(out), &status); err != nil || len(status.Addresses) == 0 {
		t.Fatalf("status printed %s (error: %v), want addresses", out, err)
	}
	return status
}

func (r *release) reachKernel(t *testing.T, addr netip.Addr) {
	if body := r.fetch(t, "http://db:5432", addr.String(), "--socks5", socks); body != anonymous {
		t.Errorf("the Service answered %q, want %q", body, anonymous)
	}
	await(t, "an echo over UDP", func() error {
		return r.Do(func() error { return echoUDP(netip.AddrPortFrom(addr, 5353)) })
	})
	if body := r.fetch(t, "http://"+kernelName+"."+tailnet.Domain, addr.String(), "--socks5", socks); !strings.HasPrefix(body, identified) {
		t.Errorf("the Ingress answered %q, want it to begin %q", body, identified)
	}

	// The relay would have answered too, but left no translation in a pod's namespace.
	clusterIP := r.kubectl(t, "get", kernelNamespace, "service/db", "--output=jsonpath={.spec.clusterIP}")
	flows := r.Run(t, "ip", "-all", "netns", "exec", "conntrack", "--dump", "--orig-dst", addr.String(), "--reply-src", clusterIP)
	for _, port := range []int{5432, 5353} {
		if !strings.Contains(flows, fmt.Sprint("dport=", port)) {
			t.Errorf("the kernel has translated no flow from %s:%d to %s:\n%s", addr, port, clusterIP, flows)
		}
	}
}
