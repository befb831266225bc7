//! Gangs that hold quota while an autoscaler adds their nodes.

use super::build::*;
use super::random::{Chaos, Mix, for_seeds};
use super::world::World;
use crate::model::*;

fn flavor(name: &str, autoscale: Option<bool>) -> Event {
    Event::Flavor(Flavor {
        name: name.into(),
        node_labels: labels(&[("pool", name)]),
        autoscale,
        ..Flavor::default()
    })
}

fn comes(name: &str, pool: &str) -> Event {
    Event::Node(Node { labels: labels(&[("pool", pool)]), ..node(name, 8) })
}

/// No node yet, and the flavor `any` autoscaled.
fn empty_pool() -> World {
    let mut world = World::new(&[]);
    world.note(flavor("any", Some(true)));
    world
}

/// For how many of its pods room is kept, if it waits for an autoscaler.
fn found(world: &mut World, name: &str) -> Option<u32> {
    world.scheduler.scale_up(&id(name)).map(|it| it.found)
}

#[test]
fn a_gang_takes_its_quota_and_keeps_each_node_that_comes_from_later_jobs() {
    let mut world = empty_pool().team(queue("a", 24)).team(queue("b", 8));
    world.submit(job("a/gang", 3, 8));
    world.submit(job("a/beyond", 1, 8));
    world.wait(1);
    world.submit(job("b/small", 1, 1).priority(9));
    assert_eq!([world.cause("a/gang"), world.cause("a/beyond")], [Cause::ScalingUp, Cause::Quota]);
    let waiting = world.scheduler.backlog("a").gpus_by_cause;
    assert_eq!(waiting, [(Cause::ScalingUp, units(24)), (Cause::Quota, units(8))].into());
    world.tell(comes("n0", "any"));
    world.tell(comes("n1", "any"));
    assert!(world.told("a/gang").unwrap().to_string().contains("2 of 3 nodes have come"));
    assert_eq!((world.running(), found(&mut world, "b/small")), (String::new(), Some(0)));

    let mut successor = world.rebuilt(&mut fastrand::Rng::with_seed(0));
    successor.pass(world.now);
    assert_eq!(successor.scale_up(&id("a/gang")), world.scheduler.scale_up(&id("a/gang")));

    world.tell(Event::NodeGone("n0".into()));
    assert_eq!(found(&mut world, "a/gang"), Some(1));
    world.finish("a/gang");
    assert_eq!(world.running(), "b/small");
}

#[test]
fn a_flavor_decides_for_itself_and_otherwise_follows_the_cluster() {
    for (says, has_autoscaler, scales) in
        [(None, false, false), (None, true, true), (Some(false), true, false), (Some(true), false, true)]
    {
        let mut world = World::new(&[]).team(queue("a", 8));
        world.note(flavor("any", says));
        world.submit(job("a/job", 1, 8));
        world.tell(Event::Autoscaler(has_autoscaler));
        assert_eq!(found(&mut world, "a/job").is_some(), scales, "{says:?} {has_autoscaler}");
        assert_eq!(world.scheduler.never(&job("a/job", 1, 8)).is_none(), scales);
    }
}

#[test]
fn idle_nodes_of_any_flavor_come_first_and_an_exhausted_flavor_is_passed_over() {
    let mut world = World::new(&[]);
    ["spot", "dear"].into_iter().for_each(|name| world.note(flavor(name, Some(true))));
    world.note(comes("idle", "dear"));
    let mut world =
        world.team(ClusterQueue { groups: groups(&[("spot", 99), ("dear", 99)]), ..queue("a", 0) });
    world.run(job("a/first", 1, 8));
    let asks = |world: &mut World, name: &str, exhausted: &[&str]| {
        world.submit(
            job(name, 1, 8).shaped(|shape| shape.exhausted = exhausted.iter().map(|&it| it.into()).collect()),
        );
        world.scheduler.scale_up(&id(name)).map(|it| it.flavors.join(" "))
    };
    assert_eq!(asks(&mut world, "a/second", &[]).as_deref(), Some("spot"));
    assert_eq!(asks(&mut world, "a/third", &["spot"]).as_deref(), Some("dear"));
    assert_eq!(asks(&mut world, "a/fourth", &["spot", "dear"]), None);
}

#[test]
fn a_job_preempts_for_quota_but_not_for_room_that_can_be_added() {
    let mut world = empty_pool().team(assertive("a", 16, "lab"));
    world.tell(comes("n0", "any"));
    world.run(job("a/low", 1, 8));
    world.submit(job("a/high", 1, 8).priority(5));
    assert_eq!((found(&mut world, "a/high"), world.evictions().len()), (Some(0), 0));
    world.submit(job("a/top", 2, 8).priority(9));
    assert_eq!(world.let_victims_go(), 2);
    assert_eq!(found(&mut world, "a/top"), Some(1));
}

#[test]
fn a_job_that_names_its_node_preempts_for_room_and_asks_for_no_other() {
    let mut world = empty_pool().team(assertive("a", 16, "lab"));
    world.tell(Event::Node(Node { labels: labels(&[("pool", "any"), (HOSTNAME, "n0")]), ..node("n0", 8) }));
    world.run(job("a/low", 1, 8));
    let pinned = job("a/pinned", 1, 8).shaped(|shape| shape.node_selector = labels(&[(HOSTNAME, "n0")]));
    world.submit(pinned.priority(5));
    assert_eq!((found(&mut world, "a/pinned"), world.let_victims_go()), (None, 1));
    assert_eq!(world.nodes_of("a/pinned"), "n0");
}

#[test]
fn no_nodes_are_asked_for_while_pods_of_a_fixed_flavor_have_no_room() {
    let mut world = empty_pool();
    world.note(flavor("fixed", None));
    let mut world = world.team(ClusterQueue { groups: groups(&[("fixed", 8), ("any", 8)]), ..queue("a", 0) });
    let mut mixed = job("a/mixed", 1, 8).shaped(|shape| shape.node_selector = labels(&[("pool", "any")]));
    let launcher = job("a/launcher", 1, 0).shaped(|shape| shape.node_selector = labels(&[("pool", "fixed")]));
    mixed.pod_sets.push(PodSet { name: "launcher".into(), ..launcher.pod_sets[0].clone() });
    world.submit(mixed);
    assert!(world.allocations.is_empty());
    world.tell(comes("small", "fixed"));
    assert_eq!(world.scheduler.scale_up(&id("a/mixed")).unwrap().pod_sets, [("main".into(), 1)]);
    world.tell(comes("large", "any"));
    assert_eq!(world.nodes_of("a/mixed"), "large small");
}

/// `World` also holds every decision to each limit and node, and audits the ledgers.
#[test]
fn with_an_autoscaler_no_wake_up_is_missed_and_every_gang_with_quota_starts_once_nodes_abound() {
    let asked = std::cell::Cell::new(0);
    for_seeds(0..80, |seed| {
        let mut chaos = Chaos::new(
            seed,
            Mix { preemption: seed % 2 == 0, reservations: seed % 3 == 0, trimmings: true, ..Mix::default() },
        );
        chaos.world.tell(Event::Autoscaler(true));
        for step in 0..60 {
            chaos.step();
            if step % 4 == 0 && seed % 3 != 0 {
                chaos.world.scheduler.sweep();
                let is_act = |it: &Decision| {
                    matches!(it, Decision::Admit { .. } | Decision::Place { .. } | Decision::Evict { .. })
                };
                assert_eq!(chaos.world.settle().into_iter().find(is_act), None);
            }
        }
        let world = &mut chaos.world;
        asked.set(asked.get() + world.scheduler.placing().count());
        for at in 0..4 * world.workloads.len() {
            world.note(Event::Node(Node {
                labels: labels(&[(RACK, "c"), ("age", "new")]),
                ..node(&format!("new{at}"), 8)
            }));
        }
        world.settle();
        assert_eq!(world.scheduler.placing().next(), None);
    });
    assert!(asked.get() > 0);
}
