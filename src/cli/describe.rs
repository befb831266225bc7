//! `muster describe`: one job's facts, timeline, attempts, pods and events.

use std::io::{self, Write};

use console::Style;
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use kube::{Api, Client};
use serde_json::json;

use super::connection::answered;
use super::target::Target;
use super::terminal::{self, Cell, Table};
use super::{list, logs, why};
use crate::api::time::to_model;
use crate::model::{Pod, Span, Time};
use crate::view::{self, GpuSeconds, JobView, Scope, brief, stamp};

const MOST_EVENTS: usize = 20;

pub fn run(args: why::Args) -> anyhow::Result<()> {
    args.connection.run(async |client| {
        let mut target = Target::find(&client, &args.job).await?.with_pods().await?;
        let mut surroundings = why::surroundings(&client, &mut target).await?;
        let (job, timeline) = (&target.job, target.job.timeline());
        let mut data = json!(job);
        data["timeline"] = timeline.iter().map(|(time, text)| json!({"time": time, "event": text})).collect();
        if terminal::print_data(args.output, &data)? {
            return Ok(());
        }
        surroundings.extend(gpu_time(&client, job).await?);
        facts(job, surroundings).print()?;
        section(
            "Timeline",
            &[],
            timeline.into_iter().map(|(time, text)| vec![stamp(time).into(), text.into()]),
        )?;
        section("Attempts", &["NUMBER", "RAN", "CAUSE", "FAULT", "POD", "NODE", "EXIT CODE"], attempts(job))?;
        let pods = logs::in_rank_order(&target.cache).into_iter().map(pod_row);
        section("Pods", &["NAME", "STATUS", "NODE", "RESTARTS"], pods)?;
        let about_job = ListParams::default().fields(&format!("involvedObject.uid={}", job.uid));
        match answered(Api::<Event>::default_namespaced(client).list(&about_job)).await {
            Ok(found) => section("Events", &[], events(found.items))?,
            Err(error) => {
                terminal::warn(&format!("cannot read its events: {}", super::describe_error(&error)))
            }
        }
        Ok(())
    })
}

/// The job's, and that of all the jobs in its LocalQueue.
async fn gpu_time(client: &Client, job: &JobView) -> anyhow::Result<Vec<(&'static str, String)>> {
    let Some(own) = job.gpu_seconds else { return Ok(Vec::new()) };
    let (_, cache) = list::read(client, Scope::Own).await?;
    let sums = GpuSeconds::by_queue(&cache.jobs(view::now()));
    let of_queue = job
        .local_queue()
        .and_then(|queue| sums.get(&queue))
        .map(|sum| ("Queue's GPU time:", sum.to_string()));
    Ok([("GPU time:", own.to_string())].into_iter().chain(of_queue).collect())
}

fn facts(job: &JobView, surroundings: Vec<(&'static str, String)>) -> Table {
    let mut table = Table::default();
    table.row(["Name:".into(), Cell::from(&job.name)]);
    table.row(["Namespace:".into(), Cell::from(&job.namespace)]);
    table.row(["Kind:".into(), format!("{:?}", job.kind).into()]);
    table.row(["State:".into(), list::state(job.state)]);
    let borrowing = job.loan().map(|loan| format!(", {loan}")).unwrap_or_default();
    let facts = [
        ("Queue:", job.queue.clone()),
        ("ClusterQueue:", job.cluster_queue.as_ref().map(|name| format!("{name}{borrowing}"))),
        ("Priority:", job.priority.map(|priority| priority.to_string())),
        ("Size:", Some(job.size())),
        ("Time limit:", job.time_limit_seconds.map(|seconds| brief(Span::seconds(seconds.into())))),
        ("Attempt:", job.attempt.map(|attempt| attempt.to_string())),
        ("Retries:", Some(job.retries.to_string())),
    ];
    let facts = facts.into_iter().filter_map(|(label, text)| Some((label, text?)));
    for (label, text) in facts.chain(why::details(job, view::now())).chain(surroundings) {
        table.row([label.into(), text.into()]);
    }
    table
}

/// Prints nothing if there are no rows.
fn section(title: &str, columns: &[&str], rows: impl Iterator<Item = Vec<Cell>>) -> io::Result<()> {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    writeln!(io::stdout(), "\n{}:", terminal::paint(title, &Style::new().bold()))?;
    let mut table = Table::indented();
    if !columns.is_empty() {
        table.heading(columns);
    }
    rows.for_each(|row| table.row(row));
    table.print()
}

fn attempts(job: &JobView) -> impl Iterator<Item = Vec<Cell>> {
    job.attempts.iter().map(|attempt| {
        vec![
            attempt.number.to_string().into(),
            Cell::or_dash(
                attempt.started_at.as_ref().map(|start| brief(to_model(&attempt.ended_at) - to_model(start))),
            ),
            Cell::from(&attempt.cause),
            Cell::or_dash(view::blame(attempt)),
            Cell::or_dash(attempt.pod.as_ref()),
            Cell::or_dash(attempt.node.as_ref()),
            Cell::or_dash(attempt.exit_code),
        ]
    })
}

fn pod_row(pod: &Pod) -> Vec<Cell> {
    let status = match &pod.waiting {
        _ if pod.is_terminating() => "Terminating".into(),
        Some(reason) => reason.to_string(),
        None => format!("{:?}", pod.phase),
    };
    vec![
        Cell::from(&pod.name),
        status.into(),
        Cell::or_dash(pod.node.as_ref()),
        pod.restarts.to_string().into(),
    ]
}

fn events(mut events: Vec<Event>) -> impl Iterator<Item = Vec<Cell>> {
    let time = |event: &Event| -> Time {
        event
            .last_timestamp
            .as_ref()
            .or(event.metadata.creation_timestamp.as_ref())
            .map(to_model)
            .unwrap_or_default()
    };
    events.sort_by_key(time);
    let old = events.len().saturating_sub(MOST_EVENTS);
    let row = move |event: Event| {
        vec![stamp(time(&event)).into(), Cell::or_dash(event.reason), Cell::or_dash(event.message)]
    };
    events.into_iter().skip(old).map(row)
}
