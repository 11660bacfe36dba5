{{- $name := include "tsappliance.fullname" . }}
{{- $appliance := dict "root" . "name" $name }}
{{- $kind := include "tsappliance.kind" . }}
{{- $numbered := include "tsappliance.numbered" . }}
{{- $spreadsApps := include "tsappliance.spreadsApps" . }}
{{- $via := include "tsappliance.via" . }}
{{- $port := include "tsappliance.wireguardPort" . }}
{{- $domain := .Values.domain | default dict }}
{{- $security := deepCopy (.Values.podSecurityContext | default dict) }}
{{- $settings := include "tsappliance.namespaceSettings" . }}
{{- $podAnnotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- if $settings }}
{{- /* The file is read only at start. */}}
{{- $_ := set $podAnnotations "checksum/namespace-settings" (sha256sum $settings) }}
{{- end }}
{{- if .Values.inCluster.enabled }}
{{- $lowPorts := dict "name" "net.ipv4.ip_unprivileged_port_start" "value" "0" }}
{{- $_ := set $security "sysctls" (append ($security.sysctls | default list) $lowPorts | uniq) }}
{{- end }}
{{- if .Values.kernel.ipv6Forwarding }}
{{- $forwarding := dict "name" "net.ipv6.conf.all.forwarding" "value" "1" }}
{{- $_ := set $security "sysctls" (append ($security.sysctls | default list) $forwarding | uniq) }}
{{- end -}}
apiVersion: apps/v1
kind: {{ $kind }}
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
  replicas: {{ int .Values.replicas | max 1 }}
  {{- if $spreadsApps }}
  # The new pod starts first, and is handed the apps. With hostNetwork it may need the old one's machine.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: {{ ternary 1 0 (eq $via "hostNetwork") }}
  minReadySeconds: 5
  {{- else if eq $kind "Deployment" }}
  # Two pods would be two nodes, contending for one name and one status.
  strategy:
    type: Recreate
  {{- else }}
  serviceName: {{ quote $name }}
  # With OrderedReady, an upgrade could not replace a pod that is not ready.
  podManagementPolicy: Parallel
  {{- end }}
  {{- if $numbered }}
  # One pod at a time, whatever the policy above. Control takes as long to count on
  # a new replica as to move clients from an old one, so the next must wait.
  updateStrategy:
    type: RollingUpdate
  minReadySeconds: {{ include "tsappliance.handoverSeconds" . | max 5 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "tsappliance.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "tsappliance.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      containers:
        - name: tsappliance
          args:
            - run
            {{- include "tsappliance.args" $appliance | trim | nindent 12 }}
            {{- if $numbered }}
            - {{ printf "--hostname=%s-$(POD_ORDINAL)" (.Values.hostname | default $name) | quote }}
            {{- else if .Values.hostname }}
            - {{ printf "--hostname=%s" .Values.hostname | quote }}
            {{- end }}
            {{- with .Values.tags }}
            - {{ printf "--tags=%s" (join "," .) | quote }}
            {{- end }}
            {{- if .Values.ignoreObjectTags }}
            - --ignore-object-tags
            {{- end }}
            {{- if .Values.nodePerObject }}
            - --max-nodes={{ int (.Values.maxNodes | default 200) }}
            - --forget-after={{ .Values.forgetAfter | default "24h" }}
            {{- else if ne (.Values.forgetAfter | default "24h") "24h" }}
            - --forget-after={{ .Values.forgetAfter }}
            {{- end }}
            {{- if $settings }}
            - --namespace-settings=/etc/tsappliance/namespaces/settings.json
            {{- end }}
            {{- if .Values.gatewayServices }}
            - --gateway-services
            {{- end }}
            {{- with .Values.pageAllow }}
            - {{ printf "--page-allow=%s" (join "," .) | quote }}
            {{- end }}
            {{- if .Values.anyTLSSecret }}
            - --any-tls-secret
            {{- end }}
            {{- with .Values.defaultTLSSecret }}
            - {{ printf "--default-tls-secret=%s" . | quote }}
            {{- end }}
            {{- with include "tsappliance.domainArgs" . | trim }}
            {{- . | nindent 12 }}
            {{- end }}
            {{- if .Values.httpRedirect }}
            - --http-redirect
            {{- end }}
            {{- with include "tsappliance.firewall" $appliance }}
            - --engine=kernel
            - --firewall={{ . }}
            {{- end }}
            {{- with include "tsappliance.directArgs" . | trim }}
            {{- . | nindent 12 }}
            {{- end }}
            {{- with include "tsappliance.apiProxy" . }}
            - --kube-api-proxy={{ . }}
            {{- end }}
            {{- if include "tsappliance.apiProxySecret" $appliance }}
            - --tls-cert=/etc/tsappliance/tls/tls.crt
            - --tls-key=/etc/tsappliance/tls/tls.key
            {{- end }}
            {{- if include "tsappliance.egressDNS" . }}
            - --egress-dns=:1053
            {{- end }}
            {{- if dig "acceptRoutes" false (.Values.egress | default dict) }}
            - --accept-routes
            {{- end }}
            {{- if include "tsappliance.handsOver" . }}
            - --handover-delay={{ include "tsappliance.handoverSeconds" . }}s
            {{- end }}
            - --drain-timeout={{ int .Values.drainSeconds }}s
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $domain.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: admin, containerPort: 9002}
            {{- if $spreadsApps }}
            - {name: replica, containerPort: 9003}
            {{- end }}
            {{- if .Values.inCluster.enabled }}
            - {name: http, containerPort: 80}
            - {name: https, containerPort: 443}
            {{- end }}
            {{- if eq $via "hostPort" }}
            - {name: wireguard, protocol: UDP, containerPort: {{ $port }}, hostPort: {{ $port }}}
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
      {{- if eq $via "hostNetwork" }}
      hostNetwork: true
      {{- if not .Values.dnsPolicy }}
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- end }}
      terminationGracePeriodSeconds: {{ include "tsappliance.stopSeconds" . }}
      securityContext:
        {{- toYaml $security | nindent 8 }}
      {{- include "tsappliance.pod" $appliance | nindent 6 }}
      {{- with include "tsappliance.placement" . | trim }}
      {{- . | nindent 6 }}
      {{- end }}
