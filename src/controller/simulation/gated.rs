//! The makers of pods that wait at a gate: the Deployment controller, and a workflow engine with pod groups.

use std::hash::BuildHasher;
use std::rc::Rc;

use rustc_hash::FxBuildHasher;
use serde_json::{Value, json};

use super::api_server::{Change, Key, Verb, is_finished, key_of};
use super::checker::Reason;
use super::jobs::{Kind, RANK, rank_of};
use super::objects::{OWNER_UID, Object, controlled_by, object};
use super::{Duty, World};

impl World {
    pub(super) fn notify_makers(&mut self, Change { key, before, after, .. }: &Change) {
        let Some(object) = after.as_ref().or(before.as_ref()) else { return };
        let job = match key.0.as_str() {
            "Pod" => rank_of(object).map(|(job, _)| job),
            "Workload" => self.job_with_uid(object.text(OWNER_UID)),
            "Deployment" | "Workflow" if after.is_some() => return self.enqueue(5..200, Duty::MakePods, key),
            _ => None,
        };
        let Some(job) = job.filter(|job| self.plans[*job].is_gated()) else { return };
        if before.is_none() && key.0 == "Pod" {
            self.gated_pods.insert(object.uid().into(), job);
        }
        self.plans[job].starts_over |= after.is_none() && object.phase() == "Succeeded";
        self.enqueue(5..1200, Duty::MakePods, &self.plans[job].key());
    }

    pub(super) fn make_pods(&mut self, key: &Key) {
        let Some(maker) = self.api.get(key).cloned() else { return };
        let Some(job) = self.job_with_uid(maker.uid()) else { return };
        match self.plans[job].kind {
            Kind::Deployment => self.sync_deployment(job, &maker),
            _ if maker.phase() == "Succeeded" => {}
            _ => self.sync_group(job, &maker),
        }
    }

    /// A new template replaces all the pods at once.
    fn sync_deployment(&mut self, job: usize, deployment: &Value) {
        let mut template = deployment["spec"]["template"].clone();
        let hash = format!("{:x}", FxBuildHasher.hash_one(template.to_string()) as u32);
        template["metadata"]["labels"]["pod-template-hash"] = hash.as_str().into();
        let (name, namespace) = (format!("{}-{hash}", deployment.name()), self.plans[job].namespace());
        let mut set = object("apps/v1", "ReplicaSet", Some(namespace), &name, Value::Null);
        set["metadata"]["ownerReferences"] = controlled_by(deployment);
        let key = key_of(&set);
        if self.api.get(&key).is_none() {
            let old = self.api.list("ReplicaSet").find(|it| it.text(OWNER_UID) == deployment.uid());
            if let Some(old) = old.map(|old| key_of(old)) {
                self.excuse(job, Reason::Asked);
                // Its pods go with it, under notice or not.
                self.excuse(job, Reason::Disrupted);
                self.act(Verb::Delete, &old, json!({}));
            }
            self.create(set);
        }
        let Some(set) = self.api.get(&key).cloned() else { return };
        let mut pods = self.pods_of(job);
        pods.retain(|pod| pod.text(OWNER_UID) == set.uid() && !is_finished(pod) && !pod.is_terminating());
        let replicas = deployment["spec"]["replicas"].as_u64().unwrap_or(1) as u32;
        for pod in pods.iter().filter(|pod| rank_of(pod).is_some_and(|(_, rank)| rank >= replicas)) {
            self.act(Verb::Delete, &key_of(pod), json!({}));
        }
        self.fill_ranks(&set, &template, replicas, &pods);
    }

    /// It replaces a pod that fails or is deleted, and starts over once a success is off the record.
    fn sync_group(&mut self, job: usize, workflow: &Value) {
        let (mut pods, workload) = (self.pods_of(job), self.workload_of(job).cloned());
        let conditions = workload.iter().flat_map(|it| it.items("/status/conditions"));
        if conditions.into_iter().any(|it| it["type"] == "Finished" && it["reason"] == "Succeeded") {
            return self.act(Verb::PatchStatus, &key_of(workflow), json!({"status": {"phase": "Succeeded"}}));
        }
        let plan = &mut self.plans[job];
        plan.starts_over |= workload.is_none() && pods.iter().any(|pod| pod.phase() == "Succeeded");
        if plan.starts_over && (workload.is_some() || !pods.is_empty()) {
            self.excuse(job, Reason::Asked);
            return pods.iter().for_each(|pod| self.act(Verb::Delete, &key_of(pod), json!({})));
        }
        if std::mem::take(&mut plan.starts_over) {
            self.checker.jobs[job].start_over();
        }
        pods.retain(|pod| pod.phase() != "Failed" && !pod.is_terminating());
        self.fill_ranks(workflow, &workflow["spec"]["template"], self.plans[job].ranks, &pods);
    }

    fn fill_ranks(&mut self, owner: &Value, template: &Value, ranks: u32, pods: &[Rc<Value>]) {
        let taken: Vec<u32> = pods.iter().filter_map(|pod| Some(rank_of(pod)?.1)).collect();
        for rank in (0..ranks).filter(|rank| !taken.contains(rank)) {
            let metadata = json!({
                "generateName": format!("{}-{rank}-", owner.name()), "namespace": owner["metadata"]["namespace"],
                "labels": {RANK: rank.to_string()}, "ownerReferences": controlled_by(owner),
            });
            let mut pod = template.clone();
            json_patch::merge(&mut pod, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}));
            self.create(pod);
        }
    }

    /// A Deployment's programs never end. Its owner deletes it once one has served its time.
    pub(super) fn retire(&mut self, uid: &str) {
        let Some(process) = self.processes.get(uid).filter(|it| it.runs() && !it.was_told_to_stop) else {
            return;
        };
        let job = process.job;
        if self.job_object(job).is_some() {
            self.excuse(job, Reason::Asked);
            self.delete(&self.plans[job].key());
        }
    }
}
