{{/*
The rules for one watched kind. The argument also has kind, group and resource.
An empty resourceNames allows every name, so no list here may be left empty.
*/}}
{{- define "tsappliance.kindRules" -}}
{{- $all := has .kind .root.Values.watch }}
{{- $names := list }}
{{- range .root.Values.watch }}
{{- if hasPrefix (printf "%s/" $.kind) . }}{{ $names = append $names (base .) }}{{ end }}
{{- end }}
{{- if or $all $names }}
- apiGroups: [{{ .group | quote }}]
  resources: [{{ .resource }}]
  {{- if not $all }}
  resourceNames: {{ toJson $names }}
  {{- end }}
  verbs: [list, watch]
- apiGroups: [{{ .group | quote }}]
  resources: [{{ .resource }}/status]
  {{- if not $all }}
  resourceNames: {{ toJson $names }}
  {{- end }}
  verbs: [patch]
{{- end }}
{{- end }}

{{- define "tsappliance.rules" -}}
{{- $values := .root.Values }}
{{- $ingresses := include "tsappliance.kindRules" (dict "root" .root "kind" "ingress" "group" "networking.k8s.io" "resource" "ingresses") }}
{{- $services := include "tsappliance.kindRules" (dict "root" .root "kind" "service" "group" "" "resource" "services") }}
{{- $ingresses }}
{{- $services }}
{{- include "tsappliance.kindRules" (dict "root" .root "kind" "connector" "group" "tsappliance.io" "resource" "connectors") }}
{{- if not .hook }}
{{- if $ingresses }}
# An Ingress may name any Service as its backend.
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
{{- end }}
{{- if or $ingresses $services }}
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- end }}
{{- with $values.tlsSecrets }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: {{ toJson . }}
  verbs: [list, watch]
{{- end }}
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}
{{- with include "tsappliance.stateSecret" .root }}
# The Secret is made by server-side apply, so the name limits create as well.
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ quote . }}]
  verbs: [get, list, watch, patch, create{{ if $.hook }}, delete{{ end }}]
{{- end }}
{{- end }}

{{- define "tsappliance.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ .name | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{/* A ServiceAccount, its permissions, and the inline credentials. */}}
{{- define "tsappliance.access" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tsappliance.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tsappliance.metadata" . | nindent 2 }}
rules:
  {{- include "tsappliance.rules" . | trim | default "[]" | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "tsappliance.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ .name | quote }}
{{ include "tsappliance.subjects" . }}
{{- $clusterRules := include "tsappliance.kindRules" (dict "root" .root "kind" "connector.tailscale.com" "group" "tailscale.com" "resource" "connectors") }}
{{- if $clusterRules }}
{{- $clusterName := printf "%s:%s" .root.Release.Namespace .name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $clusterName }}
  {{- include "tsappliance.marks" . | nindent 2 }}
rules:
  {{- $clusterRules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $clusterName }}
  {{- include "tsappliance.marks" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ quote $clusterName }}
{{ include "tsappliance.subjects" . }}
{{- end }}
{{- $auth := .root.Values.auth }}
{{- if or $auth.authKey $auth.clientSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "tsappliance.metadata" (dict "root" .root "hook" .hook "name" (printf "%s-auth" .name)) | nindent 2 }}
data:
  {{- if $auth.authKey }}
  authkey: {{ b64enc $auth.authKey | quote }}
  {{- else }}
  client_id: {{ b64enc $auth.clientID | quote }}
  client_secret: {{ b64enc $auth.clientSecret | quote }}
  {{- end }}
{{- end }}
{{- end }}
