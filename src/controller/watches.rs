//! The controller's watches: which there are, whether each is live, and how far each has read.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::Effect;
use super::claims::{self, Claimable};
use super::fleet::{FleetEvent, RemoteEvent};
use super::predecessors::{self, Evidence};
use super::provisioning::ProvisioningEvent;
use crate::api::config::Config;
use crate::api::kueue::{
    AdmissionCheck, ClusterQueue, Cohort, LocalQueue, MultiKueueCluster, MultiKueueConfig,
    ProvisioningRequestConfig, ResourceFlavor, Topology, Workload, WorkloadPriorityClass,
};
use crate::api::names;
use crate::api::provisioning_request::{self, ProvisioningRequest};
use crate::api::watch::{Change, Decode, Health, Source, drop_bookkeeping};
use crate::api::write::Kind;
use crate::jobs::kinds::{self, Adapter, Hold, Origin};
use crate::lifecycle::provisioning::template_kind;
use crate::model::{DeviceClaim, Labels, Pod, Span, Time};
use crate::translate::devices::RawClaim;
use crate::translate::node::{NodeState, RawNode};
use crate::translate::pod::RawPod;
use crate::translate::{LimitRange, PriorityClass, ResourceQuota, RuntimeClass};

const REPLICA_LABEL: &str = "training.kubeflow.org/operator-name";
/// How long a kind may take to be served once its CRD exists.
const ESTABLISHED_WITHIN: Span = Span::seconds(15);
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

impl OutlineMeta {
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }
}

/// A change to what administrators set up, which a standby replica follows too.
#[derive(Debug)]
pub enum Setup {
    Node(Change<NodeState>),
    Namespace(Change<Outline>),
    Flavor(Change<ResourceFlavor>),
    Topology(Change<Topology>),
    Check(Change<AdmissionCheck>),
    /// An object by which a node autoscaler shows.
    Autoscaler(Change<IgnoredAny>),
    Cohort(Change<Cohort>),
    ClusterQueue(Change<ClusterQueue>),
    LocalQueue(Change<LocalQueue>),
    WorkloadPriority(Change<WorkloadPriorityClass>),
    PriorityClass(Change<PriorityClass>),
    RuntimeClass(Change<RuntimeClass>),
    LimitRange(Change<LimitRange>),
    ResourceQuota(Change<ResourceQuota>),
    Claimable(Claimable),
}

#[derive(Debug)]
pub enum WatchEvent {
    Setup(Box<Setup>),
    Pod(Change<Box<Pod>>),
    /// A ResourceClaim, with its devices if it has any.
    DeviceClaim(Change<Option<DeviceClaim>>),
    /// An object of the watch's kind, which its adapter has yet to read.
    Job(Change<Box<RawValue>>),
    /// An object of the watch's kind, from which jobs take their pod templates.
    Referent(Change<serde_json::Value>),
    /// A CustomResourceDefinition.
    Definition(Change<IgnoredAny>),
    Workload(Change<Box<Workload>>),
    /// An object of the watch's kind that carries an AppWrapper's label.
    Component(Change<Outline>),
    Service(Change<Outline>),
    Autoscaler(Change<Outline>),
    Provisioning(Box<ProvisioningEvent>),
    Fleet(Box<FleetEvent>),
    /// From a watch of a worker cluster.
    Remote(RemoteEvent),
    Predecessor(Evidence),
}

fn lean<K: Resource>(mut object: K) -> K {
    drop_bookkeeping(object.meta_mut());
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

pub fn setup(change: Setup) -> serde_json::Result<WatchEvent> {
    Ok(WatchEvent::Setup(Box::new(change)))
}

fn provisioning(event: ProvisioningEvent) -> serde_json::Result<WatchEvent> {
    Ok(WatchEvent::Provisioning(Box::new(event)))
}

fn fleet(event: FleetEvent) -> serde_json::Result<WatchEvent> {
    Ok(WatchEvent::Fleet(Box::new(event)))
}

fn definitions() -> Source {
    Source {
        metadata_only: true,
        ..Source::all(Kind::new("apiextensions.k8s.io/v1", "CustomResourceDefinition"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Live,
    Down,
    /// No CRD defines the kind, so it has no objects and is not watched.
    Absent,
    /// A kind that does not exist (404), or that muster may not watch.
    Refused {
        status: u16,
        message: String,
        at: Time,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// Nothing is decided without it.
    Essential,
    /// The jobs of another project's kind. While it is down, only they wait.
    Operator,
    /// The components of a kind that has no other watch. It stops when it is refused.
    Components,
}

struct Watch {
    kind: Kind,
    purpose: Purpose,
    /// For a watch of only some objects of its kind: the label or the name that they must have.
    label: Option<&'static str>,
    state: State,
    /// Why it was last down.
    error: String,
    reached: u64,
    /// When its CRD was made, if that was seen.
    defined_at: Option<Time>,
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
    /// The watches of jobs, and of what they refer to.
    jobs: BTreeMap<Kind, usize>,
    components: BTreeMap<Kind, usize>,
    provisioning_requests: Option<usize>,
    /// By the name of the Secret that has a worker's kubeconfig.
    secrets: BTreeMap<String, usize>,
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
        claims::watches().into_iter().for_each(|(source, decode)| self.follow(source, decode));
        self.follow_autoscalers();
    }

    /// Cluster Autoscaler shows by its status, and Karpenter by a CRD. A team could make the status in any
    /// namespace but kube-system.
    fn follow_autoscalers(&mut self) {
        let maps = Source {
            namespace: "kube-system".into(),
            metadata_only: true,
            ..Source::all(Kind::new("v1", "ConfigMap"))
        };
        for (source, name) in
            [(maps, names::CLUSTER_AUTOSCALER_STATUS), (definitions(), names::KARPENTER_CRD)]
        {
            let source = Source { fields: Some(format!("metadata.name={name}")), ..source };
            let at = self.add(source.kind.clone(), Purpose::Essential);
            self.watches[at].label = Some(name);
            self.start(at, source, |c| setup(Setup::Autoscaler(c.parse()?)));
        }
    }

    fn follow_provisioning(&mut self) {
        self.follow(optional::<ProvisioningRequestConfig>(), |c| {
            provisioning(ProvisioningEvent::Config(c.parse()?))
        });
        self.follow(Source::labelled(template_kind(), names::MANAGED), |c| {
            provisioning(ProvisioningEvent::Template(c.parse()?))
        });
        self.provisioning_requests = Some(self.add(Kind::of::<ProvisioningRequest>(), Purpose::Operator));
    }

    pub fn of_provisioning_requests(&self) -> State {
        self.provisioning_requests.map_or(State::Absent, |at| self.watches[at].state.clone())
    }

    /// Watches these Secrets and no others.
    pub fn follow_secrets(&mut self, namespace: &str, wanted: &BTreeSet<&str>) {
        for (_, at) in self.secrets.extract_if(.., |name, _| !wanted.contains(name.as_str())) {
            self.watches[at].state = State::Absent;
            self.effects.push(Effect::Unwatch(at));
        }
        for name in wanted {
            if self.secrets.contains_key(*name) {
                continue;
            }
            let (at, fields) = (self.add(secret(), Purpose::Operator), Some(format!("metadata.name={name}")));
            self.watches[at].label = Some("kubeconfig");
            self.secrets.insert((*name).into(), at);
            let source = Source { namespace: namespace.into(), fields, ..Source::all(secret()) };
            self.start(at, source, |c| fleet(FleetEvent::Secret(c.parse()?)));
        }
    }

    pub fn of_secret(&self, name: &str) -> State {
        self.secrets.get(name).map_or(State::Absent, |at| self.watches[*at].state.clone())
    }

    pub fn follow_jobs(&mut self, config: &Config) {
        self.follow(Source::all(Kind::pod()), |c| {
            Ok(WatchEvent::Pod(c.parse::<RawPod>()?.map(|pod| Box::new(pod.into()))))
        });
        self.follow(claims::of_devices("ResourceClaim"), |c| {
            Ok(WatchEvent::DeviceClaim(c.parse()?.map(RawClaim::allocated)))
        });
        for kind in kinds::referents() {
            let at = self.add(kind.kind(), Purpose::Operator);
            self.jobs.insert(kind.kind(), at);
        }
        for kind in kinds::queueable().map(Adapter::info) {
            let purpose =
                if kind.origin == Origin::Operator { Purpose::Operator } else { Purpose::Essential };
            if kind.is_queued(config) || (purpose == Purpose::Essential && kind.hold != Hold::Gate) {
                let at = self.add(kind.kind(), purpose);
                self.jobs.insert(kind.kind(), at);
                // Most clusters have many of these, and few ask for a queue.
                let asks = Some(names::QUEUE)
                    .filter(|_| kind.hold == Hold::Gate && !config.manage_jobs_without_queue_name);
                self.watches[at].label = if kind.is_pod() { Some(names::MANAGED) } else { asks };
                if purpose == Purpose::Essential {
                    self.start_jobs(at, kind.origin == Origin::Muster);
                }
            }
        }
        self.follow(definitions(), |c| c.parse().map(WatchEvent::Definition));
        self.follow_provisioning();
        self.follow(optional::<MultiKueueConfig>(), |c| fleet(FleetEvent::Config(c.parse()?)));
        self.follow(optional::<MultiKueueCluster>(), |c| fleet(FleetEvent::Cluster(c.parse()?.map(lean))));
        self.follow(without_bulk(Source::all(Kind::of::<Workload>())), |c| {
            Ok(WatchEvent::Workload(c.parse()?.map(boxed)))
        });
        self.follow(Source::labelled(service(), REPLICA_LABEL), |c| c.parse().map(WatchEvent::Service));
        if config.pytorch.reconciler {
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

    fn add(&mut self, kind: Kind, purpose: Purpose) -> usize {
        self.watches.push(Watch {
            kind,
            purpose,
            label: None,
            state: State::Absent,
            error: String::new(),
            reached: 0,
            defined_at: None,
        });
        self.watches.len() - 1
    }

    fn start(&mut self, watch: usize, source: Source, decode: Decode<WatchEvent>) {
        self.watches[watch].state = State::Starting;
        self.effects.push(Effect::Watch(Subscription { watch, source, decode }));
    }

    fn follow(&mut self, source: Source, decode: Decode<WatchEvent>) {
        let at = self.add(source.kind.clone(), Purpose::Essential);
        self.start(at, source, decode);
    }

    fn start_jobs(&mut self, at: usize, optional: bool) {
        let Watch { kind, label, .. } = &self.watches[at];
        let source = Source { optional, labels: label.map(String::from), ..Source::all(kind.clone()) };
        match kinds::known(kind) {
            _ if Some(at) == self.provisioning_requests => {
                self.start(at, source, |c| provisioning(ProvisioningEvent::Request(c.parse()?.map(lean))))
            }
            Some(_) => self.start(at, without_bulk(source), |change| change.parse().map(WatchEvent::Job)),
            None => self.start(at, source, |change| change.parse().map(WatchEvent::Referent)),
        }
    }

    /// Starts or stops the watch of the objects that a CRD defines. Returns their kind if it has gone.
    pub fn define(&mut self, crd: &str, exists: bool, seen_at: Option<Time>) -> Option<Kind> {
        let mut kinds = kinds::queueable().map(Adapter::info).chain(kinds::referents());
        let at = match kinds.find(|it| crd == format!("{}.{}", it.plural(), it.group())) {
            Some(kind) => *self.jobs.get(&kind.kind()).filter(|_| kind.origin == Origin::Operator)?,
            None => self.provisioning_requests.filter(|_| crd == provisioning_request::CRD)?,
        };
        if !exists {
            self.watches[at].state = State::Absent;
            self.effects.push(Effect::Unwatch(at));
        } else if self.is_stopped(at) {
            self.watches[at].defined_at = seen_at;
            self.start_jobs(at, false);
        }
        (!exists).then(|| self.watches[at].kind.clone())
    }

    /// What it delivered before it was stopped may still arrive.
    pub fn is_stopped(&self, watch: usize) -> bool {
        self.watches[watch].state == State::Absent
    }

    /// Whether every job of this kind is in the cache. `None` if muster does not watch them.
    pub fn sees(&self, kind: &Kind) -> Option<bool> {
        Some(matches!(self.watches[*self.jobs.get(kind)?].state, State::Live | State::Absent))
    }

    /// The state of the watch on components of this kind, which is started if need be.
    pub fn of_components(&mut self, kind: &Kind, now: Time) -> State {
        if let Some(at) =
            self.jobs.get(kind).filter(|_| matches!(kinds::of(kind).info().hold, Hold::Suspend(_)))
        {
            return self.watches[*at].state.clone();
        }
        let at =
            self.components.get(kind).copied().unwrap_or_else(|| self.add(kind.clone(), Purpose::Components));
        self.components.insert(kind.clone(), at);
        if self.is_stopped(at)
            || matches!(self.watches[at].state, State::Refused { at: refused, .. } if now - refused > REFUSAL_LASTS)
        {
            // Pods have a watch of their own, and no other core kind says how it has ended.
            let source = Source {
                metadata_only: kind.group().is_empty(),
                ..Source::labelled(kind.clone(), names::WRAPPER)
            };
            self.start(at, source, |change| change.parse().map(WatchEvent::Component));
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

    /// Records a watch's health, and says whether that matters to the jobs that depend on it alone.
    pub fn report(&mut self, at: usize, health: Health, now: Time) -> bool {
        let watch = &mut self.watches[at];
        let before = std::mem::discriminant(&watch.state);
        watch.state = match health {
            Health::Live => State::Live,
            Health::Down { status: 404, .. }
                if watch.defined_at.is_some_and(|at| now - at < ESTABLISHED_WITHIN) =>
            {
                State::Starting
            }
            Health::Down { status: status @ (403..=405), message } if watch.purpose != Purpose::Essential => {
                if watch.purpose == Purpose::Components {
                    self.effects.push(Effect::Unwatch(at));
                } else if status != 404
                    && !matches!(watch.state, State::Refused { status: said, .. } if said == status)
                {
                    tracing::warn!(
                        kind = watch.kind.name,
                        "this kind cannot be watched, and its jobs wait: {message}"
                    );
                }
                State::Refused { status, message, at: now }
            }
            Health::Down { status, message } => {
                // The API server answers 429 for a moment after a CRD is installed.
                if watch.state != State::Down && (&watch.state, status) != (&State::Starting, 429) {
                    tracing::warn!(
                        kind = watch.kind.name,
                        "a watch is down, and decisions wait for it: {message}"
                    );
                }
                watch.error = message;
                State::Down
            }
        };
        watch.purpose != Purpose::Essential && std::mem::discriminant(&watch.state) != before
    }

    /// Why what the controller knows may be out of date, preferably in the words of a watch that has
    /// failed. A new leader also hears from every operator's kind first, so that their jobs keep their turn.
    pub fn blindness(&self, is_new: bool) -> Option<String> {
        let waiting = self.watches.iter().filter(|watch| match watch.purpose {
            Purpose::Essential => watch.state != State::Live,
            Purpose::Operator => is_new && watch.state == State::Starting,
            Purpose::Components => false,
        });
        let Watch { kind, state, error, .. } = waiting.min_by_key(|watch| watch.state != State::Down)?;
        Some(match state {
            State::Down => format!("the watch of {} is down: {error}", kind.name),
            _ => format!("the list of {} is not complete", kind.name),
        })
    }

    /// The watches that will deliver a write to an object of this kind.
    pub fn carrying<'a>(&'a self, kind: &'a Kind, is_component: bool) -> impl Iterator<Item = usize> + 'a {
        let carries = move |watch: &Watch| match watch.purpose {
            Purpose::Components => is_component,
            // It may never see the object. What a write to one of its own changes also shows in a pod.
            _ if watch.label.is_some() => false,
            // That watch has only the Services of replicas.
            _ => !(is_component && *kind == service()),
        };
        (0..self.watches.len())
            .filter(move |at| self.watches[*at].kind == *kind && carries(&self.watches[*at]))
    }

    pub fn has_reached(&self, watch: usize, version: u64) -> bool {
        self.watches[watch].reached >= version
    }
}

pub fn secret() -> Kind {
    Kind::new("v1", "Secret")
}

pub fn service() -> Kind {
    Kind::new("v1", "Service")
}

pub fn autoscaler() -> Kind {
    Kind::new("autoscaling/v2", "HorizontalPodAutoscaler")
}
