# One team with 32 GPUs, on any nodes. Its urgent jobs preempt its own less urgent ones.
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: default-flavor
---
apiVersion: v1
kind: Namespace
metadata:
  name: research
  labels:
    # A job that names no queue goes to default-queue, instead of running outside the quota.
    muster.dev/require-queue: "true"
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: research
  annotations:
    # A job that has waited this long at the head of the queue has room kept for it.
    muster.dev/reserve-after: 10m
spec:
  namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: research
  preemption:
    withinClusterQueue: LowerPriority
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
  namespace: research
spec:
  clusterQueue: research
