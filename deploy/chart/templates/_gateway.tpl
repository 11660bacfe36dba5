{{/* Empty unless Gateways are served. */}}
{{- define "tsappliance.gateway" -}}
{{- if regexMatch "(^| )gateway(/| |$)" (join " " (.Values.watch | default list)) }}true{{ end -}}
{{- end }}

{{/* The rules for what Gateways bring with them, in one namespace or across the cluster. */}}
{{- define "tsappliance.routeRules" -}}
- apiGroups: [gateway.networking.k8s.io]
  resources: [listenersets, httproutes, grpcroutes, tlsroutes, tcproutes, udproutes, referencegrants, backendtlspolicies]
  verbs: [list, watch]
- apiGroups: [gateway.networking.k8s.io]
  resources: [listenersets/status, httproutes/status, grpcroutes/status, tlsroutes/status, tcproutes/status, udproutes/status, backendtlspolicies/status]
  verbs: [patch]
# A route that one of these restricts is refused. If the cluster has one of the kinds and it cannot be read, all routes are.
- apiGroups: [gateway.envoyproxy.io]
  resources: [securitypolicies, clienttrafficpolicies, envoyextensionpolicies]
  verbs: [list, watch]
- apiGroups: [security.istio.io]
  resources: [authorizationpolicies, requestauthentications]
  verbs: [list, watch]
- apiGroups: [extensions.istio.io]
  resources: [wasmplugins]
  verbs: [list, watch]
- apiGroups: [kuadrant.io]
  resources: [authpolicies]
  verbs: [list, watch]
- apiGroups: [extensions.kuadrant.io]
  resources: [oidcpolicies]
  verbs: [list, watch]
- apiGroups: [gateway.kgateway.dev]
  resources: [trafficpolicies]
  verbs: [list, watch]
- apiGroups: [agentgateway.dev]
  resources: [agentgatewaypolicies]
  verbs: [list, watch]
- apiGroups: [networking.gke.io]
  resources: [gcpbackendpolicies, gcpauthzpolicies]
  verbs: [list, watch]
- apiGroups: [application-networking.k8s.aws]
  resources: [iamauthpolicies]
  verbs: [list, watch]
- apiGroups: [microgateway.airlock.com]
  resources: [accesscontrolpolicies]
  verbs: [list, watch]
- apiGroups: [consul.hashicorp.com]
  resources: [gatewaypolicies]
  verbs: [list, watch]
# A policy or a Gateway may name any ConfigMap as its authority.
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch]
{{- end }}

{{- define "tsappliance.gatewayClassRules" -}}
{{- if and (include "tsappliance.gateway" .) (dig "read" true (.Values.gatewayClass | default dict)) }}
- apiGroups: [gateway.networking.k8s.io]
  resources: [gatewayclasses]
  verbs: [list, watch]
- apiGroups: [gateway.networking.k8s.io]
  resources: [gatewayclasses/status]
  verbs: [patch]
# A listener may choose its routes by their namespaces' labels.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch]
{{- end }}
{{- end }}
