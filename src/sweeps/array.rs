//! An array is an AppWrapper that never runs itself. Its members are copies of it, named `NAME-INDEX`.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde_json::{Value, json};

use super::chain;
use crate::api::appwrapper::AppWrapper;
use crate::api::array::{Array, Indexes, Tally};
use crate::api::names;
use crate::jobs::{list, ownership, section};
use crate::validation::syntax::name_of;

/// The kinds that make no pods and of which each member can have its own, because `REFERENCES` finds their uses.
pub const COPIED_KINDS: [&str; 5] =
    ["ConfigMap", "PersistentVolumeClaim", "ResourceClaim", "ResourceClaimTemplate", "Secret"];

/// Where a pod names another object: the field that holds the reference, the key in it, and the kind.
const REFERENCES: [(&str, &str, &str); 11] = [
    ("configMap", "name", "ConfigMap"),
    ("configMapKeyRef", "name", "ConfigMap"),
    ("configMapRef", "name", "ConfigMap"),
    ("imagePullSecrets", "name", "Secret"),
    ("persistentVolumeClaim", "claimName", "PersistentVolumeClaim"),
    ("resourceClaims", "resourceClaimName", "ResourceClaim"),
    ("resourceClaims", "resourceClaimTemplateName", "ResourceClaimTemplate"),
    ("secret", "name", "Secret"),
    ("secret", "secretName", "Secret"),
    ("secretKeyRef", "name", "Secret"),
    ("secretRef", "name", "Secret"),
];

/// `None` unless this is an array. The object must be an AppWrapper.
pub fn of(wrapper: &ObjectMeta) -> Option<Result<Array, String>> {
    Some(wrapper.annotations.as_ref()?.get(names::ARRAY)?.parse())
}

pub fn tally(array: &AppWrapper) -> Tally {
    let stored = array.status.as_ref().and_then(|status| status.array.as_ref());
    let done = || {
        let done: Indexes = array.metadata.annotations.as_ref()?.get(names::ARRAY_DONE)?.parse().ok()?;
        let succeeded = done.without(&done.without(&of(&array.metadata)?.ok()?.indexes));
        Some(Tally { succeeded, ..Tally::default() })
    };
    stored.is_none().then(done).flatten().unwrap_or_else(|| Tally::of(stored))
}

pub fn member_name(array: &str, index: u32) -> String {
    format!("{array}-{index}")
}

/// The array and the index that a job of this name would have, if it were a member.
pub fn split_name(name: &str) -> Option<(&str, u32)> {
    let (array, digits) = name.rsplit_once('-')?;
    Some((array, digits.parse().ok().filter(|index: &u32| index.to_string() == digits)?))
}

/// The array of which an AppWrapper is a member, and its index.
pub fn membership(wrapper: &ObjectMeta) -> Option<(&OwnerReference, u32)> {
    let owner = ownership::controller(wrapper).filter(|owner| ownership::is_wrapper(owner))?;
    let (array, index) = split_name(wrapper.name.as_deref()?)?;
    (array == owner.name).then_some((owner, index))
}

/// The member to create, but for its owner and its finalizer.
pub fn member(array: &Value, index: u32) -> Value {
    let (meta, index_text) = (&array["metadata"], index.to_string());
    let name = name_of(array);
    let mut member = json!({
        "apiVersion": array["apiVersion"],
        "kind": array["kind"],
        "metadata": {"name": name, "namespace": meta["namespace"]},
        "spec": array["spec"],
    });
    let own = [
        names::ARRAY,
        names::ARRAY_DONE,
        names::ARRAY_SKIP,
        names::AFTER_SEEN,
        names::CHAINED,
        names::ESTIMATED_START,
        names::HOLD,
        names::HELD_BY,
    ];
    let is_inherited = |key: &str| !own.contains(&key) && chain::Need::ALL.iter().all(|it| it.key() != key);
    for part in ["labels", "annotations"] {
        let entries = meta[part].as_object().into_iter().flatten().filter(|(key, _)| is_inherited(key));
        section(&mut member, &["metadata", part]).extend(entries.map(|(key, it)| (key.clone(), it.clone())));
    }
    let labels = json!({"metadata": {"labels": {names::ARRAY_NAME: name, names::ARRAY_INDEX: index_text}}});
    json_patch::merge(&mut member, &labels);
    rename(&mut member, &member_name(&name, index));
    visit("", &mut member["spec"], &mut |_, pod| {
        if !pod["spec"]["containers"].is_array() {
            return;
        }
        json_patch::merge(pod, &labels);
        for key in ["initContainers", "containers"] {
            for container in pod["spec"].get_mut(key).and_then(Value::as_array_mut).into_iter().flatten() {
                let env = list(container, &[], "env");
                env.retain(|variable| variable["name"] != names::ARRAY_VARIABLE);
                // A variable can refer only to those before it.
                env.insert(0, json!({"name": names::ARRAY_VARIABLE, "value": index_text}));
            }
        }
    });
    member
}

/// Renames an AppWrapper, its components and their pods' references to them, so that it can run beside the original.
pub fn rename(wrapper: &mut Value, new: &str) {
    let old = section(wrapper, &["metadata"]).insert("name".into(), new.into()).unwrap_or_default();
    let mut renamed = BTreeMap::new();
    for component in list(wrapper, &["spec"], "components") {
        let kind = component["template"]["kind"].as_str().unwrap_or_default().to_owned();
        let Some(Value::String(name)) = component.pointer_mut("/template/metadata/name") else { continue };
        let fresh = match name.strip_prefix(old.as_str().unwrap_or_default()) {
            Some(rest) if rest.is_empty() || rest.starts_with('-') => format!("{new}{rest}"),
            _ => format!("{new}-{name}"),
        };
        renamed.insert((kind, std::mem::replace(name, fresh.clone())), fresh);
    }
    visit("", &mut wrapper["spec"], &mut |field, object| {
        for (_, key, kind) in REFERENCES.iter().filter(|(holder, ..)| *holder == field) {
            if let Some(Value::String(name)) = object.get_mut(key)
                && let Some(fresh) = renamed.get(&((*kind).to_owned(), name.clone()))
            {
                name.clone_from(fresh);
            }
        }
    });
}

/// Calls `each` for every object in a value, with the name of the field that holds it or its list.
fn visit(field: &str, value: &mut Value, each: &mut dyn FnMut(&str, &mut Value)) {
    if value.is_object() {
        each(field, value);
    }
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(key, inner)| visit(key, inner, each)),
        Value::Array(items) => items.iter_mut().for_each(|item| visit(field, item, each)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_has_its_own_components_and_knows_its_index() {
        let from = |name| json!({"name": "KEY", "valueFrom": {"secretKeyRef": {"name": name}}});
        let pod = json!({"spec": {
            "containers": [{"name": "main", "env": [from("keys"), from("shared")]}],
            "volumes": [{"name": "sweep-code", "configMap": {"name": "sweep-code"}}, {"configMap": {"name": "keys"}}],
        }});
        let component = |kind, name, spec: &Value| json!({"template": {"kind": kind, "metadata": {"name": name}, "spec": spec}});
        let annotations =
            json!({names::ARRAY: "0-9", names::AFTER: "a", names::HOLD: "true", names::NOTICE: "1m"});
        let array = json!({
            "metadata": {"name": "sweep", "labels": {"team": "a"}, "annotations": annotations},
            "spec": {"components": [
                component("ConfigMap", "sweep-code", &Value::Null),
                component("Secret", "keys", &Value::Null),
                component("Job", "sweep", &json!({"template": pod})),
            ]},
        });
        let member = member(&array, 7);
        assert_eq!(member["metadata"]["name"], "sweep-7");
        assert_eq!(member["metadata"]["annotations"], json!({names::NOTICE: "1m"}));
        assert_eq!(
            member["metadata"]["labels"],
            json!({"team": "a", names::ARRAY_NAME: "sweep", names::ARRAY_INDEX: "7"})
        );
        let [code, keys, job] = [0, 1, 2].map(|at| &member["spec"]["components"][at]["template"]);
        assert_eq!(
            [code, keys, job].map(|it| &it["metadata"]["name"]),
            ["sweep-7-code", "sweep-7-keys", "sweep-7"]
        );
        let index = json!({"name": "MUSTER_ARRAY_INDEX", "value": "7"});
        let expected = json!({
            "containers": [{"name": "main", "env": [index, from("sweep-7-keys"), from("shared")]}],
            "volumes": [{"name": "sweep-code", "configMap": {"name": "sweep-7-code"}}, {"configMap": {"name": "keys"}}],
        });
        assert_eq!(job["spec"]["template"]["spec"], expected);
    }

    #[test]
    fn only_one_spelling_of_an_index_names_a_member() {
        assert_eq!(split_name("my-sweep-12"), Some(("my-sweep", 12)));
        assert_eq!(["sweep-012", "sweep-+1", "sweep-", "12"].map(split_name), [None; 4]);
    }
}
