package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/source/sidecar"
)

// conflict is a row of the table: settings that do not go together, and what to tell the user.
type conflict struct {
	applies bool
	message string
}

// checkConflicts returns the first that applies. docs/reference.md lists those between features.
func (s *settings) checkConflicts() error {
	for _, c := range slices.Concat(s.credentialConflicts(), s.modeConflicts(), s.contradictions(), s.idleFlags()) {
		if c.applies {
			return usagef("%s", c.message)
		}
	}
	return nil
}

func (s *settings) credentialConflicts() []conflict {
	c, client := s.credentials, s.credentials.ClientVariable()
	lacksTags := client != "" && len(s.Node.Tags) == 0 && !s.readsObjects() && !s.onlyCleans // objects have default tags
	return []conflict{
		{s.audience != "" && c.IDToken == "",
			"TS_AUDIENCE: no cloud is asked for a token; mount one for that audience, and set TS_ID_TOKEN=file:PATH"},
		{c.AuthKey != "" && (c.ClientID != "" || client != ""),
			"TS_AUTHKEY and an OAuth client (TS_CLIENT_ID, TS_CLIENT_SECRET, TS_ID_TOKEN) are both set; keep one"},
		{c.ClientSecret != "" && c.IDToken != "", "TS_CLIENT_SECRET and TS_ID_TOKEN are both set; keep one"},
		{c.ClientID != "" && client == "", "TS_CLIENT_ID is set without TS_CLIENT_SECRET or TS_ID_TOKEN; add one of them"},
		{c.IDToken != "" && c.ClientID == "", "TS_ID_TOKEN is set without TS_CLIENT_ID; set that to the federated identity's client ID"},
		{lacksTags && s.sidecar != nil, client + ": an OAuth client can only add tagged nodes; add --advertise-tags=tag:NAME to TS_EXTRA_ARGS"},
		{lacksTags, client + ": an OAuth client can only add tagged nodes; set --tags to tags that it owns"},
	}
}

// modeConflicts are those of a sidecar, of a node for each object, and of the API proxy.
func (s *settings) modeConflicts() []conflict {
	where, hasSource := s.Files.Select, s.hasLocalObjects() || len(s.Cluster.Watch) > 0 || s.surveys
	isSidecar, perObject, apiProxy := s.sidecar != nil, s.PerObject.NodePerObject && !s.onlyCleans, s.KubeAPIProxy != ""
	return []conflict{
		{isSidecar && where.addressFlag() != "", "TSAPPLIANCE_ARGS: " + where.addressFlag() + ": " + sidecar.OnlyOwnAddress},
		{isSidecar && (s.Expose.IsSet() || hasSource),
			"TSAPPLIANCE_ARGS exposes something; do that with the TS_ variables, or use `tsappliance run`"},
		{isSidecar && s.sidecar.StateInMemory && !s.Node.Ephemeral,
			"--state=mem: the node's keys would be stored all the same; unset TS_STATE_DIR and set TS_KUBE_SECRET empty, or remove the flag"},

		{s.Files.Apps.isSet() && !perObject, "--apps and --docker give each app a node, and the other objects would get one too; add --node-per-object"},
		{s.Files.Apps.isSet() && s.Cluster.Lease != "", "--apps and --docker are for one process; leave out --lease"},
		{perObject && s.serveConfig != "", "--node-per-object is for manifests; leave out --serve-config"},
		{perObject && !hasSource, "--node-per-object needs objects; use `tsappliance run` with -f or --watch"},
		{perObject && s.Engine.Engine == "kernel", "--node-per-object runs its nodes in the userspace engine; leave out --engine kernel"},
		{perObject && s.Cluster.Lease != "" && s.needsOnePod() != "" && where.ProxyGroup == "" && !s.Cluster.watchesEgress(), // for those it names the group
			"--node-per-object with --lease moves nodes between pods, and " + s.needsOnePod() + " ties them to one; leave out one of the two"},
		{perObject && s.Endpoints.isSet(),
			"an endpoint leads to one port, and with --node-per-object each node has its own; leave out --advertise-endpoint and --endpoint-service"},
		{perObject && s.Node.hasPort(), "--wireguard-port is one port, and with --node-per-object each node chooses and keeps its own; leave it out"},
		{perObject && s.Node.Hostname != "" && !s.usesHomeNode(),
			"--hostname or TS_HOSTNAME names one node, and with --node-per-object each object names its own; leave it out"},
		{perObject && (len(where.VIP) > 0 || where.Service != "") && !s.Expose.Listens(),
			"--node-per-object gives each object an address of its own, so --vip and --service have nothing to serve; " +
				"leave them out, run with a flag such as --tcp, or give objects the annotation tailscale.com/expose-via-vip"},

		{apiProxy && (isSidecar || s.Expose.IsSet() || s.readsObjects() || s.Egress.IsSet()),
			"--kube-api-proxy serves nothing else, since its rights are the cluster's; run another appliance for the rest"},
		{apiProxy && where.VIPPool != "", "--vip-pool is for Gateways; with --kube-api-proxy, use --vip or --service"},
		{apiProxy && where.DefaultTLSSecret != "", "--default-tls-secret is for Ingresses; with --kube-api-proxy, use --tls-cert and --tls-key"},
		{apiProxy && len(where.VIP) > 0 && where.Service == "" && !s.Files.Certificates.isSet(),
			"--kube-api-proxy: the tailnet has no certificate for a plain VIP; add --tls-cert and --tls-key, or use --service"},
	}
}

func (s *settings) contradictions() []conflict {
	where, cluster, tls := s.Files.Select, s.Cluster, s.Files.Certificates
	return []conflict{
		{s.serveConfig != "" && len(s.Files.File) > 0, "-f and --serve-config exclude each other; check one at a time"},
		{where.Service != "" && len(where.VIP) > 0, "--service " + where.Service + " and --vip exclude each other; keep one"},
		{where.VIPPool != "" && where.ProxyGroup != "", "--vip-pool is not used in a proxy group, whose Gateways get Tailscale Services; leave it out"},
		{s.Expose.ExitNode && s.Egress.UseExitNode != "",
			"--exit-node makes this node an exit node, so it cannot use " + s.Egress.UseExitNode + " as one; keep one of the two flags"},
		{len(s.Expose.DNAT) > 1, fmt.Sprintf("--dnat: %q is a second backend; give one, or a DNS name with several addresses", second(s.Expose.DNAT))},
		{len(tls.TLSCert) != len(tls.TLSKey), fmt.Sprintf("there are %d --tls-cert and %d --tls-key; give one key for each certificate, in the same order",
			len(tls.TLSCert), len(tls.TLSKey))},
		{cluster.StateSecret != "" && s.Node.Ephemeral, "--state-secret " + cluster.StateSecret + " and --ephemeral exclude each other; keep one"},
		{cluster.isWide() && len(cluster.Namespace) > 1, "--namespace " + second(cluster.Namespace) +
			" has no effect beside --all-namespaces or --namespace-selector; give only the one that keeps the state"},
	}
}

// idleFlags are those that would have no effect without another.
func (s *settings) idleFlags() []conflict {
	expose, where, cluster := s.Expose, s.Files.Select, s.Cluster
	onlyFlags := expose.IsSet() && !s.readsObjects()
	hasPort := func(port string, lists ...[]string) bool {
		return slices.ContainsFunc(slices.Concat(lists...), func(text string) bool { return strings.HasPrefix(text, port+"=") })
	}
	wholeKind := s.watchesGroup() || slices.ContainsFunc(cluster.Watch, func(text string) bool { return !strings.Contains(text, "/") })
	return []conflict{
		{where.ServicePerObject && where.ProxyGroup == "", "--service-per-object needs a group to host the Services; add --proxy-group NAME"},
		{s.PerObject.NodePerObject && s.Egress.IsSet() && !s.Egress.Listens() && !cluster.watchesEgress() && !s.hasLocalObjects(),
			"with --node-per-object, --accept-routes and --use-exit-node are only for egress; add --egress, a proxy or --watch egress"},
		{len(s.Files.Apps.DockerFunnel)+len(s.Files.Apps.DockerAuthkey) > 0 && s.Files.Apps.Docker == "", "--docker-funnel and --docker-authkey have no labels to apply to; add --docker"},
		{s.Files.Apps.Local != "" && !s.Files.Apps.isSet(), "--local has no apps to serve; add --apps or --docker"},
		{len(s.Host.Adopt) > 0 && !s.PerObject.NodePerObject, "--adopt is for the nodes of apps; for one node, give its directory to --state-dir"},
		{where.NamespaceSettings != "" && s.Files.Apps.isSet() && len(s.Files.File)+len(cluster.Watch) == 0,
			"--namespace-settings is for Kubernetes objects, and would not restrict --apps or --docker; leave it out"},
		{where.NamespaceSettings != "" && !s.readsObjects(), "--namespace-settings has no objects to apply to; add -f or --watch"},
		{s.Engine.Engine != "kernel" && cmp.Or(s.Engine.Firewall, "auto") != "auto",
			"--firewall " + s.Engine.Firewall + " is for the kernel engine; add --engine kernel"},
		{expose.ProxyProtocol != "" && len(expose.DNAT)+len(expose.TCP) == 0,
			"--proxy-protocol " + expose.ProxyProtocol + " has no TCP backend to apply to; add --dnat or --tcp"},
		{len(expose.AcceptAppCaps) > 0 && len(expose.HTTP)+len(expose.HTTPS) == 0,
			"--accept-app-caps has no backend to apply to; add --http or --https, or in a manifest use the annotation"},
		{expose.Funnel && len(expose.HTTPS) == 0, "--funnel has nothing to publish; add --https 443=URL, or in a manifest use the annotation"},
		{onlyFlags && where.DefaultTLSSecret != "",
			"--default-tls-secret is for Ingresses; with flags that expose something, use --tls-cert and --tls-key"},
		{onlyFlags && expose.Listens() && where.HTTPRedirect && (!hasPort("443", expose.HTTPS) || hasPort("80", expose.HTTP, expose.HTTPS, expose.TCP)),
			"--http-redirect sends port 80 to port 443; add --https 443=URL, and give port 80 to no other flag"},
		{onlyFlags && !expose.Listens() && (len(where.VIP) > 0 || where.Service != ""), strings.Join(where.VIP, ",") + where.Service +
			" has nothing to serve, since routes have addresses of their own; add --dnat, --tcp, --udp, --http or --https"},
		{s.Endpoints.EndpointService != "" && !s.Node.hasPort() && len(s.Endpoints.AdvertiseEndpoint) == 0,
			"--endpoint-service needs a fixed port for the Service to lead to; add --wireguard-port 41641"},
		{cluster.watchesEgress() && cluster.EgressSelector == "",
			"--watch egress makes Services that lead to this appliance's pods; give their labels with --egress-selector"},
		{!cluster.watchesEgress() && cluster.EgressSelector != "", "--egress-selector has no Services to apply to; add --watch egress"},
		{cluster.isWide() && !wholeKind,
			"--all-namespaces and --namespace-selector need a whole kind to look for; add --watch ingress, or --proxy-group"},
	}
}

func second(values []string) string {
	if len(values) < 2 {
		return ""
	}
	return values[1]
}

// needsOnePod returns a flag under which the nodes cannot move to another pod, or "".
func (s *settings) needsOnePod() string {
	switch {
	case s.Node.Ephemeral:
		return "--ephemeral"
	case s.Node.StateDir != "":
		return "--state-dir"
	case s.Socket != "":
		return "--socket"
	case s.Egress.Listens() || s.Cluster.watchesEgress():
		return "egress"
	}
	return ""
}

// spreadsApps reports whether several pods may share the nodes.
func (s *settings) spreadsApps() bool {
	return s.PerObject.NodePerObject && s.Cluster.Lease != "" && s.needsOnePod() == ""
}

func (s *settings) readsObjects() bool {
	return s.hasLocalObjects() || len(s.Cluster.Watch) > 0 || s.Files.Select.ProxyGroup != "" || s.surveys
}

// watchesGroup reports whether a proxy group is looked for in the cluster, as it is unless only files are read.
func (s *settings) watchesGroup() bool {
	return s.Files.Select.ProxyGroup != "" && (!s.hasLocalObjects() || len(s.Cluster.Watch) > 0)
}

// usesHomeNode reports whether a flag gives the home node work beside a node for each object.
func (s *settings) usesHomeNode() bool {
	return s.Expose.IsSet() || len(s.PageAllow) > 0 || s.Egress.Listens() || s.Socket != "" || s.Cluster.watchesEgress() || s.Files.Select.addressFlag() != ""
}
