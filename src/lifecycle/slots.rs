//! Deals the scheduler's slots to pods, and says which must move.
//!
//! A pod owns its slot from being pinned until it has finished or is gone, so a replacement waits
//! for a terminating pod, and pods beyond the admitted count never leave their gate.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::api::appwrapper::PodSetInfo;
use crate::api::names;
use crate::jobs::{annotations_for, items};
use crate::model::{Kept, Name, NodeSlots, Pod, PodSetSlots};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Slot {
    On(Name),
    /// The pod set is quota-only, and kube-scheduler chooses.
    Anywhere,
}

const GATES: [&str; 3] = [names::GATE, names::ADMISSION_GATE, names::ELASTIC];

/// Whether it is gated, and by nobody else. A pod cannot be pinned once its last gate is gone.
pub fn is_releasable(pod: &Pod) -> bool {
    !pod.gates.is_empty() && pod.gates.iter().all(|gate| GATES.contains(&&**gate))
}

pub fn is_gated(pod: &Pod) -> bool {
    pod.gates.iter().any(|gate| GATES.contains(&&**gate))
}

/// The slots of one pod set on one node.
struct Run {
    slots: NodeSlots,
    /// The rank after its last.
    end: u32,
    free: u32,
}

impl Run {
    fn is_usable(&self) -> bool {
        self.free > 0 && !self.slots.broken
    }
}

/// The slots of one pod set.
struct Row {
    /// How many more pods it may have.
    left: u32,
    runs: Option<Vec<Run>>,
}

/// The scheduler's slots, less those that pods own.
pub struct FreeSlots(BTreeMap<Name, Row>);

impl FreeSlots {
    pub fn new(all: &[PodSetSlots], pods: &[&Pod]) -> Self {
        let rows = all.iter().map(|set| {
            let (mut owners, mut taken) = (0, BTreeMap::<&Name, u32>::new());
            for pod in
                pods.iter().filter(|pod| pod.pod_set.as_ref() == Some(&set.pod_set) && owns_a_slot(pod))
            {
                owners += 1;
                pod.node
                    .iter()
                    .chain(&pod.pinned_to)
                    .take(1)
                    .for_each(|node| *taken.entry(node).or_default() += 1);
            }
            let mut end = 0;
            let mut run = |slots: &NodeSlots| {
                let here = taken.get_mut(&slots.node);
                let owned = here.as_ref().map_or(0, |pods| slots.slots.min(**pods));
                here.into_iter().for_each(|pods| *pods -= owned);
                end += slots.ranks;
                Run { slots: slots.clone(), end, free: slots.slots - owned }
            };
            let runs = set.nodes.as_ref().map(|nodes| nodes.iter().map(&mut run).collect());
            (set.pod_set.clone(), Row { left: set.count.saturating_sub(owners), runs })
        });
        Self(rows.collect())
    }

    pub fn has_sound_slot(&self) -> bool {
        self.0
            .values()
            .flat_map(|row| row.runs.iter().flatten())
            .any(|run| run.slots.slots > 0 && !run.slots.broken)
    }

    /// The node of each slot that no pod owns and none can fill.
    pub fn broken(&self, pod_set: &str) -> impl Iterator<Item = Name> {
        let runs = self.0.get(pod_set).into_iter().flat_map(|row| row.runs.iter().flatten());
        let broken = runs.filter(|run| run.slots.broken);
        broken.flat_map(|run| std::iter::repeat_n(run.slots.node.clone(), run.free as usize))
    }

    /// Whether the pod set has as many pods as it may.
    pub fn is_full(&self, pod_set: &str) -> bool {
        self.0.get(pod_set).is_none_or(|row| row.left == 0)
    }

    /// No further pod of the pod set gets a slot.
    pub fn close(&mut self, pod_set: &str) {
        self.0.get_mut(pod_set).into_iter().for_each(|row| row.left = 0);
    }

    /// Takes the slot of this rank if it is free, else the first free one.
    pub fn take(&mut self, pod_set: &str, rank: Option<u32>) -> Option<Slot> {
        let row = self.0.get_mut(pod_set).filter(|row| row.left > 0)?;
        let Some(runs) = &mut row.runs else {
            row.left -= 1;
            return Some(Slot::Anywhere);
        };
        let own = rank.map(|rank| runs.partition_point(|run| run.end <= rank));
        let at = own
            .filter(|at| runs.get(*at).is_some_and(Run::is_usable))
            .or_else(|| runs.iter().position(Run::is_usable))?;
        runs[at].free -= 1;
        row.left -= 1;
        Some(Slot::On(runs[at].slots.node.clone()))
    }

    /// What must move so that each pod set has a slot for as many more pods as it `wants`. A slot that
    /// no pod will need again may stay broken. At most `most` of a pod set move.
    pub fn repair(&self, wants: impl Fn(&str) -> u32, most: u32) -> Option<Repair> {
        let mut repair = Repair::default();
        for (pod_set, row) in &self.0 {
            let runs = row.runs.as_deref().unwrap_or_default();
            let usable: u32 = runs.iter().filter(|run| run.is_usable()).map(|run| run.free).sum();
            let mut short = wants(pod_set).min(row.left).saturating_sub(usable).min(most);
            for Run { slots, free, .. } in runs {
                let moving = if slots.broken { short.min(*free) } else { 0 };
                short -= moving;
                repair.moving.extend((moving > 0).then(|| (pod_set.clone(), slots.node.clone())));
                let count = slots.slots - if slots.broken { moving } else { *free };
                let kept = Kept { pod_set: pod_set.clone(), node: slots.node.clone(), count };
                repair.kept.extend((count > 0).then_some(kept));
            }
        }
        (!repair.moving.is_empty()).then_some(repair)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Repair {
    /// The pod sets and nodes of the slots that must move.
    pub moving: Vec<(Name, Name)>,
    /// The slots that must not.
    pub kept: Vec<Kept>,
}

fn owns_a_slot(pod: &Pod) -> bool {
    !is_gated(pod) && !pod.is_finished()
}

/// The unbound pods that are pinned to a node which has no sound slot for them. A pin cannot be changed.
pub fn stranded<'a>(all: &[PodSetSlots], pods: &[&'a Pod]) -> Vec<&'a Pod> {
    let mut is_sound = BTreeMap::new();
    for (set, node) in all.iter().flat_map(|set| set.nodes.iter().flatten().map(move |node| (set, node))) {
        *is_sound.entry((&set.pod_set, &node.node)).or_default() |= node.slots > 0 && !node.broken;
    }
    let is_stranded = |pod: &&Pod| {
        let slot = pod.pod_set.as_ref().zip(pod.pinned_to.as_ref());
        pod.node.is_none() && owns_a_slot(pod) && slot.is_some_and(|slot| is_sound.get(&slot) == Some(&false))
    };
    pods.iter().copied().filter(is_stranded).collect()
}

const TERMS: &str = "/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";

/// The patch that releases a pod as it is stored, if it is still gated. `admission` is what its template
/// could not be given.
pub fn release_patch(mut pod: Value, slot: &Slot, admission: Option<&PodSetInfo>) -> Option<Value> {
    pod["spec"]["schedulingGates"].get(0)?;
    release(&mut pod["spec"], slot);
    let mut patch = json!({"spec": {"schedulingGates": pod["spec"]["schedulingGates"], "affinity": pod["spec"]["affinity"]}});
    if let Some(info) = admission {
        let mut tolerations = items(&pod["spec"]["tolerations"]).to_vec();
        let new: Vec<_> =
            info.tolerations.iter().map(|it| json!(it)).filter(|it| !tolerations.contains(it)).collect();
        tolerations.extend(new);
        patch["metadata"] = json!({"labels": info.labels, "annotations": annotations_for(&pod, info)});
        (patch["spec"]["nodeSelector"], patch["spec"]["tolerations"]) =
            (json!(info.node_selector), tolerations.into());
    }
    Some(patch)
}

/// Removes muster's gate from a pod's spec and, in the same change, pins the pod to its slot.
/// The API server allows a gated pod to gain a requirement in each term, but not a new term.
pub fn release(spec: &mut Value, slot: &Slot) {
    if let Some(gates) = spec["schedulingGates"].as_array_mut() {
        gates.retain(|gate| GATES.iter().all(|ours| gate["name"] != *ours));
    }
    let Slot::On(node) = slot else { return };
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
    use super::super::samples::running;
    use super::*;
    use crate::model::PodPhase;

    fn placed(nodes: &[(&str, u32)], broken: &[&str]) -> [PodSetSlots; 1] {
        let run = |(node, slots): &(&str, u32)| NodeSlots {
            node: (*node).into(),
            ranks: (*slots).max(1),
            slots: *slots,
            broken: broken.contains(node),
        };
        let count = nodes.iter().map(|(_, slots)| slots).sum();
        [PodSetSlots { pod_set: "main".into(), count, nodes: Some(nodes.iter().map(run).collect()) }]
    }

    #[test]
    fn ranks_follow_the_placement_and_no_order_of_pods_overfills_a_node() {
        let slots = placed(&[("a", 2), ("b", 1), ("c", 3)], &[]);
        let mut free = FreeSlots::new(&slots, &[]);
        assert_eq!(
            [2, 5, 0].map(|rank| free.take("main", Some(rank))),
            ["b", "c", "a"].map(|node| Some(Slot::On(node.into())))
        );

        let mut random = fastrand::Rng::with_seed(1);
        let mut pods: Vec<Pod> = Vec::new();
        for _ in 0..500 {
            let slot = FreeSlots::new(&slots, &pods.iter().collect::<Vec<_>>())
                .take("main", random.bool().then(|| random.u32(..9)));
            assert_eq!(slot.is_none(), pods.len() == 6);
            match slot {
                Some(Slot::On(node)) if random.u8(..4) > 0 => pods.push(running("rank", &node)),
                _ if !pods.is_empty() => drop(pods.swap_remove(random.usize(..pods.len()))),
                _ => {}
            }
            let on = |node| pods.iter().filter(|pod| pod.node.as_deref() == Some(node)).count();
            assert!(on("a") <= 2 && on("b") <= 1 && on("c") <= 3);
        }
    }

    #[test]
    fn a_slot_that_was_given_back_is_not_dealt_even_to_its_own_rank() {
        let mut free = FreeSlots::new(&placed(&[("a", 0), ("b", 1)], &[]), &[]);
        assert_eq!([free.take("main", Some(0)), free.take("main", None)], [Some(Slot::On("b".into())), None]);
    }

    #[test]
    fn only_broken_slots_that_a_pod_wants_move() {
        let slots = placed(&[("a", 1), ("b", 2)], &["b"]);
        let first = running("first", "a");
        let kept = |node: &str| Kept { pod_set: "main".into(), node: node.into(), count: 1 };
        let free = FreeSlots::new(&slots, &[&first]);
        assert_eq!(free.repair(|_| 0, u32::MAX), None);
        assert_eq!(free.repair(|_| 1, u32::MAX).unwrap().kept, [kept("a"), kept("b")]);
        assert_eq!(free.repair(|_| 2, u32::MAX).unwrap().kept, [kept("a")]);
        assert_eq!(FreeSlots::new(&slots, &[]).repair(|_| 1, u32::MAX), None, "a sound slot is free");

        let unbound = Pod { node: None, phase: PodPhase::Pending, ..running("second", "b") };
        assert_eq!(stranded(&slots, &[&first, &unbound, &running("third", "b")]), [&unbound]);
    }

    #[test]
    fn the_pin_joins_every_term_and_other_gates_stay() {
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": []}, {"matchFields": [{}]}]});
        let mut spec = json!({
            "schedulingGates": [{"name": "other"}, {"name": names::GATE}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        });
        release(&mut spec, &Slot::On("a".into()));
        assert_eq!(spec["schedulingGates"], json!([{"name": "other"}]));
        let terms = spec.pointer(TERMS).unwrap();
        assert_eq!(
            [&terms[0]["matchFields"][0]["values"], &terms[1]["matchFields"][1]["values"]],
            [&json!(["a"]); 2]
        );
    }
}
