//! What an array may be, and what of it may change.

use serde_json::Value;

use super::FieldErrors;
use super::metadata::annotation_path;
use super::syntax::annotation;
use crate::api::array::Array;
use crate::api::config::Config;
use crate::api::names;
use crate::api::write::Kind;
use crate::jobs::kinds::{self, Adapter, Context};
use crate::jobs::{items, templates};
use crate::sweeps::array;

fn array_of(job: &Value) -> Option<Array> {
    annotation(job, names::ARRAY)?.parse().ok()
}

/// muster makes the members, which no webhook sees, so the one with the longest name is checked here.
pub fn check(adapter: &dyn Adapter, job: &Value, is_queued: bool, config: &Config, errors: &mut FieldErrors) {
    let path = annotation_path(names::ARRAY);
    let Some(last) = array_of(job).and_then(|array| array.indexes.highest()) else { return };
    if !adapter.info().is_wrapper() {
        return errors
            .refuse(path, "only an AppWrapper can be an array: wrap the job, and put the annotation there");
    } else if !is_queued {
        return errors
            .refuse(path, format!("an array needs a queue: name one in the label {}", names::QUEUE));
    }
    for (index, component) in items(&job["spec"]["components"]).iter().enumerate() {
        let (object, path) = (&component["template"], format!("spec.components[{index}].template"));
        let kind = Kind::of_object(object);
        if !kinds::of(&kind).references(object).is_empty() {
            errors.refuse(
                path,
                format!("the pods of a {} cannot be given {}", kind.name, names::ARRAY_VARIABLE),
            );
        } else if templates("", object).is_empty() && !array::COPIED_KINDS.contains(&&*kind.name) {
            let problem =
                format!("an array's members cannot each have their own {}; create it apart", kind.name);
            errors.refuse(path, problem);
        }
    }
    if errors.is_clean() {
        let mut of_member = FieldErrors::default();
        adapter.validate(
            "",
            &array::member(job, last),
            Context::Submitted { is_queued, config },
            &mut of_member,
        );
        of_member
            .refusal()
            .into_iter()
            .for_each(|why| errors.refuse(&path, format!("in member {last}: {why}")));
    }
}

pub fn check_update(job: &Value, old: &Value, errors: &mut FieldErrors) {
    let [now, then] = [job, old].map(|it| array_of(it).map(|array| array.indexes));
    let mends = then.is_none() && annotation(old, names::ARRAY).is_some();
    if now != then && !mends {
        errors.refuse(
            annotation_path(names::ARRAY),
            "only the number after % can be changed; submit a new job",
        );
    }
}
