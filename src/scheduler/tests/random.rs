//! Random clusters, and random things that happen to them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::build::*;
use super::world::World;
use crate::model::*;

/// Which features a random cluster uses.
#[derive(Clone, Copy, Default)]
pub struct Mix {
    pub preemption: bool,
    pub reservations: bool,
    /// Mixed pod sets, topology requests, anti-affinity, partial admission, strict queues and admission checks.
    pub trimmings: bool,
    pub elastic: bool,
}

pub struct Chaos {
    pub world: World,
    pub random: Rng,
    /// Its jobs have submitters.
    pub has_users: bool,
    mix: Mix,
    made: u32,
}

/// Runs a property on the usual seeds, or the range in `MUSTER_SEEDS`, and names those that fail.
pub fn for_seeds(usual: impl IntoIterator<Item = u64>, property: impl Fn(u64)) {
    let seeds: Vec<u64> = match std::env::var("MUSTER_SEEDS") {
        Ok(range) => {
            let (from, to) = range.split_once("..").expect("MUSTER_SEEDS is a range, such as 0..5000");
            (from.parse().unwrap()..to.parse().unwrap()).collect()
        }
        Err(_) => usual.into_iter().collect(),
    };
    let fails = |seed: &u64| catch_unwind(AssertUnwindSafe(|| property(*seed))).is_err();
    let failed: Vec<_> = seeds.into_iter().filter(fails).take(10).collect();
    assert!(failed.is_empty(), "failed with seeds {failed:?}");
}

impl Chaos {
    pub fn new(seed: u64, mix: Mix) -> Self {
        let mut random = Rng::with_seed(seed);
        let strategies = vec![FairStrategy::LessThanOrEqualToFinalShare, FairStrategy::LessThanInitialShare];
        let settings =
            Settings { fair_sharing: (random.u8(..3) == 0).then_some(strategies), ..Settings::default() };
        let mut chaos = Self { world: World::with(settings, &[]), random, has_users: false, mix, made: 0 };
        chaos.world.note(Event::Topology(Topology {
            name: "racks".into(),
            levels: vec![RACK.into(), HOSTNAME.into()],
        }));
        chaos.world.note(Event::Check("budget".into(), true));
        for (name, node_labels) in [("any", labels(&[])), ("new", labels(&[("age", "new")]))] {
            let topology = Some("racks".into());
            chaos.world.note(Event::Flavor(Flavor {
                name: name.into(),
                node_labels,
                topology,
                ..Flavor::default()
            }));
        }
        (0..chaos.random.usize(2..8)).for_each(|at| chaos.set_node(at, true));
        (0..3).for_each(|at| chaos.set_cohort(at));
        for at in 0..chaos.random.usize(1..5) {
            chaos.world.note(Event::LocalQueue(local(&format!("q{at}"), &format!("q{at}"))));
            chaos.set_queue(at);
        }
        chaos.world.settle();
        chaos
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.random.usize(..options.len())].clone()
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.random.u8(..odds) == 0
    }

    fn set_node(&mut self, at: usize, open: bool) {
        let labels = labels(&[(RACK, ["a", "b"][at % 2]), ("age", self.pick(&["old", "new"]))]);
        let gpus = self.pick(&[4, 8, 8]);
        self.world.note(Event::Node(Node { labels, open, ..node(&format!("n{at}"), gpus) }));
    }

    fn quotas(&mut self, flavors: &[&str], most: i64, has_parent: bool) -> Vec<ResourceGroup> {
        let mut groups =
            groups(&flavors.iter().map(|flavor| (*flavor, self.random.i64(0..=most))).collect::<Vec<_>>());
        for flavor in groups[0].flavors.iter_mut().filter(|_| has_parent) {
            flavor.quotas[0].borrowing_limit = self.one_in(4).then(|| units(self.random.i64(0..12)));
            flavor.quotas[0].lending_limit = self.one_in(4).then(|| units(self.random.i64(0..8)));
        }
        groups
    }

    fn set_cohort(&mut self, at: usize) {
        let parent = (at > 0 && !self.one_in(4)).then(|| format!("c{}", self.random.usize(..at)));
        let groups = if self.one_in(2) { self.quotas(&["any"], 8, parent.is_some()) } else { Vec::new() };
        self.world.note(Event::Cohort(Cohort { groups, ..cohort(&format!("c{at}"), parent.as_deref()) }));
    }

    fn set_queue(&mut self, at: usize) {
        use Victims::*;
        let mut queue = queue(&format!("q{at}"), 0);
        queue.cohort = (!self.one_in(6)).then(|| format!("c{}", self.random.usize(..3)).into());
        let flavors = self.pick(&[&["any"][..], &["any"], &["new", "any"]]);
        queue.groups = self.quotas(flavors, 20, queue.cohort.is_some());
        queue.weight = Some(units(self.random.i64(1..3)));
        queue.fungibility = Fungibility {
            try_next_before_borrowing: self.one_in(3),
            preempt_before_trying_next: self.one_in(3),
            prefer_preemption: self.one_in(3),
        };
        if self.mix.preemption {
            queue.preemption = Preemption {
                within_queue: self.pick(&[Never, LowerPriority, LowerPriority, LowerOrNewerEqualPriority]),
                reclaim: self.pick(&[Never, LowerPriority, Any, Any]),
                while_borrowing: self.pick(&[Never, Never, LowerPriority]),
                max_victim_priority: self.pick(&[None, Some(0)]),
            };
            queue.min_runtime = self.one_in(6).then(|| seconds(20));
        }
        if self.mix.reservations && (at == 0 || self.random.bool()) {
            queue.reserve_after = Some(seconds(self.pick(&[0, 0, 15])));
        }
        if self.mix.trimmings {
            queue.strategy = if self.one_in(4) { Strategy::StrictFifo } else { Strategy::BestEffortFifo };
            queue
                .checks
                .extend(self.one_in(8).then(|| CheckRule { check: "budget".into(), on_flavors: vec![] }));
        }
        self.world.note(Event::ClusterQueue(queue));
    }

    pub fn job(&mut self) -> Workload {
        self.made += 1;
        let name = format!("q{}/j{}", self.random.usize(..self.world.queues.len()), self.made);
        let (pods, gpus, cpus) =
            (self.pick(&[1, 1, 1, 2, 3]), self.pick(&[0, 1, 2, 2, 4, 8]), self.pick(&[1, 1, 24]));
        let mut job = Workload { pod_sets: vec![pod_set("main", pods, gpus, cpus)], ..job(&name, 0, 0) };
        job.priority = self.random.i32(0..3);
        if self.has_users {
            job.user = self.pick(&["ada", "bob", "eve"]).into();
        }
        if self.mix.reservations {
            job.time_limit = (!self.one_in(5)).then(|| seconds(self.random.i64(5..200)));
            job.preemptible = self.one_in(8);
        }
        if self.mix.trimmings {
            job.checkpoints = Checkpoints {
                notice: self.made.is_multiple_of(3).then(|| seconds(25)),
                interval: self.made.is_multiple_of(4).then(|| seconds(10)),
            };
            let app = ["red", "blue"][self.made as usize % 2];
            match self.random.u8(..8) {
                0 => job.pod_sets.push(pod_set("other", self.pick(&[1, 2]), self.pick(&[0, 1, 4]), 1)),
                1 => job = job.shaped(|shape| shape.topology.level = Level::Required(RACK.into())),
                2 => job = job.app(app, Some(app)),
                3 => job.pod_sets[0].min_count = Some(1),
                4 => job = job.app(app, None),
                _ => {}
            }
        }
        if self.mix.elastic && self.one_in(3) {
            job.pod_sets[0].count += self.random.u32(1..5);
            job = job.elastic(pods);
        }
        self.world.stamp(job)
    }

    /// A few events, and then the scheduler decides.
    pub fn step(&mut self) -> Vec<Decision> {
        (0..self.random.usize(1..4)).for_each(|_| self.happen());
        self.world.settle()
    }

    pub fn happen(&mut self) {
        let known: Vec<_> = self.world.workloads.keys().cloned().collect();
        let anyone = self.random.choice(known);
        let (node, queue) = (self.random.usize(..8), self.random.usize(..self.world.queues.len()));
        match (self.random.u8(..40), anyone) {
            (0, _) => self.set_node(node, true),
            (1, _) if node % 2 == 0 => self.set_node(node, false),
            (1, _) => self.world.note(Event::NodeGone(format!("n{node}").into())),
            (2, _) => self.set_queue(queue),
            (3, _) => self.set_cohort(node % 3),
            (4, _) => {
                self.world.note(Event::Occupant(stranger(&format!("s{queue}"), &format!("n{node}"), 2)))
            }
            (5, _) => self.world.note(Event::OccupantGone(format!("s{queue}").into())),
            (6..=8, _) => self.world.wait(self.random.i64(1..40)),
            (9, Some(id)) => {
                let changed = self.world.workloads[&id].clone().priority(self.random.i32(0..3));
                self.world.note(Event::Workload(changed));
            }
            (10..=24, Some(id)) => self.advance(id),
            _ => {
                let job = self.job();
                self.world.note(Event::Workload(job));
            }
        }
    }

    /// Takes a workload one step further in its life.
    fn advance(&mut self, id: WorkloadId) {
        let (allocation, world) = (self.world.allocations.get(&id).cloned(), &mut self.world);
        let event = match allocation {
            Some(allocation @ Allocation { stage: Stage::Checking, .. }) => {
                Event::Holds(id, Allocation { stage: Stage::Placing, ..allocation })
            }
            Some(Allocation { stage: Stage::Draining(_), .. }) => Event::Released(id),
            Some(Allocation { ref leaving, .. }) if !leaving.is_empty() => return world.drop_leaving(&id),
            Some(_) if self.random.u8(..3) == 0 => return world.start_pods(&id),
            Some(allocation) if self.random.u8(..4) == 0 => {
                Event::Holds(id, Allocation { stage: Stage::Draining(world.now), ..allocation })
            }
            _ => Event::WorkloadGone(id),
        };
        if let Event::Released(id) | Event::WorkloadGone(id) = &event {
            world.stop_pods(id);
        }
        world.note(event);
    }
}
