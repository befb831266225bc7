//! Starting and stopping a PyTorchJob or a batch Job, whose admission goes into its own templates.
//!
//! `start` notes on the job what it changed. That is how `stop` takes back exactly that much, and
//! how a running job still gives the pod sets with which it was queued.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::draft::PodSetDraft;
use super::template::{self, section};
use super::{Job, Start, batch, pytorch, topology};
use crate::api::appwrapper::PodSetInfo;
use crate::api::config::Config;
use crate::api::kueue::Workload;
use crate::api::names;
use crate::translate::count;

/// On a started job: a `Change` for each pod set, as JSON.
const CHANGES: &str = "muster.dev/started-with";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Change {
    added: PodSetInfo,
    /// The size with which it was queued, if it may run with another.
    #[serde(skip_serializing_if = "Option::is_none")]
    queued: Option<u32>,
    /// The parallelism that partial admission gave it.
    #[serde(skip_serializing_if = "Option::is_none")]
    lowered: Option<u32>,
}

/// A pod set as its user wrote it.
struct Role {
    name: String,
    /// Where in the job its template is.
    path: Vec<String>,
    /// The template as stored, and without what was added on admission.
    stored: Value,
    own: Value,
    /// Replicas or parallelism.
    size: u32,
}

fn changes(job: Job) -> Option<BTreeMap<String, Change>> {
    serde_json::from_str(job.annotation(CHANGES)?).ok()
}

/// `workload` stands in for the note on a job that Kueue started.
fn roles(job: Job, workload: Option<&Workload>) -> Vec<Role> {
    let role = |name: String, path: &[&str], stored: Value, size| {
        let path = path.iter().map(|key| (*key).to_owned()).collect();
        Role { name, path, own: stored.clone(), stored, size }
    };
    let mut roles = match job {
        Job::PyTorch(job) => Vec::from_iter(job.spec.pytorch_replica_specs.iter().map(|(name, spec)| {
            let path = ["spec", "pytorchReplicaSpecs", name];
            role(name.to_lowercase(), &path, spec.template.value(), spec.replicas.map_or(1, count))
        })),
        Job::Batch(job) => {
            vec![role(batch::POD_SET.into(), &["spec"], job.spec.template.value(), job.parallelism())]
        }
        Job::AppWrapper(_) => Vec::new(),
    };
    let changes = changes(job);
    for role in &mut roles {
        match (changes.as_ref().and_then(|changes| changes.get(&role.name)), workload) {
            (Some(change), _) => undo(role, change, job),
            (None, Some(workload)) => restore(role, workload, job),
            (None, None) => {}
        }
        let ours = [names::POD_SET, names::LOCAL_QUEUE, names::CLUSTER_QUEUE];
        template::remove_from(&mut role.own, "/metadata/labels", |key, _| ours.contains(&key));
        template::remove_from(&mut role.own, "/metadata/annotations", |key, _| key == names::WORKLOAD);
        template::remove_from(&mut role.own, "/spec/schedulingGates", |_, gate| gate["name"] == names::GATE);
    }
    roles
}

fn undo(role: &mut Role, change: &Change, job: Job) {
    template::unmerge(&mut role.own, &change.added);
    // Any other change of size is the user's, and must show.
    if is_elastic(job, role) || change.lowered == Some(role.size) {
        role.size = change.queued.unwrap_or(role.size);
    }
}

fn restore(role: &mut Role, workload: &Workload, job: Job) {
    let started_for = &role.stored["metadata"]["annotations"][names::WORKLOAD];
    let queued = workload.spec.pod_sets.iter().find(|set| set.name == role.name);
    let Some(queued) = queued.filter(|_| started_for.as_str() == workload.metadata.name.as_deref()) else {
        return;
    };
    let original = &queued.template.value()["spec"];
    template::remove_from(&mut role.own, "/spec/nodeSelector", |key, _| {
        original["nodeSelector"][key].is_null()
    });
    let tolerations = template::items(&original["tolerations"]);
    template::remove_from(&mut role.own, "/spec/tolerations", |_, each| !tolerations.contains(each));
    if matches!(job, Job::Batch(_)) && queued.min_count.is_some() {
        role.size = role.size.max(count(queued.count));
    }
}

/// An elastic job's workers may be scaled while it runs. It keeps what it was admitted with.
fn is_elastic(job: Job, role: &Role) -> bool {
    matches!(job, Job::PyTorch(job) if job.spec.elastic_policy.is_some()) && role.name == "worker"
}

/// The pods that a role has at once.
fn pods(job: Job, role: &Role) -> u32 {
    match job {
        Job::Batch(job) if !job.completions_follow() => {
            role.size.min(job.spec.completions.map_or(u32::MAX, count))
        }
        _ => role.size,
    }
}

/// The count of a batch Job's one pod set.
pub fn declared_count(job: Job) -> u32 {
    roles(job, None).first().map_or(0, |role| pods(job, role))
}

pub fn set_drafts(job: Job, config: &Config) -> Result<Vec<PodSetDraft>, String> {
    let roles = roles(job, None);
    let has_master = roles.iter().any(|role| role.name == "master");
    let set_draft = |role: Role| {
        let count = pods(job, &role);
        let Role { name, path, own: mut template, .. } = role;
        let min_count = if let Job::Batch(job) = job {
            job.min_count(count)?
        } else {
            template::set_labels(
                &mut template,
                [(pytorch::JOB_NAME, job.name()), (pytorch::REPLICA_TYPE, &name)],
            );
            pytorch::anticipate(&mut template, has_master && name == "worker", config);
            None
        };
        let topology = topology::request(&topology::annotations(&template), None);
        let topology = topology.map_err(|why| format!("{}.template: {why}", path.join(".")))?;
        Ok(PodSetDraft { name, count, min_count, template, topology })
    };
    roles.into_iter().map(set_draft).collect()
}

pub fn start(job: Job, starts: &[Start], workload: &Workload) -> Result<Value, String> {
    let roles = roles(job, Some(workload));
    if roles.len() != starts.len() {
        return Err(format!("it has {} pod sets, but {} were admitted", roles.len(), starts.len()));
    }
    let mut patch = suspension(job, false);
    let mut changes = BTreeMap::new();
    for (mut role, start) in roles.into_iter().zip(starts) {
        let added = template::merge(&mut role.own, &start.info);
        let mut change = Change {
            added: added.map_err(|why| format!("{}.template.{why}", role.path.join(".")))?,
            ..Change::default()
        };
        if is_elastic(job, &role) {
            change.queued = Some(role.size);
        }
        // A Job that is nearly done is admitted with fewer pods too, but needs no more than those.
        let spare = job.reclaimable().first().map_or(0, |pods| count(pods.count));
        if matches!(job, Job::Batch(_)) && start.count < pods(job, &role).saturating_sub(spare) {
            (change.queued, change.lowered) = (Some(role.size), Some(start.count));
            role.size = start.count;
        }
        write(&mut patch, &role, job);
        changes.insert(role.name, change);
    }
    section(&mut patch, &["metadata", "annotations"])
        .insert(CHANGES.into(), json!(changes).to_string().into());
    Ok(patch)
}

pub fn stop(job: Job, workload: &Workload) -> Option<Value> {
    let suspend = suspension(job, true);
    let mut patch = suspend.clone();
    // The API server judges a change to a Job's template by the Job as it was before the patch.
    let is_locked =
        matches!(job, Job::Batch(batch) if !job.is_suspended() || batch.status.start_time.is_some());
    if !is_locked {
        roles(job, Some(workload)).iter().for_each(|role| write(&mut patch, role, job));
        if job.annotation(CHANGES).is_some() {
            section(&mut patch, &["metadata", "annotations"]).insert(CHANGES.into(), Value::Null);
        }
    }
    (!job.is_suspended() || patch != suspend).then_some(patch)
}

fn suspension(job: Job, suspend: bool) -> Value {
    match job {
        Job::PyTorch(_) => json!({"spec": {"runPolicy": {"suspend": suspend}}}),
        Job::Batch(_) | Job::AppWrapper(_) => json!({"spec": {"suspend": suspend}}),
    }
}

/// Adds to `patch` whatever the stored job lacks of `role`.
fn write(patch: &mut Value, role: &Role, job: Job) {
    let path: Vec<&str> = role.path.iter().map(String::as_str).collect();
    if role.own != role.stored {
        section(patch, &path).insert("template".into(), template::difference(&role.stored, &role.own));
    }
    if let Job::Batch(job) = job
        && role.size != job.parallelism()
    {
        section(patch, &path).insert("parallelism".into(), role.size.into());
        if job.completions_follow() {
            section(patch, &path).insert("completions".into(), role.size.into());
        }
    }
}
