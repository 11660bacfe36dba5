{{- /*
The container's resources. A memory request that is empty follows what the
process charges for its nodes. Beside a limit it stays at the base, since it may not exceed that,
and so it does for the hook, which runs one node at a time. Each pod has room for its
share of the nodes while one pod is away, and each node sees those of all pods.
*/}}
{{- define "tsappliance.resources" -}}
{{- $values := .root.Values }}
{{- $resources := deepCopy ($values.resources | default dict) }}
{{- if eq (toString (dig "memory" "none" ($resources.requests | default dict))) "" }}
{{- $expected := $values.expected | default dict }}
{{- $nodes := ternary (int (dig "nodes" 10 $expected)) 0 ($values.nodePerObject | default false) }}
{{- $peers := add (int (dig "peers" 50 $expected)) $nodes }}
{{- $pods := sub (int $values.replicas) 1 | max 1 }}
{{- $share := div (add $nodes $pods -1) $pods }}
{{- $mebibytes := add 64 (mul $share 4) (div (mul (max $share 1) $peers 16) 1024) }}
{{- if or .hook (hasKey ($resources.limits | default dict) "memory") }}{{ $mebibytes = 64 }}{{ end }}
{{- $_ := set $resources.requests "memory" (printf "%dMi" $mebibytes) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}
