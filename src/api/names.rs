//! Labels, annotations, finalizers and condition types. All of them are public API.

pub const QUEUE: &str = "kueue.x-k8s.io/queue-name";
pub const PRIORITY_CLASS: &str = "kueue.x-k8s.io/priority-class";
pub const MAX_EXEC_TIME: &str = "kueue.x-k8s.io/max-exec-time-seconds";
pub const JOB_UID: &str = "kueue.x-k8s.io/job-uid";
pub const IN_USE: &str = "kueue.x-k8s.io/resource-in-use";
pub const POD_SET: &str = "kueue.x-k8s.io/podset";
pub const LOCAL_QUEUE: &str = "kueue.x-k8s.io/local-queue-name";
pub const CLUSTER_QUEUE: &str = "kueue.x-k8s.io/cluster-queue-name";
pub const WORKLOAD: &str = "kueue.x-k8s.io/workload";
/// The scheduling gate that holds a pod until it is pinned to its node.
pub const GATE: &str = "kueue.x-k8s.io/topology";

/// The scheduling gate that holds a pod of a kind that cannot be suspended. It also pins the pod.
pub const ADMISSION_GATE: &str = "kueue.x-k8s.io/admission";
/// On a pod that was given that gate: `"true"`. Kueue also has a finalizer of this name.
pub const MANAGED: &str = "kueue.x-k8s.io/managed";
/// On a pod template whose pods are to be given that gate: the framework name of the job's kind.
pub const GATED_BY_PARENT: &str = "kueue.x-k8s.io/pod-suspending-parent";
/// A label or an annotation of a pod: the name of the Workload that it shares with others.
pub const POD_GROUP: &str = "kueue.x-k8s.io/pod-group-name";
/// On a pod of a group: its pod set.
pub const ROLE: &str = "kueue.x-k8s.io/role-hash";
/// On one of several Workloads of a job: its number.
pub const WORKLOAD_INDEX: &str = "kueue.x-k8s.io/component-workload-index";
/// On the Workload of a pod group: `"true"`.
pub const IS_GROUP: &str = "kueue.x-k8s.io/is-group-workload";
/// A label or an annotation of a job: the name of a Workload that someone else makes for it.
pub const PREBUILT: &str = "kueue.x-k8s.io/prebuilt-workload-name";
/// On a job: `"true"` lets it grow and shrink as it runs. Kueue also has a scheduling gate of this name.
pub const ELASTIC: &str = "kueue.x-k8s.io/elastic-job";
/// On a Workload that asks for more pods for a running job: the name of that job's Workload.
pub const GROWS: &str = "muster.dev/grows";
/// A label of what a manager has made in a worker cluster: the name that the manager goes by.
pub const ORIGIN: &str = "kueue.x-k8s.io/multikueue-origin";
/// On those objects: the UID of the manager's Workload, and the round in which they were made.
pub const TICKET: &str = "muster.dev/ticket";
/// On those objects: the name of the MultiKueueCluster through which they were made.
pub const CLUSTER: &str = "muster.dev/cluster";
/// On a job that a manager made: the indexes that it completed in its earlier stays, as in `0-3,7`.
pub const COMPLETED: &str = "muster.dev/completed-indexes";
/// On the Workload of a job that is to run in another cluster: `"true"`.
pub const DISPATCHED: &str = "muster.dev/dispatched";
/// On a MultiKueueCluster: `"true"` declares that nothing runs there any more, so that its jobs move.
pub const LOST: &str = "muster.dev/lost";
/// On a job: a duration, or `"true"`. It moves once its cluster has been unreachable for so long.
pub const MOVE_IF_UNREACHABLE: &str = "muster.dev/move-if-unreachable";

pub const WRAPPER: &str = "workload.codeflare.dev/appwrapper";
/// On a job that the controller of a queued job has made, or on its Workload: the name of that job.
pub const PART_OF: &str = "muster.dev/part-of";
/// On an AppWrapper: its submitter, as far as a label can say it.
pub const WRAPPER_USER: &str = "workload.codeflare.dev/user";
pub const WRAPPER_FINALIZER: &str = "workload.codeflare.dev/finalizer";
pub const WRAPPER_CONTROLLER: &str = "workload.codeflare.dev/appwrapper-controller";
/// Precedes the name of each fault-tolerance annotation.
pub const POLICY_PREFIX: &str = "workload.codeflare.dev.appwrapper/";
pub const GPU_HEALTH: &str = "autopilot.ibm.com/gpuhealth";
/// With it a PyTorch worker waits for its master's name.
pub const INIT_CONTAINER: &str = "init-pytorch";

/// On a ResourceFlavor: `nodes` or `quota-only`.
pub const PLACEMENT: &str = "muster.dev/placement";
/// On a ResourceFlavor: whether an autoscaler adds its nodes, `"true"` or `"false"`.
pub const AUTOSCALE: &str = "muster.dev/autoscale";
/// On a ResourceFlavor: how long a gang waits for those nodes.
pub const AUTOSCALE_TIMEOUT: &str = "muster.dev/autoscale-timeout";
/// The ConfigMap in kube-system by which Cluster Autoscaler shows.
pub const CLUSTER_AUTOSCALER_STATUS: &str = "cluster-autoscaler-status";
/// The CRD by which Karpenter shows.
pub const KARPENTER_CRD: &str = "nodepools.karpenter.sh";
/// Starts the name of each pod that shows a gang's demand to an autoscaler.
pub const PLACEHOLDER_PREFIX: &str = "muster-placeholder-";
/// With these annotations, neither autoscaler takes a pod's node away. A pod's own values stand.
pub const KEEP_NODE: [(&str, &str); 2] =
    [("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"), ("karpenter.sh/do-not-disrupt", "true")];
/// On a ClusterQueue: a duration.
pub const RESERVE_AFTER: &str = "muster.dev/reserve-after";
/// On a ClusterQueue: a duration.
pub const MIN_RUNTIME: &str = "muster.dev/min-runtime";
/// On a ClusterQueue: the longest notice that its jobs get.
pub const MAX_NOTICE: &str = "muster.dev/max-notice";
/// On a job: how long before a planned stop it is told.
pub const NOTICE: &str = "muster.dev/checkpoint-notice";
/// On a job: how often it saves unasked.
pub const CHECKPOINT_INTERVAL: &str = "muster.dev/checkpoint-interval";
/// On a job: `"true"` sends it to the back of its queue at its time limit.
pub const REQUEUE_AT_LIMIT: &str = "muster.dev/requeue-at-limit";
/// On a pod that has been given notice: RFC 3339.
pub const STOP_AT: &str = "muster.dev/stop-at";
/// The variable that names the file in which a container finds `STOP_AT`.
pub const STOP_FILE: &str = "MUSTER_STOP_FILE";
/// On a job: `"true"`.
pub const PREEMPTIBLE: &str = "muster.dev/preemptible";
/// On a job: `"true"` stops it and keeps it out of its queue.
pub const HOLD: &str = "muster.dev/hold";
/// On a job that an admin holds: that admin. The webhook keeps it.
pub const HELD_BY: &str = "muster.dev/held-by";
/// On a job and its Workload: who submitted it. The webhook keeps it.
pub const USER: &str = "muster.dev/user";
/// On a Workload: what its job runs, for the history.
pub const IMAGE: &str = "muster.dev/image";
pub const COMMAND: &str = "muster.dev/command";
/// On a queue: the most GPUs that one user's jobs hold at once.
pub const MAX_GPUS_PER_USER: &str = "muster.dev/max-gpus-per-user";
/// On a queue: `"true"`, or a half-life. Equal priorities then go by their users' recent GPU time.
pub const FAIR_USERS: &str = "muster.dev/fair-users";
/// On a queue: its budget, such as `5000/month`.
pub const GPU_HOURS: &str = "muster.dev/gpu-hours";
/// On a queue: durations.
pub const DEFAULT_TIME_LIMIT: &str = "muster.dev/default-time-limit";
pub const MAX_TIME_LIMIT: &str = "muster.dev/max-time-limit";
/// On a PyTorchJob with an `elasticPolicy`, or on its AppWrapper: `"true"` makes it an elastic gang.
pub const RESIZE: &str = "muster.dev/resize";
/// On such a job: a duration.
pub const RESIZE_INTERVAL: &str = "muster.dev/resize-interval";
/// On an AppWrapper: a duration.
pub const HANG_TIMEOUT: &str = "muster.dev/hang-timeout";
/// A label of a pod template: words from the name or the node labels of the flavors that may give it GPUs.
pub const GPU_TYPE: &str = "muster.dev/gpu-type";
/// A label of the job that `muster shell` makes, and of its pods: `"true"`.
pub const SHELL: &str = "muster.dev/shell";
/// On an AppWrapper: a duration. It is deleted once `HEARTBEAT` has not changed for so long.
pub const KEEP_ALIVE: &str = "muster.dev/keep-alive";
pub const HEARTBEAT: &str = "muster.dev/heartbeat";
/// On a job: how long ranks may run on after its master has succeeded.
pub const SUCCESS_GRACE: &str = "muster.dev/success-grace-period";
/// On a pod whose end its job no longer counts, because it has notice or is about to be deleted.
pub const UNTRACKED: &str = "muster.dev/untracked";
/// On a Workload: the pod sets that the API server would change, as a dry run made their pods. JSON.
pub const REAL_PODS: &str = "muster.dev/real-pods";
/// On a Workload with a reservation, and on its job: RFC 3339.
pub const ESTIMATED_START: &str = "muster.dev/estimated-start";
/// On an AppWrapper: the indexes of the members to make of it, and how many at once, as in `0-99%10`.
pub const ARRAY: &str = "muster.dev/array";
/// On an array: the indexes to cancel, whether or not their members have been made.
pub const ARRAY_SKIP: &str = "muster.dev/array-skip";
/// On a new array: the indexes that have succeeded already, and are not run.
pub const ARRAY_DONE: &str = "muster.dev/array-done";
/// These two label a member and its pods.
pub const ARRAY_NAME: &str = "muster.dev/array-name";
pub const ARRAY_INDEX: &str = "muster.dev/array-index";
pub const ARRAY_VARIABLE: &str = "MUSTER_ARRAY_INDEX";
/// On a member, until its array has its end on record.
pub const ARRAY_FINALIZER: &str = "muster.dev/array-member";
/// On a job: the jobs that must first succeed, end in any way, and end without success.
pub const AFTER: &str = "muster.dev/after";
pub const AFTER_ANY: &str = "muster.dev/after-any";
pub const AFTER_FAILURE: &str = "muster.dev/after-failure";
/// On such a job: what muster has seen of them, as in `a=Succeeded,b=Unfinished`.
pub const AFTER_SEEN: &str = "muster.dev/after-seen";
/// A label of such a job: `"true"`.
pub const CHAINED: &str = "muster.dev/chained";
/// On a Node: `START/END`, each in RFC 3339.
pub const MAINTENANCE: &str = "muster.dev/maintenance";
/// On a Node that is set aside: RFC 3339. Removing it releases the node.
pub const SET_ASIDE_UNTIL: &str = "muster.dev/set-aside-until";

/// A condition of a Workload and of its job. While true, its reason is a `Cause` and its message
/// says what is in the way, then `ADVICE`, then what would help.
pub const WAITING: &str = "muster.dev/Waiting";
pub const ADVICE: &str = " What would help: ";
/// A Workload condition: true if it was admitted on borrowed quota.
pub const BORROWING: &str = "muster.dev/Borrowing";
/// A Workload condition: false, with the reason, if a pod set is quota-only against its flavor.
pub const PLACED: &str = "muster.dev/Placed";

/// Starts each warning, on submission, about a job that could never start.
pub const NEVER: &str = "this job can never start as things are: ";
/// The warning on a dry run that the scheduler did not answer, so that silence means "it could start".
pub const UNCHECKED: &str = "muster could not check whether this job can ever start";
