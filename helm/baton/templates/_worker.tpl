{{/* A worker's pod. Takes (list $ MODEL ROLE COMPONENT GROUP), where GROUP names the StatefulSet of a worker on several pods. */}}
{{- define "baton.workerPod" -}}
{{- $ := first . }}{{ $model := index . 1 }}{{ $role := index . 2 }}{{ $component := index . 3 }}{{ $group := last . }}
{{- $values := get $model.roles $role }}
{{- $hub := $.Values.hub }}{{ $cache := $.Values.cache }}{{ $rdma := $.Values.rdma }}
{{- /* On the node's network, the roles must be able to share a node. */}}
{{- $port := empty $values.hostNetwork | ternary 8002 (get (dict "prefill" 8002 "decode" 8012 "encoder" 8022) $role) }}
{{- $flags := dict "model" $model.model "served-model-name" ($model.servedModelName | default "")
  "revision" ($model.revision | default "") "role" $role "port" $port "metrics-port" (add $port 1)
  "tp" $values.tp "pp" $values.pp "transport" $.Values.transport "rdma-devices" (join "," $rdma.devices)
  "worker-drain-seconds" $.Values.drainSeconds "cache-host-memory" $cache.hostMemory "cache-write" $cache.write }}
{{- range $flag, $key := dict "expert-parallel" "expertParallel" "dp-attention" "dpAttention" "spare-experts" "spareExperts" }}
  {{- with get $values $key }}{{ $_ := set $flags $flag . }}{{ end }}
{{- end }}
{{- /* Each rank takes the next port, and those after the usual one are in use. */}}
{{- if $values.dpAttention }}{{ $_ := set $flags "port" (sub $port 8000 | mul 100 | add 20000) }}{{ end }}
{{- if hasKey $model "weightVersion" }}{{ $_ := set $flags "weight-version" $model.weightVersion }}{{ end }}
{{- if include "baton.requestsGpus" $values }}{{ $_ := set $flags "device" "cuda" }}{{ end }}
{{- if $cache.folder.enabled }}{{ $_ := merge $flags (dict "cache-dir" "/pages" "cache-dir-size" $cache.folder.size) }}{{ end }}
{{- with $.Values.weightsDir }}{{ $_ := set $flags "weights-dir" . }}{{ end }}
{{- if $group }}
  {{- $leader := printf "%s-0.%s-workers.%s.svc:%d" $group (include "baton.name" $) $.Release.Namespace (add $port 2) }}
  {{- $_ := merge $flags (dict "group-hosts" $values.hosts "group-leader" $leader) }}
{{- end }}
{{- range $flag, $value := $values.settings }}{{ $_ := set $flags $flag $value }}{{ end }}
{{- $devices := dict }}
{{- if $values.gpus }}{{ $_ := set $devices $values.gpuResource $values.gpus }}{{ end }}
{{- if and $rdma.enabled $rdma.resource }}{{ $_ := set $devices $rdma.resource $rdma.count }}{{ end -}}
metadata:
  labels:
    {{- include "baton.selector" (list $ $component) | nindent 4 }}
    app.kubernetes.io/part-of: baton-workers
    {{- with $values.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
    {{- with $group }}
    baton/group: {{ . }}
    {{- end }}
  annotations: {{ toJson $values.podAnnotations }}
spec:
  {{- include "baton.pod" (list $ $component $values) | nindent 2 }}
  # The drain, then time for fences and storage writes.
  terminationGracePeriodSeconds: {{ add (get $flags "worker-drain-seconds") 15 }}
  containers:
    - name: worker
      image: {{ include "baton.image" $ | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      {{- if $rdma.enabled }}
      # A process that is not root keeps a capability only as an ambient one.
      command: [with-locked-memory, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, env, {{ include "baton.loaderVariables" $values }}, baton]
      {{- end }}
      args: [worker]
      {{- include "baton.containerSecurity" ($rdma.enabled | ternary (list "IPC_LOCK") list) | nindent 6 }}
      ports:
        - {name: grpc, containerPort: {{ int $flags.port }}}
        - {name: metrics, containerPort: {{ add $port 1 }}}
      env:
        - name: BATON_HOST
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        {{- if $group }}
        - name: BATON_GROUP_INDEX
          valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
        - name: BATON_GROUP_REVISION
          valueFrom: {fieldRef: {fieldPath: "metadata.labels['controller-revision-hash']"}}
        {{- end }}
        {{- include "baton.hubEnv" $ | nindent 8 }}
        {{- with $cache.redisSecret }}{{ include "baton.fromSecret" (list "BATON_CACHE_REDIS" . "url") | nindent 8 }}{{ end }}
        {{- include "baton.env" (list $ $flags) | nindent 8 }}
        {{- with $values.env }}{{ toYaml . | nindent 8 }}{{ end }}
      resources: {{ merge (dict "limits" $devices) $values.resources | toJson }}
      {{- include "baton.probes" (list "metrics" "HTTP" "/ready" $values.startupSeconds) | nindent 6 }}
      volumeMounts:
        {{- include "baton.secretMounts" $ | nindent 8 }}
        - {name: scratch, mountPath: /tmp}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- include "baton.modelMounts" $ | nindent 8 }}
        {{- if $cache.folder.enabled }}
        - {name: pages, mountPath: /pages}
        {{- end }}
        {{- with $values.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    {{- include "baton.secretVolumes" $ | nindent 4 }}
    - {name: scratch, emptyDir: {}}
    - {name: shared-memory, emptyDir: {medium: Memory}}
    {{- include "baton.modelVolumes" (list $ $hub.cacheClaim) | nindent 4 }}
    {{- if $cache.folder.enabled }}
    - {name: pages, {{ include "baton.claimOrScratch" $cache.folder.claim }}}
    {{- end }}
    {{- with $values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/*
glibc drops these variables from a program with a file capability, so `env` sets them again behind it. The library path
starts as that of the GPU image, where GKE mounts the driver. Takes a role's values.
*/}}
{{- define "baton.loaderVariables" -}}
"LD_LIBRARY_PATH=/usr/local/nvidia/lib64"
{{- range .env }}
  {{- if regexMatch "^((LD|MALLOC|GLIBC|GCONV|RES|RESOLV)_.*|TMPDIR|TZDIR|LOCPATH|LOCALDOMAIN|HOSTALIASES)$" .name }}
    {{- printf ", \"%s=$(%s)\"" .name .name }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Not empty if a role's `resources` ask for a device other than a GPU, which may be an RDMA card. */}}
{{- define "baton.requestsOtherDevices" -}}
{{- $resources := .resources | default dict }}
{{- if $resources.claims }}yes{{ end }}
{{- range $name, $_ := $resources.limits }}
  {{- $alone := dict "gpuResource" $.gpuResource "resources" (dict "limits" (dict $name 1)) }}
  {{- if and (contains "/" $name) (not (include "baton.requestsGpus" $alone)) }}yes{{ end }}
{{- end }}
{{- end }}

{{/* Not empty if a role's values ask for GPUs, through `gpus` or through `resources`. */}}
{{- define "baton.requestsGpus" -}}
{{- if .gpus }}yes{{ end }}
{{- $resources := .resources | default dict }}
{{- range $amounts := list $resources.limits $resources.requests }}
  {{- range $name, $amount := $amounts }}
    {{- $isGpu := or (eq $name $.gpuResource) (regexMatch "^nvidia[.]com/(p?gpu|mig-)" $name) }}
    {{- if and $isGpu $amount (ne (toString $amount) "0") }}yes{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "baton.claimOrScratch" -}}
{{ with . }}persistentVolumeClaim: {claimName: {{ quote . }}}{{ else }}emptyDir: {}{{ end }}
{{- end }}
