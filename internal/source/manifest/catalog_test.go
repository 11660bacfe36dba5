package manifest

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tsappliance/tsappliance/internal/kube"
)

const catalogPage = "../../../docs/annotations.md"

func listKeys(keys []string) string {
	return "`" + strings.ReplaceAll(strings.Join(keys, "`, `"), nginx, "") + "`"
}

func listKinds(kinds []kube.Kind) string {
	var names []string
	for _, kind := range kinds {
		names = append(names, kind.Info().Name)
	}
	return strings.NewReplacer("Ingress, Gateway, HTTPRoute, GRPCRoute", "HTTP", "HTTPRoute, GRPCRoute", "routes", "TLSRoute, TCPRoute, UDPRoute", "streams").
		Replace(strings.Join(names, ", "))
}

// Run it with -update after a change to the catalog.
func TestTheManualHasTheCatalog(t *testing.T) {
	var page strings.Builder
	page.WriteString("# Annotations\n\n<!-- Made from internal/source/manifest/catalog.go. -->\n" +
		"Those without a prefix are under `" + nginx + "`, and have nginx's meaning. [Filters and policy](policy.md) has the details.\n" +
		"\"Routes\" are HTTPRoute and GRPCRoute, and \"streams\" are TLSRoute, TCPRoute and UDPRoute. \"HTTP\" is an Ingress, a Gateway or one of those routes.\n" +
		"An [egress](egress.md) Service names its target with one of " + listKeys(EgressAnnotations()) + ".\n")
	for _, section := range catalog {
		fmt.Fprintf(&page, "\n## %s\n\n| Annotation | On | Meaning |\n| --- | --- | --- |\n", section.title)
		for _, r := range section.rows {
			fmt.Fprintf(&page, "| %s | %s | %s |\n", listKeys(r.keys), listKinds(r.kinds), r.meaning)
		}
	}
	page.WriteString("\n## Without effect\n\nThese of nginx's change no answer, and get no warning: " + listKeys(unheeded[0].names) + ".\n\n" +
		"Any other gets the warning `AnnotationIgnored`, or refuses its object if it may restrict access.\n\n| Annotation | Instead |\n| --- | --- |\n")
	for _, r := range unheeded[1:] {
		fmt.Fprintf(&page, "| %s | %s%s. |\n", listKeys(r.names), strings.ToUpper(r.instead[:1]), r.instead[1:])
	}
	if *update {
		must(t, os.WriteFile(catalogPage, []byte(page.String()), 0o644))
	}
	have, err := os.ReadFile(catalogPage)
	must(t, err)
	if diff := cmp.Diff(page.String(), string(have)); diff != "" {
		t.Error(diff)
	}
}

func TestASnippetIsUnderstoodWholeOrNotAtAll(t *testing.T) {
	understood := []string{"", "# nothing\n", "proxy_set_header A 'b;c';;", "more_set_headers \"A: b\"\r\n  \"C: ${host}d\";\r\n", `add_header A "x \"y\"" always;`}
	others := []string{
		"deny all;", "proxy_set_header A b; return 403;", "if ($a) { add_header A b; }", "proxy_set_header A b", "proxy_set_header A 'hunter2;",
		"proxy_set_header A hunter2$unknown;", "more_set_headers -s 404 'A: b';", "more_clear_headers 'X-*';", "proxy_set_header Tailscale-User-Login hunter2;",
		"add_header A b\ndeny all;", "auth_request_set $a $upstream_http_b;", "hunter2;", strings.Repeat("add_header A b;", maxHeaderChanges+1),
	}
	for _, snippet := range slices.Concat(understood, others) {
		_, err := parseSnippet(snippet)
		if (err == nil) != slices.Contains(understood, snippet) || err != nil && strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.60q gives %v", snippet, err)
		}
	}
}
