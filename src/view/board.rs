//! The objects that have been read, by UID.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Subject;
use super::feed::RawChange;
use super::records::{Kind, Submitted, Ticket};
use crate::api::config::Config;
use crate::api::kueue::{ClusterQueue, Cohort, LocalQueue, Topology, Workload};
use crate::api::names;
use crate::cluster::watch::Change;
use crate::kinds;
use crate::model::{Name, Pod};
use crate::translate::node::{NodeState, RawNode};
use crate::translate::pod::RawPod;

#[derive(Default)]
pub struct Board {
    /// The controller's own settings cannot be read from here, and change nothing that is shown.
    config: Config,
    pub(super) submitted: BTreeMap<Name, Submitted>,
    pub(super) tickets: BTreeMap<Name, Ticket>,
    pub(super) local_queues: BTreeMap<Name, LocalQueue>,
    pub(super) cluster_queues: BTreeMap<Name, ClusterQueue>,
    pub(super) cohorts: BTreeMap<Name, Cohort>,
    pub(super) topologies: BTreeMap<Name, Topology>,
    pub(super) nodes: BTreeMap<Name, NodeState>,
    pub pods: BTreeMap<Name, Pod>,
    /// Keep only the pods that have GPUs, as a view of a whole cluster should.
    pub gpu_pods_only: bool,
}

#[derive(Deserialize)]
struct Outline {
    metadata: ObjectMeta,
    #[serde(default)]
    status: Value,
}

impl Board {
    pub fn apply(&mut self, subject: Subject, change: RawChange) {
        match &change {
            Change::Set(identity, object) => self.put(subject, &identity.uid, Some(object.get())),
            Change::Gone(identity) => self.put(subject, &identity.uid, None),
        }
    }

    /// `None` removes the object. So does text that cannot be decoded, unless it is a job.
    pub(super) fn put(&mut self, subject: Subject, uid: &Name, text: Option<&str>) {
        match subject {
            Subject::AppWrapper | Subject::PyTorchJob | Subject::Job => {
                let job = text.and_then(|text| self.job(subject, text));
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
            Subject::Node => store(&mut self.nodes, uid, decode::<RawNode>(text).map(Into::into)),
            Subject::Pod => {
                let wanted = |pod: &Pod| !self.gpu_pods_only || pod.requests.gpus().millis() > 0;
                let pod = decode::<RawPod>(text).map(Pod::from).filter(wanted);
                store(&mut self.pods, uid, pod);
            }
            _ => {}
        }
    }

    fn job(&self, subject: Subject, text: &str) -> Option<Submitted> {
        let Outline { metadata, status } = decode(Some(text))?;
        let kind = Kind::parse(&subject.kind().name)?;
        let outline = Submitted::named(kind, &metadata);
        // A component is shown as part of its AppWrapper.
        if kind != Kind::AppWrapper
            && metadata.labels.is_some_and(|labels| labels.contains_key(names::WRAPPER))
        {
            return None;
        }
        let read = |job: kinds::Job| Submitted::of(kind, job, &status, &self.config);
        let whole = match kind {
            Kind::AppWrapper => decode(Some(text)).map(|job| read(kinds::Job::AppWrapper(&job))),
            Kind::PyTorchJob => decode(Some(text)).map(|job| read(kinds::Job::PyTorch(&job))),
            Kind::Job | Kind::Workload => decode(Some(text)).map(|job| read(kinds::Job::Batch(&job))),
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
