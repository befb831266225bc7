//! Taking over from Kueue, the AppWrapper controller and the training operator, as docs/migration.md says.

mod old_stack;

use old_stack::{OldStack, define, member, operate};

use crate::harness::*;
use crate::kinds::stand_in;

const KUEUE_LEASE: &str = "c1f6bfd2.kueue.x-k8s.io";
const APPWRAPPER_LEASE: &str = "f134c674.codeflare.dev";
const OPERATOR_LEASE: &str = "1ca428e5.training-operator.kubeflow.org";

#[track_caller]
fn apply(w: &World, folder: &str) -> Output {
    let folder = repository("manifests").join(folder);
    w.kubectl(&["apply", "--server-side", "--force-conflicts", "-k", folder.to_str().unwrap()])
}

/// Renews a controller's Lease, for so many seconds.
#[track_caller]
fn renew(w: &World, namespace: &str, lease: &str, seconds: u32) {
    let now = format!("{:.6}", k8s_openapi::jiff::Timestamp::now());
    let spec = json!({"holderIdentity": "old", "leaseDurationSeconds": seconds, "renewTime": now});
    w.apply(&object("Lease", lease, spec).with(json!({"metadata": {"namespace": namespace}})).to_string())
        .ok();
}

fn uids(team: &Team, kind: &str) -> Vec<String> {
    team.list(kind).iter().map(|object| object.uid().to_owned()).collect()
}

#[test]
fn nothing_is_scheduled_while_a_replaced_controller_renews_its_lease() {
    let w = World::without_controller();
    w.nodes([8]);
    let controller = w.add_controller(&["--leader-elect"]);
    let team = w.team("a", 8);
    let unusual = w.namespace("platform").name;
    let subjects = json!([{"kind": "ServiceAccount", "namespace": unusual, "name": "manager"}]);
    let binding = json!({"roleRef": {"kind": "ClusterRole", "name": "cluster-admin"}, "subjects": subjects});
    w.create(object("ClusterRoleBinding", "old", Value::Null).with(binding));
    for (name, namespace, lease) in [
        ("first", "default", KUEUE_LEASE),
        ("second", &unusual, APPWRAPPER_LEASE),
        ("third", "kube-system", OPERATOR_LEASE),
    ] {
        // A team's own Lease of that name outlasts the real one, and stops nothing.
        renew(&w, &team.name, lease, 3600);
        renew(&w, namespace, lease, 3600);
        until("the log names the Lease", || controller.log().contains(&format!("{namespace}/{lease}")));
        team.create(job(name, 1, 1));
        team.waits(&[name]);
        assert!(team.workload(name).is_null() && !controller.is_ready());
        assert_eq!(controller.metric("muster_scheduling", &[]), Some(0.0));
        assert_eq!(controller.metric("muster_halted", &[("cause", "previous_controller")]), Some(1.0));
        // It is killed, and so leaves its name in the Lease.
        renew(&w, namespace, lease, 1);
        team.runs(name, 1);
        assert!(controller.is_ready());
    }
}

fn adopts_what_kueue_stored_as(version: &str) {
    let w = World::without_controller();
    w.nodes([8, 8, 8, 8, 8]);
    let old = OldStack::new(&w, version, 24);
    old.wrapped("wrapped", true);
    old.bare("bare", true);
    old.batch("batch");
    old.wrapped("next", false);
    next_second();
    old.bare("last", false);
    let team = &old.team;
    let running = ["wrapped", "bare", "batch"].map(|name| (name, team.runs(name, 2)));
    let kinds = [&format!("kueue.x-k8s.io/{version}/Workload"), "Pod", "Service", "PyTorchJob"];
    let before = kinds.map(|kind| uids(team, kind));

    apply(&w, "base").ok();
    let controller = w.add_controller(&["--leader-elect"]);
    until("it schedules", || controller.metric("muster_scheduling", &[]) == Some(1.0));
    until("the books are right", || {
        team.usage(GPU) == "24" && team.cluster_queue().number("/status/pendingWorkloads") == 2
    });
    assert_eq!(team.cluster_queue().text("/spec/cohortName"), "all");
    running.iter().for_each(|(name, pods)| team.undisturbed(name, pods));
    assert_eq!(kinds.map(|kind| uids(team, kind)), before);

    // An adopted job recovers, finishes and makes way like any other, and the waiting keep their order.
    team.exit(&running[0].1[1], 1);
    team.reruns("wrapped", &running[0].1);
    assert_eq!(team.retries("wrapped"), 1);
    team.finish("bare");
    team.runs("next", 2);
    team.waits(&["last"]);
    team.finish("batch");
    team.runs("last", 2);
    team.finish("wrapped");
    team.reaches("wrapped", "Succeeded");
    assert_eq!(team.peak_gpus(), 24);
}

#[test]
fn pods_groups_serving_and_job_sets_are_adopted_and_go_on_under_muster() {
    let w = World::without_controller();
    w.nodes([8, 8, 8, 8, 8]);
    stand_in::install(&w, stand_in::JOBSET);
    let old = OldStack::new(&w, "v1beta2", 32);
    // kube-scheduler spreads the others over every node.
    old.pod("notebook", true);
    old.team.runs("notebook", 1);
    old.job_set("set");
    old.stateful_set("shards");
    old.group("group");
    old.pod("waiting", false);
    let team = &old.team;
    let running = [("set", 2), ("shards", 2), ("group", 2), ("notebook", 1)]
        .map(|(name, pods)| (name, team.runs(name, pods)));
    let before = ["Workload", "Pod"].map(|kind| uids(team, kind));

    apply(&w, "base").ok();
    w.add_controller(&[]);
    until("the usage is right", || {
        team.usage(GPU) == "32" && team.cluster_queue().number("/status/pendingWorkloads") == 1
    });
    running.iter().for_each(|(name, pods)| team.undisturbed(name, pods));
    assert_eq!(["Workload", "Pod"].map(|kind| uids(team, kind)), before);

    team.delete("Pod", "shards-1");
    until("it is replaced", || {
        team.running("shards").iter().any(|pod| running[1].1.iter().all(|old| old.uid() != pod.uid()))
    });
    team.delete("Pod", "group-b");
    team.create(member("group", "group-c"));
    until("the replacement runs", || {
        team.get("Pod", "group-c").phase() == "Running" && !team.exists("Pod", "group-b")
    });
    team.finish("notebook");
    team.runs("waiting", 1);
    assert_eq!(team.peak_gpus(), 32);
}

#[test]
fn jobs_stored_as_v1beta1_are_adopted_without_restarting_a_pod() {
    adopts_what_kueue_stored_as("v1beta1");
}

#[test]
fn jobs_stored_as_v1beta2_are_adopted_without_restarting_a_pod() {
    adopts_what_kueue_stored_as("v1beta2");
}

#[test]
fn an_installed_training_operator_keeps_its_crd_its_lease_and_its_pods() {
    let w = World::without_controller();
    w.nodes([8, 8]);
    define(&w, "kubeflow.org/v1", "PyTorchJob", "Namespaced");
    renew(&w, "default", OPERATOR_LEASE, 3600);
    let definition = || w.get("CustomResourceDefinition", "pytorchjobs.kubeflow.org");
    let theirs = definition();
    // A definition that was ever stored in an alpha version has to go first.
    define(&w, "kueue.x-k8s.io/v1alpha1", "Cohort", "Cluster");
    assert_contains(apply(&w, "keep-training-operator").failure(), &["cohorts", "storedVersions"]);
    w.kubectl(&["delete", "crd", "cohorts.kueue.x-k8s.io"]).ok();
    apply(&w, "keep-training-operator").ok();
    w.add_controller(&["--pytorch-reconciler=false"]);
    let team = w.team("a", 8);

    team.create(pytorch("unqueued", 2, 0));
    team.submit(job("wrapped", 2, 4));
    let inner =
        until("it is unwrapped", || Some(team.get("PyTorchJob", "wrapped")).filter(|job| !job.is_null()));
    team.submit(pytorch("bare", 2, 4).queued());
    team.waits(&["unqueued", "wrapped", "bare"]);
    assert!(team.get("PyTorchJob", "unqueued")["status"].is_null() && team.list("Service").is_empty());
    let is_suspended = |job: &Value| job["spec"]["runPolicy"]["suspend"] == true;
    assert!(is_suspended(&team.get("PyTorchJob", "bare")));

    operate(&team, &inner);
    let pods = team.runs("wrapped", 2);
    assert_eq!(pods[0].node(), pods[1].node(), "kube-scheduler alone would have spread them");
    team.finish("wrapped");
    let succeeded = json!({"status": {"conditions": [{"type": "Succeeded", "status": "True"}]}});
    team.patch("PyTorchJob", "wrapped/status", succeeded);
    team.reaches("wrapped", "Succeeded");
    operate(
        &team,
        &until("it is started", || Some(team.get("PyTorchJob", "bare")).filter(|job| !is_suspended(job))),
    );
    team.runs("bare", 2);
    assert_eq!(definition(), theirs);
}
