use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::api_server::{Verb, key_of};
use super::edits::Edit;
use super::faults::Fault;
use super::jobs::{Kind, Plan};
use super::kubelet::{Machine, POOL};
use super::objects::Object;
use super::setup::cluster_key;
use super::{Action, Situation, World};
use crate::controller::entry::workload_id;
use crate::model::Span;

/// `MUSTER_SEEDS=0..5000` runs more.
pub(super) fn asked_seeds() -> Option<std::ops::Range<u64>> {
    let range = std::env::var("MUSTER_SEEDS").ok()?;
    let (from, to) = range.split_once("..").expect("MUSTER_SEEDS is FROM..TO");
    Some(from.parse().unwrap()..to.parse().unwrap())
}

pub(super) fn describe(object: &Value) -> String {
    let conditions = || object.items("/status/conditions").iter().filter(|each| each["status"] == "True");
    let marks = [
        (object.is_terminating(), "terminating"),
        (object.is_gated(), "gated"),
        (object["spec"]["unschedulable"] == true, "cordoned"),
        (object.items("/spec/taints").len() > 1, "tainted"),
        (object["spec"]["suspend"] == true || object["spec"]["runPolicy"]["suspend"] == true, "suspended"),
        (object["spec"]["active"] == false, "inactive"),
    ];
    let marks = marks.iter().filter(|(holds, _)| *holds).map(|(_, mark)| mark.to_string());
    let reasons = conditions().map(|each| match (each.text("/type"), each.text("/reason")) {
        (kind, reason) if reason.is_empty() || reason.ends_with(kind) => kind.to_owned(),
        (kind @ ("Evicted" | "muster.dev/Waiting"), _) => format!("{kind}({:.70})", each.text("/message")),
        (kind, reason) => format!("{kind}:{reason}"),
    });
    let attempt = object.items("/status/attempts").last().map_or("", |attempt| attempt.text("/message"));
    let texts = [object.uid(), object.phase(), object.pin(), object.text("/status/completedIndexes")];
    let words = texts.map(String::from).into_iter().chain(marks).chain(reasons).chain([attempt.into()]);
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

/// One line for each change to the cluster, and to the objects of the job that `rule` names.
pub(super) fn story(world: &World, rule: &str) -> String {
    let job =
        rule.find("job-").filter(|_| !rule.contains("booked twice")).map_or("job-", |at| &rule[at..at + 6]);
    let plans = world.plans.iter().filter(|plan| plan.name.contains(job)).map(|plan| format!("{plan:?}\n"));
    let lines = world.history.iter().flatten().filter_map(|(leader, actor, change)| {
        let (kind, _, name) = &change.key;
        let [old, new] = [&change.before, &change.after].map(|object| object.as_deref());
        let state = match new {
            _ if name.contains("job-") && (kind == "Service" || !name.contains(job)) => return None,
            None => "gone".into(),
            Some(new) if name.contains(job) || kind == "Node" || kind == "Pod" => describe(new),
            Some(new) if old.is_some_and(|old| old["status"] != new["status"]) => return None,
            Some(new) => format!("{} {}", describe(new), new.get("spec").unwrap_or(&new["value"])),
        };
        let leader = leader.map_or("-".into(), |number| number.to_string());
        Some(format!("{} {leader} {actor:?} {kind} {name} {state}\n", change.at.format("%T%.3f")))
    });
    plans.chain(lines).collect()
}

#[test]
fn no_storm_makes_muster_break_a_rule() {
    let (seeds, mut met) = (asked_seeds().unwrap_or(0..20), BTreeSet::new());
    let tells_story = seeds.end == seeds.start + 1;
    let run = |seed| {
        let mut world = World::new(seed, tells_story);
        let outcome = world.run();
        met.append(&mut world.met);
        let rule = outcome.err()?;
        if tells_story {
            println!("{}", story(&world, &rule));
        }
        Some(format!("seed {seed}, at {}: {rule}", world.api.now.format("%T")))
    };
    let broken: Vec<String> = seeds.filter_map(run).collect();
    assert!(broken.is_empty(), "MUSTER_SEEDS with one seed tells its story:\n{}", broken.join("\n"));
    if asked_seeds().is_none() {
        assert_eq!(met, Situation::ALL.into());
    }
}

#[test]
fn a_seed_replays_exactly() {
    let history = |seed| {
        let mut world = World::new(seed, true);
        let _ = world.run();
        world.history
    };
    let first = history(1);
    assert!(first == history(1) && first != history(2));
}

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
