package bench

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/tsappliance/tsappliance/internal/pki"
	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

// The backend's other ports for HTTP. Each proxy leads the same port there.
const (
	secureWebPort = 8443
	grpcPort      = 8081
	socketPort    = 8082
	reloadingPort = 8083
)

// gatewayPort has a Gateway's routes, and policyHost the Ingresses with policies.
const (
	gatewayPort = 81
	policyHost  = "policy.test"
)

const (
	// These have the same user and password, in htpasswd's form and in a header's.
	passwordEntry  = "ann:$apr1$bench123$Wl.7WOudXkJHX3S..GsyK0"
	passwordHeader = "Authorization: Basic YW5uOnNlY3JldA=="
)

// nginxStart is what every configuration begins with.
const nginxStart = `
user root; worker_processes 1; daemon off; pid /state/nginx.pid; error_log stderr;
events { worker_connections 16384; }
http {
	access_log off; keepalive_requests 100000000; client_max_body_size 2m; client_body_buffer_size 2m;
	client_body_temp_path /state/t; proxy_temp_path /state/t; fastcgi_temp_path /state/t; uwsgi_temp_path /state/t; scgi_temp_path /state/t;
	ssl_certificate /state/tls.crt; ssl_certificate_key /state/tls.key; ssl_protocols TLSv1.2 TLSv1.3;
`

// backendConfig reads the body of a POST to /post before it answers, as an app does. The mirror is what makes nginx read it.
const backendConfig = nginxStart + `
	sendfile on; keepalive_timeout 1h; types { text/html html; text/css css; }
	server {
		%s
		root /www;
		location = /whoami { return 200 $http_tailscale_user_login; }
		location = /post { mirror /ok; error_page 405 = @ok; }
		location = /ok { return 200 ok; }
		location @ok { return 200 ok; }
		location ~ ^/[a-z]+/small$ { try_files /small =404; }
	}
}`

func (r *rig) startNginx(b *testing.B) {
	b.Helper()
	r.hasNginx = true
	cert, err := pki.SelfSigned(time.Now().AddDate(0, 0, 1), "backend")
	lab.Must(b, "make the backend's certificate", err)
	for name, text := range map[string][]byte{
		"/state/tls.crt": cert.CertPEM, "/state/tls.key": cert.KeyPEM, "/www/post": nil,
		"/www/small": lab.Random(1 << 10), "/www/medium": lab.Random(100_000), "/www/large": lab.Random(largeSize),
	} {
		r.backend.WriteFile(b, name, string(text))
	}
	writeRootUser(b, r.backend)
	listen := fmt.Sprintf("listen %d backlog=4096; listen %d ssl;", rawWebPort, secureWebPort)
	r.backend.WriteFile(b, "/nginx.conf", fmt.Sprintf(backendConfig, listen))
	r.backend.Shell(b, "ulimit -n $(ulimit -Hn); exec /usr/sbin/nginx -e stderr -c /nginx.conf -g 'master_process off;'")
}

// writeRootUser gives nginx a user to look up.
func writeRootUser(b *testing.B, c *lab.Container) {
	c.WriteFile(b, "/etc/passwd", "root:x:0:0::/:\n")
	c.WriteFile(b, "/etc/group", "root:x:0:\n")
}

// serveHTTP answers on a port of the backend until the round ends.
func (r *rig) serveHTTP(b *testing.B, port uint16, handler http.Handler) {
	server, listener := &http.Server{Handler: handler}, r.backend.ListenTCP(b, port)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // ends with Close
	b.Cleanup(func() {
		lab.Must(b, "stop the web server", server.Close())
		serving.Wait()
	})
}

func (r *rig) serveGRPC(b *testing.B) {
	server, listener := grpc.NewServer(), r.backend.ListenTCP(b, grpcPort)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }() // ends with Stop
	b.Cleanup(server.Stop)
}

func echoMessages(w http.ResponseWriter, r *http.Request) {
	conn, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	defer conn.CloseNow() //nolint:errcheck // the client reports any failure
	for {
		kind, message, err := conn.Read(r.Context())
		if err != nil || conn.Write(r.Context(), kind, message) != nil {
			return
		}
	}
}

// webServer is a program that serves HTTP behind stock, in the same pod and on the same core.
type webServer struct {
	// command reads config from /proxy.conf. BACKEND stands for the backend's address.
	command, config string
}

// nginxServer has the part of ingress-nginx's configuration that costs a request anything, without its Lua and its access log.
var nginxServer = &webServer{"/usr/sbin/nginx -e stderr -c /proxy.conf -g 'master_process off;'", nginxStart + `
	upstream app { server BACKEND:8080; keepalive 320; keepalive_requests 100000000; }
	upstream secure { server BACKEND:8443; keepalive 320; keepalive_requests 100000000; }
	upstream rpc { server BACKEND:8081; keepalive 320; keepalive_requests 100000000; }
	upstream reloading { server BACKEND:8083; keepalive 320; keepalive_requests 100000000; }
	map $http_upgrade $connection_upgrade { default upgrade; '' ''; }
	proxy_http_version 1.1; proxy_buffering off;
	proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $connection_upgrade;
	proxy_set_header Host $http_host; proxy_set_header X-Real-IP $remote_addr;
	proxy_set_header X-Forwarded-For $remote_addr; proxy_set_header X-Forwarded-Host $http_host;
	proxy_set_header X-Forwarded-Port $server_port; proxy_set_header X-Forwarded-Proto $scheme;
	proxy_set_header Content-Length $auth_length;
	map $uri $auth_length { default $content_length; /ok ''; }
	server { listen 80; listen 443 ssl http2; location / { proxy_pass http://app; } }
	server {
		listen 80; server_name policy.test;
		location /forward { auth_request /ok; proxy_pass http://app; }
		location = /ok { internal; proxy_pass_request_body off; proxy_pass http://app; }
		location /basic { auth_basic bench; auth_basic_user_file /htpasswd; proxy_pass http://app; }
		location /ranges { allow 100.64.0.0/10; deny all; proxy_pass http://app; }
		location ~* ^/rewritten/(.*) {
			add_header Access-Control-Allow-Origin * always; add_header Access-Control-Allow-Credentials true always;
			rewrite "(?i)/rewritten/(.*)" /$1 break; proxy_pass http://app;
		}
	}
	server { listen 81; location /route { if ($http_x_team != blue) { return 404; } add_header X-Route blue; proxy_pass http://app; } }
	server { listen 8443; listen 6443 ssl http2; location / { proxy_pass https://secure; } }
	server { listen 8081 http2; location / { grpc_pass grpc://rpc; } }
	server { listen 8082; location / { proxy_pass http://BACKEND:8082; } }
	server { listen 8083; location / { proxy_pass http://reloading; } }
}`}

// haproxyServer adds the same headers. It has no forward authentication, and no hash that htpasswd writes.
var haproxyServer = &webServer{"/usr/sbin/haproxy -db -f /proxy.conf", `
global
	nbthread 1
	maxconn 4000
defaults all
	mode http
	http-reuse safe
	timeout connect 5s
	timeout client 1m
	timeout server 1m
defaults front from all
	option forwardfor
	http-request set-header X-Real-IP %[src]
	http-request set-header X-Forwarded-Host %[req.hdr(host)]
	http-request set-header X-Forwarded-Port %[dst_port]
	http-request set-header X-Forwarded-Proto %[ssl_fc,iif(https,http)]
frontend web from front
	bind :80
	bind :443 ssl crt /state/tls.pem alpn h2,http/1.1
	default_backend app
frontend secure from front
	bind :8443
	default_backend secure
frontend rpc from front
	bind :8081 proto h2
	default_backend rpc
frontend sockets from front
	bind :8082
	default_backend sockets
backend app from all
	server one BACKEND:8080
backend secure from all
	server one BACKEND:8443 ssl verify none
backend rpc from all
	server one BACKEND:8081 proto h2
backend sockets from all
	server one BACKEND:8082
`}

func (p *proxy) startWebServer(b *testing.B, socket string) {
	sh(b, p.pod.Container, "cd /state; tailscale --socket %s cert --cert-file tls.crt --key-file tls.key %s && cat tls.crt tls.key >tls.pem", socket, p.fqdn)
	p.pod.ServeTCP(b, netip.AddrPortFrom(netip.IPv4Unspecified(), echoPort), echo)
	writeRootUser(b, p.pod.Container)
	p.pod.WriteFile(b, "/htpasswd", passwordEntry)
	p.pod.WriteFile(b, "/proxy.conf", strings.ReplaceAll(p.server.config, "BACKEND", p.backend.IPv4.String()))
	p.serving = p.pod.Shell(b, fmt.Sprintf("exec taskset -c %d %s", p.cpu, p.server.command))
}

// webObjects are ours for the same work. Each policy is on an Ingress of its own.
func (p *proxy) webObjects() string {
	ingress := func(path, pathType, annotations string) string {
		return fmt.Sprintf(`{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s, annotations: {%s}}, spec: {rules: [{host: %s,
http: {paths: [{path: %q, pathType: %s, backend: {service: {name: app, port: {number: 80}}}}]}}]}}`,
			strings.Trim(path, "/(.*)"), strings.ReplaceAll(annotations, "~", "nginx.ingress.kubernetes.io/"), policyHost, path, pathType)
	}
	return strings.Join([]string{
		"{apiVersion: v1, kind: Service, metadata: {name: app}, spec: {ports: [{name: web, port: 80}]}}",
		fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: app, labels: {kubernetes.io/service-name: app}},
addressType: IPv4, ports: [{name: web, port: %d}], endpoints: [{addresses: [%s]}]}`, rawWebPort, p.backend.IPv4),
		fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: users}, stringData: {auth: %q}}", passwordEntry),
		ingress("/forward", "Prefix", fmt.Sprintf("~auth-url: 'http://%s/ok'", p.backendAt(rawWebPort))),
		ingress("/basic", "Prefix", "~auth-type: basic, ~auth-secret: users"),
		ingress("/ranges", "Prefix", "~allowlist-source-range: 100.64.0.0/10"),
		ingress("/rewritten/(.*)", "ImplementationSpecific", `~use-regex: "true", ~rewrite-target: /$1, ~enable-cors: "true"`),
		fmt.Sprintf(`{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge},
spec: {gatewayClassName: tsappliance, listeners: [{name: web, port: %d, protocol: HTTP}]}}`, gatewayPort),
		`{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: route}, spec: {parentRefs: [{name: edge}], rules: [{
matches: [{path: {value: /route}, headers: [{name: X-Team, value: blue}]}], backendRefs: [{name: app, port: 80}],
filters: [{type: ResponseHeaderModifier, responseHeaderModifier: {add: [{name: X-Route, value: blue}]}}]}]}}`,
	}, "\n---\n")
}

// webArgs are our flags for it.
func (p *proxy) webArgs(b *testing.B) []string {
	p.pod.WriteFile(b, "/web.yaml", p.webObjects())
	args := []string{"-f", "/web.yaml"}
	for port, scheme := range map[uint16]string{secureWebPort: "https", grpcPort: "h2c", socketPort: "http", reloadingPort: "http"} {
		args = append(args, "--http", fmt.Sprintf("%d=%s://%s", port, scheme, p.backendAt(port)))
	}
	return args
}
