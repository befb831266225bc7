//! The file in which a container reads when it will be stopped. The kubelet keeps it equal to the
//! pod's annotation, so notice needs no sidecar and no right to exec.

use serde_json::{Value, json};

use super::template::{items, list, pointer, templates};
use crate::api::names;

const VOLUME: &str = "muster-notice";
const FOLDER: &str = "/var/run/muster";
const FILE: &str = "stop-at";

pub fn volume() -> Value {
    let field =
        json!({"apiVersion": "v1", "fieldPath": format!("metadata.annotations['{}']", names::STOP_AT)});
    json!({"name": VOLUME, "downwardAPI": {"defaultMode": 0o644, "items": [{"path": FILE, "fieldRef": field}]}})
}

/// A whole folder, because a file that is mounted by `subPath` is never updated.
pub fn mount() -> Value {
    json!({"name": VOLUME, "mountPath": FOLDER, "readOnly": true})
}

/// Adds the variable to a container, or to whatever else has an `env`.
pub fn name_in(container: &mut Value) {
    add_once(
        list(container, &[], "env"),
        json!({"name": names::STOP_FILE, "value": format!("{FOLDER}/{FILE}")}),
    );
}

pub fn is_named_in(container: &Value) -> bool {
    items(&container["env"]).iter().any(|variable| variable["name"] == names::STOP_FILE)
}

/// Gives the file to the regular containers of every pod template in the object.
pub fn add(object: &mut Value) {
    let pointers: Vec<String> = templates("", object).iter().map(|(path, _)| pointer(path)).collect();
    for at in pointers {
        let Some(template) = object.pointer_mut(&at) else { continue };
        add_once(list(template, &["spec"], "volumes"), volume());
        for container in list(template, &["spec"], "containers") {
            name_in(container);
            add_once(list(container, &[], "volumeMounts"), mount());
        }
    }
}

/// Whether any part of the object has the variable.
pub fn is_in(object: &Value) -> bool {
    match object {
        Value::Object(fields) => is_named_in(object) || fields.values().any(is_in),
        Value::Array(all) => all.iter().any(is_in),
        _ => false,
    }
}

fn add_once(all: &mut Vec<Value>, entry: Value) {
    if all.iter().all(|own| own["name"] != entry["name"]) {
        all.push(entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_template_gets_the_file_once_and_keeps_what_it_had() {
        let template =
            json!({"spec": {"containers": [{"name": "main", "env": [{"name": "LR", "value": "1"}]}]}});
        let mut job = json!({"spec": {"groups": [{"template": template}, {"template": template}]}});
        assert!(!is_in(&job));
        add(&mut job);
        let once = job.clone();
        add(&mut job);
        assert!(job == once && is_in(&job));
        let spec = &job["spec"]["groups"][1]["template"]["spec"];
        let env = json!([{"name": "LR", "value": "1"}, {"name": names::STOP_FILE, "value": "/var/run/muster/stop-at"}]);
        assert_eq!(spec["containers"], json!([{"name": "main", "env": env, "volumeMounts": [mount()]}]));
        assert_eq!(spec["volumes"], json!([volume()]));
    }
}
