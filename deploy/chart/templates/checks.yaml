{{- /* Mistakes that span values, for which a schema's message would be no help. */}}
{{- $auth := .Values.auth }}
{{- $watch := .Values.watch | default list }}
{{- $wholeKind := or (has "ingress" $watch) (has "service" $watch) (has "connector" $watch) (has "egress" $watch) (has "gateway" $watch) }}
{{- $group := dig "proxyGroup" "" (.Values.egress | default dict) }}
{{- $apiProxy := include "tsappliance.apiProxy" . }}
{{- $direct := .Values.direct | default dict }}
{{- if not (or .Values.watch .Values.proxyGroup .Values.extraArgs $apiProxy) }}
{{- fail "watch is empty: name what to serve, as in --set 'watch={ingress/web}'" }}
{{- end }}
{{- if gt (len (compact (list $auth.existingSecret $auth.authKey $auth.clientSecret $auth.audience))) 1 }}
{{- fail "auth: set only one of existingSecret, authKey, clientSecret and audience" }}
{{- end }}
{{- if ne (empty $auth.clientID) (empty (or $auth.clientSecret $auth.audience)) }}
{{- fail "auth: set clientID together with clientSecret, or with audience" }}
{{- end }}
{{- if and $apiProxy (or .Values.watch .Values.proxyGroup .Values.nodePerObject .Values.inCluster.enabled .Values.defaultTLSSecret) }}
{{- fail "kubeAPIProxy serves nothing else, since its rights are the cluster's; unset watch, proxyGroup, nodePerObject, inCluster and defaultTLSSecret, and install another release for those" }}
{{- end }}
{{- if and $apiProxy (or .Values.vipPool .Values.annotatedVIPs (dig "acceptRoutes" false (.Values.egress | default dict))) }}
{{- fail "kubeAPIProxy has no objects and no egress; unset vipPool, annotatedVIPs and egress.acceptRoutes, and for replicas set vips or service" }}
{{- end }}
{{- if and (ne (include "tsappliance.wireguardPort" .) "41641") (not (contains "--wireguard-port" (include "tsappliance.directArgs" .))) }}
{{- fail "direct.port has no effect without direct.via or direct.endpoints, or with nodePerObject; unset it" }}
{{- end }}
{{- $apiProxySecret := include "tsappliance.apiProxySecret" (dict "root" .) }}
{{- if and $apiProxySecret (not $apiProxy) }}
{{- fail "kubeAPIProxy.tlsSecret has no proxy to serve it; set kubeAPIProxy.mode" }}
{{- end }}
{{- if and $apiProxy .Values.vips (not $apiProxySecret) }}
{{- fail "kubeAPIProxy: the tailnet has no certificate for vips; set kubeAPIProxy.tlsSecret, or use service" }}
{{- end }}
{{- if and $apiProxy (or $auth.clientID (and $auth.existingSecret (eq $auth.type "oauth"))) (not .Values.tags) }}
{{- fail "tags: an OAuth client can only add tagged nodes; set tags to some that it owns" }}
{{- end }}
{{- if and (or $direct.nodePort $direct.annotations) (not (include "tsappliance.udpServices" .)) }}
{{- fail "direct.nodePort and direct.annotations are for a Service; set direct.via to NodePort or LoadBalancer" }}
{{- end }}
{{- if and $direct.loadBalancerClass (ne (include "tsappliance.via" .) "LoadBalancer") }}
{{- fail "direct.loadBalancerClass is for a load balancer; set direct.via to LoadBalancer" }}
{{- end }}
{{- if and (eq (include "tsappliance.via" .) "hostNetwork") (or (eq .Values.engine "kernel") .Values.inCluster.enabled (include "tsappliance.egress" .)) }}
{{- fail "direct.via: with hostNetwork, the kernel engine, inCluster and egress would change or open the node's own network; use hostPort" }}
{{- end }}
{{- if and .Values.nodePerObject (or $direct.endpoints (not (has (include "tsappliance.via" .) (list "" "hostNetwork")))) }}
{{- fail "direct: with nodePerObject each node has a port of its own, which no Service or host port covers; set direct.via=hostNetwork, and no endpoints" }}
{{- end }}
{{- if and .Values.ephemeral .Values.stateSecret }}
{{- fail "stateSecret: an ephemeral node keeps no state; unset one of the two" }}
{{- end }}
{{- if and .Values.vips .Values.service }}
{{- fail "vips and service exclude each other; unset one of the two" }}
{{- end }}
{{- if and (ne .Values.engine "kernel") (or (ne .Values.firewall "auto") .Values.kernel.ipv6Forwarding .Values.kernel.privileged) }}
{{- fail "firewall, kernel.ipv6Forwarding and kernel.privileged are for the kernel engine; set engine=kernel, or unset them" }}
{{- end }}
{{- if and (or $group (include "tsappliance.egressDNS" .)) (not (include "tsappliance.egress" .)) }}
{{- fail "egress: these values are for egress Services; add egress to watch" }}
{{- end }}
{{- if and .Values.inCluster.enabled (include "tsappliance.egress" .) }}
{{- fail "inCluster opens ports 80 and 443 to every pod, and an egress Service could take them; install one release for each" }}
{{- end }}
{{- if and $group .Values.proxyGroup (ne $group .Values.proxyGroup) }}
{{- fail "egress.proxyGroup: a release is one group, and proxyGroup names another; install one release for each" }}
{{- end }}
{{- if .Values.nodePerObject }}
{{- if and (include "tsappliance.several" .) .Values.ephemeral }}
{{- fail "replicas: an ephemeral node keeps no state, so nodePerObject cannot move it to another pod; unset ephemeral, or set replicas=1" }}
{{- end }}
{{- with and (include "tsappliance.several" .) (include "tsappliance.singlePodCause" .) }}
{{- fail (printf "replicas: %s needs a node in every pod, and with nodePerObject each node runs in only one; move it to another release, or set replicas=1" .) }}
{{- end }}
{{- if and (or .Values.vips .Values.service) (not .Values.extraArgs) }}
{{- fail "nodePerObject gives each object an address of its own, so vips and service have nothing to serve; add a flag such as --tcp to extraArgs, or unset them" }}
{{- end }}
{{- if and .Values.hostname (not (or .Values.proxyGroup .Values.vipPool .Values.pageAllow .Values.extraArgs (include "tsappliance.egress" .))) }}
{{- fail "hostname is for a single node, and with nodePerObject each object names its own; unset it" }}
{{- end }}
{{- if or (eq .Values.engine "kernel") .Values.inCluster.enabled }}
{{- fail "engine=kernel and inCluster.enabled are for a single node; unset them, or nodePerObject" }}
{{- end }}
{{- end }}
{{- if and .Values.namespaceSettings (not (or .Values.watch .Values.proxyGroup)) }}
{{- fail "namespaceSettings has no objects to apply to; set watch or proxyGroup, or unset it" }}
{{- end }}
{{- if and .Values.servicePerObject (not .Values.proxyGroup) }}
{{- fail "servicePerObject needs a group to host the Services; set proxyGroup to a name for it" }}
{{- end }}
{{- if include "tsappliance.everywhere" . }}
{{- if .Values.namespaces }}
{{- fail "namespaces has no effect beside allNamespaces or namespaceSelector; unset it" }}
{{- end }}
{{- if not (or .Values.proxyGroup $wholeKind) }}
{{- fail "allNamespaces and namespaceSelector need a whole kind to look for, as in --set 'watch={ingress}'" }}
{{- end }}
{{- end }}
{{- if include "tsappliance.numbered" . }}
{{- if not (or (include "tsappliance.sharesAddress" .) (eq (join "," $watch) "egress")) }}
{{- fail "replicas: several replicas need a shared address; set vips, service or proxyGroup, or annotatedVIPs=true if the watched objects carry tailscale.com/expose-via-vip" }}
{{- end }}
{{- if .Values.stateSecret }}
{{- fail "stateSecret: each replica keeps its state in a Secret named after its pod; unset stateSecret, or set replicas=1" }}
{{- end }}
{{- if gt (len (printf "%s-%d" .Values.hostname (sub .Values.replicas 1))) 63 }}
{{- fail "hostname: with a replica's -ORDINAL it has more than 63 characters; shorten it" }}
{{- end }}
{{- end }}
{{- if and (include "tsappliance.furtherNamespaces" . | fromJsonArray) .Values.watch (not .Values.proxyGroup) }}
{{- if not $wholeKind }}
{{- fail "namespaces: KIND/NAME is looked for only in the release's namespace; watch a whole kind, as in --set 'watch={ingress}'" }}
{{- end }}
{{- end }}
{{- $domain := .Values.domain | default dict }}
{{- if and (not $domain.name) (values $domain | compact) }}
{{- fail "domain: the other values have no effect without domain.name; set it" }}
{{- end }}
{{- if and $domain.name (not $domain.existingSecret) (not .Values.extraEnv) }}
{{- fail "domain.name needs a DNS provider; set domain.existingSecret to a Secret with its variables, such as CF_DNS_API_TOKEN" }}
{{- end }}
{{- if and $domain.records .Values.ephemeral (not (include "tsappliance.lease" .)) }}
{{- fail "domain.records needs stored state, to know its records after a restart; unset ephemeral" }}
{{- end }}
