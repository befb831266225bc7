//! Jobs that take their pod templates from another object, as a TrainJob does from its runtime.
//!
//! The controller keeps a copy of that object in an annotation of the job. Everything else then reads the
//! job alone, and what a started job was admitted with outlasts any edit of the original.

use serde_json::Value;

use super::Job;
use super::kinds::KindInfo;
use super::template::{self, section};

/// On a job, or among the annotations of an AppWrapper's component: the spec that it refers to, as JSON.
pub const COPY: &str = "muster.dev/referenced-spec";

#[derive(Clone, Debug)]
pub struct Reference {
    pub kind: &'static KindInfo,
    pub name: String,
    pub is_namespaced: bool,
    /// The JSON pointer of the part of the job whose `annotations` have the copy.
    pub holder: String,
}

/// What is copied of an object's spec: all but what its containers run, which may be large or secret.
pub fn excerpt(object: &Value) -> String {
    let mut spec = object["spec"].clone();
    let paths: Vec<_> = template::templates("", &spec).into_iter().map(|(path, _)| path).collect();
    for path in paths {
        for key in ["containers", "initContainers"] {
            let containers = spec.pointer_mut(&format!("{}/spec/{key}", template::pointer(&path)));
            for container in containers.and_then(Value::as_array_mut).into_iter().flatten() {
                let unread = ["args", "command", "env", "envFrom", "volumeMounts"];
                section(container, &[]).retain(|field, _| !unread.contains(&field.as_str()));
            }
        }
    }
    spec.to_string()
}

impl Reference {
    pub fn copy<'a>(&self, job: &'a Value) -> Option<&'a str> {
        job.pointer(&self.holder)?["annotations"][COPY].as_str()
    }

    pub fn set_copy(&self, job: &mut Value, copy: Option<&str>) {
        if self.copy(job) == copy {
            return;
        }
        let Some(holder) = job.pointer_mut(&self.holder) else { return };
        match copy {
            Some(copy) => section(holder, &["annotations"]).insert(COPY.into(), copy.into()),
            None => section(holder, &["annotations"]).remove(COPY),
        };
    }
}

impl Job {
    /// The merge patch that turns it into `edited`, unless they are the same.
    pub fn patch_to(&self, edited: &Value) -> Option<Value> {
        Some(self.value())
            .filter(|stored| stored != edited)
            .map(|stored| template::difference(&stored, edited))
    }
}
