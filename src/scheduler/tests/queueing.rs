//! Order, quota, flavors, checks, and what waiting workloads are told.

use super::build::*;
use super::world::World;
use crate::model::*;

fn in_cohort(name: &str, gpus: i64, cohort: &str) -> ClusterQueue {
    ClusterQueue { cohort: Some(cohort.into()), ..queue(name, gpus) }
}

fn gpus_used(world: &World, queue: &str) -> Amount {
    world
        .scheduler
        .cluster_queue(queue)
        .unwrap()
        .usage
        .iter()
        .filter(|u| *u.resource == *GPU)
        .map(|u| u.reserved)
        .sum()
}

#[test]
fn priority_goes_before_age() {
    let mut world = World::new(&[8, 8]).team(queue("a", 8));
    world.run(job("a/first", 1, 8));
    for (name, priority) in [("a/low", -1), ("a/older", 0), ("a/newer", 0), ("a/high", 1)] {
        world.submit(job(name, 1, 8).priority(priority));
    }
    assert_eq!(
        world.why("a/low"),
        "It needs 8 nvidia.com/gpu and the unused quota of ClusterQueue a in flavor any is 8 short."
    );
    assert_eq!(world.scheduler.backlog("a").gpus_by_cause[&Cause::Quota], units(32));
    for pair in ["a/first", "a/high", "a/older", "a/newer", "a/low"].windows(2) {
        world.finish(pair[0]);
        assert_eq!(world.running(), pair[1]);
    }
}

#[test]
fn a_strict_queue_blocks_behind_its_head_and_a_best_effort_one_does_not() {
    let strict = ClusterQueue { strategy: Strategy::StrictFifo, ..queue("strict", 8) };
    let mut world = World::new(&[8; 4]).team(strict).team(queue("loose", 8));
    for team in ["strict", "loose"] {
        [("half", 4), ("whole", 8), ("small", 1)]
            .iter()
            .for_each(|(name, gpus)| world.submit(job(&format!("{team}/{name}"), 1, *gpus)));
    }
    assert_eq!(world.running(), "loose/half loose/small strict/half");
    assert_eq!((world.cause("strict/whole"), world.cause("strict/small")), (Cause::Quota, Cause::JobAhead));
    world.finish("strict/half");
    assert_eq!(world.cause("strict/small"), Cause::Quota);
}

#[test]
fn lending_and_borrowing_limits_hold() {
    let (mut lender, mut capped) = (in_cohort("lender", 16, "all"), in_cohort("capped", 0, "all"));
    gpu_quota(&mut lender).lending_limit = Some(units(6));
    gpu_quota(&mut capped).borrowing_limit = Some(units(2));
    let mut world = World::new(&[8; 4]).team(lender).team(capped).team(in_cohort("free", 0, "all"));
    for (name, gpus) in
        [("capped/3", 3), ("free/7", 7), ("capped/2", 2), ("free/4", 4), ("free/1", 1), ("lender/8", 8)]
    {
        world.submit(job(name, 1, gpus));
    }
    assert_eq!(world.running(), "capped/2 free/4 lender/8");
    assert_eq!(
        ["capped/3", "free/7", "free/1"].map(|name| world.cause(name)),
        [Cause::Never, Cause::Never, Cause::Quota]
    );
    assert!(world.scheduler.is_borrowing(&id("free/4")) && !world.scheduler.is_borrowing(&id("lender/8")));
}

#[test]
fn a_queue_within_its_quota_goes_before_a_borrower() {
    let mut world = World::new(&[8]).team(in_cohort("owner", 8, "all")).team(in_cohort("guest", 0, "all"));
    world.run(job("guest/first", 1, 8));
    world.submit(job("guest/urgent", 1, 8).priority(9));
    world.submit(job("owner/job", 1, 8));
    world.finish("guest/first");
    assert_eq!(world.running(), "owner/job");
}

#[test]
fn a_cycle_stops_only_its_own_tree() {
    let mut world = World::new(&[8, 8]).team(in_cohort("a", 8, "x")).team(in_cohort("b", 8, "z"));
    world.tell(Event::Cohort(cohort("x", Some("y"))));
    world.tell(Event::Cohort(cohort("y", Some("x"))));
    world.submit(job("a/job", 1, 8));
    world.run(job("b/job", 1, 8));
    assert_eq!(world.why("a/job"), "ClusterQueue a is inactive: the parents of cohort x form a cycle.");
    world.tell(Event::Cohort(cohort("y", None)));
    assert_eq!(world.running(), "a/job b/job");
    assert_eq!(world.scheduler.cohort("y").unwrap().admitted, 1);
}

#[test]
fn usage_outlives_its_quota_and_its_queue() {
    let mut world = World::new(&[8, 8]).team(queue("a", 8));
    world.run(job("a/old", 1, 8));
    world.tell(Event::ClusterQueueGone("a".into()));
    world.scheduler.sweep();
    world.tell(Event::ClusterQueue(queue("a", 4)));
    world.submit(job("a/new", 1, 1));
    assert_eq!((world.running().as_str(), gpus_used(&world, "a")), ("a/old", units(8)));
}

#[test]
fn a_flavor_without_room_yields_to_the_next() {
    let mut world =
        World::new(&[]).team(ClusterQueue { groups: groups(&[("fast", 16), ("slow", 16)]), ..queue("a", 0) });
    for name in ["slow", "fast"] {
        let labels = labels(&[("pool", name)]);
        world.tell(Event::Node(Node { labels: labels.clone(), ..node(name, 8) }));
        world.tell(Event::Flavor(Flavor { name: name.into(), node_labels: labels, ..Flavor::default() }));
    }
    ["a/1", "a/2", "a/3"].iter().for_each(|name| world.submit(job(name, 1, 8)));
    assert_eq!([world.nodes_of("a/1"), world.nodes_of("a/2")], ["fast", "slow"]);
    assert!(world.why("a/3").starts_with("No flavor fits. [fast] It needs 1 node with 8 free"));
}

#[test]
fn fungibility_decides_between_borrowing_and_the_next_flavor() {
    for (try_next_before_borrowing, expected) in [(false, "any"), (true, "spare")] {
        let fungibility = Fungibility { try_next_before_borrowing, ..Fungibility::default() };
        let team = ClusterQueue {
            groups: groups(&[("any", 0), ("spare", 8)]),
            fungibility,
            ..in_cohort("a", 0, "all")
        };
        let mut world = World::new(&[8]).team(team).team(in_cohort("b", 8, "all"));
        world.tell(Event::Flavor(Flavor { name: "spare".into(), ..Flavor::default() }));
        world.run(job("a/job", 1, 8));
        assert_eq!(*world.allocations[&id("a/job")].admission.assignments[0].flavors[GPU], *expected);
    }
}

#[test]
fn the_flavor_that_the_nearest_cohort_lends_is_borrowed_first() {
    let fungibility = Fungibility { try_next_before_borrowing: true, ..Fungibility::default() };
    let team =
        ClusterQueue { groups: groups(&[("any", 0), ("spare", 0)]), fungibility, ..in_cohort("a", 0, "lab") };
    let mut world = World::new(&[8, 8]).team(team);
    world.tell(Event::Flavor(Flavor { name: "spare".into(), ..Flavor::default() }));
    world.tell(Event::Cohort(Cohort { groups: groups(&[("any", 8)]), ..cohort("campus", None) }));
    world.tell(Event::Cohort(Cohort { groups: groups(&[("spare", 8)]), ..cohort("lab", Some("campus")) }));
    for (name, flavor) in [("a/first", "spare"), ("a/second", "any")] {
        world.run(job(name, 1, 8));
        assert_eq!(*world.allocations[&id(name)].admission.assignments[0].flavors[GPU], *flavor);
    }
}

#[test]
fn never_is_told_apart_from_not_yet() {
    let mut world = World::new(&[8, 8]).team(queue("a", 32));
    world.run(job("a/running", 2, 8));
    let fpga = |shape: &mut Shape| shape.charge.set(&"example.com/fpga".into(), units(1));
    let elsewhere = |shape: &mut Shape| shape.node_selector = labels(&[("zone", "moon")]);
    for (job, words) in [
        (job("b/job", 1, 1), "LocalQueue \"main\" does not exist; namespace b has none"),
        (job("a/job", 1, 1).shaped(fpga), "no quota for example.com/fpga; it covers nvidia.com/gpu, cpu"),
        (job("a/job", 5, 8), "8 more than the 32"),
        (job("a/job", 1, 9), "the largest node has 8"),
        (job("a/job", 1, 1).shaped(elsewhere), "muster.dev/autoscale"),
        (job("a/job", 3, 8), "even if the usable nodes were empty"),
        (job("a/job", u32::MAX, i64::MAX), "can ever give"),
    ] {
        let never = world.scheduler.never(&job).unwrap().to_string();
        assert!(never.contains(words), "{never}");
    }
    assert_eq!(world.scheduler.never(&job("a/job", 2, 8)), None);
}

#[test]
fn a_workload_hears_only_of_a_new_kind_of_blocker() {
    let mut world = World::new(&[8]).team(queue("a", 8));
    ["a/1", "a/2", "a/3"].iter().for_each(|name| world.run(job(name, 1, 2)));
    world.submit(job("a/big", 1, 8));
    world.wait(60);
    world.finish("a/1");
    world.wait(60);
    world.tell(Event::ClusterQueue(queue("a", 64)));
    let causes = world.heard.iter().filter_map(|heard| match heard {
        Decision::Wait { blocker, .. } => Some(blocker.cause()),
        _ => None,
    });
    assert_eq!(causes.collect::<Vec<_>>(), [Cause::Quota, Cause::Capacity]);
}

#[test]
fn an_obstacle_takes_a_workload_out_of_a_strict_line() {
    let mut world = World::new(&[8]).team(ClusterQueue { strategy: Strategy::StrictFifo, ..queue("a", 8) });
    let pause = Blocker::Outside { cause: Cause::Backoff, message: "Paused.".into(), advice: String::new() };
    world.submit(Workload { obstacle: Some(pause), ..job("a/paused", 1, 4) });
    world.run(job("a/next", 1, 4));
    assert_eq!(world.cause("a/paused"), Cause::Backoff);
    world.submit(job("a/paused", 1, 4));
    assert_eq!(world.running(), "a/next a/paused");
}

#[test]
fn draining_a_queue_evicts_its_workloads_until_it_resumes() {
    let mut world = World::new(&[8]).team(queue("a", 8));
    world.run(job("a/job", 1, 8));
    world.tell(Event::ClusterQueue(ClusterQueue { stop: StopPolicy::HoldAndDrain, ..queue("a", 8) }));
    assert!(
        world.heard.contains(&Decision::Evict { workload: id("a/job"), why: Eviction::ClusterQueueStopped })
    );
    world.let_victims_go();
    assert_eq!(world.cause("a/job"), Cause::Held);
    world.tell(Event::ClusterQueue(queue("a", 8)));
    assert_eq!(world.running(), "a/job");
}

#[test]
fn a_namespace_is_admitted_once_it_has_the_label() {
    let cleared = labels(&[("cleared", "yes")]);
    let mut world = World::new(&[8])
        .team(ClusterQueue { namespaces: Some(Selector::exactly(&cleared)), ..queue("a", 8) });
    world.submit(job("a/job", 1, 8));
    assert!(world.why("a/job").contains("namespaceSelector"));
    world.tell(Event::Namespace("a".into(), cleared));
    assert_eq!(world.running(), "a/job");
}

#[test]
fn with_admission_checks_quota_comes_first_and_nodes_after() {
    let checks = vec![CheckRule { check: "provision".into(), on_flavors: Vec::new() }];
    let mut world = World::new(&[]).team(ClusterQueue { checks, ..queue("a", 8) });
    world.submit(job("a/job", 1, 8));
    assert!(world.why("a/job").contains("AdmissionCheck \"provision\" does not exist"));
    world.tell(Event::Check("provision".into(), true));
    let allocation = world.allocations[&id("a/job")].clone();
    assert_eq!(
        (allocation.stage, &allocation.admission.assignments[0].node_assignment),
        (Stage::Checking, &NodeAssignment::Delayed)
    );
    world.tell(Event::Holds(id("a/job"), Allocation { stage: Stage::Placing, ..allocation }));
    assert!(matches!(world.told("a/job"), Some(Blocker::NoNodes { .. })));
    world.tell(Event::Node(node("new", 8)));
    assert_eq!([world.running(), world.nodes_of("a/job")], ["a/job", "new"]);
}

#[test]
fn partial_admission_takes_as_many_pods_as_fit() {
    let mut world = World::new(&[8]).team(queue("a", 5));
    let mut elastic = job("a/elastic", 20, 1);
    elastic.pod_sets[0].min_count = Some(2);
    world.run(elastic);
    assert_eq!(gpus_used(&world, "a"), units(5));
}

#[test]
fn reclaimable_pods_give_back_their_quota_and_their_own_nodes() {
    let mut world = World::new(&[8, 8]).team(queue("a", 16));
    world.run(job("a/batch", 2, 8));
    world.submit(job("a/next", 1, 8));
    world.tell(Event::OccupantGone("a/batch-main-0".into()));
    assert_eq!(world.running(), "a/batch");
    world.scheduler.apply(Event::Workload(job("a/batch", 1, 8)), world.now);
    let admitted = world.scheduler.pass(world.now).into_iter().find_map(|decision| match decision {
        Decision::Admit { admission, .. } => Some(admission.assignments[0].node_assignment.clone()),
        _ => None,
    });
    assert_eq!(
        (admitted, world.scheduler.audit()),
        (Some(NodeAssignment::Placed(vec![("n0".into(), 1)])), Ok(()))
    );
}

#[test]
fn the_local_queue_that_has_used_less_goes_first() {
    let mut world = World::new(&[8]).team(ClusterQueue { usage_based: true, ..queue("heavy", 8) });
    world.tell(Event::LocalQueue(local("light", "heavy")));
    world.run(job("heavy/1", 1, 8));
    world.submit(job("heavy/2", 1, 8).priority(5));
    world.submit(job("light/1", 1, 8));
    world.wait(7 * 24 * 3600);
    let (consumed, _) = world.scheduler.local_queue(&local("heavy", "").id).unwrap().consumed.unwrap();
    assert!((consumed.get(GPU).as_f64() - 4.0).abs() < 0.01, "one half-life gives half of 8: {consumed:?}");
    world.finish("heavy/1");
    assert_eq!(world.running(), "light/1");
}

#[test]
fn only_what_has_changed_is_reported() {
    let mut world = World::new(&[8]).team(in_cohort("a", 8, "all")).team(queue("b", 8));
    assert_eq!(world.scheduler.take_changed().cluster_queues.len(), 2);
    world.run(job("a/job", 1, 8));
    let changed = world.scheduler.take_changed();
    assert_eq!((changed.cluster_queues, changed.cohorts), (vec!["a".into()], vec!["all".into()]));
    assert_eq!(changed.local_queues, [local("a", "a").id]);
    assert_eq!(world.scheduler.take_changed(), Default::default());
}

#[test]
fn a_sweep_may_follow_the_last_release_from_a_deleted_queue_at_once() {
    let mut world = World::new(&[8]).team(queue("a", 8));
    world.run(job("a/job", 1, 8));
    world.tell(Event::ClusterQueueGone("a".into()));
    world.note(Event::WorkloadGone(id("a/job")));
    world.scheduler.sweep();
    assert_eq!(world.settle(), []);
}
