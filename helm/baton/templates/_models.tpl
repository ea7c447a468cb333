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
  {{- range $role := list "prefill" "decode" "encoder" }}
    {{- $values := dict }}
    {{- range list $.Values.workers (get $.Values $role) $model.workers (get $model $role) }}
      {{- $values = mergeOverwrite $values (deepCopy (. | default dict)) }}
    {{- end }}
    {{- $_ := set $roles $role $values }}
  {{- end }}
  {{- include "baton.settleEncoder" (list $roles $.Values.encoder $model.encoder) }}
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
{{- include "baton.settleEncoder" (list $roles $canary.encoder) }}
{{- include "baton.checkPairing" $roles }}
{{- $revision := $canary.revision | default (empty $canary.model | ternary $model.revision "") }}
{{- $_ := merge $out (dict "model" ($canary.model | default $model.model) "revision" $revision "roles" $roles
  "name" $model.name "servedModelName" $model.names) (pick $canary "weightVersion") }}
{{- end }}

{{/*
Drops the encoder from ROLES if it has no pods, and otherwise what it has inherited about groups. Takes (list ROLES OWN...),
where each OWN is values that were given for the encoder alone.
*/}}
{{- define "baton.settleEncoder" -}}
{{- $roles := first . }}{{ $values := $roles.encoder | default dict }}
{{- if not (or $values.replicas ($values.autoscaling).enabled) }}
  {{- $_ := unset $roles "encoder" }}
{{- else }}
  {{- range $own := compact (rest .) }}
    {{- $counts := pick $own "tp" "pp" "hosts" "gpus" | values | concat (pick ($own.settings | default dict) "tp" "pp" "group-hosts" | values) }}
    {{- range $counts }}{{ if gt (int .) 1 }}{{ fail "an encoder runs on one device; raise encoder.replicas in place of tp, pp, hosts or gpus" }}{{ end }}{{ end }}
  {{- end }}
  {{- $values = omit $values "expertParallel" "dpAttention" "spareExperts" }}
  {{- $_ := set $values "settings" (omit ($values.settings | default dict) "tp" "pp" "group-hosts" "expert-parallel" "dp-attention" "spare-experts") }}
  {{- $_ := set $values "autoscaling" ($values.autoscaling | default dict) }}
  {{- $_ := set $roles "encoder" (mergeOverwrite $values (dict "tp" 1 "pp" 1 "hosts" 1 "gpus" (min 1 (int $values.gpus)))) }}
{{- end }}
{{- end }}

{{/* Takes the values of the roles. */}}
{{- define "baton.checkPairing" -}}
{{- $roles := . }}{{ $settings := $roles.decode.settings | default dict }}
{{- range $role, $values := omit $roles "decode" }}
  {{- $theirs := $values.settings | default dict }}
  {{- if ne (get $theirs "kv-type" | default "bf16") (get $settings "kv-type" | default "bf16") }}
    {{- fail (print $role " and decode workers cannot pair with different settings.kv-type; set it under workers") }}
  {{- end }}
  {{- if ne (eq (get $theirs "speculate") "mtp") (eq (get $settings "speculate") "mtp") }}
    {{- fail (print $role " and decode workers cannot pair unless both have settings.speculate=mtp; set it under workers") }}
  {{- end }}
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
