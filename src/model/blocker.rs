//! Why a workload waits. Conditions, `muster why` and metrics all read this one value.

mod messages;

pub use self::messages::counted;
use super::{Amount, Due, Limit, Name, ScaleUp, Taint};

/// The kind of a blocker. Its name is the reason of the `muster.dev/Waiting` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize)]
pub enum Cause {
    /// Quota is in use.
    Quota,
    /// The nodes have too little room left.
    Capacity,
    /// The nodes have enough room in all, in pieces that are too small.
    Fragmentation,
    /// It holds quota, and an autoscaler has yet to add its nodes.
    ScalingUp,
    /// A job ahead of it, or a reservation, comes first.
    JobAhead,
    /// Its submitter has as many GPUs as its queue gives one user.
    UserLimit,
    /// Its queue has spent its GPU-hours.
    Budget,
    /// It waits for its victims to stop.
    Preempting,
    /// It was preempted or evicted and its pods are stopping.
    Evicted,
    Backoff,
    /// It, or its queue, is held.
    Held,
    /// Its admission checks are not ready.
    Checks,
    /// Its namespace's ResourceQuota has no room for all of its pods.
    ResourceQuota,
    /// An earlier pod may still be writing, on a node that is out of reach.
    Fencing,
    /// A volume claim that it mounts is not bound yet.
    Volume,
    /// A job that it is to run after has not ended.
    Dependency,
    /// It would run into the maintenance of nodes that it needs.
    Maintenance,
    /// It could preempt, or have nodes added, if its preemption gates were open.
    PreemptionGate,
    /// Its worker cluster does not answer.
    Unreachable,
    /// It cannot start until someone changes it, its queue or the cluster.
    Never,
}

impl Cause {
    /// The cause that another muster has given as a condition's reason.
    pub fn named(reason: &str) -> Option<Self> {
        serde_json::from_value(reason.into()).ok()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocker {
    /// Found outside the scheduler, which only passes it on.
    Outside {
        cause: Cause,
        message: String,
        advice: String,
    },
    NoLocalQueue {
        name: Name,
        namespace: Name,
        known: Vec<Name>,
    },
    LocalQueueStopped {
        name: Name,
    },
    NoClusterQueue {
        name: Name,
    },
    /// `reason` and `message` are those of the queue's `Active=False`.
    QueueInactive {
        queue: Name,
        reason: &'static str,
        message: String,
    },
    NamespaceRefused {
        queue: Name,
        namespace: Name,
    },
    UnknownResource {
        queue: Name,
        resource: Name,
        known: Vec<Name>,
    },
    /// The pods and the flavor rule each other out.
    FlavorUnfit {
        flavor: Name,
        why: Mismatch,
    },
    /// The queue can never have more than `most`, borrowing included.
    AboveQuota {
        queue: Name,
        flavor: Name,
        resource: Name,
        needed: Amount,
        most: Amount,
    },
    /// `flavor_nodes` nodes have the flavor's labels, and none of them accepts the pods.
    NoNodes {
        flavor: Option<Name>,
        flavor_nodes: usize,
    },
    /// Only a taint keeps the pods off every node that would hold one.
    Tainted(Tainted),
    /// No node holds one pod. `largest` is the most of `resource` on any node that the pod may use.
    PodTooLarge {
        resource: Name,
        needed: Amount,
        largest: Amount,
    },
    Quota {
        queue: Name,
        flavor: Name,
        resource: Name,
        needed: Amount,
        short_by: Amount,
    },
    Limit(Box<Limit>),
    Room(Box<Shortage>),
    Maintenance(Due),
    ScalingUp(Box<ScaleUp>),
    /// It is not first in a `StrictFIFO` queue.
    Behind {
        queue: Name,
    },
    /// What it needs is free, but kept for a reservation.
    Reserved,
    /// What it needs is free, but kept for a workload that has preempted others.
    Nominated,
    /// The quota that it would borrow is kept for the first workload of a strict queue that owns it.
    NotLent,
    Preempting {
        victims: usize,
    },
    /// What is in the way in each of several flavors, most hopeful first.
    Flavors(Vec<(String, Blocker)>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// A flavor's taint that the pods do not tolerate.
    Taint(Taint),
    /// The pods' selector or affinity rejects the flavor's node labels.
    Labels,
    /// The pods ask for this type of GPU, which neither the flavor's name nor its node labels mention.
    GpuType(String),
    /// The pods require this topology level, and the flavor has no topology with it.
    NoLevel(String),
    /// The pods require a topology, and the flavor is quota-only.
    QuotaOnly,
    /// The pods require a topology, and have this constraint that the node model lacks.
    Unmodelled(String),
    /// Pod sets that must share a flavor, or a pod's several flavors, have no node labels in common.
    NothingInCommon,
}

/// The taint that keeps the pods off the most nodes that would otherwise do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tainted {
    pub taint: Taint,
    pub nodes: u32,
}

/// Pods of one shape that found no placement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortage {
    pub pods: u32,
    /// How many of them fit: within one domain, if `level` is set.
    pub found: u32,
    /// The resource that runs out first, and one pod's request of it.
    pub resource: Name,
    pub each: Amount,
    /// How much of it is free on the nodes that the pods may use.
    pub free: Amount,
    /// The part of `free` that is on nodes which hold no pod, and the number of those nodes.
    pub scattered: (Amount, u32),
    /// No node holds more than one of the pods.
    pub one_per_node: bool,
    /// The topology level that they must share.
    pub level: Option<String>,
    /// Matching nodes that are cordoned, not ready or set aside.
    pub closed_nodes: u32,
    /// Nodes with room, where another pod and these may not be together.
    pub repelling_nodes: u32,
    /// What else rules out nodes that have room, as a sentence.
    pub hindrance: Option<String>,
    pub tainted: Option<Tainted>,
    /// The gang would not fit even if the open nodes were empty.
    pub beyond_cluster: bool,
}

impl Shortage {
    fn is_fragmented(&self) -> bool {
        self.repelling_nodes == 0 && self.hindrance.is_none() && self.free >= self.each * self.pods
    }
}

impl Blocker {
    pub fn cause(&self) -> Cause {
        match self {
            Self::Outside { cause, .. } => *cause,
            Self::LocalQueueStopped { .. } | Self::QueueInactive { reason: "Stopped", .. } => Cause::Held,
            Self::NoLocalQueue { .. }
            | Self::NoClusterQueue { .. }
            | Self::QueueInactive { .. }
            | Self::NamespaceRefused { .. }
            | Self::UnknownResource { .. }
            | Self::FlavorUnfit { .. }
            | Self::AboveQuota { .. }
            | Self::NoNodes { .. }
            | Self::Tainted(_)
            | Self::PodTooLarge { .. } => Cause::Never,
            Self::Quota { .. } => Cause::Quota,
            Self::Limit(limit) => limit.cause(),
            Self::Room(shortage) if shortage.is_fragmented() => Cause::Fragmentation,
            Self::Room(_) => Cause::Capacity,
            Self::Maintenance(_) => Cause::Maintenance,
            Self::ScalingUp(_) => Cause::ScalingUp,
            Self::Behind { .. } | Self::Reserved | Self::Nominated | Self::NotLent => Cause::JobAhead,
            Self::Preempting { .. } => Cause::Preempting,
            Self::Flavors(each) => each.first().map_or(Cause::Never, |(_, blocker)| blocker.cause()),
        }
    }

    /// Whether its queue is missing, stopped or closed to it, which Kueue calls `Inadmissible`.
    pub fn is_inadmissible(&self) -> bool {
        matches!(
            self,
            Self::NoLocalQueue { .. }
                | Self::LocalQueueStopped { .. }
                | Self::NoClusterQueue { .. }
                | Self::QueueInactive { .. }
        )
    }

    /// What would help, as one sentence.
    pub fn advice(&self) -> String {
        let advice = match self {
            Self::Outside { advice, .. } => advice,
            Self::NoLocalQueue { .. } => "Submit to a queue that exists, or ask an admin to create this one.",
            Self::LocalQueueStopped { .. } | Self::QueueInactive { reason: "Stopped", .. } => {
                "An admin can resume the queue by setting its stopPolicy to None."
            }
            Self::NoClusterQueue { .. } => "Ask an admin to create the ClusterQueue, or use another queue.",
            Self::QueueInactive { .. } => {
                "Ask an admin to mend the ClusterQueue; the job then starts by itself."
            }
            Self::NamespaceRefused { .. } => {
                "Ask an admin to label the namespace or widen the queue's namespaceSelector."
            }
            Self::UnknownResource { .. } => {
                "Correct the resource's name, or ask an admin to add quota for it."
            }
            Self::FlavorUnfit { why, .. } => why.advice(),
            Self::AboveQuota { .. } => "Ask for less, or ask an admin to raise the quota.",
            Self::NoNodes { flavor_nodes: 0, .. } => {
                "An admin can add nodes or correct the flavor's nodeLabels."
            }
            Self::NoNodes { .. } => "Check the pods' nodeSelector and affinity against the nodes.",
            Self::Tainted(_) => "Add a toleration for the taint, to the pods or to the ResourceFlavor.",
            Self::PodTooLarge { .. } => "Split the work into more and smaller pods, or add larger nodes.",
            Self::Quota { .. } => "Wait for running jobs to end, ask for less, or use a higher priority.",
            Self::Limit(limit) => limit.advice(),
            Self::Room(shortage) => shortage.advice(),
            Self::Maintenance(_) => Due::ADVICE,
            Self::ScalingUp(_) => {
                "Nothing; it starts once all its pods fit. The events of its placeholder pods show what the \
                 autoscaler does."
            }
            Self::Behind { .. } => "Wait for the jobs ahead to start, or use a higher priority.",
            Self::Reserved => {
                "A kueue.x-k8s.io/max-exec-time-seconds label that ends before the reserved start, or the \
                 annotation muster.dev/preemptible: \"true\", lets a job use reserved room."
            }
            Self::Nominated => "Wait for that job to start and for more room to come free.",
            Self::NotLent => "Wait for that job to start, or ask for no more than the queue's own quota.",
            Self::Preempting { .. } => "Nothing; it starts as soon as their pods are gone.",
            Self::Flavors(each) => return each.first().map(|(_, first)| first.advice()).unwrap_or_default(),
        };
        advice.to_owned()
    }
}

impl Mismatch {
    fn advice(&self) -> &'static str {
        match self {
            Self::Taint(_) => "Add a toleration for the taint, or use another queue.",
            Self::Labels | Self::NothingInCommon => {
                "Change the pods' nodeSelector or affinity, or use another queue."
            }
            Self::GpuType(_) => "Ask for a type that one of the queue's flavors has, or use another queue.",
            Self::NoLevel(_) => {
                "Require a level of the flavor's Topology, or ask an admin to set its topologyName."
            }
            Self::QuotaOnly => "Prefer the topology instead of requiring it, or use another queue.",
            Self::Unmodelled(_) => "Change that, or prefer the topology instead of requiring it.",
        }
    }
}

impl Shortage {
    fn advice(&self) -> &'static str {
        if self.beyond_cluster {
            "Use fewer or smaller pods, or ask an admin for more nodes: no job's end makes enough room."
        } else if self.repelling_nodes > 0 {
            "Wait for those pods to end, or change the labels or the anti-affinity."
        } else if self.hindrance.is_some() {
            "Wait for running jobs to end, or loosen that constraint."
        } else if self.level.is_some() {
            "Wait for one domain to clear, or prefer the topology instead of requiring it."
        } else if self.is_fragmented() {
            "Wait for whole nodes to clear, or split the work into more and smaller pods."
        } else {
            "Wait for running jobs to end, or ask for less."
        }
    }
}
