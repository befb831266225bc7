# Two teams and a reserve share 64 GPUs. A team borrows whatever is idle, and gives it back when its
# owner needs it. The slack queue runs nothing: lower its lendingLimit while nodes are out of service,
# and each team's own quota can still be met.
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: default-flavor
---
apiVersion: v1
kind: Namespace
metadata:
  name: vision
  labels:
    # A job that names no queue goes to default-queue, instead of running outside the quota.
    muster.dev/require-queue: "true"
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: vision
  annotations:
    # A job that has waited this long at the head of the queue has room kept for it.
    muster.dev/reserve-after: 10m
    # A job runs at least this long before it can be preempted.
    muster.dev/min-runtime: 15m
spec:
  namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: vision
  cohortName: cluster
  preemption:
    withinClusterQueue: LowerPriority
    reclaimWithinCohort: Any
  resourceGroups:
    - coveredResources: [cpu, memory, nvidia.com/gpu]
      flavors:
        - name: default-flavor
          resources:
            - {name: cpu, nominalQuota: 384}
            - {name: memory, nominalQuota: 4096Gi}
            - {name: nvidia.com/gpu, nominalQuota: 32}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: default-queue
  namespace: vision
spec:
  clusterQueue: vision
---
apiVersion: v1
kind: Namespace
metadata:
  name: speech
  labels:
    # A job that names no queue goes to default-queue, instead of running outside the quota.
    muster.dev/require-queue: "true"
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: speech
  annotations:
    muster.dev/reserve-after: 10m
    muster.dev/min-runtime: 15m
spec:
  namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: speech
  cohortName: cluster
  preemption:
    withinClusterQueue: LowerPriority
    reclaimWithinCohort: Any
  resourceGroups:
    - coveredResources: [cpu, memory, nvidia.com/gpu]
      flavors:
        - name: default-flavor
          resources:
            - {name: cpu, nominalQuota: 288}
            - {name: memory, nominalQuota: 3072Gi}
            - {name: nvidia.com/gpu, nominalQuota: 24, borrowingLimit: 16}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: default-queue
  namespace: speech
spec:
  clusterQueue: speech
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: slack
spec:
  namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: none
  cohortName: cluster
  resourceGroups:
    - coveredResources: [cpu, memory, nvidia.com/gpu]
      flavors:
        - name: default-flavor
          resources:
            - {name: cpu, nominalQuota: 96}
            - {name: memory, nominalQuota: 1024Gi}
            - {name: nvidia.com/gpu, nominalQuota: 8, lendingLimit: 8}
