# muster's settings, each at its default. Pass a copy to `muster run --config`, and keep only what
# you change. Durations are written as 90s, 5m, 1h30m or 2d.
apiVersion: muster.dev/v1
kind: Configuration

# `nodes` admits a job only when each of its pods has a node. `quota-only` skips that check.
# The annotation muster.dev/placement on a ResourceFlavor overrides this.
defaultPlacement: nodes
# How long a pod that is pinned to its node may stay unbound before its job is placed again.
bindDeadline: 60s
# How long past its termination grace a victim is waited for before its preemptor plans again.
claimTimeout: 2m

# For flavors whose nodes Cluster Autoscaler or Karpenter adds.
autoscaling:
  # How long a gang waits for them. muster.dev/autoscale-timeout on a ResourceFlavor overrides this.
  timeout: 15m
  # For the pods that show the demand. It must idle, and run as any user.
  placeholderImage: registry.k8s.io/pause:3.10

# Jobs are queued only in these namespaces.
managedJobsNamespaceSelector:
  matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: [kube-system]
# If true, a job there with no queue label waits too, instead of running outside any quota.
manageJobsWithoutQueueName: false
integrations:
  # The kinds that are queued without an AppWrapper, by Kueue's names for them, such as
  # [batch/job, ray.io/rayjob]. Absent means every kind that muster knows.
  frameworks:

resources:
  # Resources whose names start with one of these need no quota.
  excludeResourcePrefixes: []
  # Charges other resources for each unit of one. For example:
  #   - input: nvidia.com/mig-1g.5gb
  #     strategy: Replace        # or Retain, which charges the input as well
  #     outputs: {example.com/gpu-memory: 5Gi}
  transformations: []
  # What quota calls the devices of DeviceClasses. For example:
  #   - name: nvidia.com/gpu
  #     deviceClassNames: [gpu.nvidia.com]
  deviceClassMappings: []

# Shares a cohort's spare quota among its queues by weight.
fairSharing:
  enable: false
  preemptionStrategies: [LessThanOrEqualToFinalShare, LessThanInitialShare]
  # How long a job runs before fair sharing may preempt it.
  minRuntime: 0s

# For ClusterQueues whose admissionScope orders their LocalQueues by past usage.
admissionFairSharing:
  usageHalfLifeTime: 7d
  usageSamplingInterval: 5m
  # A resource that is not listed weighs 1.
  resourceWeights: {}

# Evicts and requeues a job whose pods are not all ready in time.
waitForPodsReady:
  enable: false
  timeout: 30m
  # The same, for a job that was ready and has lost a pod. 0s is no limit.
  recoveryTimeout: 30m
  # Admits no job, in any queue, while the pods of an admitted one are not all ready.
  blockAdmission: false
  requeuingStrategy:
    # Creation keeps the job's old place in the queue.
    timestamp: Eviction
    # The job is deactivated after this many requeues. null is no limit.
    backoffLimitCount: null
    backoffBaseSeconds: 60
    backoffMaxSeconds: 3600

appwrapper:
  # The queue of an AppWrapper that names none. "" is none.
  defaultQueueName: default-queue
  # Given to wrapped pods that name no scheduler. Pods of another scheduler are quota-only.
  schedulerName: ""
  # Checks that the submitter may create each wrapped object.
  userRBACAdmissionCheck: true
  # With that check off, only these kinds may be wrapped.
  wrappableKinds:
    - Pod
    - Service
    - ConfigMap
    - Job.batch
    - Deployment.apps
    - StatefulSet.apps
    - PyTorchJob.kubeflow.org
    - TFJob.kubeflow.org
    - MPIJob.kubeflow.org
    - JobSet.jobset.x-k8s.io
    - RayCluster.ray.io
    - RayJob.ray.io
    - PodGroup.scheduling.x-k8s.io
    - PodGroup.scheduling.sigs.k8s.io

  # The defaults of the annotations under workload.codeflare.dev.appwrapper/.
  faultTolerance:
    # For every pod to exist.
    admissionGracePeriod: 1m
    # For every pod to run.
    warmupGracePeriod: 5m
    # From a pod's failure, or a node's loss, to the reset. Unset, it is 1m for a pod and 15s for a node.
    # failureGracePeriod: 1m
    # From the reset to the retry. Unset, the first retry has none, and quick repeats back off up to 90s.
    # resetPause: 90s
    retryLimit: 3
    # Before pods that will not stop are forced out.
    deletionGracePeriod: 10m
    # How long a failed job keeps its pods and its quota, for debugging.
    deletionOnFailureGracePeriod: 0s
    # No annotation can set one of the periods above to more than this.
    gracePeriodCeiling: 24h
    # How long a successful job keeps its components. An annotation can only shorten it.
    successTTLCeiling: 7d
    # Exit codes that are never retried, and, if any are listed, the only ones that are.
    terminalExitCodes: []
    retryableExitCodes: []
    # Resets a gang none of whose pods has logged for this long. 0s is never.
    hangTimeout: 0s

  # Node labels that say a resource is unwell.
  autopilot:
    # Keeps wrapped pods that request the resource off such nodes.
    injectAntiAffinities: true
    # Moves a gang off a node that gains a NoExecute label.
    monitorNodes: true
    preferNoScheduleWeight: 50
    resourceTaints:
      nvidia.com/gpu:
        - {key: autopilot.ibm.com/gpuhealth, value: WARN, effect: PreferNoSchedule}
        - {key: autopilot.ibm.com/gpuhealth, value: TESTING, effect: NoSchedule}
        - {key: autopilot.ibm.com/gpuhealth, value: EVICT, effect: NoExecute}

faults:
  # Unset, a pod is forced off a lost node only if it cannot go on writing beside its replacement.
  # true forces it off regardless. false never does before deletionGracePeriod, nor for a bare job.
  forceDeleteOnLostNodes:
  # Stops ranks that still run this long after their master has succeeded. Unset, they run on.
  successGracePeriod:
  # Keeps the end of a rank's log, when its pods are removed, in a Secret that the job owns.
  keepLogs: true
  logTailLines: 100
  # Stops using a node on which several different jobs were the first to fail.
  setAside:
    # 0 turns this off.
    afterJobs: 3
    within: 1h
    duration: 1h
    # The most of the cluster's nodes that may be set aside at once.
    maxPercent: 10

# The record of every attempt, which `muster history` and `muster usage` read.
history:
  enabled: true
  # How long after its end a job is forgotten. 0s is never.
  retention: 400d

# For a manager, which dispatches jobs to other clusters.
multiKueue:
  # Tells this manager's objects in a worker from another manager's.
  origin: multikueue
  # Or kueue.x-k8s.io/multikueue-dispatcher-incremental. Any other name leaves nominating to another controller.
  dispatcherName: kueue.x-k8s.io/multikueue-dispatcher-all-at-once
  incrementalDispatcherConfig:
    stepSize: 3
  # When a job with muster.dev/move-if-unreachable: "true" leaves an unreachable cluster. No other job does.
  workerLostTimeout: 15m
  # How long a job that has ended stays in its cluster, with its logs.
  keepFinished: 0s

pytorch:
  # false leaves PyTorchJobs to an installed training operator, and only queues them.
  reconciler: true
  # With it, workers wait until the master's name resolves. "" leaves it out.
  initContainerImage: alpine:3.23
  initContainerMaxTries: 100
