//! Why a workload waits. Conditions, `muster why` and metrics all read this one value.

use std::fmt;

use super::{Amount, Name, is_gpu};

/// The kind of a blocker. Its name is the reason of the `muster.dev/Waiting` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    /// Quota is in use.
    Quota,
    /// The nodes have too little room left.
    Capacity,
    /// The nodes have enough room in all, in pieces that are too small.
    Fragmentation,
    /// A job ahead of it, or a reservation, comes first.
    JobAhead,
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
    /// It cannot start until someone changes it, its queue or the cluster.
    Never,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocker {
    /// Found outside the engine, which only passes it on.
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
    Room(Box<Shortage>),
    /// It is not first in a `StrictFIFO` queue.
    Behind {
        queue: Name,
    },
    /// What it needs is free, but kept for a reservation.
    Reserved,
    /// What it needs is free, but kept for a workload that has preempted others.
    Claimed,
    Preempting {
        victims: usize,
    },
    /// What is in the way in each of several flavors, most hopeful first.
    Flavors(Vec<(String, Blocker)>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// The key of a flavor's taint that the pods do not tolerate.
    Taint(String),
    /// The pods' selector or affinity rejects the flavor's node labels.
    Labels,
    /// The pods require this topology level, and the flavor has no topology with it.
    NoLevel(String),
    /// The pods require a topology, and the flavor is quota-only.
    QuotaOnly,
    /// The pods require a topology, and have this constraint that the node model lacks.
    Unmodelled(String),
    /// Pod sets that must share a flavor, or a pod's several flavors, have no node labels in common.
    NothingInCommon,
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
    /// The gang would not fit even if the open nodes were empty.
    pub beyond_cluster: bool,
}

impl Shortage {
    fn is_fragmented(&self) -> bool {
        self.free >= self.each * self.pods
    }

    fn spell(&self, amount: Amount) -> String {
        amount.canonical(&self.resource)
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
            | Self::PodTooLarge { .. } => Cause::Never,
            Self::Quota { .. } => Cause::Quota,
            Self::Room(shortage) if shortage.is_fragmented() => Cause::Fragmentation,
            Self::Room(_) => Cause::Capacity,
            Self::Behind { .. } | Self::Reserved | Self::Claimed => Cause::JobAhead,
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
            Self::NoNodes { .. } => {
                "Check the pods' nodeSelector, affinity and tolerations against the nodes."
            }
            Self::PodTooLarge { .. } => "Split the work into more and smaller pods, or add larger nodes.",
            Self::Quota { .. } => "Wait for running jobs to end, ask for less, or use a higher priority.",
            Self::Room(shortage) => shortage.advice(),
            Self::Behind { .. } => "Wait for the jobs ahead to start, or use a higher priority.",
            Self::Reserved => {
                "A kueue.x-k8s.io/max-exec-time-seconds label that ends before the reserved start, or the \
                 annotation muster.dev/preemptible: \"true\", lets a job use reserved room."
            }
            Self::Claimed => "Wait for that job to start and for more room to come free.",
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
            Self::NoLevel(_) => {
                "Require a level of the flavor's Topology, or ask an admin to set its topologyName."
            }
            Self::QuotaOnly => "Prefer the topology instead of requiring it, or use another queue.",
            Self::Unmodelled(_) => "Remove that constraint, or prefer the topology instead of requiring it.",
        }
    }
}

impl Shortage {
    fn advice(&self) -> &'static str {
        if self.beyond_cluster {
            "Use fewer or smaller pods, or ask an admin for more nodes: no job's end makes enough room."
        } else if self.level.is_some() {
            "Wait for one domain to clear, or prefer the topology instead of requiring it."
        } else if self.is_fragmented() {
            "Wait for whole nodes to clear, or split the work into more and smaller pods."
        } else {
            "Wait for running jobs to end, or ask for less."
        }
    }
}

/// What is in the way, in plain words that name no job of another namespace.
impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Outside { message, .. } => f.write_str(message),
            Self::NoLocalQueue { name, namespace, known } => {
                write!(f, "LocalQueue \"{name}\" does not exist; namespace {namespace} has {}.", list(known))
            }
            Self::LocalQueueStopped { name } => write!(f, "LocalQueue {name} is stopped."),
            Self::NoClusterQueue { name } => write!(f, "ClusterQueue \"{name}\" does not exist."),
            Self::QueueInactive { queue, message, .. } => {
                write!(f, "ClusterQueue {queue} is inactive: {message}.")
            }
            Self::NamespaceRefused { queue, namespace } => {
                write!(
                    f,
                    "The namespaceSelector of ClusterQueue {queue} does not match namespace {namespace}."
                )
            }
            Self::UnknownResource { queue, resource, known } => {
                write!(f, "ClusterQueue {queue} has no quota for {resource}; it covers {}.", list(known))
            }
            Self::FlavorUnfit { flavor, why } => write!(f, "It cannot use flavor {flavor}: {why}."),
            Self::AboveQuota { queue, flavor, resource, needed, most } => {
                let [needed, most, short] = [*needed, *most, *needed - *most].map(|a| a.canonical(resource));
                write!(
                    f,
                    "It needs {needed} {resource}, {short} more than the {most} that the quota of ClusterQueue \
                     {queue} can ever give in flavor {flavor}."
                )
            }
            Self::NoNodes { flavor, flavor_nodes } => no_nodes(f, flavor.as_ref(), *flavor_nodes),
            Self::PodTooLarge { resource, needed, largest } if needed > largest => {
                let [needed, largest, short] =
                    [*needed, *largest, *needed - *largest].map(|a| a.canonical(resource));
                write!(
                    f,
                    "A pod needs {needed} {resource} and the largest node has {largest}, {short} short."
                )
            }
            Self::PodTooLarge { resource, needed, .. } => write!(
                f,
                "No node has {} {resource} together with the rest of a pod's requests.",
                needed.canonical(resource)
            ),
            Self::Quota { queue, flavor, resource, needed, short_by } => {
                let [needed, short] = [*needed, *short_by].map(|a| a.canonical(resource));
                write!(
                    f,
                    "It needs {needed} {resource} and the unused quota of ClusterQueue {queue} in flavor \
                     {flavor} is {short} short."
                )
            }
            Self::Room(shortage) => shortage.fmt(f),
            Self::Behind { queue } => {
                write!(f, "A job ahead of it in the StrictFIFO queue {queue} goes first.")
            }
            Self::Reserved => {
                f.write_str("The quota or nodes it needs are reserved for a job that has waited longer.")
            }
            Self::Claimed => {
                f.write_str("The quota or nodes it needs are kept for a job that is preempting others.")
            }
            Self::Preempting { victims: 1 } => f.write_str("It waits for 1 preempted job to stop."),
            Self::Preempting { victims } => write!(f, "It waits for {victims} preempted jobs to stop."),
            Self::Flavors(each) => {
                let each: Vec<_> =
                    each.iter().map(|(flavor, blocker)| format!("[{flavor}] {blocker}")).collect();
                write!(f, "No flavor fits. {}", each.join(" "))
            }
        }
    }
}

fn no_nodes(f: &mut fmt::Formatter<'_>, flavor: Option<&Name>, flavor_nodes: usize) -> fmt::Result {
    let of = flavor.map_or("the cluster".to_owned(), |flavor| format!("flavor {flavor}"));
    match (flavor, flavor_nodes) {
        (None, 0) => f.write_str("The cluster has no node.")?,
        (_, 0) => write!(f, "No node matches {of}.")?,
        _ => write!(f, "No node of {of} matches the pods' nodeSelector, affinity and tolerations.")?,
    }
    f.write_str(" A pool that scales from zero needs muster.dev/placement: quota-only on its ResourceFlavor.")
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Taint(key) => write!(f, "the pods do not tolerate its taint {key}"),
            Self::Labels => f.write_str("the pods' nodeSelector or affinity rules out its nodeLabels"),
            Self::NoLevel(level) => write!(f, "the pods require the topology level {level}, which it lacks"),
            Self::QuotaOnly => f.write_str("the pods require a topology and the flavor is quota-only"),
            Self::Unmodelled(what) => {
                write!(f, "the pods require a topology, but muster cannot place them ({what})")
            }
            Self::NothingInCommon => {
                f.write_str("it does not go with the flavors of the job's other requests")
            }
        }
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pods, found, resource, .. } = self;
        let each = self.spell(self.each);
        let within = self.level.as_ref().map(|level| format!(" within one {level}")).unwrap_or_default();
        if found >= pods {
            write!(
                f,
                "No placement was found for all its pods together{within}, though the nodes have room for "
            )?;
            write!(f, "{} of {each} {resource}", counted(*pods, "pod"))?;
        } else if self.one_per_node {
            let have = if *found == 1 { "has" } else { "have" };
            let nodes = counted(*pods, "node");
            write!(f, "It needs {nodes} with {each} free {resource}{within} and {found} {have} them")?;
        } else {
            let pods = counted(*pods, "pod");
            write!(
                f,
                "It needs nodes for {pods} of {each} {resource}{within} and there is room for {found}"
            )?;
        }
        if found < pods {
            write!(f, ", {} {resource} short", self.spell(self.each * (pods - found)))?;
        }
        if let (scattered, nodes @ 1..) = self.scattered {
            let what = if is_gpu(resource) { "GPUs" } else { resource };
            let (scattered, nodes) = (self.spell(scattered), counted(nodes, "other node"));
            write!(f, "; {scattered} {what} are free, spread over {nodes}")?;
        }
        f.write_str(".")?;
        if self.closed_nodes > 0 {
            write!(f, " Cordoned, not ready or set aside: {}.", counted(self.closed_nodes, "node"))?;
        }
        if self.beyond_cluster {
            f.write_str(" It would not fit even if the usable nodes were empty.")?;
        }
        Ok(())
    }
}

fn counted(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn list(names: &[Name]) -> String {
    const SHOWN: usize = 12;
    match names.len() {
        0 => "none".to_owned(),
        1..=SHOWN => names.join(", "),
        all => format!("{} and {} more", names[..SHOWN].join(", "), all - SHOWN),
    }
}
