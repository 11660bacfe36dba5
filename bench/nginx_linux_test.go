package bench

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// nginxProxyConfig is the part of ingress-nginx's that costs a request anything, without its Lua and its access log.
const nginxProxyConfig = `
user root; worker_processes 1; daemon off; pid /state/nginx.pid; error_log stderr;
events { worker_connections 16384; }
http {
	access_log off; keepalive_requests 100000000;
	client_body_temp_path /state/t; proxy_temp_path /state/t; fastcgi_temp_path /state/t; uwsgi_temp_path /state/t; scgi_temp_path /state/t;
	upstream app { server %s; keepalive 320; keepalive_requests 100000000; }
	server {
		listen 80; listen 443 ssl http2;
		ssl_certificate /state/tls.crt; ssl_certificate_key /state/tls.key; ssl_protocols TLSv1.2 TLSv1.3;
		location / {
			proxy_pass http://app; proxy_http_version 1.1; proxy_buffering off;
			proxy_set_header Connection ""; proxy_set_header Host $http_host; proxy_set_header X-Real-IP $remote_addr;
			proxy_set_header X-Forwarded-For $remote_addr; proxy_set_header X-Forwarded-Host $http_host;
			proxy_set_header X-Forwarded-Port $server_port; proxy_set_header X-Forwarded-Proto $scheme;
		}
	}
}`

func (p *proxy) startNginxProxy(b *testing.B, socket string) {
	sh(b, p.pod.Container, "tailscale --socket %s cert --cert-file /state/tls.crt --key-file /state/tls.key %s", socket, p.fqdn)
	p.pod.ServeTCP(b, netip.AddrPortFrom(netip.IPv4Unspecified(), echoPort), echo)
	writeRootUser(b, p.pod.Container)
	p.pod.WriteFile(b, "/nginx.conf", fmt.Sprintf(nginxProxyConfig, p.backendAt(rawWebPort)))
	p.pod.Shell(b, fmt.Sprintf("exec taskset -c %d /usr/sbin/nginx -e stderr -c /nginx.conf -g 'master_process off;'", p.cpu))
}

var nginxWorks = []work{
	{"http", "HTTP", requests, needsNginx, web("http://%s:80/small", 32, 1)},
	{"https", "HTTPS", requests, needsCertificate, web("https://%s:443/small", 32, 1)},
	{"http2", "HTTP/2", requests, needsCertificate, (*proxy).multiplexed},
}

// multiplexed has as many requests in flight as the others, on a quarter of the connections.
func (p *proxy) multiplexed(b *testing.B) (s sample) {
	log := sh(b, p.client.Container, "rm -f /state/h2; h2load -c 8 -m 4 -D %d --log-file /state/h2 https://%s/small >/dev/null && cat /state/h2",
		*seconds, p.fqdn)
	var latencies []float64
	for line := range strings.Lines(log) {
		var began, status, microseconds int64
		_, err := fmt.Sscan(line, &began, &status, &microseconds)
		lab.Must(b, "read h2load's log", err)
		if status != http.StatusOK {
			s.Errors++
		}
		latencies = append(latencies, float64(microseconds)/1e3)
	}
	slices.Sort(latencies)
	s.Done = float64(len(latencies))
	s.Rate, s.P50, s.P99 = s.Done/float64(*seconds), median(latencies), latencies[len(latencies)*99/100]
	return s
}

// BenchmarkNginx compares small requests with what users of ingress-nginx run.
func BenchmarkNginx(b *testing.B) {
	o := series[work, sample]{
		section: "nginx", rows: nginxWorks, contenders: []contender{stockNginx, ourUserspace}, rounds: 3,
		prepare: func(b *testing.B, r *rig) {
			r.startNginx(b)
			r.pebble = r.Pebble(b, 90*24*time.Hour)
		},
		measure: func(b *testing.B, p *proxy, w work) sample {
			s := p.measure(b, w)
			if s.Errors > 0 {
				b.Errorf("%s: %s: %d requests failed or stalled", p.name, w.title, s.Errors)
			}
			return s
		},
	}.run(b)
	out := newTable(slices.Concat([]string{"1 KiB answers a second; p99 in ms"}, o.titles())...)
	var goals targets
	p99 := func(s sample) float64 { return s.P99 }
	for _, w := range o.rows {
		cells := []string{w.title}
		for _, c := range o.contenders {
			cells = append(cells, withRange(o.column(w, c, rate))+"; "+number(median(o.column(w, c, p99))))
		}
		out.add(cells...)
		goals.atLeast(w.title+": rate, to nginx's", ratio(o.column(w, ourUserspace, rate), o.column(w, stockNginx, rate)), 0.85, "x")
		goals.atMost(w.title+": p99, to nginx's", ratio(o.column(w, ourUserspace, p99), o.column(w, stockNginx, p99)), 1.5, "x")
	}
	o.section.publish(b, out.String()+"\n"+goals.String())
}
