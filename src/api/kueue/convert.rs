//! Conversion between v1beta1 and v1beta2, on JSON, so that fields it does not name pass untouched.
//!
//! Nothing is lost either way. Where v1beta1 has two spellings of one meaning, the one that was used
//! is kept in an annotation of the stored object, and shown again for as long as it is still true.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{PriorityClassRef, TopologyAssignmentSlice, V1BETA1, V1BETA2};

/// Holds a JSON patch from the usual v1beta1 form of the spec to the form that was written.
const SPELLING: &str = "muster.dev/v1beta1-spelling";
/// A few bytes of slices can claim billions of domains. This is far above any real cluster.
const MAX_DOMAINS: usize = 200_000;

pub const WORKLOAD_SOURCE: &str = "kueue.x-k8s.io/workloadpriorityclass";
pub const POD_SOURCE: &str = "scheduling.k8s.io/priorityclass";

/// Kind, part, v1beta1's name and v1beta2's. Other kinds are the same in both, but for MultiKueueCluster.
pub const RENAMED: [(&str, &str, &str, &str); 3] = [
    ("ClusterQueue", "spec", "cohort", "cohortName"),
    ("LocalQueue", "status", "flavorUsage", "flavorsUsage"),
    ("Workload", "status", "accumulatedPastExexcutionTimeSeconds", "accumulatedPastExecutionTimeSeconds"),
];

pub fn convert(mut object: Value, to_api_version: &str) -> Result<Value, String> {
    let kind = object["kind"].as_str().unwrap_or_default().to_owned();
    match (object["apiVersion"].as_str().unwrap_or_default(), to_api_version) {
        (V1BETA1, V1BETA1) | (V1BETA2, V1BETA2) => {}
        (V1BETA1, V1BETA2) => upgrade(&kind, &mut object),
        (V1BETA2, V1BETA1) => downgrade(&kind, &mut object),
        (from, to) => return Err(format!("cannot convert from {from:?} to {to:?}")),
    }
    object["apiVersion"] = json!(to_api_version);
    Ok(object)
}

fn upgrade(kind: &str, object: &mut Value) {
    take_spelling(object);
    if let Some(spec) = object.get_mut("spec").filter(|spec| spec.is_object()) {
        let written = spec.clone();
        upgrade_spec(kind, spec);
        let mut usual = spec.clone();
        downgrade_spec(kind, &mut usual);
        if usual != written {
            let patch = json_patch::diff(&usual, &written).to_string();
            json_patch::merge(object, &json!({"metadata": {"annotations": {SPELLING: patch}}}));
        }
    }
    let Some(status) = object.get_mut("status") else { return };
    renames(kind, "status").for_each(|(old, new)| rename(status, old, new));
    if kind == "LocalQueue" && status.get("flavors") == flavor_names(status).as_ref() {
        take(status, "flavors");
    }
    for assignment in topology_assignments(status) {
        let Some(Value::Array(domains)) = take(assignment, "domains") else { continue };
        if assignment.get("slices").is_none_or(|slices| expand(slices).unwrap_or_default() != domains) {
            assignment["slices"] = compact(&domains);
        }
    }
}

fn downgrade(kind: &str, object: &mut Value) {
    let spelling = take_spelling(object);
    if let Some(spec) = object.get_mut("spec").filter(|spec| spec.is_object()) {
        match spelling.and_then(|patch| respell(kind, spec, &patch)) {
            Some(written) => *spec = written,
            None => downgrade_spec(kind, spec),
        }
    }
    let Some(status) = object.get_mut("status") else { return };
    // codeflare-sdk filters queues by this list.
    if kind == "LocalQueue"
        && status.get("flavors").is_none()
        && let Some(flavors) = flavor_names(status)
    {
        status["flavors"] = flavors;
    }
    renames(kind, "status").for_each(|(old, new)| rename(status, new, old));
    for assignment in topology_assignments(status) {
        let Some(slices) = assignment.get("slices") else { continue };
        let domains = expand(slices).unwrap_or_default();
        // Many sets of slices give the same domains, so any but the plainest travels with them.
        if *slices == compact(&domains) {
            take(assignment, "slices");
        }
        assignment["domains"] = Value::Array(domains);
    }
}

/// The v1beta1 spec as it was written, if that still means the same as `spec`.
fn respell(kind: &str, spec: &Value, patch: &json_patch::Patch) -> Option<Value> {
    let mut written = spec.clone();
    downgrade_spec(kind, &mut written);
    json_patch::patch(&mut written, patch).ok().filter(|()| written.is_object())?;
    let mut meaning = written.clone();
    upgrade_spec(kind, &mut meaning);
    (meaning == *spec).then_some(written)
}

fn take_spelling(object: &mut Value) -> Option<json_patch::Patch> {
    let metadata = object.get_mut("metadata")?;
    let text = take(metadata.get_mut("annotations")?, SPELLING)?;
    if metadata["annotations"] == json!({}) {
        take(metadata, "annotations");
    }
    serde_json::from_str(text.as_str()?).ok()
}

fn upgrade_spec(kind: &str, spec: &mut Value) {
    renames(kind, "spec").for_each(|(old, new)| rename(spec, old, new));
    if kind == "ClusterQueue" {
        fold_admission_checks(spec);
        for (field, old) in [("whenCanBorrow", "Borrow"), ("whenCanPreempt", "Preempt")] {
            if spec["flavorFungibility"][field] == old {
                spec["flavorFungibility"][field] = json!("MayStopSearch");
            }
        }
    }
    if kind == "MultiKueueCluster" {
        *spec = json!({"clusterSource": spec});
    }
    if kind == "Workload" {
        let source = take(spec, "priorityClassSource").unwrap_or_default();
        if let Some(Value::String(name)) = take(spec, "priorityClassName").filter(|name| name != "") {
            let class = if source == WORKLOAD_SOURCE {
                PriorityClassRef::workload_class
            } else {
                PriorityClassRef::pod_class
            };
            spec["priorityClassRef"] = json!(class(&name));
        }
    }
}

fn downgrade_spec(kind: &str, spec: &mut Value) {
    renames(kind, "spec").for_each(|(old, new)| rename(spec, new, old));
    if kind == "MultiKueueCluster" {
        *spec = take(spec, "clusterSource").unwrap_or_else(|| json!({}));
    }
    if kind == "Workload"
        && let Some(class) = take(spec, "priorityClassRef")
    {
        spec["priorityClassName"] = class["name"].clone();
        spec["priorityClassSource"] =
            json!(if class["kind"] == "WorkloadPriorityClass" { WORKLOAD_SOURCE } else { POD_SOURCE });
    }
}

fn fold_admission_checks(spec: &mut Value) {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut rules = list(&take(spec, "admissionChecksStrategy").unwrap_or_default()["admissionChecks"]);
    for name in list(&take(spec, "admissionChecks").unwrap_or_default()) {
        if rules.iter().all(|rule| rule["name"] != name) {
            rules.push(json!({"name": name}));
        }
    }
    if !rules.is_empty() {
        spec["admissionChecksStrategy"] = json!({"admissionChecks": rules});
    }
}

fn flavor_names(status: &Value) -> Option<Value> {
    Some(status["flavorsUsage"].as_array()?.iter().map(|flavor| json!({"name": flavor["name"]})).collect())
}

fn topology_assignments(status: &mut Value) -> impl Iterator<Item = &mut Value> {
    let assignments = status.pointer_mut("/admission/podSetAssignments").and_then(Value::as_array_mut);
    assignments.into_iter().flatten().filter_map(|assignment| assignment.get_mut("topologyAssignment"))
}

/// `None` if the slices contradict themselves.
fn expand(slices: &Value) -> Option<Vec<Value>> {
    let mut domains = Vec::new();
    for slice in Vec::<TopologyAssignmentSlice>::deserialize(slices).ok()? {
        let size =
            usize::try_from(slice.domain_count).ok().filter(|size| domains.len() + size <= MAX_DOMAINS)?;
        for index in 0..size {
            let values = slice.values_per_level.iter().map(|level| match &level.individual {
                Some(each) => {
                    let [prefix, suffix] =
                        [&each.prefix, &each.suffix].map(|end| end.as_deref().unwrap_or(""));
                    Some(format!("{prefix}{}{suffix}", each.roots.get(index)?))
                }
                None => level.universal.clone(),
            });
            let count = slice.pod_counts.individual.get(index).copied().or(slice.pod_counts.universal)?;
            domains.push(json!({"values": values.collect::<Option<Vec<_>>>()?, "count": count}));
        }
    }
    Some(domains)
}

fn compact(domains: &[Value]) -> Value {
    let depth = |domain: &Value| domain["values"].as_array().map_or(0, Vec::len);
    let slice = |run: &[Value]| {
        let level = |level: usize| json!({"individual": {"roots": run.iter().map(|domain| &domain["values"][level]).collect::<Vec<_>>()}});
        json!({
            "domainCount": run.len(),
            "valuesPerLevel": (0..depth(&run[0])).map(level).collect::<Vec<_>>(),
            "podCounts": {"individual": run.iter().map(|domain| &domain["count"]).collect::<Vec<_>>()},
        })
    };
    domains.chunk_by(|a, b| depth(a) == depth(b)).map(slice).collect()
}

fn renames(kind: &str, part: &str) -> impl Iterator<Item = (&'static str, &'static str)> {
    RENAMED
        .into_iter()
        .filter(move |renamed| (renamed.0, renamed.1) == (kind, part))
        .map(|(_, _, old, new)| (old, new))
}

pub fn rename(object: &mut Value, from: &str, to: &str) {
    if let Some(value) = take(object, from) {
        object[to] = value;
    }
}

fn take(object: &mut Value, key: &str) -> Option<Value> {
    object.as_object_mut()?.remove(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(api_version: &str, kind: &str, spec: Value, status: Value) -> Value {
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}, "spec": spec, "status": status})
    }

    /// Converts, and checks that converting back gives the same object.
    fn there_and_back(object: &Value, to: &str) -> Value {
        let there = convert(object.clone(), to).unwrap();
        assert_eq!(&convert(there.clone(), object["apiVersion"].as_str().unwrap()).unwrap(), object);
        there
    }

    fn old_queue() -> Value {
        let spec = json!({
            "cohort": "lab",
            "admissionChecks": ["budget"],
            "flavorFungibility": {"whenCanBorrow": "Borrow", "whenCanPreempt": "Preempt"},
        });
        object(V1BETA1, "ClusterQueue", spec, json!({}))
    }

    fn placed(api_version: &str, assignment: Value) -> Value {
        let status = json!({"admission": {"podSetAssignments": [{"topologyAssignment": assignment}]}});
        object(api_version, "Workload", json!({}), status)
    }

    const ASSIGNMENT: &str = "/status/admission/podSetAssignments/0/topologyAssignment";

    #[test]
    fn an_old_queue_is_stored_in_the_new_words_and_read_in_its_own() {
        let expected = json!({
            "cohortName": "lab",
            "admissionChecksStrategy": {"admissionChecks": [{"name": "budget"}]},
            "flavorFungibility": {"whenCanBorrow": "MayStopSearch", "whenCanPreempt": "MayStopSearch"},
        });
        assert_eq!(there_and_back(&old_queue(), V1BETA2)["spec"], expected);
    }

    #[test]
    fn an_old_spelling_never_hides_a_later_edit() {
        let mut stored = convert(old_queue(), V1BETA2).unwrap();
        stored["spec"]["flavorFungibility"]["whenCanBorrow"] = json!("TryNextFlavor");
        assert_eq!(
            convert(stored, V1BETA1).unwrap()["spec"]["flavorFungibility"]["whenCanBorrow"],
            "TryNextFlavor"
        );
    }

    #[test]
    fn a_priority_class_keeps_its_source() {
        for (source, kind) in
            [(WORKLOAD_SOURCE, "WorkloadPriorityClass"), (POD_SOURCE, "PriorityClass"), ("", "PriorityClass")]
        {
            let spec = json!({"priorityClassName": "high", "priorityClassSource": source});
            let new = there_and_back(&object(V1BETA1, "Workload", spec, json!({})), V1BETA2);
            assert_eq!(new["spec"]["priorityClassRef"]["kind"], kind);
        }
    }

    #[test]
    fn an_old_local_queue_lists_its_flavors() {
        let status = json!({"flavorsUsage": [{"name": "a100", "resources": []}]});
        let old = there_and_back(&object(V1BETA2, "LocalQueue", json!({}), status), V1BETA1);
        assert_eq!(
            old["status"],
            json!({"flavorUsage": [{"name": "a100", "resources": []}], "flavors": [{"name": "a100"}]})
        );
    }

    #[test]
    fn slices_and_domains_say_the_same() {
        let slices = json!([{
            "domainCount": 2,
            "valuesPerLevel": [{"universal": "rack"}, {"individual": {"prefix": "n", "roots": ["2", "1"]}}],
            "podCounts": {"universal": 4},
        }]);
        let domains = json!([{"values": ["rack", "n2"], "count": 4}, {"values": ["rack", "n1"], "count": 4}]);
        let mut old = there_and_back(&placed(V1BETA2, json!({"slices": slices})), V1BETA1);
        assert_eq!(old.pointer(ASSIGNMENT).unwrap()["domains"], domains);
        there_and_back(&placed(V1BETA1, json!({"domains": domains})), V1BETA2);

        old.pointer_mut(ASSIGNMENT).unwrap()["domains"][0]["count"] = json!(3);
        let edited = convert(old, V1BETA2).unwrap();
        assert_eq!(
            edited.pointer(ASSIGNMENT).unwrap()["slices"][0]["podCounts"]["individual"],
            json!([3, 4])
        );
    }

    #[test]
    fn slices_that_make_no_sense_are_kept_and_not_expanded() {
        let slices = json!([{"domainCount": i32::MAX, "valuesPerLevel": [{"universal": "a"}], "podCounts": {"universal": 1}}]);
        let old = there_and_back(&placed(V1BETA2, json!({"slices": slices})), V1BETA1);
        assert_eq!(old.pointer(ASSIGNMENT).unwrap()["domains"], json!([]));
    }

    #[test]
    fn other_versions_are_refused() {
        assert!(convert(json!({"apiVersion": "kueue.x-k8s.io/v1alpha1"}), V1BETA2).is_err());
        assert!(convert(json!([]), V1BETA2).is_err());
    }
}
