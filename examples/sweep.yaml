# Twenty trials, four at once, and then a report on them. docs/sweeps.md has the rules.
apiVersion: workload.codeflare.dev/v1beta2
kind: AppWrapper
metadata:
  name: trials
  labels: {kueue.x-k8s.io/queue-name: default-queue}
  annotations: {muster.dev/array: 0-19%4}
spec:
  components:
    - template:
        apiVersion: batch/v1
        kind: Job
        metadata: {name: trials}
        spec:
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: trial
                  image: busybox
                  command: [echo, trial, $(MUSTER_ARRAY_INDEX)]
                  resources:
                    limits: {nvidia.com/gpu: 1}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: report
  labels: {kueue.x-k8s.io/queue-name: default-queue}
  annotations: {muster.dev/after-any: trials}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: report
          image: busybox
          command: [echo, done]
          resources:
            requests: {cpu: 1}
