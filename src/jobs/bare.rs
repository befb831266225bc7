//! Starting and stopping a job that no AppWrapper owns. Its admission goes into its own pod templates.
//!
//! `start` notes on the job what it changed. That is how `stop` takes back exactly that much, and
//! how a running job still gives the pod sets with which it was queued.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::draft::PodSetDraft;
use super::kinds::{Adapter, PodSetSpec, Scaling};
use super::template::{self, section};
use super::{Job, Start, topology};
use crate::api::appwrapper::PodSetInfo;
use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::api::names;
use crate::model::Labels;
use crate::translate::count;
use crate::translate::pod::PODS_PER_JOB;
use crate::validation::syntax::annotation;

/// On a started job: a `Change` for each pod set, as JSON.
const CHANGES: &str = "muster.dev/started-with";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Change {
    added: PodSetInfo,
    /// The size with which it was queued, if it may run with another.
    #[serde(skip_serializing_if = "Option::is_none")]
    queued: Option<u32>,
    /// The size that partial admission gave it.
    #[serde(skip_serializing_if = "Option::is_none")]
    lowered: Option<u32>,
}

fn changes(object: &Value) -> BTreeMap<String, Change> {
    read_changes(annotation(object, CHANGES))
}

fn read_changes(text: Option<&str>) -> BTreeMap<String, Change> {
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

/// The size of a pod set that can be lowered.
fn size(object: &Value, set: &PodSetSpec) -> Option<u32> {
    let Scaling::Partial([field, ..]) = set.scaling else { return None };
    Some(object["spec"][field].as_u64().map_or(1, |size| size.try_into().unwrap_or(u32::MAX)))
}

fn resize(object: &mut Value, set: &PodSetSpec, size: u32) {
    if let Scaling::Partial(fields) = set.scaling {
        section(object, &["spec"]).extend(fields.iter().map(|field| ((*field).to_owned(), size.into())));
    }
}

/// The job without what admission did to it. `workload` stands in for the note on a job that Kueue started.
fn as_written(adapter: &dyn Adapter, stored: &Value, workload: Option<&Workload>) -> Value {
    let (mut own, changes) = (stored.clone(), changes(stored));
    for set in adapter.pod_sets(stored).unwrap_or_default() {
        let Some(template) = own.pointer_mut(&set.pointer()) else { continue };
        let queued_size = match (changes.get(&set.name), workload) {
            (Some(change), _) => {
                template::unmerge(template, &change.added);
                // Any other change of size is the user's, and must show.
                change.queued.filter(|_| change.lowered == size(stored, &set))
            }
            (None, Some(workload)) => undo_kueue(template, &set, workload).max(size(stored, &set)),
            (None, None) => None,
        };
        let ours = [names::POD_SET, names::LOCAL_QUEUE, names::CLUSTER_QUEUE];
        template::remove_from(template, "/metadata/labels", |key, _| ours.contains(&key));
        template::remove_from(template, "/metadata/annotations", |key, _| key == names::WORKLOAD);
        template::remove_from(template, "/spec/schedulingGates", |_, gate| gate["name"] == names::GATE);
        if let Some(queued) = queued_size.filter(|queued| Some(*queued) != size(stored, &set)) {
            resize(&mut own, &set, queued);
        }
    }
    own
}

/// Returns the size with which it was queued, if it may have been admitted with fewer pods.
fn undo_kueue(template: &mut Value, set: &PodSetSpec, workload: &Workload) -> Option<u32> {
    let started_for = annotation(template, names::WORKLOAD);
    let queued = workload.spec.pod_sets.iter().find(|queued| queued.name == set.name);
    let queued = queued.filter(|_| started_for == workload.metadata.name.as_deref())?;
    let original = &queued.template.value()["spec"];
    template::remove_from(template, "/spec/nodeSelector", |key, _| original["nodeSelector"][key].is_null());
    let tolerations = template::items(&original["tolerations"]);
    template::remove_from(template, "/spec/tolerations", |_, each| !tolerations.contains(each));
    queued.min_count.map(|_| count(queued.count))
}

/// The job as it was queued, with every template spelt out, and its pod sets.
fn as_queued(
    job: &Job,
    stored: &Value,
    workload: Option<&Workload>,
) -> Result<(Value, Vec<PodSetSpec>), String> {
    let (mut own, changes) = (as_written(job.adapter, stored, workload), changes(stored));
    job.adapter.complete(&mut own);
    job.adapter.unfold(&mut own);
    let mut sets = job.adapter.pod_sets(&own)?;
    for set in sets.iter_mut().filter(|set| set.scaling == Scaling::Elastic && !job.is_elastic()) {
        set.replicas = changes.get(&set.name).and_then(|change| change.queued).unwrap_or(set.replicas);
    }
    Ok((own, sets))
}

pub fn drafts(job: &Job, config: &Config) -> Result<Vec<PodSetDraft>, String> {
    let (own, sets) = as_queued(job, &job.value(), None)?;
    let fewest = job.adapter.fewest_pods(&own)?;
    let draft = |set: PodSetSpec| {
        let mut template = own.pointer(&set.pointer()).cloned().unwrap_or_default();
        PodSetDraft::anticipate(&mut template, job.adapter, &own, &set, config);
        let topology = topology::request(&topology::annotations(&template), set.pods_per_job);
        let draft = PodSetDraft {
            topology: topology.map_err(|why| format!("{}: {why}", set.path))?,
            min_count: fewest.map(|fewest| fewest.min(set.replicas)).filter(|fewest| *fewest > 0),
            count: if job.info().queues_pod_by_pod { 1 } else { set.replicas },
            name: set.name.clone(),
            template,
        };
        Ok(draft.with_bounds(job, &own, &set.name, config))
    };
    sets.into_iter().map(draft).collect()
}

pub fn start(job: &Job, starts: &[Start], workload: &Workload) -> Result<Value, String> {
    let stored = job.value();
    let (mut started, sets) = as_queued(job, &stored, Some(workload))?;
    if sets.len() != starts.len() {
        return Err(format!("it has {} pod sets, but {} were admitted", sets.len(), starts.len()));
    }
    let mut changes = BTreeMap::new();
    for (set, start) in sets.into_iter().zip(starts) {
        let template =
            started.pointer_mut(&set.pointer()).ok_or_else(|| format!("{} is missing", set.path))?;
        let mut info = start.info.clone();
        info.annotations.extend(set.pods_per_job.map(|pods| (PODS_PER_JOB.into(), pods.to_string())));
        let added = template::merge(template, &info).map_err(|why| format!("{}.{why}", set.path))?;
        let mut change = Change { added, ..Change::default() };
        // A job that is nearly done is admitted with fewer pods too, but needs no more than those.
        let needed = set.replicas - job.spare(&set.name, set.replicas);
        if set.scaling == Scaling::Elastic {
            change.queued = Some(set.replicas);
        } else if let Some(queued) =
            size(&started, &set).filter(|_| start.count < needed && !job.is_elastic())
        {
            (change.queued, change.lowered) = (Some(queued), Some(start.count));
            resize(&mut started, &set, start.count);
        }
        changes.insert(set.name, change);
    }
    job.adapter.fold(&mut started);
    job.info().set_suspended(&mut started, false);
    section(&mut started, &["metadata", "annotations"])
        .insert(CHANGES.into(), json!(changes).to_string().into());
    Ok(template::difference(&stored, &started))
}

pub fn node_selectors(job: &Job) -> Vec<(String, Labels)> {
    let changes =
        read_changes(job.meta().annotations.as_ref().and_then(|all| all.get(CHANGES)).map(String::as_str));
    changes.into_iter().map(|(pod_set, change)| (pod_set, change.added.node_selector)).collect()
}

pub fn stop(job: &Job, workload: &Workload) -> Option<Value> {
    let stored = job.value();
    let mut stopped = stored.clone();
    if !job.adapter.is_locked(&stored) {
        stopped = as_written(job.adapter, &stored, Some(workload));
        job.adapter.fold(&mut stopped);
        // The cache has not all of the annotations, so the map must not be removed as a whole.
        if let Some(Value::Object(all)) = stopped.pointer_mut("/metadata/annotations") {
            all.remove(CHANGES);
        }
    }
    job.info().set_suspended(&mut stopped, true);
    (stopped != stored).then(|| template::difference(&stored, &stopped))
}

/// Gives a started job whose file is applied again back what admission added, and the size that it got.
/// The file knows nothing of those, and an apply replaces whole lists and sets every field that it has.
pub fn keep_admission(adapter: &dyn Adapter, applied: &mut Value, old: &Value) {
    let changes = changes(old);
    for set in adapter.pod_sets(old).unwrap_or_default() {
        let (Some(change), Some(then)) = (changes.get(&set.name), old.pointer(&set.pointer())) else {
            continue;
        };
        let (added, now) = (json!(change.added), applied.pointer_mut(&set.pointer()));
        let Some(now) = now else { continue };
        for (part, field) in FIELDS {
            if lacks_only(&now[part][field], &then[part][field], &added[field]) {
                json_patch::merge(now, &json!({part: {field: then[part][field]}}));
            }
        }
        let lowered = change.lowered.filter(|_| size(old, &set) == change.lowered);
        if let Some(lowered) = lowered.filter(|_| size(applied, &set) == change.queued) {
            resize(applied, &set, lowered);
        }
    }
}

/// Where in a template admission adds something.
const FIELDS: [(&str, &str); 5] = [
    ("metadata", "labels"),
    ("metadata", "annotations"),
    ("spec", "nodeSelector"),
    ("spec", "tolerations"),
    ("spec", "schedulingGates"),
];

/// Whether a list or a map is the stored one but for some of what was added to it.
fn lacks_only(new: &Value, stored: &Value, added: &Value) -> bool {
    let [new, stored, added] = [new, stored, added].map(|all| -> Vec<Value> {
        match all {
            Value::Object(fields) => fields.iter().map(|field| json!(field)).collect(),
            _ => all.as_array().cloned().unwrap_or_default(),
        }
    });
    new.len() < stored.len() && stored.len() - new.len() <= added.len() && {
        let mut rest = stored.iter();
        new.iter().all(|entry| rest.any(|other| other == entry))
    }
}
