//! What users and admins do to jobs, and to their Workloads, components and pods.

use serde_json::{Value, json};

use super::api_server::{Key, Verb, is_finished, key_of};
use super::checker::Reason;
use super::jobs::{Kind, Plan};
use super::objects::Object;
use super::setup::{LEVELS, TEAMS};
use super::{Action, Actor, World};
use crate::api::names;

#[derive(Clone, Copy)]
pub enum Edit {
    Hold,
    Deactivate,
    DrainQueue,
    Suspend(bool),
    SuspendComponent,
    ChangeLevel,
    ChangePriority,
    ChangeQueue,
    Resize,
    DeleteJob,
    DeleteWorkload,
    DeleteComponent,
    DeleteService,
    DeletePod,
}

impl Edit {
    /// Those that take its admission from a job.
    pub const EVICTIONS: [Self; 4] = [Self::Hold, Self::Deactivate, Self::DrainQueue, Self::DeleteWorkload];
    pub const ALL: [Self; 16] = [
        Self::Hold,
        Self::Deactivate,
        Self::Suspend(true),
        Self::Suspend(false),
        Self::SuspendComponent,
        Self::ChangeLevel,
        Self::ChangePriority,
        Self::ChangeQueue,
        Self::Resize,
        Self::DeleteJob,
        Self::DeleteJob,
        Self::DeleteWorkload,
        Self::DeleteComponent,
        Self::DeleteService,
        Self::DeletePod,
        Self::DeletePod,
    ];
}

fn suspension(kind: &str, is_suspended: bool) -> Value {
    let flag = json!({"suspend": is_suspended});
    json!({"spec": if kind == "PyTorchJob" { json!({"runPolicy": flag}) } else { flag }})
}

impl World {
    /// Mostly one that has yet to end.
    pub(super) fn edit_some_job(&mut self) {
        let may_have_ended = self.random.u8(..5) == 0;
        let records = self.checker.jobs.iter().enumerate();
        let jobs = records.filter(|(_, it)| it.submitted.is_some() && (may_have_ended || it.ended.is_none()));
        if let Some(job) = self.random.choice(jobs.map(|(job, _)| job).collect::<Vec<_>>()) {
            let edit = self.random.choice(Edit::ALL).unwrap();
            self.edit(job, edit);
        }
    }

    pub(super) fn edit(&mut self, job: usize, edit: Edit) {
        if self.job_object(job).is_none() && !matches!(edit, Edit::DeleteWorkload) {
            return;
        }
        let (plan, workload) = (self.plans[job].clone(), self.workload_of(job).map(|it| key_of(it)));
        let label = |key: &str, value: &str| json!({"metadata": {"labels": {key: value}}});
        // muster sees nothing of a pod group but its pods.
        let pod = if plan.kind == Kind::PodGroup { self.random.choice(self.pods_of(job)) } else { None };
        let seen = pod.map_or(plan.key(), |pod| key_of(&pod));
        match (edit, workload) {
            (Edit::Hold, _) => {
                let hold = |value: Option<&str>| json!({"metadata": {"annotations": {names::HOLD: value}}});
                self.excuse(job, Reason::Asked);
                self.patch_for_a_while(seen, hold(Some("true")), hold(None));
            }
            (Edit::Deactivate, Some(workload)) => {
                let [inactive, active] = [false, true].map(|active| json!({"spec": {"active": active}}));
                self.excuse(job, Reason::Asked);
                self.patch_for_a_while(workload, inactive, active);
            }
            (Edit::DrainQueue, _) => self.drain_queue(plan.team),
            (Edit::Suspend(is_suspended), _) if !plan.is_gated() => {
                if is_suspended {
                    self.checker.jobs[job].upset_at = Some(self.api.now);
                    self.excuse(job, Reason::Asked);
                }
                self.try_patch(&plan.key(), suspension(&plan.key().0, is_suspended));
            }
            (Edit::SuspendComponent, _) if plan.is_wrapped => {
                let key = plan.inner_key();
                self.excuse(job, Reason::Tampered);
                self.patch_for_a_while(key.clone(), suspension(&key.0, true), suspension(&key.0, false));
            }
            (Edit::ChangeLevel, _) => {
                let level = self.random.i32(0..LEVELS);
                self.checker.jobs[job].levels.push(level);
                self.try_patch(&seen, label(names::PRIORITY_CLASS, &format!("level-{level}")));
            }
            (Edit::ChangePriority, Some(workload)) => {
                let priority = self.random.i32(-1..=LEVELS);
                self.checker.jobs[job].priorities.push(priority);
                self.try_patch(&workload, json!({"spec": {"priority": priority}}));
            }
            (Edit::ChangeQueue, _) => {
                let other = 1 - plan.team;
                self.checker.jobs[job].queues[other] |=
                    self.try_patch(&plan.key(), label(names::QUEUE, TEAMS[other]));
            }
            (Edit::Resize, _) => self.resize(job, &plan),
            (Edit::DeleteJob, _) => {
                self.excuse(job, Reason::Asked);
                self.delete(&plan.key());
                match self.random.u8(..3) {
                    0 => self.plan_namesake(job),
                    1 => self.after(0..5000, Action::Edit(job, Edit::DeleteWorkload)),
                    _ => {}
                }
            }
            (Edit::DeleteWorkload, Some(workload)) => {
                // It ends a notice, and a Deployment has other Workloads.
                if plan.kind == Kind::Deployment {
                    self.checker.jobs[job].upset_at = Some(self.api.now);
                }
                self.excuse(job, Reason::Asked);
                self.delete(&workload);
            }
            (Edit::DeleteComponent, _) if plan.is_wrapped => {
                self.excuse(job, Reason::Tampered);
                self.pods_of(job).iter().for_each(|pod| self.note_collection(job, pod));
                self.delete(&plan.inner_key());
            }
            (Edit::DeleteService, _) => {
                let service = self.api.list("Service").find(|it| it.name().starts_with(&plan.name));
                service.map(|it| key_of(it)).into_iter().for_each(|key| self.delete(&key));
            }
            (Edit::DeletePod, _) => self.delete_some_pod(job),
            _ => {}
        }
    }

    /// A Job's parallelism and a Deployment's replicas at any time, and a bare gang's workers until it first starts.
    fn resize(&mut self, job: usize, plan: &Plan) {
        let width = self.random.u32(1..=plan.widest());
        if plan.is_gated() {
            self.try_patch(&plan.key(), json!({"spec": {"replicas": width}}));
            return;
        } else if plan.fewest.is_some() {
            // muster does not read it.
            let workers = json!({"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": width}}}});
            self.try_patch(&plan.inner_key(), workers);
            return;
        } else if !plan.is_gang() {
            self.excuse(job, if plan.is_wrapped { Reason::Tampered } else { Reason::Asked });
            self.try_patch(&plan.inner_key(), json!({"spec": {"parallelism": width}}));
            return;
        }
        let is_new = self.job_object(job).is_some_and(|it| it["metadata"]["generation"] == 1);
        let workers = json!({"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": width - 1}}}});
        if is_new && !plan.is_wrapped && plan.ranks.min(width) > 1 && self.try_patch(&plan.key(), workers) {
            (self.plans[job].ranks, self.plans[job].width) = (width, width);
        }
    }

    fn delete_some_pod(&mut self, job: usize) {
        let Some(pod) = self.random.choice(self.pods_of(job)) else { return };
        let is_forced = self.random.u8(..3) == 0;
        if !is_finished(&pod) {
            self.excuse(job, Reason::Tampered);
            self.checker.unfenced.extend(is_forced.then(|| pod.uid().into()));
        }
        self.act(Verb::Delete, &key_of(&pod), json!({"gracePeriodSeconds": is_forced.then_some(0)}));
    }

    /// Changes nothing but an object's version.
    pub(super) fn touch(&mut self, key: &Key) {
        let note = json!({"example.com/seen": self.api.version.to_string()});
        self.act(Verb::Patch, key, json!({"metadata": {"annotations": note}}));
    }

    /// Says whether the webhooks let it through.
    pub(super) fn try_patch(&mut self, key: &Key, patch: Value) -> bool {
        self.request(Actor::Others, Verb::Patch, key, &patch).is_ok()
    }

    fn patch_for_a_while(&mut self, key: Key, patch: Value, undo: Value) {
        self.act(Verb::Patch, &key, patch);
        let slowest = if self.random.bool() { 2000 } else { 120_000 };
        self.after(10..slowest, Action::Undo(key, undo));
    }

    /// All but that of an array's member, without which the member is made again.
    pub(super) fn strip_finalizers(&mut self, key: &Key) {
        let all = self.api.get(key).map_or(&[][..], |it| it.items("/metadata/finalizers"));
        let kept = all.iter().find(|it| **it == names::ARRAY_FINALIZER).map(|it| json!([it]));
        self.act(Verb::Patch, key, json!({"metadata": {"finalizers": kept}}));
    }

    /// Sometimes past its finalizers.
    pub(super) fn delete(&mut self, key: &Key) {
        self.act(Verb::Delete, key, json!({}));
        if self.mishap(2) {
            self.strip_finalizers(key);
        }
    }
}
