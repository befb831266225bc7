//! Keeps a gang waiting, whole, while its namespace's ResourceQuotas would refuse some of its pods.
//!
//! The scheduler does not know these quotas, so that a job can still preempt the jobs that fill them.
//! Each of its admissions is checked before it is stored, and withdrawn if it does not fit.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Reconciler;
use crate::api::kueue::{Admission, PodSet, Workload};
use crate::controller::commit::{Awaited, Commit};
use crate::lifecycle::{placeholder, resize, workload};
use crate::model::{Blocker, Cause, Name, Span, after};
use crate::translate::count;
use crate::translate::resource_quota::{self, Demand, Extent, Shortage};

/// How long an admission waits for a ResourceQuota's status to catch up with pods that have gone.
const STATUS_LAG: Span = Span::seconds(2);

#[derive(Default)]
struct Namespace {
    /// By job.
    admitted: BTreeMap<Name, Vec<Demand>>,
    waiting: BTreeSet<Name>,
}

/// For the namespaces that have a ResourceQuota.
#[derive(Default)]
pub struct Promises {
    namespaces: HashMap<Name, Namespace>,
    /// Jobs that may fit now.
    pub woken: BTreeSet<Name>,
}

impl Promises {
    pub fn wake(&mut self, namespace: &Name) {
        if let Some(known) = self.namespaces.get_mut(namespace) {
            self.woken.append(&mut known.waiting);
        }
    }

    pub fn forget(&mut self, namespace: &Name, entry: &Name) {
        let Some(known) = self.namespaces.get_mut(namespace) else { return };
        if known.admitted.remove(entry).is_some() {
            self.woken.append(&mut known.waiting);
        }
        if known.admitted.is_empty() && known.waiting.is_empty() {
            self.namespaces.remove(namespace);
        }
    }
}

impl Reconciler<'_> {
    fn is_capped(&self) -> bool {
        !self.setup_cache.environment.resource_quotas_in(&self.objects.namespace).is_empty()
            && !self.is_dispatched()
    }

    /// `counts` are the pods that each pod set is promised.
    fn demands(&mut self, workload: &Workload, counts: &[u32]) -> Vec<Demand> {
        let Some(translation) = &mut self.state.translation else { return Vec::new() };
        let (environment, objects, config) = (&self.setup_cache.environment, self.objects, self.config);
        let component = |kind: &str, name: &str| objects.job()?.component(kind, name);
        let pods = translation
            .demands
            .get_or_insert_with(|| resource_quota::pod_demands(workload, &component, environment, config));
        let mut services = self.services.of(&objects.id).count() as u32;
        let sets = pods.iter().zip(&workload.spec.pod_sets).zip(counts).map(|((pod, set), promised)| {
            let existing =
                self.pods.unfinished().filter(|pod| pod.pod_set.as_deref() == Some(&set.name)).count();
            let existing = existing
                + self.placeholders.iter().filter(|pod| placeholder::stands_for(pod, &set.name)).count();
            let kept_services = services.min(count(set.count));
            services -= kept_services;
            Demand { pod: pod.clone(), promised: *promised, existing: existing as u32, kept_services }
        });
        sets.collect()
    }

    fn shortage(&mut self, workload: &Workload, counts: &[u32]) -> Option<Shortage> {
        let (id, namespace) = (&self.objects.id, &self.objects.namespace);
        let own = self.is_capped().then(|| self.demands(workload, counts))?;
        let known = self.promises.namespaces.entry(namespace.clone()).or_default();
        let others: Vec<&Demand> =
            known.admitted.iter().filter(|(other, _)| *other != id).flat_map(|(_, all)| all).collect();
        let quotas = self.setup_cache.environment.resource_quotas_in(namespace).into_iter();
        let shortage = quotas
            .filter_map(|(name, quota)| quota.shortage(name, &own, &others))
            .min_by_key(|it| it.extent)?;
        known.waiting.insert(id.clone());
        Some(shortage)
    }

    /// The pods still needed of those that each pod set is admitted with.
    fn counts(&self, workload: &Workload, admission: Option<&Admission>) -> Vec<u32> {
        let needed =
            self.state.translation.as_ref().and_then(|translation| translation.pod_sets.as_ref().ok());
        let sets =
            needed.into_iter().flatten().zip(&workload.spec.pod_sets).map(
                |(set, declared)| match admission {
                    Some(admission) => {
                        let assignment =
                            admission.pod_set_assignments.iter().find(|it| it.name == declared.name);
                        assignment.and_then(|it| it.count).map_or(set.count, count).min(set.count)
                    }
                    None => set.min_count.unwrap_or(set.count),
                },
            );
        sets.collect()
    }

    pub(super) fn exceeds_resource_quotas(&mut self, admission: &Admission) -> bool {
        self.workload().is_some_and(|it| self.shortage(it, &self.counts(it, Some(admission))).is_some())
    }

    /// The most pods that the elastic pod set may have, in a namespace that has a ResourceQuota.
    pub(super) fn most_within_resource_quotas(&mut self, workload: &Workload, set: &PodSet) -> Option<u32> {
        let at =
            workload.spec.pod_sets.iter().position(|it| it.name == set.name).filter(|_| self.is_capped())?;
        let mut counts = self.counts(workload, workload.admission());
        let held = *counts.get(at)?;
        let more = Vec::from_iter(held + 1..=count(set.count)).partition_point(|pods| {
            counts[at] = *pods;
            self.shortage(workload, &counts).is_none()
        });
        Some(held + more as u32)
    }

    /// Holds back or withdraws an admission that has not been sent, and records what is promised.
    pub(super) fn check_resource_quotas(&mut self, workload: &Workload) {
        let now = self.clock.now;
        if let (Some(grant), Commit::Unsent { .. }) = (&self.state.assumed.grant, &self.state.commit) {
            let counts = self.counts(workload, Some(&grant.admission));
            let shortage = self.shortage(workload, &counts);
            let since = match self.state.commit.awaits() {
                Some(Awaited::ResourceQuota { since }) => since,
                _ => now,
            };
            if let Commit::Unsent { awaits, .. } = &mut self.state.commit {
                *awaits = shortage.as_ref().map(|_| Awaited::ResourceQuota { since });
            }
            if shortage.is_some_and(|it| {
                it.extent != Extent::ByStatus || self.clock.reached(after(since, STATUS_LAG))
            }) {
                self.state.withdraw_grant();
                // An elastic gang is tried again with fewer pods, if its fewest fit.
                self.state.capped =
                    Some(resize::pod_set(workload).map_or(counts, |_| self.counts(workload, None)));
            }
        }
        let (id, namespace) = (&self.objects.id, &self.objects.namespace);
        let granted = self.state.assumed.grant.as_ref().map(|grant| &grant.admission);
        let held = self.state.assumed.moved.as_ref().or(workload.admission());
        let admission = granted.or(held.filter(|_| workload::is_reserved(workload)));
        let Some(admission) = admission.filter(|_| self.is_capped()) else {
            return self.promises.forget(namespace, id);
        };
        let mut counts = self.counts(workload, Some(admission));
        if granted.is_none()
            && [workload::EVICTED, workload::FINISHED].iter().any(|end| workload::holds(workload, end))
        {
            counts.fill(0);
        }
        let demands = self.demands(workload, &counts);
        let known = self.promises.namespaces.entry(namespace.clone()).or_default();
        if known.admitted.insert(id.clone(), demands.clone()).is_some_and(|before| before != demands) {
            self.promises.wake(namespace);
        }
    }

    /// What keeps a waiting workload from being tried: it is too large, or was found not to fit.
    pub(super) fn resource_quota_obstacle(&mut self, workload: &Workload) -> Option<Blocker> {
        let capped = self.state.capped.take();
        let counts = capped.clone().unwrap_or_else(|| self.counts(workload, None));
        let shortage =
            self.shortage(workload, &counts).filter(|it| capped.is_some() || it.extent == Extent::Always)?;
        self.state.capped = capped;
        let advice = match shortage.extent {
            Extent::Always => "make the job smaller, or have an admin raise that quota.",
            _ => "wait for other pods in the namespace to end, or have an admin raise that quota.",
        };
        Some(Blocker::Outside {
            cause: Cause::ResourceQuota,
            message: shortage.message,
            advice: advice.into(),
        })
    }
}
