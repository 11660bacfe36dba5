package flags

import (
	"strings"
	"testing"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

func describe(expose Expose, egress Egress) string {
	spec, err := expose.Spec(nil, false)
	if err == nil {
		spec.Outbound, err = egress.Outbound()
	}
	if err != nil {
		return err.Error()
	}
	var lines []string
	for _, e := range exposure.Compile(spec, exposure.Facts{}).Exposures() {
		lines = append(lines, e.Frontend+" "+e.Destination())
	}
	return strings.Join(lines, "; ")
}

func TestFlagsToExposures(t *testing.T) {
	for _, c := range []struct {
		expose Expose
		egress Egress
		want   string
	}{
		{expose: Expose{TCP: []string{"5432=db:5433"}}, want: "tcp/5432 db:5433"},
		{expose: Expose{UDP: []string{"53-54=10.0.0.2:1053-1054"}}, want: "udp/54 10.0.0.2:1054"},
		{expose: Expose{HTTP: []string{"8080=h2c://web:81"}}, want: "web:81"},
		{expose: Expose{Route: []string{" 10.0.0.0/24"}}, want: "route 10.0.0.0/24"},
		{egress: Egress{Egress: []string{"5432=db:5432"}}, want: "egress tcp/127.0.0.1:5432 db:5432"},
		{egress: Egress{SOCKS5: "1055", HTTPProxy: "1055"}, want: "http-proxy tcp/127.0.0.1:1055"},

		{expose: Expose{TCP: []string{"9-7=db"}}, want: "runs backwards; write 7-9"},
		{expose: Expose{TCP: []string{"1-3=db:1-2"}}, want: "3 ports cannot lead to 2"},
		{expose: Expose{DNAT: []string{"db:5432"}}, want: "use --tcp 5432=db:5432"},
		{expose: Expose{TCP: []string{"80=db:80"}, HTTP: []string{"80=http://web"}}, want: "already taken"},
		{expose: Expose{HTTPS: []string{"444=http://web"}, Funnel: true}, want: "use 443, 8443 or 10000"},
		{egress: Egress{Egress: []string{"1055=db:80"}, SOCKS5: "1055"}, want: "give each another port"},
	} {
		if got := describe(c.expose, c.egress); !strings.Contains(got, c.want) {
			t.Errorf("%+v %+v: got %q, want %q", c.expose, c.egress, got, c.want)
		}
	}
}
