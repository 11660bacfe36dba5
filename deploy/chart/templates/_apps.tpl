{{/* The setting that keeps nodePerObject in a single pod, as the user would name it, or empty. */}}
{{- define "tsappliance.singlePodCause" -}}
{{- $args := join " " (.Values.extraArgs | default list) -}}
{{- $flag := regexFind "(^| )--(egress|egress-udp|egress-dns|socks5|http-proxy|socket|watch[= ]egress)([= ]|$)" $args -}}
{{- if .Values.ephemeral -}}
ephemeral
{{- else if include "tsappliance.egress" . -}}
egress in watch
{{- else if $flag -}}
{{- trimAll " =" $flag }} in extraArgs
{{- end -}}
{{- end }}

{{/* Empty unless the pods share the objects' nodes, and hand them over. One replica does so in a rollout. */}}
{{- define "tsappliance.spreadsApps" -}}
{{- if and .Values.nodePerObject (not (include "tsappliance.singlePodCause" .)) }}true{{ end -}}
{{- end }}

{{/* The pod's tolerations, as a JSON list. Kubernetes would otherwise wait 300 s to replace the pod of a lost machine. */}}
{{- define "tsappliance.tolerations" -}}
{{- $own := .root.Values.tolerations | default list }}
{{- $all := $own }}
{{- if and (include "tsappliance.spreadsApps" .root) (not .hook) }}
  {{- range $key := list "node.kubernetes.io/unreachable" "node.kubernetes.io/not-ready" }}
    {{- $covered := false }}
    {{- range $own }}
      {{- $forAnyKey := and (not .key) (has (.effect | default "") (list "" "NoExecute")) }}
      {{- if or $forAnyKey (eq (.key | default "") $key) }}{{ $covered = true }}{{ end }}
    {{- end }}
    {{- if not $covered }}
      {{- $all = append $all (dict "key" $key "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 30) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $all }}
{{- end }}
