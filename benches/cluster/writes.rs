//! The controller's writes: those in the API server's metrics, less everyone else's.
//!
//! Refused writes and events count. Leases and access reviews do not.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::api::Cluster;

const VERBS: [&str; 6] = ["POST", "PUT", "PATCH", "APPLY", "DELETE", "DELETECOLLECTION"];
/// Written by kube-scheduler, the kubelet and the API server, or not stored at all.
const NOT_COUNTED: [&str; 6] =
    ["leases", "pods/binding", "pods/status", "serviceaccounts", "subjectaccessreviews", "tokenreviews"];

/// Counts by resource and verb.
#[derive(Clone, Default, PartialEq)]
pub struct Writes(BTreeMap<(String, String), i64>);

impl Writes {
    /// Exact only while none of the benchmark's own writes is in flight.
    pub async fn so_far(cluster: &Cluster) -> Result<Self> {
        let metrics = cluster.client.request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
        let mut all = Self::default();
        for line in metrics.lines().filter(|line| line.starts_with("apiserver_request_total{")) {
            let (verb, resource) = (label(line, "verb"), label(line, "resource"));
            if VERBS.contains(&verb) {
                let count: f64 = line.rsplit(' ').next().unwrap_or_default().parse()?;
                let resource = format!("{resource}/{}", label(line, "subresource"));
                all.add(verb, resource.trim_end_matches('/'), count as i64);
            }
        }
        ensure!(!all.0.is_empty(), "the API server's metrics count no writes");
        // kube-scheduler records one event for each pod that it binds.
        let bindings = all.0.get(&("pods/binding".into(), "POST".into())).copied().unwrap_or(0);
        all.add("POST", "events", -bindings);
        let mut others = all.since(&cluster.own_writes());
        others.0.retain(|(resource, _), _| !NOT_COUNTED.contains(&resource.as_str()));
        Ok(others)
    }

    /// Waits until there has been no write for `quiet`. Also gives the time when the last one was seen.
    pub async fn settled(cluster: &Cluster, quiet: Duration) -> Result<(Self, Instant)> {
        let mut last = (Self::so_far(cluster).await?, Instant::now());
        while last.1.elapsed() < quiet {
            tokio::time::sleep(quiet / 2).await;
            let writes = Self::so_far(cluster).await?;
            if writes != last.0 {
                last = (writes, Instant::now());
            }
        }
        Ok(last)
    }

    pub fn add(&mut self, verb: &str, resource: &str, count: i64) {
        *self.0.entry((resource.into(), verb.into())).or_default() += count;
    }

    pub fn since(&self, earlier: &Self) -> Self {
        let mut difference = self.clone();
        for ((resource, verb), count) in &earlier.0 {
            difference.add(verb, resource, -count);
        }
        difference.0.retain(|_, count| *count != 0);
        difference
    }

    /// The total, for each of so many jobs.
    pub fn each(&self, jobs: u32) -> f64 {
        self.0.values().sum::<i64>() as f64 / f64::from(jobs)
    }

    /// The total and then each of its parts, for each of so many jobs.
    pub fn figures(&self, name: &str, jobs: u32) -> Vec<(String, f64)> {
        let each = |count: i64| count as f64 / f64::from(jobs);
        let parts = self
            .0
            .iter()
            .map(|((resource, verb), &count)| (format!("{name}: {verb} {resource}"), each(count)));
        [(name.to_owned(), self.each(jobs))].into_iter().chain(parts).collect()
    }
}

fn label<'a>(line: &'a str, name: &str) -> &'a str {
    let value = |pair: &'a str| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"');
    line.split(['{', ',', '}']).find_map(value).unwrap_or_default()
}
