{{- with .Values.defaultTLSSecret }}
{{- $account := dict "root" $ "name" (include "tsappliance.fullname" $) }}
{{- $namespace := ternary (dir .) $.Release.Namespace (contains "/" .) }}
{{- $role := dict "root" $ "name" (printf "%s:default-tls" (include "tsappliance.furtherName" $account)) "namespace" $namespace -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tsappliance.metadata" $role | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ base . | quote }}]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "tsappliance.metadata" $role | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ quote $role.name }}
{{ include "tsappliance.subjects" $account }}
{{- end }}
