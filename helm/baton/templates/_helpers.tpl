{{/* Short enough for the longest suffix, a group's pod and its revision hash. */}}
{{- define "baton.name" -}}
{{- $name := contains "baton" .Release.Name | ternary .Release.Name (printf "%s-baton" .Release.Name) -}}
{{ .Values.fullnameOverride | default $name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "baton.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "baton.keysSecret" -}}
{{ .Values.auth.keysSecret | default (printf "%s-keys" (include "baton.name" .)) }}
{{- end }}

{{/* Empty if there are no named keys. */}}
{{- define "baton.namedKeysSecret" -}}
{{ if .Values.auth.keys }}{{ include "baton.name" . }}-named-keys{{ else }}{{ .Values.auth.namedKeysSecret | default "" }}{{ end }}
{{- end }}

{{- define "baton.internalSecret" -}}
{{ .Values.auth.internalSecret | default (printf "%s-internal" (include "baton.name" .)) }}
{{- end }}

{{- define "baton.etcdDomain" -}}
{{ include "baton.name" . }}-etcd.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "baton.release" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* These take (list $ COMPONENT). */}}
{{- define "baton.selector" -}}
{{ include "baton.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "baton.metadata" -}}
name: {{ include "baton.name" (first .) }}-{{ last . }}
labels:
  {{- include "baton.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* What every pod's spec has. Takes (list $ COMPONENT VALUES). Defaults are here, where --reuse-values finds them. */}}
{{- define "baton.pod" -}}
{{- $ := first . }}{{ $component := index . 1 }}{{ $values := last . }}
{{- $topologies := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
{{- if and $.Values.rdma.enabled (regexMatch "(prefill|decode)$" $component) }}
  {{- /* An RDMA fabric rarely crosses a zone. */}}
  {{- $peers := include "baton.release" $ | fromYaml | merge (dict "app.kubernetes.io/part-of" "baton-workers") }}
  {{- $term := dict "topologyKey" (last $topologies) "labelSelector" (dict "matchLabels" $peers) }}
  {{- $together := dict "preferredDuringSchedulingIgnoredDuringExecution" (list (dict "weight" 100 "podAffinityTerm" $term)) }}
  {{- $affinity := deepCopy ($values.affinity | default dict) }}
  {{- $values = set (deepCopy $values) "affinity" (set $affinity "podAffinity" ($affinity.podAffinity | default $together)) }}
  {{- $topologies = initial $topologies }}
{{- end -}}
automountServiceAccountToken: {{ $values.listsPods | default false }}
# A Service called baton would otherwise set BATON_PORT.
enableServiceLinks: false
{{- with $.Values.podSecurityContext }}
securityContext: {{ toJson . }}
{{- else }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- if not $values.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- range $topologies }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "baton.selector" (list $ $component) | nindent 8 }}
  {{- end }}
{{- end }}
{{- if $values.hostNetwork }}
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
{{- range $key, $value := pick $values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "schedulerName"
  "runtimeClassName" "priorityClassName" "serviceAccountName" "initContainers" "hostNetwork" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the capabilities to keep. */}}
{{- define "baton.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]{{ with . }}, add: {{ toJson . }}{{ end }}}
{{- end }}

{{/* Flags as BATON_ variables, leaving out empty ones. Values files give floats, which must not print as 1e+06. */}}
{{- define "baton.settings" -}}
{{- range $flag, $value := . }}
{{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
{{- if $text }}
- name: BATON_{{ $flag | replace "-" "_" | upper }}
  value: {{ $text | replace "$(" "$$(" | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list VARIABLE SECRET KEY). */}}
{{- define "baton.fromSecret" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . }}}
{{- end }}

{{/* The variables of routers and workers alike. Takes (list $ SETTINGS). */}}
{{- define "baton.env" -}}
{{- $ := first . }}{{ $external := $.Values.etcd.external }}
{{- $flags := dict "log-format" $.Values.logFormat "otlp-endpoint" $.Values.otlpEndpoint
  "etcd-prefix" (printf "/baton/%s/%s" $.Release.Namespace $.Release.Name)
  "cluster-ca" "/secrets/cluster-ca.crt" "cluster-cert" "/secrets/cluster.crt" "cluster-key" "/secrets/cluster.key" }}
{{- if include "baton.engineKind" $ }}
  {{- $_ := unset $flags "etcd-prefix" }}
{{- else if $external.urls }}
  {{- $_ := set $flags "etcd" (join "," $external.urls) }}
  {{- if $external.tlsSecret }}{{ $_ := set $flags "etcd-ca" "/etcd/ca.crt" }}{{ end }}
  {{- if $external.clientCertificate }}{{ $_ := merge $flags (dict "etcd-cert" "/etcd/tls.crt" "etcd-key" "/etcd/tls.key") }}{{ end }}
{{- else }}
  {{- $urls := list }}
  {{- range until (int $.Values.etcd.replicas) }}
    {{- $urls = append $urls (printf "https://%s-etcd-%d.%s:2379" (include "baton.name" $) . (include "baton.etcdDomain" $)) }}
  {{- end }}
  {{- $_ := merge $flags (dict "etcd" (join "," $urls)
    "etcd-ca" "/secrets/etcd-ca.crt" "etcd-cert" "/secrets/etcd.crt" "etcd-key" "/secrets/etcd.key") }}
{{- end }}
{{- range $flag, $value := last . }}{{ $_ := set $flags $flag $value }}{{ end }}
{{- include "baton.fromSecret" (list "BATON_CLUSTER_SECRET" (include "baton.internalSecret" $) "cluster-secret") }}
{{- if and $external.urls $external.loginSecret }}
{{ include "baton.fromSecret" (list "BATON_ETCD_USER" $external.loginSecret "username") }}
{{ include "baton.fromSecret" (list "BATON_ETCD_PASSWORD" $external.loginSecret "password") }}
{{- end }}
{{- include "baton.settings" $flags }}
{{- end }}

{{- define "baton.secretMounts" -}}
- {name: secrets, mountPath: /secrets, readOnly: true}
{{- if .Values.etcd.external.tlsSecret }}
- {name: etcd, mountPath: /etcd, readOnly: true}
{{- end }}
{{- end }}

{{- define "baton.secretVolumes" -}}
- name: secrets
  secret: {secretName: {{ include "baton.internalSecret" . | quote }}, defaultMode: 0440}
{{- with .Values.etcd.external.tlsSecret }}
- name: etcd
  secret: {secretName: {{ quote . }}, defaultMode: 0440}
{{- end }}
{{- end }}

{{/* Takes (list PORT SCHEME STARTUP_PATH STARTUP_SECONDS). */}}
{{- define "baton.probes" -}}
{{- $target := printf "port: %s, scheme: %s" (index . 0) (index . 1) -}}
startupProbe:
  httpGet: {path: {{ index . 2 }}, {{ $target }}}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: {{ last . | int }}
readinessProbe:
  httpGet: {path: /ready, {{ $target }}}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /health, {{ $target }}}
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}

{{/* Ends where its metrics begin. Takes (list $ COMPONENT AUTOSCALING). */}}
{{- define "baton.autoscaler" -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "baton.metadata" (initial .) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "baton.name" (first .) }}-{{ index . 1 }}}
  minReplicas: {{ (last .).minReplicas }}
  maxReplicas: {{ (last .).maxReplicas }}
  metrics:
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "baton.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
{{- end }}

{{/* vllm or sglang, or empty for Baton's own workers. */}}
{{- define "baton.engineKind" -}}
{{ with (.Values.engine).kind }}{{ if ne . "baton" }}{{ . }}{{ end }}{{ end }}
{{- end }}

{{- define "baton.routerAccount" -}}
{{ .Values.router.serviceAccountName | default (printf "%s-router" (include "baton.name" .)) }}
{{- end }}

{{/* These three are for a pod that reads the model's files. */}}
{{- define "baton.hubEnv" -}}
- {name: HF_HOME, value: /downloads}
{{- with .Values.hub.tokenSecret }}
{{ include "baton.fromSecret" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- end }}

{{- define "baton.modelMounts" -}}
- {name: downloads, mountPath: /downloads}
{{- if or .Values.modelVolume.hostPath .Values.modelVolume.claim }}
- {name: models, mountPath: /models, readOnly: true}
{{- end }}
{{- end }}

{{/* Takes (list $ CLAIM), where CLAIM keeps the downloads. */}}
{{- define "baton.modelVolumes" -}}
{{- $models := (first .).Values.modelVolume -}}
- {name: downloads, {{ include "baton.claimOrScratch" (last .) }}}
{{- if $models.hostPath }}
- {name: models, hostPath: {path: {{ quote $models.hostPath }}, type: Directory}}
{{- else if $models.claim }}
- {name: models, persistentVolumeClaim: {claimName: {{ quote $models.claim }}, readOnly: true}}
{{- end }}
{{- end }}
