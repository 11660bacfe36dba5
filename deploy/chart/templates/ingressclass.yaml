{{- $class := .Values.ingressClass | default dict }}
{{- if $class.create }}
{{- $name := $class.name | default "tsappliance" }}
{{- if not (has $name (.Values.classes | default (list "tailscale" "tsappliance"))) }}
{{- fail (printf "ingressClass.name: %s would not be served; add it to classes" $name) }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "tsappliance.labels" . | nindent 4 }}
  {{- if $class.default }}
  annotations:
    ingressclass.kubernetes.io/is-default-class: "true"
  {{- end }}
spec:
  controller: tsappliance.io/ingress
{{- end }}
