package serveconfig

import (
	_ "embed"
	"reflect"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

//go:embed testdata/all.json
var all string

func planOf(t *testing.T, text string) *exposure.Plan {
	t.Helper()
	data, err := files.Text([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	spec, err := Translate("serve.json", data)
	if err != nil {
		t.Fatal(err)
	}
	return exposure.Compile(spec, exposure.Facts{Hostname: "node"})
}

func TestEveryKindOfEntry(t *testing.T) {
	const want = `tcp/81
tcp/5432 -> db:5432
http://node/ -> redirect
https://*/ -> 127.0.0.1:3000
https://*/api (exact) -> text
https://*/api -> 10.0.0.7:443 over https
https://*/files -> files
tls/8443 -> 127.0.0.1:25
tcp/10000 -> 127.0.0.1:22, Funnel /
svc:web https://*/ -> localhost:8080
`
	if diff := cmp.Diff(want, strings.ReplaceAll(planOf(t, all).String(), " [no-address]", "")); diff != "" {
		t.Error(diff)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(all)
	for name, text := range map[string]string{
		"BOM": "\ufeff" + all, "UTF-16": utf16, "CRLF": strings.ReplaceAll(all, "\n", "\r\n"),
		"comments":        "// \"{\n" + strings.ReplaceAll(all, "true}", "true /* { */,}") + "// end",
		"case and spaces": strings.NewReplacer(`"TCP"`, `" tcp"`, `"Proxy": "3000"`, `"PROXY ": " 3000\n"`, `"svc:web"`, `"SVC:Web "`, `"443"`, `"443 "`).Replace(all),
	} {
		if got := planOf(t, text); !reflect.DeepEqual(got, planOf(t, all)) {
			t.Errorf("%s gives another Plan:\n%s", name, got)
		}
	}
	for _, text := range []string{"", " \n", "// nothing yet", "null", "{}"} {
		if got := planOf(t, text).String(); got != "" {
			t.Errorf("%q gives %s", text, got)
		}
	}
}

func TestMistakesGetAPlaceAValueAndACure(t *testing.T) {
	for _, c := range []struct{ old, new, want string }{
		{`"Proxy": "3000"`, `"Proxi": "3000"`, `Handlers./.Proxi: line 13: there is no such field; write Proxy`},
		{`"81"`, `"80"`, `TCP.80: line 4: the key is on line 5 too; keep one`},
		{`"81"`, `"70000"`, `TCP.70000: line 5: "70000" is not a port; use a number`},
		{`"HTTP": true`, `"HTTP": "true"`, `TCP.80.HTTP: line 4: this cannot hold "true"; write true or false`},
		{`"db:5432"`, `"unix:run/db"`, `TCP.5432.TCPForward: line 6: "unix:run/db" is not a socket's absolute path`},
		{`DOMAIN}:80"`, `DOMAIN}:8080"`, `line 19: port 8080 does not speak HTTP; add "8080"`},
		{`"${TS_CERT_DOMAIN}:80"`, `":80"`, `line 19: the host is empty, as when Compose or a shell replaces ${TS_CERT_DOMAIN}; in a Compose file write $${`},
		{`"${TS_CERT_DOMAIN}:80"`, `"$${TS_CERT_DOMAIN}:80"`, `is not the placeholder for the node's name; write exactly ${TS_CERT_DOMAIN}`},
		{`"db:5432"`, `"db:5432", "TerminateTLS": ""`, `TCP.5432.TerminateTLS: line 6: TLS is not ended here, because the host is empty`},
		{`"Proxy": "3000"`, `"Redirect": "301:https:///new"`, `Redirect: line 13: the host is empty`},
		{`"3000"`, `"http://me:secret@db"`, `line 13: the URL holds a user name; leave it out`},
	} {
		if got := planOf(t, strings.Replace(all, c.old, c.new, 1)).String(); !strings.Contains(got, c.want) || strings.Contains(got, "secret") {
			t.Errorf("with %s, want %q in:\n%s", c.new, c.want, got)
		}
	}
	for text, want := range map[string]string{
		strings.Repeat("[", 500_000): "limit of 100", strings.Repeat(" ", maxBytes+1): "limit of 1 MiB",
		"{\n\"TCP\" {}}": "line 2", "[]": "not a JSON object",
	} {
		if _, err := Translate("serve.json", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q gives %v, want %q", text, err, want)
		}
	}
}

func TestFunnelIsOnlyForTheNameThatItIsAllowedFor(t *testing.T) {
	for allow, want := range map[string]bool{
		`"${TS_CERT_DOMAIN}:443": true`: true, `"node.example.ts.net:443": true`: true,
		`"old.example.ts.net:443": true`: false, `"old.example.ts.net:443": true, "${TS_CERT_DOMAIN}:443": false`: false,
	} {
		for _, port := range []string{
			`"TCP": {"443": {"TCPForward": "127.0.0.1:1"}}`,
			`"TCP": {"443": {"HTTPS": true}}, "Web": {"${TS_CERT_DOMAIN}:443": {"Handlers": {"/": {"Text": "hi"}}}}`,
		} {
			spec, err := Translate("serve.json", []byte(`{`+port+`, "AllowFunnel": {`+allow+`}}`))
			plan := exposure.Compile(spec, exposure.Facts{Grants: exposure.Grants{FQDN: "node.example.ts.net"}}).String()
			if err != nil || strings.Contains(plan, ", Funnel /") != want || strings.Contains(plan, "NothingPublished") == want {
				t.Errorf("%s: %v, want published to be %t:\n%s", allow, err, want, plan)
			}
		}
	}
}

func TestALongKeyIsNotRepeatedInEachPlace(t *testing.T) {
	mount := "/" + strings.Repeat("a", 1000)
	spec, err := Translate("serve.json", []byte(strings.Replace(all, `"/": {"Proxy": "3000"`, `"`+mount+`": {"Proxi": "3000"`, 1)))
	if err != nil || len(spec.Problems) == 0 || len(spec.Problems[0].Field) > 300 {
		t.Errorf("%v, %v", err, spec.Problems)
	}
}

// FuzzTranslate holds that nothing is published which the file does not ask to be.
func FuzzTranslate(f *testing.F) {
	f.Add(all)
	f.Add(`{"TCP":{"1":{"HTTP":true}},"Web":{"a:1":{"Handlers":{"/%":{"Proxy":"[::]:1/?"}}}}} /*`)
	f.Fuzz(func(t *testing.T, text string) {
		spec, _ := Translate("serve.json", []byte(text))
		plan := exposure.Compile(spec, exposure.Facts{})
		if printed := plan.String(); strings.Contains(printed, ", Funnel /") && !strings.Contains(text, "true") {
			t.Errorf("published unasked:\n%s", printed)
		}
		for _, p := range plan.Problems {
			if p.Message == "" || p.Cure == "" {
				t.Errorf("%v lacks a message or a cure", p)
			}
		}
	})
}
