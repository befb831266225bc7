image:
  # Where you pushed the image.
  repository: muster
  # Empty is the chart's appVersion.
  tag: ""
  pullSecrets: []

# One replica leads. All serve the webhooks.
replicas: 2

# muster's settings, which config/default.yaml lists, or a whole Kueue Configuration.
config:
  apiVersion: muster.dev/v1
  kind: Configuration

# false leaves PyTorchJobs and their CRD to an installed training operator.
pytorchReconciler: true

# Where the history of jobs is kept: by default in SQLite, on the volume of a pod of its own.
history:
  size: 10Gi
  # Empty is the cluster's default.
  storageClassName: ""
  # A Secret with a postgres:// URL takes that pod's place.
  postgres:
    secretName: ""
    key: url

# More flags for `muster run`.
extraArgs: []

# More kinds that an AppWrapper may hold. For example:
#   - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications]}
extraWrappedKinds: []

# Needs the Prometheus operator. The labels are for its serviceMonitorSelector.
serviceMonitor:
  enabled: false
  labels: {}

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 2Gi}
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
priorityClassName: ""
