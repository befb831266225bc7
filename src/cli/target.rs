//! Finds the job that a command names, and keeps up with it.

use std::str::FromStr;

use anyhow::bail;
use kube::Client;
use kube::api::{Api, ApiResource, DynamicObject};

use crate::api::names;
use crate::generator::scalars;
use crate::view::{self, Cache, JobView, Kind, Scope, Subject, Watches};

/// `NAME` or `KIND/NAME`.
#[derive(Clone)]
pub struct JobName {
    pub kind: Option<Kind>,
    pub name: String,
}

impl FromStr for JobName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').map_or((None, text), |(kind, name)| (Some(kind), name));
        let unknown = || {
            let words: Vec<_> = Kind::all().map(Kind::word).collect();
            format!("the kind must be one of {}; a namespace goes in -n", words.join(", "))
        };
        Ok(Self {
            kind: kind.map(|kind| Kind::parse(kind).ok_or_else(unknown)).transpose()?,
            name: scalars::name(name)?,
        })
    }
}

/// One job, with its Workload and pods.
pub struct Target {
    pub watches: Watches,
    pub cache: Cache,
    /// As last seen.
    pub job: JobView,
    pub is_gone: bool,
}

impl Target {
    pub async fn find(client: &Client, wanted: &JobName) -> anyhow::Result<Self> {
        let (mut watches, mut cache) = (Watches::new(client), Cache::default());
        let by_name = format!("metadata.name={}", wanted.name);
        for subject in wanted.kind.map_or_else(Subject::jobs, |kind| vec![kind.subject()]) {
            watches.add_where(subject, Scope::Own, None, Some(by_name.clone()));
        }
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        for (labels, fields) in cache.workload_selectors() {
            watches.add_where(Subject::Workload, Scope::Own, labels, fields);
        }
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        let mut jobs = cache.jobs(view::now());
        let (name, namespace) = (&wanted.name, client.default_namespace());
        if jobs.len() > 1 {
            let choices: Vec<_> = jobs.iter().map(|job| format!("{}/{name}", job.kind.word())).collect();
            bail!("several jobs are named {name}; say which: {}", choices.join(" or "));
        }
        let Some(job) = jobs.pop() else {
            watches.require(wanted.kind.unwrap_or_default().subject())?;
            bail!("job {name} not found in namespace {namespace}; `muster list` shows what is there");
        };
        Ok(Self { watches, cache, job, is_gone: false })
    }

    pub async fn with_pods(mut self) -> anyhow::Result<Self> {
        let by_name = self.job.kind.0.pod_label.map(|label| format!("{label}={}", self.job.name));
        // Without such a label, the pods of all admitted jobs are read, and told apart by their Workload.
        self.cache.pods_of_workloads_only = by_name.is_none();
        self.watches.add_where(
            Subject::Pod,
            Scope::Own,
            by_name.or_else(|| Some(names::POD_SET.into())),
            None,
        );
        self.watches.settle(|subject, change| self.cache.apply(subject, change)).await?;
        Ok(self)
    }

    /// Fails if the pods are hidden from the caller.
    pub fn require_pods(&self) -> anyhow::Result<()> {
        self.watches.require(Subject::Pod)
    }

    /// Waits for a change, and fails if the job may no longer be read. Safe to cancel.
    pub async fn changed(&mut self) -> anyhow::Result<()> {
        self.watches.step(|subject, change| self.cache.apply(subject, change)).await;
        match self.cache.jobs(view::now()).into_iter().find(|job| job.uid == self.job.uid) {
            Some(job) => self.job = job,
            None if self.watches.outage().is_some() => {}
            None => {
                self.watches.require(self.job.kind.subject())?;
                self.is_gone = true;
            }
        }
        Ok(())
    }

    pub fn api(&self, client: &Client) -> anyhow::Result<Api<DynamicObject>> {
        let kind = self.job.kind.subject().kind();
        let version: kube::core::GroupVersion = kind.api_version.parse()?;
        Ok(Api::default_namespaced_with(
            client.clone(),
            &ApiResource::from_gvk(&version.with_kind(&kind.name)),
        ))
    }

    /// `appwrapper/NAME`.
    pub fn title(&self) -> String {
        format!("{}/{}", self.job.kind.word(), self.job.name)
    }
}
