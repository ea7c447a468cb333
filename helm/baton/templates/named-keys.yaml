{{/* keys.yaml is what routers read. Each secret also stands alone as key.NAME, where its team and the next upgrade find it. */}}
{{- with .Values.auth.keys }}
{{- if $.Values.auth.namedKeysSecret }}{{ fail "set auth.keys or auth.namedKeysSecret, not both" }}{{ end }}
{{- $kept := (lookup "v1" "Secret" $.Release.Namespace (include "baton.namedKeysSecret" $)).data | default dict }}
{{- $entries := list }}{{ $names := dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (list $ "named-keys") | nindent 2 }}
data:
  {{- range . }}
  {{- $field := print "key." .name }}
  {{- if hasKey $names .name }}{{ fail (printf "auth.keys: two are named %s" .name) }}{{ end }}
  {{- $_ := set $names .name true }}
  {{- $key := .key | default (get $kept $field | b64dec) | default (randAlphaNum 40) }}
  {{- $entries = append $entries (set (deepCopy .) "key" $key) }}
  {{ $field }}: {{ kindIs "slice" $key | ternary $key (list $key) | last | b64enc }}
  {{- end }}
  keys.yaml: {{ toPrettyJson $entries | b64enc }}
{{- end }}
