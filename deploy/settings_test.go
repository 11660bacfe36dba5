package deploy

import (
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/tsappliance/tsappliance/internal/source/manifest/tenancy"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// rightsOfShop reads the rendered file as the pod does.
func rightsOfShop(t *testing.T, values string) tenancy.Rights {
	t.Helper()
	out, err := helm(t, values, "template", "edge", "./chart", "--show-only=templates/settings.yaml")
	lab.Must(t, "helm template", err)
	var configMap struct{ Data map[string]string }
	lab.Must(t, "parse the ConfigMap", yaml.Unmarshal(out, &configMap))
	settings, err := tenancy.Parse([]byte(configMap.Data["settings.json"]))
	lab.Must(t, "parse the settings", err)
	rights, _ := settings.For("shop", func() (map[string]string, bool) { return map[string]string{"open": "true"}, true })
	return rights
}

func TestTagsLimitTheNodesOfObjects(t *testing.T) {
	const values = "watch: [ingress]\nnodePerObject: true\ntags: [tag:apps]\n"
	rights := rightsOfShop(t, values)
	if rights.Tags([]string{"tag:prod"}) == nil || rights.Tags([]string{"tag:apps"}) != nil {
		t.Error("the chart's tags are not the only ones that an object may ask for")
	}
	rights = rightsOfShop(t, values+`namespaceSettings: [{labels: {open: true}, tags: ["tag:${namespace}"], hosts: ["*.${namespace}.example"]}]`)
	if rights.Tags([]string{"tag:shop"}) != nil || rights.Host("a.shop.example") != nil || rights.Host("a.example") == nil {
		t.Error("namespaceSettings does not come first")
	}
}

func TestNamespaceSettingsReachThePod(t *testing.T) {
	var checksums []string
	for settings, readsNamespaces := range map[string]bool{
		"[{namespaces: [shop], funnel: false}]":   false,
		"[{labels: {team: shop}, funnel: false}]": true,
	} {
		objects := render(t, "tsappliance", "watch: [ingress]\nnamespaceSettings: "+settings)
		workload := objects["StatefulSet/tsappliance"]
		for _, want := range []string{
			"containers.args=--namespace-settings=/etc/tsappliance/namespaces/settings.json",
			"containers.volumeMounts.mountPath=/etc/tsappliance/namespaces",
			"volumes.configMap.name=" + objects["ConfigMap/tsappliance-namespaces"].Metadata.Name,
		} {
			if !slices.Contains(workload.pod(), want) {
				t.Errorf("%s: the pod lacks %s", settings, want)
			}
		}
		checksums = append(checksums, workload.Spec.Template.Metadata.Annotations["checksum/namespace-settings"])
		if rules := objects["ClusterRole/shop:tsappliance"].rules(); strings.Contains(strings.Join(rules, "\n"), "[namespaces]") != readsNamespaces {
			t.Errorf("%s: the ClusterRole has %q", settings, rules)
		}
	}
	if checksums[0] == checksums[1] {
		t.Error("a change of the value does not replace the pod")
	}
}

// A pod exits on a file with a mistake, so the upgrade must fail first.
func TestMistakesInNamespaceSettingsFailTheUpgrade(t *testing.T) {
	for _, entry := range []string{
		"{namespaces: [shop], funel: false}", "{funnel: false, egress: false}", "{namespaces: [shop]}", "{namespaces: [shop], tags: [prod]}",
		"{namespaces: [shop], hosts: [shop]}", "{namespaces: [shop], names: [shop.example]}",
	} {
		_, err := helm(t, "watch: [ingress]\nnamespaceSettings: ["+entry+"]", "template", "edge", "./chart")
		if err == nil || !strings.Contains(err.Error(), "namespaceSettings") {
			t.Errorf("%s: got %v", entry, err)
		}
	}
}
