{{- $name := include "baton.name" . }}
{{- with .Values.ingress }}{{ if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "baton.metadata" (list $ "router") | nindent 2 }}
  annotations: {{ toJson .annotations }}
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
