package manifest

import (
	"encoding/base64"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/rogpeppe/go-internal/txtar"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/source/manifest/tenancy"
)

var update = flag.Bool("update", false, "rewrite the plan and the status in each golden file")

// TestGolden reads manifests from each archive, and the plan and the status that they make.
// The archive's comment may begin with some of the words no-https, group, nodes, tagged, tls-cert and cluster.
// A file named settings has those of the namespaces.
func TestGolden(t *testing.T) {
	ca, err := pki.NewAuthority("test")
	must(t, err)
	cert, err := ca.Issue(time.Now().Add(time.Hour), "a.example.com")
	must(t, err)
	secrets := strings.NewReplacer("$CERT", base64.StdEncoding.EncodeToString(cert.CertPEM), "$KEY", base64.StdEncoding.EncodeToString(cert.KeyPEM))
	paths, err := filepath.Glob("testdata/*.txtar")
	if err != nil || len(paths) == 0 {
		t.Fatalf("no golden files: %v", err)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			archive, err := txtar.ParseFile(path)
			must(t, err)
			want := string(txtar.Format(archive))
			archive.Files = slices.DeleteFunc(archive.Files, func(f txtar.File) bool { return f.Name == "plan" || f.Name == "status" })
			var objects []*Object
			opts, https := goldenOptions(string(archive.Comment))
			for _, f := range archive.Files {
				if f.Name == "settings" {
					opts.Settings, err = tenancy.Parse(f.Data)
					must(t, err)
					continue
				}
				if strings.HasPrefix(string(archive.Comment), "cluster") {
					f.Name = "" // as from an API server
				}
				decoded, err := Decode(f.Name, []byte(secrets.Replace(string(f.Data))))
				must(t, err)
				objects = append(objects, decoded...)
			}
			archive.Files = append(archive.Files, results(objects, opts, https)...)
			if got := txtar.Format(archive); *update {
				must(t, os.WriteFile(path, got, 0o644))
			} else if diff := cmp.Diff(want, string(got)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func goldenOptions(comment string) (opts Options, https bool) {
	opts, https = Options{Classes: DefaultClasses(), Now: time.Now()}, true
	for word := range strings.FieldsSeq(comment) {
		switch strings.TrimRight(word, ":,.") {
		case "no-https":
			https = false
		case "group":
			opts.ProxyGroup = "edge"
		case "nodes":
			opts.NodePerObject, opts.MaxNodes = true, 10
		case "tagged":
			opts.Tags = []string{"tag:web"}
		case "tls-cert":
			opts.HasCertificateFiles = true
		case "cluster":
			opts.InCluster, opts.Egress.Namespace, opts.Gateways.ClassesUnread = true, "edge", true
		default:
			return opts, https
		}
	}
	return opts, https
}

func results(objects []*Object, opts Options, https bool) []txtar.File {
	spec, result := Translate(objects, opts)
	if opts.HasCertificateFiles {
		spec.Supplied = []exposure.Supplied{
			{Pair: exposure.KeyPair{Cert: "own"}, Names: []string{"*.example.com"}},
			{Pair: exposure.KeyPair{Cert: "node"}, Names: []string{"tv.tail.ts.net"}},
		}
	}
	fleet := opts.Assign(spec)
	report := exposure.FleetReport{Nodes: map[string]exposure.Report{exposure.Home: {Plan: new(exposure.Plan)}}}
	var plans, statuses strings.Builder
	for node := range fleet.Running {
		plan := planFor(fleet.SpecOf(node), https)
		plans.WriteString(describe(fleet.SpecOf(node), plan))
		report.Nodes[node.ID] = exposure.Report{Plan: plan, Objects: node.Objects, Problems: plan.Problems}
	}
	for _, p := range fleet.Shared.Problems {
		fmt.Fprintln(&plans, "no node:", p)
	}
	home := report.Nodes[exposure.Home]
	home.Problems = append(home.Problems, fleet.Shared.Problems...)
	report.Nodes[exposure.Home] = home

	outcomes := report.Outcomes()
	for _, s := range result.Subjects {
		if outcome := outcomes[s.StandsAs()]; s.Exposed || s.IsShared() {
			standing := s.Standing(report.Nodes[outcome.Node].Plan, outcome, fleet.Addresses[s.StandsAs()])
			fmt.Fprintf(&statuses, "%s\n", strings.ReplaceAll(s.String()+": "+describeStatus(s.Desired(standing)), " \n", "\n"))
		}
	}
	return []txtar.File{{Name: "plan", Data: []byte(plans.String())}, {Name: "status", Data: []byte(statuses.String())}}
}

// describeStatus leaves out the conditions' messages, which repeat the plan's Problems.
func describeStatus(s *Status) string {
	var parts []string
	for _, entry := range ptr.Deref(s.LoadBalancer, LoadBalancer{}).Ingress {
		parts = append(parts, entry.Hostname, entry.IP)
		for _, port := range entry.Ports {
			parts = append(parts, fmt.Sprint("port=", port.Port))
		}
	}
	parts = append(parts, s.Hostname, s.DNAT, s.SubnetRoutes)
	parts = append(parts, s.TailnetIPs...)
	if ptr.Deref(s.IsExitNode, false) {
		parts = append(parts, "exit-node")
	}
	for _, addr := range s.Addresses {
		parts = append(parts, addr.Value)
	}
	parts = append(parts, describeConditions(s.Conditions))
	text := strings.Join(strings.Fields(strings.Join(parts, " ")), " ")
	for _, l := range s.Listeners {
		text += fmt.Sprintf("\n  listener %s: routes=%d %s", l.Name, l.AttachedRoutes, describeConditions(l.Conditions))
	}
	for _, p := range s.Parents {
		text += fmt.Sprintf("\n  parent %s: %s", p.ParentRef.Name, describeConditions(p.Conditions))
	}
	if text == "" {
		return "no address"
	}
	return text
}

func describeConditions(conditions []metav1.Condition) string {
	var parts []string
	for _, c := range conditions {
		part := c.Type + "=" + string(c.Status)
		if c.Reason != c.Type {
			part += "(" + c.Reason + ")"
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, " ")
}
