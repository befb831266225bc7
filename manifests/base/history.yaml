# The history of jobs: one SQLite file, which the replicas reach through this pod. They schedule without it.
# With PostgreSQL, leave this file out: see docs/history.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: muster-history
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
        # It makes the volume writable. OpenShift assigns its own, so remove the line there.
        fsGroup: 65532
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: history
          image: muster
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
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: muster-history
spec:
  selector: {app.kubernetes.io/name: muster-history}
  ports:
    - {name: history, port: 9443, targetPort: history}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: muster-history
---
# It publishes its certificate and its token.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: muster-history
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
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: muster-history}
subjects:
  - {kind: ServiceAccount, name: muster-history}
