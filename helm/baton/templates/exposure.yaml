{{- $name := include "baton.name" . }}
{{- with .Values.ingress }}{{ if .enabled }}
{{- /* The router bounds bodies itself, and is silent until a prompt is computed, or an unstreamed answer is whole. */}}
{{- $nginx := dict "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-body-size" "0" "proxy-read-timeout" "3600" }}
{{- if $.Values.router.tlsSecret }}{{ $_ := set $nginx "backend-protocol" "HTTPS" }}{{ end }}
{{- $annotations := dict }}
{{- range $key, $value := $nginx }}{{ $_ := set $annotations (print "nginx.ingress.kubernetes.io/" $key) $value }}{{ end }}
{{- range $key, $value := .annotations }}{{ $_ := set $annotations $key $value }}{{ end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "baton.metadata" (list $ "router") | nindent 2 }}
  annotations: {{ toJson $annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{secretName: {{ quote .tlsSecret }}, hosts: [{{ required "ingress.tlsSecret needs ingress.host" .host | quote }}]}]
  {{- end }}
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ $name }}, port: {name: http}}}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}{{ end }}
{{- with .Values.gateway }}{{ if .parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "baton.metadata" (list $ "router") | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: {{ toJson .hostnames }}
  rules:
    - backendRefs: [{name: {{ $name }}, port: {{ $.Values.service.port }}}]
      # A stream may last minutes.
      timeouts: {request: 0s}
{{- end }}{{ end }}
