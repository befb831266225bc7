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
              Running jobs go on, but none starts or recovers. muster_halted, /readyz and the log
              give the cause.

        - alert: MusterHalted
          expr: max by (cause) (muster_halted) == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "A replica of muster decides nothing: {{ $labels.cause }}"
            description: >-
              Its /readyz and its log name the watch that is down, or the Lease that a previous
              controller still renews.

        - alert: MusterLosingConnections
          expr: max(increase(muster_halts_total{cause="blind"}[30m])) >= 3
          labels: {severity: warning}
          annotations:
            summary: muster keeps losing sight of the cluster
            description: >-
              It reconnects each time. Check the API server and the load balancer in front of it.

        - alert: MusterNodeNeedsFencing
          expr: max by (node) (muster_jobs_waiting_for_fence) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: Jobs wait for the lost node {{ $labels.node }} to be fenced
            description: >-
              Their old pods may still write to shared storage. Make sure that the node is powered
              off, then run `kubectl taint node {{ $labels.node }}
              node.kubernetes.io/out-of-service=nodeshutdown:NoExecute`.

        - alert: MusterGPUsOutsideQueues
          expr: |
            max by (namespace) (muster_gpus_unqueued) > 0
            and on (namespace) kueue_local_queue_status
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }} uses {{ $value }} GPUs outside its queues"
            description: >-
              No quota is charged for them. See `muster queues`. To queue every job there, run
              `kubectl label namespace {{ $labels.namespace }} muster.dev/require-queue=true`.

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

        - alert: MusterHistoryAway
          expr: sum(increase(muster_history_writes_total{outcome!="stored"}[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The history's database is away
            description: >-
              Jobs are scheduled as ever, and their records wait in the cluster. The leader's log says why.
