{{/* The namespaces other than the release's, less those that have been deleted, as a JSON list. */}}
{{- define "tsappliance.furtherNamespaces" -}}
{{- $further := without (.Values.namespaces | default list) .Release.Namespace | uniq -}}
{{- range include "tsappliance.deletedNamespaces" . | splitList " " }}{{ $further = without $further . }}{{ end -}}
{{- toJson $further -}}
{{- end }}

{{/*
The namespaces that an upgrade must leave out, separated by spaces: those that the
release has watched, and that are gone or going. A new one that is missing is a mistake,
which Helm reports. With no cluster to ask, as in helm template, lookup finds no release,
and none is left out. The answer is kept in .Values, so that every template gets the same.
*/}}
{{- define "tsappliance.deletedNamespaces" -}}
{{- if not (hasKey .Values "_deletedNamespaces") }}
  {{- $deleted := list }}
  {{- if and .Release.IsUpgrade .Values.namespaces }}
    {{- $name := include "tsappliance.fullname" . }}
    {{- $account := lookup "v1" "ServiceAccount" .Release.Namespace $name }}
    {{- $known := dig "metadata" "annotations" "tsappliance.io/deleted-namespaces" "" $account | splitList " " }}
    {{- $workload := lookup "apps/v1" (include "tsappliance.kind" .) .Release.Namespace $name }}
    {{- if and .Values.nodePerObject (not $workload) }}
      {{- /* This upgrade may change the kind. */}}
      {{- $workload = lookup "apps/v1" (ternary "StatefulSet" "Deployment" (eq (include "tsappliance.kind" .) "Deployment")) .Release.Namespace $name }}
    {{- end }}
    {{- range dig "spec" "template" "spec" "containers" list $workload }}
      {{- range .args }}{{ $known = append $known (trimPrefix "--namespace=" .) }}{{ end }}
    {{- end }}
    {{- $role := include "tsappliance.furtherName" (dict "root" . "name" $name) }}
    {{- range without .Values.namespaces .Release.Namespace }}
      {{- /* Whoever may upgrade may read the Role, but perhaps not the Namespace. */}}
      {{- if has . $known }}
        {{- if not (lookup "rbac.authorization.k8s.io/v1" "Role" . $role) }}
          {{- if ne (lookup "v1" "Namespace" "" . | dig "status" "phase" "") "Active" }}
            {{- $deleted = append $deleted . }}
          {{- end }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- $_ := set .Values "_deletedNamespaces" (join " " $deleted) }}
{{- end }}
{{- get .Values "_deletedNamespaces" }}
{{- end }}

{{/* Empty unless objects are looked for across the cluster. */}}
{{- define "tsappliance.everywhere" -}}
{{- if or .Values.allNamespaces .Values.namespaceSelector }}true{{ end -}}
{{- end }}
