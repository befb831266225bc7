//! Limits for each user, the order of users, and budgets.

use std::collections::BTreeMap;

use super::build::*;
use super::random::{Chaos, Mix, for_seeds};
use super::world::World;
use crate::model::*;

/// Its user is the first letter of its name.
fn by(name: &str, pods: u32, gpus: i64) -> Workload {
    Workload { user: name[..1].into(), ..job(&format!("team/{name}"), pods, gpus) }
}

fn capped(most: u32) -> Limits {
    Limits { gpus_per_user: Some(most), ..Limits::default() }
}

fn fair() -> Limits {
    Limits { fair_users: Some(Span::days(7)), ..Limits::default() }
}

fn daily(gpu_seconds: i64) -> Limits {
    Limits { budget: Some(Budget { gpu_seconds, period: Period::Day }), ..Limits::default() }
}

#[test]
fn a_user_at_their_limit_holds_up_nobody_even_in_a_strict_queue() {
    let strict = ClusterQueue { strategy: Strategy::StrictFifo, limits: capped(8), ..queue("team", 24) };
    let mut world = World::new(&[8, 8, 8]).team(strict);
    for (name, pods) in [("a1", 1), ("a2", 1), ("c-huge", 2), ("b1", 1)] {
        world.submit(by(name, pods, 8));
    }
    world.submit(by("a-cpu", 1, 0));
    assert_eq!(world.running(), "team/a-cpu team/a1 team/b1");
    assert_eq!([world.cause("team/a2"), world.cause("team/c-huge")], [Cause::UserLimit, Cause::Never]);
    assert_eq!(
        world.why("team/a2"),
        "It needs 8 GPUs, and ClusterQueue team gives each user 8 GPUs at most; its submitter's other jobs have 8."
    );
    world.finish("team/a1");
    assert_eq!(world.running(), "team/a-cpu team/a2 team/b1");
}

#[test]
fn a_user_preempts_for_no_more_than_their_limit() {
    let mut world =
        World::new(&[8, 8]).team(ClusterQueue { limits: capped(8), ..assertive("team", 16, "lab") });
    ["a1", "b1"].into_iter().for_each(|name| world.run(by(name, 1, 8)));
    ["c1", "c2"].into_iter().for_each(|name| world.submit(by(name, 1, 8).priority(9)));
    assert_eq!(world.let_victims_go(), 1);
    assert_eq!((world.running(), world.cause("team/c2")), ("team/a1 team/c1".into(), Cause::UserLimit));
}

#[test]
fn an_elastic_gang_grows_only_to_its_users_limit() {
    let mut world = World::new(&[8, 8]).team(queue("team", 16));
    world.tell(Event::LocalQueue(LocalQueue { limits: capped(6), ..local("team", "team") }));
    world.submit(by("a1", 8, 2).elastic(1));
    assert_eq!(world.allocations[&id("team/a1")].admission.assignments[0].count, 3);
    world.tell(Event::LocalQueue(local("team", "team")));
    assert_eq!(world.allocations[&id("team/a1")].admission.assignments[0].count, 8);
}

#[test]
fn users_take_turns_by_their_recent_use_within_a_priority() {
    for is_local in [false, true] {
        let [outer, own] = if is_local { [Limits::default(), fair()] } else { [fair(), Limits::default()] };
        let mut world = World::new(&[8]).team(ClusterQueue { limits: outer, ..queue("team", 8) });
        world.tell(Event::LocalQueue(LocalQueue { limits: own, ..local("team", "team") }));
        world.run(by("a0", 1, 8));
        ["a1", "a2", "b1", "b2", "c1", "c2"].into_iter().for_each(|name| world.submit(by(name, 1, 2)));
        world.submit(by("a-urgent", 1, 2).priority(1));
        world.wait(3600);
        world.finish("team/a0");
        assert_eq!(world.running(), "team/a-urgent team/b1 team/b2 team/c1");
    }
}

#[test]
fn a_spent_budget_stops_new_jobs_until_it_renews_and_never_those_that_run() {
    let limited = ClusterQueue { limits: daily(800), ..queue("team", 8) };
    let mut world = World::new(&[8]).team(limited.clone());
    world.submit(by("a1", 1, 8));
    world.submit(by("b1", 1, 8));
    world.wait(99);
    assert_eq!(world.cause("team/b1"), Cause::Quota);
    world.wait(1);
    assert_eq!((world.running(), world.cause("team/b1")), ("team/a1".into(), Cause::Budget));
    world.finish("team/a1");

    // A new leader goes on from what was stored.
    let account = world.scheduler.cluster_queue_account("team").unwrap().clone();
    world.queues.insert("team".into(), ClusterQueue { account, ..limited });
    world.scheduler = world.rebuilt(&mut fastrand::Rng::with_seed(0));
    world.settle();
    world.wait(86_400 - 101);
    assert_eq!(world.running(), "");
    world.wait(1);
    assert_eq!(world.running(), "team/b1");
}

fn gpus_by_user(world: &World) -> BTreeMap<(Name, Name), Amount> {
    let mut held = BTreeMap::<_, Amount>::new();
    for (id, Allocation { admission, .. }) in &world.allocations {
        let gpus = admission.assignments.iter().map(|it| it.usage.gpus()).sum::<Amount>();
        *held.entry((admission.cluster_queue.clone(), world.workloads[id].user.clone())).or_default() += gpus;
    }
    held
}

#[test]
fn nothing_is_given_past_a_limit_and_nothing_stays_out_of_line_without_one() {
    // In the last, a gang that has GPUs grows by pods that have none, after its budget is spent.
    for_seeds((0..60).chain([130]), |seed| {
        let mix = Mix { preemption: true, reservations: true, trimmings: true, elastic: seed % 2 == 0 };
        let mut chaos = Chaos::new(seed, mix);
        chaos.has_users = true;
        let mut all = BTreeMap::<Name, Limits>::new();
        for at in 0..chaos.world.queues.len() {
            let limits = Limits {
                gpus_per_user: chaos.random.bool().then(|| chaos.random.u32(2..12)),
                fair_users: chaos.random.bool().then_some(seconds(100)),
                ..if chaos.random.bool() { daily(chaos.random.i64(0..1500)) } else { Limits::default() }
            };
            let name = format!("q{at}");
            chaos.world.tell(Event::LocalQueue(LocalQueue { limits, ..local(&name, &name) }));
            all.insert(name.into(), limits);
        }
        for _ in 0..80 {
            for decision in chaos.step() {
                let (workload, admission, sets) = match decision {
                    Decision::Admit { workload, admission, .. } => (workload, admission, usize::MAX),
                    // Only the first pod set is given anything.
                    Decision::Grow { workload, admission } => (workload, admission, 1),
                    _ => continue,
                };
                let (world, name) = (&chaos.world, &admission.cluster_queue);
                let account = world.scheduler.local_queue_account(&world.workloads[&workload].queue).unwrap();
                let is_spent = all[name].budget.is_some_and(|it| account.has_spent(it, world.now));
                let mut given = admission.assignments.iter().take(sets);
                assert!(!is_spent || given.all(|it| it.usage.gpus() == Amount::ZERO));
            }
            for ((queue, user), gpus) in gpus_by_user(&chaos.world) {
                let most = all[&queue].gpus_per_user;
                assert!(most.is_none_or(|most| gpus <= units(most.into())), "{user} has {gpus:?} in {queue}");
            }
        }
    });
}
