{{- /* Pods of vLLM or SGLang in place of Baton's workers. The routers find them by label, so there is no etcd. */}}
{{- with include "baton.engineKind" . }}
{{- $kind := . }}{{ $engine := $.Values.engine }}{{ $isVllm := eq $kind "vllm" }}
{{- $hub := $.Values.hub }}{{ $cache := $.Values.cache }}{{ $rdma := $.Values.rdma }}
{{- if not $engine.image }}{{ fail (printf "engine.kind=%s needs engine.image" $kind) }}{{ end }}
{{- range $key, $value := dict "models" $.Values.models "canary" ($.Values.canary).enabled "weightVersion" $.Values.weightVersion
  "weightsDir" $.Values.weightsDir "cache.hostMemory" $cache.hostMemory "cache.folder" $cache.folder.enabled
  "cache.redisSecret" $cache.redisSecret "rdma.devices" $rdma.devices "transport" (ne $.Values.transport "auto")
  "etcd.external" $.Values.etcd.external.urls "behindGateway.handoffs" ($.Values.behindGateway).handoffs }}
  {{- if $value }}{{ fail (printf "%s needs Baton's own workers, and engine.kind is %s" $key $kind) }}{{ end }}
{{- end }}
{{- $models := dict }}{{ include "baton.models" (list $ $models) }}{{ $model := get $models "" }}
{{- /* Without prefill pods, each decode pod runs whole requests. */}}
{{- if $model.roles.encoder }}{{ fail "encoder.replicas needs Baton's own workers" }}{{ end }}
{{- $isSplit := gt (int $model.roles.prefill.replicas) 0 }}
{{- range $role := $isSplit | ternary (list "prefill" "decode") (list "decode") }}
{{- $values := get $model.roles $role }}
{{- range $key, $value := dict "hosts" (gt (int $values.hosts) 1) "autoscaling" $values.autoscaling.enabled "hostNetwork" $values.hostNetwork
  "expertParallel" $values.expertParallel "dpAttention" $values.dpAttention "spareExperts" $values.spareExperts }}
  {{- if $value }}{{ fail (printf "%s: %s needs Baton's own workers, and engine.kind is %s" $role $key $kind) }}{{ end }}
{{- end }}
{{- if and $values.gpus (ne (int $values.gpus) (int (mul $values.tp $values.pp))) }}{{ fail (printf "%s: gpus must equal tp times pp" $role) }}{{ end }}
{{- if and (hasPrefix "/models" $model.model) (not (or $.Values.modelVolume.hostPath $.Values.modelVolume.claim)) }}
  {{- fail "a model under /models needs modelVolume, which the routers read its tokenizer from" }}
{{- end }}
{{- $events := dict "publisher" "zmq" "endpoint" "tcp://*:5557" "replay_endpoint" "tcp://*:5657" }}
{{- $flags := dict "host" ($.Values.ipv6 | ternary "::" "0.0.0.0") "port" 8000 "served-model-name" $model.name "revision" $model.revision }}
{{- if $isVllm }}
  {{- $_ := merge $flags (dict "tensor-parallel-size" $values.tp "pipeline-parallel-size" $values.pp "enable-scale-out" true
    "enable-prompt-tokens-details" true "kv-events-config" (set $events "enable_kv_cache_events" true)) }}
  {{- if $isSplit }}{{ $_ := set $flags "kv-transfer-config" (dict "kv_connector" "NixlConnector" "kv_role" "kv_both") }}{{ end }}
{{- else }}
  {{- $_ := merge $flags (dict "model-path" $model.model "tp-size" $values.tp "pp-size" $values.pp
    "incremental-streaming-output" true "kv-events-config" $events) }}
  {{- if $isSplit }}{{ $_ := set $flags "disaggregation-mode" $role }}{{ end }}
{{- end }}
{{- range $flag, $value := $values.settings }}{{ $_ := set $flags $flag $value }}{{ end }}
{{- $devices := dict }}
{{- if $values.gpus }}{{ $_ := set $devices $values.gpuResource $values.gpus }}{{ end }}
{{- if and $rdma.enabled $rdma.resource }}{{ $_ := set $devices $rdma.resource $rdma.count }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list $ $role) | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  minReadySeconds: 4
  progressDeadlineSeconds: {{ add $values.startupSeconds 300 }}
  strategy: {type: RollingUpdate, rollingUpdate: {{ toJson $values.rollingUpdate }}}
  selector:
    matchLabels: {{- include "baton.selector" (list $ $role) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "baton.selector" (list $ $role) | nindent 8 }}
        app.kubernetes.io/part-of: baton-engines
        llm-d.ai/role: {{ $isSplit | ternary $role "both" }}
        {{- with $values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ toJson $values.podAnnotations }}
    spec:
      {{- include "baton.pod" (list $ $role $values) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 15 }}
      containers:
        - name: {{ $kind }}
          image: {{ quote $engine.image }}
          command: {{ $engine.command | default ($isVllm | ternary (list "vllm" "serve") (list "python3" "-m" "sglang.launch_server")) | toJson }}
          args:
            {{- if $isVllm }}
            - {{ quote $model.model }}
            {{- end }}
            {{- range $flag, $value := $flags }}
            {{- if kindIs "bool" $value }}
            {{- if $value }}
            - --{{ $flag }}
            {{- end }}
            {{- else if ne (toString $value) "" }}
            - {{ printf "--%s=%s" $flag (kindIs "string" $value | ternary $value (toJson $value)) | replace "$(" "$$(" | quote }}
            {{- end }}
            {{- end }}
          {{- include "baton.containerSecurity" ($rdma.enabled | ternary (list "IPC_LOCK") list) | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
          env:
            {{- range $isVllm | ternary (list "VLLM_HOST_IP" "VLLM_NIXL_SIDE_CHANNEL_HOST") (list "SGLANG_HOST_IP") }}
            - name: {{ . }}
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- end }}
            # The engines compile kernels into the home folder, and PyTorch wants a name for the user.
            - {name: HOME, value: /tmp}
            - {name: USER, value: engine}
            {{- include "baton.hubEnv" $ | nindent 12 }}
            {{- with $values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          resources: {{ merge (dict "limits" $devices) $values.resources | toJson }}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 30, failureThreshold: {{ div (int $values.startupSeconds) 5 }}}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 30}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 30, timeoutSeconds: 30}
          lifecycle:
            # The routers see that the pod is ending, and move its streams before the engine gets its signal.
            preStop: {exec: {command: [sleep, "5"]}}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- include "baton.modelMounts" $ | nindent 12 }}
            {{- with $values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
        {{- include "baton.modelVolumes" (list $ $hub.cacheClaim) | nindent 8 }}
        {{- with $values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
{{ include "baton.disruptionBudget" (list $ $role) }}
{{- end }}
{{- if not $.Values.router.serviceAccountName }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "baton.metadata" (list $ "router") | nindent 2 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "baton.metadata" (list $ "router") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "baton.metadata" (list $ "router") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "baton.name" $ }}-router}
subjects:
  - {kind: ServiceAccount, name: {{ include "baton.routerAccount" $ | quote }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
