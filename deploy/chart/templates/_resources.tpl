{{- /*
The container's resources. A memory request that is empty follows what the
process charges for its nodes. Beside a limit it stays at the base, since it may not exceed that,
and so it does for the hook, which runs one node at a time.
*/}}
{{- define "tsappliance.resources" -}}
{{- $values := .root.Values }}
{{- $resources := deepCopy ($values.resources | default dict) }}
{{- if eq (toString (dig "memory" "none" ($resources.requests | default dict))) "" }}
{{- $expected := $values.expected | default dict }}
{{- $nodes := ternary (int (dig "nodes" 10 $expected)) 0 ($values.nodePerObject | default false) }}
{{- $peers := add (int (dig "peers" 50 $expected)) $nodes }}
{{- $mebibytes := add 64 (mul $nodes 4) (div (mul (max $nodes 1) $peers 16) 1024) }}
{{- if or .hook (hasKey ($resources.limits | default dict) "memory") }}{{ $mebibytes = 64 }}{{ end }}
{{- $_ := set $resources.requests "memory" (printf "%dMi" $mebibytes) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}
