//! Victims, nominations and fair sharing.

use super::build::*;
use super::world::World;
use crate::model::PreemptionReason::*;
use crate::model::*;

#[test]
fn the_fewest_and_newest_victims_go() {
    let mut world = World::new(&[8]).team(assertive("a", 8, "all"));
    ["a/1", "a/2", "a/3", "a/4"].iter().for_each(|name| world.run(job(name, 1, 2)));
    world.submit(job("a/high", 1, 3).priority(1));
    assert_eq!(world.evictions(), [("a/4", InClusterQueue), ("a/3", InClusterQueue)]);
    assert_eq!(world.why("a/high"), "It waits for 2 preempted jobs to stop.");
    world.let_victims_go();
    assert_eq!(world.running(), "a/1 a/2 a/high");
}

#[test]
fn victims_are_chosen_on_one_node() {
    let mut world = World::new(&[8, 8]).team(assertive("a", 16, "all"));
    for (name, node) in [("a/1", "n0"), ("a/2", "n1"), ("a/3", "n0"), ("a/4", "n1")] {
        world.run(job(name, 1, 4).shaped(on(node)));
    }
    world.submit(job("a/high", 1, 8).priority(1));
    assert_eq!(world.running(), "a/1 a/3");
}

#[test]
fn nobody_is_evicted_for_a_gang_that_still_would_not_fit() {
    let mut world = World::new(&[8, 8]).team(assertive("a", 16, "all"));
    for node in ["n0", "n1"] {
        world.run(job(&format!("a/high-{node}"), 1, 4).priority(1).shaped(on(node)));
        world.run(job(&format!("a/low-{node}"), 1, 4).shaped(on(node)));
    }
    world.submit(job("a/whole", 1, 8).priority(1));
    assert_eq!(world.evictions(), []);
    world.finish("a/high-n0");
    assert_eq!(world.evictions(), [("a/low-n0", InClusterQueue)]);
}

#[test]
fn a_gang_that_needs_one_rack_preempts_once_another_cohort_has_left_the_rest_of_it() {
    let mut world = World::new(&[]).team(assertive("a", 16, "ours")).team(assertive("b", 24, "theirs"));
    world.note(Event::Topology(Topology { name: "racks".into(), levels: vec![RACK.into()] }));
    world.note(Event::Flavor(Flavor {
        name: "any".into(),
        topology: Some("racks".into()),
        ..Flavor::default()
    }));
    for (name, at, rack) in
        [("a/low", "n0", "x"), ("b/near", "n1", "x"), ("b/far", "n2", "y"), ("b/4", "n3", "y")]
    {
        world.note(Event::Node(Node { labels: labels(&[(RACK, rack)]), ..node(at, 8) }));
        world.run(job(name, 1, 8).shaped(on(at)));
    }
    world.submit(
        job("a/gang", 2, 8).priority(1).shaped(|shape| shape.topology.level = Level::Required(RACK.into())),
    );
    world.finish("b/far");
    assert_eq!(world.evictions(), []);
    world.finish("b/near");
    assert_eq!(world.evictions(), [("a/low", InClusterQueue)]);
}

#[test]
fn a_job_within_its_quota_is_not_reclaimed_for_what_lower_priorities_borrow() {
    let teams = ["a", "b", "c"].map(|name| assertive(name, 8, "all"));
    let mut world = teams.into_iter().fold(World::new(&[8, 8]), World::team);
    world.run(job("b/high", 1, 8).priority(1).shaped(on("n0")));
    world.run(job("b/low", 1, 1));
    world.run(job("c/owed", 1, 1));
    world.submit(job("a/whole", 1, 8));
    assert_eq!(world.evictions(), []);
    world.finish("c/owed");
    assert_eq!(world.evictions(), [("b/low", InCohortReclamation)]);
}

#[test]
fn freed_room_is_kept_for_the_preemptor() {
    let mut world = World::new(&[8]).team(assertive("a", 8, "all")).team(queue("b", 8));
    world.run(job("a/low", 1, 4));
    world.submit(job("a/high", 1, 8).priority(1));
    world.submit(job("b/small", 1, 4).priority(9));
    assert_eq!(world.told("b/small"), Some(&Blocker::Nominated));
    world.let_victims_go();
    assert_eq!(world.running(), "a/high");
}

#[test]
fn two_preemptors_share_a_victim_but_not_its_room() {
    let mut world = World::new(&[8]).team(assertive("a", 8, "all"));
    world.run(job("a/low", 1, 8));
    ["a/1", "a/2", "a/3"].iter().for_each(|name| world.submit(job(name, 1, 4).priority(1)));
    world.let_victims_go();
    assert_eq!((world.running().as_str(), world.evictions().len()), ("a/1 a/2", 1));
}

#[test]
fn a_higher_priority_takes_a_nomination_over() {
    let mut world = World::new(&[8]).team(assertive("a", 8, "all"));
    world.run(job("a/low", 1, 8));
    world.submit(job("a/middle", 1, 8).priority(1));
    world.submit(job("a/high", 1, 8).priority(2));
    world.let_victims_go();
    assert_eq!((world.running().as_str(), world.evictions().len()), ("a/high", 1));
}

#[test]
fn a_restart_evicts_nobody_new() {
    let mut world = World::new(&[8, 8]).team(assertive("a", 16, "all"));
    ["a/1", "a/2"].iter().for_each(|name| world.run(job(name, 1, 8)));
    world.submit(job("a/high", 1, 8).priority(1));
    world.scheduler = world.rebuilt(&mut fastrand::Rng::with_seed(1));
    world.settle();
    assert_eq!(world.why("a/high"), "It waits for 1 preempted job to stop.");
    world.let_victims_go();
    assert_eq!((world.running().as_str(), world.evictions().len()), ("a/1 a/high", 1));
}

#[test]
fn a_victim_that_will_not_stop_is_given_up_on() {
    let mut world = World::new(&[8, 8]).team(assertive("a", 16, "all"));
    ["a/1", "a/stuck"].iter().for_each(|name| world.run(job(name, 1, 8)));
    world.submit(job("a/high", 1, 8).priority(1));
    world.wait(119);
    assert_eq!(world.running(), "a/1");
    world.wait(1);
    assert_eq!(world.evictions(), [("a/stuck", InClusterQueue), ("a/1", InClusterQueue)]);
}

#[test]
fn only_what_is_borrowed_is_reclaimed() {
    let mut world = World::new(&[8; 4]).team(assertive("a", 8, "all")).team(assertive("b", 8, "all"));
    ["a/own", "a/borrowed"].iter().for_each(|name| world.run(job(name, 1, 8).priority(5)));
    ["b/1", "b/2"].iter().for_each(|name| world.submit(job(name, 1, 8)));
    world.let_victims_go();
    assert_eq!(
        (world.running().as_str(), world.evictions()),
        ("a/own b/1", vec![("a/borrowed", InCohortReclamation)])
    );
}

#[test]
fn a_cohort_reclaims_for_a_queue_that_borrows_from_its_sibling() {
    let mut world = World::new(&[8, 8])
        .team(assertive("a", 0, "left"))
        .team(assertive("b", 8, "left"))
        .team(assertive("c", 0, "right"));
    ["left", "right"].iter().for_each(|name| world.tell(Event::Cohort(cohort(name, Some("root")))));
    world.run(job("c/far", 1, 8));
    world.submit(job("a/near", 1, 8));
    assert_eq!(world.evictions(), [("c/far", InCohortReclamation)]);
}

#[test]
fn a_borrower_preempts_only_up_to_the_threshold() {
    for (priority, evictions) in [(3, vec![("b/job", InCohortReclaimWhileBorrowing)]), (4, vec![])] {
        let mut a = assertive("a", 0, "all");
        (a.preemption.while_borrowing, a.preemption.max_victim_priority) = (Victims::LowerPriority, Some(3));
        let mut world =
            World::new(&[8, 8]).team(a).team(assertive("b", 0, "all")).team(assertive("slack", 8, "all"));
        world.run(job("b/job", 1, 8).priority(priority));
        world.submit(job("a/job", 1, 8).priority(9));
        assert_eq!(world.evictions(), evictions);
    }
}

#[test]
fn fair_sharing_divides_spare_quota_by_weight() {
    let strategies = vec![FairStrategy::LessThanOrEqualToFinalShare, FairStrategy::LessThanInitialShare];
    let heavy = ClusterQueue { weight: Some(units(3)), ..assertive("heavy", 0, "all") };
    let world = World::with(Settings { fair_sharing: Some(strategies), ..Settings::default() }, &[8]);
    let mut world = world.team(assertive("light", 0, "all")).team(heavy).team(assertive("slack", 8, "all"));
    for team in ["light", "heavy"] {
        (0..8).for_each(|at| world.submit(job(&format!("{team}/{at}"), 1, 1)));
    }
    while world.let_victims_go() > 0 {}
    let reports = ["light", "heavy"].map(|name| world.scheduler.cluster_queue(name).unwrap());
    assert_eq!(
        reports.map(|report| (report.admitted, report.weighted_share)),
        [(2, Some(250)), (6, Some(250))]
    );
    assert_eq!(
        world.evictions().iter().map(|eviction| eviction.1).collect::<Vec<_>>(),
        [InCohortFairSharing; 6]
    );
}

#[test]
fn a_manager_takes_its_victims_from_one_cluster_if_that_frees_enough() {
    for (pods, expected) in [(2, &["a/east-1", "a/east-2"][..]), (3, &["a/east-1", "a/east-2", "a/west-2"])] {
        let mut world = World::new(&[8; 8]).team(assertive("a", 32, "all"));
        for (name, priority) in [("a/west-1", 2), ("a/east-1", 1), ("a/west-2", 0), ("a/east-2", 0)] {
            world.run(Workload { cluster: Some(name[2..6].into()), ..job(name, 1, 8).priority(priority) });
        }
        world.submit(job("a/high", pods, 8).priority(9));
        let mut victims = Vec::from_iter(world.evictions().into_iter().map(|(name, _)| name));
        victims.sort_unstable();
        assert_eq!(victims, expected);
    }
}

#[test]
fn a_minimum_runtime_delays_preemption() {
    let mut world =
        World::new(&[8]).team(ClusterQueue { min_runtime: Some(seconds(15)), ..assertive("a", 8, "all") });
    world.run(job("a/low", 1, 8));
    world.submit(job("a/high", 1, 8).priority(1));
    world.wait(13);
    assert_eq!(world.evictions(), []);
    world.wait(1);
    assert_eq!(world.evictions(), [("a/low", InClusterQueue)]);
}

#[test]
fn a_job_that_never_preempts_waits_at_the_front_and_evicts_nobody() {
    let reserving = ClusterQueue { reserve_after: Some(seconds(0)), ..assertive("a", 64, "all") };
    let filler = Workload { preemptible: true, ..job("c/victim", 1, 8) };
    // For quota, for a node, to take back what was lent, and for reserved room.
    for (nodes, own, victim) in [
        (&[8, 8][..], assertive("a", 8, "all"), job("a/victim", 1, 8)),
        (&[8], assertive("a", 64, "all"), job("a/victim", 1, 8)),
        (&[8, 8], assertive("a", 8, "all"), job("b/victim", 1, 8)),
        (&[8], reserving, filler),
    ] {
        for never_preempts in [false, true] {
            let mut world =
                World::new(nodes).team(own.clone()).team(assertive("b", 0, "all")).team(queue("c", 8));
            world.run(victim.clone());
            world.submit(
                job("a/high", 1, 8).priority(9).shaped(|shape| shape.never_preempts = never_preempts),
            );
            world.submit(job("a/later", 1, 8).shaped(|shape| shape.never_preempts = true));
            world.wait(3600);
            assert_eq!(world.evictions().len(), usize::from(!never_preempts));
            world.finish(&victim.id.0);
            assert_eq!(world.running(), "a/high");
        }
    }
}

#[test]
fn a_borrower_that_would_be_reclaimed_at_once_is_not_admitted() {
    let teams = [("a", 0, "left"), ("b", 8, "left"), ("c", 0, "right")];
    let mut world =
        teams.into_iter().fold(World::new(&[8, 8]), |world, t| world.team(assertive(t.0, t.1, t.2)));
    ["left", "right"].iter().for_each(|name| world.tell(Event::Cohort(cohort(name, Some("root")))));
    world.run(job("b/first", 1, 8));
    world.submit(job("c/far", 1, 8).priority(1));
    world.submit(job("a/near", 1, 8));
    world.finish("b/first");
    assert_eq!((world.running().as_str(), world.evictions()), ("a/near", vec![]));
    assert_eq!(world.cause("c/far"), Cause::Quota);
}

#[test]
fn nobody_is_evicted_for_room_that_its_own_queue_would_take_straight_back() {
    let (mut a, mut b) = (assertive("a", 0, "all"), assertive("b", 3, "all"));
    (a.preemption.while_borrowing, b.preemption.within_queue) = (Victims::LowerPriority, Victims::Never);
    let mut world = World::new(&[4, 4]).team(a).team(b).team(assertive("slack", 5, "all"));
    world.run(job("b/running", 1, 4));
    world.run(job("a/low", 1, 4));
    world.submit(job("b/waiting", 1, 2));
    world.submit(job("a/high", 1, 4).priority(1));
    assert_eq!(world.evictions(), [("a/low", InClusterQueue)]);
    world.let_victims_go();
    assert_eq!(world.running(), "a/high b/running");
}

#[test]
fn a_sweep_may_follow_the_deletion_of_a_preemptors_queue_at_once() {
    let mut world = World::new(&[8]).team(assertive("a", 0, "all")).team(assertive("b", 8, "all"));
    world.run(job("a/borrower", 1, 8));
    world.submit(job("b/owner", 1, 8));
    assert_eq!(world.evictions(), [("a/borrower", InCohortReclamation)]);
    world.note(Event::ClusterQueueGone("b".into()));
    world.scheduler.sweep();
    world.settle();
    assert_eq!(world.told("b/owner"), Some(&Blocker::NoClusterQueue { name: "b".into() }));
}
