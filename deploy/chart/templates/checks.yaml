{{- /* Mistakes that span values, for which a schema's message would be no help. */}}
{{- $auth := .Values.auth }}
{{- if not (or .Values.watch .Values.extraArgs) }}
{{- fail "watch is empty: name what to serve, as in --set 'watch={ingress/web}'" }}
{{- end }}
{{- if gt (len (compact (list $auth.existingSecret $auth.authKey (or $auth.clientID $auth.clientSecret)))) 1 }}
{{- fail "auth: set only one of existingSecret, authKey, and clientID with clientSecret" }}
{{- end }}
{{- if ne (empty $auth.clientID) (empty $auth.clientSecret) }}
{{- fail "auth: set clientID and clientSecret together" }}
{{- end }}
{{- if and .Values.ephemeral .Values.stateSecret }}
{{- fail "stateSecret: an ephemeral node keeps no state; unset one of the two" }}
{{- end }}
