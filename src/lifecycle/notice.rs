//! Notice before a planned stop: telling pods, seeing them answer, and nodes that are about to go.
//!
//! A notice is never withdrawn. Its deadline is stored before any pod hears of it, in the Workload for
//! a whole job and on the pod for a single one, so a new leader keeps it.

use super::group::Group;
use super::pods::JobPods;
use super::request::{Clock, pod_as_seen};
use super::tracking;
use crate::api::names;
use crate::api::write::Write;
use crate::model::{Effect, Loss, Name, Pod, PodPhase, Span, Taint, Time, after};

/// The taints with which autoscalers and clouds say that they are about to take a node away.
const FAREWELLS: [&str; 6] = [
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "aws-node-termination-handler/scheduled-maintenance",
];

/// The write that tells a pod when it will be stopped, unless it has been told.
///
/// It also takes the pod out of its Job's count. Its exit would otherwise spend the Job's
/// `backoffLimit`, and the Job's failure would stop the ranks that still save.
pub fn tell(pod: &Pod, stop_at: Time) -> Option<Write> {
    if pod.stop_at.is_some() || pod.is_finished() {
        return None;
    }
    let stop_at = stop_at.to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
    let mut patch = tracking::untracked(pod).unwrap_or_default();
    patch["metadata"]["annotations"][names::STOP_AT] = stop_at.into();
    Some(pod_as_seen(pod).patch(patch))
}

/// Whether a pod has exited since it was `given` notice. Its kubelet may have started it again.
pub fn has_answered(pod: &Pod, given: Time) -> bool {
    let has_restarted = pod.waiting.as_deref() == Some("CrashLoopBackOff")
        || (pod.restarts > 0 && pod.started >= Some(given));
    let has_failed = pod.exits.iter().any(|exit| !exit.init && exit.code != 0 && exit.at >= Some(given));
    pod.stop_at.is_some() && (pod.is_finished() || has_restarted || has_failed)
}

pub fn is_saving(pod: &Pod, given: Time) -> bool {
    pod.phase == PodPhase::Running && !has_answered(pod, given)
}

impl JobPods<'_> {
    /// Whether a pod that can be heard from may still be saving.
    pub fn any_is_saving(&self, given: Time) -> bool {
        self.unfinished().any(|pod| is_saving(pod, given) && !self.is_out_of_reach(pod))
    }

    /// Whether the pods that were told to stop by then have exited by themselves, as they do once they have saved.
    pub fn have_saved(&self, given: Time, stop_at: Time) -> bool {
        let mut told = self.everyone().filter(|pod| pod.stop_at == Some(stop_at)).peekable();
        told.peek().is_some() && told.all(|pod| has_answered(pod, given))
    }
}

impl Group<'_> {
    /// A gang that lacks a rank has nothing to save, or cannot.
    pub fn can_save(&self) -> bool {
        let pods = &self.pods;
        let still_runs = |pod: &Pod| pods.unfinished().any(|it| it.uid == pod.uid);
        let lacks_a_rank = || {
            pods.count(PodPhase::Pending) > 0
                || pods.unfinished().any(|pod| pods.is_out_of_reach(pod))
                || !self.unreplaced().all(still_runs)
        };
        pods.count(PodPhase::Running) > 0 && !(self.is_gang() && lacks_a_rank())
    }
}

/// How long before the end of a run of this length its notice begins. A job that was told as it
/// started would never do any work.
pub fn lead(notice: Span, run: Span) -> Span {
    if notice < run { notice } else { run / 2 }
}

/// The taints of a node that may mean its end, each with when it was first seen.
pub fn omens(taints: &[Taint], known: &[(Name, Time)], now: Time) -> Vec<(Name, Time)> {
    let is_omen = |taint: &&Taint| {
        FAREWELLS.contains(&&*taint.key)
            || (taint.effect == Effect::NoExecute && Loss::ALL.iter().all(|loss| loss.taint() != taint.key))
    };
    let seen = |key: &str| known.iter().find(|known| *known.0 == *key).map_or(now, |known| known.1);
    taints.iter().filter(is_omen).map(|taint| (taint.key.as_str().into(), seen(&taint.key))).collect()
}

/// Why a pod that still runs must leave its node soon.
#[derive(Debug, PartialEq, Eq)]
pub struct Departure {
    pub message: String,
    /// When it will be stopped whatever muster does, if that is known.
    pub deadline: Option<Time>,
}

impl JobPods<'_> {
    /// Every sign that a node is about to go is read here. `None` until the notice is due.
    pub fn departure(&self, pod: &Pod, notice: Span, clock: &mut Clock) -> Option<Departure> {
        let node =
            pod.node.as_ref().filter(|_| pod.phase == PodPhase::Running && !self.is_out_of_reach(pod))?;
        let health = self.node_of(pod)?;
        if pod.is_terminating() {
            let message = format!("the cluster is taking pod {} off node {node}", pod.name);
            let is_drained = pod.disruption.is_some() || health.cordoned;
            return is_drained.then_some(Departure { message, deadline: pod.deleted_by });
        }
        health.omens.iter().find_map(|(key, seen)| {
            let tolerated = pod.tolerates_briefly.iter().find(|(own, _)| own.is_empty() || own == key);
            // One that came after the taint tolerates it, and would be sent away again and again.
            let was_there = pod.created <= *seen;
            let deadline = tolerated.map(|(_, span)| after(pod.created.max(*seen), *span));
            let is_due = match tolerated.zip(deadline) {
                _ if was_there && FAREWELLS.contains(&&**key) => true,
                Some(((_, span), deadline)) => {
                    clock.reached(after(deadline, -if was_there { notice } else { lead(notice, *span) }))
                }
                None => false,
            };
            is_due.then(|| Departure {
                message: format!("node {node} is about to go: it has the taint {key}"),
                deadline,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::{at, failed, gang, healthy, ranks, running, succeeded};
    use super::*;

    fn told(pod: Pod) -> Pod {
        Pod { stop_at: Some(at(400)), ..pod }
    }

    #[test]
    fn a_pod_answers_by_exiting_even_if_its_kubelet_starts_it_again() {
        let restarted = |second| Pod { restarts: 1, started: Some(at(second)), ..running("rank", "a") };
        let backing_off = Pod { waiting: Some("CrashLoopBackOff".into()), ..running("rank", "a") };
        let with_sidecar = Pod { phase: PodPhase::Running, ..failed("rank", "a", 75, 110) };
        for pod in
            [failed("rank", "a", 75, 110), succeeded("rank", "a"), restarted(110), backing_off, with_sidecar]
        {
            assert!(!has_answered(&pod, at(100)) && has_answered(&told(pod), at(100)));
        }
        assert!([running("rank", "a"), restarted(50)].into_iter().all(|pod| is_saving(&told(pod), at(100))));
    }

    #[test]
    fn a_job_has_saved_only_once_every_rank_has_exited() {
        let nodes = healthy(&["a", "b"]);
        let mut pods = [told(failed("master", "a", 75, 110)), told(running("worker", "b"))];
        let state = |pods: &[Pod]| {
            let gang = gang(pods, &nodes);
            (gang.any_is_saving(at(100)), gang.have_saved(at(100), at(400)))
        };
        assert_eq!(state(&pods), (true, false));
        pods[1] = told(failed("worker", "b", 75, 120));
        assert_eq!(state(&pods), (false, true));
    }

    #[test]
    fn a_gang_that_lacks_a_rank_gets_no_notice() {
        let nodes = healthy(&["a", "b"]);
        let can_save = |worker| ranks(2, &[running("master", "a"), worker], &nodes).can_save();
        let pending = Pod { phase: PodPhase::Pending, ..running("worker", "b") };
        let workers =
            [running("worker", "b"), pending, failed("worker", "b", 1, 5), running("worker", "gone")];
        assert_eq!(workers.map(can_save), [true, false, false, false]);
    }

    #[test]
    fn a_node_is_about_to_go_if_a_taint_says_so_or_will_evict_the_pod() {
        let departure = |key: &str, effect, created, second| {
            let (mut nodes, mut clock) = (healthy(&["a"]), Clock::new(at(second)));
            let taint = Taint { key: key.into(), value: String::new(), effect };
            nodes.get_mut("a").unwrap().omens = omens(&[taint], &[], at(100));
            let tolerates_briefly = vec![("repair".into(), Span::seconds(600))];
            let pod = Pod { created: at(created), tolerates_briefly, ..running("rank", "a") };
            let found = gang(&[], &nodes).departure(&pod, Span::seconds(60), &mut clock);
            (found.map(|it| it.deadline), clock.wake_at)
        };
        assert_eq!(departure(FAREWELLS[0], Effect::NoSchedule, 0, 100), (Some(None), None));
        assert_eq!(departure(FAREWELLS[0], Effect::NoSchedule, 200, 300), (None, None));
        assert_eq!(departure("repair", Effect::NoSchedule, 0, 100), (None, None));
        assert_eq!(departure("repair", Effect::NoExecute, 0, 100), (None, Some(at(640))));
        assert_eq!(departure("repair", Effect::NoExecute, 0, 640), (Some(Some(at(700))), None));
        assert_eq!(departure("for-ever", Effect::NoExecute, 0, 640), (None, None));
    }
}
