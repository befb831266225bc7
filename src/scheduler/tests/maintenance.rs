//! Nodes that are due for maintenance.

use super::build::*;
use super::world::World;
use crate::model::*;

fn at(second: i64) -> Time {
    Time::UNIX_EPOCH + seconds(second)
}

fn due(name: &str, start: i64) -> Event {
    Event::Node(Node { maintenance: Some(Window { start: at(start), end: at(start + 60) }), ..node(name, 8) })
}

fn gone_by(name: &str, pods: u32, start: i64) -> Workload {
    job(name, pods, 8).shaped(|shape| shape.ends_before = Some(at(start)))
}

#[test]
fn a_node_takes_only_pods_that_are_gone_by_its_maintenance() {
    let mut world = World::new(&[]).team(queue("a", 64));
    world.tell(due("early", 1000));
    world.tell(due("late", 2000));
    world.submit(job("a/endless", 1, 8));
    world.submit(gone_by("a/long", 2, 2000));
    assert_eq!([world.cause("a/endless"), world.cause("a/long")], [Cause::Maintenance; 2]);
    assert!(world.why("a/long").contains("1 node, from 1970-01-01T00:16:40Z"));
    assert_eq!(world.scheduler.never(&job("a/new", 2, 8)), None);
    world.run(gone_by("a/short", 2, 1000));

    world.finish("a/short");
    world.tell(Event::Node(node("early", 8)));
    assert_eq!(world.nodes_of("a/endless"), "early");
}

#[test]
fn nobody_is_preempted_for_a_node_that_the_preemptor_may_not_use() {
    let mut world = World::new(&[]).team(assertive("a", 64, "all"));
    world.tell(due("only", 1000));
    world.run(gone_by("a/low", 1, 1000));
    world.submit(job("a/high", 1, 8).priority(9));
    assert_eq!((world.evictions(), world.cause("a/high")), (Vec::new(), Cause::Maintenance));
    world.submit(gone_by("a/brief", 1, 1000).priority(9));
    assert_eq!(world.evictions().len(), 1);
}

#[test]
fn maintenance_is_not_blamed_where_its_nodes_would_not_help() {
    let mut world = World::new(&[8]).team(queue("a", 64));
    world.tell(due("due", 1000));
    world.submit(job("a/wide", 3, 8));
    world.submit(job("a/large", 1, 16));
    assert_eq!([world.cause("a/wide"), world.cause("a/large")], [Cause::Capacity, Cause::Never]);
}
