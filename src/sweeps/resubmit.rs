//! A stored job as it was submitted, to be submitted again.

use serde_json::{Value, json};

use super::{array, chain};
use crate::api::kueue::Workload;
use crate::api::names;
use crate::jobs::{Job, pointer, templates};
use crate::validation::syntax::{label, name_of};

/// Without what the API server, muster and its own controller added. `None` if it cannot be read.
pub fn afresh(stored: &Value, new_name: Option<&str>) -> Option<Value> {
    let (meta, name) = (&stored["metadata"], name_of(stored));
    let mut job = json!({"apiVersion": stored["apiVersion"], "kind": stored["kind"], "spec": stored["spec"]});
    let kept = ["name", "namespace", "labels", "annotations"].map(|field| (field, meta[field].clone()));
    json_patch::merge(&mut job, &json!({"metadata": Value::from_iter(kept)}));
    // Some kinds take back their admission only once they are suspended.
    for _ in 0..2 {
        Job::of_value(&job)?
            .stop(&Workload::default())
            .iter()
            .for_each(|patch| json_patch::merge(&mut job, patch));
    }
    let (kind, is_queued) = (Job::of_value(&job)?.info(), label(&job, names::QUEUE).is_some());
    kind.set_suspended(&mut job, is_queued);
    // Its next queue says whether it is dispatched.
    if kind.is_dispatched(&job) {
        kind.set_manager(&mut job, None);
    }
    let passing =
        [names::HOLD, names::ESTIMATED_START, names::ARRAY_SKIP, names::ARRAY_DONE, names::COMPLETED];
    remove(&mut job, "/metadata/annotations", |key, _| passing.contains(&key));
    // The API server gives a batch Job these, and refuses another Job's.
    let is_generated =
        |key: &str, value: &Value| *value == meta["uid"] || (key.ends_with("job-name") && *value == *name);
    let paths =
        templates("spec", &job["spec"]).into_iter().map(|(path, _)| pointer(&path) + "/metadata/labels");
    let paths: Vec<_> =
        paths.chain(["/metadata/labels".into(), "/spec/selector/matchLabels".into()]).collect();
    for path in paths.iter().filter(|_| !kind.is_wrapper()) {
        remove(&mut job, path, is_generated);
    }
    if job["spec"]["selector"] == json!({"matchLabels": {}}) {
        json_patch::merge(&mut job, &json!({"spec": {"selector": null}}));
    }
    match new_name {
        Some(new) if kind.is_wrapper() => array::rename(&mut job, new),
        Some(new) => job["metadata"]["name"] = new.into(),
        None => {}
    }
    Some(job)
}

/// Has it look again at the jobs that it runs after. Of those that are gone, only its own record tells.
pub fn forget_ends(job: &mut Value, exists: impl Fn(&str) -> bool) {
    let annotations = serde_json::from_value(job["metadata"]["annotations"].clone()).ok();
    let mut all = chain::dependencies(annotations.as_ref()).unwrap_or_default();
    all.retain(|each| !exists(&each.job));
    let record = Some(chain::record(&all)).filter(|record| !record.is_empty());
    json_patch::merge(job, &json!({"metadata": {"annotations": {names::AFTER_SEEN: record}}}));
}

fn remove(job: &mut Value, map: &str, is_unwanted: impl Fn(&str, &Value) -> bool) {
    if let Some(Value::Object(entries)) = job.pointer_mut(map) {
        entries.retain(|key, value| !is_unwanted(key, value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_has_run_comes_back_as_it_was_written() {
        let pod = json!({"metadata": {"labels": {"app": "fit"}}, "spec": {"containers": [{"name": "main"}]}});
        let written = json!({
            "apiVersion": "batch/v1", "kind": "Job",
            "metadata": {"name": "fit", "labels": {names::QUEUE: "main"}, "annotations": {names::AFTER: "a"}},
            "spec": {"suspend": true, "template": pod},
        });
        let (mut stored, mut start) =
            (written.clone(), crate::jobs::Start { count: 1, ..Default::default() });
        start.info.node_selector.insert("pool".into(), "a".into());
        let started = Job::of_value(&stored).unwrap().start(&[start], &Workload::default()).unwrap();
        let generated = json!({"controller-uid": "1", "batch.kubernetes.io/job-name": "fit"});
        let added = json!({
            "metadata": {"uid": "1", "resourceVersion": "7", "annotations": {names::HOLD: "true"}},
            "spec": {"selector": {"matchLabels": {"controller-uid": "1"}}, "template": {"metadata": {"labels": generated}}},
            "status": {"startTime": "2030-01-01T00:00:00Z", "failed": 1},
        });
        [started, added].iter().for_each(|patch| json_patch::merge(&mut stored, patch));
        assert_eq!(afresh(&stored, None), Some(written));
    }
}
