//! Kubernetes' own controllers, as far as jobs feel them: Jobs, garbage collection and quota status.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::{Value, json};

use super::admission::gpus_in;
use super::api_server::{Change, Key, Verb, is_finished, key_of, stamp};
use super::objects::{GPU, Object};
use super::{Action, Actor, World};
use crate::api::indexes;

const TRACKING: &str = "batch.kubernetes.io/job-tracking";
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const OWNED_KINDS: [&str; 5] = ["Job", "Pod", "PyTorchJob", "Service", "Workload"];

fn owner_of(object: &Value) -> Option<Key> {
    let owner = object.items("/metadata/ownerReferences").first()?;
    Some((owner.text("/kind").into(), object.text("/metadata/namespace").into(), owner.text("/name").into()))
}

impl World {
    pub(super) fn notify_kubernetes(&mut self, Change { key, before, after, .. }: &Change) {
        let Some(object) = after.as_ref().or(before.as_ref()) else { return };
        match key.0.as_str() {
            "Pod" => {
                self.after(10..1500, Action::SyncPod(key.clone()));
                owner_of(object)
                    .into_iter()
                    .filter(|job| job.0 == "Job")
                    .for_each(|job| self.after(100..1200, Action::SyncJob(job)));
                self.after(
                    5..500,
                    Action::CollectGarbage(("ResourceQuota".into(), key.1.clone(), "cap".into())),
                );
                if after.is_none() && self.is_reporting(object.node()) {
                    self.tell_to_stop(object.uid());
                }
            }
            "Job" => self.after(5..200, Action::SyncJob(key.clone())),
            _ => {}
        }
        let is_orphan = |object: &Value| {
            let owner = owner_of(object).map(|owner| self.api.get(&owner).map(|owner| owner.uid()));
            owner.is_some_and(|uid| uid != Some(object.text("/metadata/ownerReferences/0/uid")))
        };
        let candidates: Vec<&Rc<Value>> = match (before, after) {
            (_, None) if key.0 != "Pod" => OWNED_KINDS.iter().flat_map(|kind| self.api.list(kind)).collect(),
            (None, Some(new)) => vec![new],
            _ => Vec::new(),
        };
        for orphan in
            candidates.into_iter().filter(|it| is_orphan(it)).map(|it| key_of(it)).collect::<Vec<_>>()
        {
            self.after(10..20_000, Action::CollectGarbage(orphan));
        }
    }

    /// Deletes an object whose owner is gone, or brings a ResourceQuota's status up to date.
    pub(super) fn collect_garbage(&mut self, key: &Key) {
        let Some(object) = self.api.get(key).cloned() else { return };
        if key.0 == "ResourceQuota" {
            let used = json!({"used": {format!("requests.{GPU}"): gpus_in(&self.api, &key.1)}});
            return self.act(Verb::PatchStatus, key, json!({"status": used}));
        }
        let owner = owner_of(&object).and_then(|owner| self.api.get(&owner));
        if owner.is_none_or(|owner| owner.uid() != object.text("/metadata/ownerReferences/0/uid")) {
            let _ = self.request(Actor::Muster, Verb::Delete, key, &json!({}));
        }
    }

    /// An Indexed Job with no limit on failures. A pod counts only while it has the tracking finalizer.
    pub(super) fn sync_job(&mut self, key: &Key) {
        let job = self.api.get(key).cloned();
        let is_its = |pod: &&Rc<Value>| owner_of(pod).as_ref() == Some(key);
        let (own, orphans): (Vec<_>, Vec<_>) =
            (self.api.list("Pod").filter(is_its).cloned()).partition(|pod| {
                job.as_ref().is_some_and(|job| job.uid() == pod.text("/metadata/ownerReferences/0/uid"))
            });
        orphans.iter().for_each(|pod| self.untrack(pod));
        let Some(job) = job.filter(|job| !job.holds("Complete")) else { return };

        let index =
            |pod: &Value| pod["metadata"]["labels"][INDEX].as_str().and_then(|it| it.parse::<u32>().ok());
        let mut done: BTreeSet<u32> =
            indexes::parse(job.text("/status/completedIndexes")).flatten().collect();
        let mut failed = job["status"]["failed"].as_u64().unwrap_or(0);
        let (active, ended): (Vec<_>, Vec<_>) =
            own.iter().partition(|pod| !is_finished(pod) && !pod.is_terminating());
        for pod in ended.iter().filter(|pod| !pod.items("/metadata/finalizers").is_empty()) {
            match pod.phase() == "Succeeded" && !pod.is_terminating() {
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

        if is_suspended {
            for pod in active {
                self.untrack(pod);
                let _ = self.request(Actor::Muster, Verb::Delete, &key_of(pod), &json!({}));
            }
            return;
        }
        let last_failure = own
            .iter()
            .filter(|pod| pod.phase() == "Failed")
            .filter_map(|pod| pod.time("/metadata/creationTimestamp"))
            .max();
        if last_failure.is_some_and(|at| (self.api.now - at).num_seconds() < 10) {
            return self.after(10_000..11_000, Action::SyncJob(key.clone()));
        }
        let room = (job["spec"]["parallelism"].as_u64().unwrap_or(1) as usize).saturating_sub(active.len());
        let is_wanted =
            |wanted: &u32| !done.contains(wanted) && active.iter().all(|pod| index(pod) != Some(*wanted));
        for wanted in (0..completions as u32).filter(is_wanted).take(room) {
            let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": key.2, "uid": job.uid(), "controller": true});
            let metadata = json!({
                "generateName": format!("{}-{wanted}-", key.2), "labels": {INDEX: wanted.to_string()},
                "ownerReferences": [owner], "finalizers": [TRACKING],
            });
            let mut pod = job["spec"]["template"].clone();
            json_patch::merge(&mut pod, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}));
            if self
                .request(Actor::Others, Verb::Create, &("Pod".into(), key.1.clone(), String::new()), &pod)
                .is_err()
            {
                return self.after(1000..5000, Action::SyncJob(key.clone()));
            }
        }
    }

    fn untrack(&mut self, pod: &Value) {
        self.act(Verb::Patch, &key_of(pod), json!({"metadata": {"finalizers": null}}));
    }
}
