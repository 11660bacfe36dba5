{{- with include "tsappliance.namespaceSettings" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tsappliance.metadata" (dict "root" $ "name" (printf "%s-namespaces" (include "tsappliance.fullname" $))) | nindent 2 }}
data:
  settings.json: |
    {{- . | nindent 4 }}
{{- end }}
