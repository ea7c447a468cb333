{{- with include "baton.chatTemplates" . | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" (list $ "chat-templates") | nindent 2 }}
data: {{ toJson . }}
{{- end }}
