//! Keeps a job and its Workload in step: makes the Workload, and decides which of the two is written next.

use std::hash::BuildHasher;

use kube::ResourceExt;
use rustc_hash::FxBuildHasher;
use serde_json::json;

use super::suspension::stop;
use super::{RealPods, Reconciler, Standing};
use crate::api::kueue::Workload;
use crate::api::names;
use crate::api::write::{Target, Write};
use crate::controller::commit::Awaited;
use crate::jobs::{Job, ownership};
use crate::lifecycle::eviction::Evict;
use crate::lifecycle::history;
use crate::lifecycle::job::{self, Drift};
use crate::lifecycle::request::{Request, Waiting, pod_as_seen};
use crate::lifecycle::scale_up;
use crate::lifecycle::workload::{self, FINISHED, Owner};
use crate::model::{Cause, Pod};
use crate::operators::appwrapper::Permit;

impl Reconciler<'_> {
    /// `None` if it cannot be told yet whether the job is queued.
    pub(super) fn queue(&mut self, job: Option<&Job>, has_slots: bool) -> Option<Standing> {
        match (job, self.workload()) {
            (_, Some(workload)) => Some(self.follow(job, workload, has_slots)),
            (Some(job), None) => self.enqueue(job),
            (None, None) => None,
        }
    }

    fn enqueue(&mut self, job: &Job) -> Option<Standing> {
        let meta = job.meta();
        let is_deleted = meta.deletion_timestamp.is_some();
        let is_managed = is_deleted || *self.setup_cache.managed.get(&self.objects.namespace)?;
        let is_queued =
            job.is_queued(is_managed, self.config) || self.is_queued_for_dispatch(job, is_managed);
        // The AppWrapper controller labelled only the pods of what its components made.
        let is_adopted = !job.is_suspended()
            && !job.info().is_wrapper()
            && !job.is_gated()
            && ownership::controller(meta).is_some()
            && self.pods.all.iter().any(|pod| pod.wrapper.is_some());
        let is_free = is_deleted || is_adopted || self.has_queued_parent || job.report().outcome.is_some();
        if let Some(copy) =
            self.copy_references(job).filter(|_| !is_free && (is_queued || job.info().is_wrapper()))
        {
            self.send([copy]);
            return Some(Standing {
                queued: is_queued,
                permit: Permit::Hold,
                waiting: None,
                is_written: true,
                writes_workload: false,
            });
        }
        if is_free || !is_queued {
            let permit = if job.is_suspended() { Permit::Stop } else { Permit::Run };
            return Some(Standing {
                queued: false,
                permit,
                waiting: None,
                is_written: false,
                writes_workload: false,
            });
        }
        let draft = self.objects.draft(job, &self.setup_cache.environment, self.config);
        let stop = stop(job, draft.as_ref().unwrap_or(&Workload::default()));
        let mut waiting = match (&draft, &self.state.job_refusal) {
            (Err(flaw), _) => Some(Waiting::new(Cause::Never, flaw, "correct the job.")),
            (_, Some(why)) => {
                Some(Waiting::new(Cause::Never, &format!("its Workload is refused: {why}"), "tell an admin."))
            }
            _ => None,
        };
        match draft {
            Ok(draft) if job.prebuilt_workload().is_some() => waiting = self.adopt(&draft),
            Ok(draft) => self.create_workload(job, draft),
            Err(_) => {}
        }
        let is_written = stop.is_some();
        self.send(stop);
        Some(Standing { queued: true, permit: Permit::Stop, waiting, is_written, writes_workload: true })
    }

    /// The write that brings the job's copies of what it refers to up to date. Nothing is read off them before.
    fn copy_references(&self, job: &Job) -> Option<Write> {
        let wanted = job.has_references().then(|| self.setup_cache.referents.copy_into(job, self.watches))?;
        Some(job.target().patch(job.patch_to(&wanted)?))
    }

    fn create_workload(&mut self, job: &Job, mut draft: Workload) {
        match self.real_pods(Some(job), &draft) {
            RealPods::Known(real_pods, answered) => {
                self.state.answered = Some(answered);
                draft.annotations_mut().extend(real_pods.map(|text| (names::REAL_PODS.into(), text)));
            }
            // Its admission waits for the answer instead.
            RealPods::Pending if self.dry_runs.is_slow(&self.objects.namespace) => {}
            RealPods::Pending => return,
        }
        draft.annotations_mut().extend(workload::annotations(job.meta(), self.state.arrival));
        draft.annotations_mut().extend(history::annotations(job));
        self.send([Write::create(&self.objects.namespace, json!(draft))]);
    }

    fn follow(&mut self, job: Option<&Job>, workload: &Workload, has_slots: bool) -> Standing {
        let owner = self.owner(workload);
        let is_recorded = self.tell_history(workload, &owner);
        let live_job = job.filter(|job| !job.is_deleted() && job.outcome().is_none());
        let copy = live_job.and_then(|job| self.copy_references(job));
        let drift = live_job.filter(|_| copy.is_none()).map_or(Drift::None, |job| self.drift(job, workload));
        let is_under_notice = live_job.is_some_and(|job| self.is_under_notice(job, workload));
        let awaits_verdict =
            !is_under_notice && live_job.is_some_and(|job| self.awaits_verdict(job, workload, &owner));
        let is_matched = drift == Drift::None && copy.is_none();
        let job_write = live_job
            .filter(|_| !awaits_verdict && !is_under_notice)
            .and_then(|job| self.start_or_stop(job, workload, is_matched))
            .or(copy);
        let has_ended = job.is_some_and(|job| job.outcome().is_some());
        // Its manager would act on a reason that a dry run then proves wrong.
        let real_pods = self.is_offer().then(|| self.sync_real_pods(None, workload)).flatten();
        let is_unknown = self.is_offer() && self.state.answered.is_none() && !workload::is_reserved(workload);
        let waiting = (live_job.and_then(|job| self.prebuilt_has_ended(job)))
            .or_else(|| live_job.and_then(|job| self.others_hold(job)))
            .or_else(|| self.route.as_ref()?.waiting.clone())
            .or_else(|| workload::own_reason(workload, &owner))
            .or_else(|| self.reason(workload))
            .map(|waiting| self.blame_gate(workload, waiting))
            .filter(|_| !has_ended && !is_unknown);
        let workload_write = match drift {
            Drift::Patch(write) => Some(write),
            _ if awaits_verdict => None,
            _ if real_pods.is_some() => real_pods,
            _ if let Some(awaited) = self.state.commit.awaits() => live_job
                .filter(|_| awaited == Awaited::DryRun)
                .and_then(|job| self.sync_real_pods(Some(job), workload)),
            Drift::None | Drift::Readmit => self
                .store_status(workload, &owner, waiting.as_ref(), is_recorded)
                .or_else(|| {
                    workload::sync_annotations(workload, job.map(|job| job.meta()), self.state.arrival)
                })
                .or_else(|| self.sync_real_pods(Some(live_job?), workload)),
        };
        let estimate = self.state.estimate;
        let workload_write = workload_write.or_else(|| {
            // Only a new Workload can run a job that its finished one did not see to the end.
            let is_spent =
                workload::holds(workload, FINISHED) && workload.metadata.deletion_timestamp.is_none();
            let runs_again = live_job.is_some_and(|job| self.is_idle(job) && !self.is_prebuilt(job));
            // Nothing else would collect the Workload of a replica that has been scaled away.
            let is_left = owner == Owner::Gone && workload.annotations().contains_key(names::WORKLOAD_INDEX);
            if is_spent && (runs_again || is_left) && !self.has_pods() {
                return Some(Target::of(workload).delete());
            }
            job::show_estimate(Target::of(workload), workload.metadata.annotations.as_ref(), estimate)
        });
        // The write that records a failure also lets the pods go.
        let has_failed =
            matches!(&owner, Owner::Job(job) if job.failure.is_some()) && workload::may_run(workload);
        let keep_log = job.filter(|_| has_failed).map(|job| self.keep_log(job)).unwrap_or_default();
        let writes_workload = workload_write.is_some();
        self.sequences.push(vec![keep_log, workload_write.map(Request::Write).into_iter().collect()]);
        if job.is_none() && owner == Owner::Gone {
            self.delete_orphans();
        }
        let job_write = job_write.or_else(|| {
            let job = live_job.filter(|job| !job.is_gated())?;
            job::show_estimate(job.target(), job.meta().annotations.as_ref(), estimate)
        });
        // No pod is released into a slot that this same batch gives back, as it does all those of a deleted job.
        let gives_back = matches!(&owner, Owner::Job(job) if job.reclaimable != workload.reclaimable_pods());
        let runs_on = is_under_notice || awaits_verdict || workload::may_run(workload);
        let permit = if runs_on && live_job.is_some_and(|job| self.has_notice(job)) {
            Permit::Notice
        } else if awaits_verdict {
            Permit::Hold
        } else if !workload::may_run(workload) || job.is_some_and(|job| job.is_suspended()) {
            Permit::Stop
        } else if has_slots && self.state.assumed.is_empty() && !gives_back && owner != Owner::Gone {
            Permit::Run
        } else {
            Permit::Hold
        };
        let is_written = job_write.is_some();
        let stopping = live_job.filter(|job| is_written && permit == Permit::Stop && !job.is_suspended());
        let keep_log = stopping.map(|job| self.keep_log(job)).unwrap_or_default();
        self.sequences.push(vec![keep_log, job_write.map(Request::Write).into_iter().collect()]);
        Standing { queued: true, permit, waiting, is_written, writes_workload }
    }

    /// The scheduler's reason for not admitting it.
    fn reason(&mut self, workload: &Workload) -> Option<Waiting> {
        let synced = self
            .state
            .synced
            .as_ref()
            .filter(|_| !workload::may_run(workload) && self.state.assumed.is_empty())?;
        if self.state.waiting.is_none() && !synced.is_charged && !self.scheduler.is_busy() {
            self.state.waiting = self.scheduler.blocker(&synced.workload.id).as_ref().map(Waiting::from);
        }
        self.state.waiting.clone().map(|waiting| scale_up::explain(waiting, workload, &mut self.clock))
    }

    fn drift(&mut self, job: &Job, workload: &Workload) -> Drift {
        if let Some(write) = self.sync_size(job) {
            return Drift::Patch(write);
        }
        let (meta, is_reserved) = (job.meta(), workload::is_reserved(workload));
        let inputs =
            (meta.generation, &meta.labels, &meta.annotations, workload.metadata.generation, is_reserved);
        let digest = Some(FxBuildHasher.hash_one(inputs));
        if self.state.matched == digest || workload::holds(workload, FINISHED) {
            return Drift::None;
        }
        let draft = self.objects.draft(job, &self.setup_cache.environment, self.config);
        self.state.flaw = draft.as_ref().err().cloned();
        let drift = match draft {
            Ok(_) if job.outgrows(workload) && is_reserved => Drift::Readmit,
            Ok(draft) if self.is_prebuilt(job) => self.prebuilt_drift(job, workload, &draft),
            Ok(draft) => match job::drift(job, workload, &draft, self.state.new_priority) {
                Drift::None => history::follow_program(job, workload).map_or(Drift::None, Drift::Patch),
                drift => drift,
            },
            Err(_) if job.has_references() && !job.is_suspended() => Drift::None,
            Err(_) if is_reserved && !job.info().is_wrapper() && !job.info().is_pod() => Drift::Readmit,
            Err(_) => Drift::None,
        };
        match drift {
            Drift::None => (self.state.matched, self.state.new_priority) = (digest, false),
            Drift::Readmit => self.evict(Evict::changed()),
            Drift::Patch(_) => {}
        }
        drift
    }

    /// Takes the admission away, unless that has been done or decided already.
    pub(super) fn evict(&mut self, evict: Evict) {
        let is_held = |workload: &Workload| {
            workload::is_reserved(workload)
                && !workload::holds(workload, workload::EVICTED)
                && !workload::holds(workload, FINISHED)
        };
        if self.workload().is_some_and(is_held) {
            self.state.assumed.evict.get_or_insert(evict);
        }
    }

    /// The garbage collector can take most of a minute to notice a new kind of owner. A pod that has
    /// been orphaned on purpose is at a later version, and so is spared.
    fn delete_orphans(&mut self) {
        let is_owned = |pod: &&Pod| pod.owner.as_ref().is_some_and(|owner| owner.uid == self.objects.id);
        let pods = self.pods.unfinished().filter(is_owned).filter(|pod| !pod.is_terminating());
        let deletes: Vec<Write> = pods.map(|pod| pod_as_seen(pod).delete()).collect();
        self.send(deletes);
        self.force_out();
    }
}
