{{- if not (or .Values.etcd.external.urls (include "baton.engineKind" .)) }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "baton.metadata" (list . "etcd") | nindent 2 }}
spec:
  replicas: {{ .Values.etcd.replicas }}
  serviceName: {{ include "baton.name" . }}-etcd
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "baton.selector" (list . "etcd") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.selector" (list . "etcd") | nindent 8 }}
    spec:
      {{- include "baton.pod" (list . "etcd" .Values.etcd) | nindent 6 }}
      containers:
        - name: etcd
          image: {{ .Values.etcd.image | default (include "baton.image" .) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -c
            # Kubernetes reads $$ as one dollar sign.
            - | {{- .Files.Get "files/etcd.sh" | replace "$" "$$" | nindent 14 }}
          {{- include "baton.containerSecurity" list | nindent 10 }}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: probe, containerPort: 2381}
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: DOMAIN, value: {{ include "baton.etcdDomain" . }}}
            - {name: REPLICAS, value: {{ quote .Values.etcd.replicas }}}
          resources: {{ toJson .Values.etcd.resources }}
          startupProbe: {tcpSocket: {port: peer}, periodSeconds: 2, failureThreshold: 90}
          readinessProbe: {httpGet: {path: /health, port: probe}, periodSeconds: 2, timeoutSeconds: 5}
          # Losing the quorum is no reason to restart.
          livenessProbe: {tcpSocket: {port: peer}, periodSeconds: 30, timeoutSeconds: 5}
          volumeMounts:
            {{- include "baton.secretMounts" . | nindent 12 }}
            - {name: data, mountPath: /data}
      volumes:
        {{- include "baton.secretVolumes" . | nindent 8 }}
        - {name: data, emptyDir: {}}
---
{{ include "baton.disruptionBudget" (list . "etcd") }}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" (list . "etcd") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "baton.selector" (list . "etcd") | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
{{- end }}
