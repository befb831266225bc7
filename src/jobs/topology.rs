//! Kueue's pod set annotations, which ask for a topology.

use serde_json::Value;

use crate::api::kueue::PodSetTopologyRequest;
use crate::model::Labels;
use crate::translate::stored;

const PREFIX: &str = "kueue.x-k8s.io/podset-";

pub fn is_request(annotation: &str) -> bool {
    annotation.starts_with(PREFIX)
}

pub fn annotations(template: &Value) -> Labels {
    let all = template["metadata"]["annotations"].as_object().into_iter().flatten();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    all.filter(|(key, _)| is_request(key)).map(|(key, value)| (key.clone(), text(value))).collect()
}

/// `pods_per_job` is the size of a slice that names none.
pub fn request(
    annotations: &Labels,
    pods_per_job: Option<u32>,
) -> Result<Option<PodSetTopologyRequest>, String> {
    let get = |name: &str| annotations.get(&format!("{PREFIX}{name}")).map(|value| value.trim().to_owned());
    let bad = |name: &str, wanted: &str| {
        format!("annotation {PREFIX}{name} is {:?}, not {wanted}", get(name).unwrap_or_default())
    };
    let unconstrained = get("unconstrained-topology").map(|text| text.to_lowercase().parse());
    let size = get("slice-size").map(|text| text.parse().ok().filter(|size| *size > 0).ok_or(()));
    let layers = get("slice-required-topology-constraints").map(|json| serde_json::from_str(&json));
    let mut request = PodSetTopologyRequest {
        required: get("required-topology"),
        preferred: get("preferred-topology"),
        unconstrained: unconstrained
            .transpose()
            .map_err(|_| bad("unconstrained-topology", "true or false"))?,
        pod_set_group_name: get("group-name"),
        pod_set_slice_required_topology: get("slice-required-topology"),
        pod_set_slice_size: size.transpose().map_err(|()| bad("slice-size", "a number of pods"))?,
        podset_slice_required_topology_constraints: layers
            .transpose()
            .map_err(|_| bad("slice-required-topology-constraints", "a JSON list of topology and size"))?
            .unwrap_or_default(),
        ..PodSetTopologyRequest::default()
    };
    let levels =
        [request.required.is_some(), request.preferred.is_some(), request.unconstrained == Some(true)];
    if levels.into_iter().filter(|given| *given).count() > 1 {
        return Err(format!(
            "only one of the annotations {PREFIX}{{required,preferred,unconstrained}}-topology may be set"
        ));
    }
    if request.pod_set_slice_required_topology.is_some() && request.pod_set_slice_size.is_none() {
        let size =
            pods_per_job.ok_or_else(|| format!("annotation {PREFIX}slice-size is needed to make slices"))?;
        request.pod_set_slice_size = Some(stored(size.max(1)));
    }
    Ok(Some(request).filter(|request| *request != PodSetTopologyRequest::default()))
}
