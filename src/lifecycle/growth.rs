//! Workload slices: how the admission of a job that its owner scales follows its size, with no pod restarted.
//!
//! To grow, it gets a second Workload for the extra pods alone, which queues like any other. Once that is
//! admitted, one write adds its admission to the job's own. From that write on it no longer `extends` the
//! job's Workload, so it is never charged beside it, nor added twice.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::ResourceExt;
use serde_json::json;

use super::workload::{self, ADMITTED};
use crate::api::kueue::{PodSet, Workload, WorkloadSpec};
use crate::api::write::Kind;
use crate::api::{Json, conditions, names};
use crate::jobs::{cut_down, owner_reference};
use crate::model::{Admission, Assignment, Name, NodeAssignment, Placement};
use crate::translate::stored;

/// On a growth Workload: which admission it adds to.
const FROM: &str = "muster.dev/grows-from";
/// On a Workload with which Kueue would replace the one that it names.
const REPLACES: &str = "kueue.x-k8s.io/workload-slice-replacement-for";

pub fn name(base: &Workload) -> String {
    format!("{}-growth", base.name_any())
}

/// The name of the Workload that this one is to be added to.
pub fn base_of(workload: &Workload) -> Option<&String> {
    workload.annotations().get(names::GROWS)
}

/// Whether it is one of the further Workloads that Kueue gives an elastic job, replaced or yet to replace.
pub fn is_spare_slice(workload: &Workload) -> bool {
    let end = conditions::find(workload.conditions(), workload::FINISHED);
    end.is_some_and(|end| end.reason == "WorkloadSliceReplaced")
        || (workload.annotations().contains_key(REPLACES) && !workload::is_reserved(workload))
}

fn mark(base: &Workload) -> String {
    let counts = base.admission().into_iter().flat_map(|it| &it.pod_set_assignments).map(|it| it.count);
    json!([base.metadata.uid, conditions::since(base.conditions(), ADMITTED), Vec::from_iter(counts)])
        .to_string()
}

/// Whether it was made for the admission that `base` has now.
pub fn extends(growth: &Workload, base: &Workload) -> bool {
    workload::may_run(base) && growth.annotations().get(FROM) == Some(&mark(base))
}

/// The Workload for so many more pods of each pod set. `domain` gives the value of a topology level for
/// the nodes that a pod set has.
pub fn draft(base: &Workload, extra: &[u32], domain: impl Fn(&PodSet, &str) -> Option<String>) -> Workload {
    let pod_set = |(set, extra): (&PodSet, &u32)| {
        let (mut template, mut topology) = (cut_down(&set.template.value()), set.topology_request.clone());
        if let Some(request) = &mut topology {
            request.pod_set_group_name = None;
            if let Some((level, value)) =
                request.required.as_ref().and_then(|it| Some((it, domain(set, it)?)))
            {
                json_patch::merge(&mut template, &json!({"spec": {"nodeSelector": {level: value}}}));
            }
        }
        PodSet {
            name: set.name.clone(),
            template: Json::new(&template),
            count: stored(*extra),
            min_count: None,
            topology_request: topology,
        }
    };
    let mut annotations = base.annotations().clone();
    annotations.retain(|key, _| key == names::REAL_PODS || key == names::USER);
    annotations.extend([(names::GROWS.into(), base.name_any()), (FROM.into(), mark(base))]);
    let owner = owner_reference(Kind::of::<Workload>(), &base.metadata);
    Workload {
        metadata: ObjectMeta {
            name: Some(name(base)),
            namespace: base.namespace(),
            annotations: Some(annotations),
            owner_references: Some(vec![OwnerReference { block_owner_deletion: None, ..owner }]),
            ..ObjectMeta::default()
        },
        spec: WorkloadSpec {
            pod_sets: base.spec.pod_sets.iter().zip(extra).filter(|it| *it.1 > 0).map(pod_set).collect(),
            maximum_execution_time_seconds: None,
            ..base.spec.clone()
        },
        status: None,
    }
}

/// The admission with the pods of another added, after its own in rank.
pub fn merged(base: &Admission, growth: &Admission) -> Admission {
    let mut merged = base.clone();
    for own in &mut merged.assignments {
        let Some(extra) = growth.assignments.iter().find(|extra| extra.pod_set == own.pod_set) else {
            continue;
        };
        own.node_assignment = match (&own.node_assignment, &extra.node_assignment) {
            (_, theirs) if own.count == 0 => theirs.clone(),
            (NodeAssignment::Placed(ours), NodeAssignment::Placed(theirs)) => {
                NodeAssignment::Placed([&ours[..], theirs].concat())
            }
            _ => NodeAssignment::QuotaOnly,
        };
        own.count = own.count.saturating_add(extra.count);
        own.flavors.extend(extra.flavors.clone());
        extra.usage.iter().for_each(|(name, amount)| own.usage.set(name, own.usage.get(name) + amount));
    }
    merged
}

/// Lowers a pod set to `count` pods. The slots of the `occupied` nodes stay, and then the lowest ranks'.
pub fn shrink<'a>(assignment: &mut Assignment, count: u32, occupied: impl Iterator<Item = &'a Name>) {
    if count >= assignment.count {
        return;
    }
    assignment.scale_to(count);
    let NodeAssignment::Placed(placement) = &mut assignment.node_assignment else { return };
    let (mut pods, mut left) = (BTreeMap::<&Name, u32>::new(), count);
    occupied.for_each(|node| *pods.entry(node).or_default() += 1);
    let mut kept: Placement = placement.iter().map(|(node, _)| (node.clone(), 0)).collect();
    for only_filled in [true, false] {
        for ((node, slots), (_, kept)) in placement.iter().zip(&mut kept) {
            let here = pods.get_mut(node).filter(|_| only_filled);
            let wanted = if only_filled { here.as_deref().copied().unwrap_or(0) } else { u32::MAX };
            let more = wanted.min(slots - *kept).min(left);
            here.into_iter().for_each(|pods| *pods -= more);
            (*kept, left) = (*kept + more, left - more);
        }
    }
    kept.retain(|(_, slots)| *slots > 0);
    assignment.node_assignment =
        if kept.is_empty() { NodeAssignment::QuotaOnly } else { NodeAssignment::Placed(kept) };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Amount;

    fn admission(nodes: Placement) -> Admission {
        let count: u32 = nodes.iter().map(|(_, pods)| pods).sum();
        let usage = [(Name::from("gpu"), Amount::from_units(8) * count)].into_iter().collect();
        let node_assignment = NodeAssignment::Placed(nodes);
        let assignment = Assignment { count, usage, node_assignment, ..Assignment::default() };
        Admission { assignments: vec![assignment], ..Admission::default() }
    }

    fn slots(admission: &Admission) -> Vec<Name> {
        let NodeAssignment::Placed(nodes) = &admission.assignments[0].node_assignment else {
            return Vec::new();
        };
        nodes.iter().flat_map(|(node, pods)| std::iter::repeat_n(node.clone(), *pods as usize)).collect()
    }

    #[test]
    fn however_it_grows_and_shrinks_every_pod_keeps_its_slot_and_the_charge_is_exact() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut held = admission(vec![("0".into(), 2)]);
            for _ in 0..30 {
                let before = slots(&held);
                if random.bool() {
                    let extra = admission(vec![(random.u8(..3).to_string().into(), random.u32(1..4))]);
                    held = merged(&held, &extra);
                    assert_eq!(slots(&held), [before, slots(&extra)].concat(), "seed {seed}");
                } else {
                    let pods: Vec<_> = before.iter().filter(|_| random.bool()).collect();
                    let count = random.usize(pods.len()..=before.len());
                    shrink(&mut held.assignments[0], count as u32, pods.iter().copied());
                    let mut free = slots(&held);
                    assert_eq!(free.len(), count, "seed {seed}");
                    for pod in pods {
                        free.swap_remove(free.iter().position(|node| node == pod).expect("it has a slot"));
                    }
                }
                let (own, pods) = (&held.assignments[0], slots(&held).len() as u32);
                assert_eq!((own.count, own.usage.get("gpu")), (pods, Amount::from_units(8) * pods));
            }
        }
    }
}
