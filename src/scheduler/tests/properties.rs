//! What holds in every random cluster. In all of these, `World` also checks each admission against
//! every limit and node, and audits the ledgers after each step.

use std::collections::BTreeMap;

use super::build::*;
use super::random::{Chaos, Mix, for_seeds};
use crate::model::*;
use crate::scheduler::Scheduler;
use crate::scheduler::base::{Tense, View};
use crate::scheduler::cache::{Cache, Ledgers, Reservation};

const STEPS: usize = 60;
const EVERYTHING: Mix = Mix { preemption: true, reservations: true, trimmings: true, elastic: false };

fn acts(decisions: &[Decision]) -> Vec<&Decision> {
    let acts = |decision: &&Decision| {
        matches!(
            decision,
            Decision::Admit { .. }
                | Decision::Place { .. }
                | Decision::Evict { .. }
                | Decision::Grow { .. }
                | Decision::Shrink { .. }
        )
    };
    decisions.iter().filter(acts).collect()
}

/// What is held now, on each node and in each queue and cohort.
fn ledgers(scheduler: &mut Scheduler) -> BTreeMap<String, Amount> {
    scheduler.refresh();
    let (mut ledgers, cache) = (BTreeMap::new(), &scheduler.cache);
    for (_, node, info) in cache.nodes().iter() {
        let name = |resource| format!("{node} {}", cache.units().resource_name(resource));
        // Which terms of anti-affinity are still remembered depends on the past.
        let resources = info.resources.iter().filter(|entry| !entry.resource.is_mark());
        ledgers.extend(resources.map(|entry| (name(entry.resource), entry.allocatable - entry.now)));
    }
    let queues = cache.config().queues().iter().map(|(id, name, _)| (name, id));
    for (owner, id) in queues.chain(cache.ledger().cohorts().iter().map(|(name, id)| (name, *id))) {
        for account in &cache.ledger()[id].accounts {
            let (flavor, resource) = cache.units().names(account.cell);
            ledgers.insert(format!("{owner} {flavor} {resource}"), account.now);
        }
    }
    ledgers.retain(|_, used| *used != Amount::ZERO);
    ledgers
}

#[test]
fn a_rebuilt_scheduler_has_the_same_ledgers() {
    for_seeds(0..60, |seed| {
        let mut chaos = Chaos::new(seed, EVERYTHING);
        for step in 0..STEPS {
            chaos.step();
            if step % 6 == 0 {
                let mut rebuilt = chaos.world.rebuilt(&mut chaos.random);
                assert_eq!(ledgers(&mut rebuilt), ledgers(&mut chaos.world.scheduler));
                rebuilt.pass(chaos.world.now);
                assert_eq!(rebuilt.audit(), Ok(()));
            }
        }
    });
}

#[test]
fn the_same_events_give_the_same_decisions() {
    for_seeds(0..10, |seed| {
        let [first, second] = [(); 2].map(|()| {
            let mut chaos = Chaos::new(seed, EVERYTHING);
            (0..STEPS).flat_map(|_| chaos.step()).collect::<Vec<_>>()
        });
        assert_eq!(first, second);
    });
}

#[test]
fn a_scheduler_without_notices_decides_the_same() {
    for_seeds(0..80, |seed| {
        let mix = Mix { preemption: seed % 4 == 0, elastic: seed % 3 == 0, ..EVERYTHING };
        let [mut told, mut untold] = [(); 2].map(|()| Chaos::new(seed, mix));
        untold.world.scheduler = std::mem::take(&mut untold.world.scheduler).without_notices();
        // One event at a time, because the timer of a notice brings a pass forward.
        for chaos in [&mut told, &mut untold] {
            for _ in 0..2 * STEPS {
                chaos.happen();
                chaos.world.settle();
            }
        }
        assert_eq!(acts(&told.world.heard), acts(&untold.world.heard));
    });
}

#[test]
fn nothing_that_fits_is_left_waiting() {
    for_seeds(0..60, |seed| {
        let mut chaos = Chaos::new(seed, Mix::default());
        for _ in 0..STEPS {
            chaos.step();
            let world = &chaos.world;
            for waiting in
                world.workloads.values().filter(|workload| !world.allocations.contains_key(&workload.id))
            {
                let flavors = &world.queues[&waiting.queue.namespace].groups[0].flavors;
                assert!(
                    !flavors.iter().any(|f| world.would_fit(waiting, &f.flavor, &[])),
                    "{:?} fits",
                    waiting.id
                );
            }
        }
    });
}

#[test]
fn a_sweep_finds_no_missed_wake_up() {
    // In 158, the victim that loses least is too small. In the last three, a sweep forgets a term of
    // anti-affinity that selects a preemptor.
    for_seeds((0..120).chain([158, 2436, 4348, 7608]), |seed| {
        let mut chaos =
            Chaos::new(seed, Mix { preemption: seed % 2 == 0, trimmings: true, ..Mix::default() });
        for step in 0..STEPS {
            chaos.step();
            if step % 4 == 0 {
                chaos.world.scheduler.sweep();
                assert_eq!(acts(&chaos.world.settle()), [] as [&Decision; 0]);
            }
        }
    });
}

#[test]
fn every_waiting_workload_has_been_told_why() {
    for_seeds(0..60, |seed| {
        let mut chaos = Chaos::new(seed, EVERYTHING);
        for step in 0..STEPS {
            chaos.step();
            let world = &mut chaos.world;
            for id in world.workloads.keys().filter(|id| !world.allocations.contains_key(id)) {
                assert!(
                    world.told(&id.0).is_some() && world.scheduler.blocker(id).is_some(),
                    "{id:?} does not know why"
                );
            }
            if step % 16 == 0 {
                world.scheduler.sweep();
            }
        }
    });
}

#[test]
fn every_victim_was_needed_and_together_they_suffice() {
    let checked = std::cell::Cell::new(0);
    // In the last two, a nomination is taken over in the pass that made it.
    for_seeds((0..100).chain([100, 514]), |seed| {
        let mut chaos = Chaos::new(seed, Mix { preemption: true, ..Mix::default() });
        for _ in 0..STEPS {
            chaos.step();
            chaos.world.let_victims_go();
            let job = chaos.job();
            let cache = &chaos.world.scheduler.cache;
            let quiet = cache.nominations().is_empty() && cache.holders().leaving.is_empty();
            chaos.world.note(Event::Workload(job.clone()));
            let (decisions, world) = (chaos.world.settle(), &chaos.world);
            let victims = acts(&decisions).into_iter().map(|decision| match decision {
                Decision::Evict { workload, why: Eviction::Preempted { by, reason } } if *by == job.id => {
                    Some((workload.clone(), *reason))
                }
                _ => None,
            });
            let Some(victims) = victims.collect::<Option<Vec<_>>>().filter(|all| quiet && !all.is_empty())
            else {
                continue;
            };
            let nomination = world.scheduler.cache.nominations().of(world.scheduler.find(&job.id).unwrap());
            let nomination = nomination.expect("it has evicted others for nothing");
            let (flavor, all) =
                (&nomination.plan.choice.flavor_names()[0], victims.iter().map(|victim| victim.0.clone()));
            assert!(world.would_fit(&job, flavor, &all.clone().collect::<Vec<_>>()));
            // To take back what it has lent, a queue must first get within its own quota.
            let reclaims = victims.iter().any(|victim| victim.1 != PreemptionReason::InClusterQueue);
            for (spared, _) in
                victims.iter().filter(|victim| !reclaims || victim.1 != PreemptionReason::InClusterQueue)
            {
                let others: Vec<_> = all.clone().filter(|other| other != spared).collect();
                assert!(!world.would_fit(&job, flavor, &others), "{spared:?} was not needed");
                checked.set(checked.get() + 1);
            }
        }
    });
    assert!(checked.get() > 100, "only {} victims were checked", checked.get());
}

#[test]
fn with_no_new_input_evictions_stop() {
    for_seeds(0..150, |seed| {
        let mut chaos = Chaos::new(seed, Mix { reservations: seed % 3 == 0, ..EVERYTHING });
        for _ in 0..3 {
            (0..STEPS / 3).for_each(|_| drop(chaos.step()));
            let calm = (0..60).any(|_| {
                chaos.world.wait(30);
                chaos.world.scheduler.sweep();
                chaos.world.settle();
                chaos.world.let_victims_go() == 0
            });
            assert!(
                calm,
                "still evicting: {:?}",
                chaos.world.evictions().iter().rev().take(12).collect::<Vec<_>>()
            );
        }
    });
}

/// Fails if an estimate moves back or is missed. Returns how many were kept, and how often one was passed.
fn estimates_hold(seed: u64) -> (usize, usize) {
    let (mut kept, mut passed) = (0, 0);
    let mut chaos = Chaos::new(seed, Mix { reservations: true, ..Mix::default() });
    let (mut promised, mut ends) = (BTreeMap::<WorkloadId, Time>::new(), BTreeMap::<WorkloadId, Time>::new());
    for _ in 0..150 {
        let from = chaos.world.heard.len();
        if chaos.random.bool() {
            let job = chaos.job().priority(0);
            chaos.world.note(Event::Workload(job));
        }
        let (world, random) = (&mut chaos.world, &mut chaos.random);
        let now = world.now;
        ends.extract_if(.., |_, end| *end <= now).for_each(|(id, _)| world.note(Event::WorkloadGone(id)));
        world.settle();
        while world.let_victims_go() > 0 {}
        for decision in &world.heard[from..] {
            match decision {
                Decision::Estimate { workload, start: Some(start) }
                    if !world.allocations.contains_key(workload) =>
                {
                    assert!(promised.insert(workload.clone(), *start).is_none_or(|before| *start <= before));
                }
                Decision::Admit { workload, .. } => {
                    let limit = world.workloads[workload].time_limit.map_or(300, |limit| limit.num_seconds());
                    ends.insert(
                        workload.clone(),
                        world.now + seconds(if random.bool() { limit } else { random.i64(1..=limit) }),
                    );
                    match promised.remove(workload) {
                        Some(_) => kept += 1,
                        None => passed += promised.len(),
                    }
                }
                Decision::Evict { workload, .. } => drop(ends.remove(workload)),
                _ => {}
            }
        }
        assert!(promised.values().all(|start| *start > world.now), "at {}, late: {promised:?}", world.now);
        world.now = ends.values().copied().fold(world.now + seconds(random.i64(1..20)), Time::min);
    }
    (kept, passed)
}

#[test]
fn backfill_never_delays_a_reserved_start() {
    let sums = std::cell::Cell::new((0, 0));
    for_seeds(0..100, |seed| {
        let (kept, passed) = estimates_hold(seed);
        sums.update(|sums| (sums.0 + kept, sums.1 + passed));
    });
    let (kept, passed) = sums.get();
    assert!(kept > 100 && passed > 100, "{kept} reservations, passed {passed} times");
}

#[test]
fn lifting_what_ends_in_sums_leaves_the_quota_that_lifting_each_workload_does() {
    for_seeds(0..60, |seed| {
        let mut chaos = Chaos::new(seed, Mix { elastic: seed % 2 == 0, ..EVERYTHING });
        for _ in 0..STEPS {
            chaos.step();
            let cache = &mut chaos.world.scheduler.cache;
            for key in cache.workloads().ids() {
                let Some(Reservation { plan, start, .. }) = cache.reservations().of(key).cloned() else {
                    continue;
                };
                let shortfalls = |cache: &Cache| {
                    let view = View::new(Tense::Later, View::FOR_EVER);
                    let asks = plan
                        .choice
                        .charge
                        .iter()
                        .flat_map(|(cell, _)| (1..30).map(move |n| (cell, units(n))));
                    let short = asks.map(|(cell, ask)| cache.ledger().short_of(plan.queue, cell, ask, &view));
                    Vec::from_iter(short.map(|short| short.map(|short| short.by)))
                };
                let in_sums = shortfalls(&cache.trial_at(&plan, start, Ledgers::QUOTA));
                let ends =
                    cache.holders().staying.keys().filter(|end| start.is_none_or(|start| end.0 <= start));
                let (ends, mut trial) = (Vec::from_iter(ends.copied()), cache.trial());
                ends.into_iter().for_each(|(_, key)| trial.lift(key, Ledgers::QUOTA));
                assert_eq!(in_sums, shortfalls(&trial));
            }
        }
    });
}

#[test]
fn a_gang_grows_though_its_queue_has_lost_the_flavor_of_another_pod_set() {
    let mut chaos = Chaos::new(1065, Mix { preemption: false, elastic: true, ..EVERYTHING });
    (0..STEPS).for_each(|_| drop(chaos.step()));
}

#[test]
fn a_reservation_that_moves_starts_over_no_other() {
    assert!(estimates_hold(1221).0 > 0);
}

#[test]
fn a_preemptible_job_delays_no_reserved_start() {
    assert!(estimates_hold(2824).0 > 0);
}

#[test]
fn a_younger_reservation_changes_nothing_for_an_older_one_under_lending_limits() {
    assert!(estimates_hold(5501).0 > 0);
}

#[test]
fn a_reservation_that_is_booked_again_under_lending_limits_delays_no_younger_one() {
    assert!(estimates_hold(7692).0 > 0);
}

#[test]
fn elastic_gangs_keep_the_ledgers_miss_no_wake_up_and_come_to_rest() {
    for_seeds(0..90, |seed| {
        let reservations = seed % 3 == 0;
        let mut chaos = Chaos::new(seed, Mix { elastic: true, reservations, ..EVERYTHING });
        for step in 0..STEPS {
            chaos.step();
            if step % 6 == 0 {
                let mut rebuilt = chaos.world.rebuilt(&mut chaos.random);
                assert_eq!(ledgers(&mut rebuilt), ledgers(&mut chaos.world.scheduler));
                assert_eq!(rebuilt.audit(), Ok(()));
                chaos.world.scheduler.sweep();
                let decisions = chaos.world.settle();
                assert!(reservations || acts(&decisions).is_empty(), "a sweep found {decisions:?}");
            }
        }
        let calm = (0..60).any(|_| {
            chaos.world.wait(30);
            chaos.world.let_spare_pods_go() + chaos.world.let_victims_go() == 0
        });
        assert!(calm, "still shrinking or evicting");
    });
}
