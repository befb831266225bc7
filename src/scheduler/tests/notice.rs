//! Victims that take notice, and victims that lose least.

use super::build::*;
use super::world::World;
use crate::model::*;

fn saving(name: &str, notice: Option<i64>, interval: Option<i64>) -> Workload {
    let checkpoints = Checkpoints { notice: notice.map(seconds), interval: interval.map(seconds) };
    Workload { checkpoints, ..job(name, 1, 8) }
}

/// Who goes for a job of `gpus`, once each of these has run for its seconds before the next.
fn victims(queue: ClusterQueue, runs: &[(Workload, i64)], gpus: i64) -> Vec<String> {
    let mut world = World::new(&[8, 8]).team(queue);
    for (workload, lead) in runs {
        world.run(workload.clone());
        world.wait(*lead);
    }
    world.submit(job("a/high", 1, gpus).priority(9));
    world.evictions().iter().map(|eviction| eviction.0.to_owned()).collect()
}

#[test]
fn among_equals_the_victim_has_least_unsaved_work() {
    let beside_a_young_job = |old: Workload, max_notice| {
        let queue = ClusterQueue { max_notice, ..assertive("a", 16, "all") };
        victims(queue, &[(old, 550), (job("a/young", 1, 8), 60)], 8)
    };
    assert_eq!(beside_a_young_job(saving("a/old", None, None), None), ["a/young"]);
    assert_eq!(beside_a_young_job(saving("a/old", Some(60), None), None), ["a/old"]);
    assert_eq!(beside_a_young_job(saving("a/old", Some(60), None), Some(seconds(0))), ["a/young"]);
    assert_eq!(beside_a_young_job(saving("a/old", None, Some(600)), None), ["a/old"], "it has just saved");
    assert_eq!(beside_a_young_job(saving("a/old", None, Some(400)), None), ["a/young"]);
    assert_eq!(beside_a_young_job(saving("a/old", Some(60), None).priority(1), None), ["a/young"]);
    let restarted = Workload { restarted_at: Some(Time::MAX_UTC), ..job("a/old", 1, 8) };
    assert_eq!(beside_a_young_job(restarted, None), ["a/old"]);
}

#[test]
fn loss_is_weighed_against_what_the_preemptor_needs() {
    let mut runs: Vec<_> = (0..4).map(|at| (job(&format!("a/{at}"), 1, 2), 0)).collect();
    runs[3].1 = 100;
    runs.push((job("a/wide", 1, 8), 100));
    assert_eq!(victims(assertive("a", 16, "all"), &runs, 2), ["a/3"]);
    assert_eq!(victims(assertive("a", 16, "all"), &runs, 8), ["a/wide"]);
}

#[test]
fn a_preemptor_keeps_its_room_and_an_estimate_through_the_notice() {
    let own = ClusterQueue { max_notice: Some(seconds(600)), ..assertive("a", 8, "all") };
    let mut world = World::new(&[8]).team(own).team(queue("b", 8));
    world.run(Workload { stop_grace: seconds(30), ..saving("a/low", Some(3600), None) });
    world.submit(job("a/high", 1, 8).priority(1));
    assert_eq!(world.estimate("a/high"), Some(630));
    world.submit(job("b/small", 1, 4));
    world.wait(599);
    assert_eq!(world.why("a/high"), "It waits for 1 preempted job to stop.");
    world.let_victims_go();
    assert_eq!((&*world.running(), world.estimate("a/high")), ("a/high", None));
}

#[test]
fn no_notice_outlasts_the_time_limit() {
    let mut world = World::new(&[8]).team(assertive("a", 8, "all"));
    world.run(saving("a/low", Some(120), None).limit(61));
    world.submit(job("a/high", 1, 8).priority(1));
    assert_eq!(world.estimate("a/high"), Some(60));
}
