//go:build linux

package e2e

// This file holds what TestServeConfigAgreesWithStock gives to both nodes. A row with a
// value under stock is a difference that we keep on purpose: docs/sidecar.md lists each.

const sharedHandlers = `{"Handlers": {
	"/":           {"Proxy": "http://127.0.0.1:8080"},
	"/port":       {"Proxy": "8080"},
	"/hostport":   {"Proxy": "127.0.0.1:8080/v1"},
	"/name":       {"Proxy": "http://localhost:8080"},
	"/ipv6":       {"Proxy": "http://[::1]:8080"},
	"/any":        {"Proxy": "http://0.0.0.0:8080"},
	"/slash/":     {"Proxy": "http://127.0.0.1:8080"},
	"/root":       {"Proxy": "http://127.0.0.1:8080/"},
	"/base":       {"Proxy": "http://127.0.0.1:8080/v1"},
	"/base/deep":  {"Proxy": "http://127.0.0.1:8080/v%202%2Fx"},
	"/slashes/":   {"Proxy": "http://127.0.0.1:8080/v1/"},
	"/query":      {"Proxy": "http://127.0.0.1:8080/v1?key=1"},
	"/a b":        {"Proxy": "http://127.0.0.1:8080/spaced"},
	"/both":       {"Proxy": "http://127.0.0.1:8080/bare"},
	"/both/":      {"Proxy": "http://127.0.0.1:8080/below"},
	"/caps":       {"Proxy": "8080", "AcceptAppCaps": ["example.com/cap/app", "example.com/cap/ungranted"]},
	"/down":       {"Proxy": "9"},
	"/insecure":   {"Proxy": "https+insecure://127.0.0.1:8444"},
	"/verified":   {"Proxy": "https://localhost:8443"},
	"/untrusted":  {"Proxy": "https://localhost:8444"},
	"/misnamed":   {"Proxy": "https://127.0.0.1:8443"},
	"/text":       {"Text": " <b>as it is</b>\n"},
	"/named":      {"Text": "this is ${TS_CERT_DOMAIN}"},
	"/first":      {"Text": "text wins", "Redirect": "/", "Proxy": "8080"},
	"/found":      {"Redirect": "https://example.com/"},
	"/moved":      {"Redirect": "301:https://${HOST}${REQUEST_URI}"},
	"/home":       {"Redirect": "308:https://${TS_CERT_DOMAIN}/text"},
	"/near":       {"Redirect": "307:/text"},
	"/page.html":  {"Path": "/srv/page"},
	"/files/":     {"Path": "/srv/www"},
	"/bare":       {"Path": "/srv/www"},
	"/missing":    {"Path": "/srv/missing"}
}}`

const sharedConfig = `{
	"TCP": {
		"80": {"HTTP": true}, "81": {"HTTP": true}, "82": {"HTTP": true}, "83": {"HTTP": true}, "443": {"HTTPS": true},
		"5000": {"TCPForward": "127.0.0.1:7000"},
		"5001": {"TCPForward": "localhost:7000", "ProxyProtocol": 1},
		"5002": {"TCPForward": ":7000", "ProxyProtocol": 2},
		"5003": {"TCPForward": "127.0.0.1:7000", "TerminateTLS": "${TS_CERT_DOMAIN}"},
		"5004": {"TCPForward": "127.0.0.1:7000", "TerminateTLS": "${TS_CERT_DOMAIN}", "ProxyProtocol": 2},
		"5005": {"TCPForward": "127.0.0.1:7001"},
		"5006": {"TCPForward": "127.0.0.1:7001", "TerminateTLS": "${TS_CERT_DOMAIN}"},
		"5007": {"TCPForward": "127.0.0.1:9", "TerminateTLS": "${TS_CERT_DOMAIN}"}
	},
	"Web": {
		"${TS_CERT_DOMAIN}:80": ` + sharedHandlers + `,
		"${TS_CERT_DOMAIN}:443": ` + sharedHandlers + `,
		"${TS_CERT_DOMAIN}:81": {"Handlers": {"/": {"Proxy": "http://127.0.0.1:8080/v1"}}},
		"${TS_CERT_DOMAIN}:82": {"Handlers": {"/only": {"Text": "only"}}},
		"${TS_CERT_DOMAIN}:83": {"Handlers": {"/": {"Path": "/srv/www"}}}
	},
	"AllowFunnel": {"${TS_CERT_DOMAIN}:443": false}
}`

var sharedFiles = map[string]string{
	"/etc/hosts": "127.0.0.1 localhost\n",
	"/srv/page":  "a page", "/srv/private": "not served",
	"/srv/www/a.txt": "file a", "/srv/www/a b.txt": "file a b",
	"/srv/www/sub/index.html": "the index", "/srv/www/sub/deep/c.txt": "file c",
}

// sharedRequests sends a bare path over both HTTP/1.1 and, with TLS, HTTP/2.
var sharedRequests = []struct{ url, want, stock string }{
	{url: "/", want: "backend /"},
	{url: "/x/y/?a=1&b=%20+", want: "backend /x/y/?a=1&b=%20+"},
	{url: "/x?", want: "backend /x?"},
	{url: "/a%2Fb%41%25", want: "backend /a%2Fb%41%25"},
	{url: "/x//y/./z", want: "backend /x//y/./z"},
	{url: "/portal", want: "backend /portal"},
	{url: "/PORT", want: "backend /PORT"},
	{url: "/x?a=1;b=2&c=%zz", want: "backend /x?a=1;b=2&c=%zz", stock: "backend /x"},

	{url: "/port", want: "backend /"},
	{url: "/port/", want: "backend /"},
	{url: "/port/x?q", want: "backend /x?q"},
	{url: "/port//x", want: "backend //x"},
	{url: "/port//a%2Fb", want: "backend //a%2Fb"},
	{url: "/hostport/x", want: "backend /v1/x"},
	{url: "/name/x", want: "backend /x"},
	{url: "/ipv6/x", want: "backend /x"},
	{url: "/any/x", want: "backend /x"},
	{url: "/slash", want: "backend /"},
	{url: "/slash/", want: "backend /"},
	{url: "/slash/x/", want: "backend /x/"},
	{url: "/root", want: "backend /"},
	{url: "/root/x", want: "backend /x"},
	{url: "/base", want: "backend /v1"},
	{url: "/base/", want: "backend /v1/"},
	{url: "/base/x?q=1", want: "backend /v1/x?q=1"},
	{url: "/base//x", want: "backend /v1//x"},
	{url: "/base/a%2Fb%20%C3%A9", want: "backend /v1/a%2Fb%20%C3%A9"},
	{url: "/base/deep", want: "backend /v%202%2Fx"},
	{url: "/base/deep/y", want: "backend /v%202%2Fx/y"},
	{url: "/slashes", want: "backend /v1/"},
	{url: "/slashes/", want: "backend /v1/"},
	{url: "/slashes/x", want: "backend /v1/x"},
	{url: "/query", want: "backend /v1?key=1"},
	{url: "/query/x?a=2", want: "backend /v1/x?key=1&a=2"},
	{url: "/a%20b/x", want: "backend /spaced/x"},
	{url: "/both", want: "backend /bare"},
	{url: "/both/", want: "backend /below/"},
	{url: "/both/x", want: "backend /below/x"},
	{url: "/caps", want: "backend /"},
	{url: "http://NODE:81/", want: "backend /v1/"},
	{url: "http://NODE:81/x", want: "backend /v1/x"},
	{url: "/b%61se/x", want: "backend /v1/x", stock: "404"},
	{url: "/base%2Fx", want: "400", stock: "backend /v1/%2Fx"},
	{url: "//base/x", want: "400", stock: "404"},
	{url: "/base/../x", want: "400", stock: "backend /base/../x"},
	{url: "http://NODE:81/../x", want: "400", stock: "backend /v1/../x"},

	{url: "/down", want: "502"},
	{url: "/insecure/x", want: "backend /x"},
	{url: "/verified/x", want: "backend /x"},
	{url: "/untrusted", want: "502"},
	{url: "/misnamed", want: "502"},

	{url: "http://SHORT/x", want: "backend /x"},
	{url: "http://NODE:82/only/x", want: "200 only"},
	{url: "http://NODE:82/", want: "404"},
	{url: "http://other.example.com/", want: "404"},
	{url: "http://ADDR/x", want: "404"},

	{url: "/text", want: "200  <b>as it is</b>\n"},
	{url: "/text/below", want: "200  <b>as it is</b>\n"},
	{url: "/named", want: "200 this is NODE"},
	{url: "/first", want: "200 text wins"},
	{url: "/found/x", want: "302 https://example.com/"},
	{url: "/moved/a%20b?c=d", want: "301 https://NODE/moved/a%20b?c=d"},
	{url: "/home", want: "308 https://NODE/text"},
	{url: "/near", want: "307 /text"},

	{url: "/page.html", want: "200 a page"},
	{url: "/page.html/x", want: "404"},
	{url: "/missing", want: "404"},
	{url: "/files", want: "302 /files/"},
	{url: "/files/", want: "listing"},
	{url: "/files/a.txt", want: "200 file a"},
	{url: "/files/a%20b.txt", want: "200 file a b"},
	{url: "/files/none", want: "404"},
	{url: "/files/sub", want: "301 /files/sub/"},
	{url: "/files/sub/", want: "200 the index"},
	{url: "/bare", want: "listing"},
	{url: "/bare/a.txt", want: "200 file a"},
	{url: "http://NODE:83/a.txt", want: "200 file a"},
	{url: "http://NODE:83/../private", want: "404"},
	{url: "http://NODE:83/%2e%2e/private", want: "404"},
	{url: "/files/../private", want: "400", stock: "backend /files/../private"},
	{url: "/files/sub/deep", want: "301 /files/sub/deep/", stock: "301 /files/deep/"},
	{url: "/bare/sub", want: "301 /bare/sub/", stock: "301 /baresub/"},
}

type sharedStream struct {
	port           uint16
	tls, halfClose bool
	want, stock    string
}

var sharedStreams = []sharedStream{
	{port: streamPort, want: "bare: hello"}, // not in the config
	{port: 5000, want: "bare: hello"},
	{port: 5001, want: "v1 from CLIENT to ADDR:5001: hello", stock: "v1 from CLIENT to ADDR:7000: hello"},
	{port: 5002, want: "v2 from CLIENT to ADDR:5002: hello", stock: "v2 from CLIENT to ADDR:7000: hello"},
	{port: 5003, tls: true, want: "bare: hello"},
	{port: 5004, tls: true, want: "v2 from CLIENT to ADDR:5004: hello", stock: "v2 from CLIENT to ADDR:7000: hello"},
	{port: 5005, halfClose: true, want: "at the end: hello", stock: "nothing"},
	{port: 5006, tls: true, halfClose: true, want: "at the end: hello", stock: "nothing"},
	{port: 5007, tls: true, want: "nothing"},
}
