//! A lone Pod. Nothing but its AppWrapper would make it again.

use serde_json::Value;

use super::{Adapter, Completion, Coupling, Inferred, Traits};

pub struct Pod;

impl Adapter for Pod {
    fn name(&self) -> (&'static str, &'static str) {
        ("", "Pod")
    }

    fn pod_sets(&self, _: &Value) -> Result<Vec<Inferred>, String> {
        Ok(vec![Inferred { path: "template".into(), replicas: 1, ..Inferred::default() }])
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits { coupling: Coupling::Gang, completion: Completion::After(1) }
    }
}
