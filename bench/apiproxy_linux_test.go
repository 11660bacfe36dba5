package bench

import (
	"fmt"
	"testing"
)

// apiPort is where nginx stands in front of the API server. Ours has the usual port for HTTPS.
const apiPort = 6443

var ourAPIProxy = contender{name: "api-proxy", title: "tsappliance", apiProxy: true}

func (p *proxy) apiProxyArgs(b *testing.B) []string {
	p.pod.WriteFile(b, "/kubeconfig", fmt.Sprintf(`{current-context: one, contexts: [{name: one, context: {cluster: one, user: one}}],
clusters: [{name: one, cluster: {server: "https://%s", insecure-skip-tls-verify: true}}], users: [{name: one, user: {token: bench}}]}`,
		p.backendAt(secureWebPort)))
	return append(p.pod.Flags, "--kube-api-proxy", "auth", "--kubeconfig", "/kubeconfig")
}

func callAPI(path string) func(*proxy, *testing.B) sample {
	return func(p *proxy, b *testing.B) sample {
		port := apiPort
		if p.apiProxy {
			port = httpsPort
		}
		return h2load(fmt.Sprintf("https://PROXY:%d%s", port, path))(p, b)
	}
}

// BenchmarkAPIProxy has nginx in the place of the API server, which would otherwise be the limit.
func BenchmarkAPIProxy(b *testing.B) {
	compareTwo(b, series[work, sample]{
		section: "apiproxy", contenders: []contender{stockNginx, ourAPIProxy},
		prepare: func(b *testing.B, r *rig) { r.prepareWeb(b) },
		rows: []work{
			{"apiget", "An object of 1 KiB", requests, true, callAPI("/small")},
			{"apilist", "A list of 100 KB", requests, true, callAPI("/medium")},
		},
	})
}
