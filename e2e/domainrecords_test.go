//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"tailscale.com/tailcfg"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

func waitValues(t *testing.T, d *lab.Domain, name, kind string, want ...string) {
	t.Helper()
	lab.WaitFor(t, kind+" of "+name, func() error {
		if got := d.Values(t, name, kind); !slices.Equal(got, want) {
			return fmt.Errorf("it is %v, want %v", got, want)
		}
		return nil
	})
}

func TestDomainRecordsFollowTheApps(t *testing.T) {
	s, d := newDomainSite(t, longLife)
	const anyHost, foreign, nasHost, blogHost = "192.0.2.1", "192.0.2.2", "nas." + lab.DomainName, "blog." + lab.DomainName
	lab.Must(t, "add a wildcard", d.Add("*."+lab.DomainName+". A "+anyHost))
	lab.Must(t, "add a record", d.Add(nasHost+". A "+foreign))
	s.write(t, domainApp("shop"), domainApp("blog"), domainApp("nas"))
	a := s.startNodes(t, "--dns-records")
	nodes := a.WaitNodes(t, "shop", "blog", "nas")
	waitValues(t, d, shopHost, "A", nodes["shop"].String())
	waitValues(t, d, blogHost, "A", nodes["blog"].String())
	lab.WaitFor(t, "a reply", func() error { return s.client.Ping(nodes["shop"], 56, time.Second) })
	s.browserAt(t, nodes["shop"], http1).waitGet(t, shopURL, http.StatusOK)
	if got := d.Values(t, shopHost, "AAAA"); len(got) != 1 {
		t.Errorf("the AAAA records are %v", got)
	}
	if conflict := a.WaitProblem(t, exposure.RecordConflict); conflict.Object != "ingress/default/nas" {
		t.Errorf("the problem is %v", conflict)
	}

	// A stop removes nothing, and nor does a start with a file that has a fault.
	a.Stop(t)
	s.write(t, ingress{name: "store", annotations: "tailscale.com/hostname: store", host: shopHost, paths: []string{"/"}}.yaml())
	s.pod.WriteFile(t, manifestDir+"/broken.yaml", "{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: x}, spec: 7}\n")
	a = s.startNodes(t, "--dns-records")
	store := a.WaitNodes(t, "store")["store"]
	waitValues(t, d, shopHost, "A", store.String())
	waitValues(t, d, blogHost, "A", nodes["blog"].String())

	lab.Must(t, "remove the broken file", os.Remove(s.pod.Path(manifestDir+"/broken.yaml")))
	waitValues(t, d, blogHost, "A", anyHost)
	waitValues(t, d, "_tsappliance."+blogHost, "TXT")
	waitValues(t, d, nasHost, "A", foreign)
	lab.Must(t, "order once", checkOrders(d.Pebble, 1))

	// A cleanup that the provider refuses can be repeated.
	a.Stop(t)
	cleanup, variables := append([]string{"cleanup", "--dns-records"}, s.pod.Flags...), s.pod.Env
	s.pod.Env = append(slices.Clip(variables), "RFC2136_TSIG_SECRET=d3Jvbmc=")
	s.pod.Exec(t, "tsappliance", cleanup...).WantExit(t, 1)
	waitValues(t, d, shopHost, "A", store.String())
	s.pod.Env = variables
	s.pod.Exec(t, "tsappliance", cleanup...).WantExit(t, 0)
	waitValues(t, d, shopHost, "A", anyHost)
	waitValues(t, d, "_tsappliance."+shopHost, "TXT")
	waitValues(t, d, nasHost, "A", foreign)
}

func TestHeadscaleReadsTheExtraRecords(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	const foreign = `[{"name": "nas.example.test", "type": "A", "value": "192.0.2.2"}]`
	lab.Must(t, "write the records", os.WriteFile(filepath.Join(dir, "records.json"), []byte(foreign), 0o644))
	lab.Must(t, "give the directory away", os.Chown(dir, lab.Nobody, lab.Nobody))
	h := lab.NewHeadscaleWithRecords(t, `{"tagOwners": {"tag:app": []}, "acls": [{"action": "accept", "src": ["*"], "dst": ["*:*"]}]}`, dir)
	client, pod := h.Client(t, "tag:app"), h.Pod(t, "tag:app")
	h.Lab().Domain(t, longLife).Serve(t, pod)
	pod.Install(t, dir, "/records")
	waitRecords := func(want map[string]netip.Addr) {
		t.Helper()
		lab.WaitFor(t, "the client to have the records", func() error {
			var view struct{ DNS tailcfg.DNSConfig }
			p := client.Tailscale(t, "debug", "netmap")
			p.WantExit(t, 0)
			lab.Must(t, "decode the network map", json.Unmarshal([]byte(p.Stdout.String()), &view))
			got := map[string]netip.Addr{}
			for _, r := range view.DNS.ExtraRecords {
				if r.Type == "A" {
					got[r.Name] = netip.MustParseAddr(r.Value)
				}
			}
			if fmt.Sprint(got) != fmt.Sprint(want) {
				return fmt.Errorf("it has %v, want %v", got, want)
			}
			return nil
		})
	}
	for _, name := range []string{"first", "second"} {
		a := pod.Run(t, "--hostname", name, "--http", "80=http://127.0.0.1:8080", "--extra-records", "/records/records.json")
		waitRecords(map[string]netip.Addr{"nas.example.test": netip.MustParseAddr("192.0.2.2"), name + "." + lab.DomainName: a.Node4})
		a.Stop(t)
	}
}
