{{/* The flags that run and cleanup share. */}}
{{- define "tsappliance.args" -}}
{{- $ordinal := ternary "$(JOB_COMPLETION_INDEX)" "$(POD_ORDINAL)" (not (empty .hook)) }}
{{- with .root }}
{{- range .Values.watch }}
- {{ printf "--watch=%s" . | quote }}
{{- end }}
{{- if include "tsappliance.egress" . }}
- {{ printf "--egress-selector=%s" (include "tsappliance.selectorText" .) | quote }}
{{- end }}
{{- range .Values.classes }}
- {{ printf "--class=%s" . | quote }}
{{- end }}
{{- with include "tsappliance.furtherNamespaces" . | fromJsonArray }}
{{- range prepend . $.root.Release.Namespace }}
- {{ printf "--namespace=%s" . | quote }}
{{- end }}
{{- end }}
{{- if .Values.namespaceSelector }}
- {{ printf "--namespace-selector=%s" .Values.namespaceSelector | quote }}
{{- else if .Values.allNamespaces }}
- --all-namespaces
{{- end }}
{{- if .Values.nodePerObject }}
- --node-per-object
{{- end }}
{{- if .Values.servicePerObject }}
- --service-per-object
{{- end }}
{{- range .Values.vips }}
- {{ printf "--vip=%s" . | quote }}
{{- end }}
{{- with .Values.vipPool }}
- {{ printf "--vip-pool=%s" . | quote }}
{{- end }}
{{- with .Values.service }}
- {{ printf "--service=%s" . | quote }}
{{- end }}
{{- with .Values.proxyGroup }}
- {{ printf "--proxy-group=%s" . | quote }}
{{- end }}
{{- with include "tsappliance.lease" . }}
- {{ printf "--lease=%s" . | quote }}
{{- end }}
{{- if .Values.ephemeral }}
- --ephemeral
{{- else if include "tsappliance.numbered" . }}
- {{ printf "--state-secret=%s-%s" (include "tsappliance.fullname" .) $ordinal | quote }}
{{- else }}
- {{ printf "--state-secret=%s" (include "tsappliance.stateSecrets" .) | quote }}
{{- end }}
{{- with .Values.controlURL }}
- {{ printf "--control-url=%s" . | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* A container, but for its arguments, ports and probes. */}}
{{- define "tsappliance.container" -}}
{{- $values := .root.Values }}
{{- $firewall := include "tsappliance.firewall" . }}
{{- $auth := include "tsappliance.authType" .root -}}
image: {{ printf "%s:%s" $values.image.repository $values.image.tag | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - name: POD_NAMESPACE
    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
  {{- if not .hook }}
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  - name: POD_UID
    valueFrom: {fieldRef: {fieldPath: metadata.uid}}
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- if has (include "tsappliance.via" .root) (list "NodePort" "hostPort") }}
  - name: HOST_IP
    valueFrom: {fieldRef: {fieldPath: status.hostIP}}
  {{- end }}
  - name: TSAPPLIANCE_INSTANCE
    value: {{ .root.Release.Name | quote }}
  {{- if include "tsappliance.numbered" .root }}
  - name: POD_ORDINAL
    valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
  {{- end }}
  {{- end }}
  {{- if eq $auth "authKey" }}
  - name: TS_AUTHKEY
    value: file:/etc/tsappliance/auth/authkey
  {{- else if eq $auth "oauth" }}
  - name: TS_CLIENT_ID
    value: file:/etc/tsappliance/auth/client_id
  - name: TS_CLIENT_SECRET
    value: file:/etc/tsappliance/auth/client_secret
  {{- else if eq $auth "federated" }}
  - name: TS_CLIENT_ID
    value: {{ quote $values.auth.clientID }}
  - name: TS_ID_TOKEN
    value: file:/etc/tsappliance/auth/token
  {{- end }}
  {{- with $values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumeMounts:
  - name: tmp
    mountPath: /tmp
  {{- if $firewall }}
  - name: tun
    mountPath: /dev/net/tun
  {{- end }}
  {{- if eq $firewall "iptables" }}
  - name: run
    mountPath: /run
  {{- end }}
  {{- if $auth }}
  - name: auth
    mountPath: /etc/tsappliance/auth
    readOnly: true
  {{- end }}
  {{- if include "tsappliance.apiProxySecret" . }}
  - name: tls
    mountPath: /etc/tsappliance/tls
    readOnly: true
  {{- end }}
  {{- if and (include "tsappliance.namespaceSettings" .root) (not .hook) }}
  - name: namespaces
    mountPath: /etc/tsappliance/namespaces
    readOnly: true
  {{- end }}
  {{- with $values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources:
  {{- include "tsappliance.resources" . | nindent 2 }}
securityContext:
  {{- include "tsappliance.securityContext" . | nindent 2 }}
{{- end }}

{{/* A pod's spec, but for its containers, affinity and security context. */}}
{{- define "tsappliance.pod" -}}
{{- $firewall := include "tsappliance.firewall" . }}
{{- $values := .root.Values -}}
serviceAccountName: {{ .name | quote }}
# A Service named tsappliance would otherwise set TSAPPLIANCE_ variables.
enableServiceLinks: false
volumes:
  - name: tmp
    emptyDir: {medium: Memory, sizeLimit: 16Mi}
  {{- if $firewall }}
  - name: tun
    hostPath: {path: /dev/net/tun, type: CharDevice}
  {{- end }}
  {{- if eq $firewall "iptables" }}
  # For the lock file of iptables-legacy.
  - name: run
    emptyDir: {medium: Memory, sizeLimit: 1Mi}
  {{- end }}
  {{- with include "tsappliance.apiProxySecret" . }}
  - name: tls
    secret:
      secretName: {{ quote . }}
  {{- end }}
  {{- if eq (include "tsappliance.authType" .root) "federated" }}
  - name: auth
    projected:
      sources:
        - serviceAccountToken: {audience: {{ quote $values.auth.audience }}, expirationSeconds: 3600, path: token}
  {{- else if include "tsappliance.authType" .root }}
  - name: auth
    secret:
      secretName: {{ $values.auth.existingSecret | default (printf "%s-auth" .name) | quote }}
      # A node that has logged in starts without it.
      optional: true
  {{- end }}
  {{- if and (include "tsappliance.namespaceSettings" .root) (not .hook) }}
  - name: namespaces
    configMap:
      name: {{ printf "%s-namespaces" .name | quote }}
  {{- end }}
  {{- with $values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- $settings := set (omit $values "tolerations") "tolerations" (include "tsappliance.tolerations" . | fromJsonArray) }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" "dnsPolicy" "dnsConfig" }}
{{- if get $settings $key }}
{{ pick $settings $key | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "tsappliance.domainArgs" -}}
{{- $domain := .Values.domain | default dict }}
{{- range $key, $flag := dict "name" "domain" "directory" "acme-directory" "email" "acme-email" "resolver" "acme-resolver" }}
{{- with get $domain $key }}
- {{ printf "--%s=%s" $flag . | quote }}
{{- end }}
{{- end }}
{{- if $domain.records }}
- --dns-records
{{- end }}
{{- end }}
