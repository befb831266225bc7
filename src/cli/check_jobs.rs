//! `muster check -f` on files that hold jobs and no queue. The cluster's queues answer for them, by a dry
//! run, which takes no more rights than submitting does.

use kube::Client;
use serde_json::Value;

use super::connection::Connection;
use super::creation::{self, Reply};
use super::terminal;
use crate::api::names;
use crate::api::write::Kind;
use crate::check::{Finding, Problem, Report, title};
use crate::jobs::kinds;

const UNASKED: &str =
    "The files hold no queue and the cluster's were not asked, so whether each job can start is not checked.";

/// The jobs, unless there is something beside them to check them against.
pub fn lone(objects: &[Value]) -> Vec<Value> {
    let is_setup =
        |object: &Value| matches!(object["kind"].as_str(), Some("ClusterQueue" | "LocalQueue" | "Node"));
    let jobs = objects.iter().filter(|object| kinds::known(&Kind::of_object(object)).is_some());
    if objects.iter().any(is_setup) { Vec::new() } else { jobs.cloned().collect() }
}

/// Replaces what the report says of whether these jobs can start.
pub fn ask(connection: &Connection, mut jobs: Vec<Value>, report: &mut Report) {
    let titles: Vec<_> = jobs.iter().map(title).collect();
    report.findings.retain(|it| it.problem != Problem::JobNeverStarts || !titles.contains(&it.object));
    report.not_checked.clear();
    jobs.retain(|job| {
        !report.findings.iter().any(|it| it.problem == Problem::Invalid && it.object == title(job))
    });
    if jobs.is_empty() {
        return;
    }
    let asked = connection.run(async |client| {
        for job in jobs {
            if let Err(error) = ask_about(&client, job, report).await {
                // One that is not allowed says nothing of the next. A cluster that is silent does.
                let is_refusal = error.is::<Refused>();
                terminal::warn(&super::describe_error(&error));
                report.not_checked = vec![UNASKED];
                if !is_refusal {
                    break;
                }
            }
        }
        Ok(())
    });
    if let Err(error) = asked {
        terminal::warn(&error.to_string());
        report.not_checked = vec![UNASKED];
    }
    report.findings.sort();
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refused(String);

async fn ask_about(client: &Client, mut job: Value, report: &mut Report) -> anyhow::Result<()> {
    let object = title(&job);
    // The file may be a copy of a stored job.
    if let Some(metadata) = job["metadata"].as_object_mut() {
        metadata.retain(|key, _| {
            ["name", "generateName", "namespace", "labels", "annotations"].contains(&key.as_str())
        });
    }
    let Reply { outcome, warnings } = creation::post(client, &job, true).await?;
    let mut add =
        |problem, message| report.findings.push(Finding { problem, object: object.clone(), message });
    match outcome {
        Err(status) if status.message.contains("denied the request") || [400, 422].contains(&status.code) => {
            add(Problem::Invalid, format!("is invalid: {}", status.message));
        }
        // The webhook has answered before the name is found to be taken.
        Err(status) if !status.is_already_exists() => return Err(Refused(status.message).into()),
        _ => {}
    }
    for warning in warnings {
        match warning.strip_prefix(names::NEVER) {
            Some(why) => add(Problem::JobNeverStarts, format!("can never start: {why}")),
            None => terminal::warn(&format!("{object}: {warning}")),
        }
    }
    Ok(())
}
