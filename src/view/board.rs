//! The objects that have been read, by UID.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::capacity::Machine;
use super::feed::RawChange;
use super::records::{Kind, Submitted, Ticket};
use super::{Feed, Reach, Subject};
use crate::api::config::Config;
use crate::api::kueue::{ClusterQueue, Cohort, LocalQueue, ResourceFlavor, Topology, Workload};
use crate::api::watch::Change;
use crate::jobs;
use crate::model::{Name, Pod};
use crate::translate::node::RawNode;
use crate::translate::pod::RawPod;

#[derive(Default)]
pub struct Board {
    /// The defaults: the controller's own settings cannot be read from here.
    pub(super) config: Config,
    pub(super) submitted: BTreeMap<Name, Submitted>,
    pub(super) tickets: BTreeMap<Name, Ticket>,
    /// For each PyTorchJob whose ranks outlast its master, the UID of the job that it is shown as.
    pub(super) outlasting: BTreeMap<Name, String>,
    pub(super) local_queues: BTreeMap<Name, LocalQueue>,
    pub(super) cluster_queues: BTreeMap<Name, ClusterQueue>,
    pub(super) cohorts: BTreeMap<Name, Cohort>,
    pub(super) topologies: BTreeMap<Name, Topology>,
    pub(super) nodes: BTreeMap<Name, Machine>,
    pub(super) flavors: BTreeMap<Name, ResourceFlavor>,
    pub pods: BTreeMap<Name, Pod>,
    /// Keep only the pods that have GPUs, as a view of a whole cluster should.
    pub gpu_pods_only: bool,
    /// The one namespace to show. Others' Workloads still count towards positions and loans.
    pub only: Option<String>,
    /// Where every Workload and LocalQueue is known.
    pub reach: Reach,
}

#[derive(Deserialize)]
struct Outline {
    metadata: ObjectMeta,
    #[serde(default)]
    status: Value,
}

impl Outline {
    fn outlasting(&self) -> Option<String> {
        let count = |role: &str, key: &str| self.status["replicaStatuses"][role][key].as_u64().unwrap_or(0);
        let wrapper =
            self.metadata.owner_references.iter().flatten().find(|owner| owner.kind == "AppWrapper");
        let job = wrapper.map(|owner| &owner.uid).or(self.metadata.uid.as_ref());
        job.filter(|_| count("Master", "succeeded") > 0 && count("Worker", "active") > 0).cloned()
    }
}

impl Board {
    /// What a dump of a cluster says of its nodes, pods and Workloads.
    pub fn of_dump(objects: &[Value]) -> Self {
        let mut board = Self { gpu_pods_only: true, reach: Reach::Cluster, ..Self::default() };
        for (index, object) in objects.iter().enumerate() {
            let subject = match object["kind"].as_str() {
                Some("Node") => Subject::Node,
                Some("Pod") => Subject::Pod,
                Some("Workload") => Subject::Workload,
                _ => continue,
            };
            // An object that no cluster has stored has no state to show.
            if object["metadata"]["uid"].is_string() {
                board.put(subject, &index.to_string().into(), Some(&object.to_string()));
            }
        }
        if board.tickets.is_empty() {
            board.reach = Reach::Nowhere;
        }
        board
    }

    pub fn note_reach(&mut self, feed: &Feed) {
        self.reach = feed.reach(Subject::Workload).min(feed.reach(Subject::LocalQueue));
    }

    pub(super) fn shows(&self, namespace: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only == namespace)
    }

    pub fn apply(&mut self, subject: Subject, change: RawChange) {
        self.take_in(subject, &change);
    }

    pub fn take_in(&mut self, subject: Subject, change: &RawChange) {
        match change {
            Change::Set(identity, object) => self.put(subject, &identity.uid, Some(object.get())),
            Change::Gone(identity) => self.put(subject, &identity.uid, None),
        }
    }

    /// `None` removes the object. So does text that cannot be decoded, unless it is a job.
    pub(super) fn put(&mut self, subject: Subject, uid: &Name, text: Option<&str>) {
        match subject {
            Subject::AppWrapper | Subject::PyTorchJob | Subject::Job => {
                let outline: Option<Outline> = decode(text);
                store(&mut self.outlasting, uid, outline.as_ref().and_then(Outline::outlasting));
                let job = outline.zip(text).and_then(|(outline, text)| self.job(subject, outline, text));
                store(&mut self.submitted, uid, job);
            }
            Subject::Workload => {
                let ticket = decode(text).map(|workload: Workload| Ticket::of(&workload, &self.config));
                store(&mut self.tickets, uid, ticket);
            }
            Subject::LocalQueue => store(&mut self.local_queues, uid, decode(text)),
            Subject::ClusterQueue => store(&mut self.cluster_queues, uid, decode(text)),
            Subject::Cohort => store(&mut self.cohorts, uid, decode(text)),
            Subject::Topology => store(&mut self.topologies, uid, decode(text)),
            Subject::ResourceFlavor => store(&mut self.flavors, uid, decode(text)),
            Subject::Node => {
                let node = decode(text).map(|node: RawNode| {
                    Machine::of(node.into(), decode(text).unwrap_or_default(), self.nodes.get(uid))
                });
                store(&mut self.nodes, uid, node);
            }
            Subject::Pod => {
                let wanted = |pod: &Pod| !self.gpu_pods_only || pod.requests.gpus().millis() > 0;
                let pod = decode::<RawPod>(text).map(Pod::from).filter(wanted);
                store(&mut self.pods, uid, pod);
            }
            _ => {}
        }
    }

    fn job(&self, subject: Subject, Outline { metadata, status }: Outline, text: &str) -> Option<Submitted> {
        let kind = Kind::parse(&subject.kind().name)?;
        let outline = Submitted::named(kind, &metadata);
        // A component is shown as part of its AppWrapper.
        if jobs::ownership::is_component(&subject.kind().name, &metadata) {
            return None;
        }
        let read = |job: jobs::Job| Submitted::of(kind, job, &status, &self.config);
        let whole = match kind {
            Kind::AppWrapper => decode(Some(text)).map(|job| read(jobs::Job::AppWrapper(&job))),
            Kind::PyTorchJob => decode(Some(text)).map(|job| read(jobs::Job::PyTorch(&job))),
            Kind::Job | Kind::Workload => decode(Some(text)).map(|job| read(jobs::Job::Batch(&job))),
        };
        Some(whole.unwrap_or(outline))
    }

    /// The UIDs of the jobs, whether or not a queue has them.
    pub fn job_uids(&self) -> impl Iterator<Item = &Name> {
        self.submitted.keys()
    }
}

fn decode<T: DeserializeOwned>(text: Option<&str>) -> Option<T> {
    serde_json::from_str(text?).ok()
}

fn store<T>(map: &mut BTreeMap<Name, T>, uid: &Name, value: Option<T>) {
    match value {
        Some(value) => map.insert(uid.clone(), value),
        None => map.remove(uid),
    };
}
