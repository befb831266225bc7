//! Holds pods to a placement: which slot each gets, and whether the placement can still be filled.
//!
//! A pod owns its slot from being pinned until it has finished or is gone, so a replacement waits
//! for a terminating pod, and pods beyond the admitted count never leave their gate.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::api::names;
use crate::model::{Admission, Kept, Name, Pod, PodPhase, Seating};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Seat {
    On(Name),
    /// The pod set is quota-only, and kube-scheduler chooses.
    Anywhere,
}

pub fn is_gated(pod: &Pod) -> bool {
    pod.gates.iter().any(|gate| &**gate == names::GATE)
}

fn node_of(pod: &Pod) -> Option<&Name> {
    pod.node.as_ref().or(pod.pinned_to.as_ref())
}

/// The free slots of one pod set.
struct Row {
    left: u32,
    /// For each node in rank order: its name, the rank after its last slot, and its free slots.
    nodes: Option<Vec<(Name, u32, u32)>>,
}

pub struct Seats(BTreeMap<Name, Row>);

impl Seats {
    /// The slots that no pod owns, less those on `broken` nodes.
    pub fn free(admission: &Admission, pods: &[&Pod], broken: &[Name]) -> Self {
        let rows = admission.assignments.iter().map(|assignment| {
            let owners = || {
                let members = pods.iter().filter(|pod| pod.pod_set.as_ref() == Some(&assignment.pod_set));
                members.filter(|pod| !is_gated(pod) && !pod.is_finished())
            };
            let nodes = match &assignment.seating {
                Seating::QuotaOnly => None,
                Seating::Delayed => Some(Vec::new()),
                Seating::Placed(placement) => {
                    let mut taken = tally(owners().filter_map(|pod| node_of(pod)));
                    let mut end = 0;
                    let free = placement.iter().map(|(node, count)| {
                        end += count;
                        let free = count - take(&mut taken, node, *count);
                        (node.clone(), end, if broken.contains(node) { 0 } else { free })
                    });
                    Some(free.collect())
                }
            };
            (
                assignment.pod_set.clone(),
                Row { left: assignment.count.saturating_sub(owners().count() as u32), nodes },
            )
        });
        Self(rows.collect())
    }

    /// Takes the slot of this rank if it is free, else the first free one.
    pub fn take(&mut self, pod_set: &str, rank: Option<u32>) -> Option<Seat> {
        let row = self.0.get_mut(pod_set).filter(|row| row.left > 0)?;
        let Some(nodes) = &mut row.nodes else {
            row.left -= 1;
            return Some(Seat::Anywhere);
        };
        let own = rank.map(|rank| nodes.partition_point(|(_, end, _)| *end <= rank));
        let at = own
            .filter(|at| nodes.get(*at).is_some_and(|(_, _, free)| *free > 0))
            .or_else(|| nodes.iter().position(|(_, _, free)| *free > 0))?;
        nodes[at].2 -= 1;
        row.left -= 1;
        Some(Seat::On(nodes[at].0.clone()))
    }
}

fn tally<'a>(nodes: impl Iterator<Item = &'a Name>) -> BTreeMap<&'a Name, u32> {
    let mut counts = BTreeMap::new();
    nodes.for_each(|node| *counts.entry(node).or_default() += 1);
    counts
}

/// Takes up to `most` from a node's count.
fn take(counts: &mut BTreeMap<&Name, u32>, node: &Name, most: u32) -> u32 {
    counts.get_mut(node).map_or(0, |count| {
        let taken = most.min(*count);
        *count -= taken;
        taken
    })
}

/// What to do about slots on nodes that can no longer take them.
#[derive(Debug, PartialEq, Eq)]
pub enum Repair<'a> {
    NotNeeded,
    /// These pods are pinned to such nodes and not bound. A pin cannot be changed.
    Stranded(Vec<&'a Pod>),
    /// Every slot but these may move.
    Move(Vec<Kept>),
}

pub fn repair<'a>(admission: &Admission, pods: &[&'a Pod], broken: &[Name]) -> Repair<'a> {
    if broken.is_empty() {
        return Repair::NotNeeded;
    }
    let is_stranded = |pod: &&&Pod| {
        pod.node.is_none()
            && !pod.is_finished()
            && pod.pinned_to.as_ref().is_some_and(|node| broken.contains(node))
    };
    let stranded: Vec<&Pod> = pods.iter().filter(|pod| !is_gated(pod)).filter(is_stranded).copied().collect();
    if !stranded.is_empty() {
        return Repair::Stranded(stranded);
    }
    let (mut kept, mut needed) = (Vec::new(), false);
    for assignment in &admission.assignments {
        let Seating::Placed(placement) = &assignment.seating else { continue };
        let members = || pods.iter().filter(|pod| pod.pod_set.as_ref() == Some(&assignment.pod_set));
        // The slot of a finished pod matters again only when another pod waits for it.
        let reused = members().any(|pod| is_gated(pod) && pod.phase == PodPhase::Pending);
        let owners = members().filter(|pod| !(is_gated(pod) || reused && pod.is_finished()));
        let mut taken = tally(owners.filter_map(|pod| node_of(pod)));
        for (node, slots) in placement {
            let count = take(&mut taken, node, *slots);
            needed |= count < *slots && broken.contains(node);
            if count > 0 {
                kept.push(Kept { pod_set: assignment.pod_set.clone(), node: node.clone(), count });
            }
        }
    }
    if needed { Repair::Move(kept) } else { Repair::NotNeeded }
}

const TERMS: &str = "/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";

/// Removes muster's gate from a pod's spec and, in the same change, pins the pod to its seat.
/// The API server allows a gated pod to gain a requirement in each term, but not a new term.
pub fn release(spec: &mut Value, seat: &Seat) {
    if let Some(gates) = spec["schedulingGates"].as_array_mut() {
        gates.retain(|gate| gate["name"] != names::GATE);
    }
    let Seat::On(node) = seat else { return };
    let pin = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    match spec.pointer_mut(TERMS).and_then(Value::as_array_mut).filter(|terms| !terms.is_empty()) {
        Some(terms) => {
            for term in terms.iter_mut().filter_map(Value::as_object_mut) {
                match term.get_mut("matchFields").and_then(Value::as_array_mut) {
                    Some(fields) => fields.push(pin.clone()),
                    None => drop(term.insert("matchFields".into(), json!([pin]))),
                }
            }
        }
        None => {
            let required = json!({"nodeSelectorTerms": [{"matchFields": [pin]}]});
            let affinity =
                json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
            json_patch::merge(spec, &json!({"affinity": affinity}));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::{failed, running};
    use super::*;
    use crate::model::Assignment;

    fn placed(nodes: &[(&str, u32)]) -> Admission {
        let assignment = Assignment {
            pod_set: "main".into(),
            count: nodes.iter().map(|(_, count)| count).sum(),
            seating: Seating::Placed(nodes.iter().map(|(node, count)| ((*node).into(), *count)).collect()),
            ..Assignment::default()
        };
        Admission { assignments: vec![assignment], ..Admission::default() }
    }

    #[test]
    fn ranks_follow_the_placement_and_no_order_of_pods_overfills_a_node() {
        let admission = placed(&[("a", 2), ("b", 1), ("c", 3)]);
        let mut seats = Seats::free(&admission, &[], &[]);
        assert_eq!(
            [2, 5, 0].map(|rank| seats.take("main", Some(rank))),
            ["b", "c", "a"].map(|node| Some(Seat::On(node.into())))
        );

        let mut random = fastrand::Rng::with_seed(1);
        let mut pods: Vec<Pod> = Vec::new();
        for _ in 0..500 {
            let seat = Seats::free(&admission, &pods.iter().collect::<Vec<_>>(), &[])
                .take("main", random.bool().then(|| random.u32(..9)));
            assert_eq!(seat.is_none(), pods.len() == 6);
            match seat {
                Some(Seat::On(node)) if random.u8(..4) > 0 => pods.push(running("rank", &node)),
                _ if !pods.is_empty() => drop(pods.swap_remove(random.usize(..pods.len()))),
                _ => {}
            }
            let on = |node| pods.iter().filter(|pod| pod.node.as_deref() == Some(node)).count();
            assert!(on("a") <= 2 && on("b") <= 1 && on("c") <= 3);
        }
    }

    #[test]
    fn only_slots_that_no_pod_has_taken_move() {
        let (admission, broken) = (placed(&[("a", 1), ("b", 1)]), ["b".into()]);
        let first = running("first", "a");
        let kept = Kept { pod_set: "main".into(), node: "a".into(), count: 1 };
        assert_eq!(repair(&admission, &[&first], &broken), Repair::Move(vec![kept]));
        for second in [running("second", "b"), failed("second", "b", 1, 0)] {
            assert_eq!(repair(&admission, &[&first, &second], &broken), Repair::NotNeeded);
        }
        let unbound = Pod { node: None, phase: PodPhase::Pending, ..running("second", "b") };
        assert_eq!(repair(&admission, &[&first, &unbound], &broken), Repair::Stranded(vec![&unbound]));
    }

    #[test]
    fn the_pin_joins_every_term_and_other_gates_stay() {
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": []}, {"matchFields": [{}]}]});
        let mut spec = json!({
            "schedulingGates": [{"name": "other"}, {"name": names::GATE}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        });
        release(&mut spec, &Seat::On("a".into()));
        assert_eq!(spec["schedulingGates"], json!([{"name": "other"}]));
        let terms = spec.pointer(TERMS).unwrap();
        assert_eq!(
            [&terms[0]["matchFields"][0]["values"], &terms[1]["matchFields"][1]["values"]],
            [&json!(["a"]); 2]
        );
    }
}
