//! What is read for one job alone: its pods, its events, and the end of the log of the rank that failed.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use futures::AsyncReadExt;
use k8s_openapi::api::core::v1 as core;
use kube::api::{ListParams, LogParams};
use kube::core::Request;
use kube::{Api, Client, Resource};

use super::{JobView, Kind};
use crate::api::attempt::log_secret;
use crate::api::names;
use crate::api::time::to_model;
use crate::cluster::pages::Listing;
use crate::model::{Pod, PodPhase, Time};
use crate::translate::pod::RawPod;

const PATIENCE: Duration = Duration::from_secs(15);
const MOST_EVENTS: usize = 20;
const MOST_LINES: usize = 20;
const LONGEST_LINE: usize = 1000;
const MOST_LOG_BYTES: i64 = 1 << 20;

#[derive(Default)]
pub struct Evidence {
    /// In order of rank.
    pub pods: Vec<Pod>,
    /// The time, reason and message of the latest, oldest first.
    pub events: Vec<(Time, String, String)>,
    pub tail: Option<Tail>,
    /// What could not be read, and why.
    pub gaps: Vec<String>,
}

pub struct Tail {
    /// `Last lines of POD in attempt N`.
    pub title: String,
    pub lines: Vec<String>,
}

impl Evidence {
    /// A part that cannot be read does not cost the others.
    pub async fn read(client: &Client, job: &JobView) -> Self {
        let mut gaps = Vec::new();
        let (pods, events) =
            tokio::join!(part("pods", pods(client, job)), part("events", events(client, job)));
        let pods = pods.map_err(|gap| gaps.push(gap)).unwrap_or_default();
        let events = events.map_err(|gap| gaps.push(gap)).unwrap_or_default();
        let tail =
            part("log", tail(client, job, &pods)).await.map_err(|gap| gaps.push(gap)).unwrap_or_default();
        Self { pods, events, tail, gaps }
    }
}

async fn part<T>(name: &str, read: impl Future<Output = anyhow::Result<T>>) -> Result<T, String> {
    let outcome = tokio::time::timeout(PATIENCE, read).await.context("the cluster did not answer");
    outcome.flatten().map_err(|error| match error.downcast_ref() {
        Some(kube::Error::Api(status)) => format!("cannot read its {name}: {}", status.message),
        _ => format!("cannot read its {name}: {error}"),
    })
}

/// The master first, then by role and index.
pub fn rank_order(one: &Pod, other: &Pod) -> std::cmp::Ordering {
    let [one, other] =
        [one, other].map(|pod| (pod.role.as_deref() != Some("master"), &pod.role, pod.index, &pod.name));
    one.cmp(&other)
}

async fn pods(client: &Client, job: &JobView) -> anyhow::Result<Vec<Pod>> {
    let by_name = job.kind.0.pod_label.map(|label| format!("{label}={}", job.name));
    // Without such a label, the pods of all admitted jobs are read, and told apart by their Workload.
    let is_its =
        |pod: &Pod| by_name.is_some() || job.workloads.iter().any(|it| pod.workload.as_deref() == Some(it));
    let params = ListParams::default().labels(by_name.as_deref().unwrap_or(names::POD_SET));
    let collection = Request::new(core::Pod::url_path(&(), Some(&job.namespace)));
    let (mut listing, mut pods) = (Listing::new(client, collection, params, false), Vec::new());
    while let Some(item) = listing.next().await? {
        pods.extend(serde_json::from_slice::<RawPod>(&item).ok().map(Pod::from).filter(is_its));
    }
    pods.sort_by(rank_order);
    Ok(pods)
}

async fn events(client: &Client, job: &JobView) -> anyhow::Result<Vec<(Time, String, String)>> {
    let about_job = ListParams::default().fields(&format!("involvedObject.uid={}", job.uid));
    let found = Api::<core::Event>::namespaced(client.clone(), &job.namespace).list(&about_job).await?;
    let mut events = Vec::from_iter(found.items.into_iter().map(|event| {
        let time = event.last_timestamp.or(event.metadata.creation_timestamp);
        let time = time.as_ref().map(to_model).unwrap_or_default();
        (time, event.reason.unwrap_or_default(), event.message.unwrap_or_default())
    }));
    events.sort_by_key(|(time, ..)| *time);
    Ok(events.split_off(events.len().saturating_sub(MOST_EVENTS)))
}

/// From the pod that is blamed, while it exists, and else from what was kept of the last fault.
async fn tail(client: &Client, job: &JobView, pods: &[Pod]) -> anyhow::Result<Option<Tail>> {
    let fault = job.attempts.iter().rfind(|attempt| attempt.is_fault());
    let blamed = fault.filter(|fault| fault.exit_code.is_some()).and_then(|fault| fault.pod.as_deref());
    let failed = pods.iter().filter(|pod| pod.phase == PodPhase::Failed && !pod.was_interrupted());
    let failed = failed.filter_map(|pod| Some((pod, pod.exits.iter().find(|exit| exit.code != 0)?)));
    let mut live = Ok(None);
    if let Some((pod, exit)) = failed.min_by_key(|(pod, exit)| (blamed != Some(&*pod.name), exit.at)) {
        let log = log(client, pod, &exit.container).await;
        live = log.map(|log| Some(Tail::of(format!("Last lines of {}", pod.name), &log)));
    }
    let Some(fault) = fault.filter(|_| !matches!(live, Ok(Some(_)))) else { return live };
    let Some(kept) = kept_tails(client, job).await?.remove(&fault.number) else { return live };
    let whose = blamed.map(|pod| format!("{pod} in ")).unwrap_or_default();
    Ok(Some(Tail::of(format!("Last lines of {whose}attempt {}", fault.number), &kept)))
}

async fn log(client: &Client, pod: &Pod, container: &str) -> anyhow::Result<Vec<u8>> {
    let params = LogParams {
        container: Some(container.into()),
        tail_lines: Some(MOST_LINES as i64),
        limit_bytes: Some(MOST_LOG_BYTES),
        ..LogParams::default()
    };
    let (pods, mut bytes) = (Api::<core::Pod>::namespaced(client.clone(), &pod.namespace), Vec::new());
    Box::pin(pods.log_stream(&pod.name, &params).await?).read_to_end(&mut bytes).await?;
    Ok(bytes)
}

/// By the number of their attempt.
pub async fn kept_tails(client: &Client, job: &JobView) -> kube::Result<BTreeMap<u32, Vec<u8>>> {
    if job.kind == Kind::WORKLOAD || (job.kind == Kind::WRAPPER && job.attempt.is_none()) {
        return Ok(BTreeMap::new());
    }
    let secrets = Api::<core::Secret>::namespaced(client.clone(), &job.namespace);
    let secret = secrets.get_opt(&log_secret(&job.name)).await?;
    let is_ours =
        |secret: &core::Secret| secret.metadata.owner_references.iter().flatten().any(|o| o.uid == job.uid);
    let entries = secret.filter(is_ours).and_then(|secret| secret.data).into_iter().flatten();
    let number = |key: &str| key.strip_prefix("attempt-")?.strip_suffix(".log")?.parse().ok();
    Ok(entries.filter_map(|(key, tail)| Some((number(&key)?, tail.0))).collect())
}

/// Of a progress bar that redraws itself with carriage returns, the last drawing.
pub fn last_drawing(line: &str) -> &str {
    line.trim_end_matches(['\r', '\n']).rsplit('\r').next().unwrap_or_default()
}

impl Tail {
    pub fn of(title: String, log: &[u8]) -> Self {
        let log = String::from_utf8_lossy(log);
        let shown = |line| console::strip_ansi_codes(last_drawing(line)).chars().take(LONGEST_LINE).collect();
        let mut lines: Vec<String> = log.trim_end().lines().rev().take(MOST_LINES).map(shown).collect();
        lines.reverse();
        Self { title, lines }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_is_the_last_lines_as_a_terminal_would_leave_them() {
        let log = "old\n".repeat(50) + "10%\r100%\r\n\x1b[31mKilled\x1b[0m\n\n";
        let lines = Tail::of(String::new(), log.as_bytes()).lines;
        assert_eq!(lines[MOST_LINES - 3..], ["old", "100%", "Killed"]);
    }
}
