//! The next writes to one worker cluster for one Workload. They follow from what the manager has stored,
//! so any leader sends the same.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{Local, RemoteJob, Site, annotation};
use crate::api::kueue::{ADMISSION_GATED_BY, BLOCKED_ON_GATES, MULTIKUEUE, PreemptionGate, Workload};
use crate::api::write::{Target, Write};
use crate::api::{conditions, names, syntax};
use crate::jobs::{self, Job, section};
use crate::lifecycle::eviction;
use crate::lifecycle::request::Clock;
use crate::lifecycle::workload::{self, EVICTED, FINISHED, holds};
use crate::sweeps::resubmit;

/// The annotations and the label that the manager alone acts on.
const MANAGERS_OWN: [&str; 11] = [
    names::AFTER,
    names::AFTER_ANY,
    names::AFTER_FAILURE,
    names::AFTER_SEEN,
    names::CHAINED,
    names::HELD_BY,
    names::HEARTBEAT,
    names::KEEP_ALIVE,
    names::PREBUILT,
    names::REQUEUE_AT_LIMIT,
    ADMISSION_GATED_BY,
];
/// Changes to these reach a job that runs, as do those to its fault-tolerance annotations.
const FORWARDED: [&str; 5] = [
    names::NOTICE,
    names::CHECKPOINT_INTERVAL,
    names::PREEMPTIBLE,
    names::HANG_TIMEOUT,
    names::SUCCESS_GRACE,
];

/// Each is sent only if the one before it was stored. `local` is `None` if the manager has no such Workload.
pub fn step(local: Option<&Local>, site: &Site, clock: &mut Clock) -> Vec<Write> {
    if local.is_some_and(|local| is_under_an_old_name(local.workload, site)) {
        return Vec::new();
    }
    let Some(local) = local.filter(|local| is_wanted(local, site, clock)) else {
        return remove(site, site.jobs.iter().copied(), site.copy);
    };
    let (copy, job) = (local.copy_in(site), local.job_in(site));
    let is_stale = |it: &&RemoteJob| job.is_none_or(|job| job.metadata.uid != it.metadata.uid);
    let stale: Vec<&RemoteJob> = site.jobs.iter().copied().filter(is_stale).collect();
    if !stale.is_empty() || site.copy.is_some() != copy.is_some() {
        return remove(site, stale, site.copy.filter(|_| copy.is_none()));
    }
    // The new address is stored first, or what is deleted here would be taken to be out of reach.
    if holds(local.workload, FINISHED) || local.has_new_server(site) {
        return Vec::new();
    } else if holds(local.workload, EVICTED) {
        return stop(local, site, copy, job, clock);
    }
    let Some(own) = local.job.filter(|job| !job.is_deleted()) else { return Vec::new() };
    let write = match (copy, job) {
        (None, _) if local.has_chosen(site) || !site.serves => None,
        (None, _) => offer(local, own, site),
        // It was admitted, and no manager was there to see it.
        (Some(copy), _) if !local.has_chosen(site) && eviction::is_out_of_time(copy) => {
            return remove(site, [], Some(copy));
        }
        (Some(copy), None) if is_due(local, site, copy) => start(local, own, site, copy),
        (Some(copy), job) => update_copy(local, site, copy).or_else(|| update_job(own, job?)),
    };
    write.into_iter().collect()
}

/// Whether it runs here, and was sent by way of a MultiKueueCluster that has been deleted since.
fn is_under_an_old_name(workload: &Workload, site: &Site) -> bool {
    let maker = site.copy.and_then(|copy| annotation(&copy.metadata, names::CLUSTER));
    maker.is_some_and(|name| name != site.name) && maker == workload.cluster() && !holds(workload, FINISHED)
}

fn is_wanted(local: &Local, site: &Site, clock: &mut Clock) -> bool {
    let workload = local.workload;
    match conditions::since(workload.conditions(), FINISHED).filter(|_| holds(workload, FINISHED)) {
        _ if site.is_lost => false,
        Some(ended) => {
            let has_ended = local.job.is_some_and(|job| job.outcome().is_some() && !job.is_deleted());
            has_ended
                && local.has_chosen(site)
                && !clock.elapsed(ended, local.config.multi_kueue.keep_finished)
        }
        None if workload.cluster().is_some() => local.has_chosen(site),
        None => {
            workload::is_reserved(workload)
                && !holds(workload, EVICTED)
                && workload.nominated_clusters().iter().any(|name| name == site.name)
        }
    }
}

fn is_due(local: &Local, site: &Site, copy: &Workload) -> bool {
    let is_free = copy.owner_references().is_empty() && copy.metadata.deletion_timestamp.is_none();
    local.has_chosen(site) && workload::may_run(local.workload) && workload::may_run(copy) && is_free
}

fn remove<'a>(
    site: &Site,
    jobs: impl IntoIterator<Item = &'a RemoteJob>,
    copy: Option<&Workload>,
) -> Vec<Write> {
    let jobs = jobs.into_iter().filter(|job| job.metadata.deletion_timestamp.is_none());
    let copy = copy.filter(|copy| copy.metadata.deletion_timestamp.is_none());
    let jobs = jobs.map(|job| delete(site, job.target().any_version()));
    jobs.chain(copy.map(|copy| Target::of(copy).any_version().delete())).collect()
}

fn delete(site: &Site, job: Target) -> Write {
    let mut write = job.delete();
    // With no copy to stay until its pods have gone, the job must.
    if site.copy.is_none() {
        write.body["propagationPolicy"] = "Foreground".into();
    }
    write
}

/// The worker evicts it, so that it gets its notice. Only then is it deleted.
fn stop(
    local: &Local,
    site: &Site,
    copy: Option<&Workload>,
    job: Option<&RemoteJob>,
    clock: &mut Clock,
) -> Vec<Write> {
    let has_job = |copy: &Workload| job.is_some() || !copy.owner_references().is_empty();
    if let Some(copy) = copy.filter(|it| workload::is_reserved(it) && !holds(it, FINISHED) && has_job(it)) {
        if copy.spec.active != Some(false) {
            return vec![Target::of(copy).any_version().patch(json!({"spec": {"active": false}}))];
        }
        let ends = eviction::notice(local.workload).zip(eviction::notice(copy));
        if !ends.is_some_and(|((_, own), (_, theirs))| own < theirs && clock.reached(own)) {
            return Vec::new();
        }
    }
    // An end that comes at the last moment is stored first, and a job that has changed since is spared.
    let end = copy.and_then(|copy| conditions::find(copy.conditions(), FINISHED));
    match job {
        Some(job) if job.report.outcome.is_some() => Vec::new(),
        _ if end.is_some_and(|it| it.reason == "Succeeded") && workload::is_active(local.workload) => {
            Vec::new()
        }
        Some(job) if job.metadata.deletion_timestamp.is_none() => {
            [vec![delete(site, job.target())], remove(site, [], copy)].concat()
        }
        _ => remove(site, [], copy),
    }
}

fn marks(local: &Local, site: &Site) -> Value {
    let labels = json!({names::ORIGIN: local.config.multi_kueue.origin});
    json!({"metadata": {"labels": labels, "annotations": {names::TICKET: local.ticket(), names::CLUSTER: site.name}}})
}

/// Always behind its gate, so that one that comes late does no harm.
fn offer(local: &Local, job: &Job, site: &Site) -> Option<Write> {
    let own = local.workload;
    let mut copy = Workload { spec: own.spec.clone(), ..Workload::default() };
    let templates =
        job.whole_templates(local.config).ok().filter(|all| all.len() == own.spec.pod_sets.len())?;
    copy.spec.pod_sets.iter_mut().zip(templates).for_each(|(set, template)| set.template = template);
    copy.spec.preemption_gates = vec![PreemptionGate { name: MULTIKUEUE.into() }];
    copy.spec.maximum_execution_time_seconds =
        workload::time_left(own).map(|left| left.num_seconds().clamp(1, i32::MAX.into()) as i32);
    (copy.metadata.name, copy.metadata.namespace) =
        (own.metadata.name.clone(), own.metadata.namespace.clone());
    // No job is there yet to say so.
    let is_preemptible = annotation(job.meta(), names::PREEMPTIBLE).or(job.label(names::PREEMPTIBLE));
    copy.annotations_mut().extend(is_preemptible.map(|it| (names::PREEMPTIBLE.into(), it.into())));
    let real_pods = jobs::offer::annotation(&copy, &own.spec.pod_sets);
    copy.annotations_mut().extend(real_pods.map(|text| (names::REAL_PODS.into(), text)));
    let mut body = json!(copy);
    json_patch::merge(&mut body, &marks(local, site));
    Some(Write::create(&own.namespace()?, body))
}

fn start(local: &Local, job: &Job, site: &Site, copy: &Workload) -> Option<Write> {
    let mut body = resubmit::afresh(&job.value(), None)?;
    job.hand_over(&mut body);
    job.info().set_suspended(&mut body, true);
    for part in ["labels", "annotations"] {
        section(&mut body, &["metadata", part]).retain(|key, _| !MANAGERS_OWN.contains(&key.as_str()));
    }
    let name = copy.name_any();
    let part = if syntax::label_value(&name).is_ok() { "labels" } else { "annotations" };
    section(&mut body, &["metadata", part]).insert(names::PREBUILT.into(), name.into());
    let limit = copy.spec.maximum_execution_time_seconds.map(|seconds| seconds.to_string());
    let labels = json!({names::MAX_EXEC_TIME: limit, names::QUEUE: copy.spec.queue_name});
    json_patch::merge(&mut body, &json!({"metadata": {"labels": labels}}));
    json_patch::merge(&mut body, &marks(local, site));
    Some(Write::create(&copy.namespace()?, body))
}

fn update_copy(local: &Local, site: &Site, copy: &Workload) -> Option<Write> {
    let (own, mut spec) = (&local.workload.spec, Map::new());
    if (own.priority, &own.priority_class_ref) != (copy.spec.priority, &copy.spec.priority_class_ref) {
        spec.insert("priority".into(), json!(own.priority));
        spec.insert("priorityClassRef".into(), json!(own.priority_class_ref));
    }
    let may_preempt = match local.workload.cluster() {
        // It has been evicted there, and waits to go on.
        Some(_) => holds(copy, BLOCKED_ON_GATES),
        None => local.workload.dispatch().is_some_and(|it| it.favoured.as_deref() == Some(site.name)),
    };
    let others: Vec<_> = copy.spec.preemption_gates.iter().filter(|gate| gate.name != MULTIKUEUE).collect();
    if may_preempt && others.len() < copy.spec.preemption_gates.len() {
        spec.insert("preemptionGates".into(), json!(Some(others).filter(|all| !all.is_empty())));
    }
    let is_live = !holds(copy, FINISHED) && copy.metadata.deletion_timestamp.is_none();
    (is_live && !spec.is_empty()).then(|| Target::of(copy).patch(json!({"spec": spec})))
}

fn update_job(own: &Job, job: &RemoteJob) -> Option<Write> {
    let [ours, theirs] = [own.meta(), &job.metadata];
    let keys = [ours, theirs].into_iter().flat_map(|meta| meta.annotations.iter().flat_map(BTreeMap::keys));
    let annotations: Map<_, _> = keys
        .filter(|key| FORWARDED.contains(&key.as_str()) || key.starts_with(names::POLICY_PREFIX))
        .filter(|key| annotation(ours, key) != annotation(theirs, key))
        .map(|key| (key.clone(), json!(annotation(ours, key))))
        .collect();
    let class = theirs.labels.as_ref().and_then(|all| all.get(names::PRIORITY_CLASS));
    let class = own.label(names::PRIORITY_CLASS).filter(|new| class.is_some_and(|old| old != new));
    let labels: Map<_, _> = class.map(|it| (names::PRIORITY_CLASS.into(), it.into())).into_iter().collect();
    let is_live = job.report.outcome.is_none() && theirs.deletion_timestamp.is_none();
    (is_live && !(annotations.is_empty() && labels.is_empty())).then(|| {
        job.target().any_version().patch(json!({"metadata": {"annotations": annotations, "labels": labels}}))
    })
}
