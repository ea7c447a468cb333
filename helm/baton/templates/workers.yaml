{{- if and .Values.modelVolume.hostPath .Values.modelVolume.claim }}{{ fail "set modelVolume.hostPath or modelVolume.claim, not both" }}{{ end }}
{{- if and .Values.cache.folder.enabled .Values.cache.redisSecret }}{{ fail "set cache.folder or cache.redisSecret, not both" }}{{ end }}
{{- if not (include "baton.engineKind" .) }}
{{- $models := dict }}{{ include "baton.models" (list . $models) }}
{{- range $prefix, $model := $models }}
{{- $queues := dict "prefill" "baton_worker_prefill_backlog_tokens" "decode" "baton_worker_requests_waiting_for_capacity" "encoder" "baton_worker_requests_running" }}
{{- range $role, $values := $model.roles }}
{{- $component := print $prefix $role }}{{ $queue := get $queues $role }}
{{- /* A setting wins over the value of the same meaning, so the checks and the pods follow it too. */}}
{{- $settings := $values.settings | default dict }}
{{- range $flag, $key := dict "tp" "tp" "pp" "pp" "group-hosts" "hosts" }}
  {{- if hasKey $settings $flag }}
    {{- $count := get $settings $flag | int }}
    {{- if lt $count 1 }}{{ fail (printf "%s: settings.%s must be a whole number from 1" $component $flag) }}{{ end }}
    {{- $_ := set $values $key $count }}
  {{- end }}
{{- end }}
{{- range $flag, $key := dict "expert-parallel" "expertParallel" "dp-attention" "dpAttention" }}
  {{- if hasKey $settings $flag }}{{ $_ := set $values $key (regexMatch "^(?i:y|yes|t|true|on|1)$" (toString (get $settings $flag))) }}{{ end }}
{{- end }}
{{- $hasWholeExperts := or $values.expertParallel $values.dpAttention }}
{{- if and $hasWholeExperts (lt (int $values.tp) 2) }}{{ fail (printf "%s: expertParallel and dpAttention need a tp of 2 or more" $component) }}{{ end }}
{{- if and $values.dpAttention (gt (int $values.pp) 1) }}{{ fail (printf "%s: dpAttention cannot be used with pp" $component) }}{{ end }}
{{- if and (int (dig "spare-experts" $values.spareExperts $settings)) (not $hasWholeExperts) }}
  {{- fail (printf "%s: spareExperts needs expertParallel or dpAttention" $component) }}
{{- end }}
{{- if and (eq ($settings.transport | default $.Values.transport) "rdma") (not $.Values.rdma.enabled) (not (include "baton.requestsOtherDevices" $values)) }}
  {{- fail (printf "%s: transport=rdma needs rdma.enabled, and the device plugin's rdma.resource" $component) }}
{{- end }}
{{- if and (hasPrefix "/models" $model.model) (not (or $.Values.modelVolume.hostPath $.Values.modelVolume.claim $values.volumeMounts)) }}
  {{- fail (printf "%s: a model under /models needs modelVolume, or volumeMounts of your own" $component) }}
{{- end }}
{{- if and $.Values.weightsDir (not (or $.Values.modelVolume.hostPath $.Values.modelVolume.claim $values.volumeMounts)) }}
  {{- fail (printf "%s: weightsDir needs modelVolume, or volumeMounts of your own" $component) }}
{{- end }}
{{- if mod (mul $values.tp $values.pp) $values.hosts }}{{ fail (printf "%s: hosts must divide tp times pp" $component) }}{{ end }}
{{- if and $values.gpus (ne (mul $values.gpus $values.hosts) (mul $values.tp $values.pp)) }}
  {{- fail (printf "%s: gpus times hosts must equal tp times pp" $component) }}
{{- end }}
{{- if and $.Values.cache.hostMemory (ne $role "encoder") (not (include "baton.requestsGpus" $values)) }}{{ fail (printf "%s: cache.hostMemory needs gpus" $component) }}{{ end }}
{{- if eq (int $values.hosts) 1 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list $ $component) | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  # Routers learn of a ready worker a moment after the kubelet does, and give it 2 s to load adapters.
  minReadySeconds: 4
  progressDeadlineSeconds: {{ add $values.startupSeconds 300 }}
  strategy: {type: RollingUpdate, rollingUpdate: {{ toJson $values.rollingUpdate }}}
  selector:
    matchLabels: {{- include "baton.selector" (list $ $component) | nindent 6 }}
  template: {{- include "baton.workerPod" (list $ $model $role $component "") | nindent 4 }}
{{- else }}
{{- if $values.autoscaling.enabled }}{{ fail (printf "%s: a worker on several hosts cannot be autoscaled" $component) }}{{ end }}
{{- range until (int $values.replicas) }}
{{- $group := printf "%s-%s-%d" (include "baton.name" $) $component . }}
{{- if gt (len $group) 52 }}{{ fail (printf "%s is too long for a StatefulSet: shorten the model's key, or set fullnameOverride" $group) }}{{ end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $group }}
  labels: {{- include "baton.selector" (list $ $component) | nindent 4 }}
spec:
  replicas: {{ $values.hosts }}
  serviceName: {{ include "baton.name" $ }}-workers
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "baton.selector" (list $ $component) | nindent 6 }}
      baton/group: {{ $group }}
  template: {{- include "baton.workerPod" (list $ $model $role $component $group) | nindent 4 }}
{{- end }}
{{- end }}
---
{{ include "baton.disruptionBudget" (list $ $component) }}
{{- with $values.autoscaling }}{{ if .enabled }}
---
{{ include "baton.autoscaler" (list $ $component .) }}
    - type: Pods
      pods:
        metric: {name: {{ $queue }}}
        target: {type: AverageValue, averageValue: {{ .target | int | quote }}}
    {{- if eq $role "decode" }}
    # An empty queue says nothing of how full the workers are, and would scale a busy pool down.
    - type: Pods
      pods:
        metric: {name: baton_worker_kv_usage_ratio}
        target: {type: AverageValue, averageValue: 700m}
    {{- end }}
{{- end }}{{ end }}
{{- end }}
{{- end }}
---
# For scraping, and for the names of a group's pods. Requests never pass through it.
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" (list $ "workers") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.release" . | nindent 4 }}
    app.kubernetes.io/part-of: baton-workers
  ports:
    - {name: metrics, port: 8003, targetPort: metrics}
{{- end }}
