{{- if and (include "tsappliance.several" .) .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tsappliance.metadata" (dict "root" . "name" (include "tsappliance.fullname" .)) | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  # Otherwise replicas that cannot become ready would block every drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tsappliance.selector" . | nindent 6 }}
{{- end }}
