//! Elastic gangs.

use super::build::*;
use super::random::{Chaos, Mix, for_seeds};
use super::world::World;
use crate::model::*;

/// A gang of `least` to `most` pods of 8 GPUs.
fn gang(name: &str, least: u32, most: u32) -> Workload {
    job(name, most, 8).elastic(least)
}

fn size(world: &World, name: &str) -> u32 {
    world.allocations[&id(name)].admission.assignments[0].count
}

fn leaving(world: &World, name: &str) -> usize {
    world.allocations[&id(name)].leaving.len()
}

fn shy(name: &str, gpus: i64) -> ClusterQueue {
    ClusterQueue { cohort: Some("lab".into()), ..queue(name, gpus) }
}

#[test]
fn a_gang_starts_with_what_is_idle_and_grows_only_when_it_is_due() {
    let mut world = World::new(&[8; 4]).team(queue("a", 32));
    world.run(job("a/other", 1, 8));
    let mut waits = gang("a/gang", 2, 4);
    waits.elastic.as_mut().unwrap().grows = Some(world.now + seconds(60)..Time::MAX_UTC);
    world.run(waits);
    let first = world.nodes_of("a/gang");
    assert_eq!(size(&world, "a/gang"), 3);

    world.finish("a/other");
    world.wait(58);
    assert_eq!(size(&world, "a/gang"), 3);
    world.wait(1);
    assert_eq!(world.nodes_of("a/gang"), format!("{first} n0"));
}

#[test]
fn a_gang_preempts_for_its_minimum_only() {
    let mut world = World::new(&[8; 4]).team(assertive("a", 32, "lab"));
    (0..4).for_each(|at| world.run(job(&format!("a/low{at}"), 1, 8)));
    world.submit(gang("a/gang", 2, 4).priority(9));
    assert_eq!(world.let_victims_go(), 2);
    assert_eq!((size(&world, "a/gang"), world.evictions().len()), (2, 2));
}

#[test]
fn waiting_jobs_come_before_growth() {
    let mut world = World::new(&[8; 4]).team(queue("a", 32));
    world.run(job("a/other", 2, 8));
    world.run(gang("a/gang", 2, 4).priority(9));
    world.submit(job("a/waiting", 1, 8));
    world.finish("a/other");
    assert_eq!((world.running().as_str(), size(&world, "a/gang")), ("a/gang a/waiting", 3));
}

#[test]
fn spare_pods_give_way_to_a_lower_priority_in_a_queue_that_never_preempts() {
    let mut world =
        World::new(&[8; 4]).team(ClusterQueue { min_runtime: Some(seconds(999)), ..queue("a", 32) });
    world.run(gang("a/gang", 2, 4).priority(9));
    let before = world.nodes_of("a/gang");
    world.submit(job("a/too-large", 3, 8));
    assert_eq!(leaving(&world, "a/gang"), 0);

    world.submit(job("a/small", 1, 8));
    assert_eq!((leaving(&world, "a/gang"), world.cause("a/small")), (1, Cause::Preempting));
    world.let_spare_pods_go();
    assert_eq!(format!("{} {}", world.nodes_of("a/gang"), world.nodes_of("a/small")), before);
}

#[test]
fn a_lender_takes_back_what_is_borrowed_and_no_more() {
    let mut world = World::new(&[8; 4]).team(shy("a", 24)).team(shy("b", 8));
    world.run(gang("a/gang", 1, 4));
    world.submit(job("b/above-its-quota", 2, 8));
    assert_eq!(leaving(&world, "a/gang"), 0);

    world.submit(job("b/owed", 1, 8));
    world.let_spare_pods_go();
    assert_eq!((world.running().as_str(), size(&world, "a/gang")), ("a/gang b/owed", 3));
}

#[test]
fn spare_pods_go_first_and_victims_only_for_the_rest() {
    let mut world = World::new(&[8; 5]).team(assertive("a", 40, "lab"));
    world.run(job("a/low", 2, 8));
    world.run(gang("a/gang", 1, 3).priority(5));
    world.submit(job("a/urgent", 3, 8).priority(3));
    assert_eq!(world.evictions(), [("a/low", PreemptionReason::InClusterQueue)]);
    assert_eq!(leaving(&world, "a/gang"), 1);
}

#[test]
fn a_gang_is_evicted_only_if_its_minimum_is_in_the_way() {
    let mut world = World::new(&[8; 4]).team(assertive("a", 32, "lab"));
    world.run(gang("a/gang", 2, 4));
    world.submit(job("a/first", 1, 8).priority(5));
    world.submit(job("a/second", 3, 8).priority(5));
    assert_eq!(world.evictions(), [("a/gang", PreemptionReason::InClusterQueue)]);
    world.let_victims_go();
    assert_eq!(world.running(), "a/first a/second");
}

#[test]
fn fair_sharing_shrinks_a_gang_that_it_could_evict() {
    let fair_sharing = Some(vec![FairStrategy::LessThanInitialShare]);
    let mut world = World::with(Settings { fair_sharing, ..Settings::default() }, &[8; 4])
        .team(assertive("a", 0, "lab"))
        .team(assertive("b", 0, "lab"))
        .team(shy("idle", 32));
    world.run(gang("a/gang", 2, 4));
    world.submit(job("b/job", 1, 8));
    assert_eq!((world.evictions().len(), leaving(&world, "a/gang")), (0, 1));
}

#[test]
fn a_new_leader_waits_for_the_pods_that_are_leaving_already() {
    let mut world = World::new(&[8; 4]).team(queue("a", 32));
    let checkpoints = Checkpoints { notice: Some(seconds(120)), interval: None };
    world.run(Workload { checkpoints, ..gang("a/gang", 1, 4) });
    world.submit(job("a/job", 1, 8));
    assert_eq!(world.estimate("a/job"), Some(120));

    world.scheduler = world.rebuilt(&mut fastrand::Rng::with_seed(0));
    world.settle();
    assert_eq!((leaving(&world, "a/gang"), world.cause("a/job")), (1, Cause::Preempting));
}

#[test]
fn a_gang_that_requires_a_rack_takes_the_larger_and_grows_only_there() {
    let mut world = World::new(&[]).team(queue("a", 99));
    world
        .note(Event::Topology(Topology { name: "racks".into(), levels: vec![RACK.into(), HOSTNAME.into()] }));
    world.note(Event::Flavor(Flavor {
        name: "any".into(),
        topology: Some("racks".into()),
        ..Flavor::default()
    }));
    let in_rack = |name: &str| Event::Node(Node { labels: labels(&[(RACK, &name[..1])]), ..node(name, 8) });
    ["x0", "y0", "y1"].into_iter().for_each(|name| world.tell(in_rack(name)));
    world.run(gang("a/gang", 1, 5).shaped(|shape| shape.topology.level = Level::Required(RACK.into())));
    ["x1", "y2"].into_iter().for_each(|name| world.tell(in_rack(name)));
    assert_eq!(world.nodes_of("a/gang"), "y0 y1 y2");
}

#[test]
fn no_job_waits_for_what_spare_pods_of_its_queue_hold_and_no_gang_leaves_room_idle() {
    let checked = std::cell::Cell::new(0);
    for_seeds(0..60, |seed| {
        let mut chaos = Chaos::new(seed, Mix { elastic: true, ..Mix::default() });
        for _ in 0..60 {
            chaos.step();
            let world = &mut chaos.world;
            let calm = (0..30).any(|_| world.let_spare_pods_go() + world.let_victims_go() == 0);
            assert!(calm, "gangs keep shrinking");
            for (id, workload) in world.workloads.clone() {
                let (mut one, queue) = (workload.clone(), &workload.queue.namespace);
                let set = &mut one.pod_sets[0];
                let Some(Allocation { admission, .. }) = world.allocations.get(&id) else {
                    set.count = set.min_count.unwrap_or(set.count);
                    let flavors = world.queues[queue].groups[0].flavors.clone();
                    let fits = world.without_spare_pods(queue, |world| {
                        flavors.iter().any(|it| world.would_fit(&one, &it.flavor, &[]))
                    });
                    assert!(!fits, "{id:?} waits for spare pods");
                    continue;
                };
                let held = &admission.assignments[0];
                if workload.elastic.is_some() && held.count < std::mem::replace(&mut set.count, 1) {
                    let flavor = &held.flavors["cpu"];
                    let is_offered =
                        world.queues[queue].groups[0].flavors.iter().any(|it| it.flavor == *flavor);
                    assert!(!(is_offered && world.would_fit(&one, flavor, &[])), "{id:?} could grow");
                }
            }
        }
        let shrinks = chaos.world.heard.iter().filter(|it| matches!(it, Decision::Shrink { .. })).count();
        checked.set(checked.get() + shrinks);
    });
    assert!(checked.get() > 100, "only {} shrinks were seen", checked.get());
}

impl World {
    /// The leaving pods of all gangs go. Returns how many gangs had any.
    pub fn let_spare_pods_go(&mut self) -> usize {
        let shrinking =
            self.allocations.iter().filter(|(id, it)| !it.leaving.is_empty() && !self.is_draining(id));
        let shrinking = Vec::from_iter(shrinking.map(|(id, _)| id.clone()));
        shrinking.iter().for_each(|id| self.drop_leaving(id));
        self.settle();
        shrinking.len()
    }

    pub fn drop_leaving(&mut self, id: &WorkloadId) {
        let mut allocation = self.allocations[id].clone();
        allocation.drop_leaving("main");
        self.stop_pods(id);
        self.note(Event::Holds(id.clone(), allocation));
        self.start_pods(id);
    }

    /// Looks at its own record as it would be with the gangs of a queue at their minimum.
    fn without_spare_pods(&mut self, queue: &Name, look: impl Fn(&Self) -> bool) -> bool {
        let before = (self.allocations.clone(), self.pods.clone());
        for (id, allocation) in
            self.allocations.iter_mut().filter(|it| it.1.admission.cluster_queue == *queue)
        {
            let Some(least) = self.workloads[id].pod_sets[0].min_count else { continue };
            let assignment = &mut allocation.admission.assignments[0];
            assignment.set_pods(&assignment.pod_nodes()[..least as usize]);
            self.pods.retain(|_, pod| pod.member_of.as_ref().is_none_or(|member| member.0 != *id));
        }
        let seen = look(self);
        (self.allocations, self.pods) = before;
        seen
    }
}
