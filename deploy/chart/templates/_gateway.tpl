{{/* Empty unless Gateways are served. */}}
{{- define "tsappliance.gateway" -}}
{{- if regexMatch "(^| )gateway(/| |$)" (join " " (.Values.watch | default list)) }}true{{ end -}}
{{- end }}

{{/* The rules for what Gateways bring with them, in one namespace or across the cluster. */}}
{{- define "tsappliance.routeRules" -}}
- apiGroups: [gateway.networking.k8s.io]
  resources: [httproutes, grpcroutes, tlsroutes, tcproutes, udproutes, referencegrants, backendtlspolicies]
  verbs: [list, watch]
- apiGroups: [gateway.networking.k8s.io]
  resources: [httproutes/status, grpcroutes/status, tlsroutes/status, tcproutes/status, udproutes/status, backendtlspolicies/status]
  verbs: [patch]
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
