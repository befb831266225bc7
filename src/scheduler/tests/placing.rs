//! Packing, constraints, topology and repair.

use super::build::*;
use super::world::World;
use crate::model::*;

/// Nodes of 8 GPUs named by rack and number, such as `b0`.
fn racks(sizes: &[(&str, usize)]) -> World {
    let mut world = World::new(&[]).team(queue("a", 1000));
    world
        .tell(Event::Topology(Topology { name: "racks".into(), levels: vec![RACK.into(), HOSTNAME.into()] }));
    world.tell(Event::Flavor(Flavor {
        name: "any".into(),
        topology: Some("racks".into()),
        ..Flavor::default()
    }));
    for (rack, at) in sizes.iter().flat_map(|(rack, size)| (0..*size).map(move |at| (rack, at))) {
        world.tell(Event::Node(Node { labels: labels(&[(RACK, rack)]), ..node(&format!("{rack}{at}"), 8) }));
    }
    world
}

fn required(shape: &mut Shape) {
    shape.topology.level = Level::Required(RACK.into());
}

fn replace(world: &mut World, name: &str, kept: &[Kept], shun: &[Name]) -> Result<String, Blocker> {
    let admission = world.scheduler.replace(&id(name), kept, shun, world.now)?;
    world.allocations.get_mut(&id(name)).unwrap().admission = admission;
    world.settle();
    Ok(world.nodes_of(name))
}

#[test]
fn small_jobs_are_packed_and_cpu_work_keeps_off_the_gpus() {
    let mut world = World::new(&[8, 8, 8, 0]).team(queue("a", 24));
    ["a/1", "a/2", "a/3", "a/4"].iter().for_each(|name| world.run(job(name, 1, 2)));
    world.run(job("a/cpu", 2, 0));
    world.run(job("a/large", 2, 8));
    assert_eq!([world.nodes_of("a/cpu"), world.nodes_of("a/large")], ["n3 n3", "n1 n2"]);
}

#[test]
fn fragmentation_is_named() {
    let mut world = World::new(&[8; 4]).team(queue("a", 64));
    (0..3).for_each(|at| world.tell(Event::Occupant(stranger(&format!("s{at}"), &format!("n{at}"), 4))));
    world.submit(job("a/wide", 2, 8));
    assert_eq!(
        world.why("a/wide"),
        "It needs 2 nodes with 8 free nvidia.com/gpu and 1 has them, 8 nvidia.com/gpu short; 12 GPUs are free, \
         spread over 3 other nodes."
    );
    assert_eq!((world.cause("a/wide"), world.scheduler.gpus().fragmented), (Cause::Fragmentation, units(12)));
    world.tell(Event::OccupantGone("s1".into()));
    assert_eq!(world.nodes_of("a/wide"), "n1 n3");
}

#[test]
fn uneven_pods_land_where_the_whole_gang_fits() {
    let mut world = World::new(&[8, 4]).team(queue("a", 12));
    world.run(Workload {
        pod_sets: vec![pod_set("master", 1, 4, 1), pod_set("worker", 1, 8, 1)],
        ..job("a/job", 0, 0)
    });
    assert_eq!(world.nodes_of("a/job"), "n1 n0");
}

#[test]
fn taints_cordons_host_ports_and_anti_affinity_keep_pods_off() {
    let mut world = World::new(&[8, 8, 8, 8]).team(queue("a", 64));
    let taints = vec![Taint { key: "repair".into(), value: String::new(), effect: Effect::NoSchedule }];
    world.tell(Event::Node(Node { taints, ..node("n0", 8) }));
    world.tell(Event::Node(Node { open: false, ..node("n1", 8) }));
    let port = |shape: &mut Shape| shape.host_ports = vec![HostPort { protocol: Protocol::Tcp, number: 80 }];
    world.run(job("a/apart", 2, 1).app("apart", Some("apart")));
    world.run(job("a/port", 2, 1).shaped(port));
    world.submit(job("a/clash", 1, 1).shaped(port));
    assert_eq!([world.nodes_of("a/apart"), world.nodes_of("a/port")], ["n2 n3", "n2 n3"]);
    assert!(world.why("a/clash").contains("host port 80/TCP"), "{}", world.why("a/clash"));
}

#[test]
fn quota_only_needs_no_nodes_but_cannot_promise_a_topology() {
    let settings = Settings { default_placement: PlacementMode::QuotaOnly, ..Settings::default() };
    let mut world = World::with(settings, &[]).team(queue("a", 64));
    world.run(job("a/job", 2, 8));
    world.submit(job("a/rack", 2, 8).shaped(required));
    assert!(world.why("a/rack").contains("the flavor is quota-only"));
}

#[test]
fn a_required_level_takes_the_tightest_domain_or_waits() {
    let mut world = racks(&[("a", 3), ("b", 2)]);
    world.submit(job("a/four", 4, 8).shaped(required));
    world.run(job("a/two", 2, 8).shaped(required));
    assert_eq!(world.nodes_of("a/two"), "b0 b1");
    assert!(world.why("a/four").contains("within one example.com/rack and 3 have them"));
}

#[test]
fn a_preferred_level_spills_over_as_few_domains_as_it_can() {
    let mut world = racks(&[("a", 1), ("b", 3), ("c", 2)]);
    world.run(job("a/job", 5, 8).shaped(|shape| shape.topology.level = Level::Preferred(RACK.into())));
    assert_eq!(world.nodes_of("a/job"), "b0 b1 b2 c0 c1");
}

#[test]
fn a_group_shares_a_domain() {
    let mut world = racks(&[("a", 2), ("b", 3)]);
    let job = Workload {
        pod_sets: vec![pod_set("master", 1, 1, 1), pod_set("worker", 2, 8, 1)],
        ..job("a/job", 0, 0)
    };
    world.run(job.shaped(required).shaped(|shape| shape.topology.group = Some("gang".into())));
    assert_eq!(world.nodes_of("a/job"), "b2 b0 b1");
}

#[test]
fn each_slice_stays_in_one_domain() {
    let mut world = racks(&[("a", 3), ("b", 3)]);
    let sliced = |shape: &mut Shape| shape.topology.slices = vec![(RACK.into(), 2)];
    world.submit(job("a/six", 6, 8).shaped(sliced));
    world.run(job("a/four", 4, 8).shaped(sliced));
    assert_eq!(world.nodes_of("a/four"), "a0 a1 b0 b1");
}

#[test]
fn a_stranger_breaks_an_open_slot_and_only_that_rank_moves() {
    let mut world = World::new(&[8; 4]).team(queue("a", 24));
    world.submit(job("a/job", 3, 8));
    world.tell(Event::Occupant(stranger("notebook", "n1", 1)));
    assert_eq!(world.heard.last(), Some(&Decision::Broken { workload: id("a/job") }));
    assert_eq!(world.scheduler.broken_nodes(&id("a/job")), ["n1".into()]);
    assert_eq!(replace(&mut world, "a/job", &[], &[]).unwrap(), "n0 n3 n2");
    assert_eq!(world.scheduler.broken_nodes(&id("a/job")), []);
}

#[test]
fn pods_that_have_become_tied_to_different_nodes_are_left_to_the_scheduler_when_one_must_move() {
    let mut world = World::new(&[8; 3]).team(queue("a", 24));
    world.submit(job("a/job", 2, 8));
    let tied = job("a/job", 2, 8).shaped(|shape| shape.unmodelled = Some("volumes".into()));
    world.scheduler.apply(Event::Workload(tied), world.now);
    let admission = world.scheduler.replace(&id("a/job"), &[], &["n0".into()], world.now).unwrap();
    assert_eq!(admission.assignments[0].node_assignment, NodeAssignment::QuotaOnly);
    assert_eq!(world.scheduler.audit(), Ok(()));
}

#[test]
fn a_cordon_breaks_no_filled_slot_but_a_lost_node_does() {
    let mut world = World::new(&[8, 8]).team(queue("a", 16));
    world.run(job("a/job", 2, 8));
    world.tell(Event::Node(Node { open: false, ..node("n0", 8) }));
    assert_eq!(world.scheduler.broken_nodes(&id("a/job")), []);
    world.tell(Event::NodeGone("n1".into()));
    assert_eq!(world.scheduler.broken_nodes(&id("a/job")), ["n1".into()]);
    let kept = [Kept { pod_set: "main".into(), node: "n0".into(), count: 1 }];
    assert!(replace(&mut world, "a/job", &kept, &[]).is_err());
    world.tell(Event::Node(node("n2", 8)));
    assert_eq!(replace(&mut world, "a/job", &kept, &[]).unwrap(), "n0 n2");
}

#[test]
fn an_avoided_node_is_the_last_resort_and_a_shunned_one_is_none() {
    let mut world = World::new(&[8, 8]).team(queue("a", 16));
    world.submit(job("a/job", 1, 8));
    world.submit(Workload { avoid: vec!["n0".into()], ..job("a/job", 1, 8) });
    assert_eq!(replace(&mut world, "a/job", &[], &[]).unwrap(), "n1");
    assert_eq!(replace(&mut world, "a/job", &[], &["n1".into()]).unwrap(), "n0");
    assert!(replace(&mut world, "a/job", &[], &["n0".into(), "n1".into()]).is_err());
}

#[test]
fn a_gang_whose_rack_is_short_of_a_node_moves_whole() {
    let mut world = racks(&[("a", 2), ("b", 3)]);
    world.submit(job("a/job", 2, 8).shaped(required));
    assert_eq!(replace(&mut world, "a/job", &[], &["a1".into()]).unwrap(), "b0 b1");
}

#[test]
fn beyond_256_free_nodes_the_tightest_domain_is_judged_by_gpus_and_still_holds_the_gang() {
    for (nodes, expected) in [(256, "few-cpus"), (257, "few-gpus")] {
        let mut world = World::new(&[]).team(queue("a", 64));
        world.note(Event::Topology(Topology { name: "racks".into(), levels: vec![RACK.into()] }));
        world.note(Event::Flavor(Flavor {
            name: "any".into(),
            topology: Some("racks".into()),
            ..Flavor::default()
        }));
        // A node has CPUs for one pod, so the lone one only seems to hold two.
        for (rack, count, gpus) in
            [("lone", 1, 2), ("few-cpus", 2, 8), ("few-gpus", 3, 1), ("wide", nodes - 6, 8)]
        {
            for at in 0..count {
                world.note(Event::Node(Node {
                    labels: labels(&[(RACK, rack)]),
                    ..node(&format!("{rack}-{at}"), gpus)
                }));
            }
        }
        let gang = Workload { pod_sets: vec![pod_set("main", 2, 1, 40)], ..job("a/job", 0, 0) };
        world.submit(gang.shaped(|shape| shape.topology.level = Level::Required(RACK.into())));
        assert_eq!(world.nodes_of("a/job"), format!("{expected}-0 {expected}-1"));
    }
}

#[test]
fn a_pod_set_that_is_charged_nothing_still_gets_a_flavor_and_its_topology() {
    let mut world = World::new(&[8]).team(queue("a", 8));
    let in_rack = labels(&[(RACK, "1")]);
    world.note(Event::Topology(Topology { name: "racks".into(), levels: vec![RACK.into()] }));
    world.note(Event::Node(Node { labels: in_rack.clone(), ..node("racked", 8) }));
    let topology = Some("racks".into());
    world.note(Event::Flavor(Flavor {
        name: "any".into(),
        node_labels: in_rack,
        topology,
        ..Flavor::default()
    }));
    let pod_sets = vec![pod_set("free", 1, 0, 0), pod_set("none", 0, 8, 0)];
    world.run(Workload { pod_sets, ..job("a/job", 0, 0) }.shaped(|shape| {
        shape.zero_requests = vec!["cpu".into(), "example.com/uncovered".into()];
        shape.topology.level = Level::Required(RACK.into());
    }));
    let assignments = &world.allocations[&id("a/job")].admission.assignments;
    let flavored: Vec<Vec<_>> =
        assignments.iter().map(|set| set.flavors.keys().map(|name| &**name).collect()).collect();
    assert_eq!(flavored, [vec!["cpu"], vec!["cpu", GPU]]);
    assert_eq!(world.nodes_of("a/job"), "racked");
}
