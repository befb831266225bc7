use serde_json::json;

use super::*;

fn adapter(version: &str, kind: &str) -> &'static dyn Adapter {
    of(&Kind::new(version, kind))
}

fn succeeded(version: &str, kind: &str, status: Value) -> Option<bool> {
    adapter(version, kind).report(&status).outcome.map(|outcome| outcome.succeeded)
}

fn holding(condition: &str) -> Value {
    json!({"conditions": [{"type": "Failed", "status": "False"}, {"type": condition, "status": "True"}]})
}

#[test]
fn each_kind_says_in_its_own_words_how_it_ended() {
    for (version, kind, success) in [
        ("batch/v1", "Job", "Complete"),
        ("jobset.x-k8s.io/v1alpha2", "JobSet", "Completed"),
        ("kubeflow.org/v2beta1", "MPIJob", "Succeeded"),
        ("kubeflow.org/v1", "TFJob", "Succeeded"),
        ("trainer.kubeflow.org/v1alpha1", "TrainJob", "Complete"),
    ] {
        let outcomes =
            [success, "Failed", "Running"].map(|condition| succeeded(version, kind, holding(condition)));
        assert_eq!(outcomes, [Some(true), Some(false), None], "{kind}");
    }
    assert_eq!(succeeded("apps/v1", "Deployment", holding("Complete")), None);
}

#[test]
fn a_ray_job_has_succeeded_only_if_its_program_did() {
    let ray = |deployment, job| {
        succeeded("ray.io/v1", "RayJob", json!({"jobDeploymentStatus": deployment, "jobStatus": job}))
    };
    assert_eq!(ray("Complete", "SUCCEEDED"), Some(true));
    assert_eq!([ray("Complete", "STOPPED"), ray("Failed", "FAILED")], [Some(false); 2]);
    assert_eq!(ray("Retrying", "FAILED"), None);
}

#[test]
fn an_unknown_kind_is_mute_only_if_its_status_has_no_state() {
    let report = |status| adapter("example.com/v1", "Sweep").report(&status);
    assert!(report(json!({"applicationState": {"state": "COMPLETED"}})).outcome.unwrap().succeeded);
    assert_eq!(report(json!({"phase": "Running"})), Report::default());
    assert!(report(Value::Null).is_mute);
}

#[test]
fn only_pods_that_work_in_step_are_a_gang() {
    let coupling = |version, kind, spec| adapter(version, kind).traits(&json!({"spec": spec})).coupling;
    let mut job = json!({"completionMode": "Indexed", "parallelism": 4, "completions": 4});
    assert_eq!(coupling("batch/v1", "Job", job.clone()), Coupling::Independent);
    job["template"] = json!({"spec": {"subdomain": "ranks"}});
    assert_eq!(coupling("batch/v1", "Job", job.clone()), Coupling::Gang);
    job["completions"] = 5.into();
    assert_eq!(coupling("batch/v1", "Job", job), Coupling::Independent);

    let tensorflow = |roles| coupling("kubeflow.org/v1", "TFJob", json!({"tfReplicaSpecs": roles}));
    assert_eq!(tensorflow(json!({"Worker": {}})), Coupling::Gang);
    assert_eq!(tensorflow(json!({"Worker": {}, "PS": {}})), Coupling::Independent);
    let elastic = json!({"elasticPolicy": {"minReplicas": 2}});
    assert_eq!(coupling("kubeflow.org/v1", "PyTorchJob", elastic), Coupling::Elastic { fewest: 2 });
}

#[test]
fn pods_that_wait_for_others_by_design_are_late() {
    let late = |version, kind, spec: Value| {
        let sets = adapter(version, kind).pod_sets(&json!({"spec": spec})).unwrap();
        sets.iter().map(|set| set.late).collect::<Vec<_>>()
    };
    assert_eq!(
        late("ray.io/v1", "RayJob", json!({"rayClusterSpec": {}, "submitterPodTemplate": {}})),
        [0, 1]
    );
    let mpi = json!({"launcherCreationPolicy": "WaitForWorkersReady", "mpiReplicaSpecs": {"Launcher": {}, "Worker": {}}});
    assert_eq!(late("kubeflow.org/v2beta1", "MPIJob", mpi), [1, 0]);
    let steps = json!({"replicatedJobs": [{}, {"replicas": 3, "dependsOn": [{"name": "first"}]}]});
    assert_eq!(late("jobset.x-k8s.io/v1alpha2", "JobSet", steps), [0, 3]);
    assert_eq!(late("apps/v1", "StatefulSet", json!({"replicas": 3})), [2]);
}

#[test]
fn a_wrapped_job_outlives_its_verdict() {
    for (asked, given) in [(0, 600), (3600, 3600)] {
        let mut job = json!({"spec": {"ttlSecondsAfterFinished": asked}});
        adapter("batch/v1", "Job").info().release(&mut job);
        assert_eq!(job["spec"]["ttlSecondsAfterFinished"], given);
    }
}

#[test]
fn a_train_job_has_the_pods_of_its_runtime_at_its_own_size() {
    let jobs = |name: &str, step: Option<&str>| {
        let pod = json!({"spec": {"containers": [{"name": "node"}]}});
        let labels = step.map(|step| json!({"trainer.kubeflow.org/trainjob-ancestor-step": step}));
        json!({"name": name, "template": {"metadata": {"labels": labels}, "spec": {"template": pod}}})
    };
    let torch = [jobs("data", Some("dataset-initializer")), jobs("node", Some("trainer"))];
    let mpi = [jobs("launcher", Some("trainer")), jobs("node", None)];
    for (policy, replicated, nodes, expected) in [
        (json!({"numNodes": 2}), &torch, None, [(1, false), (2, true)]),
        (json!({"numNodes": 2}), &torch, Some(5), [(1, false), (5, true)]),
        (json!({"mpi": {}}), &mpi, Some(5), [(1, true), (5, false)]),
        (json!({"mpi": {"runLauncherAsNode": true}}), &mpi, Some(5), [(1, true), (4, true)]),
        (json!({"mpi": {"runLauncherAsNode": true}}), &mpi, Some(1), [(1, true), (1, true)]),
    ] {
        let runtime = json!({"mlPolicy": policy, "template": {"spec": {"replicatedJobs": replicated}}});
        let job = json!({
            "apiVersion": "trainer.kubeflow.org/v1alpha1",
            "kind": "TrainJob",
            "metadata": {"name": "a", "annotations": {crate::jobs::references::COPY: runtime.to_string()}},
            "spec": {"trainer": {"numNodes": nodes, "resourcesPerNode": {"limits": {"cpu": "2"}}}},
        });
        let sets = Job::of_value(&job).unwrap().pod_sets(&Config::default()).unwrap();
        let found = sets.iter().map(|set| (set.count, set.template.text().contains("cpu")));
        assert_eq!(Vec::from_iter(found), expected, "{runtime}");
    }
}

#[test]
fn a_suspended_job_loses_its_start_time_unless_it_needs_one_to_finish() {
    const THEN: &str = "2025-01-01T00:00:00Z";
    let unlock = |start: Option<&str>, condition: &str| {
        let status = json!({"startTime": start, "conditions": [{"type": condition, "status": "True"}]});
        let metadata = json!({"creationTimestamp": THEN});
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"suspend": true}, "status": status});
        Job::of_value(&job).unwrap().unlock()
    };
    assert_eq!(unlock(Some(THEN), "Suspended"), Some(json!({"startTime": null})));
    assert_eq!(unlock(None, "SuccessCriteriaMet"), Some(json!({"startTime": THEN})));
    assert_eq!([unlock(None, "Suspended"), unlock(Some(THEN), "SuccessCriteriaMet")], [None, None]);
}

#[test]
fn an_indexed_job_is_credited_with_the_successes_that_it_missed() {
    let credit = |mode: &str, indexes: &[u32]| {
        let job =
            json!({"spec": {"completions": 4, "completionMode": mode}, "status": {"completedIndexes": "0"}});
        adapter("batch/v1", "Job").credit(&job, indexes)
    };
    assert_eq!(credit("Indexed", &[1, 3, 9]), Some(json!({"completedIndexes": "0-1,3", "succeeded": 3})));
    assert_eq!([credit("Indexed", &[0, 9]), credit("NonIndexed", &[1])], [None, None]);
}
