{{- $values := .Values.router }}
{{- $autoscaling := merge (deepCopy ($values.autoscaling | default dict)) (dict "minReplicas" 2 "maxReplicas" 8 "target" 70) }}
{{- $flags := dict "host" (.Values.ipv6 | ternary "::" "0.0.0.0") "shutdown-timeout-seconds" .Values.drainSeconds }}
{{- if $values.tlsSecret }}{{ $_ := merge $flags (dict "tls-cert" "/tls/tls.crt" "tls-key" "/tls/tls.key") }}{{ end }}
{{- $namedKeys := include "baton.namedKeysSecret" . }}
{{- if $namedKeys }}{{ $_ := set $flags "keys" "/keys/keys.yaml" }}{{ end }}
{{- $hasEngines := include "baton.engineKind" . }}
{{- if $hasEngines }}
  {{- $selector := printf "app.kubernetes.io/instance=%s,app.kubernetes.io/part-of=baton-engines" .Release.Name }}
  {{- $_ := merge $flags (dict "engine-selector" $selector "tokenizer" .Values.model "tokenizer-revision" .Values.hub.revision) }}
  {{- $values = mergeOverwrite (deepCopy $values) (dict "listsPods" true "serviceAccountName" (include "baton.routerAccount" .)) }}
{{- end }}
{{- $behind := .Values.behindGateway | default dict }}
{{- if $behind.handoffs }}{{ $_ := merge $flags (dict "accept-handoffs" true "bootstrap-port" 8998) }}{{ end }}
{{- range $flag, $value := $values.settings }}{{ $_ := set $flags $flag $value }}{{ end }}
{{- include "baton.addModelFlags" (list . $flags) }}
{{- $templates := include "baton.chatTemplates" . | fromJson }}{{ $annotations := deepCopy ($values.podAnnotations | default dict) }}
{{- if $behind.handoffs }}{{ $_ := merge $annotations (dict "sglang.ai/bootstrap-port" "8998" "vllm.ai/bootstrap-port" "8998") }}{{ end }}
{{- /* A router reads templates only at start, so a change must replace it. */}}
{{- if $templates }}{{ $_ := set $annotations "baton/chat-templates" (toJson $templates | sha256sum) }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list . "router") | nindent 2 }}
spec:
  {{- if not $autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  # A router is ready only once a worker is.
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds 300 }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector:
    matchLabels: {{- include "baton.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "baton.selector" (list . "router") | nindent 8 }}
        {{- with $values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ toJson $annotations }}
    spec:
      {{- include "baton.pod" (list . "router" $values) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add (get $flags "shutdown-timeout-seconds") 10 }}
      containers:
        - name: router
          image: {{ include "baton.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [router]
          {{- include "baton.containerSecurity" list | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            {{- if $behind.handoffs }}
            - {name: bootstrap, containerPort: 8998}
            {{- end }}
            {{- if $behind.kvEvents }}
            - {name: kv-events, containerPort: 5557}
            - {name: kv-replay, containerPort: 5558}
            {{- end }}
          env:
            {{- if or $behind.handoffs $behind.kvEvents }}
            - name: BATON_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- end }}
            {{- if $behind.kvEvents }}
            {{- $topic := printf "kv@%s:8000@%s" (.Values.ipv6 | ternary "[$(BATON_ADVERTISE)]" "$(BATON_ADVERTISE)") (include "baton.modelNames" . | fromJsonArray | first) }}
            - name: BATON_KV_EVENTS_CONFIG
              value: {{ dict "endpoint" ($behind.kvEventsEndpoint | default "tcp://*:5557") "replay_endpoint" "tcp://*:5558" "topic" $topic | toJson | quote }}
            {{- end }}
            {{- if $hasEngines }}{{ include "baton.hubEnv" . | nindent 12 }}{{ end }}
            {{- include "baton.fromSecret" (list "BATON_API_KEY" (include "baton.keysSecret" .) "api-key") | nindent 12 }}
            {{- include "baton.fromSecret" (list "BATON_ADMIN_KEY" (include "baton.keysSecret" .) "admin-key") | nindent 12 }}
            {{- include "baton.env" (list . $flags) | nindent 12 }}
            {{- with $values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          resources: {{ toJson $values.resources }}
          {{- include "baton.probes" (list "http" (empty $values.tlsSecret | ternary "HTTP" "HTTPS") "/health" 60) | nindent 10 }}
          lifecycle:
            # Connections keep coming until every node has dropped the endpoint.
            preStop: {exec: {command: [sleep, "5"]}}
          volumeMounts:
            {{- include "baton.secretMounts" . | nindent 12 }}
            {{- if $hasEngines }}{{ include "baton.modelMounts" . | nindent 12 }}{{ end }}
            {{- if $values.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $namedKeys }}
            - {name: named-keys, mountPath: /keys, readOnly: true}
            {{- end }}
            {{- if $templates }}
            - {name: chat-templates, mountPath: /chat-templates, readOnly: true}
            {{- end }}
            {{- with $values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- include "baton.secretVolumes" . | nindent 8 }}
        {{- if $hasEngines }}{{ include "baton.modelVolumes" (list . "") | nindent 8 }}{{ end }}
        {{- with $values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with $namedKeys }}
        - name: named-keys
          secret: {secretName: {{ quote . }}, defaultMode: 0440, items: [{key: keys.yaml, path: keys.yaml}]}
        {{- end }}
        {{- if $templates }}
        - name: chat-templates
          configMap: {name: {{ include "baton.name" . }}-chat-templates}
        {{- end }}
        {{- with $values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
{{ include "baton.disruptionBudget" (list . "router") }}
{{- if $autoscaling.enabled }}
---
{{ include "baton.autoscaler" (list . "router" $autoscaling) }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int $autoscaling.target }}}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.selector" (list . "router") | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "baton.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    - name: grpc
      port: {{ .Values.service.grpcPort }}
      targetPort: grpc
      {{- if not $values.tlsSecret }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
