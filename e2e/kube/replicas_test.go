//go:build linux

package kube

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	api "tailscale.com/client/tailscale/v2"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

const (
	longLife   = 90 * 24 * time.Hour
	accountKey = "acme-account.key.pem"
)

var leases = schema.GroupVersionResource{Group: "coordination.k8s.io", Version: "v1", Resource: "leases"}

// addSecureWeb is addWeb for an Ingress that has HTTPS only.
func (g *group) addSecureWeb(t *testing.T, name string) string {
	t.Helper()
	g.addService(t, name, 8080, plain)
	g.apply(t, annotated(ingress(name, "", name, "tls: [{hosts: ["+name+"]}]"), inGroup))
	return "svc:" + name
}

func (g *group) callSecurely(t *testing.T, service string) call {
	t.Helper()
	return g.callService(t, service, 443).named(nameInDNS(service)).trusting(g.pebble.Roots)
}

// leafOn moves a Service to r, and returns the certificate that r serves for it.
func (g *group) leafOn(t *testing.T, r *replica, service string) *x509.Certificate {
	t.Helper()
	c := g.callSecurely(t, service)
	g.Tailnet.PreferHost(tailcfg.ServiceName(service), r.Name)
	before := r.Metric(t, "tsappliance_http_requests_total")
	lab.WaitFor(t, r.account+" to answer "+c.String(), func() error {
		_, err := c.do(t.Context(), time.Second)
		return errors.Join(err, differs(r.Metric(t, "tsappliance_http_requests_total") > before, true))
	})
	conn := tls.Client(c.from.Dial(t, "tcp", c.to), &tls.Config{RootCAs: c.ca, ServerName: c.host})
	lab.Must(t, "shake hands", errors.Join(conn.HandshakeContext(t.Context()), conn.Close()))
	return conn.ConnectionState().PeerCertificates[0]
}

func TestSecureServiceWaitsForItsCertificate(t *testing.T) {
	asked, release := make(chan struct{}, 1), make(chan struct{})
	g := newGroupWith(t, lab.Approving(tailnet.Options{Configure: func(c *testcontrol.Server) {
		publish := c.OnSetDNS
		c.OnSetDNS = func(req *tailcfg.SetDNSRequest) error {
			select {
			case asked <- struct{}{}:
			default:
			}
			select {
			case <-release:
			case <-t.Context().Done():
			}
			return publish(req)
		}
	}}))
	g.pebble = g.Pebble(t, longLife)
	shop := g.addSecureWeb(t, "shop")
	r := g.start(t)
	lab.WaitFor(t, "a challenge", func() error { return differs(len(asked), 1) })
	created := g.waitDefined(t, shop, nil)
	lab.Must(t, "the ports", differs(created.Ports, []string{"tcp:443"}))
	r.WaitMetric(t, 1, "tsappliance_vips", "state=no-certificate")
	// A later Service overtakes it.
	db := g.addDB(t, "db")
	waitShown(t, g.shownOnService, "db", g.entry(t, db))
	g.waitAdverts(t, r, db)
	lab.Must(t, "the status before the certificate", differs(g.shownOnIngress(t, "shop"), nil))

	close(release)
	g.waitAdverts(t, r, db, shop)
	g.callSecurely(t, shop).wait(t, "shop")
	waitShown(t, g.shownOnIngress, "shop", g.bothEntries(t, shop)...)
	g.callService(t, shop, 80).named(nameInDNS(shop)).wantNoAnswer(t)

	g.patch(t, ingresses, "shop", "metadata: {annotations: {tailscale.com/http-endpoint: enabled}}")
	g.waitDefined(t, shop, func(s api.Service) error {
		return errors.Join(differs(slices.Sorted(slices.Values(s.Ports)), []string{"tcp:443", "tcp:80"}), differs(s.Addrs, created.Addrs))
	})
	g.callService(t, shop, 80).named(nameInDNS(shop)).wait(t, "shop")
	lab.Must(t, "the number of orders", differs(g.pebble.Orders(), 1))
}

func TestOneOrderServesEveryReplica(t *testing.T) {
	g := newGroupWith(t, lab.Approving(tailnet.Options{}))
	g.pebble = g.Pebble(t, longLife)
	first, second := g.startPair(t)
	shop := g.addSecureWeb(t, "shop")
	leaf := g.leafOn(t, first, shop)
	account := g.sharedValue(t, accountKey)
	wantSame := func(r *replica) {
		t.Helper()
		if got := g.leafOn(t, r, shop); !got.Equal(leaf) {
			t.Errorf("%s has the certificate %v, want %v", r.account, got.SerialNumber, leaf.SerialNumber)
		}
		lab.Must(t, "the number of orders", differs(g.pebble.Orders(), 1))
	}
	wantSame(second)

	first.Stop(t)
	second.waitLeads(t)
	wantSame(second)
	first.startAgain(t)
	wantSame(first)

	// The new leader orders too, from the same account.
	blog := g.addSecureWeb(t, "blog")
	if !g.leafOn(t, first, blog).Equal(g.leafOn(t, second, blog)) {
		t.Error("the replicas have different certificates for the second name")
	}
	first.Stop(t)
	second.Stop(t)
	first.startAgain(t)
	first.waitLeads(t)
	if !g.leafOn(t, first, shop).Equal(leaf) {
		t.Error("the certificate changed while every replica was down")
	}
	g.leafOn(t, first, blog)
	lab.Must(t, "the number of orders", differs(g.pebble.Orders(), 2))
	lab.Must(t, "the number of accounts", differs(g.pebble.Accounts(), 1))
	lab.Must(t, "the account's key is the same", differs(g.sharedValue(t, accountKey) == account, true))
}

func TestFollowerPicksUpARenewal(t *testing.T) {
	g := newGroupWith(t, lab.Approving(tailnet.Options{}))
	g.pebble = g.Pebble(t, 24*time.Second)
	follower, leader := g.startPair(t)
	shop := g.addSecureWeb(t, "shop")
	first := g.leafOn(t, follower, shop)
	// They change places, so that one renews what the other has ordered.
	follower.Stop(t)
	leader.waitLeads(t)
	follower.startAgain(t)

	// Each handshake on the way is verified, so an expired certificate ends the test.
	var second *x509.Certificate
	lab.WaitFor(t, "a new certificate", func() error {
		second = g.leafOn(t, follower, shop)
		return differs(second.Equal(first), false)
	})
	if !g.leafOn(t, leader, shop).Equal(second) {
		t.Error("the replicas have different certificates after the renewal")
	}
	lab.Must(t, "the number of orders", differs(g.pebble.Orders(), 2))
	lab.Must(t, "the number of accounts", differs(g.pebble.Accounts(), 1))
	lab.Must(t, "the follower's claim to lead", differs(follower.Metric(t, "tsappliance_leader"), 0))
}

func TestOnlyTheLeaderWrites(t *testing.T) {
	g := newGroup(t)
	first, second := g.startPair(t)
	calls := func(r *replica) []tsapi.Request {
		return g.api.Requests(func(req tsapi.Request) bool { return req.Caller == r.account && req.AboutServices() })
	}
	wantHolder := func(r *replica) {
		t.Helper()
		lab.Must(t, "the Lease's holder", differs(get[coordinationv1.Lease](t, g.scope, leases, groupName).Spec.HolderIdentity, new(r.Name+"_"+uidOf(r.Pod))))
	}
	db := g.addDB(t, "db")
	waitShown(t, g.shownOnService, "db", g.entry(t, db))
	g.waitAdverts(t, first, db)
	g.waitAdverts(t, second, db)
	wantHolder(first)
	lab.Must(t, "what the follower did", errors.Join(differs(calls(second), nil), differs(g.statusWrites(t, second), nil)))

	// The leader has no chance to let go, so the Lease has to run out.
	first.Kill(t)
	g.callService(t, db, 5432).wait(t, "db")
	shop := g.addWeb(t, "shop", "")
	second.waitLeads(t)
	wantHolder(second)
	waitShown(t, g.shownOnIngress, "shop", g.bothEntries(t, shop)...)
	lab.Must(t, "the number of writes to the older Service", differs(len(g.writesTo(db)), 1))
	g.waitDefined(t, shop, ownedBy(g.sharedValue(t, "owner-id")))

	before := []int{len(calls(first)), len(g.statusWrites(t, first))}
	first.startAgain(t)
	blog := g.addWeb(t, "blog", "")
	waitShown(t, g.shownOnIngress, "blog", g.bothEntries(t, blog)...)
	g.waitAdverts(t, first, db, shop, blog)
	lab.Must(t, "the old leader's calls and writes", differs([]int{len(calls(first)), len(g.statusWrites(t, first))}, before))
}

func TestStatusOfAPlainVIPDoesNotDependOnWhoLeads(t *testing.T) {
	route := netip.MustParsePrefix("10.99.0.1/32")
	g := newGroupWith(t, tailnet.Options{Configure: withoutHTTPS})
	g.flags = []string{"--vip", route.Addr().String(), "--lease", groupName, "--watch", "service/db", "--watch", "ingress/web"}
	g.addService(t, "db", 5432, ourBalancer)
	g.apply(t, ingress("web", "", "db", ""))
	leader, follower := g.startPair(t)
	leader.WaitProblem(t, exposure.VIPNotApproved)
	lab.Must(t, "the status while nobody serves", differs(slices.Concat(g.shownOnService(t, "db"), g.shownOnIngress(t, "web")), nil))

	var conditions []string
	for _, pair := range [][2]*replica{{follower, leader}, {leader, follower}} {
		primary, standby := pair[0], pair[1]
		g.Tailnet.PreferRouter(primary.Name)
		g.Tailnet.Approve(g.Tailnet.Node(primary.Name), route)
		g.Tailnet.Approve(g.Tailnet.Node(standby.Name), route)
		primary.WaitMetric(t, 1, "tsappliance_vips", "state=serving")
		standby.WaitMetric(t, 1, "tsappliance_vips", "state=standby")
		standby.WaitReady(t)
		standby.WaitStatus(t, "a standby without problems", func(s exposure.Status) bool { return len(s.Problems) == 0 })
		g.call(route.Addr(), 5432).wait(t, "db")
		waitShown(t, g.shownOnService, "db", shown{IP: route.Addr().String()})
		waitShown(t, g.shownOnIngress, "web", shown{IP: route.Addr().String()})
		for _, c := range g.waitService(t, "db").Conditions {
			conditions = append(conditions, c.Type+" "+c.Reason+" "+c.Message)
		}
	}
	lab.Must(t, "the conditions", differs(conditions[:len(conditions)/2], conditions[len(conditions)/2:]))
	lab.Must(t, "the follower's writes", differs(g.statusWrites(t, follower), nil))
}
