{{/* Each is generated once. An upgrade reads it back from the cluster, and writes it again unchanged. */}}
{{- if not .Values.auth.keysSecret }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (list . "keys") | nindent 2 }}
{{- with (lookup "v1" "Secret" .Release.Namespace (include "baton.keysSecret" .)).data }}
data: {{ toJson . }}
{{- else }}
data:
  api-key: {{ randAlphaNum 40 | b64enc }}
  admin-key: {{ randAlphaNum 40 | b64enc }}
{{- end }}
{{- end }}
{{- if not .Values.auth.internalSecret }}
{{- if (.Values.behindGateway).handoffs }}{{ fail "behindGateway.handoffs needs an auth.internalSecret with the same cluster secret and authority as the other release's" }}{{ end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (list . "internal") | nindent 2 }}
{{- with (lookup "v1" "Secret" .Release.Namespace (include "baton.internalSecret" .)).data }}
data: {{ toJson . }}
{{- else }}
data:
  cluster-secret: {{ randAlphaNum 40 | b64enc }}
  {{- range $name, $host := dict "cluster" "baton" "etcd" (printf "*.%s" (include "baton.etcdDomain" .)) }}
  {{- $authority := genCA (printf "baton-%s-ca" $name) 3650 }}
  {{- $certificate := genSignedCert $name nil (list $host) 3650 $authority }}
  {{ $name }}-ca.crt: {{ $authority.Cert | b64enc }}
  {{ $name }}.crt: {{ $certificate.Cert | b64enc }}
  {{ $name }}.key: {{ $certificate.Key | b64enc }}
  {{- end }}
{{- end }}
{{- end }}
