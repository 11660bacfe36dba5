{{/*
The file for --namespace-settings, as JSON, or nothing. With nodePerObject, tags end it as every namespace's
setting: the pod's OAuth client would otherwise give a node any tag that an object asks for.
*/}}
{{- define "tsappliance.namespaceSettings" -}}
{{- $entries := .Values.namespaceSettings | default list -}}
{{- if and .Values.nodePerObject .Values.tags (not .Values.ignoreObjectTags) -}}
{{- $entries = append $entries (dict "namespaces" (list "*") "tags" .Values.tags) -}}
{{- end -}}
{{- with $entries }}{{ toPrettyJson . }}{{ end -}}
{{- end }}

{{/* Empty unless the settings choose namespaces by label. */}}
{{- define "tsappliance.settingsUseLabels" -}}
{{- range .Values.namespaceSettings }}{{ if .labels }}true{{ end }}{{ end -}}
{{- end }}
