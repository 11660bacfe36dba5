{{/*
The rules for one watched kind. The argument also has kind, group and resource.
An empty resourceNames allows every name, so no list here may be left empty.
A named object is looked for only in the release's namespace.
*/}}
{{- define "tsappliance.kindRules" -}}
{{- $watch := .root.Values.watch | default list }}
{{- if .root.Values.proxyGroup }}{{ $watch = concat $watch (list "ingress" "service") }}{{ end }}
{{- $all := has .kind $watch }}
{{- $names := list }}
{{- range $watch }}
{{- if and (not $.namespace) (hasPrefix (printf "%s/" $.kind) .) }}{{ $names = append $names (base .) }}{{ end }}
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

{{/* The rules for what is served and all that it names, in one namespace or across the cluster. */}}
{{- define "tsappliance.objectRules" -}}
{{- $values := .root.Values }}
{{- $ingresses := include "tsappliance.kindRules" (dict "root" .root "namespace" .namespace "kind" "ingress" "group" "networking.k8s.io" "resource" "ingresses") }}
{{- $services := include "tsappliance.kindRules" (dict "root" .root "namespace" .namespace "kind" "service" "group" "" "resource" "services") }}
{{- $ingresses }}
{{- $services }}
{{- include "tsappliance.kindRules" (dict "root" .root "namespace" .namespace "kind" "connector" "group" "tsappliance.io" "resource" "connectors") }}
{{- $gateway := include "tsappliance.gateway" .root }}
{{- include "tsappliance.kindRules" (dict "root" .root "namespace" .namespace "kind" "gateway" "group" "gateway.networking.k8s.io" "resource" "gateways") }}
{{- if $gateway }}
{{ include "tsappliance.routeRules" . }}
{{- end }}
{{- $egress := include "tsappliance.egress" .root }}
{{- if $egress }}
# An egress Service is led to the pods by a change to its spec.
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch{{ if not .hook }}, patch{{ end }}]
- apiGroups: [""]
  resources: [services/status]
  verbs: [patch]
{{- end }}
{{- if not .hook }}
{{- if or $ingresses $gateway }}
# An Ingress or a route may name any Service as its backend.
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
{{- end }}
{{- if or $ingresses $services $egress $gateway }}
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- end }}
{{- if and $gateway $values.gatewayServices }}
- apiGroups: [""]
  resources: [services]
  verbs: [create, update, delete]
{{- end }}
{{- with $values.configMaps }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: {{ toJson . }}
  verbs: [list, watch]
{{- end }}
{{- if $values.anyTLSSecret }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
{{- else if $values.tlsSecrets }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: {{ toJson $values.tlsSecrets }}
  verbs: [list, watch]
{{- end }}
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
{{- end }}
{{- end }}

{{- define "tsappliance.clusterRules" -}}
{{- include "tsappliance.kindRules" (dict "root" .root "kind" "connector.tailscale.com" "group" "tailscale.com" "resource" "connectors") }}
{{- include "tsappliance.gatewayClassRules" .root }}
{{- if include "tsappliance.everywhere" .root }}
{{- include "tsappliance.objectRules" (dict "root" .root "hook" .hook "namespace" "all") }}
{{- end }}
{{- if and (eq (include "tsappliance.apiProxy" .root) "auth") (not .hook) }}
- apiGroups: [""]
  resources: [users, groups]
  verbs: [impersonate]
{{- end }}
{{- if or .root.Values.namespaceSelector (and (include "tsappliance.settingsUseLabels" .root) (not .hook)) }}
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch]
{{- end }}
{{- end }}

{{- define "tsappliance.rules" -}}
{{- include "tsappliance.objectRules" . }}
{{- if not .hook }}
{{- else if .namespace }}
# The hook deletes this Role and its binding once it is done with them.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles]
  resourceNames: [{{ include "tsappliance.furtherName" . | quote }}]
  verbs: [patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  resourceNames: [{{ include "tsappliance.furtherName" . | quote }}]
  verbs: [get, delete]
{{- else }}
- apiGroups: [""]
  resources: [pods]
  {{- with include "tsappliance.podNames" .root }}
  resourceNames: {{ splitList " " . | toJson }}
  {{- end }}
  verbs: [list]
{{- end }}
{{- if not .namespace }}
{{- include "tsappliance.ownRules" . }}
{{- end }}
{{- end }}

{{/* The objects that the pods make. They do so by server-side apply, so the names limit create as well. */}}
{{- define "tsappliance.ownRules" -}}
{{- $verbs := printf "[get, list, watch, patch, create%s]" (ternary "" ", delete" (empty .hook)) }}
{{- $secrets := include "tsappliance.stateSecrets" .root | splitList " " | compact }}
{{- $lease := include "tsappliance.lease" .root }}
{{- $hasLeader := $lease }}
{{- if include "tsappliance.spreadsApps" .root }}
{{- $hasLeader = or .root.Values.proxyGroup (regexMatch "(^| )--proxy-group([= ]|$)" (join " " (.root.Values.extraArgs | default list))) }}
{{- $secrets = append $secrets (printf "%s-placement" $lease) }}
# Each pod has a Lease, whose name cannot be known here.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, list, watch, create, update, delete]
{{- end }}
{{- if $hasLeader }}
{{- $secrets = append $secrets (printf "%s-shared" $lease) }}
{{- range until 8 }}{{ $secrets = append $secrets (printf "%s-certs-%d" $lease .) }}{{ end }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ quote $lease }}]
  verbs: {{ $verbs }}
{{- end }}
{{- if and .root.Values.nodePerObject (not .root.Values.ephemeral) }}
# Each object's node has a Secret, whose name cannot be known here.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, patch, create, delete]
{{- end }}
{{- if include "tsappliance.egress" .root }}
# Each egress Service has one here that selects the pods.
- apiGroups: [""]
  resources: [services]
  verbs: [{{ if not .hook }}create, update, {{ end }}delete]
{{- end }}
{{- with and (not .hook) (include "tsappliance.udpServices" .root) }}
- apiGroups: [""]
  resources: [services]
  resourceNames: {{ splitList " " . | toJson }}
  verbs: [list, watch]
{{- end }}
{{- with $secrets }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: {{ toJson . }}
  verbs: {{ $verbs }}
{{- end }}
{{- end }}

{{- define "tsappliance.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ .name | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{/* Away from home, a name tells apart releases of different namespaces. */}}
{{- define "tsappliance.furtherName" -}}
{{- printf "%s:%s" .root.Release.Namespace .name -}}
{{- end }}

{{/* The names of the pods, separated by spaces. Empty for a Deployment, whose pods' names are not known. */}}
{{- define "tsappliance.podNames" -}}
{{- if eq (include "tsappliance.kind" .) "StatefulSet" -}}
{{- range until (int .Values.replicas | max 1 | int) }}{{ if . }} {{ end }}{{ include "tsappliance.fullname" $ }}-{{ . }}{{ end -}}
{{- end -}}
{{- end }}

{{/* A Role and its binding. */}}
{{- define "tsappliance.role" -}}
{{- $role := pick . "root" "name" "hook" "namespace" }}
{{- if .namespace }}{{ $_ := set $role "name" (include "tsappliance.furtherName" .) }}{{ end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tsappliance.metadata" $role | nindent 2 }}
rules:
  {{- include "tsappliance.rules" . | trim | default "[]" | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "tsappliance.metadata" $role | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $role.name | quote }}
{{ include "tsappliance.subjects" . }}
{{- end }}

{{/* A ServiceAccount, its permissions, and the inline credentials. */}}
{{- define "tsappliance.access" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tsappliance.metadata" . | nindent 2 }}
  {{- $deleted := include "tsappliance.deletedNamespaces" .root }}
  {{- if and $deleted (not .hook) }}
  annotations:
    tsappliance.io/deleted-namespaces: {{ quote $deleted }}
  {{- end }}
---
{{ include "tsappliance.role" . }}
{{- range include "tsappliance.furtherNamespaces" .root | fromJsonArray }}
---
{{ include "tsappliance.role" (dict "root" $.root "name" $.name "hook" $.hook "namespace" .) }}
{{- end }}
{{- $clusterRules := include "tsappliance.clusterRules" . }}
{{- if $clusterRules }}
{{- $clusterName := include "tsappliance.furtherName" . }}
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
