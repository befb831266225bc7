//! The settings that say where the pods run: on which type of GPU, and how close together.

use serde_json::Value;

use super::fields::Fields;
use super::scalars;
use crate::api::names;
use crate::model::HOSTNAME;

const POD_SET: &str = "kueue.x-k8s.io/podset-";

pub struct Placing {
    pub gpu_type: Option<GpuType>,
    required: Option<String>,
    preferred: Option<String>,
}

#[derive(Clone)]
pub enum GpuType {
    /// The scheduler looks for them in the queue's flavors.
    Words(String),
    NodeLabel(String, String),
}

pub fn gpu_type(text: &str) -> Result<GpuType, String> {
    Ok(match text.split_once('=') {
        Some((key, value)) => GpuType::NodeLabel(scalars::label_key(key)?, scalars::label_value(value)?),
        None => GpuType::Words(scalars::label_value(&Vec::from_iter(text.split_whitespace()).join("-"))?),
    })
}

pub fn level(text: &str) -> Result<String, String> {
    let is_node = ["node", "host"].iter().any(|word| word.eq_ignore_ascii_case(text.trim()));
    scalars::label_key(if is_node { HOSTNAME } else { text })
}

impl Placing {
    pub fn read(fields: &mut Fields) -> Self {
        let (required, preferred) =
            (fields.optional("topology", level), fields.optional("preferTopology", level));
        if required.is_some() && preferred.is_some() {
            fields.refuse("preferTopology", "cannot be given together with topology");
        }
        Self { gpu_type: fields.optional("gpuType", gpu_type), required, preferred }
    }

    /// `is_shared` says that the job has both a Master and Workers made from the template.
    pub fn apply(&self, template: &mut Value, is_shared: bool) {
        match &self.gpu_type {
            Some(GpuType::Words(words)) => {
                template["metadata"]["labels"][names::GPU_TYPE] = words.as_str().into()
            }
            Some(GpuType::NodeLabel(key, value)) => {
                template["spec"]["nodeSelector"][key] = value.as_str().into()
            }
            None => {}
        }
        let annotations = &mut template["metadata"]["annotations"];
        for (name, level) in [("required-topology", &self.required), ("preferred-topology", &self.preferred)]
        {
            let Some(level) = level else { continue };
            annotations[format!("{POD_SET}{name}")] = level.as_str().into();
            annotations[format!("{POD_SET}group-name")] = is_shared.then_some("ranks").into();
        }
    }
}
