//go:build linux

package kube

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
	"github.com/tsappliance/tsappliance/internal/testing/tsapi"
)

const (
	// groupName also names the Lease.
	groupName    = "edge"
	sharedSecret = groupName + "-shared"
	inGroup      = "tailscale.com/proxy-group: " + groupName
	// briefDrain is for the flows that a test strands when it moves a VIP: their
	// last packets go to the other replica, so they never end.
	briefDrain = "--drain-timeout=2s"
	// briefHandover suits the move delay of lab.Approving.
	briefHandover = "--handover-delay=500ms"
)

var (
	// accounts has one ServiceAccount for each replica, so that the audit log
	// tells them apart. Each also names that replica's state Secret.
	accounts = []string{"replica-0", "replica-1"}
	// sharedSecrets are all the Secrets that the replicas may share.
	sharedSecrets = []string{
		sharedSecret, groupName + "-certs-0", groupName + "-certs-1", groupName + "-certs-2", groupName + "-certs-3",
		groupName + "-certs-4", groupName + "-certs-5", groupName + "-certs-6", groupName + "-certs-7",
	}
)

// group is a site with a stand-in for Tailscale's API, and rights for replicas.
type group struct {
	*site
	api *tsapi.Server
	// flags go to each new replica, and so does pebble if it is set.
	flags    []string
	pebble   *lab.Pebble
	replicas int
}

// replica is a pod of a group.
type replica struct {
	*lab.Appliance
	account string
}

func newGroup(t *testing.T) *group {
	t.Helper()
	return newGroupWith(t, lab.Approving(tailnet.Options{Configure: withoutHTTPS}))
}

func newGroupWith(t *testing.T, opts tailnet.Options) *group {
	t.Helper()
	s := newSiteWith(t, sharedCluster, opts, watching("service", "ingress"))
	s.watch, s.client = nil, s.Client(t)
	g := &group{site: s, api: tsapi.New(s.Tailnet), flags: []string{"--proxy-group", groupName}}
	for _, account := range accounts {
		g.apply(t, "{apiVersion: v1, kind: ServiceAccount, metadata: {name: "+account+"}}")
	}
	g.bindChartRole(t, g.scope)
	g.allowShared(t, "get, list, watch, patch, create")
	t.Cleanup(func() {
		for _, account := range accounts {
			refused := g.requests(t, g.user(account), func(r request) bool { return r.ResponseStatus.Code == http.StatusForbidden })
			lab.Must(t, "the requests that were forbidden", differs(refused, nil))
		}
	})
	return g
}

// bindChartRole gives the replicas what the chart allows in a namespace.
func (g *group) bindChartRole(t *testing.T, in scope) {
	t.Helper()
	for _, account := range accounts {
		in.apply(t, fmt.Sprintf(`
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: chart-%[1]s}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: %[2]s}
subjects: [{kind: ServiceAccount, name: %[1]s, namespace: %[3]s}]`, account, release, g.namespace))
	}
}

// allowShared allows verbs on the Lease, the shared Secrets and a replica's own state.
func (g *group) allowShared(t *testing.T, verbs string) {
	t.Helper()
	for _, account := range accounts {
		g.grant(t, account, account, fmt.Sprintf(`
  {apiGroups: [""], resources: [secrets], resourceNames: [%s, %s], verbs: [%[4]s]},
  {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [%[3]s], verbs: [%[4]s]}`,
			account, strings.Join(sharedSecrets, ", "), groupName, verbs))
	}
}

// addNamespace makes the replicas that start from now on watch one more namespace.
func (g *group) addNamespace(t *testing.T) *site {
	t.Helper()
	other := &site{scope: scope{g.cluster, "t" + strings.ToLower(rand.Text()[:8])}, backend: g.backend}
	g.global().apply(t, "{apiVersion: v1, kind: Namespace, metadata: {name: "+other.namespace+"}}")
	other.install(t, watching("service", "ingress"))
	g.bindChartRole(t, other.scope)
	g.flags = append(g.flags, "--namespace", other.namespace)
	return other
}

// start runs one more replica, with an OAuth client, and waits until it has joined.
func (g *group) start(t *testing.T) *replica {
	t.Helper()
	p, account := g.replicaPod(t)
	return &replica{waitJoined(t, p.Start(t, briefDrain, briefHandover)), account}
}

func (g *group) replicaPod(t *testing.T) (_ *lab.Pod, account string) {
	t.Helper()
	account = accounts[g.replicas]
	g.replicas++
	p := g.newPodAs(t, account)
	p.Flags[slices.Index(p.Flags, "--state-secret")+1] = account
	p.Flags = slices.Concat(p.Flags, []string{"--hostname", p.Name, "--tags", "tag:k8s", "--forget-after=0"}, g.flags)
	g.giveAPI(t, p, account)
	if g.pebble != nil {
		g.pebble.Serve(t, p)
	}
	return p, account
}

// giveAPI gives a pod an OAuth client, and the API on its loopback.
func (g *group) giveAPI(t *testing.T, p *lab.Pod, account string) {
	t.Helper()
	server := &httptest.Server{Listener: p.ListenTCP(t, 8443), Config: &http.Server{Handler: g.api.Handler(account)}}
	server.Start()
	t.Cleanup(server.Close)
	p.Env = append(p.Env, "TS_CLIENT_ID="+tsapi.ClientID, "TS_CLIENT_SECRET="+tsapi.ClientSecret+"?baseURL=http://127.0.0.1:8443")
}

// startPair runs two replicas, of which the first leads.
func (g *group) startPair(t *testing.T) (leader, follower *replica) {
	t.Helper()
	leader = g.start(t)
	leader.waitLeads(t)
	return leader, g.start(t)
}

func (r *replica) waitLeads(t *testing.T) {
	t.Helper()
	r.WaitMetric(t, 1, "tsappliance_leader")
}

// startAgain follows Stop or Kill.
func (r *replica) startAgain(t *testing.T) {
	t.Helper()
	r.Appliance = waitJoined(t, r.Start(t, briefDrain, briefHandover))
}

// annotated adds annotations, written in YAML, to what ingress returns.
func annotated(object string, annotations ...string) string {
	return strings.Replace(object, "metadata: {", "metadata: {annotations: {"+strings.Join(annotations, ", ")+"}, ", 1)
}

// addWeb creates an Ingress of the group, without TLS, whose backend answers
// with the Ingress's name. It returns the name of its Tailscale Service.
func (s *site) addWeb(t *testing.T, name, host string) string {
	t.Helper()
	s.addService(t, name, 8080, plain)
	s.apply(t, annotated(ingress(name, host, name, ""), inGroup))
	return "svc:" + s.namespace + "-" + name + "-ingress"
}

// addDB creates a Service of the group, with a ready endpoint, that answers with
// its name on port 5432. It returns the name of its Tailscale Service.
func (s *site) addDB(t *testing.T, name string) string {
	t.Helper()
	s.addService(t, name, 5432, ourBalancer)
	s.setEndpoint(t, name, true)
	s.annotateService(t, name, inGroup)
	return "svc:" + s.namespace + "-" + name
}

func (s *site) setEndpoint(t *testing.T, service string, ready bool) {
	t.Helper()
	s.apply(t, fmt.Sprintf(`
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: %[1]s, labels: {kubernetes.io/service-name: %[1]s}}
addressType: IPv4
ports: [{name: main, port: 5432}]
endpoints: [{addresses: [%[2]s], conditions: {ready: %[3]t}}]`, service, s.backend.IPv4, ready))
}

func (s *site) annotateService(t *testing.T, name, annotations string) {
	t.Helper()
	s.patch(t, services, name, "metadata: {annotations: {"+annotations+"}}")
}
