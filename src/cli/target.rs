//! Finds the job that a command names, and keeps up with it.

use std::str::FromStr;

use anyhow::bail;
use kube::Client;
use kube::api::{Api, ApiResource, DynamicObject};

use crate::api::names;
use crate::generator::scalars;
use crate::sweeps::array;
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
        // Slurm's way to name a member.
        let member = name.rsplit_once('_').filter(|(_, index)| index.parse::<u32>().is_ok());
        let name = &member.map_or(name.into(), |(array, index)| format!("{array}-{index}"));
        Ok(Self {
            kind: kind.map(|kind| Kind::parse(kind).ok_or_else(unknown)).transpose()?,
            name: scalars::name(name)?,
        })
    }
}

impl JobName {
    pub fn is_of(&self, job: &JobView) -> bool {
        job.name == self.name && self.kind.is_none_or(|kind| kind == job.kind)
    }

    /// The array and the index, if it may name a member.
    fn as_member(&self) -> Option<(&str, u32)> {
        array::split_name(&self.name).filter(|_| self.kind.unwrap_or_default() == Kind::WRAPPER)
    }

    /// The job of this name among those that `watches` have read. A member need not exist.
    pub fn among(&self, jobs: &[JobView], watches: &Watches, client: &Client) -> anyhow::Result<JobView> {
        let (name, namespace) = (&self.name, client.default_namespace());
        let all = || jobs.iter().filter(|job| job.namespace == namespace).flat_map(JobView::with_members);
        let named: Vec<_> = all().filter(|job| self.is_of(job)).collect();
        if named.len() > 1 {
            let choices: Vec<_> = named.iter().map(|job| format!("{}/{name}", job.kind.word())).collect();
            bail!("several jobs are named {name}; say which: {}", choices.join(" or "));
        }
        let member = |(array, index)| all().filter(|job| job.name == array).find_map(|job| job.member(index));
        let Some(job) = named.first().copied().cloned().or_else(|| self.as_member().and_then(member)) else {
            watches.require(self.kind.unwrap_or_default().subject())?;
            bail!(NotFound { name: name.clone(), namespace: namespace.into() });
        };
        Ok(job)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("job {name} not found in namespace {namespace}; `muster list` shows what is there")]
pub struct NotFound {
    name: String,
    namespace: String,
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
        for name in cache.workload_names() {
            watches.add_where(Subject::Workload, Scope::Own, None, Some(format!("metadata.name={name}")));
        }
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        for labels in cache.workload_labels() {
            watches.add_where(Subject::Workload, Scope::Own, Some(labels), None);
        }
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        if let Some((array, _)) = wanted.as_member().filter(|_| cache.jobs(view::now()).is_empty()) {
            watches.add_where(Subject::WRAPPER, Scope::Own, None, Some(format!("metadata.name={array}")));
            watches.settle(|subject, change| cache.apply(subject, change)).await?;
        }
        let jobs = cache.jobs(view::now());
        let mut job = wanted.among(&jobs, &watches, client)?;
        if let Some(array) = jobs.iter().find(|job| job.array.is_some()) {
            watches.add_where(
                Subject::WRAPPER,
                Scope::Own,
                Some(format!("{}={}", names::ARRAY_NAME, array.name)),
                None,
            );
            watches.add(&[Subject::Workload], Scope::Own);
            watches.settle(|subject, change| cache.apply(subject, change)).await?;
            job = job.again_in(&cache.jobs(view::now())).unwrap_or(job);
        }
        Ok(Self { watches, cache, job, is_gone: false })
    }

    pub async fn with_pods(mut self) -> anyhow::Result<Self> {
        let label =
            if self.job.array.is_some() { Some(names::ARRAY_NAME) } else { self.job.kind.0.pod_label };
        let by_name = label.map(|label| format!("{label}={}", self.job.name));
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
        match self.job.again_in(&self.cache.jobs(view::now())) {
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
