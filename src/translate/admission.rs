//! An admission as the Workload stores it.
//!
//! A placement is Kueue's compact `topologyAssignment` at the hostname level: a count for each
//! node, in rank order, with what all the names share written once.

use super::{count, quantity, stored};
use crate::api::Quantity;
use crate::api::kueue::{
    self, DelayedTopologyRequest, IndividualValues, LevelValues, PodCounts, PodSetAssignment,
    TopologyAssignment, TopologyAssignmentSlice,
};
use crate::model::{Admission, Assignment, HOSTNAME, Name, NodeAssignment, Placement};

/// etcd refuses objects of 1.5 MiB, and the rest of the Workload needs room too.
const MOST_BYTES: usize = 1 << 20;
/// The schema's limit for one slice.
const MOST_DOMAINS: usize = 100_000;

/// Fails only if the placement is too large to store.
pub fn to_api(
    admission: &Admission,
    hostname_of: impl Fn(&str) -> String,
) -> Result<kueue::Admission, String> {
    let assignment = |assignment: &Assignment| PodSetAssignment {
        name: assignment.pod_set.to_string(),
        flavors: assignment
            .flavors
            .iter()
            .map(|(name, flavor)| (name.to_string(), flavor.to_string()))
            .collect(),
        resource_usage: {
            let none = assignment.flavors.keys().map(|name| (name.to_string(), Quantity("0".into())));
            none.chain(quantity::spell_all(&assignment.usage)).collect()
        },
        count: Some(stored(assignment.count)),
        topology_assignment: match &assignment.node_assignment {
            NodeAssignment::Placed(placement) => Some(TopologyAssignment {
                levels: vec![HOSTNAME.into()],
                slices: placement.chunks(MOST_DOMAINS).map(|nodes| slice(nodes, &hostname_of)).collect(),
            }),
            NodeAssignment::QuotaOnly | NodeAssignment::Delayed => None,
        },
        delayed_topology_request: (assignment.node_assignment == NodeAssignment::Delayed)
            .then_some(DelayedTopologyRequest::Pending),
    };
    let encoded = kueue::Admission {
        cluster_queue: admission.cluster_queue.to_string(),
        pod_set_assignments: admission.assignments.iter().map(assignment).collect(),
    };
    let bytes = serde_json::to_vec(&encoded).map_or(0, |json| json.len());
    if bytes > MOST_BYTES {
        return Err(format!("Its placement takes {bytes} bytes, and a Workload can store {MOST_BYTES}"));
    }
    Ok(encoded)
}

/// A placement by racks or zones, as Kueue may have stored, names no nodes and is quota-only.
pub fn from_api(admission: &kueue::Admission, node_of: impl Fn(&str) -> Name) -> Result<Admission, String> {
    let assignment = |stored: &PodSetAssignment| {
        let by_host =
            stored.topology_assignment.as_ref().filter(|t| t.levels.last().is_some_and(|l| l == HOSTNAME));
        let node_assignment = match (by_host, stored.delayed_topology_request) {
            (Some(topology), _) => {
                NodeAssignment::Placed(placement(topology, &node_of).ok_or_else(|| {
                    format!(
                        "The topologyAssignment of pod set {} does not match its domainCount",
                        stored.name
                    )
                })?)
            }
            (None, Some(DelayedTopologyRequest::Pending)) => NodeAssignment::Delayed,
            (None, _) => NodeAssignment::QuotaOnly,
        };
        Ok(Assignment {
            pod_set: stored.name.as_str().into(),
            count: stored.count.map_or(0, count),
            flavors: stored
                .flavors
                .iter()
                .map(|(name, flavor)| (name.as_str().into(), flavor.as_str().into()))
                .collect(),
            usage: quantity::parse_all(&stored.resource_usage)?,
            node_assignment,
        })
    };
    Ok(Admission {
        cluster_queue: admission.cluster_queue.as_str().into(),
        assignments: admission.pod_set_assignments.iter().map(assignment).collect::<Result<_, String>>()?,
    })
}

fn slice(nodes: &[(Name, u32)], hostname_of: impl Fn(&str) -> String) -> TopologyAssignmentSlice {
    let hosts: Vec<String> = nodes.iter().map(|(node, _)| hostname_of(node)).collect();
    let counts: Vec<i32> = nodes.iter().map(|(_, pods)| stored(*pods)).collect();
    TopologyAssignmentSlice {
        domain_count: stored(nodes.len() as u32),
        values_per_level: vec![match &hosts[..] {
            [only] => LevelValues { universal: Some(only.clone()), individual: None },
            _ => LevelValues { universal: None, individual: Some(factored(&hosts)) },
        }],
        pod_counts: match counts.first() {
            Some(first) if counts.iter().all(|pods| pods == first) => {
                PodCounts { universal: Some(*first), individual: Vec::new() }
            }
            _ => PodCounts { universal: None, individual: counts },
        },
    }
}

fn factored(hosts: &[String]) -> IndividualValues {
    let mut prefix = hosts.first().map_or("", String::as_str);
    for host in hosts {
        let shared = prefix.chars().zip(host.chars()).take_while(|(a, b)| a == b);
        prefix = &prefix[..shared.map(|(letter, _)| letter.len_utf8()).sum()];
    }
    let rests = || hosts.iter().map(|host| &host[prefix.len()..]);
    let mut suffix = rests().next().unwrap_or_default();
    for rest in rests() {
        let shared = suffix.chars().rev().zip(rest.chars().rev()).take_while(|(a, b)| a == b);
        suffix = &suffix[suffix.len() - shared.map(|(letter, _)| letter.len_utf8()).sum::<usize>()..];
    }
    let if_any = |affix: &str| Some(affix.to_owned()).filter(|affix| !affix.is_empty());
    IndividualValues {
        prefix: if_any(prefix),
        roots: rests().map(|rest| rest[..rest.len() - suffix.len()].to_owned()).collect(),
        suffix: if_any(suffix),
    }
}

fn placement(topology: &TopologyAssignment, node_of: impl Fn(&str) -> Name) -> Option<Placement> {
    let mut placement = Placement::new();
    for slice in &topology.slices {
        let nodes: Vec<Name> = match slice.values_per_level.last()? {
            LevelValues { individual: Some(IndividualValues { prefix, roots, suffix }), .. } => {
                let [prefix, suffix] = [prefix, suffix].map(|affix| affix.as_deref().unwrap_or_default());
                roots.iter().map(|root| node_of(&format!("{prefix}{root}{suffix}"))).collect()
            }
            LevelValues { universal, .. } => vec![node_of(universal.as_ref()?)],
        };
        if nodes.len() != count(slice.domain_count) as usize {
            return None;
        }
        for (at, node) in nodes.into_iter().enumerate() {
            let pods = slice.pod_counts.universal.or(slice.pod_counts.individual.get(at).copied())?;
            placement.push((node, count(pods)));
        }
    }
    Some(placement)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Amount;

    fn admission(node_assignment: NodeAssignment) -> Admission {
        let assignment = Assignment {
            pod_set: "main".into(),
            count: 3,
            flavors: [("memory".into(), "h100".into())].into(),
            usage: [("memory", Amount::from_units(3 << 29))].into_iter().collect(),
            node_assignment,
        };
        Admission { cluster_queue: "team".into(), assignments: vec![assignment] }
    }

    #[test]
    fn every_node_assignment_reads_back_in_rank_order() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut node_assignments = vec![NodeAssignment::QuotaOnly, NodeAssignment::Delayed];
        for _ in 0..500 {
            let nodes = (0..random.usize(..5)).map(|_| {
                let name: String =
                    (0..random.usize(1..5)).map(|_| ['a', 'b', 'é'][random.usize(..3)]).collect();
                (Name::from(name), random.u32(1..3))
            });
            node_assignments.push(NodeAssignment::Placed(nodes.collect()));
        }
        for original in node_assignments.into_iter().map(admission) {
            let stored = to_api(&original, |node| format!("{node}.lab")).unwrap();
            assert_eq!(from_api(&stored, |host| host.trim_end_matches(".lab").into()), Ok(original));
        }
    }

    #[test]
    fn what_names_share_is_stored_once() {
        let values = factored(&["gpu-17.lab".into(), "gpu-2.lab".into()]);
        assert_eq!(
            serde_json::json!(values),
            serde_json::json!({"prefix": "gpu-", "roots": ["17", "2"], "suffix": ".lab"})
        );
    }

    #[test]
    fn a_placement_too_large_for_etcd_is_refused() {
        let nodes = (0..20_000).map(|n| (format!("{n}{}{n}", "x".repeat(50)).into(), 1)).collect();
        assert!(
            to_api(&admission(NodeAssignment::Placed(nodes)), str::to_owned).unwrap_err().contains("bytes")
        );
    }
}
