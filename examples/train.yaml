# Three pods that train with train.py, and resume from its checkpoint after any fault.
#
#   kubectl create configmap train-code --from-file examples/train.py --from-file python/muster_checkpoint.py
#   kubectl apply -f examples/train.yaml
#   kubectl logs -f train-master-0
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: workload.codeflare.dev/v1beta2
kind: AppWrapper
metadata:
  name: train
  labels:
    kueue.x-k8s.io/queue-name: default-queue
  annotations:
    # Short, so that a restart is quick to watch.
    workload.codeflare.dev.appwrapper/failureGracePeriodDuration: 5s
    workload.codeflare.dev.appwrapper/retryPausePeriodDuration: 2s
    muster.dev/hang-timeout: 2m
spec:
  components:
    - template:
        apiVersion: kubeflow.org/v1
        kind: PyTorchJob
        metadata:
          name: train
        spec:
          nprocPerNode: "1"
          pytorchReplicaSpecs:
            Master:
              replicas: 1
              restartPolicy: Never
              template: &pod
                spec:
                  terminationGracePeriodSeconds: 5
                  containers:
                    - name: pytorch
                      image: pytorch/pytorch
                      # torchrun finds the other pods through the PET_* variables that muster sets.
                      command: [torchrun, /code/train.py, --checkpoint, /checkpoints/train.pt]
                      env:
                        - {name: OMP_NUM_THREADS, value: "1"}
                      resources:
                        # The script computes on the CPU. The GPUs are here to give it a node each.
                        limits: {cpu: 1, memory: 2Gi, nvidia.com/gpu: 8}
                      volumeMounts:
                        - {name: code, mountPath: /code}
                        - {name: checkpoints, mountPath: /checkpoints}
                  volumes:
                    - name: code
                      configMap: {name: train-code}
                    - name: checkpoints
                      persistentVolumeClaim: {claimName: checkpoints}
            Worker:
              replicas: 2
              restartPolicy: Never
              template: *pod
