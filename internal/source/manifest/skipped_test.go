package manifest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const live = `apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web}
spec: {ingressClassName: tailscale, defaultBackend: {service: {name: web, port: {number: 80}}}}
---
apiVersion: v1
kind: Service
metadata: {name: db, annotations: {tailscale.com/expose: "true"}}
spec: {ports: [{port: 5432}]}
---
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Service, metadata: {name: dns}, spec: {loadBalancerClass: tsappliance, ports: [{port: 53}]}}
- {apiVersion: tsappliance.io/v1alpha1, kind: Connector, metadata: {name: exit}, spec: {exitNode: true}}
`

// typos are edits of live, and what is said of each.
var typos = []struct{ old, new, want string }{
	{"kind: Ingress", "kind: Ingres", `ingress/default/web: kind: line 2: there is no kind "Ingres"`},
	{"kind: Ingress", "kind: Ing", `there is no kind "Ing"`},
	{"kind: Service", "kind: Services", `there is no kind "Services"`},
	{"kind: Service", "kind: svc", `there is no kind "svc"`},
	{"kind: Connector", "kind: Conector", `there is no kind "Conector"`},
	{"kind: List", "kind: Lsit", "this looks like a List"},
	{"items:", "item:", "this looks like a List"},
	{"networking.k8s.io/v1", "networking.k8s.oi/v1", `the version "networking.k8s.oi/v1" is not read`},
	{"networking.k8s.io/v1", "networking.io/v1", `the version "networking.io/v1" is not read`},
	{"apiVersion: v1", "apiVersion: apps/v1", `the version "apps/v1" is not read`},
	{"tsappliance.io/v1alpha1", "tsappliance.com/v1alpha1", `the version "tsappliance.com/v1alpha1" is not read`},
	{"Name: tailscale", "Name: tailscael", `spec.ingressClassName: its class is "tailscael"`},
	{"Class: tsappliance", "Class: ts-appliance", `spec.loadBalancerClass: its class is "ts-appliance"`},
	{"loadBalancerClass", "loadBalancerClas", "spec.loadBalancerClas: line 14: there is no such field"},
	{"tailscale.com/expose", "tailscale.com/expos", "[tailscale.com/expos]: there is no such annotation"},
	{"tailscale.com/expose", "tailscale.io/expose", "[tailscale.io/expose]: there is no such annotation"},
	{"tailscale.com/expose", "tsappliance.io/expose", "[tsappliance.io/expose]: there is no such annotation"},
	{"annotations", "labels", "this is a label"},
	{"annotations", "anotations", "metadata.anotations: line 8: there is no such field"},
}

func TestATypoIsAProblem(t *testing.T) {
	if got := load(live); strings.Contains(got, "; ") {
		t.Fatalf("there are Problems with no typo:\n%s", got)
	}
	for _, c := range typos {
		got := load(strings.Replace(live, c.old, c.new, 1))
		if !strings.Contains(got, "\nInvalidManifest: ") || !strings.Contains(got, c.want) {
			t.Errorf("with %q, want %q in:\n%s", c.new, c.want, got)
		}
	}
}

func TestATypoInAReloadDropsNothing(t *testing.T) {
	path := filepath.Join(t.TempDir(), "app.yaml")
	specs := make(chan exposure.Spec, len(typos)+1)
	write := func(text string) {
		must(t, os.WriteFile(path+".new", []byte(text), 0o600))
		must(t, os.Rename(path+".new", path))
	}
	next := func() exposure.Spec {
		select {
		case spec := <-specs:
			return spec
		case <-time.After(time.Minute):
			t.Fatal("no Spec was published")
			return exposure.Spec{}
		}
	}
	write(live)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() {
		done <- Files([]string{path}, nil, Options{Classes: DefaultClasses()}).Watch(ctx, func(s exposure.Spec) { specs <- atHome(s) })
	}()
	defer func() {
		cancel()
		must(t, <-done)
	}()
	served := func(spec exposure.Spec) string { return fmt.Sprint(planFor(spec, true).Exposures()) }
	want := served(next())
	for _, c := range typos {
		write(strings.Replace(live, c.old, c.new, 1))
		spec := next()
		problems := fmt.Sprint(spec.Problems)
		if served(spec) != want || !strings.Contains(problems, "ReloadFailed") || !strings.Contains(problems, c.want) {
			t.Errorf("with %q, it serves %s, with %s", c.new, served(spec), problems)
		}
	}
}

func TestWhatIsSkippedIsNamedIfItMayBeOurs(t *testing.T) {
	object := func(version, kind, annotations, spec string) string {
		return fmt.Sprintf("{apiVersion: %s, kind: %s, metadata: {name: x, annotations: {%s}}, spec: {%s}}", version, kind, annotations, spec)
	}
	const fault, warning, silence = "Skipped: ", "warning Skipped: ", ""
	for _, c := range []struct{ text, level, want string }{
		{object("tailscale.com/v1alpha1", "ProxyGroup", "", "type: kube-apiserver"), fault, `the kind "ProxyGroup"`},
		{object("tailscale.com/v1alpha1", "ProxyGroup", "", "type: ingress"), warning, "--proxy-group"},
		{object("tailscale.com/v1alpha1", "DNSConfig", "", ""), fault, "not supported"},
		{object("gateway.networking.x-k8s.io/v1alpha1", "XMesh", "tailscale.com/expose: 'true'", ""), fault, "its kind is not served"},
		{object("apps/v1", "Deployment", "tailscale.com/expose: true", ""), fault, "its kind is not served"},
		{object("v1", "Service", "tailscale.com/tailnet-fqdn: db.tail.ts.net", ""), "warning PortsGuessed: ", "only TCP 80 and 443"},
		{object("networking.k8s.io/v1", "Ingress", "", "ingressClassName: nginx"), warning, `its class is "nginx"`},
		{object("networking.k8s.io/v1", "Ingress", "kubernetes.io/ingress.class: tailscale2", ""), warning, `ingress.class]: its class is "tailscale2"`},
		{object("v1", "Service", "tailscale.com/hostname: x", ""), warning, "does not ask to be exposed"},
		{object("v1", "Service", "tailscale.com/proxy-group: edge", ""), warning, `its proxy group is "edge"`},
		{object("networking.k8s.io/v1", "Ingress", "tailscal.com/http-endpoint: enabled", "defaultBackend: {service: {name: x, port: {number: 80}}}"),
			"warning AnnotationIgnored: ", "write tailscale.com/http-endpoint"},
		{object("v1", "Service", "tailscale.com/expose: false, tailscale.com/hostname: x", ""), silence, ""},
		{object("v1", "Service", "", "type: LoadBalancer, fieldOfTheFuture: 1"), silence, ""},
		{object("v1", "ServiceAccount", "", ""), silence, ""},
		{object("networking.k8s.io/v1", "IngressClass", "", "controller: tailscale.com/ts-ingress"), silence, ""},
		{object("networking.k8s.io/v1", "NetworkPolicy", "", "ingress: []"), silence, ""},
		{object("serving.knative.dev/v1", "Service", "", ""), silence, ""},
	} {
		got := load(live + "---\n" + c.text)
		if c.level == silence && got != load(live) || !strings.Contains(got, "\n"+c.level) || !strings.Contains(got, c.want) {
			t.Errorf("%s: want %q and %q in:\n%s", c.text, c.level, c.want, got)
		}
	}
}

func TestInAClusterOnlySlipsAreNamed(t *testing.T) {
	for class, want := range map[string]int{"tailscal": 1, "tailscale-b": 0, "nginx": 0, "tailscale": 0} {
		objects, err := Decode("", []byte(strings.Replace(live, "Name: tailscale", "Name: "+class, 1)))
		must(t, err)
		spec, _ := translateHome(objects, Options{Classes: DefaultClasses(), InCluster: true})
		if got := strings.Count(fmt.Sprint(spec.Problems), "Skipped: "); got != want {
			t.Errorf("the class %s gives %v", class, spec.Problems)
		}
	}
}
