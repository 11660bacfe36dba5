{{- range $ordinal, $name := include "tsappliance.udpServices" . | splitList " " | compact }}
{{- $direct := $.Values.direct }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tsappliance.metadata" (dict "root" $ "name" $name) | nindent 2 }}
  {{- with $direct.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $direct.via }}
  {{- with $direct.loadBalancerClass }}
  loadBalancerClass: {{ quote . }}
  {{- end }}
  # WireGuard then sees each peer's own address.
  externalTrafficPolicy: Local
  # A pod needs its tunnel before it is ready, and while it drains.
  publishNotReadyAddresses: true
  selector:
    {{- include "tsappliance.selector" $ | nindent 4 }}
    {{- if eq (include "tsappliance.kind" $) "StatefulSet" }}
    statefulset.kubernetes.io/pod-name: {{ printf "%s-%d" (include "tsappliance.fullname" $) $ordinal | quote }}
    {{- end }}
  ports:
    - name: wireguard
      protocol: UDP
      port: {{ include "tsappliance.wireguardPort" $ }}
      {{- with $direct.nodePort }}
      nodePort: {{ add . $ordinal }}
      {{- end }}
{{- end }}
