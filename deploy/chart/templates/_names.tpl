{{/* A StatefulSet with a name of more than 52 characters cannot label its pods. */}}
{{- define "tsappliance.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-tsappliance" .Release.Name) (contains "tsappliance" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 52 -}}
{{- printf "%s-%s" (trunc 43 $name) (sha256sum $name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{/* authKey, oauth, federated, or empty with no credentials. */}}
{{- define "tsappliance.authType" -}}
{{- with .Values.auth -}}
{{- if .existingSecret }}{{ .type }}{{ else if .authKey }}authKey{{ else if .clientSecret }}oauth{{ else if .audience }}federated{{ end -}}
{{- end -}}
{{- end }}

{{/* Selects the pods that serve, and not the cleanup hook's. */}}
{{- define "tsappliance.selector" -}}
app.kubernetes.io/name: tsappliance
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: appliance
{{- end }}

{{- define "tsappliance.labels" -}}
app.kubernetes.io/name: tsappliance
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/*
The templates below, and those in _access.tpl and _pod.tpl, serve both the
appliance and the cleanup hook. Their argument is a dict of root (the chart's
context), name (of the objects), hook (true for the cleanup hook) and namespace
(only for one other than the release's).
*/}}
{{- define "tsappliance.metadata" -}}
name: {{ .name | quote }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
{{ include "tsappliance.marks" . }}
{{- end }}

{{- define "tsappliance.marks" -}}
labels:
  {{- include "tsappliance.labels" .root | nindent 2 }}
{{- if and .hook .namespace }}
{{- /*
Helm gives up on all hooks if it cannot create one, as in a namespace that has been
deleted. So these are installed with the release, and outlive it until the hook has run.
*/}}
annotations:
  helm.sh/resource-policy: keep
{{- else if .hook }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-weight: {{ .weight | default 0 | quote }}
{{- end }}
{{- end }}
