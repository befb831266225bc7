# Two pods that each claim four 80 GiB GPUs on one PCIe root, by dynamic resource allocation.
#
#   muster sandbox --dra-nodes 2
#   kubectl apply -f examples/devices.yaml
#   kubectl get pods,resourceclaims -o wide
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: four-large-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 4
            selectors:
              - cel:
                  expression: device.capacity["gpu.nvidia.com"].memory.compareTo(quantity("80Gi")) >= 0
      constraints:
        - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: batch/v1
kind: Job
metadata:
  name: devices
  labels:
    kueue.x-k8s.io/queue-name: dra
spec:
  parallelism: 2
  completions: 2
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - name: gpus
          resourceClaimTemplateName: four-large-gpus
      containers:
        - name: main
          image: pytorch/pytorch
          command: [nvidia-smi, -L]
          resources:
            claims:
              - name: gpus
