//! Blockers in words.

use std::fmt;

use super::{Blocker, Mismatch, Shortage, Tainted};
use crate::model::{Amount, Name, is_gpu};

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
            Self::Tainted(tainted) => tainted.fmt(f),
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
            Self::Limit(limit) => limit.fmt(f),
            Self::Room(shortage) => shortage.fmt(f),
            Self::Maintenance(due) => due.fmt(f),
            Self::ScalingUp(scale_up) => scale_up.fmt(f),
            Self::Behind { queue } => {
                write!(f, "A job ahead of it in the StrictFIFO queue {queue} goes first.")
            }
            Self::Reserved => {
                f.write_str("The quota or nodes it needs are reserved for a job that has waited longer.")
            }
            Self::Nominated => {
                f.write_str("The quota or nodes it needs are kept for a job that is preempting others.")
            }
            Self::NotLent => f.write_str(
                "The quota it would borrow is kept for a job that waits in the queue that owns it.",
            ),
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
        _ => write!(f, "No node of {of} matches the pods' nodeSelector and affinity.")?,
    }
    f.write_str(" A pool that scales from zero needs muster.dev/autoscale: \"true\" on its ResourceFlavor.")
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Taint(taint) => write!(f, "the pods do not tolerate its taint {taint}"),
            Self::Labels => f.write_str("the pods' nodeSelector or affinity rules out its nodeLabels"),
            Self::GpuType(wanted) => {
                write!(f, "neither its name nor its nodeLabels have the GPU type {wanted}")
            }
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

impl fmt::Display for Tainted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "The pods do not tolerate the taint {} on {}.", self.taint, counted(self.nodes, "node"))
    }
}

impl Shortage {
    fn spell(&self, amount: Amount) -> String {
        amount.canonical(&self.resource)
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
        if self.repelling_nodes > 0 {
            write!(f, " Anti-affinity with other pods rules out {}.", counted(self.repelling_nodes, "node"))?;
        }
        if let Some(hindrance) = &self.hindrance {
            write!(f, " {hindrance}")?;
        }
        if let Some(tainted) = &self.tainted {
            write!(f, " {tainted}")?;
        }
        if self.beyond_cluster {
            f.write_str(" It would not fit even if the usable nodes were empty.")?;
        }
        Ok(())
    }
}

/// `1 pod`, `2 pods`.
pub fn counted(count: impl ToString, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

fn list(names: &[Name]) -> String {
    const SHOWN: usize = 12;
    match names.len() {
        0 => "none".to_owned(),
        1..=SHOWN => names.join(", "),
        all => format!("{} and {} more", names[..SHOWN].join(", "), all - SHOWN),
    }
}
