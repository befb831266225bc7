//! A cluster around the scheduler. It keeps its own record of what it said and heard, and audits the
//! scheduler after every step.

use std::collections::BTreeMap;

use super::build::*;
use crate::model::*;
use crate::scheduler::Scheduler;

pub struct World {
    pub scheduler: Scheduler,
    pub settings: Settings,
    pub now: Time,
    pub nodes: BTreeMap<Name, Node>,
    pub pods: BTreeMap<Name, Occupant>,
    pub queues: BTreeMap<Name, ClusterQueue>,
    pub cohorts: BTreeMap<Name, Cohort>,
    pub flavors: BTreeMap<Name, Flavor>,
    pub workloads: BTreeMap<WorkloadId, Workload>,
    pub allocations: BTreeMap<WorkloadId, Allocation>,
    /// Events of the kinds that have no map here.
    others: Vec<Event>,
    pub heard: Vec<Decision>,
    arrivals: u64,
}

impl World {
    /// Nodes `n0`, `n1` and so on with these GPUs, and one flavor for all of them.
    pub fn new(gpus: &[i64]) -> Self {
        Self::with(Settings::default(), gpus)
    }

    pub fn with(settings: Settings, gpus: &[i64]) -> Self {
        let (nodes, pods, queues, cohorts, flavors, workloads, allocations, others, heard) =
            Default::default();
        let (scheduler, now) = (Scheduler::new(settings.clone()), Time::UNIX_EPOCH + Span::days(1));
        let mut world = Self {
            scheduler,
            settings,
            now,
            nodes,
            pods,
            queues,
            cohorts,
            flavors,
            workloads,
            allocations,
            others,
            heard,
            arrivals: 0,
        };
        world.note(Event::Flavor(Flavor { name: "any".into(), ..Flavor::default() }));
        gpus.iter()
            .enumerate()
            .for_each(|(at, gpus)| world.note(Event::Node(node(&format!("n{at}"), *gpus))));
        world
    }

    /// Adds a ClusterQueue, and a LocalQueue in a namespace of the same name.
    pub fn team(mut self, queue: ClusterQueue) -> Self {
        self.note(Event::LocalQueue(local(&queue.name, &queue.name)));
        self.tell(Event::ClusterQueue(queue));
        self
    }

    /// Applies an event, and leaves the deciding for later.
    pub fn note(&mut self, event: Event) {
        self.scheduler.apply(event.clone(), self.now);
        match event {
            Event::Node(node) => drop(self.nodes.insert(node.name.clone(), node)),
            Event::NodeGone(name) => drop(self.nodes.remove(&name)),
            Event::Occupant(pod) => drop(self.pods.insert(pod.uid.clone(), pod)),
            Event::OccupantGone(uid) => drop(self.pods.remove(&uid)),
            Event::ClusterQueue(queue) => drop(self.queues.insert(queue.name.clone(), queue)),
            Event::ClusterQueueGone(name) => drop(self.queues.remove(&name)),
            Event::Cohort(cohort) => drop(self.cohorts.insert(cohort.name.clone(), cohort)),
            Event::Flavor(flavor) => drop(self.flavors.insert(flavor.name.clone(), flavor)),
            Event::Workload(workload) => drop(self.workloads.insert(workload.id.clone(), workload)),
            Event::Holds(id, allocation) => drop(self.allocations.insert(id, allocation)),
            Event::Released(id) => drop(self.allocations.remove(&id)),
            Event::WorkloadGone(id) => drop((self.allocations.remove(&id), self.workloads.remove(&id))),
            other => self.others.push(other),
        }
    }

    pub fn tell(&mut self, event: Event) {
        self.note(event);
        self.settle();
    }

    /// Runs passes until there is nothing to do. Every admission is checked against the oracle.
    pub fn settle(&mut self) -> Vec<Decision> {
        let from = self.heard.len();
        for passes in 0.. {
            assert!(passes < 100, "the scheduler does not come to rest");
            let first = self.heard.len();
            self.scheduler.pass(self.now).into_iter().for_each(|decision| self.obey(decision));
            self.assert_nobody_is_started_to_be_stopped(first);
            if !self.scheduler.is_busy() {
                break;
            }
        }
        assert_eq!(self.scheduler.audit(), Ok(()));
        for id in self.workloads.keys() {
            assert_eq!(self.scheduler.allocation(id).as_ref(), self.allocations.get(id));
        }
        self.heard[from..].to_vec()
    }

    fn assert_nobody_is_started_to_be_stopped(&self, from: usize) {
        for decision in &self.heard[from..] {
            if let Decision::Admit { workload, .. } = decision {
                assert!(!self.is_draining(workload), "{workload:?} is admitted and evicted in one pass");
            }
        }
    }

    fn obey(&mut self, decision: Decision) {
        self.heard.push(decision.clone());
        match decision {
            Decision::Admit { workload, admission, checks, .. } => {
                let stage = Stage::first(&admission, &checks, self.now);
                let earlier = self.allocations.insert(
                    workload.clone(),
                    Allocation { admission, since: self.now, stage, leaving: Vec::new() },
                );
                assert_eq!(earlier, None, "{workload:?} is admitted twice");
                self.assert_within_quota(&workload, &[]);
                self.assert_within_nodes(&workload);
            }
            Decision::Place { workload, admission } => {
                let allocation = self.allocations.get_mut(&workload).unwrap();
                (allocation.admission, allocation.stage) = (admission, Stage::Admitted(self.now));
                self.assert_within_nodes(&workload);
            }
            Decision::Grow { workload, admission } => {
                let before =
                    std::mem::replace(&mut self.allocations.get_mut(&workload).unwrap().admission, admission);
                let after = &self.allocations[&workload].admission.assignments[0];
                assert!(
                    after.pod_nodes().starts_with(&before.assignments[0].pod_nodes()),
                    "{workload:?} has moved"
                );
                assert!(
                    after.count <= self.workloads[&workload].pod_sets[0].count,
                    "{workload:?} is too large"
                );
                self.assert_within_quota(&workload, &before.assignments);
                self.assert_room_on(&workload, &after.pod_nodes()[before.assignments[0].count as usize..]);
            }
            Decision::Shrink { workload, pods, .. } => {
                let (until, least) =
                    (self.end_of_notice(&workload), self.workloads[&workload].pod_sets[0].min_count);
                let Allocation { admission, leaving, .. } = self.allocations.get_mut(&workload).unwrap();
                leaving.extend(pods.into_iter().map(|node| Leaving { node, until }));
                let left = admission.assignments[0].count - leaving.len() as u32;
                assert!(left >= least.unwrap(), "{workload:?} is too small");
            }
            Decision::Evict { workload, .. } => {
                assert!(!self.is_draining(&workload), "{workload:?} is evicted twice");
                let stage = Stage::Draining(self.end_of_notice(&workload));
                self.allocations.get_mut(&workload).unwrap().stage = stage;
            }
            _ => {}
        }
    }

    fn end_of_notice(&self, id: &WorkloadId) -> Time {
        let (Allocation { admission, stage, .. }, workload) = (&self.allocations[id], &self.workloads[id]);
        let (Stage::Admitted(at), Some(asked)) = (*stage, workload.checkpoints.notice) else {
            return self.now;
        };
        let most = self.queues.get(&admission.cluster_queue).and_then(|queue| queue.max_notice);
        let end = self.now + asked.min(most.unwrap_or(seconds(300)));
        workload.time_limit.map_or(end, |limit| end.min(at + limit)).max(self.now)
    }

    /// Moves the clock, stopping wherever the scheduler asks to be woken.
    pub fn wait(&mut self, span: i64) {
        let end = self.now + seconds(span);
        while let Some(wake) = self.scheduler.next_wake().filter(|wake| *wake <= end) {
            self.now = self.now.max(wake);
            self.settle();
        }
        self.now = end;
    }

    pub fn stamp(&mut self, workload: Workload) -> Workload {
        self.arrivals += 1;
        Workload { queued_at: self.now, arrival: self.arrivals, ..workload }
    }

    pub fn submit(&mut self, workload: Workload) {
        let workload = self.stamp(workload);
        self.tell(Event::Workload(workload));
    }

    /// Submits a job that must be admitted at once, and starts its pods.
    pub fn run(&mut self, workload: Workload) {
        let id = workload.id.clone();
        self.submit(workload);
        assert!(self.allocations.contains_key(&id), "{id:?} waits: {:?}", self.scheduler.blocker(&id));
        self.start_pods(&id);
        self.wait(1);
        self.settle();
    }

    pub fn start_pods(&mut self, id: &WorkloadId) {
        for (set, placement) in self.placements(id) {
            let nodes = placement.iter().flat_map(|(node, pods)| std::iter::repeat_n(node, *pods as usize));
            for (rank, node) in nodes.enumerate().take(set.count as usize) {
                self.note(Event::Occupant(Occupant {
                    uid: format!("{}-{}-{rank}", id.0, set.name).into(),
                    node: node.clone(),
                    requests: set.shape.requests.clone(),
                    host_ports: set.shape.host_ports.clone(),
                    member_of: Some((id.clone(), set.name.clone())),
                    identity: set.identity.clone(),
                    spare: None,
                }));
            }
        }
    }

    pub fn stop_pods(&mut self, id: &WorkloadId) {
        let own =
            self.pods.values().filter(|pod| pod.member_of.as_ref().is_some_and(|member| member.0 == *id));
        let uids: Vec<_> = own.map(|pod| pod.uid.clone()).collect();
        uids.into_iter().for_each(|uid| self.note(Event::OccupantGone(uid)));
    }

    pub fn finish(&mut self, name: &str) {
        self.stop_pods(&id(name));
        self.tell(Event::WorkloadGone(id(name)));
    }

    /// The pods of all evicted workloads go, and the workloads wait again. Returns how many.
    pub fn let_victims_go(&mut self) -> usize {
        let victims: Vec<_> = self.allocations.keys().filter(|id| self.is_draining(id)).cloned().collect();
        for victim in &victims {
            self.stop_pods(victim);
            self.note(Event::Released(victim.clone()));
        }
        self.settle();
        victims.len()
    }

    /// A new scheduler that is told the present state, in a random order.
    pub fn rebuilt(&self, random: &mut fastrand::Rng) -> Scheduler {
        let mut stories: Vec<Vec<Event>> = vec![self.others.clone()];
        stories.extend(self.nodes.values().map(|node| vec![Event::Node(node.clone())]));
        stories.extend(self.pods.values().map(|pod| vec![Event::Occupant(pod.clone())]));
        stories.extend(self.queues.values().map(|queue| vec![Event::ClusterQueue(queue.clone())]));
        stories.extend(self.cohorts.values().map(|cohort| vec![Event::Cohort(cohort.clone())]));
        stories.extend(self.flavors.values().map(|flavor| vec![Event::Flavor(flavor.clone())]));
        stories.extend(self.workloads.iter().map(|(id, workload)| {
            let holds =
                self.allocations.get(id).map(|allocation| Event::Holds(id.clone(), allocation.clone()));
            [Event::Workload(workload.clone())].into_iter().chain(holds).collect()
        }));
        random.shuffle(&mut stories);
        let mut scheduler = Scheduler::new(self.settings.clone());
        stories.into_iter().flatten().for_each(|event| scheduler.apply(event, self.now));
        scheduler
    }

    pub fn placements(&self, id: &WorkloadId) -> Vec<(PodSet, Placement)> {
        let assignments =
            self.allocations.get(id).into_iter().flat_map(|allocation| &allocation.admission.assignments);
        let placed = assignments.zip(&self.workloads[id].pod_sets).filter_map(|(assignment, set)| {
            match &assignment.node_assignment {
                NodeAssignment::Placed(placement) => Some((set.clone(), placement.clone())),
                _ => None,
            }
        });
        placed.collect()
    }

    /// The node of each pod, in rank order.
    pub fn nodes_of(&self, name: &str) -> String {
        let slots = self.placements(&id(name)).into_iter().flat_map(|(_, placement)| placement);
        slots.flat_map(|(node, pods)| std::iter::repeat_n(node, pods as usize)).collect::<Vec<_>>().join(" ")
    }

    pub fn is_draining(&self, id: &WorkloadId) -> bool {
        self.allocations.get(id).is_some_and(|allocation| matches!(allocation.stage, Stage::Draining(_)))
    }

    /// The admitted workloads that are not draining, by name.
    pub fn running(&self) -> String {
        let running =
            self.allocations.iter().filter(|(_, allocation)| matches!(allocation.stage, Stage::Admitted(_)));
        running.map(|(id, _)| &*id.0).collect::<Vec<_>>().join(" ")
    }

    pub fn evictions(&self) -> Vec<(&str, PreemptionReason)> {
        let evictions = self.heard.iter().filter_map(|decision| match decision {
            Decision::Evict { workload, why: Eviction::Preempted { reason, .. } } => {
                Some((&*workload.0, *reason))
            }
            _ => None,
        });
        evictions.collect()
    }

    /// The last blocker that a workload was told of.
    pub fn told(&self, name: &str) -> Option<&Blocker> {
        self.heard.iter().rev().find_map(|decision| match decision {
            Decision::Wait { workload, blocker } if *workload.0 == *name => Some(blocker),
            _ => None,
        })
    }

    pub fn cause(&self, name: &str) -> Cause {
        self.told(name).unwrap_or_else(|| panic!("{name} was told nothing")).cause()
    }

    pub fn why(&mut self, name: &str) -> String {
        self.scheduler.blocker(&id(name)).unwrap_or_else(|| panic!("{name} has no blocker")).to_string()
    }

    /// The last estimate that a workload was given, in seconds from now.
    pub fn estimate(&self, name: &str) -> Option<i64> {
        let last = self.heard.iter().rev().find_map(|decision| match decision {
            Decision::Estimate { workload, start } if *workload.0 == *name => Some(*start),
            _ => None,
        });
        last.flatten().map(|start| (start - self.now).num_seconds())
    }
}
