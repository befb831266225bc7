//! Lending between queues, fair sharing, and the depth of cohorts.

use super::build::*;
use super::world::World;
use crate::model::PreemptionReason::*;
use crate::model::*;

fn fair(gpus: &[i64]) -> World {
    let strategies = vec![FairStrategy::LessThanOrEqualToFinalShare, FairStrategy::LessThanInitialShare];
    World::with(Settings { fair_sharing: Some(strategies), ..Settings::default() }, gpus)
}

fn member(name: &str, gpus: i64, cohort: &str, reclaim: Victims) -> ClusterQueue {
    ClusterQueue {
        preemption: Preemption { reclaim, ..Preemption::default() },
        ..assertive(name, gpus, cohort)
    }
}

/// A strict queue with a quota of two runs a job of one, and a job of two waits behind it.
fn strict_owner(reclaim: Victims, spare: i64, never_preempts: bool) -> World {
    let mut owner = ClusterQueue { strategy: Strategy::StrictFifo, ..member("owner", 2, "all", reclaim) };
    gpu_quota(&mut owner).borrowing_limit = Some(units(0));
    let others =
        [("slack", spare), ("guest", 0)].map(|(name, gpus)| member(name, gpus, "all", Victims::Never));
    let mut world = others.into_iter().fold(World::new(&[8]).team(owner), World::team);
    world.run(job("owner/small", 1, 1));
    world.submit(job("owner/large", 1, 2).shaped(|shape| shape.never_preempts = never_preempts));
    world
}

#[test]
fn a_strict_queue_lends_nothing_that_it_waits_for_and_may_not_get_back() {
    for (reclaim, never_preempts) in
        [(Victims::Never, false), (Victims::LowerPriority, false), (Victims::Any, true)]
    {
        let mut world = strict_owner(reclaim, 0, never_preempts);
        world.submit(job("guest/job", 1, 1));
        assert_eq!(world.told("guest/job"), Some(&Blocker::NotLent));
        world.finish("owner/small");
        assert_eq!(world.running(), "owner/large");
    }
}

#[test]
fn a_borrower_cannot_reserve_what_a_strict_queue_waits_for() {
    let eager = ClusterQueue { reserve_after: Some(seconds(0)), ..member("eager", 0, "all", Victims::Never) };
    let mut world = strict_owner(Victims::Never, 0, false).team(eager);
    world.submit(job("eager/job", 1, 1));
    world.finish("owner/small");
    assert_eq!(world.running(), "owner/large");
    world.finish("owner/large");
    assert_eq!(world.running(), "eager/job");
}

#[test]
fn a_strict_queue_lends_what_it_is_sure_to_get_back() {
    let mut world = strict_owner(Victims::Any, 0, false);
    world.run(job("guest/job", 1, 1));
    world.finish("owner/small");
    world.let_victims_go();
    assert_eq!(world.running(), "owner/large");
}

#[test]
fn what_a_strict_queue_does_not_wait_for_is_still_lent() {
    let mut world = strict_owner(Victims::Never, 3, false);
    world.run(job("guest/first", 1, 3));
    world.submit(job("guest/second", 1, 1));
    assert_eq!(world.told("guest/second"), Some(&Blocker::NotLent));
    world.finish("owner/large");
    assert_eq!(world.running(), "guest/first guest/second owner/small");
}

#[test]
fn a_strict_queue_keeps_no_other_from_its_own_quota() {
    let mut world = strict_owner(Victims::Never, 3, false);
    world.run(job("guest/job", 1, 3));
    world.run(job("slack/own", 1, 1));
    assert_eq!(world.evictions(), []);
}

#[test]
fn a_job_that_can_never_start_keeps_nothing_from_borrowers() {
    let mut world = strict_owner(Victims::Never, 0, false);
    world.submit(job("owner/huge", 1, 3).priority(1));
    world.run(job("guest/job", 1, 1));
    assert_eq!(world.cause("owner/huge"), Cause::Never);
}

#[test]
fn queues_of_no_weight_share_evenly_and_yield_to_all_others() {
    let weightless = |name| ClusterQueue { weight: Some(units(0)), ..member(name, 0, "all", Victims::Any) };
    let mut world =
        fair(&[8]).team(weightless("a")).team(weightless("b")).team(member("c", 0, "all", Victims::Any));
    world.tell(Event::Cohort(Cohort { groups: groups(&[("any", 8)]), ..cohort("all", None) }));
    world.run(job("a/dear", 1, 4).priority(9));
    world.run(job("a/cheap", 1, 4));
    world.submit(job("b/job", 1, 4));
    while world.let_victims_go() > 0 {}
    assert_eq!(
        (world.running().as_str(), world.evictions()),
        ("a/dear b/job", vec![("a/cheap", InCohortFairSharing)])
    );
    assert_eq!(world.scheduler.cluster_queue("a").unwrap().weighted_share, Some(i64::MAX));
    world.submit(job("c/job", 1, 8));
    while world.let_victims_go() > 0 {}
    assert_eq!(world.running(), "c/job");
}

#[test]
fn a_queue_takes_its_own_gpus_back_while_it_borrows_cpus() {
    // With one node, it lacks room as well as quota.
    for nodes in [&[8, 8][..], &[8]] {
        let mut owner = member("owner", 8, "all", Victims::Any);
        (owner.groups[0].flavors[0].quotas[1].nominal, owner.weight) = (units(0), Some(units(0)));
        let mut world = fair(nodes).team(owner).team(member("guest", 0, "all", Victims::Any));
        world.run(job("guest/job", 1, 8));
        world.submit(job("owner/job", 1, 8));
        while world.let_victims_go() > 0 {}
        assert_eq!(world.evictions(), [("guest/job", InCohortReclamation)]);
        assert_eq!((world.running().as_str(), world.cause("guest/job")), ("owner/job", Cause::Quota));
        world.run(job("owner/brief", 1, 0));
        world.finish("owner/brief");
        assert_eq!(world.running(), "owner/job", "the guest has no right to them, whatever the shares");
    }
}

#[test]
fn borrowers_are_taken_from_the_local_queue_that_has_used_most() {
    for world in [World::new(&[16, 16]), fair(&[16, 16])] {
        let shared = ClusterQueue { usage_based: true, ..member("heavy", 8, "all", Victims::Never) };
        let mut world = world.team(shared).team(member("owner", 8, "all", Victims::Any));
        world.tell(Event::LocalQueue(local("light", "heavy")));
        world.run(job("heavy/job", 1, 10).priority(9));
        world.run(job("light/job", 1, 6));
        world.wait(3600);
        world.submit(job("owner/job", 1, 5));
        assert_eq!(world.evictions(), [("heavy/job", InCohortReclamation)]);
    }
}

#[test]
fn between_equal_shares_the_lower_priority_goes() {
    for (first, second) in [("a", "b"), ("b", "a")] {
        let teams =
            [("a", 0), ("b", 0), ("owner", 8)].map(|(name, gpus)| member(name, gpus, "all", Victims::Any));
        let mut world = teams.into_iter().fold(fair(&[8, 8]), World::team);
        world.run(job(&format!("{first}/low"), 1, 4).priority(1));
        world.run(job(&format!("{second}/high"), 1, 4).priority(2));
        world.submit(job("owner/job", 1, 4));
        assert_eq!(world.evictions(), [(&*format!("{first}/low"), InCohortReclamation)]);
    }
}

#[test]
fn nested_cohorts_end_at_their_weights_however_the_jobs_arrive() {
    const TEAMS: [&str; 4] = ["casual", "chemistry", "physics", "language"];
    // With 4 in a round, each queue's next job arrives beside the others'.
    for (at_once, start) in
        [1, 4, 24].into_iter().flat_map(|at_once| (0..4).map(move |start| (at_once, start)))
    {
        let mut world = fair(&[16]);
        world.tell(Event::Cohort(Cohort { groups: groups(&[("any", 12)]), ..cohort("root", None) }));
        world.tell(Event::Cohort(cohort("research", Some("root"))));
        for (name, millis) in TEAMS.into_iter().zip([500, 1000, 1000, 2000]) {
            let (parent, reclaim) = if name == "casual" {
                ("root", Victims::Never)
            } else {
                ("research", Victims::LowerPriority)
            };
            let own = format!("{name}-group");
            world.tell(Event::Cohort(Cohort {
                weight: Amount::from_millis(millis),
                ..cohort(&own, Some(parent))
            }));
            world = world.team(member(name, 0, &own, reclaim));
        }
        for team in ["casual", "physics"] {
            (0..6).for_each(|at| world.run(job(&format!("{team}/low-{at}"), 1, 1).priority(-1)));
        }
        for at in 0..24 {
            let job = world.stamp(job(&format!("{}/high-{at}", TEAMS[(start + at) % 4]), 1, 1).priority(100));
            world.note(Event::Workload(job));
            if (at + 1) % at_once == 0 {
                world.settle();
            }
        }
        while world.let_victims_go() > 0 {}
        let admitted = TEAMS.map(|name| world.scheduler.cluster_queue(name).unwrap().admitted);
        assert_eq!((admitted, world.evictions().len()), ([4, 2, 2, 4], 6), "{at_once} at once, from {start}");
    }
}

#[test]
fn a_queue_below_too_many_cohorts_is_inactive_and_stops_no_other() {
    let level = |depth: usize| format!("level-{depth}");
    let mut world = World::new(&[8]).team(assertive("last", 4, &level(MAX_COHORT_DEPTH))).team(assertive(
        "deep",
        4,
        &level(MAX_COHORT_DEPTH + 1),
    ));
    let link = |depth| Event::Cohort(cohort(&level(depth), Some(&level(depth - 1))));
    (2..=MAX_COHORT_DEPTH + 1).for_each(|depth| world.note(link(depth)));
    world.run(job("last/job", 1, 4));
    world.submit(job("deep/job", 1, 4));
    assert_eq!(
        world.why("deep/job"),
        "ClusterQueue deep is inactive: cohort level-33 is nested deeper than the limit of 32."
    );

    world.tell(Event::Cohort(cohort(&level(2), None)));
    assert_eq!(world.running(), "deep/job last/job");

    (MAX_COHORT_DEPTH + 2..10_000).for_each(|depth| world.note(link(depth)));
    assert!(!world.scheduler.is_busy(), "cohorts beyond the limit cause no work");
    assert_eq!(world.scheduler.take_changed().cohorts.len(), MAX_COHORT_DEPTH);
    assert_eq!(world.scheduler.cohort(&level(9_999)).unwrap().inactive.unwrap().0, "CohortTooDeep");
}
