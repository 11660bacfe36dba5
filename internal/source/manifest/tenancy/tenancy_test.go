package tenancy

import (
	"strings"
	"testing"
)

func TestMistakesHaveALineAndACure(t *testing.T) {
	const start = "- namespaces: [a]\n  egress: true\n- namespaces: [b]\n  "
	for text, want := range map[string]string{
		"":                                   "the file is empty; write []",
		"# nothing":                          "the file is empty",
		"namespaces: [a]":                    "line 1: this is not a list",
		"- shop":                             "line 1: this entry is not a mapping",
		"- funnel: false":                    "line 1: namespaces: the entry chooses no namespace",
		"- namespaces: [a]\n- tags: []":      "line 1: namespaces: the entry has no setting",
		start + "funel: false":               "line 4: funel: there is no such field; write funnel",
		start + "status: false":              "line 4: status: there is no such field",
		start + "funnel: no":                 "line 4: funnel: this field cannot hold a YAML string; write true or false",
		start + "tags:":                      "line 4: tags: it has no value",
		start + "labels: {team: }":           "line 4: team: it has no value",
		start + "labels: {}":                 "line 4: labels: there is no label",
		start + "tags: tag:a":                "line 4: tags: this field cannot hold a YAML string; write a list",
		start + "namespaces: [c]":            "line 4: namespaces: the key is on line 3 already",
		start + "maxApps: -1":                "line 4: maxApps: -1 is below zero",
		start + "hosts: [shop]":              `line 4: hosts[0]: "shop" is a name on the tailnet; put its first label under names`,
		start + "hosts: [a.*.example]":       `line 4: hosts[0]: "a.*.example" is not a host`,
		start + "names: ['${ns}-*']":         `line 4: names[0]: "${ns}-*" is not a name`,
		start + "vips: [100.64.0.1/24]":      "line 4: vips[0]:",
		start + "tags:\n  - tag:a\n  - prod": `line 6: tags[1]: "prod" is not a tag; write one such as`,
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestEachSettingComesFromTheFirstEntryThatHasIt(t *testing.T) {
	settings, err := Parse([]byte(`
- {namespaces: [shop], funnel: true, egress: true}
- {labels: {open: true}, egress: true}
- {Namespaces: [" * "], funnel: false, egress: false, names: ["${namespace}-*"], hosts: ["*.${namespace}.Example.com."]}`))
	if err != nil {
		t.Fatal(err)
	}
	unknown := func() (map[string]string, bool) { return nil, false }
	shop, ok := settings.For("shop", unknown)
	if !ok || shop.Funnel() != nil {
		t.Errorf("shop needs no labels and may publish; got %t, %v", ok, shop.Funnel())
	}
	for host, allowed := range map[string]bool{
		"shop-a": true, "shop-a.tail.ts.net": true, "a.b.shop.example.com": true, "*.shop.example.com": true,
		"blog-a": false, "blog-a.tail.ts.net": false, "*.tail.ts.net": false, "shop.example.com": false, "*.example.com": false, "ashop.example.com": false,
	} {
		if err := shop.Host(host); (err == nil) != allowed {
			t.Errorf("%s: got %v", host, err)
		}
	}
	if _, ok := settings.For("blog", unknown); ok {
		t.Error("blog has rights though its labels are not known")
	}
	blog, _ := settings.For("blog", func() (map[string]string, bool) { return map[string]string{"open": "true"}, true })
	if blog.Egress() != nil || blog.Funnel() == nil {
		t.Errorf("blog has egress %v and Funnel %v", blog.Egress(), blog.Funnel())
	}
}
