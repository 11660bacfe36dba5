package exposure

import (
	"fmt"
	"testing"
)

func TestHostsThatAwaitASuppliedCertificate(t *testing.T) {
	origin := Origin{Object: "ingress/a/shop"}
	sites := map[string]func(host string) Site{
		"Ingress": func(host string) Site {
			return Site{Certificates: []Certificate{{Origin: origin, Host: host}}, Listeners: []Listener{{Port: 443, Kind: KindHTTPS}}}
		},
		"Gateway": func(host string) Site {
			return Site{Listeners: []Listener{{Port: 443, Kind: KindHTTPS, VirtualHost: &VirtualHost{Origin: origin, Host: host, TakesSupplied: true}}}}
		},
	}
	for kind, siteOf := range sites {
		for _, c := range []struct {
			host      string
			isFailing bool
			want      string
		}{
			{"shop.example.test", false, "[CertificatePending true]"},
			{"shop.example.test", true, "[CertificateFailed false]"},
			{"deep.shop.example.test", false, "[CertificateMissing false]"},
		} {
			spec := Spec{Supplied: []Supplied{{Origin: DomainOrigin(), Names: []string{"*.example.test"}, IsFailing: c.isFailing}}}
			spec.Expose(siteOf(c.host))
			plan := Compile(spec, Facts{})
			var got []string
			for _, p := range plan.Problems {
				got = append(got, fmt.Sprint(p.Reason, " ", p.Warning))
			}
			if fmt.Sprint(got) != c.want {
				t.Errorf("%s, %+v: the problems are %v", kind, c, plan.Problems)
			}
			if l := plan.Listener(443); l != nil && l.Open {
				t.Errorf("%s, %+v: the port is open with no certificate", kind, c)
			}
		}
	}
}
