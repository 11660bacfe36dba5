{{- $name := include "tsappliance.fullname" . }}
{{- $egress := .Values.egress | default dict }}
{{- if and (include "tsappliance.egress" .) (dig "networkPolicy" "enabled" true $egress) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tsappliance.metadata" (dict "root" . "name" $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tsappliance.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- with dig "networkPolicy" "from" list $egress }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- include "tsappliance.egressCallers" . | nindent 8 }}
        {{- end }}
    # None of these leads to the tailnet.
    - ports:
        - {protocol: TCP, port: 9002}
        {{- if not .Values.nodePerObject }}
        - {protocol: UDP, port: {{ include "tsappliance.wireguardPort" . }}}
        {{- end }}
        {{- if include "tsappliance.egressDNS" . }}
        - {protocol: UDP, port: 1053}
        - {protocol: TCP, port: 1053}
        {{- end }}
{{- end }}
{{- if include "tsappliance.egressDNS" . }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tsappliance.metadata" (dict "root" . "name" (printf "%s-dns" $name)) | nindent 2 }}
spec:
  {{- with $egress.dns.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector:
    {{- include "tsappliance.selector" . | nindent 4 }}
  ports:
    - {name: udp, protocol: UDP, port: 53, targetPort: 1053}
    - {name: tcp, protocol: TCP, port: 53, targetPort: 1053}
{{- end }}
