{{- if and (not .Values.history.postgres.secretName) (dig "history" "enabled" true .Values.config) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: muster-history
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: muster-history}
spec:
  replicas: 1
  serviceName: muster-history
  selector:
    matchLabels: {app.kubernetes.io/name: muster-history}
  template:
    metadata:
      labels: {app.kubernetes.io/name: muster-history}
    spec:
      serviceAccountName: muster-history
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
        fsGroup: 65532
        {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: history
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args: [history-server, --database=/var/lib/muster/history.db, --log-format=json]
          ports:
            - {name: history, containerPort: 9443}
          readinessProbe:
            tcpSocket: {port: history}
            periodSeconds: 5
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /var/lib/muster}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.history.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.history.size }}
---
apiVersion: v1
kind: Service
metadata:
  name: muster-history
  namespace: {{ .Release.Namespace }}
spec:
  selector: {app.kubernetes.io/name: muster-history}
  ports:
    - {name: history, port: 9443, targetPort: history}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: muster-history
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: muster-history
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [muster-history-access]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: muster-history
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: muster-history}
subjects:
  - kind: ServiceAccount
    name: muster-history
    namespace: {{ .Release.Namespace }}
{{- end }}
