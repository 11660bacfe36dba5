package deploy

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// Each case lists all that sets its pod apart from the userspace engine's.
func TestKernelEngineAsksForTheLeast(t *testing.T) {
	const (
		workload, hook = "StatefulSet/tsappliance", "Job/tsappliance-cleanup"
		security       = "containers.securityContext."
	)
	always := []string{
		"+containers.args=--engine=kernel",
		"+" + security + "runAsUser=0", "+" + security + "runAsNonRoot=false", "+" + security + "capabilities.add=NET_ADMIN",
		"+containers.volumeMounts.name=tun", "+containers.volumeMounts.mountPath=/dev/net/tun",
		"+volumes.name=tun", "+volumes.hostPath.path=/dev/net/tun", "+volumes.hostPath.type=CharDevice",
	}
	userspace := render(t, "tsappliance", everything)
	for values, own := range map[string][]string{
		"":                   {"+containers.args=--firewall=auto"},
		"firewall: nftables": {"+containers.args=--firewall=nftables"},
		"firewall: iptables": {
			"+containers.args=--firewall=iptables", "+" + security + "capabilities.add=NET_RAW",
			"+containers.volumeMounts.name=run", "+containers.volumeMounts.mountPath=/run",
			"+volumes.name=run", "+volumes.emptyDir.medium=Memory", "+volumes.emptyDir.sizeLimit=1Mi",
		},
		"kernel: {ipv6Forwarding: true}": {
			"+containers.args=--firewall=auto",
			"+securityContext.sysctls.name=net.ipv6.conf.all.forwarding", "+securityContext.sysctls.value=1",
		},
		"kernel: {privileged: true}": {
			"+containers.args=--firewall=auto", "+" + security + "privileged=true",
			"-" + security + "allowPrivilegeEscalation=false", "+" + security + "allowPrivilegeEscalation=true",
		},
	} {
		kernel := render(t, "tsappliance", everything+"engine: kernel\n"+values)
		want := slices.Sorted(slices.Values(slices.Concat(always, own)))
		if diff := cmp.Diff(want, changes(userspace[workload].pod(), kernel[workload].pod())); diff != "" {
			t.Errorf("what %q changes in the pod (-want +got):\n%s", values, diff)
		}
		if got := changes(userspace[hook].pod(), kernel[hook].pod()); len(got) > 0 {
			t.Errorf("%q changes the cleanup hook's pod: %v", values, got)
		}
	}
}

func TestKernelEngineKeepsTheUsersCapabilities(t *testing.T) {
	const values = "{watch: [ingress], engine: kernel, securityContext: {capabilities: {add: [NET_BIND_SERVICE]}}}"
	pod := render(t, "tsappliance", values)["StatefulSet/tsappliance"].pod()
	for _, want := range []string{"add=NET_ADMIN", "add=NET_BIND_SERVICE", "drop=ALL"} {
		if !slices.Contains(pod, "containers.securityContext.capabilities."+want) {
			t.Errorf("the container's capabilities lack %s", want)
		}
	}
}

// changes returns the lines that were added, after a +, and those that went, after a -, sorted.
func changes(before, after []string) (lines []string) {
	for _, line := range after {
		if i := slices.Index(before, line); i >= 0 {
			before = slices.Concat(before[:i], before[i+1:])
		} else {
			lines = append(lines, "+"+line)
		}
	}
	for _, line := range before {
		lines = append(lines, "-"+line)
	}
	return slices.Sorted(slices.Values(lines))
}
