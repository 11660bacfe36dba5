//go:build linux

package kube

import (
	"crypto/tls"
	"net/netip"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const domainHost = "shop." + lab.DomainName

// waitCertified waits until an address serves the domain's certificate to the site's client.
func (s *site) waitCertified(t *testing.T, d *lab.Domain, addr netip.Addr) {
	t.Helper()
	lab.WaitFor(t, "the certificate at "+addr.String(), func() error {
		if err := s.client.Ping(addr, 56, time.Second); err != nil {
			return err
		}
		conn, err := s.client.DialContext(t.Context(), "tcp", netip.AddrPortFrom(addr, 443).String())
		if err != nil {
			return err
		}
		defer conn.Close()
		return tls.Client(conn, &tls.Config{ServerName: domainHost, RootCAs: d.Roots}).HandshakeContext(t.Context())
	})
}

func TestReplicasOrderTheDomainOnce(t *testing.T) {
	g := newGroup(t)
	d := g.Domain(t, longLife)
	var replicas []*lab.Appliance
	for range 2 {
		pod, _ := g.replicaPod(t)
		d.Serve(t, pod)
		replicas = append(replicas, pod.Start(t, briefDrain, briefHandover, "--https", "443=http://127.0.0.1:8080"))
	}
	for _, a := range replicas {
		a.WaitReady(t)
		g.waitCertified(t, d, a.Node4)
	}
	for _, a := range replicas {
		a.Stop(t)
	}
	again := replicas[1].Run(t, briefDrain, briefHandover, "--https", "443=http://127.0.0.1:8080")
	again.WaitMetric(t, 1, "tsappliance_leader")
	g.waitCertified(t, d, again.Node4)
	lab.Must(t, "the orders", differs(d.Orders(), 1))
}

func TestCleanupRemovesAGroupsRecords(t *testing.T) {
	g := newGroup(t)
	d := g.Domain(t, longLife)
	g.addService(t, "web", 8080, plain)
	g.apply(t, annotated(ingress("shop", domainHost, "web", "ingressClassName: tsappliance"), "tailscale.com/proxy-group: "+groupName))
	pod, _ := g.replicaPod(t)
	d.Serve(t, pod)
	pod.Flags = append(pod.Flags, "--dns-records")
	a := pod.Start(t, briefDrain, briefHandover)
	lab.WaitFor(t, "the record", func() error { return differs(len(d.Values(t, domainHost, "A")), 1) })
	a.Stop(t)
	g.allowShared(t, "delete, get, list, watch, patch, create")
	launch(t, pod, "cleanup").WantExit(t, 0)
	lab.Must(t, "the records that are left", differs(d.Values(t, domainHost, "A"), nil))
}

func TestPodsThatShareAppsOrderTheDomainOnce(t *testing.T) {
	s := newSpreadSite(t, sharedCluster)
	d := s.Domain(t, longLife)
	s.client, s.apps = s.Client(t), []string{"shop", "blog"}
	for _, name := range s.apps {
		host := name + "." + lab.DomainName
		s.apply(t, annotated(ingress(name, host, "web", "ingressClassName: tsappliance, tls: [{hosts: ["+host+"]}]"), "tailscale.com/hostname: "+name))
	}
	var pods []*lab.Appliance
	for range 2 {
		pod := s.podOf(t, "Deployment")
		d.Serve(t, pod)
		pods = append(pods, pod.Start(t, "--dns-records"))
	}
	addrs := pods[0].WaitNodes(t, s.apps...)
	for name, addr := range addrs {
		lab.WaitFor(t, "the record of "+name, func() error { return differs(d.Values(t, name+"."+lab.DomainName, "A"), []string{addr.String()}) })
	}
	for _, a := range pods {
		a.WaitStatus(t, "no problems", func(st exposure.Status) bool { return len(st.Problems) == 0 })
	}
	pods[0].Stop(t)
	s.waitCertified(t, d, addrs["shop"])
	lab.Must(t, "the orders", differs(d.Orders(), 1))

	pods[1].Kill(t)
	hook := s.podOf(t, "Job")
	d.Serve(t, hook)
	hook.Flags = append(hook.Flags, "--dns-records")
	launch(t, hook, "cleanup").WantExit(t, 0)
	lab.Must(t, "the records that are left", differs(d.Values(t, domainHost, "A"), nil))
}
