{{/* Empty for one replica. */}}
{{- define "tsappliance.several" -}}
{{- if gt (int .Values.replicas) 1 }}true{{ end -}}
{{- end }}

{{/* Empty unless there are several pods, and each is a node with an ordinal and a state Secret of its own. */}}
{{- define "tsappliance.numbered" -}}
{{- if not (include "tsappliance.spreadsApps" .) }}{{ include "tsappliance.several" . }}{{ end -}}
{{- end }}

{{/* Empty unless peers reach the pods at an address that they share. */}}
{{- define "tsappliance.sharesAddress" -}}
{{- if or .Values.vips .Values.vipPool .Values.service .Values.proxyGroup .Values.annotatedVIPs }}true{{ end -}}
{{- end }}

{{/*
The value of --lease, which begins the names of the Leases and the shared Secrets. Empty if the pods
share no address, egress or apps. With nodePerObject in a single pod, only a group has one.
*/}}
{{- define "tsappliance.lease" -}}
{{- $group := .Values.proxyGroup | default (dig "proxyGroup" "" (.Values.egress | default dict)) -}}
{{- if and .Values.nodePerObject (include "tsappliance.singlePodCause" .) -}}
{{- $group -}}
{{- else if or .Values.nodePerObject (include "tsappliance.sharesAddress" .) (include "tsappliance.egress" .) -}}
{{- $group | default (include "tsappliance.fullname" .) -}}
{{- end -}}
{{- end }}

{{/*
Ephemeral replicas are a StatefulSet too, for the ordinals in their hostnames.
The count has no say, since a change of kind would stop every pod at once.
*/}}
{{- define "tsappliance.kind" -}}
{{- $lone := and .Values.ephemeral (not (include "tsappliance.lease" .)) -}}
{{- if or $lone (include "tsappliance.spreadsApps" .) }}Deployment{{ else }}StatefulSet{{ end -}}
{{- end }}

{{/* Empty unless the pods may host a Tailscale Service, are behind egress Services, or share apps. */}}
{{- define "tsappliance.handsOver" -}}
{{- $byFlag := regexMatch "(^| )--(service|proxy-group)([= ]|$)" (join " " (.Values.extraArgs | default list)) -}}
{{- if or .Values.service .Values.proxyGroup $byFlag (include "tsappliance.egress" .) (include "tsappliance.spreadsApps" .) }}true{{ end -}}
{{- end }}

{{/*
How long a stopping pod serves on while its clients are moved; 0 if none are. The
values that `helm upgrade --reuse-values` takes from an older chart lack handoverSeconds.
*/}}
{{- define "tsappliance.handoverSeconds" -}}
{{- if not (include "tsappliance.handsOver" .) -}}
0
{{- else if hasKey .Values "handoverSeconds" -}}
{{- int .Values.handoverSeconds -}}
{{- else -}}
20
{{- end -}}
{{- end }}

{{/*
The longest that a pod may take to stop, in seconds. Beside the handover and the
drain, a replica has to withdraw its VIPs and release the Lease.
*/}}
{{- define "tsappliance.stopSeconds" -}}
{{- $margin := ternary 5 10 (empty (include "tsappliance.lease" .)) -}}
{{- add (include "tsappliance.handoverSeconds" .) .Values.drainSeconds $margin -}}
{{- end }}

{{/*
The names of the state Secrets, separated by spaces. Empty for ephemeral nodes. Pods that share
apps use that of a StatefulSet's first pod, so that a change of kind keeps every identity.
*/}}
{{- define "tsappliance.stateSecrets" -}}
{{- if .Values.stateSecret -}}
{{- .Values.stateSecret -}}
{{- else if include "tsappliance.spreadsApps" . -}}
{{- include "tsappliance.fullname" . }}-0
{{- else if not .Values.ephemeral -}}
{{- range until (int .Values.replicas | max 1 | int) }}{{ if . }} {{ end }}{{ include "tsappliance.fullname" $ }}-{{ . }}{{ end -}}
{{- end -}}
{{- end }}

{{/*
The pod's affinity and spread constraints. The default keeps replicas off one node
by anti-affinity: as a second constraint, that would be ignored on nodes with no zone.
Pods that share apps have it at any count, so that scaling from one starts no rollout.
*/}}
{{- define "tsappliance.placement" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $spread := .Values.topologySpreadConstraints }}
{{- if and (or (include "tsappliance.several" .) (include "tsappliance.spreadsApps" .)) (not $spread) (not $affinity.podAntiAffinity) }}
{{- $replicas := dict "matchLabels" (include "tsappliance.selector" . | fromYaml) }}
{{- $apart := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $replicas) }}
{{- $_ := set $affinity "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list $apart)) }}
{{- $spread = list (dict "topologyKey" "topology.kubernetes.io/zone" "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" $replicas) }}
{{- end }}
{{- with $affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $spread }}
topologySpreadConstraints:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
