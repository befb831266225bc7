//! Every metric. Their names and labels are public API, and docs/monitoring.md lists them.

use super::Form::{Counter, Gauge, Histogram};
use super::Metric;

/// Kueue's, so that existing heat maps keep their rows.
const WAITS: &[f64] = &[1., 2.5, 5., 10., 20., 40., 80., 160., 320., 640., 1280., 2560., 5120., 10240.];
const MOMENTS: &[f64] = &[0.0001, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10.];

macro_rules! metrics {
    ($($constant:ident: $form:expr, $name:literal, $help:literal;)*) => {
        $(pub const $constant: Metric = Metric { name: $name, help: $help, form: $form };)*
        #[cfg(test)]
        const ALL: &[Metric] = &[$($constant),*];
    };
}

metrics! {
    PENDING: Gauge, "kueue_pending_workloads", "Workloads that wait";
    RESERVING: Gauge, "kueue_reserving_active_workloads", "Workloads that hold quota";
    ADMITTED: Gauge, "kueue_admitted_active_workloads", "Workloads that hold quota and may run";
    FINISHED: Gauge, "kueue_finished_workloads", "Workloads that have ended and still exist";
    RESERVATIONS: Counter, "kueue_quota_reserved_workloads_total", "Times that a workload was given quota";
    ADMISSIONS: Counter, "kueue_admitted_workloads_total", "Times that a workload was allowed to run";
    FINISHES: Counter, "kueue_finished_workloads_total", "Workloads that have ended";
    RESERVATION_WAIT: Histogram(WAITS), "kueue_quota_reserved_wait_time_seconds", "From queued to given quota";
    ADMISSION_WAIT: Histogram(WAITS), "kueue_admission_wait_time_seconds", "From queued to allowed to run";
    READY_WAIT: Histogram(WAITS), "kueue_ready_wait_time_seconds", "From queued to every pod running";
    EVICTIONS: Counter, "kueue_evicted_workloads_total", "Evictions";
    FIRST_EVICTIONS: Counter, "kueue_evicted_workloads_once_total", "Workloads evicted at least once for a reason";
    PREEMPTIONS: Counter, "kueue_preempted_workloads_total", "Victims, by the queue that chose them";
    ATTEMPTS: Counter, "kueue_admission_attempts_total", "Passes of the scheduler that admitted or parked a workload";
    ATTEMPT_TIME: Histogram(MOMENTS), "kueue_admission_attempt_duration_seconds", "How long such a pass took";
    QUEUE_STATUS: Gauge, "kueue_cluster_queue_status", "1 for the state that a queue is in";
    RESOURCE_USAGE: Gauge, "kueue_cluster_queue_resource_usage", "Quota held by workloads that may run";
    RESOURCE_RESERVATION: Gauge, "kueue_cluster_queue_resource_reservation", "Quota held";
    NOMINAL_QUOTA: Gauge, "kueue_cluster_queue_nominal_quota", "A queue's own quota";
    BORROWING_LIMIT: Gauge, "kueue_cluster_queue_borrowing_limit", "The most that a queue may borrow";
    LENDING_LIMIT: Gauge, "kueue_cluster_queue_lending_limit", "The most that a queue lends";
    WEIGHTED_SHARE: Gauge, "kueue_cluster_queue_weighted_share", "A queue's fair share, in thousandths";

    PHASES: Counter, "appwrapper_phase_total", "Times that an AppWrapper entered a phase";
    JOBS_CREATED: Counter, "training_operator_jobs_created_total", "PyTorchJobs created";
    JOBS_DELETED: Counter, "training_operator_jobs_deleted_total", "PyTorchJobs deleted";
    JOBS_SUCCEEDED: Counter, "training_operator_jobs_successful_total", "PyTorchJobs that succeeded";
    JOBS_FAILED: Counter, "training_operator_jobs_failed_total", "PyTorchJobs that failed";
    JOBS_RESTARTED: Counter, "training_operator_jobs_restarted_total", "Times that a PyTorchJob began to restart a pod";

    LEADER: Gauge, "muster_leader", "1 if this replica leads";
    SCHEDULING: Gauge, "muster_scheduling", "1 if it leads, its watches are live and no other controller is in its way";
    HALTED: Gauge, "muster_halted", "1 for the cause for which this replica decides nothing";
    HALTS: Counter, "muster_halts_total", "Times that it stopped deciding, by cause";
    WRITES: Counter, "muster_api_writes_total", "Writes to the API server, by how they ended";
    RESIZES: Counter, "muster_resizes_total", "Times that an elastic gang grew or shrank, by cause";
    OLDEST_WAIT: Gauge, "muster_oldest_waiting_seconds", "How long a queue's oldest waiting workload has waited";
    WAITING_GPUS: Gauge, "muster_waiting_gpus", "GPUs that waiting workloads ask for, by what is in their way";
    GPUS: Gauge, "muster_gpus_allocatable", "GPUs on nodes that take new pods";
    FREE_GPUS: Gauge, "muster_gpus_free", "Those that no pod uses and no slot keeps";
    RESERVED_GPUS: Gauge, "muster_gpus_reserved_idle", "Free GPUs that are kept for a reservation";
    FRAGMENTED_GPUS: Gauge, "muster_gpus_fragmented", "Free GPUs in pieces too small for any waiting pod";
    UNQUEUED_GPUS: Gauge, "muster_gpus_unqueued", "GPUs held by pods that no queue has admitted";
    GPU_SECONDS: Counter, "muster_gpu_seconds_total", "GPU time held: running, starting or restarting, and the part of running that was lost";
    JOB_GPU_SECONDS: Gauge, "muster_job_gpu_seconds", "The same for each unfinished job, over its whole life";
    RETRIES: Counter, "muster_retries_total", "Restarts of an AppWrapper's gang";
    RECENT_RETRIES: Gauge, "muster_job_recent_retries", "An unfinished AppWrapper's restarts in the last hour, if it had any";
    RECOVERY: Histogram(WAITS), "muster_recovery_seconds", "From the end of a failed attempt to every pod running again";
    BUDGET: Gauge, "muster_budget_gpu_seconds", "The GPU time that a queue may spend in a day, a week or a month";
    BUDGET_SPENT: Gauge, "muster_budget_spent_gpu_seconds", "What it has spent of that";
    HISTORY_WRITES: Counter, "muster_history_writes_total", "Batches of records of jobs: stored, spooled while the database is away, or failed";
    HISTORY_BACKLOG: Gauge, "muster_history_backlog", "Jobs whose latest news has been neither stored nor spooled";
    AWAITING_FENCE: Gauge, "muster_jobs_waiting_for_fence", "Jobs that cannot restart until a lost node is fenced";
    ARRAY_MEMBERS: Gauge, "muster_array_members", "The members of each unfinished array, by how they have ended";
    MAINTENANCE: Gauge, "muster_node_maintenance", "0 for each node that is due for maintenance, and 1 during it";
    WORKER_ACTIVE: Gauge, "muster_worker_active", "1 for each worker cluster that takes jobs, and 0 for the others";
    WORKER_JOBS: Gauge, "muster_worker_jobs", "Unfinished jobs that have been sent to a worker cluster";
    WORKER_WRITES: Counter, "muster_worker_writes_total", "Writes to a worker cluster, by how they ended";
    SET_ASIDE: Gauge, "muster_node_set_aside", "1 for each node that is set aside";
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_metric() {
        let manual = include_str!("../../docs/monitoring.md");
        for metric in super::ALL {
            assert!(manual.contains(&format!("`{}`", metric.name)), "{} is not documented", metric.name);
        }
    }
}
