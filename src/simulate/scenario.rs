//! The cluster that a trace is replayed on, and the gang that each job becomes there.
//!
//! A job log holds only jobs that were allowed in, so every queue admits every namespace, and
//! admission checks pass at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Millis;
use super::trace::TracedJob;
use super::training::{Faults, Training};
use crate::model::{
    Amount, ClusterQueue, Event, Flavor, FlavorQuotas, HOSTNAME, Labels, LocalQueue, LocalQueueId, Name,
    Node, PODS, PodSet, Quota, ResourceGroup, Resources, Selector, Settings, Shape, Span, Strategy,
    Toleration, Victims, is_gpu,
};

/// The name of each gang's one pod set.
pub(super) const POD_SET: &str = "main";
const DEFAULT_GPU: &str = "nvidia.com/gpu";
/// The name of the made-up flavor and queue.
const ALL: &str = "all";
/// So many that a made-up node limits only GPUs.
const PODS_ON_A_MADE_UP_NODE: i64 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    StrictFifo,
    BestEffort,
    /// Best effort, with a reservation for the first gang that has waited this long.
    Backfill(Span),
}

#[derive(Clone, Copy, Debug)]
pub struct MadeUpNodes {
    pub count: u32,
    pub gpus_each: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Delays {
    /// From admission until the pods run.
    pub start: Span,
    /// From the end of a job, or its eviction, until its pods are gone.
    pub stop: Span,
}

/// What the user asked for.
#[derive(Default)]
pub struct Blueprint {
    /// The objects of the user's files. A later one replaces an earlier one of the same name.
    pub objects: Vec<Event>,
    pub nodes: Option<MadeUpNodes>,
    /// Replaces the strategy of every ClusterQueue.
    pub policy: Option<Policy>,
    /// For jobs that name none.
    pub default_queue: Option<String>,
    pub settings: Settings,
    pub delays: Delays,
    /// Gives each job that has no time limit one of this many times its duration.
    pub limit_factor: Option<f64>,
    /// The longest time limit, which jobs that have none get too.
    pub max_time: Option<Span>,
    /// In queues that preempt none of their own jobs, higher priorities preempt lower ones.
    pub preempts: bool,
    /// Of the jobs, whose priority is raised by one.
    pub urgent_share: f64,
    pub training: Training,
    pub faults: Faults,
    pub seed: u64,
}

pub struct Scenario {
    pub(super) settings: Settings,
    pub(super) delays: Delays,
    pub(super) urgent_share: f64,
    pub(super) training: Training,
    pub(super) faults: Faults,
    pub(super) seed: u64,
    /// Those that are open, and so can fail. Never empty.
    pub(super) nodes: Vec<Node>,
    /// Tell these to a new scheduler.
    pub(super) events: Vec<Event>,
    /// On open nodes. Never zero.
    pub(super) gpus: u64,
    /// Some queue makes reservations.
    pub(super) reserves: bool,
    limit_factor: Option<f64>,
    max_time: Option<Span>,
    routes: Routes,
}

/// Where a job goes, and the nodes that it finds there.
#[derive(Clone)]
pub(super) struct Route {
    pub queue: LocalQueueId,
    pub cluster_queue: Name,
    pub max_notice: Option<Span>,
    pub time_limits: crate::model::TimeLimits,
    gpu: Name,
    gpus_per_node: u32,
}

enum Routes {
    /// The files have no queues, so all jobs share one.
    Shared(Route),
    Named {
        default: Option<String>,
        by_name: BTreeMap<String, Vec<Route>>,
    },
}

#[derive(Default)]
struct Objects {
    nodes: BTreeMap<Name, Node>,
    flavors: BTreeMap<Name, Flavor>,
    cluster_queues: BTreeMap<Name, ClusterQueue>,
    local_queues: BTreeMap<LocalQueueId, LocalQueue>,
    others: Vec<Event>,
}

impl Scenario {
    pub fn new(blueprint: Blueprint) -> Result<Self, String> {
        let mut objects = Objects::from_events(blueprint.objects);
        match (blueprint.nodes, objects.nodes.is_empty()) {
            (Some(nodes), true) => objects.make_up_nodes(nodes),
            (Some(_), false) => return Err("the files have nodes of their own; leave out --nodes".into()),
            (None, true) => {
                return Err(
                    "there are no nodes: give --nodes and --gpus-per-node, or -f with Node objects".into()
                );
            }
            (None, false) => {}
        }
        let gpus = objects.open_nodes().map(|node| u64::from(whole(node.allocatable.gpus()))).sum();
        if gpus == 0 {
            return Err("no node that is ready and uncordoned has a GPU".into());
        }
        let routes = if objects.cluster_queues.is_empty() {
            Routes::Shared(objects.make_up_queue())
        } else {
            Routes::Named { default: blueprint.default_queue, by_name: objects.routes() }
        };
        for queue in objects.cluster_queues.values_mut() {
            queue.namespaces = Some(Selector::default());
            queue.checks.clear();
            if blueprint.preempts && queue.preemption.within_queue == Victims::Never {
                queue.preemption.within_queue = Victims::LowerPriority;
            }
            if let Some(policy) = blueprint.policy {
                (queue.strategy, queue.reserve_after) = match policy {
                    Policy::StrictFifo => (Strategy::StrictFifo, None),
                    Policy::BestEffort => (Strategy::BestEffortFifo, None),
                    Policy::Backfill(after) => (Strategy::BestEffortFifo, Some(after)),
                };
            }
        }
        Ok(Self {
            settings: blueprint.settings,
            delays: blueprint.delays,
            urgent_share: blueprint.urgent_share,
            training: blueprint.training,
            faults: blueprint.faults,
            seed: blueprint.seed,
            nodes: objects.open_nodes().cloned().collect(),
            gpus,
            reserves: objects.cluster_queues.values().any(|queue| queue.reserve_after.is_some()),
            limit_factor: blueprint.limit_factor,
            max_time: blueprint.max_time,
            routes,
            events: objects.into_events(),
        })
    }

    pub(super) fn route(&self, job: &TracedJob) -> Result<&Route, String> {
        let (default, by_name) = match &self.routes {
            Routes::Shared(route) => return Ok(route),
            Routes::Named { default, by_name } => (default, by_name),
        };
        let valid = || {
            let names = by_name.iter().filter(|(_, routes)| routes.len() == 1).map(|(name, _)| name.as_str());
            names.take(30).collect::<Vec<_>>().join(", ")
        };
        let Some(name) = job.queue.as_ref().or(default.as_ref()) else {
            let mut all = by_name.values().flatten();
            let only = all.next().filter(|first| all.all(|other| other.cluster_queue == first.cluster_queue));
            return only
                .ok_or_else(|| format!("the job names no queue; give --queue with one of {}", valid()));
        };
        // Names of Kubernetes objects are lower-case.
        match by_name.get(&name.to_lowercase()).map(Vec::as_slice) {
            Some([route]) => Ok(route),
            Some(_) => Err(format!("several namespaces have a queue {name:?}; use one of {}", valid())),
            None => Err(format!("there is no queue {name:?}; use one of {}", valid())),
        }
    }

    /// The name under which a job's figures are added up.
    pub(super) fn queue_name<'a>(&'a self, job: &'a TracedJob, route: &'a Route) -> &'a str {
        match self.routes {
            Routes::Shared(_) => job.queue.as_deref().unwrap_or("(none)"),
            Routes::Named { .. } => &route.cluster_queue,
        }
    }

    /// A limit counts from admission, so one that is made up leaves time to start.
    pub(super) fn time_limit(&self, job: &TracedJob) -> Option<Millis> {
        let of_queue = self.route(job).map(|route| route.time_limits).unwrap_or_default();
        let made_up = |factor: f64| (job.duration as f64 * factor).ceil() as Millis;
        let made_up = self.limit_factor.map(|factor| made_up(factor) + self.delays.start.num_milliseconds());
        let asked = job.time_limit.or(made_up).or(of_queue.default.map(|default| default.num_milliseconds()));
        asked
            .into_iter()
            .chain(self.max_time.into_iter().chain(of_queue.max).map(|most| most.num_milliseconds()))
            .min()
    }
}

impl Route {
    /// One pod, or as many whole nodes as hold this many GPUs.
    pub fn pods_for(&self, gpus: u32) -> u32 {
        gpus.div_ceil(self.gpus_per_node).max(1)
    }

    pub fn pod_set(&self, gpus: u32) -> PodSet {
        let each = Amount::from_units(gpus.min(self.gpus_per_node).into());
        let requests: Resources = [(self.gpu.clone(), each)].into_iter().collect();
        // Kubernetes' ExtendedResourceToleration plugin gives GPU pods this toleration.
        let tolerations = vec![Toleration { key: Some(self.gpu.to_string()), ..Toleration::default() }];
        PodSet {
            name: POD_SET.into(),
            count: self.pods_for(gpus),
            min_count: None,
            identity: None,
            shape: Arc::new(Shape { charge: requests.clone(), requests, tolerations, ..Shape::default() }),
        }
    }
}

impl Objects {
    fn from_events(events: Vec<Event>) -> Self {
        let mut all = Self::default();
        for event in events {
            match event {
                Event::Node(node) => drop(all.nodes.insert(node.name.clone(), node)),
                Event::Flavor(flavor) => {
                    // No node comes that the scenario does not have.
                    all.flavors.insert(flavor.name.clone(), Flavor { autoscale: Some(false), ..flavor });
                }
                Event::ClusterQueue(queue) => drop(all.cluster_queues.insert(queue.name.clone(), queue)),
                Event::LocalQueue(queue) => {
                    // Stored usage belongs to the real clock, not to the trace's.
                    all.local_queues.insert(queue.id.clone(), LocalQueue { consumed: None, ..queue });
                }
                other => all.others.push(other),
            }
        }
        all
    }

    fn into_events(self) -> Vec<Event> {
        let namespaces =
            self.local_queues.keys().map(|id| Event::Namespace(id.namespace.clone(), Labels::new()));
        let mut events: Vec<_> = namespaces.chain(self.others).collect();
        events.extend(self.nodes.into_values().map(Event::Node));
        events.extend(self.flavors.into_values().map(Event::Flavor));
        events.extend(self.cluster_queues.into_values().map(Event::ClusterQueue));
        events.extend(self.local_queues.into_values().map(Event::LocalQueue));
        events
    }

    fn open_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().filter(|node| node.open)
    }

    /// The nodes are dealt out in turn to the flavors that have GPU quota, and take their labels.
    fn make_up_nodes(&mut self, nodes: MadeUpNodes) {
        let pools: BTreeMap<&Name, &Name> = (self.cluster_queues.values().filter_map(gpu_group))
            .flat_map(|(gpu, group)| group.flavors.iter().map(move |quotas| (&quotas.flavor, gpu)))
            .collect();
        let mut pools = pools.iter().cycle();
        for index in 0..nodes.count {
            let pool = pools.next();
            let name = format!("node-{index:06}");
            let flavor = pool.and_then(|(flavor, _)| self.flavors.get(*flavor));
            let mut labels = flavor.map(|flavor| flavor.node_labels.clone()).unwrap_or_default();
            labels.insert(HOSTNAME.into(), name.clone());
            let gpu = pool.map_or(DEFAULT_GPU, |(_, gpu)| gpu);
            let room = [(gpu, nodes.gpus_each.into()), (PODS, PODS_ON_A_MADE_UP_NODE)];
            let allocatable =
                room.into_iter().map(|(name, units)| (name, Amount::from_units(units))).collect();
            let node = Node { name: name.into(), labels, allocatable, open: true, ..Node::default() };
            self.nodes.insert(node.name.clone(), node);
        }
    }

    /// One queue with quota for every GPU, on any node.
    fn make_up_queue(&mut self) -> Route {
        let gpu = self.commonest_gpu();
        let nominal = self.open_nodes().map(|node| node.allocatable.get(&gpu)).sum();
        let quotas = vec![Quota { resource: gpu.clone(), nominal, ..Quota::default() }];
        let flavors = vec![FlavorQuotas { flavor: ALL.into(), quotas }];
        let groups = vec![ResourceGroup { resources: vec![gpu], flavors }];
        let flavor =
            Flavor { name: ALL.into(), tolerations: vec![Toleration::default()], ..Flavor::default() };
        self.flavors.insert(ALL.into(), flavor);
        let queue = ClusterQueue { name: ALL.into(), groups, ..ClusterQueue::default() };
        self.cluster_queues.insert(ALL.into(), queue);
        self.direct_route(&ALL.into())
    }

    fn commonest_gpu(&self) -> Name {
        let amounts =
            self.open_nodes().flat_map(|node| node.allocatable.iter()).filter(|(name, _)| is_gpu(name));
        let all: Resources = amounts.map(|(name, amount)| (name.clone(), amount)).collect();
        all.iter().max_by_key(|(_, amount)| *amount).map_or(DEFAULT_GPU.into(), |(name, _)| name.clone())
    }

    /// A LocalQueue goes by `NAMESPACE/NAME`, its name and its namespace. A ClusterQueue goes by
    /// its name, unless exactly one LocalQueue does.
    fn routes(&mut self) -> BTreeMap<String, Vec<Route>> {
        let mut by_name: BTreeMap<String, Vec<Route>> = BTreeMap::new();
        let mut by_namespace = by_name.clone();
        for queue in self.local_queues.values() {
            let LocalQueueId { namespace, name } = &queue.id;
            let route = self.route_through(queue);
            by_name.entry(format!("{namespace}/{name}")).or_default().push(route.clone());
            by_name.entry(name.to_string()).or_default().push(route.clone());
            by_namespace.entry(namespace.to_string()).or_default().push(route);
        }
        for name in self.cluster_queues.keys().cloned().collect::<Vec<_>>() {
            if by_name.get(&*name).is_none_or(|routes| routes.len() > 1) {
                by_name.insert(name.to_string(), vec![self.direct_route(&name)]);
            }
        }
        by_namespace.retain(|_, routes| routes.len() == 1);
        by_namespace.extend(by_name);
        by_namespace
    }

    /// Through a LocalQueue of its own, in a namespace that no real one can be named like.
    fn direct_route(&mut self, cluster_queue: &Name) -> Route {
        let id = LocalQueueId { namespace: "(trace)".into(), name: cluster_queue.clone() };
        let queue =
            LocalQueue { id: id.clone(), cluster_queue: cluster_queue.clone(), ..LocalQueue::default() };
        let route = self.route_through(&queue);
        self.local_queues.insert(id, queue);
        route
    }

    /// Gangs are cut to the largest node among the queue's flavors.
    fn route_through(&self, queue: &LocalQueue) -> Route {
        let group = self.cluster_queues.get(&queue.cluster_queue).and_then(gpu_group);
        let gpu = group.map_or_else(|| self.commonest_gpu(), |(gpu, _)| gpu.clone());
        let selectors: Vec<_> = (group.iter().flat_map(|(_, group)| &group.flavors))
            .filter_map(|quotas| self.flavors.get(&quotas.flavor))
            .map(|flavor| Selector::exactly(&flavor.node_labels))
            .collect();
        let is_in_a_flavor = |node: &Node| selectors.iter().any(|selector| selector.matches(&node.labels));
        let sizes = self.open_nodes().map(|node| (is_in_a_flavor(node), whole(node.allocatable.get(&gpu))));
        let gpus_per_node = sizes.filter(|&(_, gpus)| gpus > 0).max().map_or(1, |(_, gpus)| gpus);
        let outer = self.cluster_queues.get(&queue.cluster_queue);
        let max_notice = outer.and_then(|queue| queue.max_notice);
        Route {
            queue: queue.id.clone(),
            cluster_queue: queue.cluster_queue.clone(),
            max_notice,
            time_limits: queue.limits.time.within(outer.map(|outer| outer.limits.time).unwrap_or_default()),
            gpu,
            gpus_per_node,
        }
    }
}

/// The first GPU resource that a queue covers, and its group.
fn gpu_group(queue: &ClusterQueue) -> Option<(&Name, &ResourceGroup)> {
    queue.groups.iter().find_map(|group| Some((group.resources.iter().find(|name| is_gpu(name))?, group)))
}

fn whole(amount: Amount) -> u32 {
    (amount.millis() / 1000).clamp(0, u32::MAX.into()) as u32
}
