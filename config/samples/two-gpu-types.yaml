# One team with two kinds of GPU. A job takes the first flavor that has both quota and room for all
# of a pod set. One that needs a particular GPU says so with a nodeSelector on the same label.
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: a100
spec:
  nodeLabels:
    nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: h100
spec:
  nodeLabels:
    nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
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
        - name: a100
          resources:
            - {name: cpu, nominalQuota: 384}
            - {name: memory, nominalQuota: 4096Gi}
            - {name: nvidia.com/gpu, nominalQuota: 32}
        - name: h100
          resources:
            - {name: cpu, nominalQuota: 192}
            - {name: memory, nominalQuota: 2048Gi}
            - {name: nvidia.com/gpu, nominalQuota: 16}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: default-queue
  namespace: research
spec:
  clusterQueue: research
