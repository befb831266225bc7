//! Orders of events that storms meet too seldom, each played out in a calm cluster.

use serde_json::json;

use super::api_server::{Verb, key_of};
use super::edits::Edit;
use super::faults::Fault;
use super::jobs::{Kind, Plan};
use super::kubelet::{Machine, POOL};
use super::objects::{Object, node_key};
use super::setup::cluster_key;
use super::tests::describe;
use super::{Action, World};
use crate::controller::entry::workload_id;
use crate::model::Span;

/// A cluster in which nothing happens but what a test does.
fn calm(seed: u64) -> World {
    let mut world = World::new(seed, false);
    world.is_stormy = false;
    world.timeline.retain(|_, action| matches!(action, Action::Leader(..) | Action::Sync(..)));
    world
}

/// Makes the first job a gang of one small pod that runs for long, and submits it.
fn submit_a_rank(world: &mut World, is_wrapped: bool) {
    let plan =
        Plan { ranks: 1, width: 1, gpus: 1, seconds: 5000, crashes: 0, stalls: 0, ..world.plans[0].clone() };
    world.plans[0] = Plan { is_wrapped, time_limit: None, ..plan }.of_kind(Kind::PyTorchJob);
    world.submit(0);
}

#[test]
fn a_retry_keeps_to_the_nodes_that_its_flavor_had_when_it_started() {
    let (mut world, flavor) = (calm(0), cluster_key("ResourceFlavor", "gpus"));
    world.try_patch(&flavor, json!({"spec": {"nodeLabels": {POOL: "odd"}}}));
    world.run_for(Span::seconds(2)).unwrap();
    submit_a_rank(&mut world, true);
    world.run_for(Span::seconds(10)).unwrap();
    world.restore(flavor);

    let first = world.pods_of(0).remove(0);
    world.exit(first.uid(), 1);
    world.run_for(Span::seconds(20)).unwrap();
    let second = world.pods_of(0).remove(0);
    assert!(second.phase() == "Running" && second.node() != first.node(), "{}", describe(&second));
}

#[test]
fn a_gang_whose_workload_is_removed_before_it_has_a_status_is_stopped() {
    let mut world = calm(0);
    submit_a_rank(&mut world, false);
    while world.pods_of(0).is_empty() {
        world.run_for(Span::milliseconds(5)).unwrap();
    }
    assert!(world.job_object(0).unwrap()["status"].is_null());
    let first = world.pods_of(0).remove(0);
    world.edit(0, Edit::DeleteWorkload);
    world.strip_finalizers(&key_of(world.workload_of(0).unwrap()));
    world.run_for(Span::seconds(30)).unwrap();
    assert!(world.pods_of(0).iter().all(|pod| pod.uid() != first.uid()));
}

#[test]
fn a_wrapped_job_that_has_not_counted_its_last_success_leaves_no_pod_at_its_gate() {
    let mut world = calm(0);
    let plan = Plan { ranks: 1, width: 1, gpus: 1, seconds: 5000, stalls: 0, ..world.plans[0].clone() };
    world.plans[0] = Plan { is_wrapped: true, time_limit: None, crashes: 0, kind: Kind::Job, ..plan };
    world.submit(0);
    world.run_for(Span::seconds(10)).unwrap();
    let pod = world.pods_of(0).remove(0);
    world.strip_finalizers(&key_of(&pod));
    world.exit(pod.uid(), 0);
    world.run_for(Span::seconds(60)).unwrap();
    assert_eq!(world.job_object(0).unwrap().phase(), "Succeeded");
    assert_eq!(world.check_nothing_runs(), Ok(()));
}

#[test]
fn a_gang_that_is_stuck_gains_no_time_by_being_suspended_for_a_moment() {
    let mut world = calm(0);
    let plan = Plan { ranks: 2, width: 2, gpus: 1, seconds: 5000, stalls: 1, ..world.plans[0].clone() };
    let plan = Plan { is_wrapped: false, time_limit: None, crashes: 0, kind: Kind::PyTorchJob, ..plan };
    world.plans[0] = plan;
    world.submit(0);
    world.run_for(Span::seconds(250)).unwrap();
    let first = world.pods_of(0).remove(0);
    world.edit(0, Edit::Suspend(true));
    world.run_for(Span::seconds(100)).unwrap();
    assert!(world.pods_of(0).iter().all(|pod| pod.uid() != first.uid()));
}

#[test]
fn a_pod_group_that_comes_back_has_its_finalizer_again() {
    let mut world = calm(2);
    let plan = Plan { width: 2, gpus: 2, seconds: 5000, crashes: 0, ..world.plans[0].clone() };
    world.plans[0] = plan.of_kind(Kind::PodGroup);
    world.submit(0);
    world.run_for(Span::seconds(10)).unwrap();
    world.strip_finalizers(&key_of(world.workload_of(0).unwrap()));
    world.edit(0, Edit::DeletePod);
    world.run_for(Span::seconds(60)).unwrap();
    assert_eq!(world.workload_of(0).unwrap().items("/metadata/finalizers"), [crate::api::names::IN_USE]);
}

#[test]
fn a_new_leader_charges_queued_pods_whose_workload_was_removed() {
    for kind in [Kind::Deployment, Kind::PodGroup] {
        let mut world = calm(2);
        let plan = Plan { width: 1, gpus: 2, seconds: 500, crashes: 0, ..world.plans[0].clone() };
        world.plans[0] = plan.of_kind(kind);
        world.submit(0);
        world.run_for(Span::seconds(20)).unwrap();

        let (workload, node) = (key_of(world.workload_of(0).unwrap()), world.pods_of(0)[0].node().to_owned());
        world.set_machine(&node, Machine::CutOff);
        world.kill_leader();
        world.delete(&workload);
        world.strip_finalizers(&workload);
        world.run_for(Span::seconds(20)).unwrap();
        let is_charged = |world: &World| {
            let scheduler = &world.leader.as_ref().unwrap().controller.scheduler;
            scheduler.allocation(&workload_id(&workload.1, &workload.2)).is_some()
        };
        assert!(is_charged(&world), "{kind:?}");

        // One that finds the pod stuck on a lost node comes to rest too.
        world.kill_leader();
        world.timeline.clear();
        world.strike(Fault::Taint(node));
        world.act(Verb::Delete, &key_of(&world.pods_of(0)[0]), json!({}));
        world.act(Verb::Delete, &workload, json!({}));
        world.strip_finalizers(&workload);
        world.api.now += Span::minutes(3);
        world.elect();
        world.run_for(Span::seconds(20)).unwrap();
        // A group has a new pod by now, and for it a Workload of the same name.
        assert_eq!(is_charged(&world), kind == Kind::PodGroup);
    }
}

#[test]
fn a_job_is_kept_by_its_heartbeat_through_a_change_of_leader_and_deleted_without_it() {
    use crate::api::names;

    let mut world = calm(0);
    submit_a_rank(&mut world, true);
    let beat = |world: &mut World, count: u32| {
        let annotations = json!({names::KEEP_ALIVE: "1m", names::HEARTBEAT: count.to_string()});
        world.try_patch(&world.plans[0].key(), json!({"metadata": {"annotations": annotations}}));
        world.run_for(Span::seconds(50)).unwrap();
        assert!(!world.job_object(0).unwrap().is_terminating() && world.pods_of(0).len() == 1);
    };
    (0..3).for_each(|count| beat(&mut world, count));
    world.kill_leader();
    (3..6).for_each(|count| beat(&mut world, count));

    world.run_for(Span::seconds(9)).unwrap();
    world.excuse(0, super::checker::Reason::Asked);
    world.run_for(Span::seconds(60)).unwrap();
    assert!(world.job_object(0).is_none() && world.workload_of(0).is_none() && world.pods_of(0).is_empty());
}

/// A bare job of this many pods that run for long, and do nothing by themselves.
fn steady(world: &World, job: usize, kind: Kind, pods: u32) -> Plan {
    let plan = Plan {
        ranks: pods,
        width: pods,
        gpus: 1,
        seconds: 5000,
        crashes: 0,
        stalls: 0,
        ..world.plans[job].clone()
    };
    Plan { is_wrapped: false, time_limit: None, writes_shared: false, team: 0, kind, ..plan }
}

#[test]
fn an_elastic_gang_succeeds_with_its_first_rank_whatever_a_new_leader_finds_after_that() {
    let mut world = calm(0);
    world.plans[0] = steady(&world, 0, Kind::PyTorchJob, 2).elastic(1);
    world.submit(0);
    world.run_for(Span::seconds(10)).unwrap();
    world.leader = None;
    for (pod, code) in world.pods_of(0).iter().zip([0, 1, 0]) {
        world.exit(pod.uid(), code);
        world.run_for(Span::seconds(3)).unwrap();
    }
    world.elect();
    world.run_for(Span::seconds(10)).unwrap();
    assert!(world.job_object(0).unwrap().holds("Succeeded"));
}

#[test]
fn a_success_counts_if_its_pod_goes_while_a_new_leader_lists_the_jobs() {
    let mut world = calm(0);
    submit_a_rank(&mut world, false);
    world.run_for(Span::seconds(10)).unwrap();
    world.leader = None;
    let pod = world.pods_of(0).remove(0);
    world.exit(pod.uid(), 0);
    world.run_for(Span::seconds(3)).unwrap();
    world.elect();
    let watches = world.leader.iter().flat_map(|leader| &leader.watches);
    let of_pods = Vec::from_iter(watches.filter(|(_, it)| it.kind() == "Pod").map(|(number, _)| *number));
    assert!(!of_pods.is_empty());
    of_pods.iter().for_each(|watch| world.deliver(*watch));
    world.delete(&key_of(&pod));
    of_pods.iter().for_each(|watch| world.deliver(*watch));
    world.run_for(Span::seconds(10)).unwrap();
    assert!(world.job_object(0).unwrap().holds("Succeeded") && world.pods_of(0).is_empty());
}

#[test]
fn pods_that_waited_at_their_gate_for_a_leader_are_no_slow_start() {
    let mut world = calm(0);
    world.plans[0] = Plan { is_wrapped: true, ..steady(&world, 0, Kind::Job, 2) };
    world.submit(0);
    while world.api.get(&world.plans[0].inner_key()).is_none() {
        world.run_for(Span::milliseconds(1)).unwrap();
    }
    world.leader = None;
    world.run_for(Span::minutes(6)).unwrap();
    assert!(world.pods_of(0).len() == 2 && world.pods_of(0).iter().all(|pod| pod.is_gated()));
    world.elect();
    world.run_for(Span::seconds(30)).unwrap();
    assert_eq!(world.job_object(0).unwrap()["status"]["attempt"], 1);
}

#[test]
fn a_slot_whose_node_comes_back_keeps_out_of_a_rivals_pool_until_that_has_left() {
    let mut world = calm(0);
    world.has_rivals = true;
    (2..world.machines.len()).for_each(|number| world.delete(&node_key(&format!("node-{number}"))));
    world.plans[0] = Plan { gpus: 8, level: 0, ..steady(&world, 0, Kind::Job, 2) };
    world.plans[2] = Plan { gpus: 8, level: 0, team: 1, ..steady(&world, 2, Kind::PyTorchJob, 1) };
    world.submit(0);
    world.run_for(Span::minutes(1)).unwrap();
    world.submit(2);
    world.strike(Fault::RemoveNode("node-0".into()));
    world.run_for(Span::seconds(30)).unwrap();
    world.add_node("node-2");
    world.run_for(Span::seconds(10)).unwrap();
    let running =
        |world: &World, job| world.pods_of(job).iter().filter(|pod| pod.phase() == "Running").count();
    assert_eq!([0, 2].map(|job| running(&world, job)), [1, 1]);

    world.strike(Fault::Repair("node-0".into()));
    world.run_for(Span::seconds(20)).unwrap();
    assert!(world.pods_of(0).iter().any(|pod| pod.is_gated()));
    world.hurry(2);
    world.run_for(Span::seconds(20)).unwrap();
    assert_eq!(running(&world, 0), 2);
}
