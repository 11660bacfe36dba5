{{- $name := include "tsappliance.fullname" . }}
{{- $appliance := dict "root" . "name" $name }}
{{- $security := deepCopy (.Values.podSecurityContext | default dict) }}
{{- if .Values.inCluster.enabled }}
{{- $lowPorts := dict "name" "net.ipv4.ip_unprivileged_port_start" "value" "0" }}
{{- $_ := set $security "sysctls" (append ($security.sysctls | default list) $lowPorts | uniq) }}
{{- end -}}
apiVersion: apps/v1
kind: {{ ternary "Deployment" "StatefulSet" .Values.ephemeral }}
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (include "tsappliance.labels" . | fromYaml) (.Values.labels | default dict) | toYaml | nindent 4 }}
  {{- with .Values.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  replicas: 1
  {{- if .Values.ephemeral }}
  # Two pods would be two nodes, contending for one name and one status.
  strategy:
    type: Recreate
  {{- else }}
  serviceName: {{ quote $name }}
  # With OrderedReady, an upgrade could not replace a pod that is not ready.
  podManagementPolicy: Parallel
  {{- end }}
  selector:
    matchLabels:
      {{- include "tsappliance.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "tsappliance.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      containers:
        - name: tsappliance
          args:
            - run
            {{- include "tsappliance.args" . | trim | nindent 12 }}
            {{- with .Values.hostname }}
            - {{ printf "--hostname=%s" . | quote }}
            {{- end }}
            {{- with .Values.tags }}
            - {{ printf "--tags=%s" (join "," .) | quote }}
            {{- end }}
            - --drain-timeout={{ int .Values.drainSeconds }}s
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: admin, containerPort: 9002}
            {{- if .Values.inCluster.enabled }}
            - {name: http, containerPort: 80}
            - {name: https, containerPort: 443}
            {{- end }}
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
          {{- include "tsappliance.container" $appliance | nindent 10 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 5 }}
      securityContext:
        {{- toYaml $security | nindent 8 }}
      {{- include "tsappliance.pod" $appliance | nindent 6 }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- toYaml . | nindent 8 }}
      {{- end }}
