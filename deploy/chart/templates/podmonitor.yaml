{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "tsappliance.fullname" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (include "tsappliance.labels" . | fromYaml) (.Values.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "tsappliance.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      path: /metrics
      {{- with .Values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
{{- end }}
