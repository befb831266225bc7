//! Reads objects, then keeps up with their changes, and notes what the caller may not read.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::bail;
use kube::Client;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout_at};

use crate::api::write::Kind;
use crate::cluster::paths::Paths;
use crate::cluster::watch::{Change, Health, News, Source, Update, Watch};

pub type RawChange = Change<Box<RawValue>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    AppWrapper,
    PyTorchJob,
    Job,
    Workload,
    LocalQueue,
    Pod,
    LimitRange,
    ClusterQueue,
    Cohort,
    ResourceFlavor,
    Topology,
    AdmissionCheck,
    WorkloadPriorityClass,
    PriorityClass,
    RuntimeClass,
    Node,
    Namespace,
}

impl Subject {
    pub const JOBS: [Self; 4] = [Self::AppWrapper, Self::PyTorchJob, Self::Job, Self::Workload];

    pub const SETUP: [Self; 12] = [
        Self::LocalQueue,
        Self::LimitRange,
        Self::ClusterQueue,
        Self::Cohort,
        Self::ResourceFlavor,
        Self::Topology,
        Self::AdmissionCheck,
        Self::WorkloadPriorityClass,
        Self::PriorityClass,
        Self::RuntimeClass,
        Self::Node,
        Self::Namespace,
    ];

    pub fn kind(self) -> Kind {
        let api_version = match self {
            Self::AppWrapper => "workload.codeflare.dev/v1beta2",
            Self::PyTorchJob => "kubeflow.org/v1",
            Self::Job => "batch/v1",
            Self::Pod | Self::LimitRange | Self::Node | Self::Namespace => "v1",
            Self::PriorityClass => "scheduling.k8s.io/v1",
            Self::RuntimeClass => "node.k8s.io/v1",
            _ => "kueue.x-k8s.io/v1beta2",
        };
        Kind::new(api_version, &format!("{self:?}"))
    }

    fn is_namespaced(self) -> bool {
        self <= Self::LimitRange
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The client's default namespace.
    Own,
    /// Every namespace or, where that is forbidden, the client's own.
    Widest,
}

/// Why a subject is missing or stale.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    Forbidden(String),
    NotServed,
    Unreachable(String),
}

struct Stream {
    subject: Subject,
    source: Source,
    task: AbortHandle,
    has_answered: bool,
}

/// Dropping it ends its watches.
pub struct Feed {
    client: Client,
    paths: Paths,
    tasks: JoinSet<()>,
    streams: Vec<Stream>,
    sender: mpsc::Sender<Update<RawChange>>,
    updates: mpsc::Receiver<Update<RawChange>>,
    pub gaps: BTreeMap<Subject, Gap>,
    /// The subjects that `Scope::Widest` could read only in the client's namespace.
    pub narrowed: Vec<Subject>,
}

impl Feed {
    pub fn new(client: &Client) -> Self {
        let (sender, updates) = mpsc::channel(256);
        Self {
            client: client.clone(),
            paths: Paths::new(client.clone()),
            tasks: JoinSet::new(),
            streams: Vec::new(),
            sender,
            updates,
            gaps: BTreeMap::new(),
            narrowed: Vec::new(),
        }
    }

    pub fn add(&mut self, subjects: &[Subject], scope: Scope) {
        subjects.iter().for_each(|subject| self.add_where(*subject, scope, None, None));
    }

    /// Only the objects that pass a label selector and a field selector.
    pub fn add_where(
        &mut self,
        subject: Subject,
        scope: Scope,
        labels: Option<String>,
        fields: Option<String>,
    ) {
        let is_confined = scope == Scope::Own && subject.is_namespaced();
        let namespace = if is_confined { self.client.default_namespace().into() } else { String::new() };
        self.start(subject, Source { namespace, labels, fields, ..Source::all(subject.kind()) });
    }

    fn start(&mut self, subject: Subject, source: Source) {
        let watch = Watch {
            client: self.client.clone(),
            paths: self.paths.clone(),
            source: source.clone(),
            feed: self.streams.len(),
            reduce: |change: RawChange| change,
            updates: self.sender.clone(),
        };
        self.streams.push(Stream {
            subject,
            source,
            task: self.tasks.spawn(watch.run()),
            has_answered: false,
        });
    }

    /// Whether every subject has been read to its end, or has been refused.
    pub fn is_settled(&self) -> bool {
        self.streams.iter().all(|stream| stream.has_answered)
    }

    pub async fn settle(&mut self, mut take: impl FnMut(Subject, RawChange)) -> anyhow::Result<()> {
        while !self.is_settled() {
            self.step(&mut take).await;
            if let Some(Gap::Unreachable(why)) =
                self.gaps.values().find(|gap| matches!(gap, Gap::Unreachable(_)))
            {
                bail!("cannot read from the cluster: {why}");
            }
        }
        Ok(())
    }

    /// Waits for news, and takes all that there is. Safe to cancel.
    pub async fn step(&mut self, mut take: impl FnMut(Subject, RawChange)) {
        let mut updates = Vec::new();
        self.updates.recv_many(&mut updates, 1024).await;
        for Update { feed, news, .. } in updates {
            match news {
                News::Change(change) => take(self.streams[feed].subject, change),
                News::Health(health) => self.note(feed, health),
                News::Progress => {}
            }
        }
    }

    /// Waits for news, and then takes more for `period`.
    pub async fn gather(&mut self, period: Duration, mut take: impl FnMut(Subject, RawChange)) {
        self.step(&mut take).await;
        let end = Instant::now() + period;
        while Instant::now() < end && timeout_at(end, self.step(&mut take)).await.is_ok() {}
    }

    fn note(&mut self, feed: usize, health: Health) {
        let stream = &mut self.streams[feed];
        let subject = stream.subject;
        let gap = match health {
            Health::Live => None,
            // The watch lists again by itself.
            Health::Down { status: 410, .. } => return,
            Health::Down { status: 404, .. } => Some(Gap::NotServed),
            Health::Down { status: 403, message } => Some(Gap::Forbidden(message)),
            Health::Down { message, .. } => Some(Gap::Unreachable(message)),
        };
        stream.has_answered = true;
        if let Some(Gap::Forbidden(_)) = gap {
            // Asking again every few seconds would only fill the audit log.
            stream.task.abort();
            if subject.is_namespaced() && stream.source.namespace.is_empty() {
                if !self.narrowed.contains(&subject) {
                    let source =
                        Source { namespace: self.client.default_namespace().into(), ..stream.source.clone() };
                    self.narrowed.push(subject);
                    self.start(subject, source);
                }
                return;
            }
        }
        match gap {
            Some(gap) => self.gaps.insert(subject, gap),
            None => self.gaps.remove(&subject),
        };
    }

    /// Fails, saying why, unless this subject could be read.
    pub fn require(&self, subject: Subject) -> anyhow::Result<()> {
        match self.gaps.get(&subject) {
            None => Ok(()),
            Some(Gap::Forbidden(why) | Gap::Unreachable(why)) => bail!("{why}"),
            Some(Gap::NotServed) => bail!("this cluster has no {subject:?} kind; is muster installed there?"),
        }
    }
}
