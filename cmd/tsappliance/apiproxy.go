package main

import (
	"slices"

	"github.com/tsappliance/tsappliance/appliance"
	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/apiproxy"
)

// apiProxySource is for a run with --kube-api-proxy. other is the source of the other flags, if any.
func (c *runCommand) apiProxySource(other appliance.Source) (appliance.Source, error) {
	_, selection, _ := c.Expose.Files.source() // they were checked for other
	outbound, err := c.Egress.outbound()
	switch {
	case err != nil:
		return nil, err
	case c.KubeAPIProxy != apiproxy.Auth && c.KubeAPIProxy != apiproxy.NoAuth:
		return nil, usagef("--kube-api-proxy: %q is not a mode; use auth or noauth", c.KubeAPIProxy)
	case other != nil || c.sidecar != nil || len(c.Cluster.Watch) > 0 || selection.ProxyGroup != "" || asksForOutbound(outbound):
		return nil, usagef("--kube-api-proxy serves nothing else, since its rights are the cluster's; run another appliance for the rest")
	case selection.Gateways.Pool.IsValid():
		return nil, usagef("--vip-pool is for Gateways; with --kube-api-proxy, use --vip or --service")
	case selection.DefaultTLSSecret.Name != "":
		return nil, usagef("--default-tls-secret is for Ingresses; with --kube-api-proxy, use --tls-cert and --tls-key")
	}
	opts := apiproxy.Options{Mode: c.KubeAPIProxy, VIPs: selection.VIPs, HasCertificateFiles: selection.HasCertificateFiles}
	if !opts.HasCertificateFiles && slices.ContainsFunc(opts.VIPs, isPlainVIP) {
		return nil, usagef("--kube-api-proxy: the tailnet has no certificate for a plain VIP; add --tls-cert and --tls-key, or use --service")
	}
	config, _, err := c.Cluster.restConfig()
	if err != nil {
		return nil, usagef("--kube-api-proxy: %w; run it in a pod, or give --kubeconfig", err)
	}
	credentials, err := apiproxy.Source(config, opts)
	if err != nil {
		return nil, usagef("--kube-api-proxy: %w", err)
	}
	source, err := follow("--kube-api-proxy", credentials)
	if err == nil && selection.HTTPRedirect {
		source = redirecting(source)
	}
	return source, err
}

func isPlainVIP(vip exposure.VIP) bool { return vip.Addr.IsValid() }
