//! The controller's watches: which there are, whether each is live, and how far each has read.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use serde::Deserialize;

use super::Effect;
use super::predecessors::{self, Evidence};
use crate::api::appwrapper::AppWrapper;
use crate::api::config::Config;
use crate::api::kueue::{
    AdmissionCheck, ClusterQueue, Cohort, LocalQueue, ResourceFlavor, Topology, Workload,
    WorkloadPriorityClass,
};
use crate::api::names;
use crate::api::pytorchjob::PyTorchJob;
use crate::api::watch::{Change, Decode, Health, Source};
use crate::api::write::Kind;
use crate::jobs::batch::BatchJob;
use crate::model::{Labels, Pod, Span, Time};
use crate::translate::node::{NodeState, RawNode};
use crate::translate::pod::RawPod;
use crate::translate::{Claim, LimitRange, PriorityClass, ResourceQuota, RuntimeClass, Volume};

const REPLICA_LABEL: &str = "training.kubeflow.org/operator-name";
/// How long the refusal to watch a wrapped kind is believed.
pub const REFUSAL_LASTS: Span = Span::seconds(5);

/// The little that is kept of an object whose content does not matter.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Outline {
    pub metadata: OutlineMeta,
    /// Null unless the watch asks for whole objects.
    pub status: serde_json::Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OutlineMeta {
    pub labels: Labels,
    pub owner_references: Vec<OwnerReference>,
    pub deletion_timestamp: Option<String>,
}

/// A change to what administrators set up, which a standby replica follows too.
#[derive(Debug)]
pub enum Setup {
    Node(Change<NodeState>),
    Namespace(Change<Outline>),
    Flavor(Change<ResourceFlavor>),
    Topology(Change<Topology>),
    Check(Change<AdmissionCheck>),
    Cohort(Change<Cohort>),
    ClusterQueue(Change<ClusterQueue>),
    LocalQueue(Change<LocalQueue>),
    WorkloadPriority(Change<WorkloadPriorityClass>),
    PriorityClass(Change<PriorityClass>),
    RuntimeClass(Change<RuntimeClass>),
    LimitRange(Change<LimitRange>),
    ResourceQuota(Change<ResourceQuota>),
    Claim(Change<Claim>),
    Volume(Change<Volume>),
}

#[derive(Debug)]
pub enum WatchEvent {
    Setup(Box<Setup>),
    Pod(Change<Box<Pod>>),
    Wrapper(Change<Box<AppWrapper>>),
    Torch(Change<Box<PyTorchJob>>),
    Batch(Change<Box<BatchJob>>),
    Workload(Change<Box<Workload>>),
    /// An object of the watch's kind that carries an AppWrapper's label.
    Part(Change<Outline>),
    Service(Change<Outline>),
    Autoscaler(Change<Outline>),
    Predecessor(Evidence),
}

/// Drops the bulk of an object's metadata, which muster never reads or writes back.
fn lean<K: Resource>(mut object: K) -> K {
    let meta = object.meta_mut();
    meta.managed_fields = None;
    if let Some(annotations) = &mut meta.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    object
}

/// Parsing leaves spare capacity in every list, and a copy has none.
fn boxed<K: Resource + Clone>(object: K) -> Box<K> {
    Box::new(lean(object).clone())
}

/// A kind without which the others can still be scheduled.
fn optional<K: Resource<DynamicType = ()>>() -> Source {
    Source { optional: true, ..Source::all(Kind::of::<K>()) }
}

fn without_bulk(source: Source) -> Source {
    Source { without_bulk: true, ..source }
}

fn setup(change: Setup) -> serde_json::Result<WatchEvent> {
    Ok(WatchEvent::Setup(Box::new(change)))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Live,
    Down,
    /// A wrapped kind that does not exist (404) or that muster may not watch. Its watch has stopped.
    Refused {
        status: u16,
        message: String,
        at: Time,
    },
}

struct Watch {
    kind: Kind,
    is_part: bool,
    state: State,
    /// Why it was last down.
    error: String,
    reached: u64,
}

/// A watch to start. Its updates carry the number `watch`.
pub struct Subscription {
    pub watch: usize,
    pub source: Source,
    pub decode: Decode<WatchEvent>,
}

#[derive(Default)]
pub struct Watches {
    watches: Vec<Watch>,
    parts: BTreeMap<Kind, usize>,
    /// The watches to start and stop.
    pub effects: Vec<Effect>,
}

impl Watches {
    pub fn follow_setup(&mut self) {
        let all = |version, kind| Source::all(Kind::new(version, kind));
        self.follow(all("v1", "Node"), |c| setup(Setup::Node(c.parse::<RawNode>()?.map(NodeState::from))));
        self.follow(Source { metadata_only: true, ..all("v1", "Namespace") }, |c| {
            setup(Setup::Namespace(c.parse()?))
        });
        self.follow(Source::all(Kind::of::<ResourceFlavor>()), |c| {
            setup(Setup::Flavor(c.parse()?.map(lean)))
        });
        self.follow(optional::<Topology>(), |c| setup(Setup::Topology(c.parse()?)));
        self.follow(optional::<AdmissionCheck>(), |c| setup(Setup::Check(c.parse()?)));
        self.follow(optional::<Cohort>(), |c| setup(Setup::Cohort(c.parse()?.map(lean))));
        self.follow(Source::all(Kind::of::<ClusterQueue>()), |c| {
            setup(Setup::ClusterQueue(c.parse()?.map(lean)))
        });
        self.follow(Source::all(Kind::of::<LocalQueue>()), |c| {
            setup(Setup::LocalQueue(c.parse()?.map(lean)))
        });
        self.follow(optional::<WorkloadPriorityClass>(), |c| setup(Setup::WorkloadPriority(c.parse()?)));
        self.follow(all("scheduling.k8s.io/v1", "PriorityClass"), |c| {
            setup(Setup::PriorityClass(c.parse()?))
        });
        self.follow(all("node.k8s.io/v1", "RuntimeClass"), |c| setup(Setup::RuntimeClass(c.parse()?)));
        self.follow(all("v1", "LimitRange"), |c| setup(Setup::LimitRange(c.parse()?)));
        self.follow(all("v1", "ResourceQuota"), |c| setup(Setup::ResourceQuota(c.parse()?)));
        self.follow(all("v1", "PersistentVolumeClaim"), |c| setup(Setup::Claim(c.parse()?)));
        self.follow(all("v1", "PersistentVolume"), |c| setup(Setup::Volume(c.parse()?)));
    }

    pub fn follow_jobs(&mut self, config: &Config) {
        self.follow(Source::all(Kind::pod()), |c| {
            Ok(WatchEvent::Pod(c.parse::<RawPod>()?.map(|pod| Box::new(pod.into()))))
        });
        self.follow(without_bulk(optional::<AppWrapper>()), |c| {
            Ok(WatchEvent::Wrapper(c.parse()?.map(boxed)))
        });
        self.follow(without_bulk(optional::<PyTorchJob>()), |c| Ok(WatchEvent::Torch(c.parse()?.map(boxed))));
        self.follow(without_bulk(Source::all(Kind::of::<Workload>())), |c| {
            Ok(WatchEvent::Workload(c.parse()?.map(boxed)))
        });
        self.follow(without_bulk(Source::all(Kind::of::<BatchJob>())), |c| {
            Ok(WatchEvent::Batch(c.parse()?.map(boxed)))
        });
        if config.pytorch.reconciler {
            self.follow(Source::labelled(service(), REPLICA_LABEL), |c| c.parse().map(WatchEvent::Service));
            self.follow(Source { metadata_only: true, ..Source::all(autoscaler()) }, |c| {
                c.parse().map(WatchEvent::Autoscaler)
            });
        }
        for lease in predecessors::leases(config) {
            let fields = Some(format!("metadata.name={lease}"));
            self.follow(Source { fields, ..Source::all(Kind::of::<Lease>()) }, |c| {
                Ok(WatchEvent::Predecessor(Evidence::Lease(c.parse()?)))
            });
        }
        self.follow(Source::all(Kind::of::<ClusterRole>()), |c| {
            Ok(WatchEvent::Predecessor(Evidence::of_role(c.parse()?)))
        });
        self.follow(Source::all(Kind::of::<ClusterRoleBinding>()), |c| {
            Ok(WatchEvent::Predecessor(Evidence::of_binding(c.parse()?)))
        });
    }

    fn follow(&mut self, source: Source, decode: Decode<WatchEvent>) {
        let (watch, kind) = (self.watches.len(), source.kind.clone());
        self.watches.push(Watch {
            kind,
            is_part: false,
            state: State::Starting,
            error: String::new(),
            reached: 0,
        });
        self.effects.push(Effect::Watch(Subscription { watch, source, decode }));
    }

    /// The state of the watch on components of this kind, which is started if need be.
    pub fn of_parts(&mut self, kind: &Kind, now: Time) -> State {
        if *kind == Kind::of::<PyTorchJob>() {
            return State::Live;
        }
        // Pods and Jobs have watches of their own, and no other core kind says how it has ended.
        let metadata_only = matches!(kind.api_version.as_str(), "v1" | "batch/v1");
        let source = || Source { metadata_only, ..Source::labelled(kind.clone(), names::WRAPPER) };
        let decode: Decode<WatchEvent> = |change| change.parse().map(WatchEvent::Part);
        let Some(&at) = self.parts.get(kind) else {
            self.parts.insert(kind.clone(), self.watches.len());
            self.follow(source(), decode);
            self.watches[self.parts[kind]].is_part = true;
            return State::Starting;
        };
        if matches!(self.watches[at].state, State::Refused { at: refused, .. } if now - refused > REFUSAL_LASTS)
        {
            self.effects.push(Effect::Watch(Subscription { watch: at, source: source(), decode }));
            self.watches[at].state = State::Starting;
        }
        self.watches[at].state.clone()
    }

    pub fn kind(&self, watch: usize) -> &Kind {
        &self.watches[watch].kind
    }

    pub fn advance(&mut self, watch: usize, version: u64) {
        let reached = &mut self.watches[watch].reached;
        *reached = version.max(*reached);
    }

    /// Records a watch's health, and says whether AppWrappers that waited for it can go on.
    pub fn report(&mut self, at: usize, health: Health, now: Time) -> bool {
        let watch = &mut self.watches[at];
        let before = watch.state.clone();
        watch.state = match health {
            Health::Live => State::Live,
            Health::Down { status: status @ (403..=405), message } if watch.is_part => {
                self.effects.push(Effect::Unwatch(at));
                State::Refused { status, message, at: now }
            }
            Health::Down { status, message } => {
                // The API server answers 429 for a moment after a CRD is installed.
                if before != State::Down && (&before, status) != (&State::Starting, 429) {
                    tracing::warn!(
                        kind = watch.kind.name,
                        "a watch is down, and decisions wait for it: {message}"
                    );
                }
                watch.error = message;
                State::Down
            }
        };
        watch.is_part && watch.state != before
    }

    /// Whether what the controller knows is current, so that it may decide.
    pub fn are_live(&self) -> bool {
        self.watches.iter().all(|watch| watch.is_part || watch.state == State::Live)
    }

    /// Why it is not, preferably in the words of a watch that has failed.
    pub fn blindness(&self) -> Option<String> {
        let waiting = self.watches.iter().filter(|watch| !watch.is_part && watch.state != State::Live);
        let Watch { kind, state, error, .. } = waiting.min_by_key(|watch| watch.state != State::Down)?;
        Some(match state {
            State::Down => format!("the watch of {} is down: {error}", kind.name),
            _ => format!("the list of {} is not complete", kind.name),
        })
    }

    /// The watches that will deliver a write to an object of this kind.
    pub fn carrying<'a>(&'a self, kind: &'a Kind, is_component: bool) -> impl Iterator<Item = usize> + 'a {
        let carries = move |watch: &Watch| match watch.is_part {
            true => is_component,
            // That watch has only the Services of replicas.
            false => !(is_component && kind.name == "Service"),
        };
        (0..self.watches.len())
            .filter(move |at| self.watches[*at].kind == *kind && carries(&self.watches[*at]))
    }

    pub fn has_reached(&self, watch: usize, version: u64) -> bool {
        self.watches[watch].reached >= version
    }
}

pub fn service() -> Kind {
    Kind::new("v1", "Service")
}

pub fn autoscaler() -> Kind {
    Kind::new("autoscaling/v2", "HorizontalPodAutoscaler")
}
