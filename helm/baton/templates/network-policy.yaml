{{- if .Values.networkPolicy.enabled }}
{{- with .Values.behindGateway }}
  {{- if and .handoffs (not .handoffPeers) }}{{ fail "behindGateway.handoffs needs handoffPeers, or the network policy shuts the other release out" }}{{ end }}
  {{- if and .kvEvents (not (or .subscribers .kvEventsEndpoint)) }}{{ fail "behindGateway.kvEvents needs subscribers or kvEventsEndpoint, or the network policy lets nobody read them" }}{{ end }}
{{- end }}
# Anything within the release; from outside, only what the policies below add.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "internal") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.release" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "baton.release" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 8001}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ concat . $.Values.networkPolicy.scrapers | toJson }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "workers") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.release" . | nindent 6 }}
      app.kubernetes.io/part-of: baton-workers
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8003}]
      {{- with .Values.networkPolicy.scrapers }}
      from: {{ toJson . }}
      {{- end }}
{{- with (.Values.behindGateway).handoffPeers }}
---
# Another release's routers call the bootstrap port, and its workers call these workers on ports that are not fixed.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list $ "handoffs") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.release" $ | nindent 6 }}
    matchExpressions: [{key: app.kubernetes.io/component, operator: NotIn, values: [etcd]}]
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson . }}
{{- end }}
{{- with (.Values.behindGateway).subscribers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list $ "kv-events") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" (list $ "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 5557}, {port: 5558}]
      from: {{ toJson . }}
{{- end }}
{{- $models := dict }}{{ include "baton.models" (list . $models) }}{{ $onNode := false }}
{{- range values $models }}{{ $onNode = or $onNode .roles.prefill.hostNetwork .roles.decode.hostNetwork (.roles.encoder).hostNetwork }}{{ end }}
{{- if and $onNode (not .Values.etcd.external.urls) }}
---
# A worker on the node's network calls from an address that no selector matches. etcd still wants its certificate.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "etcd") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" (list . "etcd") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 2379}]
{{- end }}
{{- end }}
