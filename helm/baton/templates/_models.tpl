{{/*
Fills OUT with the release's models, each under the prefix of its workers' components: "" for `model`, and "KEY-" for
those of `models`. A canary adds "canary-" to its model's prefix. Takes (list $ OUT), because a template can return only text.
*/}}
{{- define "baton.models" -}}
{{- $ := first . }}{{ $out := last . }}
{{- $own := pick $.Values "model" "servedModelName" "chatTemplate" "toolCallParser" "reasoningParser" "weightVersion" }}
{{- if $own.model }}
  {{- $_ := set $out "" (merge (dict "revision" $.Values.hub.revision "canary" $.Values.canary) $own) }}
{{- else if not $.Values.models }}
  {{- fail "set model=NAME: a hub name, or a folder under /models" }}
{{- else }}
  {{- range $key, $value := merge (dict "hub.revision" $.Values.hub.revision "canary" ($.Values.canary).enabled) $own }}
    {{- if $value }}{{ fail (printf "%s belongs to `model`, which is empty; each of `models` has its own" $key) }}{{ end }}
  {{- end }}
{{- end }}
{{- range $key, $model := $.Values.models }}{{ $_ := set $out (print $key "-") (deepCopy $model) }}{{ end }}
{{- $names := dict }}
{{- range $model := values $out }}
  {{- $roles := dict }}
  {{- range $role := list "prefill" "decode" }}
    {{- $values := dict }}
    {{- range list $.Values.workers (get $.Values $role) $model.workers (get $model $role) }}
      {{- $values = mergeOverwrite $values (deepCopy (. | default dict)) }}
    {{- end }}
    {{- $_ := set $roles $role $values }}
  {{- end }}
  {{- $settings := $roles.decode.settings | default dict }}
  {{- include "baton.checkPairing" $roles }}
  {{- $served := get $settings "served-model-name" | default $model.servedModelName | default $settings.model | default $model.model }}
  {{- $served = splitList "," (toString $served) }}
  {{- range $served }}
    {{- if hasKey $names . }}{{ fail (printf "two models are served as %s; set servedModelName" .) }}{{ end }}
    {{- $_ := set $names . true }}
  {{- end }}
  {{- $_ := set (set $model "roles" $roles) "name" (first $served) }}
  {{- $_ := set $model "names" (join "," $served) }}
{{- end }}
{{- range $prefix, $model := deepCopy $out }}
  {{- if ($model.canary).enabled }}
    {{- $key := print $prefix "canary-" }}
    {{- if hasKey $out $key }}{{ fail (printf "models.%s has the name of a canary's workers" (trimSuffix "-" $key)) }}{{ end }}
    {{- $_ := set $out $key dict }}{{ include "baton.canary" (list $model (get $out $key)) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Fills OUT with the canary of MODEL, in the form of a model. Takes (list MODEL OUT). */}}
{{- define "baton.canary" -}}
{{- $model := first . }}{{ $out := last . }}{{ $canary := $model.canary }}
{{- $roles := dict }}
{{- range $role, $inherited := $model.roles }}
  {{- $values := mergeOverwrite (deepCopy $inherited) (dict "replicas" 1) }}
  {{- $_ := set $values "autoscaling" (set ($values.autoscaling | default dict) "enabled" false) }}
  {{- /* A setting wins over the value of the same meaning, so the model's own would hide the canary's. */}}
  {{- $settings := omit ($values.settings | default dict) "weight-version" }}
  {{- if $canary.model }}{{ $settings = omit $settings "model" }}{{ end }}
  {{- if or $canary.model $canary.revision }}{{ $settings = omit $settings "revision" }}{{ end }}
  {{- $_ := set $values "settings" $settings }}
  {{- range list $canary.workers (get $canary $role) }}{{ $values = mergeOverwrite $values (deepCopy (. | default dict)) }}{{ end }}
  {{- $_ := set $roles $role $values }}
{{- end }}
{{- include "baton.checkPairing" $roles }}
{{- $revision := $canary.revision | default (empty $canary.model | ternary $model.revision "") }}
{{- $_ := merge $out (dict "model" ($canary.model | default $model.model) "revision" $revision "roles" $roles
  "name" $model.name "servedModelName" $model.names) (pick $canary "weightVersion") }}
{{- end }}

{{/* Takes the values of both roles. */}}
{{- define "baton.checkPairing" -}}
{{- $roles := . }}{{ $settings := $roles.decode.settings | default dict }}
{{- if ne (get ($roles.prefill.settings | default dict) "kv-type" | default "bf16") (get $settings "kv-type" | default "bf16") }}
  {{- fail "prefill and decode workers cannot pair with different settings.kv-type; set it under workers" }}
{{- end }}
{{- if ne (eq (get ($roles.prefill.settings | default dict) "speculate") "mtp") (eq (get $settings "speculate") "mtp") }}
  {{- fail "prefill and decode workers cannot pair unless both have settings.speculate=mtp; set it under workers" }}
{{- end }}
{{- end }}

{{/* The names that requests use, as a JSON list. */}}
{{- define "baton.modelNames" -}}
{{- $models := dict }}{{ include "baton.models" (list . $models) }}
{{- $names := list }}
{{- range $_, $model := $models }}{{ $names = append $names $model.name }}{{ end }}
{{- uniq $names | toJson }}
{{- end }}

{{/* The chat templates that replace the models' own, as a JSON object from file name to text. */}}
{{- define "baton.chatTemplates" -}}
{{- $models := dict }}{{ include "baton.models" (list . $models) }}
{{- $files := dict }}
{{- range $prefix, $model := $models }}
  {{- with $model.chatTemplate }}{{ $_ := set $files (print $prefix "template.jinja") . }}{{ end }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/* Puts each model's template and parsers before those that the router's FLAGS already have. Takes (list $ FLAGS). */}}
{{- define "baton.addModelFlags" -}}
{{- $flags := last . }}{{ $models := dict }}{{ include "baton.models" (list (first .) $models) }}
{{- range $prefix, $model := $models }}
  {{- $template := empty $model.chatTemplate | ternary "" (printf "/chat-templates/%stemplate.jinja" $prefix) }}
  {{- range $flag, $value := dict "model-chat-template" $template "model-tool-call-parser" $model.toolCallParser "model-reasoning-parser" $model.reasoningParser }}
    {{- if $value }}{{ $_ := set $flags $flag (list (printf "%s=%s" $model.name $value) (get $flags $flag) | compact | join ",") }}{{ end }}
  {{- end }}
{{- end }}
{{- end }}
