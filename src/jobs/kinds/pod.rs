//! A lone Pod. Nothing but its AppWrapper would make it again.

use serde_json::Value;

use super::{Adapter, Completion, Context, Coupling, Hold, KindInfo, Origin, PodSetSpec, Traits};
use crate::validation::{Findings, pod};

pub struct Pod;

impl Adapter for Pod {
    fn info(&self) -> &KindInfo {
        &const { KindInfo { origin: Origin::Kubernetes, hold: Hold::Gate, ..KindInfo::new("v1", "Pod") } }
    }

    fn pod_sets(&self, _: &Value) -> Result<Vec<PodSetSpec>, String> {
        Ok(vec![PodSetSpec { name: "main".into(), replicas: 1, ..PodSetSpec::default() }])
    }

    fn traits(&self, _: &Value) -> Traits {
        Traits::new(Coupling::Gang, Completion::After(1))
    }

    fn validate(&self, path: &str, object: &Value, context: Context, findings: &mut Findings) {
        if matches!(context, Context::Component) {
            pod::check_mounts(path, object, findings);
        }
    }
}
