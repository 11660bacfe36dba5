package docker

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/apps"
)

// running is a container of the project "home" at 10.1.0.HOST, which exposes port 80.
func running(service string, host byte, labels ...string) container.Summary {
	c := container.Summary{
		ID: fmt.Sprint(service, host), Names: []string{"/home_" + service}, Created: int64(host), State: container.StateRunning,
		Labels: map[string]string{"com.docker.compose.project": "home", "com.docker.compose.service": service, "com.docker.compose.container-number": "1"},
		Ports:  []container.PortSummary{{PrivatePort: 80, Type: "tcp"}},
	}
	for _, label := range labels {
		key, value, _ := strings.Cut(label, "=")
		c.Labels[key] = value
	}
	return onNetwork(c, "front", netip.AddrFrom4([4]byte{10, 1, 0, host}))
}

func onNetwork(c container.Summary, name string, addr netip.Addr) container.Summary {
	gateway := netip.PrefixFrom(addr, 24).Masked().Addr().Next()
	c.NetworkSettings = &container.NetworkSettingsSummary{Networks: map[string]*network.EndpointSettings{name: {IPAddress: addr, Gateway: gateway}}}
	return c
}

// specOf is what an appliance in the container at 10.1.0.2 makes of the others.
func (t *translator) specOf(others ...container.Summary) exposure.Spec {
	return t.translate(newVantage(append(others, running("tsappliance", 2)), []netip.Prefix{netip.MustParsePrefix("10.1.0.2/24")}, true))
}

func describe(spec exposure.Spec) string {
	return describeFleet(exposure.Placement{NodePerObject: true, MaxNodes: 10}.Assign(spec))
}

func describeFleet(fleet exposure.Fleet) (text string) {
	problems := fleet.Shared.Problems
	for n := range fleet.Running {
		plan := exposure.Compile(fleet.SpecOf(n), exposure.Facts{})
		for _, e := range plan.Exposures() {
			text += fmt.Sprintf("%s %s %s\n", plan.Hostname, e.FullFrontend(), e.Destination())
		}
		problems = append(problems, plan.Problems...)
	}
	for _, p := range problems {
		text += p.String() + "\n"
	}
	return text
}

func wantText(t *testing.T, what, got, want string) {
	t.Helper()
	for part := range strings.SplitSeq(want, "|") {
		if text, isUnwanted := strings.CutPrefix(part, "!"); strings.Contains(got, text) == isUnwanted {
			t.Errorf("%s: want %q in:\n%s", what, part, got)
		}
	}
}

func TestLabels(t *testing.T) {
	const theirs = "tsdproxy.enable=true "
	for labels, want := range map[string]string{
		"tsappliance.https=8096":                                                     "web https://web/ 10.1.0.5:8096\n|web http://*/ redirect",
		"tsappliance.enable=true":                                                    "web https://web/ 10.1.0.5:80\n",
		`TSAppliance.HTTP="81" tsappliance.name=tv`:                                  "tv http://*/ 10.1.0.5:81\n|!https",
		"tsappliance.tcp.22=2222 tsappliance.udp.53=":                                "web tcp/22 10.1.0.5:2222\n|web udp/53 10.1.0.5:53\n",
		"tsappliance.https=80 tsappliance.enable=false":                              "!web",
		"tsappliance.https=169.254.169.254:80":                                       "is not a port of the container|!web http",
		"tsappliance.https=unix:/run/docker.sock":                                    "is not a port of the container|!web http",
		"tsappliance.https=80 tsappliance.alow=ann":                                  "InvalidLabel|write allow|!web http",
		"tsappliance.https=80 tsapliance.allow=ann":                                  "seems to be misspelt|!web http",
		"tsappliance.https=80 tsappliance.io/allow=ann":                              "InvalidLabel|!web http",
		"tsappliance.allow=ann":                                                      "it has no port",
		"tsappliance.https=80 tsappliance.funnel=true":                               "--docker-funnel home/web|web https://web/ 10.1.0.5:80\n",
		"tsappliance.https=80 tsappliance.funnel=/a tsappliance.name=blog":           "NotAllowed|!, Funnel",
		"tsappliance.https=80 tsappliance.funnel=/a com.docker.compose.service=blog": "blog https://blog/ 10.1.0.5:80, Funnel /a|!NotAllowed",
		"tsappliance.https=80 tsappliance.allow=ann tsappliance.Allow=eve":           "in another spelling too|!web http",
		theirs + "tsdproxy.authkey=tskey-1":                                          "--docker-authkey home/web|!home-web http",
		theirs + "tsdproxy.authkey=tskey-client-1?baseURL=http://x":                  "may not name an API server",
		theirs + "tsdproxy.port.1=8000-8001/http:9000-9001/http":                     "http://*:8001/ 10.1.0.5:9001",

		"tsdproxy.enable=false tsdproxy.name=x": "!x",
		theirs + "tsdproxy.dash.icon=si/git":    "home-web https://home-web/ 10.1.0.5:80\n|!Ignored",
		theirs + "com.docker.compose.service=blog tsdproxy.name=blog tsdproxy.container_port=2368 tsdproxy.funnel=true": "blog https://blog/ 10.1.0.5:2368, Funnel",
		theirs + "tsdproxy.port.1=443/https:8096/http tsdproxy.port.ssh=22/tcp:2222/tcp":                                "https://home-web/ 10.1.0.5:8096\n|tcp/22 10.1.0.5:2222\n",
		theirs + "tsdproxy.port.1=5000-5002/udp:5000-5002/udp":                                                          "udp/5000-5002 10.1.0.5\n",
		theirs + "tsdproxy.port.1=443/https tsdproxy.port.2=80/http->https://example.com/a":                             "https://home-web/ 10.1.0.5:80\n|home-web http://*/ redirect\n",
		theirs + "tsdproxy.port.1=443/https:80/http,tailscale_funnel":                                                   "NotAllowed|!, Funnel",
		theirs + "tsdproxy.port.1=443/https:80/http,no_validate":                                                        "is not an option|!home-web http",
		theirs + "tsdproxy.port.1=443/https:80@evil/http":                                                               "InvalidLabel|!home-web http",
		theirs + "tsappliance.allow=ann":                                                                                "behind audience",
		theirs + "tsdproxy.authkeyfile=/run/secrets/../../var/lib/tsappliance/tailscaled.state":                         "may not have that file read|!home-web http",
		theirs + "tsdproxy.authkey=file:/etc/shadow":                                                                    "may not have that file read|!home-web http",
		theirs + "tsdproxy.proxyprovider=work":                                                                          "another tailnet|!home-web http",
		theirs + "tsdproxy.ratelimit.rps=1":                                                                             "SettingIgnored|home-web https",
	} {
		translator := translator{Options: Options{MayPublish: []string{"blog"}}}
		wantText(t, labels, describe(translator.specOf(running("web", 5, strings.Fields(labels)...))), want)
	}
}

func TestTsdproxysDefaults(t *testing.T) {
	for labels, want := range map[string]string{
		"tsdproxy.scheme=https tsdproxy.authkey=tskey-1":                        "set 10.1.0.5 true tskey-1 false",
		"tsdproxy.scheme=https tsdproxy.tlsvalidate=false tsdproxy.ephemeral=1": "set  false  true",
		"tsdproxy.identity_headers=false tsdproxy.authkeyfile=/run/secrets/key": "dropped  false file:/run/secrets/key false",
	} {
		trusting := translator{Options: Options{MayBringKeys: Leave{"home/web"}}}
		o := trusting.specOf(running("web", 5, append(strings.Fields(labels), "tsdproxy.enable=true")...)).Objects[0]
		rule := o.Site.Listeners[0].Rules[0]
		tls := rule.Backends()[0].TLS
		if got := fmt.Sprintf("%s %s %t %s %t", rule.Filters.UserHeaders, tls.ServerName, tls.Public, o.Joining.AuthKey, o.Joining.Ephemeral); got != want {
			t.Errorf("%s: %q, want %q", labels, got, want)
		}
		if strings.Contains(fmt.Sprintf("%+v", o), "tskey") {
			t.Error("the key is printed")
		}
	}
}

func TestTheWayToAContainer(t *testing.T) {
	web := running("web", 5, "tsappliance.https=true")
	apart := onNetwork(web, "back", netip.MustParseAddr("10.2.0.5"))
	with := func(c container.Summary, mode string, ports ...container.PortSummary) container.Summary {
		c.HostConfig.NetworkMode, c.Ports = mode, slices.Concat(c.Ports, ports)
		if mode != "" {
			c.NetworkSettings = nil
		}
		return c
	}
	published := container.PortSummary{PrivatePort: 80, PublicPort: 8080, Type: "tcp", IP: netip.IPv4Unspecified()}
	onLoopback := published
	onLoopback.IP = loopback
	for name, c := range map[string]struct {
		containers []container.Summary
		want       string
	}{
		"on another network":    {[]container.Summary{apart}, "NoSharedNetwork|put the appliance on the network back too|!10.2.0.5"},
		"published":             {[]container.Summary{with(apart, "", published)}, "10.1.0.1:8080\n|!NoShared"},
		"published on loopback": {[]container.Summary{with(apart, "", onLoopback)}, "NoSharedNetwork|!127.0.0.1"},
		"on the host's network": {[]container.Summary{with(web, "host")}, "10.1.0.1:80\n"},
		"on another's network":  {[]container.Summary{with(web, "container:vpn9"), running("vpn", 9)}, "10.1.0.9:80\n"},
		"with several ports":    {[]container.Summary{with(web, "", container.PortSummary{PrivatePort: 22, Type: "tcp"})}, "exposes 22 80; name the one|!web http"},
		"with replicas":         {[]container.Summary{web, running("web", 6, "tsappliance.https=true")}, "10.1.0.5:80|10.1.0.6:80"},
		"with a newer replica":  {[]container.Summary{web, running("web", 6, "tsappliance.https=81")}, "10.1.0.5:80|has other labels|!10.1.0.6"},
		"with its image run by hand": {
			[]container.Summary{web, running("web", 3, "tsappliance.https=80", "com.docker.compose.container-number=")}, "web https://web/ 10.1.0.5:80|home-web https",
		},
		"with a second part": {[]container.Summary{web, running("ssh", 6, "tsappliance.tcp.22=22", "tsappliance.name=web")}, "web tcp/22 10.1.0.6:22|web https"},
		"with another project's of its name": {
			[]container.Summary{web, running("web", 6, "tsappliance.https=80", "com.docker.compose.project=other")}, "IdentityConflict: container/other/web|!10.1.0.6",
		},
	} {
		wantText(t, name, describe(new(translator).specOf(c.containers...)), c.want)
	}
	onHost := []netip.Prefix{netip.MustParsePrefix("10.2.0.1/24")}
	wantText(t, "from the host", describe(new(translator).translate(newVantage([]container.Summary{apart}, onHost, true))), "10.2.0.5:80\n")
	wantText(t, "from another machine", describe(new(translator).translate(newVantage([]container.Summary{apart}, onHost, false))), "NoSharedNetwork")
}

func TestAStoppedContainerKeepsItsName(t *testing.T) {
	web := running("web", 5, "tsappliance.https=true")
	stopped := web
	stopped.State, stopped.Ports, stopped.NetworkSettings = container.StateExited, nil, nil
	var translator translator
	if spec := translator.specOf(stopped); len(spec.Objects) > 0 || spec.Inventory.Held["container/home/web"] == "" {
		t.Errorf("one that has not run is not just held: %+v", spec)
	}
	translator.specOf(web)
	wantText(t, "one that has run", describe(translator.specOf(stopped)), "web https://web/|the container is not running|!10.1.0.5")
}

func TestAHostGoesWithItsName(t *testing.T) {
	git := running("git", 9, "tsappliance.https=80")
	for name, older := range map[string]container.Summary{
		"of the project":   running("x", 3, "tsappliance.https=80", "tsappliance.host=git.example.com"),
		"of another":       running("x", 3, "tsappliance.https=80", "tsappliance.host=git.example.com", "com.docker.compose.project=other"),
		"of the same name": running("git", 3, "tsappliance.https=80", "com.docker.compose.project=other"),
	} {
		translator := translator{Options: Options{Options: apps.Options{Domain: "example.com"}}}
		holders := exposure.Assigner{Placement: exposure.Placement{NodePerObject: true, MaxNodes: 10}}
		holders.Assign(new(Engine).specOf(git))
		wantText(t, name, describeFleet(holders.Assign(translator.specOf(git, older))), "git https://git.example.com/ 10.1.0.9:80|Conflict|!10.1.0.3")
	}
}
