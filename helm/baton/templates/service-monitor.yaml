{{- with .Values.serviceMonitor }}{{ if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "baton.name" $ }}
  labels: {{ include "baton.release" $ | fromYaml | merge (deepCopy .labels) | toJson }}
spec:
  selector:
    matchLabels: {{- include "baton.release" $ | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .interval }}}
    - port: http
      interval: {{ .interval }}
      {{- if .useAdminKey }}
      authorization: {credentials: {name: {{ include "baton.keysSecret" $ | quote }}, key: admin-key}}
      {{- end }}
      {{- if $.Values.router.tlsSecret }}
      # The certificate names the public host, not the pod.
      scheme: https
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
{{- end }}{{ end }}
