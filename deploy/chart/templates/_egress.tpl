{{/* Empty unless egress Services are carried. */}}
{{- define "tsappliance.egress" -}}
{{- if has "egress" (.Values.watch | default list) }}true{{ end -}}
{{- end }}

{{/* Empty unless the pods answer for the targets' names. */}}
{{- define "tsappliance.egressDNS" -}}
{{- if dig "dns" "enabled" false (.Values.egress | default dict) }}true{{ end -}}
{{- end }}

{{/* The labels of the pods, as a flag takes them. */}}
{{- define "tsappliance.selectorText" -}}
{{- $pairs := list }}
{{- range $key, $value := include "tsappliance.selector" . | fromYaml }}
{{- $pairs = append $pairs (printf "%s=%s" $key $value) }}
{{- end }}
{{- join "," $pairs }}
{{- end }}

{{/* Who may call through the pods, unless the values say: the watched namespaces, less the release's own pods. */}}
{{- define "tsappliance.egressCallers" -}}
{{- $namespaces := dict }}
{{- if .Values.namespaceSelector }}
  {{- $labels := dict }}
  {{- range splitList "," .Values.namespaceSelector }}
    {{- if not (regexMatch "^[^=!() ]+=[^=!() ]*$" (trim .)) }}
      {{- fail "egress.networkPolicy.from: namespaceSelector is more than a list of LABEL=VALUE, so say here who may call" }}
    {{- end }}
    {{- $pair := splitList "=" (trim .) }}
    {{- $_ := set $labels (first $pair) (last $pair) }}
  {{- end }}
  {{- $namespaces = dict "matchLabels" $labels }}
{{- else if not .Values.allNamespaces }}
  {{- $names := prepend (include "tsappliance.furtherNamespaces" . | fromJsonArray) .Release.Namespace }}
  {{- $namespaces = dict "matchExpressions" (list (dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" $names)) }}
{{- end -}}
- namespaceSelector: {{ toJson $namespaces }}
  # Or a peer could come in through one appliance, and go out through this one.
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: NotIn, values: [tsappliance]}
{{- end }}
