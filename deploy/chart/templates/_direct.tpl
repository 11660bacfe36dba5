{{/* How peers reach WireGuard from outside the cluster, or empty. */}}
{{- define "tsappliance.via" -}}
{{- dig "via" "" (.Values.direct | default dict) -}}
{{- end }}

{{- define "tsappliance.wireguardPort" -}}
{{- dig "port" 41641 (.Values.direct | default dict) | int -}}
{{- end }}

{{/* The names of the replicas' UDP Services, separated by spaces. Empty unless via makes them. */}}
{{- define "tsappliance.udpServices" -}}
{{- if has (include "tsappliance.via" .) (list "NodePort" "LoadBalancer") -}}
{{- range until (int .Values.replicas | max 1 | int) }}{{ if . }} {{ end }}{{ include "tsappliance.fullname" $ }}-{{ . }}-udp{{ end -}}
{{- end -}}
{{- end }}

{{/* The flags that fix WireGuard's port, and say where it is reached. */}}
{{- define "tsappliance.directArgs" -}}
{{- $via := include "tsappliance.via" . }}
{{- $port := include "tsappliance.wireguardPort" . }}
{{- $endpoints := dig "endpoints" list (.Values.direct | default dict) }}
{{- if and (or $via $endpoints (include "tsappliance.egress" .)) (not .Values.nodePerObject) }}
- --wireguard-port={{ $port }}
{{- end }}
{{- if include "tsappliance.udpServices" . }}
- {{ printf "--endpoint-service=%s-%s-udp" (include "tsappliance.fullname" .) (ternary "0" "$(POD_ORDINAL)" (empty (include "tsappliance.several" .))) | quote }}
{{- else if eq $via "hostPort" }}
- "--advertise-endpoint=[$(HOST_IP)]:{{ $port }}"
- "--advertise-endpoint=:{{ $port }}"
{{- end }}
{{- range $endpoints }}
- {{ printf "--advertise-endpoint=%s" . | quote }}
{{- end }}
{{- end }}
