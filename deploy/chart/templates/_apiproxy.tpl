{{/* auth, noauth, or empty. */}}
{{- define "tsappliance.apiProxy" -}}
{{- dig "mode" "" (.Values.kubeAPIProxy | default dict) -}}
{{- end }}

{{/* The name of its TLS Secret, or empty. The cleanup hook serves nothing, and gets none. */}}
{{- define "tsappliance.apiProxySecret" -}}
{{- if not .hook }}{{ dig "tlsSecret" "" (.root.Values.kubeAPIProxy | default dict) }}{{ end -}}
{{- end }}
