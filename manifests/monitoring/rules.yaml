apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: muster
spec:
  groups:
    - name: muster
      rules:
        - alert: MusterNoLeader
          expr: absent(muster_scheduling == 1)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No replica of muster is scheduling
            description: >-
              Running jobs go on, but none starts or recovers. muster's log names a watch that is
              down, or another controller that still runs.

        - alert: MusterQueueStuck
          expr: |
            max by (cluster_queue) (muster_oldest_waiting_seconds) > 3600
            and max by (cluster_queue) (max_over_time(kueue_admitted_active_workloads[15m])) == 0
          labels: {severity: warning}
          annotations:
            summary: Jobs wait in {{ $labels.cluster_queue }}, and none runs
            description: >-
              Its oldest job has waited {{ $value | humanizeDuration }}. Try `muster why JOB` and
              `muster check`.

        - alert: MusterJobFlapping
          expr: max by (namespace, appwrapper) (muster_job_recent_retries) >= 3
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.appwrapper }} keeps restarting"
            description: >-
              It has restarted {{ $value }} times in an hour. `muster describe` gives each cause.

        - alert: MusterGPUsIdleWhileJobsWait
          expr: |
            (max(muster_gpus_free) - max(muster_gpus_reserved_idle)) / max(muster_gpus_allocatable) >= 0.1
            and sum(muster_waiting_gpus) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: GPUs are idle while jobs wait for them
            description: >-
              {{ $value | humanizePercentage }} of the GPUs are free. See `muster queues`, and
              muster_waiting_gpus by cause.

        - alert: MusterNodeSetAside
          expr: max by (node) (muster_node_set_aside) == 1
          labels: {severity: warning}
          annotations:
            summary: Several jobs failed first on {{ $labels.node }}
            description: >-
              It gets no new gangs for now. Check it, then remove its annotation
              muster.dev/set-aside-until to release it early.
