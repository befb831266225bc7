apiVersion: apps/v1
kind: Deployment
metadata:
  name: muster
  labels: {app.kubernetes.io/name: muster}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: muster}
  template:
    metadata:
      labels: {app.kubernetes.io/name: muster}
    spec:
      serviceAccountName: muster
      # No user or group is named: OpenShift assigns them, and elsewhere the image does.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {kubernetes.io/os: linux}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: muster}
      containers:
        - name: muster
          image: muster
          # The addresses are given here so that a Kueue Configuration cannot move them.
          args:
            - run
            - --config=/etc/muster/config.yaml
            - --metrics-bind-address=:8443
            - --health-probe-bind-address=:8081
            - --webhook-bind-address=:9443
            - --log-format=json
          # If this Secret exists, the history of jobs is kept in the PostgreSQL database that it names.
          env:
            - name: MUSTER_HISTORY_URL
              valueFrom:
                secretKeyRef: {name: muster-history-database, key: url, optional: true}
          ports:
            - {name: metrics, containerPort: 8443}
            - {name: health, containerPort: 8081}
            - {name: webhook, containerPort: 9443}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          # A replica that has stopped scheduling must still serve the webhooks.
          readinessProbe:
            httpGet: {path: "/readyz?exclude=scheduling", port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          # The API server goes on calling a pod for a moment after it is deleted.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/muster, readOnly: true}
      volumes:
        - name: config
          configMap: {name: muster-config}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: muster
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: muster}
---
apiVersion: v1
kind: Service
metadata:
  name: muster-metrics
  labels: {app.kubernetes.io/name: muster, app.kubernetes.io/component: metrics}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: muster}
  ports:
    - {name: metrics, port: 8443, targetPort: metrics}
