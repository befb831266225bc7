//! What is said of a job that only the history knows, by `describe` and by its page.

use super::report::{Line, Section, or_dash};
use super::{brief, counted, listed, stamp};
use crate::api::history::{AttemptRecord, JobRecord};
use crate::model::Span;

pub fn cause(job: &JobRecord) -> &str {
    if job.message.is_empty() { &job.cause } else { &job.message }
}

pub fn gpu_hours(gpu_seconds: i64) -> String {
    format!("{:.2}", gpu_seconds as f64 / 3600.0)
}

pub fn facts(job: &JobRecord) -> Vec<Line> {
    let mut facts = vec![
        ("Namespace", job.namespace.clone()),
        ("Kind", job.kind.clone()),
        ("Part of", job.part_of.clone()),
        ("Cause", cause(job).into()),
        ("User", job.user.clone()),
        ("Queue", job.queue.clone()),
        ("Cluster", job.attempts.last().map(|last| last.cluster.clone()).unwrap_or_default()),
        ("Priority", job.priority.to_string()),
        ("Size", format!("{}, {}", counted(job.pods, "pod"), counted(job.gpus, "GPU"))),
        ("Time limit", job.time_limit_seconds.map(|it| brief(Span::seconds(it.into()))).unwrap_or_default()),
        ("Image", job.image.clone()),
        ("Command", job.command.clone()),
        ("Submitted", stamp(job.submitted_at)),
        ("Ended", if job.state.is_over() { stamp(job.updated_at) } else { String::new() }),
        ("GPU-hours", gpu_hours(job.gpu_seconds)),
    ];
    facts.retain(|(_, text)| !text.is_empty());
    facts
}

/// A manager knows the cluster, and not its nodes.
fn place(attempt: &AttemptRecord) -> String {
    if attempt.cluster.is_empty() {
        listed(&attempt.nodes)
    } else {
        format!("in cluster {}", attempt.cluster)
    }
}

pub fn attempts(job: &JobRecord) -> Section {
    let text = |text: &str| or_dash(Some(text).filter(|text| !text.is_empty()));
    let rows = job.attempts.iter().map(|attempt| {
        vec![
            attempt.number.to_string(),
            stamp(attempt.started_at),
            brief(attempt.ended_at - attempt.started_at),
            attempt.gpus.to_string(),
            text(&attempt.flavor),
            text(&place(attempt)),
            attempt.outcome.to_string(),
            or_dash(attempt.exit_code),
            text(&attempt.message),
        ]
    });
    let columns = &["Number", "Started", "Ran", "GPUs", "Flavor", "Nodes", "Outcome", "Exit code", "Message"];
    Section { title: "Attempts", columns, rows: rows.collect() }
}

/// The members of an array, or the pods of a Deployment.
pub fn parts(jobs: &[JobRecord]) -> Section {
    let row = |job: &JobRecord| {
        let (ran, cause) = (brief(job.ran()), cause(job).into());
        vec![job.name.clone(), job.state.to_string(), ran, gpu_hours(job.gpu_seconds), cause]
    };
    let columns = &["Name", "State", "Ran", "GPU-hours", "Cause"];
    Section { title: "Parts", columns, rows: jobs.iter().map(row).collect() }
}
