{{- $class := .Values.gatewayClass | default dict }}
{{- if and (include "tsappliance.gateway" .) (dig "create" true $class) (.Capabilities.APIVersions.Has "gateway.networking.k8s.io/v1") -}}
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata:
  name: {{ $class.name | default "tsappliance" | quote }}
  labels:
    {{- include "tsappliance.labels" . | nindent 4 }}
spec:
  controllerName: tsappliance.io/gateway
{{- end }}
