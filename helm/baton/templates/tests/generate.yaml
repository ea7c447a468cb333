apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "baton.pod" (list . "test" dict) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: generate
      image: {{ include "baton.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      {{- include "baton.containerSecurity" list | nindent 6 }}
      env:
        {{- include "baton.fromSecret" (list "KEY" (include "baton.keysSecret" .) "api-key") | nindent 8 }}
        - name: URL
          value: {{ empty .Values.router.tlsSecret | ternary "http" "https" }}://{{ include "baton.name" . }}:{{ .Values.service.port }}
      command:
        - bash
        - -c
        - |
          set -e
          for body; do
            reply=$$(curl -sSk --fail-with-body --max-time 300 --retry 5 --retry-connrefused "$URL/v1/completions" \
              -H "Authorization: Bearer $KEY" -H 'Content-Type: application/json' -d "$body") || true
            echo "$reply"
            grep -q '"text":"[^"]' <<<"$reply"
          done
        - generate
        {{- range include "baton.modelNames" . | fromJsonArray }}
        - {{ dict "model" . "prompt" "The capital of France is" "max_tokens" 8 "temperature" 0 | toJson | quote }}
        {{- end }}
