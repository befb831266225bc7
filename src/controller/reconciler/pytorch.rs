//! Drives a PyTorchJob's reconciler. A queued job's pods are created already pinned to their slots.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;

use super::Reconciler;
use crate::api::appwrapper::Phase;
use crate::api::names;
use crate::api::pytorchjob::PyTorchJob;
use crate::api::write::{Target, Write};
use crate::controller::watches::{autoscaler, service};
use crate::jobs::{Job, section};
use crate::lifecycle::request::{Request, Sequence, Waiting, pod_as_seen};
use crate::lifecycle::slots::{self, FreeSlots};
use crate::lifecycle::workload;
use crate::model::{Name, Pod};
use crate::operators::appwrapper::is_component_done;
use crate::operators::pytorch::{self, NewPod, Plan};
use crate::translate::count;

/// Pods are made a few at first, so that a job whose pods are refused costs a few writes.
const FIRST_PODS: usize = 8;

/// How much of its plan a PyTorchJob may carry out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leeway {
    /// Its status alone.
    Report,
    /// All but deleting itself.
    Run,
    All,
}

/// The pod set of each role, by the role's name in lower case.
pub type Roles<'a> = BTreeMap<String, &'a str>;

impl Reconciler<'_> {
    pub(super) fn operates(&self, job: &Job) -> bool {
        pytorch::operates(job, self.config)
    }

    /// `roles` is `None` for a job that is not queued.
    pub(super) fn run_torch_job(
        &mut self,
        whole: &Job,
        roles: Option<&Roles>,
        waiting: Option<&Waiting>,
        leeway: Leeway,
        slots: Option<&mut FreeSlots>,
    ) {
        let Some(job) = whole.typed::<PyTorchJob>() else { return };
        let uid = job.metadata.uid.as_deref().unwrap_or_default();
        let is_own = |pod: &&Pod| pod.owner.as_ref().is_some_and(|owner| *owner.uid == *uid);
        let size =
            self.size.filter(|size| roles.is_some_and(|all| all.values().any(|it| **it == *size.pod_set)));
        let is_leaving = |pod: &&Pod| self.is_running(whole) && size.is_some_and(|size| size.is_leaving(pod));
        // They have notice, and `see_off_workers` deletes them.
        let (leaving, pods): (Vec<&Pod>, Vec<&Pod>) =
            self.pods.all.iter().copied().filter(is_own).partition(is_leaving);
        let kept = self.services.of(&self.objects.id).filter(|_| self.objects.wrapper().is_some());
        let kept = kept.filter(|(_, serves)| ***serves == *whole.name());
        let mut services: Vec<_> = self.services.of(uid).chain(kept).map(|(name, _)| name.clone()).collect();
        services.retain(|name| leaving.iter().all(|pod| pod.name != *name));
        let collected: Vec<&Pod> = self.pods.departed.iter().copied().filter(is_own).collect();
        let admitted = roles.map(|roles| self.admitted(roles));
        let seen = pytorch::Seen {
            job,
            pods: &pods,
            collected: &collected,
            success_grace: self.policy.success_grace,
            is_done: self.is_on_record_as_done(uid),
            services: &services,
            has_autoscaler: self.autoscalers.of(uid).next().is_some(),
            admitted: admitted.as_ref(),
            workers: size.map(|size| &size.workers),
        };
        let now = self.clock.now;
        let mut plan = if self.operates(whole) && !whole.is_deleted() {
            pytorch::step(&seen, self.config, now)
        } else {
            Plan::default()
        };
        if let Some(at) = plan.wake_at {
            self.clock.reached(at);
        }
        let mut status = plan.status.take().or_else(|| job.status.clone());
        status.iter_mut().for_each(|status| pytorch::show_waiting(status, waiting, now));
        let target = Target::of(job);
        let mut report: Sequence = Vec::new();
        if let Some(status) = status.filter(|status| Some(status) != job.status.as_ref()) {
            let notes = plan
                .events
                .iter()
                .map(|note| Request::Note(target.event(note.warning, note.reason, &note.message, now)));
            let keep_log = if plan.erases_logs { self.keep_log(whole) } else { Vec::new() };
            report =
                vec![keep_log, vec![Request::Write(target.clone().put_status(&status))], notes.collect()];
        }
        if leeway == Leeway::Report || (plan.status_first && !report.is_empty()) {
            return self.sequences.push(report);
        }
        // The status says for which generation the autoscaler was applied.
        report.insert(
            0,
            plan.apply_autoscaler
                .take()
                .map(|body| Request::Write(Write::apply(&target.namespace, body)))
                .into_iter()
                .collect(),
        );
        self.sequences.push(report);
        self.send((plan.delete_job && leeway == Leeway::All).then(|| target.any_version().delete()));
        self.carry_out(job, &pods, plan, roles, slots);
    }

    fn is_on_record_as_done(&self, component: &str) -> bool {
        let index = self.objects.parts.iter().find(|it| it.target.uid == component).and_then(|it| it.index);
        self.objects.wrapper().is_some_and(|wrapper| {
            wrapper.phase() == Some(Phase::Succeeded)
                || index.is_some_and(|at| is_component_done(wrapper, at))
        })
    }

    /// How many pods each role may have. An evicted job keeps its pods until it is suspended.
    fn admitted(&self, roles: &Roles) -> BTreeMap<String, u32> {
        let admitted =
            self.workload().filter(|w| workload::is_reserved(w) && workload::holds(w, workload::ADMITTED));
        let count_of = |pod_set: &str| {
            let assignment =
                admitted?.admission()?.pod_set_assignments.iter().find(|each| each.name == pod_set)?;
            assignment
                .count
                .or_else(|| Some(admitted?.spec.pod_sets.iter().find(|set| set.name == pod_set)?.count))
                .map(count)
        };
        roles.iter().filter_map(|(role, pod_set)| Some((role.clone(), count_of(pod_set)?))).collect()
    }

    fn carry_out(
        &mut self,
        job: &PyTorchJob,
        pods: &[&Pod],
        plan: Plan,
        roles: Option<&Roles>,
        mut slots: Option<&mut FreeSlots>,
    ) {
        let namespace = &self.objects.namespace;
        let delete_service = |name: &str| self.services.delete(service(), namespace, name);
        let unwanted: BTreeSet<&Name> = plan.delete_pods.iter().collect();
        let unwanted = pods.iter().filter(|pod| unwanted.contains(&pod.name));
        let mut deletes: Vec<Write> = unwanted.map(|pod| pod_as_seen(pod).delete()).collect();
        deletes.extend(plan.delete_services.iter().filter_map(|name| delete_service(name)));
        deletes.extend(
            self.autoscalers
                .delete(autoscaler(), namespace, &job.name_any())
                .filter(|_| plan.delete_autoscaler),
        );
        // An earlier job of this name may have left Services, orphaned or not yet collected.
        let names = plan.create_services.iter().filter_map(|body| body["metadata"]["name"].as_str());
        let stale: Vec<Write> = names.filter_map(delete_service).collect();
        let new_pods = plan.create_pods.into_iter().filter_map(|pod| match roles {
            Some(roles) => self.pinned(pod, roles, slots.as_deref_mut()?),
            None => Some(pod.body),
        });
        let create = |body| Request::Write(Write::create(namespace, body));
        // Pods go first, since they take far longer to start. The Service that every rank looks up goes beside them.
        let (mut new_pods, mut services) =
            (new_pods.map(create), plan.create_services.into_iter().map(create));
        let trial = usize::from(self.state.attempt.observed.pod_refusal.is_some());
        let first_service = if stale.is_empty() && trial == 0 { services.next() } else { None };
        let stages = vec![
            new_pods.by_ref().take(trial).collect(),
            new_pods.by_ref().take(FIRST_PODS).collect(),
            new_pods.collect(),
            stale.into_iter().map(Request::Write).collect(),
            services.collect(),
        ];
        self.sequences.extend(first_service.map(|service| vec![vec![service]]));
        self.sequences.push(stages);
        self.send(deletes);
    }

    fn pinned(
        &self,
        NewPod { role, index, mut body }: NewPod,
        roles: &Roles,
        slots: &mut FreeSlots,
    ) -> Option<serde_json::Value> {
        let pod_set = *roles.get(&*role)?;
        slots::release(&mut body["spec"], &slots.take(pod_set, Some(index))?);
        // The template has both, unless someone has edited them out.
        section(&mut body, &["metadata", "labels"]).insert(names::POD_SET.into(), pod_set.into());
        section(&mut body, &["metadata", "annotations"])
            .insert(names::WORKLOAD.into(), self.workload()?.name_any().into());
        Some(body)
    }
}
