//! Sorts a job's pods into groups: one for a bare job, and one for each component of an AppWrapper.

use crate::api::conditions;
use crate::api::config::Config;
use crate::api::policy::Policy;
use crate::controller::entry::Objects;
use crate::jobs::Job;
use crate::jobs::kinds::Report;
use crate::lifecycle::group::Group;
use crate::lifecycle::layout::{self, Layout};
use crate::lifecycle::pods::JobPods;
use crate::lifecycle::resize::{self, Size};
use crate::lifecycle::workload::{ADMITTED, is_reserved};
use crate::model::Pod;
use crate::operators::appwrapper;
use crate::translate::count;

/// The layout, and the generation of the job from which it was read.
pub type Layouts = (Option<i64>, Vec<Layout>);

/// Thousands of jobs may wait, and their templates are not parsed until they run.
pub fn layouts(objects: &Objects, has_pods: bool, known: Option<Layouts>) -> Option<Layouts> {
    let is_deployed = objects.wrapper().is_some_and(appwrapper::is_deployed);
    let is_reserved = objects.workload.as_deref().is_some_and(is_reserved);
    let runs = |job: &&Job| {
        if job.is_gated() { is_reserved } else { has_pods || is_deployed || !job.is_suspended() }
    };
    let job = objects.job().filter(|job| runs(job) && !job.is_dispatched())?;
    let generation = job.meta().generation;
    known.filter(|known| known.0 == generation).or_else(|| {
        let layout = match objects.wrapper() {
            Some(wrapper) => wrapper.spec.components.iter().map(Layout::of_component).collect(),
            None => vec![Layout::of_job(job)],
        };
        Some((generation, layout))
    })
}

pub fn policy(objects: &Objects, config: &Config) -> Policy {
    let annotations = objects.job().and_then(|job| job.meta().annotations.as_ref());
    Policy::of(annotations.unwrap_or(&Default::default()), config).0
}

pub fn groups<'a>(
    objects: &Objects,
    layout: &[Layout],
    pods: &JobPods<'a>,
    size: Option<&Size>,
) -> Vec<Group<'a>> {
    let mut groups = as_declared(objects, layout, pods);
    if let Some(set) = objects.workload.as_deref().and_then(resize::pod_set)
        && let Some(at) = layout::position(layout, Some(&set.name))
    {
        // Its Workers are its last pod set, and it may have a Master before them.
        let (group, masters) = (&mut groups[at], layout[at].pod_sets.len() as u32 - 1);
        // Once its admission is gone, it may have had as many as it can.
        let workers = size.map_or(count(set.count), Size::admitted);
        [group.size, group.due] = [workers.saturating_add(masters); 2];
        // Those that are leaving need never start.
        group.early = size.map_or(workers, |it| it.workers.len() as u32).saturating_add(masters);
        group.pods =
            group.pods.only(|pod| !(pod.is_finished() && size.is_some_and(|it| it.has_given_up(pod))));
    }
    groups
}

fn as_declared<'a>(objects: &Objects, layout: &[Layout], pods: &JobPods<'a>) -> Vec<Group<'a>> {
    let group = |each: &Layout, most: u32, pods| Group {
        traits: each.traits,
        size: each.replicas().min(most),
        early: each.early_replicas().min(most),
        due: each.due_replicas().min(most),
        ..Group::unknown(pods)
    };
    match (objects.job(), objects.wrapper()) {
        (None, _) => vec![Group::unknown(pods.clone())],
        (_, Some(wrapper)) => {
            let component = |(index, each): (usize, &Layout)| {
                let part = each.find(wrapper, index, &objects.parts);
                let own = pods.only(|pod| {
                    layout::position(layout, pod.pod_set.as_deref()) == Some(index)
                        && !(pod.is_finished() && objects.has_replaced_owner_of(pod))
                });
                let stored = wrapper.status.as_ref().and_then(|status| status.component_status.get(index));
                let left = || Report {
                    succeeded_pods: stored.and_then(|it| it.succeeded_pods),
                    ..Report::default()
                };
                Group {
                    report: part.map_or_else(left, |part| part.report.clone()),
                    is_done: appwrapper::is_component_done(wrapper, index),
                    ..group(each, part.and_then(|part| part.job.as_ref()?.pods()).unwrap_or(u32::MAX), own)
                }
            };
            layout.iter().enumerate().map(component).collect()
        }
        (Some(job), None) => {
            // A Job keeps the pods that failed before it was last requeued.
            let admitted =
                objects.workload.as_ref().and_then(|it| conditions::since(it.conditions(), ADMITTED));
            let is_current =
                |pod: &Pod| !pod.is_finished() || pod.has_succeeded() || Some(pod.created) >= admitted;
            // An elastic job may be larger than it has been admitted as yet.
            let held = objects.workload.as_ref().and_then(|it| it.admission()).filter(|_| job.is_elastic());
            let most = held.map_or(u32::MAX, |it| {
                it.pod_set_assignments.iter().filter_map(|it| it.count).map(count).sum()
            });
            let bare =
                |each| Group { report: job.report().clone(), ..group(each, most, pods.only(is_current)) };
            layout.iter().map(bare).collect()
        }
    }
}
