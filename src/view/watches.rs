//! Reads objects, then keeps up with their changes, and notes what the caller may not read.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::bail;
use kube::Client;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout_at};

use super::link::{Gap, Link};
use super::{brief, now, stamp};
use crate::api::names;
use crate::api::watch::{Change, Identity, News, Source, Update};
use crate::api::write::Kind;
use crate::cluster::paths::Paths;
use crate::cluster::watch::Watch;
use crate::jobs::kinds::{Hold, Origin};
use crate::model::{Name, Time};
use crate::translate::devices;

pub type RawChange = Change<Box<RawValue>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Job(super::Kind),
    Workload,
    LocalQueue,
    Pod,
    ResourceClaim,
    LimitRange,
    ClusterQueue,
    Cohort,
    ResourceFlavor,
    Topology,
    AdmissionCheck,
    MultiKueueConfig,
    MultiKueueCluster,
    WorkloadPriorityClass,
    PriorityClass,
    RuntimeClass,
    Node,
    Namespace,
    DeviceClass,
    ResourceSlice,
}

impl Subject {
    pub const WRAPPER: Self = Self::Job(super::Kind::WRAPPER);

    pub const SETUP: [Self; 14] = [
        Self::LocalQueue,
        Self::LimitRange,
        Self::ClusterQueue,
        Self::Cohort,
        Self::ResourceFlavor,
        Self::Topology,
        Self::AdmissionCheck,
        Self::MultiKueueConfig,
        Self::MultiKueueCluster,
        Self::WorkloadPriorityClass,
        Self::PriorityClass,
        Self::RuntimeClass,
        Self::Node,
        Self::Namespace,
    ];

    /// What tells of GPUs that are devices.
    pub const DEVICES: [Self; 3] = [Self::DeviceClass, Self::ResourceSlice, Self::ResourceClaim];

    pub fn kind(self) -> Kind {
        let api_version = match self {
            Self::Job(kind) => return kind.0.kind(),
            Self::Pod | Self::LimitRange | Self::Node | Self::Namespace => "v1",
            Self::PriorityClass => "scheduling.k8s.io/v1",
            Self::RuntimeClass => "node.k8s.io/v1",
            Self::DeviceClass | Self::ResourceSlice | Self::ResourceClaim => devices::API_VERSION,
            _ => "kueue.x-k8s.io/v1beta2",
        };
        Kind::new(api_version, &format!("{self:?}"))
    }

    /// Every kind of job, and Workloads.
    pub fn jobs() -> Vec<Self> {
        super::Kind::all().map(super::Kind::subject).collect()
    }

    /// A kind that many clusters lack, or hide from researchers. If its jobs cannot be read, their
    /// Workloads are shown instead.
    pub fn is_optional(self) -> bool {
        Self::DEVICES.contains(&self)
            || matches!(self, Self::MultiKueueConfig | Self::MultiKueueCluster)
            || matches!(self, Self::Job(kind) if kind.0.origin == Origin::Operator || kind.0.hold == Hold::Gate)
    }

    fn is_namespaced(self) -> bool {
        self <= Self::LimitRange
    }
}

impl std::fmt::Display for Subject {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.kind().name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The client's default namespace.
    Own,
    /// Every namespace or, where that is forbidden, the client's own.
    Widest,
}

/// Where all the objects of a kind have been read.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    #[default]
    Nowhere,
    Namespace(String),
    Cluster,
}

impl Reach {
    pub fn covers(&self, namespace: &str) -> bool {
        *self == Self::Cluster || matches!(self, Self::Namespace(own) if own == namespace)
    }
}

/// The cluster cannot be seen, in whole or in part.
#[derive(Clone, Debug)]
pub struct Outage {
    pub why: String,
    /// When all that has been read was last known to be current. `None` if the jobs were never read.
    pub as_of: Option<Time>,
}

impl Outage {
    pub fn sentence(&self, now: Time) -> String {
        let age = self
            .as_of
            .map(|time| format!(" What is shown is {} old, from {}.", brief(now - time), stamp(time)));
        format!("The cluster is not answering ({}).{}", self.why, age.unwrap_or_default())
    }
}

struct Stream {
    subject: Subject,
    source: Source,
    task: AbortHandle,
    link: Link,
    /// What it has delivered, to be taken back if the right to read it is.
    objects: HashMap<Name, Identity>,
    /// A stream of one namespace has taken its place.
    is_replaced: bool,
}

/// Dropping it ends its watches.
pub struct Watches {
    client: Client,
    paths: Paths,
    tasks: JoinSet<()>,
    streams: Vec<Stream>,
    sender: mpsc::Sender<Update<RawChange>>,
    updates: mpsc::Receiver<Update<RawChange>>,
    /// The subjects that `Scope::Widest` could read only in the client's namespace.
    pub narrowed: Vec<Subject>,
}

impl Watches {
    pub fn new(client: &Client) -> Self {
        let (sender, updates) = mpsc::channel(256);
        Self {
            client: client.clone(),
            paths: Paths::new(client.clone()),
            tasks: JoinSet::new(),
            streams: Vec::new(),
            sender,
            updates,
            narrowed: Vec::new(),
        }
    }

    pub fn add(&mut self, subjects: &[Subject], scope: Scope) {
        subjects.iter().for_each(|subject| self.add_where(*subject, scope, None, None));
    }

    /// The jobs in `scope`. Their positions and loans depend on every Workload and queue.
    pub fn add_jobs(&mut self, scope: Scope) {
        self.add_labelled_jobs(scope, None);
    }

    pub fn add_labelled_jobs(&mut self, scope: Scope, labels: Option<&str>) {
        for subject in Subject::jobs().into_iter().filter(|it| *it != Subject::Workload) {
            self.add_where(subject, scope, labels.map(Into::into), None);
        }
        self.add(&[Subject::Workload, Subject::LocalQueue, Subject::ClusterQueue], Scope::Widest);
    }

    /// The pods that have or want room on a node, and their devices.
    pub fn add_unfinished_pods(&mut self, scope: Scope) {
        self.add(&Subject::DEVICES, scope);
        self.add_where(
            Subject::Pod,
            scope,
            None,
            Some("status.phase!=Succeeded,status.phase!=Failed".into()),
        );
    }

    /// Only the objects that pass a label selector and a field selector.
    pub fn add_where(
        &mut self,
        subject: Subject,
        scope: Scope,
        labels: Option<String>,
        fields: Option<String>,
    ) {
        let selectors = match subject {
            _ if labels.is_some() => vec![labels],
            // The second is for those that the webhook has not seen.
            Subject::Job(kind) if kind.0.is_pod() => {
                let unseen = format!("{},!{},!{}", names::QUEUE, names::MANAGED, names::POD_SET);
                vec![Some(names::MANAGED.into()), Some(unseen)]
            }
            Subject::Job(kind) if kind.0.hold == Hold::Gate => vec![Some(names::QUEUE.into())],
            _ => vec![None],
        };
        let is_confined = scope == Scope::Own && subject.is_namespaced();
        let namespace = if is_confined { self.client.default_namespace().into() } else { String::new() };
        // What is asked for by name or label may have been made a moment ago.
        let may_lag = subject <= Subject::Workload && fields.is_none() && selectors == [None];
        let source = Source { namespace, fields, may_lag, ..Source::all(subject.kind()) };
        selectors.into_iter().for_each(|labels| self.start(subject, Source { labels, ..source.clone() }));
    }

    fn start(&mut self, subject: Subject, source: Source) {
        let watch = Watch {
            client: self.client.clone(),
            paths: self.paths.clone(),
            source: source.clone(),
            watch: self.streams.len(),
            decode: |change| change.parse(),
            updates: self.sender.clone(),
        };
        self.streams.push(Stream {
            subject,
            source,
            task: self.tasks.spawn(watch.run()),
            link: Link::default(),
            objects: HashMap::new(),
            is_replaced: false,
        });
    }

    /// Whether every subject has been read to its end, or has been refused.
    pub fn is_settled(&self) -> bool {
        self.streams.iter().all(|stream| stream.link.has_answered)
    }

    pub async fn settle(&mut self, mut take: impl FnMut(Subject, RawChange)) -> anyhow::Result<()> {
        while !self.is_settled() {
            self.step(&mut take).await;
            if let Some(Outage { why, .. }) = self.outage() {
                bail!("cannot read from the cluster: {why}");
            }
        }
        Ok(())
    }

    /// Waits for news, and takes all that there is. Safe to cancel.
    pub async fn step(&mut self, mut take: impl FnMut(Subject, RawChange)) {
        let mut updates = Vec::new();
        self.updates.recv_many(&mut updates, 1024).await;
        for Update { watch: watches, news, .. } in updates {
            let stream = &mut self.streams[watches];
            if stream.is_replaced {
                continue;
            }
            match news {
                News::Change(change) => {
                    stream.link.hear(now());
                    match &change {
                        Change::Set(identity, _) => {
                            stream.objects.insert(identity.uid.clone(), identity.clone())
                        }
                        Change::Gone(identity) => stream.objects.remove(&identity.uid),
                    };
                    take(stream.subject, change);
                }
                News::Progress => stream.link.hear(now()),
                News::Health(health) => {
                    stream.link.note(health, now());
                    if let Some(Gap::Forbidden(_)) = stream.link.gap(now()) {
                        stream
                            .objects
                            .drain()
                            .for_each(|(_, identity)| take(stream.subject, Change::Gone(identity)));
                        self.give_up(watches);
                    }
                }
            }
        }
    }

    /// Waits for news, and then takes more for `period`.
    pub async fn gather(&mut self, period: Duration, mut take: impl FnMut(Subject, RawChange)) {
        self.step(&mut take).await;
        let end = Instant::now() + period;
        while Instant::now() < end && timeout_at(end, self.step(&mut take)).await.is_ok() {}
    }

    /// Asking again every few seconds would only fill the audit log. One namespace may still be allowed.
    fn give_up(&mut self, watches: usize) {
        let stream = &mut self.streams[watches];
        stream.task.abort();
        if stream.subject.is_namespaced() && stream.source.namespace.is_empty() {
            let source =
                Source { namespace: self.client.default_namespace().into(), ..stream.source.clone() };
            let subject = stream.subject;
            stream.is_replaced = true;
            self.narrowed.push(subject);
            self.start(subject, source);
        }
    }

    fn current(&self) -> impl Iterator<Item = &Stream> {
        self.streams.iter().filter(|stream| !stream.is_replaced)
    }

    pub fn gaps(&self) -> BTreeMap<Subject, Gap> {
        self.current().filter_map(|stream| Some((stream.subject, stream.link.gap(now())?))).collect()
    }

    pub fn outage(&self) -> Option<Outage> {
        let wanted =
            || self.current().filter(|stream| !stream.link.is_refused() && !stream.subject.is_optional());
        let why = wanted().find_map(|stream| match stream.link.gap(now()) {
            Some(Gap::Unreachable(why)) => Some(why),
            _ => None,
        })?;
        let lacks_jobs = wanted().any(|s| s.subject <= Subject::Workload && s.link.heard.is_none());
        let as_of = wanted().filter_map(|stream| stream.link.heard).min().filter(|_| !lacks_jobs);
        Some(Outage { why, as_of })
    }

    pub fn reach(&self, subject: Subject) -> Reach {
        let is_read = |stream: &&Stream| stream.link.heard.is_some() && !stream.link.is_refused();
        match self.current().filter(is_read).find(|stream| stream.subject == subject) {
            None => Reach::Nowhere,
            Some(stream) if stream.source.namespace.is_empty() => Reach::Cluster,
            Some(stream) => Reach::Namespace(stream.source.namespace.clone()),
        }
    }

    /// Fails, saying why, unless this subject could be read.
    pub fn require(&self, subject: Subject) -> anyhow::Result<()> {
        match self.gaps().get(&subject) {
            None => Ok(()),
            Some(Gap::Forbidden(why) | Gap::Unreachable(why)) => bail!("{why}"),
            Some(Gap::NotServed) => bail!("this cluster has no {subject} kind; is muster installed there?"),
        }
    }
}
