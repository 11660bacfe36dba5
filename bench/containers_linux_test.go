package bench

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/box"
	"github.com/tsappliance/tsappliance/internal/testing/guide"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

const labelledContainers = 20

// BenchmarkContainers starts labelled containers one by one under podman, on headscale and with a domain.
// A stock client looks up each new name and calls it over HTTPS.
func BenchmarkContainers(b *testing.B) {
	if !matches(*onlyRows, "containers") {
		b.Skip("-rows does not match containers")
	}
	docsSection := findSection(b, "containers")
	var megabytes, waits []float64
	for round := range roundsOr(3) {
		b.Run(fmt.Sprint("round", round+1), func(b *testing.B) {
			h := startContainerHost(b)
			h.add(b, "first") // it waits for the certificate too
			for i := 1; i < labelledContainers; i++ {
				waits = append(waits, h.add(b, fmt.Sprint("app", i)).Seconds())
			}
			megabytes = append(megabytes, h.idleMemory(b))
		})
	}
	if len(megabytes) == 0 {
		return
	}
	out := newTable("Containers", "Resident, MB", "A new one answers, s")
	out.add(fmt.Sprint(labelledContainers), withRange(megabytes), withRange(waits))
	docsSection.publish(b, out.String())
	var goals targets
	goals.atMost("Memory", median(megabytes), 100, " MB")
	goals.atMost("A new container, the median", median(waits), 2, " s")
	goals.atMost("A new container, the slowest", slices.Max(waits), 2, " s")
	goals.print()
}

// containerHost runs the appliance in a container, beside those that it serves.
type containerHost struct {
	box    *box.Box
	client *http.Client
}

func startContainerHost(b *testing.B) containerHost {
	const image = "localhost/tsappliance:bench"
	sandbox := box.New(b)
	guide.Reader{Box: sandbox, Root: ".."}.BuildApp(b)
	sandbox.ImportProgram(b, filepath.Join(lab.Product(b), "tsappliance"), image, "0")
	home := sandbox.StartHome(b, appsApart)
	sandbox.ServeDockerAPI(b)
	args := []string{
		"run", "--detach", "--name=tsappliance", "--cap-drop=ALL", "--dns=" + home.Domain.Addr.String(), "--volume=state:/state",
		"--volume=" + box.EngineSocket + ":/var/run/docker.sock", "--volume=" + box.RecordsDir + ":/records", "--volume=" + home.TrustFile + ":/pebble.pem",
	}
	for _, variable := range append(home.Domain.ProviderEnv(), "LEGO_CA_CERTIFICATES=/pebble.pem", "TS_DISABLE_PORTMAPPER=true", "TS_AUTHKEY="+home.AuthKey(b, "tag:app")) {
		args = append(args, "--env="+variable)
	}
	sandbox.Run(b, "podman", append(args, image, "run", "--docker", "--state-dir=/state", "--control-url="+home.URL,
		"--domain="+lab.DomainName, "--acme-directory="+home.Domain.Directory(), "--extra-records=/records/records.json")...)
	return containerHost{sandbox, clientOf(home)}
}

// clientOf asks the box's MagicDNS for each request.
func clientOf(home *box.Home) *http.Client {
	resolver := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return home.DialContext(ctx, network, box.MagicDNS+":53")
	}}
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		host, port, _ := net.SplitHostPort(address) // the transport made it
		addrs, err := resolver.LookupNetIP(ctx, "ip4", host+".")
		if err != nil {
			return nil, err
		}
		return home.DialContext(ctx, network, net.JoinHostPort(addrs[0].Unmap().String(), port))
	}
	return &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: home.Domain.Roots}}}
}

// add starts a container, and returns the time from its start, as podman has it, to its first answer.
func (h containerHost) add(b *testing.B, name string) time.Duration {
	h.box.Run(b, "podman", "run", "--detach", "--name="+name, "--label=tsappliance.https=5678", guide.AppImage, "-text="+name)
	answered := h.firstAnswer(b, name)
	var started int64
	_, err := fmt.Sscan(h.box.Run(b, "podman", "inspect", "--format={{.State.StartedAt.UnixNano}}", name), &started)
	lab.Must(b, "read the container's start", err)
	return answered.Sub(time.Unix(0, started))
}

// firstAnswer sends a request every 50 ms, without waiting for those before.
func (h containerHost) firstAnswer(b *testing.B, name string) time.Time {
	var askers sync.WaitGroup
	defer askers.Wait()
	ctx, cancel := context.WithTimeout(b.Context(), time.Minute)
	defer cancel()
	answered := make(chan time.Time)
	for tick := time.Tick(50 * time.Millisecond); ; {
		askers.Go(func() {
			if h.answers(ctx, name) {
				select {
				case answered <- time.Now():
				case <-ctx.Done():
				}
			}
		})
		select {
		case at := <-answered:
			return at
		case <-ctx.Done():
			b.Fatalf("%s does not answer", name)
		case <-tick:
		}
	}
}

func (h containerHost) answers(ctx context.Context, name string) bool {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+name+"."+lab.DomainName, nil)
	if err != nil {
		return false
	}
	response, err := h.client.Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return err == nil && string(body) == name+"\n"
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
	b.Logf("the most that was ever resident is %s MB", number(procField(b, status, "VmHWM:")*1024/1e6))
	return megabytes
}
