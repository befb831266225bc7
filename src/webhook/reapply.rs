//! Applying a started job's file again leaves its admission as it is.

use serde_json::Value;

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
