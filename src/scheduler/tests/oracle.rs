//! The rules of quota and room, worked out from scratch with none of the scheduler's code.

use std::sync::Arc;

use super::world::World;
use crate::model::*;

/// A queue or a cohort, with its figures for one resource of one flavor.
struct Branch {
    quota: Amount,
    used: Amount,
    /// What it keeps from its parent.
    kept: Amount,
    borrowing_limit: Option<Amount>,
}

/// What one question is about.
pub struct Ask<'a> {
    pub flavor: &'a str,
    pub resource: &'a str,
    /// Workloads that are taken to be gone.
    pub without: &'a [WorkloadId],
    /// A queue that is taken to use this much more.
    pub extra: (&'a str, Amount),
}

fn repel(one: &PodIdentity, other: &PodIdentity) -> bool {
    [(one, other), (other, one)].into_iter().any(|(owner, pod)| {
        let labels = pod.labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let mut by_node = owner.terms.iter().filter(|term| term.is_by_node()).flat_map(|term| &term.pods);
        by_node.any(|pods| pods.namespaces.contains(&pod.namespace) && pods.labels.matches(&labels))
    })
}

impl World {
    fn used_by(&self, queue: &str, ask: &Ask) -> Amount {
        let held = self.allocations.iter().filter(|(id, allocation)| {
            *allocation.admission.cluster_queue == *queue && !ask.without.contains(id)
        });
        let sets = held.flat_map(|(id, allocation)| {
            allocation.admission.assignments.iter().zip(&self.workloads[id].pod_sets)
        });
        let here = sets.filter(|(assignment, _)| {
            assignment.flavors.get(ask.resource).is_some_and(|f| **f == *ask.flavor)
        });
        let used: Amount = here
            .map(|(assignment, set)| set.shape.charge.get(ask.resource) * set.count.min(assignment.count))
            .sum();
        used + if ask.extra.0 == queue { ask.extra.1 } else { Amount::ZERO }
    }

    fn parent_of(&self, name: &str) -> Option<&Name> {
        let queue = self.queues.get(name).map(|queue| &queue.cohort);
        queue.or(self.cohorts.get(name).map(|cohort| &cohort.parent))?.as_ref()
    }

    fn branch(&self, name: &str, ask: &Ask) -> Branch {
        let groups = self
            .queues
            .get(name)
            .map(|queue| &queue.groups)
            .or(self.cohorts.get(name).map(|cohort| &cohort.groups));
        let flavors = groups
            .into_iter()
            .flatten()
            .flat_map(|group| &group.flavors)
            .filter(|f| *f.flavor == *ask.flavor);
        let own = flavors
            .flat_map(|f| &f.quotas)
            .find(|quota| *quota.resource == *ask.resource)
            .cloned()
            .unwrap_or_default();
        let (mut quota, mut used) = (own.nominal, self.used_by(name, ask));
        for child in self.queues.keys().chain(self.cohorts.keys()) {
            if self.parent_of(child).is_some_and(|parent| **parent == *name) {
                let child = self.branch(child, ask);
                quota += child.quota - child.kept;
                used += (child.used - child.kept).max(Amount::ZERO);
            }
        }
        let kept = own.lending_limit.map_or(Amount::ZERO, |limit| (quota - limit).max(Amount::ZERO));
        Branch { quota, used, kept, borrowing_limit: own.borrowing_limit }
    }

    /// Whether the limits hold at `name`, and above it as far as its usage reaches.
    pub fn within_limits(&self, name: &str, ask: &Ask) -> bool {
        let branch = self.branch(name, ask);
        let Some(parent) = self.parent_of(name) else { return branch.used <= branch.quota };
        branch.borrowing_limit.is_none_or(|limit| branch.used <= branch.quota + limit)
            && (branch.used <= branch.kept || self.within_limits(parent, ask))
    }

    /// What it `had` before may be of a flavor that its queue has lost since.
    pub fn assert_within_quota(&self, id: &WorkloadId, had: &[Assignment]) {
        let admission = &self.allocations[id].admission;
        let new = admission.assignments.iter().filter(|assignment| !had.contains(assignment));
        for (resource, flavor) in new.flat_map(|assignment| &assignment.flavors) {
            let ask = Ask { flavor, resource, without: &[], extra: ("", Amount::ZERO) };
            assert!(
                self.within_limits(&admission.cluster_queue, &ask),
                "{id:?} exceeds the quota of {resource}"
            );
        }
    }

    /// What is left on a node beside every pod and every slot that no pod fills.
    pub fn free_on(&self, node: &Node, resource: &str, without: &[WorkloadId]) -> Amount {
        let gone = |pod: &Occupant| pod.member_of.as_ref().is_some_and(|member| without.contains(&member.0));
        let pods = || self.pods.values().filter(|pod| pod.node == node.name && !gone(pod));
        let mut used: Amount = pods().map(|pod| pod.requests.get(resource)).sum();
        for id in self.allocations.keys().filter(|id| !without.contains(id)) {
            for (set, placement) in self.placements(id) {
                let slots: u32 = placement.iter().filter(|slot| slot.0 == node.name).map(|slot| slot.1).sum();
                let filled =
                    pods().filter(|pod| pod.member_of == Some((id.clone(), set.name.clone()))).count();
                used += set.shape.requests.get(resource) * slots.saturating_sub(filled as u32);
            }
        }
        node.allocatable.get(resource) - used
    }

    pub fn assert_within_nodes(&self, id: &WorkloadId) {
        let assignments = &self.allocations[id].admission.assignments;
        for (set, placement) in self.placements(id) {
            let assignment = assignments.iter().find(|assignment| assignment.pod_set == set.name).unwrap();
            assert_eq!(
                placement.iter().map(|slot| slot.1).sum::<u32>(),
                assignment.count,
                "{id:?} is half placed"
            );
            for node in placement.iter().map(|slot| &self.nodes[&slot.0]) {
                assert!(
                    assignment.flavors.values().all(|flavor| self.accepts(node, flavor)),
                    "{id:?} may not use {}",
                    node.name
                );
                for (resource, _) in set.shape.requests.iter() {
                    assert!(
                        self.free_on(node, resource, &[]) >= Amount::ZERO,
                        "{id:?} overbooks {resource} on {}",
                        node.name
                    );
                }
                let others = self.identities_on(&node.name);
                let repelled =
                    others.iter().filter(|other| set.identity.as_ref().is_some_and(|own| repel(own, other)));
                let itself = set.identity.as_ref().is_some_and(|own| repel(own, own));
                assert_eq!(repelled.count(), usize::from(itself), "{id:?} is repelled on {}", node.name);
                if let Level::Required(level) = &set.shape.topology.level {
                    assert_eq!(
                        node.labels[level], self.nodes[&placement[0].0].labels[level],
                        "{id:?} spans domains"
                    );
                }
            }
        }
    }

    /// For pods that join a gang, whose other nodes may have changed since it was placed.
    pub fn assert_room_on(&self, id: &WorkloadId, nodes: &[Option<Name>]) {
        let (set, assignment) =
            (&self.workloads[id].pod_sets[0], &self.allocations[id].admission.assignments[0]);
        for node in nodes.iter().flatten().map(|name| &self.nodes[name]) {
            let is_free = |(resource, _): (&Name, _)| self.free_on(node, resource, &[]) >= Amount::ZERO;
            let accepts = assignment.flavors.values().all(|flavor| self.accepts(node, flavor));
            assert!(
                accepts && set.shape.requests.iter().all(is_free),
                "{id:?} may not grow onto {}",
                node.name
            );
            if let Some(own) = &set.identity {
                let repelled =
                    self.identities_on(&node.name).iter().filter(|other| repel(own, other)).count();
                assert_eq!(repelled, usize::from(repel(own, own)), "{id:?} is repelled on {}", node.name);
            }
        }
    }

    /// Of every slot on a node, and every pod that is in none.
    fn identities_on(&self, node: &Name) -> Vec<Arc<PodIdentity>> {
        let strangers = self.pods.values().filter(|pod| pod.node == *node && pod.member_of.is_none());
        let mut all: Vec<_> = strangers.filter_map(|pod| pod.identity.clone()).collect();
        for (set, placement) in self.allocations.keys().flat_map(|id| self.placements(id)) {
            let slots = placement.iter().filter(|slot| slot.0 == *node).flat_map(|slot| 0..slot.1);
            all.extend(slots.filter_map(|_| set.identity.clone()));
        }
        all
    }

    fn accepts(&self, node: &Node, flavor: &str) -> bool {
        node.open && Selector::exactly(&self.flavors[flavor].node_labels).matches(&node.labels)
    }

    /// Whether a gang of one pod set and no topology request has quota and room in a flavor.
    pub fn would_fit(&self, workload: &Workload, flavor: &str, without: &[WorkloadId]) -> bool {
        let (queue, set) = (&*workload.queue.namespace, &workload.pod_sets[0]);
        let has_quota = set.shape.charge.iter().all(|(resource, each)| {
            self.within_limits(queue, &Ask { flavor, resource, without, extra: (queue, each * set.count) })
        });
        let slots = self.nodes.values().filter(|node| self.accepts(node, flavor)).map(|node| {
            let each = set.shape.requests.iter().map(|(resource, each)| {
                self.free_on(node, resource, without).millis().max(0) / each.millis()
            });
            each.min().unwrap_or(0)
        });
        has_quota && slots.sum::<i128>() >= set.count.into()
    }
}
