{{/* The kernel engine's firewall. Empty in userspace, and for the cleanup hook, which forwards nothing. */}}
{{- define "tsappliance.firewall" -}}
{{- if and (eq .root.Values.engine "kernel") (not .hook) }}{{ .root.Values.firewall | default "auto" }}{{ end -}}
{{- end }}

{{/* The container's security context: the user's, and on top of it what the engine needs. */}}
{{- define "tsappliance.securityContext" -}}
{{- $context := deepCopy (.root.Values.securityContext | default dict) }}
{{- with $firewall := include "tsappliance.firewall" . }}
{{- /* Kubernetes gives added capabilities to no other user. */}}
{{- $_ := set $context "runAsUser" 0 }}
{{- $_ = set $context "runAsNonRoot" false }}
{{- $capabilities := $context.capabilities | default dict }}
{{- $add := append ($capabilities.add | default list) "NET_ADMIN" }}
{{- if eq $firewall "iptables" }}{{ $add = append $add "NET_RAW" }}{{ end }}
{{- $_ = set $context "capabilities" (set $capabilities "add" (uniq $add)) }}
{{- if $.root.Values.kernel.privileged }}
{{- /* The API server refuses the first without the second. */}}
{{- $_ = set $context "privileged" true }}
{{- $_ = set $context "allowPrivilegeEscalation" true }}
{{- end }}
{{- end }}
{{- toYaml $context }}
{{- end }}
