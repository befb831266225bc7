# For `promtool test rules`: the alerts that take too long to wait for. There is a sample a minute.
rule_files: [rules.yaml]
tests:
  - name: a change of leader is no outage, and a standby alone is one
    interval: 1m
    input_series:
      - {series: 'muster_scheduling{pod="a"}', values: 1 1 0 0 0 0 0 0 0 0}
      - {series: 'muster_scheduling{pod="b"}', values: 0 0 0 1 1 0 0 0 0 0}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 2m, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 6m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{alertname="MusterNoLeader"}', value: 1}]

  - name: a long wait is stuck only in a queue that runs nothing
    interval: 1m
    input_series:
      - {series: muster_scheduling, values: 1+0x90}
      - {series: 'muster_oldest_waiting_seconds{cluster_queue="busy"}', values: 0+60x90}
      - {series: 'muster_oldest_waiting_seconds{cluster_queue="stuck"}', values: 0+60x90}
      - {series: 'kueue_admitted_active_workloads{cluster_queue="busy"}', values: 1+0x90}
      - {series: 'kueue_admitted_active_workloads{cluster_queue="stuck"}', values: 1+0x55 0+0x34}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 65m, exp_samples: []}
      - expr: count by (alertname, cluster_queue) (ALERTS{alertstate="firing"})
        eval_time: 75m
        exp_samples: [{labels: '{alertname="MusterQueueStuck", cluster_queue="stuck"}', value: 1}]

  - name: GPUs that are kept for a reservation are not idle
    interval: 1m
    input_series:
      - {series: muster_scheduling, values: 1+0x90}
      - {series: muster_gpus_allocatable, values: 100+0x90}
      - {series: muster_gpus_free, values: 20+0x90}
      - {series: muster_gpus_reserved_idle, values: 16+0x39 0+0x50}
      - {series: 'muster_waiting_gpus{cause="Quota"}', values: 8+0x90}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 69m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: [{labels: '{alertname="MusterGPUsIdleWhileJobsWait"}', value: 1}]

  - name: a halt is reported when it lasts, and brief ones when they repeat
    interval: 1m
    input_series:
      - {series: muster_scheduling, values: 1+0x30}
      - {series: 'muster_halted{cause="blind"}', values: 0 1 0 0 1 1 0+0x24}
      - {series: 'muster_halts_total{cause="blind"}', values: 0 1 1 1 2+0x15 3 4+0x9}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 2m, exp_samples: []}
      - expr: count by (alertname, cause) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="MusterHalted", cause="blind"}', value: 1}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="MusterLosingConnections"}', value: 1}]

  - name: the alert for a lost node gives the command that fences it
    interval: 1m
    input_series:
      - {series: 'muster_jobs_waiting_for_fence{node="gpu-7"}', values: 2+0x5}
    alert_rule_test:
      - alertname: MusterNodeNeedsFencing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, node: gpu-7}
            exp_annotations:
              summary: Jobs wait for the lost node gpu-7 to be fenced
              description: >-
                Their old pods may still write to shared storage. Make sure that the node is powered off, then run
                `kubectl taint node gpu-7 node.kubernetes.io/out-of-service=nodeshutdown:NoExecute`.

  - name: GPUs outside every queue matter only where there is a queue
    interval: 1m
    input_series:
      - {series: muster_scheduling, values: 1+0x20}
      - {series: 'muster_gpus_unqueued{namespace="team"}', values: 8+0x20}
      - {series: 'muster_gpus_unqueued{namespace="serving"}', values: 8+0x20}
      - {series: 'kueue_local_queue_status{namespace="team", name="q", active="True"}', values: 1+0x20}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{alertname="MusterGPUsOutsideQueues", namespace="team"}', value: 1}]

  - name: only an outage of the history that lasts is worth an alert
    interval: 1m
    input_series:
      - {series: muster_scheduling, values: 1+0x40}
      - {series: 'muster_history_writes_total{outcome="stored"}', values: 0+5x40}
      - {series: 'muster_history_writes_total{outcome="spooled"}', values: 0 1+0x19 2+1x19}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{alertname="MusterHistoryAway"}', value: 1}]
