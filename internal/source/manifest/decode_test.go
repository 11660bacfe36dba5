package manifest

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"tailscale.com/util/racebuild"
)

const saved = `apiVersion: v1
kind: Service
metadata:
  name: db
  annotations:
    tailscale.com/expose: "true"
    tailscale.com/tags: tag:a,tag:b
spec:
  clusterIP: 10.96.0.7
  ports:
    - {port: 53, protocol: UDP}
    - {port: 80, protocol: TCP}
`

func load(text string) string {
	spec, _ := Files([]string{"-"}, strings.NewReader(text), Options{Classes: DefaultClasses()}).Load()
	return describe(atHome(spec), planFor(atHome(spec), true))
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const asJSON = `{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "db", "resourceVersion": "7", "managedFields": [{"fieldsV1": {"f:x": {}}}],
"annotations": {"tailscale.com\/expose": "true", "tailscale.com/tags": "tag:a,tag:b"}},
"spec": {"clusterIP": "10.96.0.7", "ports": [{"port": 53, "protocol": "UDP"}, {"port": 80}]}, "status": {"loadBalancer": {}}}`
	utf16 := func(order unicode.Endianness, text string) string {
		text, _ = unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
		return text
	}
	with := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(saved) }
	const want = "node default-db [tag:a tag:b]\ntcp/80 -> 10.96.0.7:80 [serving]\nudp/53 -> 10.96.0.7:53 [serving]\n"
	for name, text := range map[string]string{
		"plain": saved, "BOM": "\ufeff" + saved, "CRLF": with("\n", "\r\n"), "UTF-16": utf16(unicode.BigEndian, saved),
		"helm template": "---\n# Source: a.yaml\n---\n# Source: b.yaml\n" + saved + "---\n",
		"anchors":       with("- {port: 53,", "- &dns {port: 53,", "{port: 80,", "{<<: *dns, port: 80,"),
		"YAML List":     "apiVersion: v1\nkind: List\nitems:\n- " + strings.ReplaceAll(saved, "\n", "\n  "),
		"JSON List":     utf16(unicode.LittleEndian, `{"apiVersion": "v1", "kind": "List", "items": [`+asJSON+`]}`),
		"keys":          with("apiVersion", "apiversion", "spec:", "Spec:", "clusterIP", `"clusterIp "`, "tailscale.com/expose", `" Tailscale.com/Expose"`),
		"values":        with(`"true"`, "True", "tag:a,tag:b", "|\n      Tag:a,\n      tag:b", "UDP", "udp", "name: db", `name: "db "`),
	} {
		if got := load(text); got != want {
			t.Errorf("%s gives:\n%s", name, got)
		}
	}
}

func TestMistakesGetAPlaceAValueAndACure(t *testing.T) {
	for _, c := range []struct{ old, new, want string }{
		{"clusterIP", "clustrIP", "spec.clustrIP: line 9: there is no such field; write clusterIP"},
		{"  ports:", "  ClusterIP: 10.96.0.8\n  ports:", "spec.clusterIP: line 10: the key is on line 9 already; keep one"},
		{"spec:", "    Tailscale.com/tags: tag:c\nspec:", "the annotation is given twice, so the object is not served; keep one"},
		{"port: 80", "port: 80000", "spec.ports[1]: 80000 is not a port; use a number from 1 to 65535"},
		{"    - {port: 53, protocol: UDP}\n    - {port: 80,", "    - {port: http,", `line 11: this field cannot hold "http"; write a whole number`},
		{"apiVersion: v1", "apiVersion: v1beta3", `apiVersion: line 1: the version "v1beta3" is not read; write it as v1`},
	} {
		if got := load(strings.Replace(saved, c.old, c.new, 1)); !strings.Contains(got, c.want) {
			t.Errorf("with %q, want %q in:\n%s", c.new, c.want, got)
		}
	}
}

// The race detector empties every sync.Pool, so only a run without it can count bytes.
func TestInputPastALimitIsRefusedAndAllocatesLittle(t *testing.T) {
	laughs, keys := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n", ""
	for i := 1; i < 12; i++ {
		laughs += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i, strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 9))
	}
	for i := range 2001 {
		keys += fmt.Sprintf("k%d: v\n", i)
	}
	for _, c := range []struct{ name, text, want string }{
		{"size", strings.Repeat("#\n", 9<<20), "limit of 16 MiB"},
		{"values", "[" + strings.Repeat("1,", 7<<20), "limit of 400000"},
		{"values among false separators", "[" + strings.Repeat(strings.Repeat("1,", 300_000)+"\n---x,", 4), "limit of 400000"},
		{"values on lines that end in NEL", strings.Repeat("-\u0085", 5<<20), "limit of 400000"},
		{"nesting", strings.Repeat("[", 200) + strings.Repeat("]", 200), "limit of 100"},
		{"deep nesting", strings.Repeat("[", 300_000), "limit of 100"},
		{"aliases", laughs, "limit of 1600000 values"},
		{"keys", keys, "limit of 2000"},
		{"objects", strings.Repeat("---\n{apiVersion: v1, kind: Secret}\n", maxObjects+1), "limit of 20000"},
		{"rules", "{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: a}, spec: {tls: [{hosts: [" + strings.Repeat("a.example.com,", 1000) +
			"]}], rules: [{http: {paths: [" + strings.Repeat("{},", 1000) + "]}}]}}", "limit of 10000"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		got := load(c.text)
		runtime.ReadMemStats(&after)
		if allocated := (after.TotalAlloc - before.TotalAlloc) >> 20; !strings.Contains(got, c.want) || allocated > 256 && !racebuild.On {
			t.Errorf("%s: allocated %d MiB in all; want at most 256, and %q in:\n%.300s", c.name, allocated, c.want, got)
		}
	}
}
