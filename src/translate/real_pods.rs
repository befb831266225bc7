//! A Workload's pods as the cluster will really make them, with what a dry run showed it to add.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Components, Environment, workload};
use crate::api::config::Config;
use crate::api::kueue::{self, Workload};
use crate::api::{Json, names};
use crate::model::{Name, PodSet};

/// For each pod set, a merge patch of its spec.
pub type Patches = BTreeMap<String, Value>;

pub fn stored(workload: &Workload) -> Option<&String> {
    workload.metadata.annotations.as_ref()?.get(names::REAL_PODS)
}

pub fn patches(workload: &Workload) -> Option<Patches> {
    serde_json::from_str(stored(workload)?).ok()
}

fn patched(workload: &Workload, patches: &Patches) -> Workload {
    let mut real = workload.clone();
    for set in &mut real.spec.pod_sets {
        let mut template = set.template.value();
        patches
            .get(&set.name)
            .into_iter()
            .for_each(|spec| json_patch::merge(&mut template, &json!({"spec": spec})));
        set.template = Json::new(&template);
    }
    real
}

/// The Workload with the real pods for templates.
pub fn of(workload: &Workload) -> Cow<'_, Workload> {
    match patches(workload) {
        Some(patches) => Cow::Owned(patched(workload, &patches)),
        None => Cow::Borrowed(workload),
    }
}

/// The fields of a patch that change a pod set. A quantity is the same with and without quotes.
fn news(set: &kueue::PodSet, patch: &Value) -> Value {
    let (template, unquoted) = (set.template.value(), |value: &Value| value.to_string().replace('"', ""));
    let is_news = |(key, new): &(&String, &Value)| {
        let mut merged = template["spec"][key].clone();
        json_patch::merge(&mut merged, new);
        unquoted(&merged) != unquoted(&template["spec"][key])
    };
    let fields = patch.as_object().into_iter().flatten().filter(is_news);
    fields.map(|(key, new)| (key.clone(), new.clone())).collect()
}

/// The annotation to store, if the real pods differ from what their templates lead muster to expect.
pub fn annotation(
    workload: &Workload,
    patches: &Patches,
    environment: &Environment,
    config: &Config,
) -> Option<String> {
    let read = |workload: &Workload| workload::pod_sets(workload, environment, config);
    let of_set = |set: &kueue::PodSet| Some((set.name.clone(), news(set, patches.get(&set.name)?)));
    let patches: Patches = workload.spec.pod_sets.iter().filter_map(of_set).collect();
    (!patches.is_empty() && read(workload) != read(&patched(workload, &patches)))
        .then(|| json!(patches).to_string())
}

/// A resource that only an injected container asks for takes room, and takes quota if the queue
/// `covers` it. Otherwise a sidecar would keep every job out of a queue that counts only GPUs.
pub fn pod_sets(
    workload: &Workload,
    covers: impl Fn(&str) -> bool,
    component: Components,
    environment: &Environment,
    config: &Config,
) -> Result<Vec<PodSet>, String> {
    let declared = workload::pod_sets_with(workload, component, environment, config)?;
    let Cow::Owned(real) = of(workload) else { return Ok(declared) };
    let mut sets = workload::pod_sets_with(&real, component, environment, config)?;
    for (set, declared) in sets.iter_mut().zip(&declared) {
        let is_charged =
            |name: &Name| covers(name) || declared.shape.charge.iter().any(|(own, _)| own == name);
        let charge = set.shape.charge.iter().filter(|(name, _)| is_charged(name));
        let charge = charge.map(|(name, amount)| (name.clone(), amount)).collect();
        Arc::make_mut(&mut set.shape).charge = charge;
    }
    Ok(sets)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::dry_run;
    use crate::model::Amount;

    #[test]
    fn what_the_cluster_adds_is_stored_takes_room_and_is_charged_where_the_queue_counts_it() {
        let (environment, config) = (Environment::default(), Config::default());
        let main = json!({"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}});
        let set = json!({"name": "main", "count": 1, "template": {"spec": {"containers": [main]}}});
        let mut workload: Workload = serde_json::from_value(json!({"spec": {"podSets": [set]}})).unwrap();
        let annotation = |spec: Value| {
            let patches = [("main".to_owned(), dry_run::answer(&json!({"spec": spec})))].into();
            annotation(&workload, &patches, &environment, &config)
        };
        let usual =
            json!({"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute"});
        assert_eq!(annotation(json!({"containers": [main], "tolerations": [usual]})), None);

        let mut stored = main.clone();
        stored["resources"]["limits"]["nvidia.com/gpu"] = "1".into();
        let text = annotation(json!({"containers": [stored], "nodeSelector": {"pool": "a"}}));
        assert_eq!(text.as_deref(), Some(r#"{"main":{"nodeSelector":{"pool":"a"}}}"#));

        let proxy = json!({"name": "proxy", "resources": {"requests": {"cpu": "100m", "memory": "1Mi"}}});
        let tolerations = json!([{"key": "nvidia.com/gpu", "operator": "Exists"}]);
        let text = annotation(json!({"containers": [main, proxy], "tolerations": tolerations})).unwrap();
        workload.metadata.annotations = Some([(names::REAL_PODS.into(), text)].into());
        let shape =
            &pod_sets(&workload, |name| name == "cpu", &|_, _| None, &environment, &config).unwrap()[0].shape;
        assert_eq!((shape.tolerations.len(), shape.requests.get("memory")), (1, Amount::from_units(1 << 20)));
        assert_eq!(
            ["cpu", "memory"].map(|name| shape.charge.get(name)),
            [Amount::from_millis(100), Amount::ZERO]
        );
    }
}
