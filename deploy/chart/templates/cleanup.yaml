{{- if .Values.cleanup.enabled }}
{{- /* The release's own account and credentials are gone by now, so the hook has its own. */}}
{{- $hook := dict "root" . "name" (printf "%s-cleanup" (include "tsappliance.fullname" .)) "hook" true }}
{{- $labels := set (include "tsappliance.selector" . | fromYaml) "app.kubernetes.io/component" "cleanup" }}
{{- $domain := .Values.domain | default dict }}
{{- include "tsappliance.access" $hook }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "tsappliance.metadata" (merge (dict "weight" 1) $hook) | nindent 2 }}
spec:
  {{- if and (include "tsappliance.numbered" .) (not .Values.ephemeral) }}
  # One pod for each state Secret. One that keeps failing does not stop the others.
  completionMode: Indexed
  completions: {{ int .Values.replicas }}
  parallelism: {{ int .Values.replicas }}
  backoffLimitPerIndex: 3
  {{- else }}
  backoffLimit: 3
  {{- end }}
  template:
    metadata:
      labels:
        {{- merge $labels (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      containers:
        - name: cleanup
          args:
            - cleanup
            {{- include "tsappliance.args" $hook | trim | nindent 12 }}
            # Helm starts this while the appliance may still be draining.
            {{- range include "tsappliance.podNames" . | splitList " " | compact }}
            - {{ printf "--wait-for-pod=%s" . | quote }}
            {{- else }}
            - {{ printf "--wait-for-pod=%s" (include "tsappliance.selectorText" .) | quote }}
            {{- end }}
            {{- if include "tsappliance.furtherNamespaces" . | fromJsonArray }}
            - {{ printf "--delete-role=%s" (include "tsappliance.furtherName" $hook) | quote }}
            {{- end }}
            {{- if $domain.records }}
            {{- include "tsappliance.domainArgs" . | trim | nindent 12 }}
            {{- end }}
          {{- if and $domain.records $domain.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote $domain.existingSecret }}}
          {{- end }}
          {{- include "tsappliance.container" $hook | nindent 10 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- include "tsappliance.pod" $hook | nindent 6 }}
      {{- with (.Values.affinity | default dict).nodeAffinity }}
      affinity:
        nodeAffinity:
          {{- toYaml . | nindent 10 }}
      {{- end }}
{{- end }}
