//! Applying a started job's file again leaves its admission as it is.
//!
//! The file knows nothing of what muster changed to start the job. An apply replaces whole lists and
//! sets every field that the file has, so those changes are put back here.

use serde_json::{Value, json};

use super::JobKind;
use super::syntax::annotation;

/// On a bare job, from its start until its templates are as they were queued again.
const STARTED_WITH: &str = "muster.dev/started-with";

/// Whether the request's field manager applies files, on the server or with kubectl.
pub fn is_apply(job: &Value, manager: &str) -> bool {
    let mut entries = job["metadata"]["managedFields"].as_array().into_iter().flatten();
    manager == "kubectl-client-side-apply"
        || entries.any(|entry| entry["manager"] == manager && entry["operation"] == "Apply")
}

/// This holds for any edit: `podSetInfos` has the gate, and nothing else would miss it.
pub fn keep_pod_set_infos(wrapper: &mut Value, old: &Value) {
    let components =
        wrapper.pointer_mut("/spec/components").and_then(Value::as_array_mut).into_iter().flatten();
    for (index, component) in components.filter_map(Value::as_object_mut).enumerate() {
        match old["spec"]["components"][index].get("podSetInfos") {
            Some(infos) => component.insert("podSetInfos".into(), infos.clone()),
            None => component.remove("podSetInfos"),
        };
    }
}

/// Gives a bare job's templates back what admission added, and a partly admitted Job its size.
pub fn keep_additions(kind: JobKind, job: &mut Value, old: &Value) {
    let Some(changes) = annotation(old, STARTED_WITH).and_then(|text| text.parse::<Value>().ok()) else {
        return;
    };
    let roles: &[_] = match kind {
        JobKind::PyTorch => {
            &[("master", "/spec/pytorchReplicaSpecs/Master"), ("worker", "/spec/pytorchReplicaSpecs/Worker")]
        }
        _ => &[("main", "/spec")],
    };
    for (role, pointer) in roles {
        let (Some(now), Some(then)) = (job.pointer_mut(pointer), old.pointer(pointer)) else { continue };
        let change = &changes[role];
        for field in ["nodeSelector", "tolerations", "schedulingGates"] {
            let stored = &then["template"]["spec"][field];
            if lacks_only(&now["template"]["spec"][field], stored, &change["added"][field]) {
                json_patch::merge(now, &json!({"template": {"spec": {field: stored}}}));
            }
        }
        for field in ["parallelism", "completions"] {
            let was_lowered = change["lowered"].is_number() && then[field] == change["lowered"];
            if was_lowered && now[field] == change["queued"] {
                json_patch::merge(now, &json!({field: then[field]}));
            }
        }
    }
}

/// Whether a list or a map is the stored one but for some of what was added to it.
fn lacks_only(new: &Value, stored: &Value, added: &Value) -> bool {
    let [new, stored, added] = [new, stored, added].map(|all| -> Vec<Value> {
        match all {
            Value::Object(fields) => fields.iter().map(|field| json!(field)).collect(),
            _ => all.as_array().cloned().unwrap_or_default(),
        }
    });
    new.len() < stored.len() && stored.len() - new.len() <= added.len() && {
        let mut rest = stored.iter();
        new.iter().all(|entry| rest.any(|other| other == entry))
    }
}
