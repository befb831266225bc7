//! All that is said of one job. `why`, `describe` and the job's page only lay it out.

use super::evidence::{Evidence, Tail};
use super::{
    Closed, GpuSeconds, JobView, Kind, Reach, State, Why, blame, brief, commands, counted, listed, stamp,
};
use crate::api::time::to_model;
use crate::model::{Pod, PodPhase, Span, Time};

const MOST_NAMED: usize = 5;
const MOST_DEPENDENCIES: usize = 20;
const OUT_OF_MEMORY: &str = "OutOfMemory";

/// A label and its text. Commands in the text stand between backticks.
pub type Line = (&'static str, String);

pub struct Section {
    pub title: &'static str,
    /// Empty if the rows need no headings.
    pub columns: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

pub struct Report<'a> {
    pub job: &'a JobView,
    /// All that have been read, as far as `reach` goes.
    pub jobs: &'a [JobView],
    pub reach: &'a Reach,
    /// Among the nodes of its ClusterQueue.
    pub closed: &'a [Closed],
    pub evidence: &'a Evidence,
    /// What a command needs to reach the same cluster, each with a space before it.
    pub flags: &'a str,
    pub now: Time,
}

/// The job's state and its cause, as one sentence.
pub fn headline(job: &JobView) -> String {
    if let Some(cluster) = job.cluster.as_ref().filter(|_| job.cause() == "Unreachable") {
        return format!("{} was last seen in cluster {cluster}, which is unreachable.", job.name);
    }
    let state = match job.state {
        State::Running if job.has_pods_waiting => "is running, but some of its pods wait",
        State::Starting | State::Retrying if job.has_pods_waiting => "has its quota, but waits",
        _ if job.has_pods_waiting => "cannot finish stopping",
        State::Running if job.why.as_ref().is_some_and(|why| why.headline().is_some()) => "is still running",
        State::Running if job.borrowing == Some(true) => {
            "is running on borrowed quota, which its owner may take back"
        }
        State::Running if job.loan().is_some() => {
            "is running, and was admitted on borrowed quota, which its owner may take back"
        }
        State::Running => "is running",
        State::Starting => "is starting",
        State::Retrying => "is about to start again after a fault",
        State::Stopping => "is stopping",
        State::Waiting => "is waiting",
        State::Held => return format!("{} is held.", job.name),
        State::Stopped => "was stopped",
        State::Failed => "has failed",
        State::Succeeded => "has succeeded",
    };
    let because = job.why.as_ref().and_then(Why::headline).map(|cause| format!(" because {cause}"));
    let place = job.cluster.as_ref().map(|cluster| format!(", in cluster {cluster},"));
    format!("{}{} {state}{}.", job.name, place.unwrap_or_default(), because.unwrap_or_default())
}

/// Whether nodes that are out of use may be a reason for its wait.
pub fn lacks_nodes(job: &JobView) -> bool {
    job.state <= State::Waiting
        && !job.is_dispatched
        && !job.has_dead_chain()
        && matches!(
            job.cause(),
            "Quota" | "Capacity" | "Fragmentation" | "JobAhead" | "ScalingUp" | "Backoff" | "Never"
        )
}

impl<'a> Report<'a> {
    /// What it is, whatever its state.
    pub fn facts(&self) -> Vec<Line> {
        let job = self.job;
        let borrowing = job.loan().map(|loan| format!(", {loan}")).unwrap_or_default();
        let of_queue = job.gpu_seconds.and(job.local_queue());
        let of_queue = of_queue.and_then(|queue| GpuSeconds::by_queue(self.jobs).remove(&queue));
        let facts = [
            ("Reason", job.why.as_ref().map(|why| why.cause.clone())),
            ("Kind", Some(format!("{:?}", job.kind))),
            ("User", job.user.clone()),
            ("Queue", job.queue.clone()),
            ("ClusterQueue", job.cluster_queue.as_ref().map(|name| format!("{name}{borrowing}"))),
            ("Cluster", job.cluster.clone()),
            ("Priority", job.priority.map(|priority| priority.to_string())),
            ("Array", job.array.as_ref().map(|it| it.spec.to_string())),
            ("Member of", job.member_of.as_ref().map(|it| format!("{}, with index {}", it.array, it.index))),
            ("Size", Some(job.size())),
            ("Time limit", job.time_limit_seconds.map(|seconds| brief(Span::seconds(seconds.into())))),
            ("Attempt", job.attempt.map(|attempt| attempt.to_string())),
            ("Retries", Some(job.retries.to_string())),
            ("GPU time", job.gpu_seconds.map(|own| own.to_string())),
            ("Queue's GPU time", of_queue.map(|sum| sum.to_string())),
        ];
        facts.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
    }

    /// Why it is in its state: the lines that follow the headline.
    pub fn details(&self) -> Vec<Line> {
        let (job, mut lines) = (self.job, Vec::new());
        if let Some(why) = &job.why {
            let is_waiting = job.state == State::Waiting || job.has_pods_waiting;
            lines.push((if is_waiting { "In the way" } else { "Cause" }, why.message.clone()));
            lines.extend(why.advice.as_ref().map(|advice| ("What would help", self.pasteable(advice))));
        }
        lines.extend(job.after.iter().take(MOST_DEPENDENCIES).map(|it| ("Runs after", it.sentence())));
        if let Some(array) = &job.array {
            lines.push(("Members", array.summary()));
            let next =
                array.members.iter().find(|it| it.state == State::Waiting && job.state < State::Waiting);
            lines.extend(
                next.and_then(|it| Some(("Next", format!("{}: {}", it.name, it.why.as_ref()?.message)))),
            );
            lines.extend(
                [("Failed", &array.failed_indexes), ("Cancelled", &array.cancelled_indexes)]
                    .map(|(label, it)| (label, it.clone())),
            );
            if job.state == State::Failed {
                lines.push(("To run those again", self.pasteable("`muster resubmit`")));
            }
        }
        lines.extend(self.stops());
        if job.state == State::Waiting {
            lines.push(("Has waited", brief(Span::seconds(job.wait_seconds))));
            let start = job.estimated_start.or(job.retry_at).zip(job.starts_in(self.now));
            // These say themselves what they wait for, and until when.
            if !matches!(job.cause(), "Never" | "Dependency" | "Budget" | "Maintenance") {
                let start = start.map(|(time, from_now)| format!("{} ({from_now})", stamp(time)));
                lines.push(("Earliest start", start.unwrap_or("not known".into())));
            }
        }
        lines.extend(self.neighbours());
        let pods = &self.evidence.pods;
        if job.cause() == "MasterDone" {
            let ranks = pods.iter().filter(|pod| !pod.is_finished()).map(|pod| &pod.name);
            lines.push(("Still running", listed(&Vec::from_iter(ranks))));
        }
        if lacks_nodes(job) {
            lines.extend(self.closed.iter().map(|closed| ("Out of use", closed.sentence())));
        }
        if job.state == State::Starting {
            lines.extend(pods.iter().filter_map(trouble).take(MOST_NAMED).map(|trouble| ("Pod", trouble)));
        }
        if matches!(job.state, State::Failed | State::Retrying | State::Stopped)
            && !(job.cluster.is_some() && job.state.is_over())
        {
            lines.push(("Logs", self.pasteable("`muster logs`")));
        }
        lines.retain(|(_, text)| !text.is_empty());
        lines
    }

    /// The stop that is coming, and those that explain where it stands.
    fn stops(&self) -> Vec<Line> {
        let (job, mut lines) = (self.job, Vec::new());
        let is_said = |text: &str| job.why.as_ref().is_some_and(|why| why.message.contains(text));
        if let Some(stop_at) = job.stop_at {
            let (time, left) = (stamp(stop_at), brief(stop_at - self.now));
            lines.push(("Notice", format!("its pods have until {time} (in {left}) to save and exit")));
        }
        if let Some(preemption) = &job.preemption {
            lines.extend((!is_said(&preemption.message)).then(|| ("Last stop", preemption.message.clone())));
            lines.extend(preemption.loss().map(|loss| ("Its cost", loss)));
        }
        let fault = job.attempts.last().filter(|last| last.is_fault() && job.state != State::Succeeded);
        if let Some(fault) = fault {
            if !is_said(&fault.message) {
                lines.push(("Last fault", format!("in attempt {}, {}", fault.number, fault.message)));
            }
            if fault.cause == OUT_OF_MEMORY {
                let pod = fault.pod.as_deref().unwrap_or("a pod");
                let text = format!(
                    "{pod} was OOMKilled. Ask for more memory for each pod; GPU memory is not the cause."
                );
                lines.push(("Out of memory", text));
            }
        }
        lines
    }

    fn peers(&self) -> impl Iterator<Item = &'a JobView> {
        let queue = &self.job.cluster_queue;
        self.jobs
            .iter()
            .flat_map(JobView::with_members)
            .filter(move |it| it.array.is_none() && it.cluster_queue == *queue)
    }

    /// The jobs that its ClusterQueue tries before it, first one first.
    pub fn ahead(&self) -> Vec<&'a JobView> {
        let in_line = |job: &JobView| job.position_in_namespace.is_some();
        let mut line: Vec<_> = self.peers().filter(|other| in_line(self.job) && in_line(other)).collect();
        let place = |job: &JobView| job.position.or(job.position_in_namespace);
        line.sort_by_key(|other| place(other));
        line.into_iter().take_while(|other| place(other) < place(self.job)).collect()
    }

    fn neighbours(&self) -> Vec<Line> {
        let (job, is_partial) = (self.job, *self.reach != Reach::Cluster);
        let (Some(own), Some(queue)) = (job.position_in_namespace, &job.cluster_queue) else {
            return Vec::new();
        };
        let position = match job.position {
            Some(position) if is_partial => format!("{position} in ClusterQueue {queue}"),
            Some(position) => {
                let length = self.peers().filter_map(|other| other.position).max().unwrap_or(position);
                format!("{position} of {length} waiting in ClusterQueue {queue}")
            }
            None => format!(
                "not known, as you may not read other namespaces' jobs in ClusterQueue {queue}; behind {} of namespace {}",
                counted(own - 1, "job"),
                job.namespace
            ),
        };
        let name = |other: &&JobView| {
            let place = (other.namespace != job.namespace).then(|| format!("{}/", other.namespace));
            format!("{}{} ({})", place.unwrap_or_default(), other.name, counted(other.gpus, "GPU"))
        };
        let names = |others: Vec<&JobView>| {
            let hidden = if is_partial && !others.is_empty() { "; other namespaces' are hidden" } else { "" };
            listed(&Vec::from_iter(others.iter().map(name))) + hidden
        };
        vec![
            ("Position", position),
            ("Ahead of it", names(self.ahead())),
            ("Using the queue", names(self.peers().filter(|other| other.state < State::Waiting).collect())),
        ]
    }

    /// The text, with the job, its namespace and its cluster in each command.
    pub fn pasteable(&self, text: &str) -> String {
        let job = self.job;
        let is_twin = |other: &JobView| {
            (&other.namespace, &other.name) == (&job.namespace, &job.name) && other.uid != job.uid
        };
        let name = match job.kind == Kind::WRAPPER && !self.jobs.iter().any(is_twin) {
            true => job.name.clone(),
            false => format!("{}/{}", job.kind.word(), job.name),
        };
        commands::complete(text, &name, &job.namespace, self.flags)
    }

    /// The end of the log of the rank that failed last.
    pub fn last_lines(&self) -> Option<&'a Tail> {
        self.evidence.tail.as_ref().filter(|tail| !tail.lines.is_empty())
    }

    /// Those that have rows.
    pub fn sections(&self) -> Vec<Section> {
        let timeline = self.job.timeline().into_iter().map(|(time, text)| vec![stamp(time), text]);
        let events = self.evidence.events.iter();
        let events = events.map(|(time, reason, text)| vec![stamp(*time), reason.clone(), text.clone()]);
        let mut sections = vec![
            Section { title: "Timeline", columns: &[], rows: timeline.collect() },
            members(self.job),
            attempts(self.job),
            Section {
                title: "Pods",
                columns: &["Name", "Status", "Node", "Restarts"],
                rows: self.evidence.pods.iter().map(pod_row).collect(),
            },
            Section { title: "Events", columns: &[], rows: events.collect() },
        ];
        sections.retain(|section| !section.rows.is_empty());
        sections
    }
}

pub(super) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn members(job: &JobView) -> Section {
    let rows = job.with_members().skip(1).map(|member| {
        let why = or_dash(member.why.as_ref().map(|why| &why.message));
        vec![member.name.clone(), format!("{:?}", member.state), member.retries.to_string(), why]
    });
    Section { title: "Members", columns: &["Name", "State", "Retries", "Why"], rows: rows.collect() }
}

fn attempts(job: &JobView) -> Section {
    let rows = job.attempts.iter().map(|attempt| {
        let ran = attempt.started_at.as_ref().map(|start| to_model(&attempt.ended_at) - to_model(start));
        vec![
            attempt.number.to_string(),
            or_dash(ran.map(brief)),
            attempt.cause.clone(),
            or_dash(blame(attempt)),
            or_dash(attempt.pod.as_ref()),
            or_dash(attempt.node.as_ref()),
            or_dash(attempt.exit_code),
        ]
    });
    let columns = &["Number", "Ran", "Cause", "Fault", "Pod", "Node", "Exit code"];
    Section { title: "Attempts", columns, rows: rows.collect() }
}

fn pod_row(pod: &Pod) -> Vec<String> {
    let failure = pod.exits.iter().find(|exit| exit.code != 0 && pod.phase == PodPhase::Failed);
    let status = match (&pod.waiting, failure) {
        _ if pod.is_terminating() => "Terminating".into(),
        (_, Some(exit)) if !exit.reason.is_empty() => format!("Failed ({}, code {})", exit.reason, exit.code),
        (Some(reason), _) => reason.to_string(),
        _ => format!("{:?}", pod.phase),
    };
    vec![pod.name.to_string(), status, or_dash(pod.node.as_ref()), pod.restarts.to_string()]
}

/// Why a pod does not run yet.
fn trouble(pod: &Pod) -> Option<String> {
    let why = match (&pod.unschedulable, &pod.waiting) {
        _ if pod.phase != PodPhase::Pending => return None,
        (Some((_, why)), _) => format!("has no node: {why}"),
        (_, Some(why)) => format!("waits: {why}"),
        _ => "is pending".into(),
    };
    Some(format!("{} {why}", pod.name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::Cache;
    use super::super::samples::{Sample, at};
    use super::*;
    use crate::api::names;

    fn details(cache: &Cache, name: &str) -> Vec<String> {
        let (jobs, evidence) = (cache.jobs(at(60)), &Evidence::default());
        let job = jobs.iter().find(|job| job.name == name).unwrap();
        let (reach, flags) = (&cache.reach, " --context prod");
        let report = Report { job, jobs: &jobs, reach, closed: &[], evidence, flags, now: at(60) };
        report.details().into_iter().map(|(label, text)| format!("{label}: {text}")).collect()
    }

    #[test]
    fn a_waiting_job_names_those_ahead_and_a_held_one_the_whole_command() {
        let mut cache = Cache::whole();
        ["lab", "other"].into_iter().for_each(|namespace| cache.add_local_queue(namespace, "shared"));
        Sample::running("lab", "busy").add_to(&mut cache);
        Sample::waiting("other", "first", "Quota").created(1).add_to(&mut cache);
        Sample::waiting("lab", "mine", "Quota").created(2).add_to(&mut cache);
        Sample::waiting("lab", "last", "Quota").created(3).add_to(&mut cache);
        Sample::waiting("lab", "paused", "Held").annotated(names::HOLD, "true").add_to(&mut cache);
        assert_eq!(
            details(&cache, "mine")[4..],
            [
                "Position: 2 of 3 waiting in ClusterQueue shared",
                "Ahead of it: other/first (16 GPUs)",
                "Using the queue: busy (16 GPUs)"
            ]
        );
        assert!(details(&cache, "paused")[1].contains("`muster release paused -n lab --context prod`"));
    }

    #[test]
    fn an_oom_kill_is_named_while_the_job_runs_again() {
        let (mut cache, mut sample) = (Cache::whole(), Sample::running("lab", "hungry"));
        sample.wrapper["status"]["attempts"] = json!([{
            "number": 1, "cause": OUT_OF_MEMORY, "message": "it ran out", "clusterFault": false,
            "pod": "hungry-1", "endedAt": at(9),
        }]);
        sample.add_to(&mut cache);
        let lines = details(&cache, "hungry");
        assert_eq!(lines[0], "Last fault: in attempt 1, it ran out");
        assert!(lines[1].starts_with("Out of memory: hungry-1 was OOMKilled."));
    }
}
