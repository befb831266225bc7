//! Anti-affinity between jobs and strangers, and taints.

use std::sync::Arc;

use super::build::*;
use super::world::World;
use crate::model::*;

fn labelled(uid: &str, node: &str, app: &str, avoids: Option<&str>) -> Event {
    Event::Occupant(Occupant { identity: identity("a", app, avoids), ..stranger(uid, node, 1) })
}

#[test]
fn jobs_that_repel_each_other_get_different_nodes_or_wait_whole() {
    let mut world = World::new(&[8; 4]).team(queue("a", 32));
    world.submit(job("a/1", 1, 2).app("loner", Some("loner")));
    world.submit(job("a/2", 2, 2).app("loner", Some("loner")));
    world.submit(job("a/3", 2, 2).app("loner", Some("loner")));
    assert_eq!([world.nodes_of("a/1"), world.nodes_of("a/2"), world.nodes_of("a/3")], ["n0", "n1 n2", ""]);
    assert_eq!(world.cause("a/3"), Cause::Capacity);
    assert!(world.why("a/3").contains("Anti-affinity with other pods rules out 3 nodes"));
    world.finish("a/1");
    assert_eq!(world.nodes_of("a/3"), "n0 n3");
}

#[test]
fn it_holds_whichever_of_the_two_asked_and_whichever_came_first() {
    let pair = [job("a/plain", 1, 1).app("web", None), job("a/shy", 1, 1).app("train", Some("web"))];
    for [first, second] in [[0, 1], [1, 0]] {
        let mut world = World::new(&[8, 8]).team(queue("a", 16));
        world.submit(pair[first].clone());
        world.submit(pair[second].clone());
        assert_eq!([first, second].map(|at| world.nodes_of(&pair[at].id.0)), ["n0", "n1"]);
    }
}

#[test]
fn it_holds_against_pods_that_no_queue_manages() {
    let mut world = World::new(&[8; 3]).team(queue("a", 16));
    world.tell(labelled("database", "n0", "database", None));
    world.tell(labelled("cache", "n1", "cache", Some("train")));
    world.submit(job("a/job", 1, 1).app("train", Some("database")));
    assert_eq!(world.nodes_of("a/job"), "n2");

    world.tell(labelled("late", "n2", "database", None));
    assert!(world.heard.contains(&Decision::Broken { workload: id("a/job") }));
    world.tell(labelled("database", "n0", "relabelled", None));
    let moved = world.scheduler.replace(&id("a/job"), &[], &[], world.now).unwrap();
    assert_eq!(moved.assignments[0].node_assignment, NodeAssignment::Placed(vec![("n0".into(), 1)]));
}

#[test]
fn a_term_reaches_the_namespaces_that_it_selects() {
    let mut world = World::new(&[8]).team(queue("a", 8)).team(queue("b", 8));
    world.run(job("b/web", 1, 1).app("web", None));
    world.run(job("a/near", 1, 1).app("train", Some("web")));
    world.tell(Event::Namespace("b".into(), labels(&[("noisy", "yes")])));
    let mut far = job("a/far", 1, 1).app("train", Some("web"));
    let identity = Arc::make_mut(far.pod_sets[0].identity.as_mut().unwrap());
    identity.terms[0].pods[0].namespace_selector = Some(Selector::exactly(&labels(&[("noisy", "yes")])));
    world.submit(far);
    assert_eq!(world.running(), "a/near b/web");
    world.tell(Event::Namespace("b".into(), labels(&[])));
    assert_eq!(world.running(), "a/far a/near b/web");
}

#[test]
fn a_preemptor_evicts_the_job_that_repels_it() {
    let mut world = World::new(&[8]).team(assertive("a", 8, "all"));
    world.run(job("a/shy", 1, 1).app("shy", Some("train")));
    world.run(job("a/other", 1, 1));
    world.submit(job("a/high", 1, 1).app("train", None).priority(1));
    world.submit(job("a/late", 1, 1).app("shy", Some("train")));
    world.let_victims_go();
    assert_eq!((world.running().as_str(), world.evictions().len()), ("a/high a/other", 1));
}

#[test]
fn labels_tell_jobs_apart_only_while_a_term_selects_them() {
    let mut world = World::new(&[8]).team(queue("a", 0));
    ["1", "2", "3"].iter().for_each(|app| world.submit(job(&format!("a/{app}"), 1, 1).app(app, None)));
    assert_eq!(world.scheduler.queues.classes().ids().len(), 1);
    world.tell(labelled("shy", "n0", "shy", Some("2")));
    assert_eq!(world.scheduler.queues.classes().ids().len(), 2);
    world.tell(Event::OccupantGone("shy".into()));
    world.scheduler.sweep();
    assert_eq!(world.scheduler.queues.classes().ids().len(), 1);
}

#[test]
fn a_taint_that_is_in_the_way_is_named() {
    let taints = vec![Taint { key: GPU.into(), value: "present".into(), effect: Effect::NoSchedule }];
    // Beside the tainted nodes: nothing, a node without GPUs, and too few with them.
    for others in [&[][..], &[0], &[8]] {
        let mut world = World::new(others).team(queue("a", 16));
        ["x", "y"]
            .iter()
            .for_each(|name| world.tell(Event::Node(Node { taints: taints.clone(), ..node(name, 8) })));
        world.submit(job("a/job", 2, 8));
        let why = world.why("a/job");
        assert!(
            why.contains("do not tolerate the taint nvidia.com/gpu=present:NoSchedule on 2 nodes"),
            "{why}"
        );
    }
}

#[test]
fn a_new_term_costs_a_preemptor_nothing() {
    let mut world = World::new(&[8, 0]).team(assertive("a", 8, "all")).team(queue("b", 8));
    world.run(job("a/low", 1, 4));
    world.submit(job("a/high", 1, 8).app("train", None).priority(1));
    world.submit(job("b/small", 1, 4).priority(9));
    world.tell(labelled("shy", "n1", "shy", Some("train")));
    world.let_victims_go();
    assert_eq!(world.running(), "a/high");
}
