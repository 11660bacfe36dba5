// Package apiproxy makes the Spec that puts a Kubernetes API server on the tailnet. Its source
// follows the files of the credentials, so a token that the kubelet replaces is in use at once.
package apiproxy

import (
	"cmp"
	"crypto/x509"
	"net"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"k8s.io/client-go/rest"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/web/auth"
)

// Mode says whose credentials a request has.
type Mode string

// The modes.
const (
	// Auth impersonates the caller.
	Auth Mode = "auth"
	// NoAuth passes on the caller's own credentials, and has none itself.
	NoAuth Mode = "noauth"
)

const port = 443

// Options are what the flags say.
type Options struct {
	Mode Mode
	VIPs []exposure.VIP
	// HasCertificateFiles says that the user gives a certificate, so the tailnet need not.
	HasCertificateFiles bool
}

type proxy struct {
	Options
	config *rest.Config
	// host is the API server's, as its URL has it.
	host     string
	endpoint exposure.Endpoint
}

// Source fails for a config that the proxy cannot follow.
func Source(config *rest.Config, opts Options) (files.Source, error) {
	if opts.Mode == NoAuth {
		config = rest.AnonymousClientConfig(config)
	}
	server, _, err := rest.DefaultServerUrlFor(config)
	const usePod = "run in a pod, or give a kubeconfig with a token or a client certificate"
	switch {
	case err != nil:
		return files.Source{}, err
	case server.Scheme != "https" || strings.Trim(server.Path, "/") != "" || config.Proxy != nil:
		return files.Source{}, exposure.Mistakef("the API server is not reached directly, at an https:// URL with no path").Cure("name its own address in the kubeconfig")
	case config.ExecProvider != nil || config.AuthProvider != nil || config.Username != "" || config.Impersonate.UserName != "":
		return files.Source{}, exposure.Mistakef("the kubeconfig's user has a plugin, a password or `as`").Cure(usePod)
	case opts.Mode == Auth && config.BearerToken+config.BearerTokenFile+config.CertFile == "" && len(config.CertData) == 0:
		return files.Source{}, exposure.Mistakef("there are no credentials to impersonate callers with").Cure(usePod)
	}
	p := proxy{Options: opts, config: config, host: server.Host}
	p.endpoint, err = exposure.ParseEndpoint(net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443")))
	paths := slices.DeleteFunc([]string{config.BearerTokenFile, config.CAFile, config.CertFile, config.KeyFile}, func(path string) bool { return path == "" })
	return files.Source{Paths: paths, Translate: p.translate}, err
}

// textOf returns what was read from path, or with no path, inline.
func textOf(read []files.File, path string, inline []byte) string {
	if i := slices.IndexFunc(read, func(f files.File) bool { return f.Path == path }); i >= 0 {
		return string(read[i].Data)
	}
	return string(inline)
}

func (p proxy) translate(read []files.File) (exposure.Spec, *exposure.Problem) {
	c := p.config
	broken := func(path, message, cure string) (exposure.Spec, *exposure.Problem) {
		return exposure.Spec{}, new(exposure.NewProblem(exposure.Origin{File: cmp.Or(path, "the kubeconfig")}, exposure.InvalidManifest, message, cure))
	}
	token := strings.TrimSpace(textOf(read, c.BearerTokenFile, []byte(c.BearerToken)))
	if token == "" && c.BearerTokenFile != "" || !httpguts.ValidHeaderFieldValue(token) {
		return broken(c.BearerTokenFile, "the token is empty, or has several lines", "put one token in it")
	}
	secure := exposure.BackendTLS{ServerName: cmp.Or(c.ServerName, p.endpoint.Host.String()), CA: textOf(read, c.CAFile, c.CAData)}
	secure.Public = secure.CA == "" && !c.Insecure
	if (secure.CA != "" || c.CAFile != "") && !x509.NewCertPool().AppendCertsFromPEM([]byte(secure.CA)) {
		return broken(c.CAFile, "the cluster's authority is not a certificate", "give it in PEM")
	}
	if c.CertFile != "" || len(c.CertData) > 0 {
		client, err := files.ParseKeyPair(exposure.KeyPair{Cert: textOf(read, c.CertFile, c.CertData), Key: textOf(read, c.KeyFile, c.KeyData)})
		if err != nil {
			return broken(c.CertFile, "the client certificate cannot be used: "+err.Error(), "give it and its key in PEM")
		}
		secure.Client = client.Pair
	}
	return p.spec(token, secure), nil
}

func (p proxy) spec(token string, secure exposure.BackendTLS) (spec exposure.Spec) {
	origin := exposure.Origin{Field: "--kube-api-proxy"}
	rule := exposure.Rule{
		Origin: origin, Match: exposure.Match{Kind: exposure.Prefix, Path: "/"},
		Action: exposure.ProxyTo(exposure.Backend{Pool: spec.Pools.Add(p.endpoint), Scheme: exposure.HTTPS, TLS: secure}),
		Filters: exposure.Filters{
			AppCaps: auth.KubeCapabilities(), Edits: &exposure.Edits{Host: exposure.Template(p.host)},
			KubeAPI: &exposure.KubeAPI{Impersonate: p.Mode == Auth, Token: token},
		},
	}
	spec.Expose(exposure.Site{
		Listeners:    []exposure.Listener{{Port: port, Kind: exposure.KindHTTPS, Rules: []exposure.Rule{rule}}},
		Certificates: []exposure.Certificate{{Origin: origin, Host: exposure.NodeHost, Implied: p.HasCertificateFiles}},
	}, p.VIPs...)
	return spec
}
