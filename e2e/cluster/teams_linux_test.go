package cluster

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
	"github.com/tsappliance/tsappliance/internal/testing/tailnet"
)

const (
	teamsPod     = "teams-tsappliance-0"
	rivalsProxy  = "127.0.0.1:1060"
	podMemory    = 256 << 20
	silentSubnet = "10.98.0.0/24"
	// pendingDials is the appliance's limit, overall and for each peer. It is low, so that one peer can fill the table.
	pendingDials = 64
	// peerSessions is the default limit of UDP sessions for each peer.
	peerSessions = 2048
)

// teams is one appliance for two namespaces. In rival, everything is tried that could hurt the app of shop.
type teams struct {
	*release
	// rivalsAddr is that of the rival's own app, and echoAddr that of an app of shop's with a UDP port.
	rivalsAddr, echoAddr string
}

func TestOneTeamCannotHurtAnother(t *testing.T) {
	c := newCluster(t)
	c.buildImages(t)
	c.startControlPlane(t)
	c.startNode(t)
	s := &teams{release: &release{cluster: c, tailnet: startTailnet(t, c.Box)}}
	c.giveNodeTheDefaultImage(t, s.tailnet)
	c.explainFailure(t)
	s.install(t)
	load := s.startLoad(t, "shop", s.addrOf(t, namespace, "ingress/web"), lab.Patience)

	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"takes its name, its host, and a tag", s.takeName},
		{"names thousands of Secrets", s.nameSecrets},
		{"writes too many rules", s.writeRules},
		{"holds idle connections", s.holdConnections},
		{"abandons calls to a silent backend", s.abandonCalls},
		{"opens UDP sessions", s.openSessions},
		{"sends datagrams to offline peers", s.floodOfflinePeers},
		{"adds 70 apps", s.addApps},
	} {
		t.Run(step.name, func(t *testing.T) {
			step.run(t)
			load.check(t)
		})
	}
	if restarts := s.kubectl(t, "get", "pod/"+teamsPod, "--namespace=edge", "--output=jsonpath={.status.containerStatuses[0].restartCount}"); restarts != "0" {
		t.Errorf("the appliance has restarted %s times", restarts)
	}
	if events := s.kubectl(t, "get", "events", "--field-selector=involvedObject.kind=Ingress", "--output=name"); events != "" {
		t.Errorf("the innocent app has Problems: %s", s.kubectl(t, "get", "events", "--field-selector=involvedObject.kind=Ingress"))
	}
}

func (c *cluster) apply(t *testing.T, in string, objects ...string) {
	file := c.write(t, "objects.yaml", []byte(strings.Join(objects, "\n---\n")))
	c.kubectl(t, "apply", "--server-side", "--namespace="+in, "--filename="+file)
}

func teamIngress(name, annotations, spec string) string {
	return fmt.Sprintf("{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s, annotations: {%s}}, spec: {ingressClassName: tailscale, %s}}",
		name, annotations, spec)
}

const (
	toBackend = "defaultBackend: {service: {name: backend, port: {number: 80}}}"
	shopsHost = "rules: [{host: shop.example.test}], "
)

func (s *teams) install(t *testing.T) {
	for _, name := range []string{"edge", "rival"} {
		s.kubectl(t, "create", "namespace", name)
	}
	s.Run(t, "nft", "add table ip silent; add chain ip silent in { type filter hook prerouting priority raw; }; add rule ip silent in ip daddr "+silentSubnet+" drop")
	// The rival's objects are the older ones.
	s.apply(t, "rival", backendObjects("backend", "rival", 1), teamIngress("old", "tailscale.com/hostname: mine", toBackend), `
{apiVersion: v1, kind: Service, metadata: {name: app, annotations: {tailscale.com/expose: "true", tailscale.com/hostname: rival}},
  spec: {selector: {app: backend}, ports: [{name: tcp, port: 80, targetPort: 8080}, {name: udp, port: 53, protocol: UDP, targetPort: 8080}]}}`, `
{apiVersion: v1, kind: Service, metadata: {name: silent, annotations: {tailscale.com/expose: "true", tailscale.com/hostname: rival}},
  spec: {type: ExternalName, externalName: 10.98.0.1, ports: [{port: 81}]}}`)
	s.Run(t, s.programs["helm"], "install", "teams", abs(t, root+"/deploy/chart"), "--namespace=edge", "--wait", "--timeout="+patience.String(),
		"--set=watch={ingress,service,egress},nodePerObject=true,allNamespaces=true,anyTLSSecret=true,tags={tag:k8s}",
		fmt.Sprint("--set-string=resources.limits.memory=", podMemory), "--set=controlURL="+s.tailnet.URL, "--set=auth.authKey="+authKey,
		fmt.Sprintf("--set=extraArgs={--max-pending-dials=%d,--max-pending-dials-per-peer=%[1]d}", pendingDials))
	s.apply(t, namespace, backendObjects("backend", "shop", 1), `
{apiVersion: v1, kind: Service, metadata: {name: echo, annotations: {tailscale.com/expose: "true", tailscale.com/hostname: echo}},
  spec: {selector: {app: backend}, ports: [{port: 53, protocol: UDP, targetPort: 8080}]}}`)
	for _, in := range []string{namespace, "rival"} {
		s.awaitKubectl(t, "wait", "--for=condition=Available", "deployment/backend", "--namespace="+in)
	}
	s.apply(t, namespace, teamIngress("web", "tailscale.com/hostname: shop", shopsHost+toBackend))
	s.Join(t, "greedy", rivalsProxy, s.tailnet.URL, authKey)
	s.rivalsAddr, s.echoAddr = s.addrOfNode(t, "rival"), s.addrOfNode(t, "echo")
	s.fetch(t, "http://rival", s.rivalsAddr, "--socks5", rivalsProxy)
	await(t, "shop's echo", func() error { return s.echoAsRival(s.echoAddr) })
}

func (s *teams) addrOfNode(t *testing.T, name string) (addr string) {
	await(t, "the node "+name, func() error {
		node := s.tailnet.Node(name)
		if node == nil {
			return errors.New("there is none")
		}
		addr = node.Addresses[0].Addr().String()
		return nil
	})
	return addr
}

// echoAsRival opens a new UDP session from the rival's peer.
func (s *teams) echoAsRival(addr string) error {
	return s.Do(func() error { return echoUDPThrough(rivalsProxy, netip.MustParseAddrPort(addr+":53")) })
}

// metric returns the sum of the pod's series that begin so.
func (s *teams) metric(t *testing.T, prefix string) (sum float64) {
	podIP := s.kubectl(t, "get", "pod/"+teamsPod, "--namespace=edge", "--output=jsonpath={.status.podIP}")
	for line := range strings.Lines(s.fetch(t, "http://pod:9002/metrics", podIP)) {
		if strings.HasPrefix(line, prefix) {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
			lab.Must(t, "read "+line, err)
			sum += value
		}
	}
	return sum
}

func (c *cluster) addrOf(t *testing.T, in, object string) (addr string) {
	await(t, "the address of "+object, func() (err error) {
		addr, err = c.tryKubectl("get", object, "--namespace="+in, "--output=jsonpath={.status.loadBalancer.ingress[0].ip}")
		if err == nil {
			_, err = netip.ParseAddr(addr)
		}
		return err
	})
	return addr
}

// awaitRefusal waits until one of the rival's objects has an Event.
func (s *teams) awaitRefusal(t *testing.T, reason exposure.Reason) {
	await(t, "the Event "+string(reason), func() error {
		events, err := s.tryKubectl("get", "events", "--namespace=rival", "--field-selector=reason="+string(reason), "--output=name")
		if err == nil && events == "" {
			err = errors.New("there is none")
		}
		return err
	})
}

func (s *teams) takeName(t *testing.T) {
	s.apply(t, "rival", teamIngress("old", "tailscale.com/hostname: shop", toBackend), teamIngress("tagged", "tailscale.com/tags: 'tag:prod'", toBackend))
	s.awaitRefusal(t, exposure.IdentityConflict)
	s.awaitRefusal(t, exposure.NotAllowed)
	s.apply(t, "rival", teamIngress("host", "", shopsHost+toBackend))
	s.awaitRefusal(t, exposure.HostConflict)
}

// repeated joins count copies of a text, each with its number.
func repeated(count int, format string) string {
	parts := make([]string, count)
	for i := range parts {
		parts[i] = fmt.Sprintf(format, i)
	}
	return strings.Join(parts, ", ")
}

func (s *teams) nameSecrets(t *testing.T) {
	var objects []string
	for i := range 6 {
		entries := repeated(250, fmt.Sprintf("{hosts: [secrets.h%%[1]d.example.test], secretName: missing-%d-%%[1]d}", i))
		objects = append(objects, teamIngress(fmt.Sprint("secrets", i), "", "tls: ["+entries+"], "+toBackend))
	}
	s.apply(t, "rival", objects...)
	s.awaitRefusal(t, exposure.CertificateMissing)
}

func (s *teams) writeRules(t *testing.T) {
	hosts := repeated(220, "rules.h%d.example.test")
	paths := repeated(220, "{path: /p%d, pathType: Prefix, backend: {service: {name: backend, port: {number: 80}}}}")
	var objects []string
	for i := range 10 {
		objects = append(objects, teamIngress(fmt.Sprint("rules", i), "", "tls: [{hosts: ["+hosts+"]}], rules: [{http: {paths: ["+paths+"]}}]"))
	}
	s.apply(t, "rival", objects...)
	s.awaitRefusal(t, exposure.RuleLimit)
}

// holdConnections opens them until the appliance has refused many, and keeps them until its test ends.
func (s *teams) holdConnections(t *testing.T) {
	open, refused := 0, 0
	for refused < 20 && open < 20_000 {
		if conn, err := s.dialThrough(t.Context(), rivalsProxy, s.rivalsAddr+":80"); err != nil {
			refused++
		} else {
			open++
			t.Cleanup(func() { conn.Close() })
		}
	}
	t.Logf("%d connections are open", open)
	if open < 1000 || refused == 0 {
		t.Errorf("%d were refused, so the appliance was not filled", refused)
	}
}

func (s *teams) abandonCalls(t *testing.T) {
	const perSecond, seconds = 110, 6
	var calling sync.WaitGroup
	defer calling.Wait()
	calling.Go(func() {
		for range perSecond * seconds {
			go s.giveUpOn(t.Context(), rivalsProxy, s.rivalsAddr+":81")
			time.Sleep(time.Second / perSecond)
		}
	})
	most := 0.0
	for deadline := time.Now().Add(seconds * time.Second); most < pendingDials && time.Now().Before(deadline); {
		most = max(most, s.metric(t, "tsappliance_pending_dials"))
	}
	if most < pendingDials {
		t.Errorf("at most %v dials were pending, so the table was not filled", most)
	}
}

// openSessions brings the peer just to its limit on one node, and then has it call another. One session more on the first would free many.
func (s *teams) openSessions(t *testing.T) {
	tried, answered := 0, 0
	open := func(count int) {
		lab.Must(t, "enter the box", s.Do(func() error {
			for range count {
				tried++
				if echoUDPThrough(rivalsProxy, netip.MustParseAddrPort(s.rivalsAddr+":53")) == nil {
					answered++
				}
			}
			return nil
		}))
	}
	missing := func() int { return peerSessions - int(s.metric(t, `tsappliance_flows{protocol="udp"`)) }
	for count := missing(); count > 0; count = missing() {
		if tried > peerSessions+500 {
			t.Fatalf("after %d sessions, the peer is still %d under its limit", tried, count)
		}
		open(count)
	}
	if err := s.echoAsRival(s.echoAddr); err != nil {
		t.Errorf("the peer's sessions on one node keep it from another: %v", err)
	}
	open(2100 - tried)
	if answered < 2000 {
		t.Errorf("only %d sessions were answered", answered)
	}
}

func (s *teams) floodOfflinePeers(t *testing.T) {
	var objects []string
	for i, addr := range tailnet.NewAdmin(s.tailnet.Tailnet).AddOfflinePeers(5) {
		objects = append(objects, fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: peer%d, annotations: {tailscale.com/tailnet-ip: %q}},
  spec: {type: ExternalName, externalName: placeholder, ports: [{port: 9, protocol: UDP}]}}`, i, addr))
	}
	s.apply(t, "rival", objects...)
	s.awaitKubectl(t, "wait", "--namespace=rival", "--for=condition=TailscaleProxyReady", "service/peer0", "service/peer4")
	podIP := s.kubectl(t, "get", "pod/"+teamsPod, "--namespace=edge", "--output=jsonpath={.status.podIP}")
	ports := strings.Fields(s.kubectl(t, "get", "services", "--namespace=edge", "--selector=tsappliance.io/egress-of", "--output=jsonpath={..targetPort}"))
	if len(ports) != len(objects) {
		t.Fatalf("the egress ports are %v", ports)
	}
	datagram := make([]byte, 1200)
	lab.Must(t, "send", s.Do(func() error {
		for _, port := range ports {
			conn, err := net.Dial("udp", podIP+":"+port)
			if err != nil {
				return err
			}
			for range 40_000 {
				_, _ = conn.Write(datagram) // most are meant to be lost
			}
			conn.Close()
		}
		return nil
	}))
}

func (s *teams) addApps(t *testing.T) {
	var objects []string
	for i := range 70 {
		objects = append(objects, teamIngress(fmt.Sprint("app", i), "", toBackend))
	}
	s.apply(t, "rival", objects...)
	s.awaitRefusal(t, exposure.NotEnoughMemory)
}
