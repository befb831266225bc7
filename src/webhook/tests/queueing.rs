//! Nothing gets round a queue.

use super::*;
use crate::api::write::Kind;
use crate::jobs::kinds::{self, KindInfo};

fn kind(job: &Value) -> &'static KindInfo {
    kinds::of(&Kind::of_object(job)).info()
}

/// As muster leaves a job when it starts it.
fn started(job: Value, pod_spec: &str) -> Value {
    queued(job).with(pod_spec, json!({"schedulingGates": [{"name": names::GATE}]}))
}

fn owned(job: Value) -> Value {
    job.with(
        "/metadata",
        json!({"ownerReferences": [{"apiVersion": "workload.codeflare.dev/v1beta2", "kind": "AppWrapper", "name": "real", "controller": true}]}),
    )
}

#[test]
fn queued_jobs_are_born_suspended_and_others_are_left_alone() {
    assert_eq!(door().accepts(queued(batch()), None)["spec"]["suspend"], true);
    assert_eq!(door().accepts(queued(pytorch()), None)["spec"]["runPolicy"]["suspend"], true);
    assert_eq!(door().accepts(wrap([batch()]), None)["spec"]["suspend"], true);
    for job in [batch(), pytorch(), ray()] {
        assert_eq!(door().accepts(job.clone(), None), job);
    }
}

#[test]
fn an_appwrapper_gets_the_default_queue_and_its_real_submitter() {
    let mut door = door();
    door.around.default_queue = Some("default-queue".into());
    let forged = wrap([batch()]).label(names::QUEUE, Value::Null).label("workload.codeflare.dev/user", "bob");
    let labels = &door.accepts(forged, None)["metadata"]["labels"];
    assert_eq!(labels[names::QUEUE], "default-queue");
    assert_eq!(labels["workload.codeflare.dev/user"], "oidc_ada_example.org");
}

#[test]
fn the_namespace_decides_whether_a_label_is_needed_or_heeded() {
    let mut door = door();
    door.config.manage_jobs_without_queue_name = true;
    assert_eq!(door.accepts(batch(), None)["spec"]["suspend"], true);
    assert_eq!(door.accepts(ray(), None)["spec"]["suspend"], true);

    door.around.in_managed_namespace = false;
    door.accepts(ray(), None);
    door.warns(queued(batch()), &["queues nothing in the namespace team"]);
    assert!(door.review(queued(batch()), None).0["spec"]["suspend"].is_null());
}

#[test]
fn a_kind_that_the_configuration_leaves_out_cannot_take_a_queue_label() {
    let mut door = door();
    door.config.frameworks = Some(vec!["batch/job".into(), "example.com/sweep".into()]);
    door.refuses(queued(ray()), None, &[names::QUEUE, "wrap it"]);
    door.refuses(queued(ray()), Some(&ray()), &[names::QUEUE, "wrap it"]);
    mentions(
        &kinds::framework_warnings(&door.config).join("\n"),
        &["example.com/sweep", "kubeflow.org/pytorchjob"],
    );
}

#[test]
fn only_its_parents_controller_makes_and_starts_a_part_of_a_queued_job() {
    let owner = json!({"apiVersion": "ray.io/v1", "kind": "RayJob", "name": "parent", "controller": true});
    let child =
        queued(ray()).with("", json!({"metadata": {"ownerReferences": [owner]}, "spec": {"suspend": true}}));
    let running = |job: Value| job.with("/spec", json!({"suspend": false}));
    door().refuses(child.clone().label(names::PART_OF, "parent"), None, &[names::PART_OF, "did not create"]);
    let noted = child.clone().annotate(names::USER, door().around.user.as_str());
    assert_eq!(door().accepts(running(child.clone()), None), noted);

    let mut operator = door();
    operator.around.parent = Some((names::PART_OF, "parent".into()));
    let part = operator.accepts(child, None);
    assert!(!is_queued(kind(&part), &part, &operator.around, &operator.config));
    assert_eq!(operator.accepts(running(part.clone()), Some(&part)), running(part.clone()));
    door().refuses(running(part.clone()), Some(&part), &["starts and stops only with"]);
    door().refuses(part.clone().label(names::PART_OF, Value::Null), Some(&part), &[names::PART_OF]);
}

#[test]
fn only_a_verified_owner_exempts_a_job() {
    for job in [batch(), pytorch(), ray()] {
        door().refuses(owned(queued(job.clone())), None, &["AppWrapper"]);
        door().refuses(queued(job.clone()).label(names::WRAPPER, "real"), None, &["AppWrapper"]);

        let mut door = door();
        door.around.parent = Some((names::WRAPPER, "real".into()));
        let job = owned(queued(job));
        assert_eq!(door.accepts(job.clone(), None), job.label(names::WRAPPER, "real"));
    }
}

#[test]
fn unsuspending_a_waiting_job_is_undone() {
    for job in [queued(batch()), queued(pytorch()), wrap([batch()])] {
        let old = door().accepts(job, None);
        let edited =
            serde_json::from_str(&old.to_string().replace("\"suspend\":true", "\"suspend\":false")).unwrap();
        let (stored, errors) = door().review(edited, Some(&old));
        assert_eq!((stored, errors.refusal()), (old, None));
    }
}

#[test]
fn a_waiting_job_can_change_queues_but_not_leave_them() {
    let old = door().accepts(queued(batch()), None);
    door().accepts(old.clone().label(names::QUEUE, "other").label(names::PRIORITY_CLASS, "high"), Some(&old));
    door().refuses(old.clone().label(names::QUEUE, Value::Null), Some(&old), &[names::QUEUE, "removed"]);
    door().refuses(old.clone().label(names::WRAPPER, "real"), Some(&old), &[names::WRAPPER]);
    door().refuses(owned(old.clone()), Some(&old), &["ownerReferences"]);
}

#[test]
fn a_started_job_keeps_what_it_was_admitted_with() {
    let old = started(pytorch(), POD).annotate(names::PREEMPTIBLE, "true");
    let more = json!({"resources": {"limits": {"nvidia.com/gpu": 16}}});
    for (edited, part) in [
        (old.clone().label(names::QUEUE, "other"), names::QUEUE),
        (old.clone().label(names::PRIORITY_CLASS, "high"), names::PRIORITY_CLASS),
        (old.clone().label(names::MAX_EXEC_TIME, "999"), names::MAX_EXEC_TIME),
        (old.clone().annotate(names::PREEMPTIBLE, "false"), names::PREEMPTIBLE),
        (old.clone().with(POD, json!({"schedulingGates": null})), "Worker.template.spec.schedulingGates"),
        (old.clone().with(CONTAINER, more), "containers[*].resources"),
    ] {
        door().refuses(edited, Some(&old), &[part, "not suspended"]);
    }
    door().accepts(old.clone().with("/spec/pytorchReplicaSpecs/Worker", json!({"replicas": 5})), Some(&old));
    door().refuses(queued(batch()), Some(&batch()), &[names::QUEUE, "not suspended"]);
}

#[test]
fn a_wrapped_object_may_be_respelt_but_not_enlarged() {
    let head = "/spec/headGroupSpec/template/spec";
    let gpus = |count: Value| json!({"resources": {"limits": {"nvidia.com/gpu": count}}});
    let old = owned(started(ray(), head)).label(names::WRAPPER, "real");
    door().accepts(old.clone().with(&format!("{head}/containers/0"), gpus(json!("8"))), Some(&old));
    door().refuses(
        old.clone().with(&format!("{head}/containers/0"), gpus(json!(9))),
        Some(&old),
        &["resources"],
    );
    door().refuses(old.clone().label(names::WRAPPER, Value::Null), Some(&old), &[names::WRAPPER]);
    let workers = json!({"workerGroupSpecs": [{"template": template()}]});
    door().refuses(
        old.clone().with("/spec", workers),
        Some(&old),
        &["workerGroupSpecs[0].template", "added"],
    );
}

fn made_by_a_cron_job(job: Value) -> Value {
    job.with(
        "/metadata",
        json!({"ownerReferences": [{"kind": "CronJob", "name": "nightly", "controller": true}]}),
    )
}

#[test]
fn no_order_of_edits_gives_a_job_a_queue_label_and_lets_it_run() {
    let edits: [fn(Value) -> Value; 7] = [
        |job| job.label(names::PART_OF, "copied"),
        queued,
        owned,
        made_by_a_cron_job,
        |job| job.label(names::WRAPPER, "copied"),
        |job| job.with("/spec/template", json!({"metadata": {"labels": {names::WRAPPER: "copied"}}})),
        |job| job.with("/spec", json!({"suspend": false})),
    ];
    let (door, suspended) = (door(), batch().with("/spec", json!({"suspend": true})));
    let (mut stored, mut next) = (Vec::<Value>::new(), vec![None]);
    while let Some(old) = next.pop() {
        for chosen in 0..1 << edits.len() {
            let edits = edits.iter().enumerate().filter(|(at, _)| chosen >> at & 1 == 1);
            let job = edits.fold(old.clone().unwrap_or(suspended.clone()), |job, (_, edit)| edit(job));
            let (job, errors) = door.review(job, old.as_ref());
            if errors.is_clean() && !stored.contains(&job) {
                stored.push(job.clone());
                next.push(Some(job));
            }
        }
    }
    stored.retain(|job| queue_of(job).is_some());
    assert!(stored.len() > 4, "a copied label alone does not keep a job out of a queue");
    for job in stored {
        assert!(
            job["spec"]["suspend"] == true && is_queued(kind(&job), &job, &door.around, &door.config),
            "{job}"
        );
    }
}

#[test]
fn an_appwrapper_is_queued_whoever_owns_it() {
    let wrapper = made_by_a_cron_job(wrap([batch()])).label(names::WRAPPER, "copied");
    assert_eq!(door().accepts(wrapper, None)["spec"]["suspend"], true);
}

#[test]
fn gpu_work_that_names_no_queue_is_told_so() {
    let Door { around, config } = door();
    let told = |job| outside_every_queue(kind(&job), &job, &around, &config).unwrap_or_default();
    mentions(&told(pytorch()), &["outside every queue", names::QUEUE]);
    mentions(&told(ray()), &["outside every queue", names::QUEUE]);
    let no_gpus =
        batch().with("/spec/template/spec/containers/0/resources/limits", json!({"nvidia.com/gpu": 0}));
    for job in [no_gpus, queued(batch()), owned(batch())] {
        assert_eq!(told(job), "");
    }
}

#[test]
fn applying_a_started_job_again_keeps_its_admission_and_its_lowered_size() {
    let own = json!({"nodeSelector": {"disk": "ssd"}, "tolerations": [{"key": "own"}]});
    let file = queued(batch()).with("/spec", json!({"suspend": true, "template": {"spec": own}}));
    let added = json!({"nodeSelector": {"pool": "a"}, "tolerations": [{"key": "gpu"}]});
    let note = json!({"main": {"added": added, "queued": 2, "lowered": 1}}).to_string();
    let file = file.annotate("muster.dev/started-with", note);
    let all = json!({"nodeSelector": {"pool": "a"}, "tolerations": [{"key": "own"}, {"key": "gpu"}]});
    let running =
        file.clone().with("/spec", json!({"suspend": false, "parallelism": 1, "template": {"spec": all}}));
    let mut door = door();
    door.around.is_apply = true;
    let (stored, errors) = door.review(file.clone(), Some(&running));
    assert_eq!((stored, errors.refusal()), (running.clone(), None));
    let moved = file.with("/spec/template/spec/nodeSelector", json!({"disk": "other"}));
    door.refuses(moved, Some(&running), &["nodeSelector"]);
}

#[test]
fn a_job_with_no_gate_cannot_grow() {
    let grow = |job: &Value| job.clone().with("/spec", json!({"parallelism": 4}));
    let (gated, adopted) = (started(batch(), "/spec/template/spec"), queued(batch()));
    door().accepts(grow(&gated), Some(&gated));
    door().refuses(grow(&adopted), Some(&adopted), &["spec.parallelism", "4"]);
}

#[test]
fn applying_a_running_appwrapper_again_keeps_its_admission() {
    let file = door().accepts(wrap([batch()]), None).with("/spec", json!({"suspend": false}));
    let running =
        file.clone().with("/spec/components/0", json!({"podSetInfos": [{"nodeSelector": {"pool": "a"}}]}));
    assert_eq!(door().accepts(file, Some(&running)), running);
}
