//! Slots for workloads that hold quota already: after admission checks, and when a placement breaks.

use std::collections::BTreeMap;

use super::Scheduler;
use super::choice::Choice;
use super::placement::{Draft, Placer, Run};
use super::pools::Filter;
use super::table::{JobId, NodeId};
use super::view::{Change, Stay, Tense, View};
use crate::model::{
    Admission, Blocker, Cause, Decision, Holding, Kept, Labels, Name, NodeAssignment, NodeSlots, Placement,
    PodSetSlots, Stage, Time, WorkloadId, after,
};

/// A pod set's ranks in order: runs that stay on their node, and runs that need a new one.
type Ranks = Vec<(Option<NodeId>, u32)>;

impl Scheduler {
    /// The nodes of its placement that are gone, or cannot take the pods that have yet to come.
    pub fn broken_nodes(&self, id: &WorkloadId) -> Vec<Name> {
        let Some(job) = self.jobs.find(id).filter(|&job| self.jobs[job].held.is_some()) else {
            return Vec::new();
        };
        let broken = self.nodes_of(job).into_iter().filter(|&node| self.is_broken(job, node));
        let mut names: Vec<_> = broken.map(|node| self.room.node_infos.key(node).clone()).collect();
        names.sort_unstable();
        names
    }

    pub fn labels_of(&self, node: &Name) -> Option<&Labels> {
        Some(&self.room.node_infos[self.room.node_infos.find(node)?].spec.as_ref()?.labels)
    }

    /// The slots that it has now. No other record of them may be kept.
    pub fn slots(&self, id: &WorkloadId) -> Vec<PodSetSlots> {
        let Some((job, held)) = self.jobs.find(id).and_then(|job| Some((job, self.jobs[job].held.as_ref()?)))
        else {
            return Vec::new();
        };
        let sets = held.holding.admission.assignments.iter().map(|assignment| {
            // A placement may name a node more than once.
            let mut dealt = BTreeMap::<NodeId, u32>::new();
            let run = |(name, ranks): &(Name, u32)| {
                let node = self.room.node_infos.find(name);
                let slots = node.map_or(0, |node| {
                    let dealt = dealt.entry(node).or_default();
                    let kept = self.room.placed(held.usage_id, &assignment.pod_set, node).1;
                    let slots = (kept - *dealt).min(*ranks);
                    *dealt += slots;
                    slots
                });
                let broken = node.is_none_or(|node| self.is_broken(job, node));
                NodeSlots { node: name.clone(), ranks: *ranks, slots, broken }
            };
            let nodes = match &assignment.node_assignment {
                NodeAssignment::QuotaOnly => None,
                NodeAssignment::Delayed => Some(Vec::new()),
                NodeAssignment::Placed(placement) => Some(placement.iter().map(run).collect()),
            };
            PodSetSlots {
                pod_set: assignment.pod_set.clone(),
                count: self.jobs[job].needs(assignment).1,
                nodes,
            }
        });
        sets.collect()
    }

    fn is_broken(&self, id: JobId, node: NodeId) -> bool {
        let (job, node_info) = (&self.jobs[id], &self.room.node_infos[node]);
        let Some(held) = &job.held else { return false };
        let mut own = node_info
            .set_usages
            .iter()
            .enumerate()
            .filter(|(_, t)| t.usage_id() == Some(held.usage_id) && t.slots > 0);
        own.any(|(at, set_usage)| {
            let Some(spec) = &node_info.spec else { return true };
            let refused = || {
                let assignments = &held.holding.admission.assignments;
                let assignment = assignments
                    .iter()
                    .find(|a| Some(&a.pod_set) == set_usage.member.as_ref().map(|m| &m.1))?;
                let shape = &job.gang.sets[job.needs(assignment).0?].shape;
                Some(!Filter::new(shape, &self.config.flavors_of(assignment.flavors.values())).accepts(spec))
            };
            set_usage.unfilled() > 0
                && (!node_info.open || node_info.crowded_out().contains(&at) || refused() == Some(true))
        })
    }

    pub(super) fn find_broken_slots(&mut self) {
        let mut nodes = std::mem::take(&mut self.room.disturbed);
        nodes.sort_unstable();
        nodes.dedup();
        let mut newly = Vec::new();
        for node in nodes {
            for usage_id in
                self.room.node_infos[node].set_usages.iter().filter_map(|set_usage| set_usage.usage_id())
            {
                let Some(job) = self.jobs.find(self.room.workload_usages.key(usage_id)) else { continue };
                let broken = self.is_broken(job, node);
                match self.jobs[job].held.as_mut().filter(|held| !held.is_draining()) {
                    Some(held) if broken => newly.extend(held.broken.insert(node).then_some(job)),
                    Some(held) => held.broken.retain(|other| *other != node),
                    None => {}
                }
            }
        }
        newly.sort_unstable();
        newly.dedup();
        let workloads = newly.into_iter().map(|job| self.jobs.key(job).clone());
        self.decisions.extend(workloads.map(|workload| Decision::Broken { workload }));
    }

    /// Moves a workload to a new placement with the same flavors and quota, and ledgers it.
    ///
    /// Its own pods take no room in the search. `kept` slots stay, and as many others as can.
    pub fn replace(
        &mut self,
        id: &WorkloadId,
        kept: &[Kept],
        shun: &[Name],
        now: Time,
    ) -> Result<Admission, Blocker> {
        self.now = now;
        self.refresh();
        let job = self.jobs.find(id).ok_or_else(holds_nothing)?;
        let holding = self.holding(id).ok_or_else(holds_nothing)?;
        let admission = self.place_again(job, kept, shun)?;
        self.set_holding(job, Holding { admission: admission.clone(), ..holding });
        Ok(admission)
    }

    pub(super) fn place_delayed(&mut self) {
        for job in self.holders.placing.iter().map(|turn| turn.job).collect::<Vec<_>>() {
            let Some(since) = self.jobs[job].held.as_ref().map(|held| held.holding.since) else { continue };
            match self.place_again(job, &[], &[]) {
                Ok(admission) => {
                    self.set_holding(
                        job,
                        Holding { admission: admission.clone(), since, stage: Stage::Admitted(self.now) },
                    );
                    self.decisions.push(Decision::Place { workload: self.jobs.key(job).clone(), admission });
                }
                Err(blocker) => self.tell(job, &blocker, false),
            }
        }
    }

    pub(super) fn place_again(
        &mut self,
        id: JobId,
        kept: &[Kept],
        shun: &[Name],
    ) -> Result<Admission, Blocker> {
        let job = &self.jobs[id];
        let held = job.held.as_ref().ok_or_else(holds_nothing)?;
        let (usage_id, mut admission) = (held.usage_id, held.holding.admission.clone());
        let positions: Vec<_> = job
            .names
            .iter()
            .map(|name| admission.assignments.iter().position(|a| a.pod_set == *name))
            .collect();
        let assignments = || positions.iter().map(|at| at.map(|at| &admission.assignments[at]));
        let counts =
            assignments().map(|assignment| assignment.map_or(0, |assignment| job.needs(assignment).1));
        let gang = self.gangs.resized(&job.gang, counts, &mut self.units);
        let flavors =
            assignments().map(|assignment| assignment.map(|a| a.flavors.clone()).unwrap_or_default());
        let node_assignments: Vec<_> =
            assignments().map(|assignment| assignment.map(|a| a.node_assignment.clone())).collect();
        let placed = |set: usize| {
            Some(
                node_assignments[set]
                    .as_ref()
                    .is_some_and(|node_assignment| *node_assignment != NodeAssignment::QuotaOnly),
            )
        };
        let choice = self.choose(&gang, flavors.collect(), placed).map_err(|why| {
            let flavor = admission.assignments.iter().flat_map(|a| a.flavors.values()).next();
            Blocker::FlavorUnfit { flavor: flavor.cloned().unwrap_or_default(), why }
        })?;
        let old = node_assignments.into_iter().map(|node_assignment| match node_assignment {
            Some(NodeAssignment::Placed(placement)) => placement,
            _ => Placement::new(),
        });
        let old: Vec<_> = old.collect();
        self.room.count_workload(usage_id, Change::Remove);
        let found = Move { scheduler: self, job: id, choice: &choice, old: &old, kept, shun }.search();
        self.room.count_workload(usage_id, Change::Add);
        for (set, placement) in found? {
            positions[set].into_iter().for_each(|at| {
                admission.assignments[at].node_assignment = NodeAssignment::Placed(placement.clone())
            });
        }
        Ok(admission)
    }
}

fn holds_nothing() -> Blocker {
    let (message, advice) = ("It holds no quota.".into(), "Wait for it to be admitted again.".into());
    Blocker::Outside { cause: Cause::Evicted, message, advice }
}

/// The search for a new placement, with the workload out of the ledgers.
struct Move<'a> {
    scheduler: &'a Scheduler,
    job: JobId,
    choice: &'a Choice,
    /// By pod set.
    old: &'a [Placement],
    kept: &'a [Kept],
    shun: &'a [Name],
}

impl Move<'_> {
    fn search(&self) -> Result<Vec<(usize, Placement)>, Blocker> {
        let Self { scheduler, choice, .. } = *self;
        let (job, node_infos) = (&scheduler.jobs[self.job], &scheduler.room.node_infos);
        let end = match job.held.as_ref().map(|held| (held.holding.stage, held.outlook.until)) {
            Some((Stage::Admitted(_), until)) => until,
            _ => job.span.map_or(Time::MAX_UTC, |span| after(scheduler.now, span)),
        };
        let stay = if job.preemptible { Stay::Filler(scheduler.now) } else { Stay::Until(end) };
        let avoided = |node| job.avoid.contains(node_infos.key(node));
        let had = |node| self.old.iter().flatten().any(|slot| slot.0 == *node_infos.key(node));
        // It may stay on its own nodes even if they have been reserved since.
        for (stay, lingering) in [(stay, true), (Stay::Exempt, true), (stay, false), (Stay::Exempt, false)] {
            let reserved = |node| stay == Stay::Exempt && !node_infos[node].bookings.is_empty() && !had(node);
            let shun = |node| self.shun.contains(node_infos.key(node)) || reserved(node);
            let plain =
                Placer::new(&scheduler.room, &scheduler.pools, &choice.parts, View::new(Tense::Both, stay));
            let avoid = if job.avoid.is_empty() { None } else { Some(&avoided as _) };
            if let Some(found) = self.attempt(&Placer { shun: &shun, avoid, ..plain }, lingering) {
                return Ok(found);
            }
        }
        let lack = scheduler.no_node_for(choice).or_else(|| scheduler.unplaced(&choice.parts, false));
        Err(lack.unwrap_or_else(|| match self.kept.is_empty() && self.shun.is_empty() {
            true => Blocker::Reserved,
            false => Blocker::Outside {
                cause: Cause::Capacity,
                message: "The other nodes have no room for the pods that must move.".into(),
                advice: "Wait for running jobs to end.".into(),
            },
        }))
    }

    /// With `lingering`, slots that are still good stay where they are, as kept ones always do.
    fn attempt(&self, placer: &Placer, lingering: bool) -> Option<Vec<(usize, Placement)>> {
        let mut draft = placer.draft();
        let sets = || {
            self.choice
                .parts
                .iter()
                .enumerate()
                .flat_map(|(at, part)| part.sets.iter().map(move |set| (at, *set)))
        };
        let mut ranks: Vec<_> =
            sets().map(|(part, (set, count))| self.keep(&mut draft, part, set, count)).collect();
        if lingering {
            draft.avoiding = true;
            sets()
                .zip(&mut ranks)
                .for_each(|((part, (set, _)), ranks)| self.linger(placer, &mut draft, part, set, ranks));
            draft.avoiding = false;
        }
        let slots = placer.complete(&draft)?;
        let fresh = |(run, old): (&Run, &Run)| run[old.len()..].iter().rev().copied().collect();
        let mut fresh: Vec<Run> = slots.iter().zip(&draft.slots).map(fresh).collect();
        let placements = sets().zip(ranks).map(|((part, (set, _)), ranks)| {
            let mut placement = Placement::new();
            for (node, count) in ranks {
                match node {
                    Some(node) => self.scheduler.deal(&mut vec![(node, count)], count, &mut placement),
                    None => self.scheduler.deal(&mut fresh[part], count, &mut placement),
                }
            }
            let run =
                placement.iter().filter_map(|(node, pods)| Some((placer.room.node_infos.find(node)?, *pods)));
            placer.keeps_slices(&self.choice.parts[part].demand, &run.collect()).then_some((set, placement))
        });
        placements.collect()
    }

    /// Places the kept slots of a pod set at the ranks that they had.
    fn keep(&self, draft: &mut Draft, part: usize, set: usize, count: u32) -> Ranks {
        let (name, from) = (&self.scheduler.jobs[self.job].names[set], draft.slots[part].len());
        let mut kept = BTreeMap::<&Name, u32>::new();
        for slots in self.kept.iter().filter(|slots| slots.pod_set == *name) {
            kept.entry(&slots.node)
                .and_modify(|sum| *sum = sum.saturating_add(slots.count))
                .or_insert(slots.count);
        }
        let mut left = count;
        let mut stays = |node: &Name, pods: u32| {
            let id = self.scheduler.room.node_infos.find(node)?;
            let slots = kept.get_mut(node)?;
            let staying = pods.min(*slots).min(left);
            (*slots, left) = (*slots - staying, left - staying);
            (staying > 0).then_some((id, staying)).inspect(|_| draft.assign(part, id, staying))
        };
        let staying: Vec<_> = self.old[set].iter().map(|(node, pods)| stays(node, *pods)).collect();
        let mut ranks = Ranks::new();
        for (stay, (_, pods)) in staying.into_iter().zip(&self.old[set]) {
            let moving = (pods - stay.map_or(0, |stay| stay.1)).min(left);
            left -= moving;
            ranks.extend([stay.map_or((None, 0), |(node, pods)| (Some(node), pods)), (None, moving)]);
        }
        ranks.push((None, left));
        draft.commit(part, from);
        ranks
    }

    fn linger(&self, placer: &Placer, draft: &mut Draft, part: usize, set: usize, ranks: &mut Ranks) {
        // `keep` made two entries for each old slot, and the second is the one that would move.
        for ((node, _), moving) in self.old[set].iter().zip(ranks.iter_mut().skip(1).step_by(2)) {
            let Some(node) = placer.room.node_infos.find(node) else { continue };
            if moving.1 > 0 && placer.capacity(draft, part, node) >= moving.1 {
                moving.0 = Some(node);
                draft.assign(part, node, moving.1);
                draft.commit(part, draft.slots[part].len() - 1);
            }
        }
    }
}
