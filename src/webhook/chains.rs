//! What a job may wait for. A cycle is refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::FieldErrors;
use super::metadata::annotation_path;
use super::syntax::{annotation, name_of};
use crate::api::names;
use crate::jobs::kinds::{Hold, KindInfo};
use crate::model::Labels;
use crate::sweeps::chain::{self, Dependency, Need};

/// Another job of the namespace that names jobs to wait for.
#[derive(Clone, Debug)]
pub struct Chained {
    pub kind: &'static KindInfo,
    pub name: String,
    pub annotations: Labels,
}

fn annotations(job: &Value) -> Labels {
    Labels::deserialize(&job["metadata"]["annotations"]).unwrap_or_default()
}

/// Whether the request has the job wait for others than before, which may close a cycle.
pub fn has_new_dependencies(job: &Value, old: Option<&Value>) -> bool {
    let is_new =
        |key| annotation(job, key).is_some_and(|now| old.and_then(|old| annotation(old, key)) != Some(now));
    Need::ALL.into_iter().map(Need::key).any(is_new)
}

/// Labels the job, so that the next one's review can list the chains and not every job.
pub fn admit(
    kind: &'static KindInfo,
    job: &mut Value,
    old: Option<&Value>,
    is_queued: bool,
    others: &[Chained],
    errors: &mut FieldErrors,
) {
    let Some(key) = Need::ALL.into_iter().map(Need::key).find(|key| annotation(job, key).is_some()) else {
        return;
    };
    let (own, path) =
        (Chained { kind, name: name_of(job), annotations: annotations(job) }, annotation_path(key));
    let can_wait = is_queued && kind.hold != Hold::Gate;
    if can_wait {
        json_patch::merge(job, &json!({"metadata": {"labels": {names::CHAINED: "true"}}}));
    }
    // Controllers copy a job's annotations to its parts.
    let is_a_part = !is_queued && job["metadata"]["ownerReferences"].is_array();
    match chain::dependencies(Some(&own.annotations)) {
        _ if is_a_part || !has_new_dependencies(job, old) => {}
        Err(why) => errors.refuse_as(why),
        Ok(all) if all.is_empty() => {}
        Ok(_) if kind.hold == Hold::Gate => {
            errors.refuse(path, format!("a {} waits for other jobs only inside an AppWrapper", kind.name))
        }
        Ok(_) if !is_queued => errors
            .refuse(path, format!("only a queued job can wait: name a queue in the label {}", names::QUEUE)),
        Ok(_) => cycle(&own, others).into_iter().for_each(|why| errors.refuse(&path, why)),
    }
}

fn cycle(own: &Chained, others: &[Chained]) -> Option<String> {
    let others = others.iter().filter(|other| (other.kind, &other.name) != (own.kind, &own.name));
    let jobs: Vec<&Chained> = [own].into_iter().chain(others).collect();
    let mut named = BTreeMap::<&str, Vec<usize>>::new();
    jobs.iter().enumerate().for_each(|(at, job)| named.entry(&job.name).or_default().push(at));
    let stands_for = |it: &Dependency| {
        let called = |name: &str| named.get(name).into_iter().flatten().copied();
        let arrays = it.as_member().into_iter().flat_map(|(array, _)| called(array));
        let arrays = arrays.filter(|at| jobs[*at].annotations.contains_key(names::ARRAY));
        Vec::from_iter(called(it.name()).chain(arrays).filter(|at| it.allows(jobs[*at].kind)))
    };
    let next = |at: &usize| {
        let all = chain::dependencies(Some(&jobs[*at].annotations)).unwrap_or_default();
        all.iter().filter(|it| !it.is_met()).flat_map(stands_for).collect()
    };
    Some(chain::spell_cycle(chain::cycle(&0, next)?.into_iter().map(|at| jobs[at].name.as_str())))
}
