//! One queue in front of several clusters.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use crate::harness::*;

#[test]
fn each_kind_runs_where_its_whole_gang_fits_and_reports_back() {
    let f = Fleet::new(16);
    f.east.world.nodes([4, 4, 4, 4]);
    // Only a dry run shows that the pods will tolerate this.
    let tainted = json!({"spec": {"taints": [{"key": GPU, "effect": "NoSchedule"}]}});
    (0..2).for_each(|_| _ = f.west.world.node_with(8, tainted.clone()));
    for (kind, made, end) in [
        ("AppWrapper", job("wrapped", 2, 8), ""),
        ("PyTorchJob", pytorch("bare", 2, 8).queued(), "Succeeded"),
        ("Job", batch_job("batch", 2, 8).queued(), "Complete"),
    ] {
        let name = &f.team.create(made).name().to_owned();
        f.west.team.runs(name, 2);
        until("the manager shows it running", || f.muster(&["list", name]).ok().contains("Running"));
        assert_contains(
            f.team.get(kind, name)["spec"].to_string(),
            &[r#""managedBy":"kueue.x-k8s.io/multikueue""#],
        );
        assert_eq!(f.team.workload(name).text("/status/clusterName"), f.west.name);
        f.east.empties();
        f.west.team.finish(name);
        until("its end comes back", || {
            let own = f.team.get(kind, name);
            (own.holds(end) || own.phase() == "Succeeded") && f.team.workload(name).holds("Finished")
        });
        f.west.empties();
    }

    f.team.create(sweep("paused", 1, 2, 8).queued().annotate("note", "mine"));
    f.west.team.runs("paused", 1);
    f.west.team.finish("paused");
    until("a completion comes back", || f.team.get("Job", "paused").number("/status/succeeded") == 1);
    f.muster(&["hold", "paused"]).ok();
    f.west.empties();
    f.muster(&["release", "paused"]).ok();
    let last = f.west.team.runs("paused", 1).remove(0);
    assert_eq!(last["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"], "1");
    f.west.team.finish("paused");
    let done = f.team.gains("Job", "paused", "Complete");
    assert_eq!(done.text("/metadata/annotations/note"), "mine");
    f.west.empties();

    f.team.create(job("failing", 1, 8).policy("retryLimit", "0"));
    f.west.team.exit(&f.west.team.runs("failing", 1)[0], 3);
    assert_eq!(f.team.reaches("failing", "Failed").number("/status/attempts/0/exitCode"), 3);
    f.west.empties();

    f.team.create(job("slow", 1, 8).label("kueue.x-k8s.io/max-exec-time-seconds", "3"));
    until("its worker stops it at its limit", || {
        f.team.workload("slow").message("Evicted").contains("time limit")
    });
    f.west.empties();
    assert_eq!(f.team.workload("slow")["spec"]["active"], false);

    assert_contains(f.team.warns(pod("lone", 1).queued()), &["will be rejected", "managedBy"]);
    until("it is rejected", || {
        f.team.workload("lone")["spec"]["active"] == false || !f.team.exists("Pod", "lone")
    });
    assert_eq!((f.team.peak_gpus(), f.east.team.peak_gpus()), (0, 0));
}

#[test]
fn a_kind_with_an_operator_of_its_own_is_handed_to_the_workers_operator() {
    let f = Fleet::new(8);
    let (kind, schema) = (
        "jobset.x-k8s.io/v1alpha2/JobSet",
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
    );
    let version = json!({"name": "v1alpha2", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}}});
    let spec = json!({"group": "jobset.x-k8s.io", "scope": "Namespaced", "names": {"kind": "JobSet", "plural": "jobsets"}, "versions": [version]});
    for world in [&f.manager, &f.west.world] {
        world.create(object("CustomResourceDefinition", "jobsets.jobset.x-k8s.io", spec.clone()));
        until("it is served", || {
            world.get("CustomResourceDefinition", "jobsets.jobset.x-k8s.io").holds("Established")
        });
    }
    f.east.world.nodes([8]);
    f.west.world.nodes([8]);
    let parts = json!([{"name": "all", "replicas": 1, "template": {"spec": batch_job("x", 1, 8)["spec"]}}]);
    f.team.create(
        custom("jobset.x-k8s.io/v1alpha2", "JobSet", "set", json!({"replicatedJobs": parts})).queued(),
    );
    let copy = until("it starts in the cluster that has its kind", || {
        Some(f.west.team.get(kind, "set")).filter(|it| it["spec"]["suspend"] == false)
    });
    assert!(copy["spec"]["managedBy"].is_null());
    let done = json!({"type": "Completed", "status": "True", "reason": "AllJobsCompleted", "message": "", "lastTransitionTime": "2025-01-01T00:00:00Z"});
    f.west.team.patch(kind, "set/status", json!({"status": {"conditions": [done]}}));
    f.team.gains(kind, "set", "Completed");
    until("it is cleaned up", || {
        !f.west.team.exists(kind, "set") && f.team.workload("set").holds("Finished")
    });
}

#[test]
fn a_worker_makes_up_for_what_a_kueue_manager_leaves_out_of_its_offers() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let mut made = batch_job("ported", 2, 1).queued().label("kueue.x-k8s.io/prebuilt-workload-name", "offer");
    let sets = json!([{"name": "main", "count": 2, "template": made["spec"]["template"]}]);
    let offer = |name| {
        object("Workload", name, json!({"queueName": "default-queue", "podSets": sets}))
            .label("kueue.x-k8s.io/multikueue-origin", "multikueue")
    };
    team.create(offer("offer"));
    team.gains("Workload", "offer", "Admitted");
    made["spec"]["template"]["spec"]["containers"][0]["ports"] =
        json!([{"containerPort": 80, "hostPort": 80}]);
    team.create(made);
    let pods = team.runs("ported", 2);
    assert_ne!(pods[0]["spec"]["nodeName"], pods[1]["spec"]["nodeName"]);
    assert!(team.get("Workload", "offer")["status"]["schedulingStats"].is_null());

    team.create(offer("inactive").with(json!({"spec": {"active": false}})));
    assert_eq!(team.gains("Workload", "inactive", "Evicted").reason("Evicted"), "Deactivated");
}

#[test]
fn a_job_preempts_in_one_cluster_and_only_if_none_has_room() {
    let f = Fleet::new(8);
    let workers = [&f.east, &f.west];
    workers.iter().for_each(|worker| _ = worker.world.nodes([8]));
    let in_east = f.east.team.start(job("local", 1, 8).priority("low"));
    f.team.create(job("first", 1, 8).priority("high"));
    f.west.team.runs("first", 1);
    f.east.team.undisturbed("local", &in_east);
    f.west.team.finish("first");
    f.west.empties();

    let before = [in_east, f.west.team.start(job("local", 1, 8).priority("low"))];
    f.team.create(job("second", 1, 8).priority("high"));
    let chosen = until("it runs", || workers.iter().position(|it| it.team.running("second").len() == 1));
    workers[1 - chosen].team.undisturbed("local", &before[1 - chosen]);
}

#[test]
fn a_job_that_a_worker_would_refuse_goes_to_another_or_gives_its_quota_back() {
    let f = Fleet::new(8);
    [&f.east, &f.west].into_iter().for_each(|worker| _ = worker.world.nodes([8]));
    f.team.create(job("huge", 12, 8));
    f.waits_for("huge", "Never");
    let rare = object("PriorityClass", &f.manager.named("rare"), Value::Null).with(json!({"value": 3}));
    [&f.manager, &f.west.world].into_iter().for_each(|world| _ = world.create(rare.clone()));
    let busy = f.west.team.start(job("local", 1, 8).priority("high"));
    f.team.create(
        batch_job("picky", 2, 4)
            .queued()
            .with_at("/spec/template/spec", json!({"priorityClassName": rare.name()})),
    );
    until("it gets the quota, and one cluster refuses it", || {
        f.team.workload("picky").message(WAITING).contains("refuses its pods: no PriorityClass")
    });
    f.west.team.undisturbed("local", &busy);
    f.west.team.finish("local");
    f.west.team.runs("picky", 2);
    assert_eq!(f.east.team.peak_gpus(), 0);

    until("the manager has started it", || f.team.get("Job", "picky")["spec"]["suspend"] == false);
    let shrink = ["patch", "job", "picky", "-n", &f.team.name, "-p", r#"{"spec": {"parallelism": 1}}"#];
    assert_contains(f.manager.kubectl(&shrink).failure(), &["its size cannot change"]);
    f.muster(&["cancel", "huge", "picky"]).ok();
    f.east.empties();
}

#[test]
fn the_manager_shows_the_workers_reasons_and_its_orders_reach_them() {
    let f = Fleet::new(8);
    f.east.world.nodes([4, 4]);
    f.west.world.nodes([8]);
    let [low, high] = [("low", 1), ("high", 100)].map(|(name, value)| {
        let class = object("WorkloadPriorityClass", &f.manager.named(name), Value::Null)
            .with(json!({"value": value}));
        [&f.manager, &f.east.world, &f.west.world].map(|world| world.create(class.clone()))[0]
            .name()
            .to_owned()
    });
    let ranked = |name| job(name, 1, 8).label("kueue.x-k8s.io/priority-class", &low);
    f.team.create(ranked("first").annotate("muster.dev/checkpoint-notice", "5s"));
    let pods = f.west.team.runs("first", 1);
    f.west.team.order(&pods[0], "log hello from afar");
    f.team.create(ranked("second"));
    f.waits_for("second", "Quota");
    until("both clusters are quoted", || {
        let why = f.muster(&["why", "second"]).ok();
        [&f.east, &f.west].iter().all(|worker| why.contains(&format!("[{}]", worker.name)))
    });
    assert_contains(f.muster(&["list"]).ok(), &["CLUSTER", &f.west.name]);
    assert_contains(f.muster(&["describe", "first"]).ok(), &["Cluster:", &f.west.name]);
    assert_contains(
        f.muster(&["queues"]).ok(),
        &[&format!("Cluster {} has 1 job with 8 GPUs.", f.west.name)],
    );

    let command = format!("muster logs first -n {} --context {}", f.team.name, f.west.name);
    assert_contains(f.muster(&["logs", "first"]).failure(), &[&command]);
    let theirs = std::fs::read_to_string(f.west.world.folder.join("kubeconfig")).unwrap();
    let theirs = f
        .manager
        .file("west", theirs.replace("muster-sandbox", &f.west.name).replace("\"admin\"", "\"far\""));
    let both = format!("{}:{theirs}", f.manager.folder.join("kubeconfig").display());
    let mut logs = f.manager.command(MUSTER);
    logs.env("KUBECONFIG", both).args(["logs", "first", "-n", &f.team.name]);
    until("the log is read there", || run(&mut logs, "").ok().contains("hello from afar"));

    f.muster(&["hold", "first"]).ok();
    until("its pod has notice", || {
        f.west.team.get("Pod", pods[0].name())["metadata"]["annotations"]["muster.dev/stop-at"].is_string()
    });
    f.west.team.runs("second", 1);
    f.muster(&["release", "first"]).ok();
    f.waits_for("first", "Quota");
    f.team.patch(
        "AppWrapper",
        "first",
        json!({"metadata": {"labels": {"kueue.x-k8s.io/priority-class": high}}}),
    );
    f.west.team.reruns("first", &pods);
    f.waits_for("second", "Quota");
    f.muster(&["cancel", "first", "second"]).ok();
    [&f.east, &f.west].into_iter().for_each(Worker::empties);
    assert_eq!(f.west.team.peak_gpus(), 8);
}

#[test]
fn a_job_stays_in_a_cluster_that_is_cut_off_until_that_is_declared_lost() {
    let f = Fleet::new(24);
    f.east.world.nodes([8, 8]);
    f.team.create(job("kept", 1, 8));
    f.team.create(job("movable", 1, 8).annotate("muster.dev/move-if-unreachable", "5s"));
    let kept = f.east.team.runs("kept", 1);
    f.east.team.runs("movable", 1);
    f.west.empties();
    f.west.world.nodes([8, 8, 8]);

    f.east.link(false);
    f.team.create(job("next", 1, 8));
    f.west.team.runs("next", 1);
    assert_contains(f.waits_for("kept", "Unreachable"), &[&f.east.name, "muster fleet lost"]);
    assert_contains(f.muster(&["why", "kept"]).ok(), &["unreachable"]);
    f.west.team.runs("movable", 1);
    f.manager.controller().kill();
    f.manager.controller().start();
    f.west.team.waits(&["kept"]);

    f.east.link(true);
    until("the stale copy has stopped", || f.east.team.pods("movable").is_empty());
    until("it is seen again", || !f.team.workload("kept").holds(WAITING));
    f.east.team.undisturbed("kept", &kept);

    f.east.link(false);
    f.muster(&["fleet", "lost", &f.east.name]).ok();
    let moved = f.west.team.runs("kept", 1);
    f.east.link(true);
    f.east.empties();
    f.muster(&["fleet", "found", &f.east.name]).ok();
    f.team.create(job("last", 1, 8));
    f.east.team.runs("last", 1);
    f.west.team.undisturbed("kept", &moved);
}

#[test]
fn a_manager_that_is_killed_in_mid_dispatch_starts_each_job_once() {
    let f = Fleet::new(16);
    let (workers, made) = ([&f.east, &f.west], Arc::new(Mutex::new(BTreeSet::new())));
    let _watches = workers.map(|worker| {
        worker.world.nodes([8, 8]);
        let (made, namespace) = (made.clone(), f.team.name.clone());
        worker.world.watch("Pod", move |pod, _| {
            if pod.text("/metadata/namespace") == namespace {
                made.lock().unwrap().insert((pod.name().to_owned(), pod.uid().to_owned()));
            }
        })
    });
    // It dies as soon as a copy is made, as soon as one is admitted, and as soon as a job is made.
    let moments = [("Workload", None), ("Workload", Some("Admitted")), ("AppWrapper", None)];
    let mut names = Vec::new();
    for (round, (kind, condition)) in moments.into_iter().enumerate() {
        let (tell, told) = std::sync::mpsc::channel();
        let watches = workers.map(|worker| {
            let tell = tell.clone();
            worker.world.watch(kind, move |it, _| {
                _ = (it.name().contains(&format!("round{round}"))
                    && condition.is_none_or(|kind| it.holds(kind)))
                .then(|| tell.send(()));
            })
        });
        names.push(format!("round{round}"));
        f.team.create(job(&names[round], 2, 2));
        told.recv_timeout(std::time::Duration::from_secs(90)).unwrap();
        f.manager.controller().kill();
        drop(watches);
        f.manager.controller().start();
        f.team.reaches(&names[round], "Running");
    }
    // Their ends come while there is no manager.
    f.manager.controller().kill();
    names.iter().for_each(|name| workers.iter().for_each(|worker| worker.team.finish(name)));
    f.manager.controller().start();
    names.iter().for_each(|name| _ = f.team.reaches(name, "Succeeded"));
    workers.into_iter().for_each(Worker::empties);
    assert_eq!(made.lock().unwrap().len(), 6, "{made:?}");
}

#[test]
fn credentials_rotate_and_bad_ones_are_reported_without_being_repeated() {
    let f = Fleet::new(8);
    f.east.world.nodes([8]);
    f.team.create(job("steady", 1, 8));
    let pods = f.east.team.runs("steady", 1);
    let secrets = f.manager.in_namespace(MUSTER_NAMESPACE);
    let set =
        |config: &str| secrets.patch("Secret", &f.east.name, json!({"stringData": {"kubeconfig": config}}));
    let is_refused = |text: &str| {
        until(text, || {
            let cluster = f.manager.get("MultiKueueCluster", &f.east.name);
            !cluster.holds("Active") && cluster.message("Active").contains(text)
        });
    };
    let (good, mark) = (documents(&f.east.kubeconfig()).remove(0), scratch("mark").join("ran"));
    for (user, text) in [
        (
            json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [mark]}}),
            "exec",
        ),
        (json!({"token": null, "tokenFile": f.manager.file("token", "s3cret")}), "tokenFile"),
        (json!({"token": "s3cret"}), "does not accept the credentials"),
    ] {
        set(&good.clone().with_at("/users/0/user", user).to_string());
        is_refused(text);
    }
    let found = f.manager.muster(&["check"]).stdout;
    assert_contains(&found, &[&format!("MultiKueueCluster {} is inactive", f.east.name)]);
    let shown = [found, f.manager.controller().log(), f.team.workload("steady").to_string()];
    assert!(!mark.exists() && !shown.concat().contains("s3cret"));

    let elsewhere = object("Secret", &f.east.name, Value::Null);
    f.team.create(elsewhere.clone().with(json!({"stringData": {"kubeconfig": good.to_string()}})));
    secrets.delete("Secret", &f.east.name);
    is_refused("does not exist");
    secrets.create(elsewhere.with(json!({"stringData": {"kubeconfig": f.east.kubeconfig()}})));
    f.team.gains("MultiKueueCluster", &f.east.name, "Active");
    f.east.team.undisturbed("steady", &pods);
    f.east.team.finish("steady");
    f.team.reaches("steady", "Succeeded");

    let account = format!("system:serviceaccount:{MUSTER_NAMESPACE}:{}", f.manager.name);
    let manager = f.east.team.as_user(&account);
    assert_contains(manager.send("GET", &manager.path("Secret", ""), &Value::Null).refusal(), &["forbidden"]);
    assert_contains(manager.in_namespace("default").refuses(batch_job("stray", 1, 0)), &["forbidden"]);
}
