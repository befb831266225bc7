//! A Workload that is deleted past its finalizer stays charged, as finished, until its pods have stopped.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;

use super::entry::{JobEntry, ReconcileState, workload_id};
use super::work_queue::Key;
use super::{Controller, counters};
use crate::api::kueue::{self, Workload, WorkloadStatus};
use crate::api::watch::{Change, Identity};
use crate::api::{Json, conditions, names, time};
use crate::jobs::Job;
use crate::lifecycle::workload::{EVICTED, FINISHED, is_reserved};
use crate::model::{Admission, Assignment, Event, LocalQueueId, Name, Pod, PodSet, Time};
use crate::translate::{self, admission};

impl Controller {
    pub(super) fn ingest_workload(&mut self, change: Change<Box<Workload>>, now: Time) {
        let (Change::Set(id, _) | Change::Gone(id)) = &change;
        let key = workload_id(&id.namespace, &id.name);
        if let (Change::Set(_, new), true) = (&change, self.started) {
            let old = self.cache.entry_of(&key).and_then(|entry| entry.objects.workload.as_deref());
            counters::workload(&mut self.counters, &self.setup_cache, old, new, now);
        }
        if let Change::Gone(id) = &change {
            self.record_removal(id, now);
        }
        if let Some(earlier) = self.cache.entry_of(&key).and_then(|entry| entry.state.deleted_workload.take())
        {
            self.remove_workload(earlier, now);
        }
        match change {
            Change::Gone(id) if self.keep_charged(&id, now) => {}
            Change::Gone(id) => self.remove_workload(id, now),
            set => self.cache.workload(set),
        }
    }

    /// Someone has removed the finalizer of a Workload whose pods still run. It stands as finished.
    fn keep_charged(&mut self, id: &Identity, now: Time) -> bool {
        let Some(home) = self.cache.by_workload.get(&workload_id(&id.namespace, &id.name)) else {
            return false;
        };
        let Some(JobEntry { objects, state }) = self.cache.jobs.get_mut(home).map(|entry| &mut **entry)
        else {
            return false;
        };
        let has_pods = self.cache.pods.of(objects).iter().any(|pod| !pod.is_finished())
            || self.work_queue.is_busy(&Key::JobEntry(home.clone()));
        let Some(workload) = objects.workload.as_mut().filter(|workload| has_pods && is_reserved(workload))
        else {
            return false;
        };
        let meta = &mut workload.metadata;
        (meta.finalizers, meta.resource_version, meta.deletion_timestamp) =
            (None, None, Some(time::from_model(now)));
        for end in [EVICTED, FINISHED] {
            let all = &mut workload.status.get_or_insert_default().conditions;
            conditions::set(all, end, true, "Deleted", "its Workload was deleted", now);
        }
        state.deleted_workload = Some(id.clone());
        self.cache.touched.insert(home.clone());
        true
    }

    pub(super) fn remove_workload(&mut self, id: Identity, now: Time) {
        // A successor of the same name may follow before the next turn, and inherits nothing.
        if let Some(JobEntry { state, .. }) = self.cache.entry_of(&workload_id(&id.namespace, &id.name)) {
            let old = std::mem::take(state);
            *state = ReconcileState {
                arrival: old.arrival,
                attempt: old.attempt,
                meter: old.meter,
                ..ReconcileState::default()
            };
            if let Some(synced) = old.synced {
                self.scheduler.apply(Event::WorkloadGone(synced.workload.id), now);
            }
        }
        self.cache.workload(Change::Gone(id));
    }

    /// A new leader finds only the job and its pods, and works out what they had been given. It does so once,
    /// since the charge of pods that it has given up on is dropped again at once.
    pub(super) fn recover_charges(&mut self, now: Time) {
        for id in self.cache.touched.clone() {
            self.cache.assemble(&id);
            self.recover_charge(&id, now);
        }
    }

    fn recover_charge(&mut self, id: &Name, now: Time) {
        let Some(workload) = self.lost_workload(id) else { return };
        let text = |field: &Option<String>| Name::from(field.as_deref().unwrap_or_default());
        let (namespace, name) = (text(&workload.metadata.namespace), text(&workload.metadata.name));
        let identity = Identity { namespace, uid: name.clone(), name, ..Identity::default() };
        self.cache.workload(Change::Set(identity.clone(), Box::new(workload)));
        self.keep_charged(&identity, now);
    }

    fn lost_workload(&self, id: &Name) -> Option<Workload> {
        let objects = Some(&self.cache.jobs.get(id)?.objects).filter(|it| it.workload.is_none())?;
        let job = objects.job()?;
        let mut pods = match &objects.group {
            // Only their Workload ties a group's pods to its entry.
            Some((_, members)) => {
                self.cache.pods.all().filter(|pod| members.contains_key(&pod.uid)).collect()
            }
            None => self.cache.pods.of(objects),
        };
        pods.retain(|pod| pod.workload.is_some() && pod.node.is_some() && !pod.is_finished());
        pods.sort_unstable_by_key(|pod| &pod.name);
        let name = pods.first()?.workload.as_deref();
        let mut workload = match &objects.group {
            Some((_, members)) => draft_of_group(job, members, &pods),
            None => objects.draft(job, &self.setup_cache.environment, &self.config).ok()?,
        };
        // A pod that is queued itself is its own template, and has been bound since.
        for set in &mut workload.spec.pod_sets {
            let mut template = set.template.value();
            json_patch::merge(&mut template, &json!({"spec": {"nodeName": null}}));
            set.template = Json::new(&template);
        }
        let queue = LocalQueueId {
            namespace: objects.namespace.clone(),
            name: workload.spec.queue_name.as_deref()?.into(),
        };
        let cluster_queue = self
            .setup_cache
            .cluster_queue_of(&queue)
            .filter(|_| name == workload.metadata.name.as_deref())?;
        let pod_sets =
            translate::workload::pod_sets(&workload, &self.setup_cache.environment, &self.config).ok()?;
        let assignments = pod_sets.iter().map(|set| self.assignment(set, cluster_queue, &pods)).collect();
        let admission = Admission { cluster_queue: cluster_queue.into(), assignments };
        let admission = admission::to_api(&admission, str::to_owned).ok();
        workload.status = Some(WorkloadStatus { admission, ..WorkloadStatus::default() });
        Some(workload)
    }

    /// Each resource has the first of the queue's flavors that fits the node of one of the pods.
    fn assignment(&self, set: &PodSet, cluster_queue: &str, pods: &[&Pod]) -> Assignment {
        let own: Vec<&&Pod> = pods.iter().filter(|pod| pod.pod_set.as_ref() == Some(&set.name)).collect();
        let labels = own.first().and_then(|pod| self.scheduler.labels_of(pod.node.as_ref()?));
        let fits = |flavor: &&String| {
            let wanted =
                self.setup_cache.flavors.get(flavor.as_str()).into_iter().flat_map(|it| &it.spec.node_labels);
            wanted.into_iter().all(|(key, value)| labels.and_then(|all| all.get(key)) == Some(value))
        };
        let groups = self
            .setup_cache
            .cluster_queues
            .get(cluster_queue)
            .into_iter()
            .flat_map(|it| &it.spec.resource_groups);
        let flavors = groups.flat_map(|group| {
            let flavor = group.flavors.iter().map(|flavor| &flavor.name).find(fits);
            group
                .covered_resources
                .iter()
                .filter_map(move |resource| Some((resource.as_str().into(), flavor?.as_str().into())))
        });
        let count = set.count.max(own.len() as u32);
        let usage = set.shape.charge.times(count);
        Assignment {
            pod_set: set.name.clone(),
            count,
            flavors: flavors.collect(),
            usage,
            ..Assignment::default()
        }
    }
}

/// A group's own draft is made of the pods that wait. This one is made of those that run.
fn draft_of_group(group: &Job, members: &BTreeMap<Name, Arc<Job>>, pods: &[&Pod]) -> Workload {
    let mut sets = BTreeMap::new();
    for (name, member) in pods.iter().filter_map(|pod| pod.pod_set.as_ref().zip(members.get(&pod.uid))) {
        let new = || kueue::PodSet {
            name: name.to_string(),
            count: 0,
            template: Json::new(&member.value()),
            ..Default::default()
        };
        sets.entry(name).or_insert_with(new).count += 1;
    }
    let mut workload = Workload::default();
    group.adapter.identify(group, &mut workload.metadata);
    workload.metadata.namespace.clone_from(&group.meta().namespace);
    workload.spec.queue_name = group.label(names::QUEUE).map(String::from);
    workload.spec.pod_sets = sets.into_values().collect();
    workload
}
