//! AppWrappers around other kinds, whose pods other controllers make.

use crate::harness::*;

#[test]
fn several_components_are_one_gang() {
    let w = World::new();
    w.nodes([8, 3]);
    let team = w.team("a", 16);
    let settings = object("ConfigMap", "settings", Value::Null);
    let mut parts = vec![settings, pod("lone", 4), replicated("Deployment", "server", 2, 2)];
    parts.extend([replicated("StatefulSet", "store", 2, 1), batch_job("job", 2, 1)]);
    let counts: Vec<_> =
        team.submit(wrap(parts)).items("/spec/podSets").iter().map(|set| set.number("/count")).collect();
    assert_eq!(counts, [1, 2, 2, 2]);
    team.waits(&["job"]);
    assert!(!team.exists("ConfigMap", "settings"));

    w.nodes([1]);
    assert!(team.runs("job", 7).iter().all(|pod| pod.env("MUSTER_ATTEMPT") == Some("1")));
    team.gains("AppWrapper", "job", "PodsReady");
    team.delete("AppWrapper", "job");
    until("nothing is left", || {
        ["AppWrapper", "Deployment", "StatefulSet", "Job", "Pod"]
            .iter()
            .all(|kind| team.list(kind).is_empty())
            && !team.exists("ConfigMap", "settings")
    });
}

#[test]
fn a_deployment_replaces_a_pod_in_its_place_but_cannot_grow() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let wrapper = wrap([replicated("Deployment", "server", 1, 8)]).policy("failureGracePeriodDuration", "1m");
    let pods = team.start(wrapper);
    team.delete("Pod", pods[0].name());
    let again = team.reruns("server", &pods);
    assert_eq!(again[0].node(), pods[0].node());
    team.patch("Deployment", "server", json!({"spec": {"replicas": 3}}));
    until("the extra pods exist", || team.pods("server").len() == 3);
    team.undisturbed("server", &again);
    assert_contains(
        team.gains("AppWrapper", "server", WAITING).message(WAITING),
        &["more pods than it was admitted"],
    );
}

#[test]
fn a_generated_name_gives_one_object_for_each_attempt() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let unnamed = json!({"name": null, "generateName": "run-"});
    let wrapper = wrap([batch_job("job", 1, 8).with(json!({"spec": {"backoffLimit": 0}}))]);
    let first = team.start(wrapper.with_at("/spec/components/0/template/metadata", unnamed));
    team.exit(&first[0], 1);
    assert_eq!(team.reruns("job", &first)[0].env("MUSTER_ATTEMPT"), Some("2"));
    let jobs = team.list("Job");
    assert!(jobs.len() == 1 && jobs[0].name().starts_with("run-"), "{jobs:?}");
    team.finish("job");
    team.reaches("job", "Succeeded");
}

#[test]
fn a_wrapped_job_runs_despite_its_own_queue_label_and_suspension() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let batch = batch_job("batch", 1, 4).queued().with(json!({"spec": {"suspend": true}}));
    let torch = pytorch("torch", 1, 4).queued().with(json!({"spec": {"runPolicy": {"suspend": true}}}));
    team.start(wrap([batch, torch]));
    assert_eq!(team.list("Workload").len(), 1);
}

#[test]
fn the_templates_of_other_operators_are_counted_and_gated() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let template = json!({"spec": pod("any", 1)["spec"]});
    let role = |replicas: u32| json!({"replicas": replicas, "template": template});
    let group = role(2).with(json!({"groupName": "gpu"}));
    let ray = json!({"headGroupSpec": {"template": template}, "workerGroupSpecs": [group]});
    let jobs =
        json!([{"name": "a", "replicas": 2, "template": {"spec": {"parallelism": 2, "template": template}}}]);
    for (version, kind, spec, pods) in [
        ("jobset.x-k8s.io/v1alpha2", "JobSet", json!({"replicatedJobs": jobs}), 4),
        ("ray.io/v1", "RayCluster", ray.clone(), 3),
        ("ray.io/v1", "RayJob", json!({"rayClusterSpec": ray}), 3),
        ("kubeflow.org/v1", "TFJob", json!({"tfReplicaSpecs": {"PS": role(1), "Worker": role(4)}}), 5),
        (
            "kubeflow.org/v1",
            "MPIJob",
            json!({"mpiReplicaSpecs": {"Launcher": role(1), "Worker": role(2)}}),
            3,
        ),
    ] {
        let ((group, served), name) = (version.split_once('/').unwrap(), kind.to_lowercase());
        w.define(group, served, kind);
        let object = custom(version, kind, &name, spec);
        let sets = team.submit(wrap([object])).items("/spec/podSets").to_vec();
        assert_eq!(sets.iter().map(|set| set.number("/count")).sum::<i64>(), pods, "{kind}");
        let made = until("it is made", || team.list(&format!("{version}/{kind}")).pop());
        assert_eq!(made["spec"].to_string().matches("schedulingGates").count(), sets.len(), "{made}");
    }
    until("all are charged", || team.usage(GPU) == "18");
}

#[test]
fn an_unknown_kind_runs_by_its_declared_pod_sets() {
    let w = World::new();
    let [_, large] = w.nodes([2, 8]);
    let team = w.team("a", 8);
    let group = format!("{}.example.com", w.name);
    w.define(&group, "v1", "Sweep");
    w.let_muster_wrap(&group, "sweeps");
    let sweep = custom(
        &format!("{group}/v1"),
        "Sweep",
        "job",
        json!({"trials": [{"pod": {"spec": pod("any", 4)["spec"]}}]}),
    );
    assert_contains(team.refuses(wrap([sweep.clone()])), &["template.spec.trials[0].pod"]);

    let declared = json!({"podSets": [{"path": "template.spec.trials[0].pod", "replicas": 2}]});
    team.submit(wrap([sweep]).with_at("/spec/components/0", declared));
    let made = until("it is made", || team.list(&format!("{group}/v1/Sweep")).pop());
    // As its operator would, and one too many.
    for name in ["one", "two", "three"] {
        team.create(
            made["spec"]["trials"][0]["pod"].clone().with(json!({"kind": "Pod", "metadata": {"name": name}})),
        );
    }
    let pods = team.runs("job", 2);
    assert_eq!(nodes_of(&pods), [&large, &large]);
    team.undisturbed("job", &pods);
}

#[test]
fn kinds_whose_pods_cannot_be_counted_are_refused() {
    let w = World::new();
    let team = w.team("a", 8);
    let daemons = replicated("DaemonSet", "daemons", 1, 8).with(json!({"spec": {"replicas": null}}));
    let nightly = json!({"schedule": "@daily", "jobTemplate": {"spec": batch_job("any", 1, 8)["spec"]}});
    for uncountable in [daemons, object("CronJob", "nightly", nightly)] {
        assert_contains(
            team.refuses(wrap([uncountable.clone(), pod("cover", 0)])),
            &[uncountable.text("/kind")],
        );
    }
}

#[test]
fn a_configured_scheduler_is_named_and_makes_the_gang_quota_only() {
    let w = World::configured("appwrapper:\n  defaultQueueName: other\n  schedulerName: coscheduler\n");
    w.nodes([8]);
    let team = w.team("a", 8);
    team.create(object("LocalQueue", "other", json!({"clusterQueue": team.name})));
    let workload = team.submit(job("job", 1, 8).with(json!({"metadata": {"labels": null}})));
    assert_eq!(workload.text("/spec/queueName"), "other");
    let released = until("its pod is released", || {
        team.pods("job").pop().filter(|pod| pod["spec"]["schedulingGates"].is_null())
    });
    assert_eq!(released.text("/spec/schedulerName"), "coscheduler");
    assert_contains(team.workload("job").message("muster.dev/Placed"), &["coscheduler"]);
}
