//! The objects that have been read, by UID.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::capacity::Machine;
use super::devices::Devices;
use super::records::{JobRecord, Member, WorkloadRecord, is_a_jobs_pod};
use super::visibility::Told;
use super::watches::RawChange;
use super::{Reach, Subject, Watches};
use crate::api::config::Config;
use crate::api::kueue::{
    ClusterQueue, Cohort, LocalQueue, MultiKueueCluster, ResourceFlavor, Topology, Workload,
};
use crate::api::names;
use crate::api::watch::Change;
use crate::jobs::kinds::{Workloads, pod_group};
use crate::jobs::{Job, kinds, ownership};
use crate::model::{Name, Pod};
use crate::translate::devices::RawClaim;
use crate::translate::node::RawNode;
use crate::translate::pod::RawPod;
use crate::validation::syntax::to_label_value;

#[derive(Default)]
pub struct Cache {
    /// The defaults: the controller's own settings cannot be read from here.
    pub(super) config: Config,
    pub(super) submitted: BTreeMap<Name, JobRecord>,
    pub(super) workloads: BTreeMap<Name, WorkloadRecord>,
    /// For each job whose ranks outlast its master, the UID of the job that it is shown as.
    pub(super) outlasting: BTreeMap<Name, String>,
    pub(super) members: BTreeMap<Name, Member>,
    pub(super) local_queues: BTreeMap<Name, LocalQueue>,
    pub(super) cluster_queues: BTreeMap<Name, ClusterQueue>,
    pub(super) cohorts: BTreeMap<Name, Cohort>,
    pub(super) workers: BTreeMap<Name, MultiKueueCluster>,
    pub(super) topologies: BTreeMap<Name, Topology>,
    pub(super) nodes: BTreeMap<Name, Machine>,
    pub(super) flavors: BTreeMap<Name, ResourceFlavor>,
    pub(super) devices: Devices,
    pub pods: BTreeMap<Name, Pod>,
    /// Keep only the pods that have GPUs, as a view of a whole cluster should.
    pub gpu_pods_only: bool,
    /// Keep only the pods of the Workloads that have been read.
    pub pods_of_workloads_only: bool,
    /// The one namespace to show. Others' Workloads still count towards positions and loans.
    pub only: Option<String>,
    /// Where every Workload and LocalQueue is known.
    pub reach: Reach,
    pub(super) told: Told,
}

#[derive(Deserialize)]
struct Outline {
    metadata: ObjectMeta,
}

impl Cache {
    /// What a dump of a cluster says of its nodes, pods and Workloads.
    pub fn of_dump(objects: &[Value]) -> Self {
        let mut cache = Self { gpu_pods_only: true, reach: Reach::Cluster, ..Self::default() };
        for (index, object) in objects.iter().enumerate() {
            let subject = match object["kind"].as_str() {
                Some("Node") => Subject::Node,
                Some("Pod") => Subject::Pod,
                Some("Workload") => Subject::Workload,
                Some(kind)
                    if let Some(of_devices) = Subject::DEVICES.iter().find(|it| it.to_string() == kind) =>
                {
                    *of_devices
                }
                _ => continue,
            };
            // An object that no cluster has stored has no state to show.
            if object["metadata"]["uid"].is_string() {
                cache.put(subject, &index.to_string().into(), Some(&object.to_string()));
            }
        }
        if cache.workloads.is_empty() {
            cache.reach = Reach::Nowhere;
        }
        cache
    }

    pub fn note_reach(&mut self, watches: &Watches) {
        self.reach = watches.reach(Subject::Workload).min(watches.reach(Subject::LocalQueue));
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
            Subject::Job(kind) => {
                let meta = decode(text).map(|outline: Outline| outline.metadata);
                let job = text.and_then(|text| Job::read(kinds::of(&kind.0.kind()), text).ok());
                let shown_as = |meta: &ObjectMeta| {
                    let wrapper = ownership::controller(meta).filter(|owner| ownership::is_wrapper(owner));
                    wrapper.map(|owner| owner.uid.clone()).or(meta.uid.clone())
                };
                let outlasting = job.as_ref().filter(|job| job.report().has_stragglers);
                store(&mut self.outlasting, uid, outlasting.and_then(|job| shown_as(job.meta())));
                // A part is shown with the job that made it.
                let pod = job.as_ref().filter(|_| kind.0.is_pod());
                let is_a_member = pod.is_some_and(|pod| match pod.workloads() {
                    _ if pod.label(names::MANAGED).is_none() => is_a_jobs_pod(pod),
                    Workloads::One => pod.adapter.parent(pod).is_some(),
                    Workloads::Shared(_) => !pod_group::is_waiting(pod),
                    Workloads::Numbered(_) => true,
                });
                store(&mut self.members, uid, pod.and_then(Member::of));
                let submitted =
                    meta.filter(|meta| !is_a_member && !ownership::is_part(kind.0, meta)).map(|meta| {
                        job.map_or_else(
                            || JobRecord::named(kind, &meta),
                            |job| JobRecord::of(&job, &self.config),
                        )
                    });
                store(&mut self.submitted, uid, submitted);
            }
            Subject::Workload => {
                let workload =
                    decode(text).map(|workload: Workload| WorkloadRecord::of(&workload, &self.config));
                store(&mut self.workloads, uid, workload);
            }
            Subject::LocalQueue => store(&mut self.local_queues, uid, decode(text)),
            Subject::ClusterQueue => store(&mut self.cluster_queues, uid, decode(text)),
            Subject::Cohort => store(&mut self.cohorts, uid, decode(text)),
            Subject::MultiKueueCluster => store(&mut self.workers, uid, decode(text)),
            Subject::Topology => store(&mut self.topologies, uid, decode(text)),
            Subject::ResourceFlavor => store(&mut self.flavors, uid, decode(text)),
            Subject::DeviceClass => {
                let name = decode(text).and_then(|outline: Outline| outline.metadata.name);
                store(&mut self.devices.classes, uid, name.map(Name::from).zip(decode(text)));
            }
            Subject::ResourceSlice => drop(self.devices.slices.set(uid, decode(text))),
            Subject::ResourceClaim => {
                store(&mut self.devices.claims, uid, decode(text).and_then(RawClaim::allocated));
            }
            Subject::Node => {
                let node = decode(text).map(|node: RawNode| {
                    Machine::of(node.into(), decode(text).unwrap_or_default(), self.nodes.get(uid))
                });
                store(&mut self.nodes, uid, node);
            }
            Subject::Pod => {
                let is_of_a_workload = |pod: &Pod| {
                    self.workloads.values().any(|it| pod.workload.as_deref() == Some(&it.own.name))
                };
                let wanted = |pod: &Pod| {
                    (!self.gpu_pods_only || pod.requests.gpus().millis() > 0 || pod.has_device_claims)
                        && (!self.pods_of_workloads_only || is_of_a_workload(pod))
                };
                let pod = decode::<RawPod>(text).map(Pod::from).filter(wanted);
                store(&mut self.pods, uid, pod);
            }
            _ => {}
        }
    }

    /// The names that the Workloads of the jobs that have been read should have.
    pub fn workload_names(&self) -> Vec<String> {
        self.submitted.values().filter_map(|job| job.prebuilt.clone().or(job.workload.clone())).collect()
    }

    /// Label selectors for the Workloads that were not found by name. Each has the API server read them all.
    pub fn workload_labels(&self) -> Vec<String> {
        let is_found = |job: &JobRecord| {
            job.workload.is_some()
                && (job.prebuilt.is_some()
                    || self.workloads.values().any(|it| job.workload.as_ref() == Some(&it.own.name)))
        };
        let selector = |job: &JobRecord| match job.kind.0.queues_pod_by_pod {
            true => format!("{}={}", names::PART_OF, to_label_value(&job.name)),
            false => format!("{}={}", names::JOB_UID, job.uid),
        };
        self.submitted.values().filter(|job| !is_found(job)).map(selector).collect()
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
