//! Reservations, and who may pass them.

use super::build::*;
use super::world::World;
use crate::model::*;

fn reserving(wait: i64, queue: ClusterQueue) -> ClusterQueue {
    ClusterQueue { reserve_after: Some(seconds(wait)), ..queue }
}

#[test]
fn only_jobs_that_end_in_time_pass_a_reservation() {
    for strategy in [Strategy::BestEffortFifo, Strategy::StrictFifo] {
        let mut world = World::new(&[8, 8]).team(reserving(0, ClusterQueue { strategy, ..queue("a", 16) }));
        world.run(job("a/running", 1, 8).limit(3601));
        world.submit(job("a/large", 2, 8));
        assert_eq!((world.estimate("a/large"), world.scheduler.gpus().reserved_idle), (Some(3600), units(8)));
        world.submit(job("a/long", 1, 8).limit(3601));
        world.submit(job("a/open-ended", 1, 8));
        assert_eq!(world.told("a/long"), Some(&Blocker::Reserved));
        if strategy == Strategy::StrictFifo {
            assert_eq!(world.told("a/open-ended"), Some(&Blocker::Reserved));
        }
        world.run(job("a/short", 1, 8).limit(3600));
        world.finish("a/short");
        world.finish("a/running");
        assert_eq!((world.running().as_str(), world.estimate("a/large")), ("a/large", None));
    }
}

#[test]
fn a_reservation_is_earned_by_waiting() {
    let mut world = World::new(&[8, 8]).team(reserving(60, queue("a", 16)));
    world.run(job("a/running", 1, 8).limit(1001));
    world.submit(job("a/large", 2, 8));
    world.run(job("a/early", 1, 1).limit(2000));
    assert_eq!(world.estimate("a/large"), None);
    world.wait(59);
    assert_eq!(world.estimate("a/large"), Some(1940));
    world.finish("a/early");
    assert_eq!(world.estimate("a/large"), Some(940));
}

#[test]
fn there_is_no_estimate_behind_a_job_without_a_limit_and_nothing_passes() {
    let mut world = World::new(&[8, 8]).team(reserving(0, queue("a", 16))).team(queue("b", 8));
    world.run(job("a/running", 1, 8));
    world.submit(job("a/large", 2, 8));
    world.submit(job("b/short", 1, 1).limit(1));
    assert_eq!((world.estimate("a/large"), world.told("b/short")), (None, Some(&Blocker::Reserved)));
    world.finish("a/large");
    assert_eq!(world.running(), "a/running b/short");
}

#[test]
fn a_preemptible_job_fills_reserved_room_until_the_gang_can_start() {
    let mut world = World::new(&[8, 8]).team(reserving(0, queue("a", 16)));
    world.run(job("a/running", 1, 8));
    world.submit(job("a/large", 2, 8));
    world.run(Workload { preemptible: true, ..job("a/filler", 1, 8) });
    assert_eq!(world.evictions(), []);
    world.finish("a/running");
    assert_eq!(world.evictions(), [("a/filler", PreemptionReason::Reservation)]);
    world.let_victims_go();
    assert_eq!(world.running(), "a/large");
}

#[test]
fn a_gang_that_could_never_fit_reserves_nothing() {
    let mut world = World::new(&[8, 8]).team(reserving(0, queue("a", 64)));
    world.submit(job("a/huge", 3, 8));
    world.run(job("a/running", 1, 8).limit(101));
    world.submit(job("a/large", 2, 8));
    assert_eq!([world.estimate("a/huge"), world.estimate("a/large")], [None, Some(100)]);
}

#[test]
fn a_higher_priority_takes_the_reservation_over() {
    let mut world = World::new(&[8, 8]).team(reserving(0, queue("a", 16)));
    world.run(job("a/running", 1, 8).limit(101));
    world.submit(job("a/large", 2, 8));
    world.submit(job("a/urgent", 2, 8).priority(1));
    assert_eq!([world.estimate("a/large"), world.estimate("a/urgent")], [None, Some(100)]);
}

#[test]
fn an_owner_takes_its_quota_back_from_a_borrowers_reservation() {
    let mut world =
        World::new(&[8, 8]).team(reserving(0, assertive("a", 8, "all"))).team(assertive("b", 8, "all"));
    world.run(job("a/running", 1, 8));
    world.submit(job("a/large", 2, 8));
    world.run(job("b/owner", 1, 8));
    assert_eq!(world.evictions(), []);
}

#[test]
fn a_reservation_moves_when_its_node_is_lost() {
    let mut world = World::new(&[8; 3]).team(reserving(0, queue("a", 64)));
    world.run(job("a/short", 1, 8).limit(102));
    world.run(job("a/long", 1, 8).limit(501));
    world.submit(job("a/large", 2, 8));
    assert_eq!(world.estimate("a/large"), Some(100));
    world.tell(Event::NodeGone("n2".into()));
    assert_eq!(world.estimate("a/large"), Some(500));
}

#[test]
fn a_reservation_looks_for_a_better_place_behind_the_first_256_jobs_to_end() {
    for (ending_sooner, estimate) in [(255, 500), (256, 1000)] {
        let mut world = World::new(&[8, 8, 0, 0, 0]).team(reserving(0, queue("a", 64)));
        for at in 0..ending_sooner {
            let small =
                Workload { pod_sets: vec![pod_set("main", 1, 0, 0)], ..job(&format!("a/{at}"), 0, 0) };
            world.note(Event::Workload(small.limit(100)));
        }
        world.submit(job("a/whole", 1, 8).limit(1000).shaped(on("n0")));
        world.submit(job("a/short", 1, 4).limit(500).shaped(on("n1")));
        world.submit(job("a/long", 1, 4).limit(2000).shaped(on("n1")));
        world.submit(job("a/large", 1, 8));
        assert_eq!(world.estimate("a/large"), Some(1000));
        world.finish("a/long");
        assert_eq!(world.estimate("a/large"), Some(estimate));
        world.finish("a/short");
        assert_eq!(world.nodes_of("a/large"), "n1", "the estimate never holds it back");
    }
}

#[test]
fn no_preemptible_job_enters_a_reservation_whose_start_has_come() {
    let mut world = World::new(&[8, 8]).team(reserving(0, queue("a", 16)));
    world.run(job("a/running", 1, 8).limit(101));
    world.submit(job("a/large", 2, 8));
    world.wait(100);
    world.submit(Workload { preemptible: true, ..job("a/filler", 1, 8) });
    assert_eq!(world.told("a/filler"), Some(&Blocker::Reserved));
}
