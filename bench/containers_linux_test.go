package bench

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/guide"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const labelledContainers = 20

// control is a row of BenchmarkContainers.
type control struct {
	id, title string
	// suffix is that of the names which the client looks up.
	suffix string
	start  func(*testing.B, *box.Box) (home *box.Home, key string)
}

func (c control) rowID() string { return c.id }

var controls = []control{
	{"containers-headscale", "headscale", lab.DomainName, headscaleWith()},
	{"containers-tuned", "headscale, tuned", lab.DomainName, headscaleWith("HEADSCALE_TUNING_NODE_STORE_BATCH_TIMEOUT=50ms")},
	{"containers-hosted", "The stand-in for hosted control", "dev.ts.net", func(b *testing.B, sandbox *box.Box) (*box.Home, string) {
		return sandbox.StartHostedHome(b), "tskey-auth-bench"
	}},
}

func headscaleWith(settings ...string) func(*testing.B, *box.Box) (*box.Home, string) {
	return func(b *testing.B, sandbox *box.Box) (*box.Home, string) {
		home := sandbox.StartHome(b, appsApart, settings...)
		return home, home.AuthKey(b, "tag:app")
	}
}

// BenchmarkContainers starts labelled containers one by one under podman, with a domain.
// A stock client looks up each new name and calls it over HTTPS.
func BenchmarkContainers(b *testing.B) {
	rows := chosenRows(b, controls)
	var docsSection *section
	if len(rows) == len(controls) {
		docsSection = findSection(b, "containers")
	}
	out := newTable(fmt.Sprint(labelledContainers, " containers"), "Resident, MB", "Ready, s", "First answer, s")
	var goals targets
	for _, c := range rows {
		var megabytes, readies, waits []float64
		for round := range roundsOr(3) {
			b.Run(fmt.Sprint(c.id, "/round", round+1), func(b *testing.B) {
				h := startContainerHost(b, c)
				h.add(b, "first") // it waits for the certificate too
				for i := 1; i < labelledContainers; i++ {
					ready, answered := h.add(b, fmt.Sprint("app", i))
					readies = append(readies, ready.Seconds())
					waits = append(waits, answered.Seconds())
				}
				megabytes = append(megabytes, h.idleMemory(b))
			})
		}
		out.add(c.title, withRange(megabytes), withRange(readies), withRange(waits))
		goals.atMost(c.title+": memory", median(megabytes), 100, " MB")
		goals.atMost(c.title+": the slowest new container", percentile(waits, 100), 2, " s")
	}
	docsSection.publish(b, out.String())
	goals.print()
}

// containerHost runs the appliance in a container, beside those that it serves.
type containerHost struct {
	box    *box.Box
	client *http.Client
}

func startContainerHost(b *testing.B, c control) containerHost {
	const image = "localhost/tsappliance:bench"
	sandbox := box.New(b)
	guide.Reader{Box: sandbox, Root: ".."}.BuildApp(b)
	sandbox.ImportProgram(b, filepath.Join(lab.Product(b), "tsappliance"), image, "0")
	home, key := c.start(b, sandbox)
	sandbox.ServeDockerAPI(b)
	args := []string{
		"run", "--detach", "--name=tsappliance", "--cap-drop=ALL", "--dns=" + home.Domain.Addr.String(), "--volume=state:/state",
		"--volume=" + box.EngineSocket + ":/var/run/docker.sock", "--volume=" + box.RecordsDir + ":/records", "--volume=" + home.TrustFile + ":/pebble.pem",
	}
	for _, variable := range append(home.Domain.ProviderEnv(), "LEGO_CA_CERTIFICATES=/pebble.pem", "TS_DISABLE_PORTMAPPER=true", "TS_AUTHKEY="+key) {
		args = append(args, "--env="+variable)
	}
	sandbox.Run(b, "podman", append(args, image, "run", "--docker", "--state-dir=/state", "--control-url="+home.URL,
		"--domain="+lab.DomainName, "--acme-directory="+home.Domain.Directory(), "--extra-records=/records/records.json")...)
	return containerHost{sandbox, clientOf(home, c.suffix)}
}

// clientOf asks the box's MagicDNS for each request, with suffix in place of the domain.
func clientOf(home *box.Home, suffix string) *http.Client {
	resolver := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return home.DialContext(ctx, network, box.MagicDNS+":53")
	}}
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, 200*time.Millisecond) // the kernel would repeat a lost SYN only after a second
		defer cancel()
		host, port, _ := net.SplitHostPort(address) // the transport made it
		addrs, err := resolver.LookupNetIP(ctx, "ip4", strings.TrimSuffix(host, lab.DomainName)+suffix+".")
		if err != nil {
			return nil, err
		}
		return home.DialContext(ctx, network, net.JoinHostPort(addrs[0].Unmap().String(), port))
	}
	transport := &http.Transport{DialContext: dial, DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: home.Domain.Roots}}
	return &http.Client{Transport: transport, Timeout: lab.Patience}
}

// add starts a container, and returns the times from its start, as podman has it, until its node was ready and until it answered.
func (h containerHost) add(b *testing.B, name string) (ready, answered time.Duration) {
	h.box.Run(b, "podman", "run", "--detach", "--name="+name, "--label=tsappliance.https=5678", guide.AppImage, "-text="+name)
	answeredAt := h.firstAnswer(b, name)
	var started int64
	_, err := fmt.Sscan(h.box.Run(b, "podman", "inspect", "--format={{.State.StartedAt.UnixNano}}", name), &started)
	lab.Must(b, "read the container's start", err)
	return h.readyAt(b, name).Sub(time.Unix(0, started)), answeredAt.Sub(time.Unix(0, started))
}

// readyAt reads the appliance's log.
func (h containerHost) readyAt(b *testing.B, name string) (at time.Time) {
	lab.WaitFor(b, name+" to be logged as ready", func() error {
		log, err := h.box.Command("podman", "logs", "tsappliance").CombinedOutput()
		for line := range bytes.Lines(log) {
			var entry struct {
				Time    time.Time `json:"ts"`
				Message string    `json:"msg"`
				FQDN    string    `json:"fqdn"`
			}
			if json.Unmarshal(line, &entry) == nil && entry.Message == "ready" && strings.HasPrefix(entry.FQDN, name+".") {
				at = entry.Time
				return nil
			}
		}
		return errors.Join(err, errors.New("there is no such line"))
	})
	return at
}

// firstAnswer calls until it has one, with pauses of at most 100 ms.
func (h containerHost) firstAnswer(b *testing.B, name string) time.Time {
	request, err := http.NewRequestWithContext(b.Context(), http.MethodGet, "https://"+name+"."+lab.DomainName, nil)
	lab.Must(b, "make the request", err)
	lab.WaitWithin(b, time.Minute, name+" to answer", func() error {
		response, err := h.client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err == nil && string(body) != name+"\n" {
			return fmt.Errorf("it answers %q", body)
		}
		return err
	})
	return time.Now()
}

// idleMemory is taken as in BenchmarkNodes.
func (h containerHost) idleMemory(b *testing.B) (megabytes float64) {
	const settle, watch = 20 * time.Second, time.Minute
	status := h.box.Path("/proc/" + h.box.Run(b, "podman", "inspect", "--format={{.State.Pid}}", "tsappliance") + "/status")
	time.Sleep(settle)
	for range watch / time.Second {
		time.Sleep(time.Second)
		megabytes = max(megabytes, procField(b, status, "VmRSS:")*1024/1e6)
	}
	b.Logf("%s MB are the program's own file", number(procField(b, status, "RssFile:")*1024/1e6))
	return megabytes
}
