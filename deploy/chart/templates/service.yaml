{{- if .Values.inCluster.enabled -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "tsappliance.metadata" (dict "root" . "name" (include "tsappliance.fullname" .)) | nindent 2 }}
spec:
  selector:
    {{- include "tsappliance.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: https, port: 443, targetPort: https}
{{- end }}
