//! Kubernetes' own controllers, as far as jobs feel them: Jobs, garbage collection and quota status.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::{Value, json};

use super::admission::gpus_in;
use super::api_server::{Change, Key, Verb, is_finished, key_of, stamp};
use super::autoscaler::DEMAND_KINDS;
use super::kubelet::Process;
use super::objects::{GPU, OWNER_UID, Object, controlled_by};
use super::{Action, Actor, Duty, World};
use crate::api::indexes;

const TRACKING: &str = "batch.kubernetes.io/job-tracking";
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const OWNED_KINDS: [&str; 6] = ["Job", "Pod", "PyTorchJob", "ReplicaSet", "Service", "Workload"];

fn owner_of(object: &Value) -> Option<Key> {
    owners_of(object).next().map(|(key, _)| key)
}

/// With their UIDs.
fn owners_of(object: &Value) -> impl Iterator<Item = (Key, &str)> {
    object.items("/metadata/ownerReferences").iter().map(|owner| {
        let key = (
            owner.text("/kind").into(),
            object.text("/metadata/namespace").into(),
            owner.text("/name").into(),
        );
        (key, owner.text("/uid"))
    })
}

impl World {
    pub(super) fn notify_kubernetes(&mut self, Change { key, before, after, .. }: &Change) {
        let Some(object) = after.as_ref().or(before.as_ref()) else { return };
        match key.0.as_str() {
            "Pod" => {
                if after.as_deref().is_some_and(|pod| self.needs_attention(pod)) {
                    self.enqueue(10..1500, Duty::RunPod, key);
                }
                let has_left = after.as_deref().is_none_or(|pod| is_finished(pod) || pod.is_terminating());
                if let Some(job) = owner_of(object).filter(|job| has_left && job.0 == "Job") {
                    self.enqueue(100..1200, Duty::RunJob, &job);
                }
                let quota = ("ResourceQuota".into(), key.1.clone(), "cap".into());
                if self.api.get(&quota).is_some() {
                    self.enqueue(5..500, Duty::CountQuota, &quota);
                }
                if after.is_none() && self.is_reporting(object.node()) {
                    self.tell_to_stop(object.uid());
                }
            }
            "Job"
                if before
                    .as_ref()
                    .zip(after.as_ref())
                    .is_none_or(|(old, new)| old["spec"] != new["spec"]) =>
            {
                self.enqueue(5..200, Duty::RunJob, key);
            }
            _ => {}
        }
        let orphans: Vec<Key> = match (before, after) {
            (_, None) if key.0 != "Pod" || self.gated_pods.contains_key(object.uid()) => {
                let owned = OWNED_KINDS.iter().chain(&DEMAND_KINDS).flat_map(|kind| self.api.list(kind));
                let is_its = |it: &&Rc<Value>| {
                    it.items("/metadata/ownerReferences").iter().any(|owner| owner["uid"] == object.uid())
                };
                owned.filter(is_its).map(|it| key_of(it)).collect()
            }
            (None, Some(new)) if self.is_orphan(new) => vec![key.clone()],
            _ => Vec::new(),
        };
        orphans.iter().for_each(|orphan| self.enqueue(10..20_000, Duty::CollectGarbage, orphan));
    }

    pub(super) fn is_orphan(&self, object: &Value) -> bool {
        let is_gone = |(owner, uid): (Key, &str)| self.api.get(&owner).is_none_or(|it| it.uid() != uid);
        owner_of(object).is_some() && owners_of(object).all(is_gone)
    }

    pub(super) fn collect_garbage(&mut self, key: &Key) {
        if self.api.get(key).is_some_and(|object| self.is_orphan(object)) {
            let _ = self.request(Actor::Muster, Verb::Delete, key, &json!({}));
        }
    }

    pub(super) fn count_quota(&mut self, key: &Key) {
        let used = json!({"used": {format!("requests.{GPU}"): gpus_in(&self.api, &key.1)}});
        self.act(Verb::PatchStatus, key, json!({"status": used}));
    }

    /// An Indexed Job with no limit on failures. A pod counts only while it has the tracking finalizer.
    pub(super) fn sync_job(&mut self, key: &Key) {
        let job = self.api.get(key).filter(|job| job["spec"]["managedBy"].is_null()).cloned();
        let is_its = |pod: &&Rc<Value>| {
            pod.text("/metadata/ownerReferences/0/name") == key.2 && owner_of(pod).as_ref() == Some(key)
        };
        let (own, orphans): (Vec<_>, Vec<_>) = (self.api.list("Pod").filter(is_its).cloned())
            .partition(|pod| job.as_ref().is_some_and(|job| job.uid() == pod.text(OWNER_UID)));
        orphans.iter().for_each(|pod| self.untrack(pod));
        let Some(job) = job.filter(|job| !job.holds("Complete")) else {
            return own.iter().for_each(|pod| self.untrack(pod));
        };

        let index =
            |pod: &Value| pod["metadata"]["labels"][INDEX].as_str().and_then(|it| it.parse::<u32>().ok());
        let mut done: BTreeSet<u32> =
            indexes::parse(job.text("/status/completedIndexes")).flatten().collect();
        let mut failed = job["status"]["failed"].as_u64().unwrap_or(0);
        let (active, ended): (Vec<_>, Vec<_>) =
            own.iter().partition(|pod| !is_finished(pod) && !pod.is_terminating());
        for pod in ended.iter().filter(|pod| !pod.items("/metadata/finalizers").is_empty()) {
            match pod.phase() == "Succeeded"
                && self.processes.get(pod.uid()).is_some_and(Process::did_its_work)
            {
                true => done.extend(index(pod)),
                false => failed += 1,
            }
        }
        let (completions, is_suspended) =
            (job["spec"]["completions"].as_u64().unwrap_or(1), job["spec"]["suspend"] == true);
        let done: Vec<u32> = done.into_iter().collect();
        let mut status =
            json!({"succeeded": done.len(), "failed": failed, "completedIndexes": indexes::format(&done)});
        if done.len() as u64 == completions {
            status["conditions"] = json!([{"type": "Complete", "status": "True"}]);
            status["completionTime"] = stamp(self.api.now).into();
        } else if !is_suspended && job["status"]["startTime"].is_null() {
            status["startTime"] = stamp(self.api.now).into();
        }
        self.act(Verb::PatchStatus, key, json!({"status": status}));
        ended.iter().for_each(|pod| self.untrack(pod));

        let is_over = is_suspended || done.len() as u64 == completions;
        let width = if is_over { 0 } else { job["spec"]["parallelism"].as_u64().unwrap_or(1) as usize };
        // muster answers for the pods that a suspension stops, and the user for a lower parallelism.
        let actor = if is_over { Actor::Muster } else { Actor::Others };
        for pod in active.iter().skip(width) {
            self.untrack(pod);
            let _ = self.request(actor, Verb::Delete, &key_of(pod), &json!({}));
        }
        if active.len() >= width {
            return;
        }
        let last_failure = own
            .iter()
            .filter(|pod| pod.phase() == "Failed")
            .filter_map(|pod| pod.time("/metadata/creationTimestamp"))
            .max();
        if last_failure.is_some_and(|at| (self.api.now - at).num_seconds() < 10) {
            return self.after(10_000..11_000, Action::Sync(Duty::RunJob, key.clone()));
        }
        let is_wanted =
            |wanted: &u32| !done.contains(wanted) && active.iter().all(|pod| index(pod) != Some(*wanted));
        for wanted in (0..completions as u32).filter(is_wanted).take(width - active.len()) {
            let metadata = json!({
                "generateName": format!("{}-{wanted}-", key.2), "labels": {INDEX: wanted.to_string()},
                "ownerReferences": controlled_by(&job), "finalizers": [TRACKING],
            });
            let mut pod = job["spec"]["template"].clone();
            json_patch::merge(&mut pod, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}));
            if self
                .request(Actor::Others, Verb::Create, &("Pod".into(), key.1.clone(), String::new()), &pod)
                .is_err()
            {
                return self.after(1000..5000, Action::Sync(Duty::RunJob, key.clone()));
            }
        }
    }

    fn untrack(&mut self, pod: &Value) {
        if !pod.items("/metadata/finalizers").is_empty() {
            self.strip_finalizers(&key_of(pod));
        }
    }
}
