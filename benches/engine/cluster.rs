//! The made-up cluster and its jobs. Everything comes from a fixed seed.

use std::sync::Arc;

use fastrand::Rng;
use muster::model::*;

const GPU: &str = "nvidia.com/gpu";
const BLOCK: &str = "example.com/block";
const RACK: &str = "example.com/rack";
const DRIVER: &str = "gpu.example.com";
const MODEL: &str = "gpu.example.com/model";
const ROOT: &str = "gpu.example.com/root";
const NODES_IN_RACK: usize = 16;
const NODES_IN_BLOCK: usize = 1280;
const QUEUES_IN_COHORT: usize = 20;

#[derive(Clone, Copy)]
pub struct Size {
    pub nodes: usize,
    pub queues: usize,
    pub waiting: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    Plain,
    /// Every queue preempts lower priorities, and reclaims what it has lent.
    Preemption,
    /// The same, with fair sharing.
    FairSharing,
    /// Every queue makes reservations.
    Backfill,
}

impl Policy {
    pub fn settings(self) -> Settings {
        let strategies = vec![FairStrategy::LessThanOrEqualToFinalShare, FairStrategy::LessThanInitialShare];
        Settings { fair_sharing: (self == Self::FairSharing).then_some(strategies), ..Settings::default() }
    }
}

fn resources(gpus: i64, cpus: i64, gibibytes: i64) -> Resources {
    let amounts = [(GPU, gpus), ("cpu", cpus), ("memory", gibibytes << 30)];
    amounts.into_iter().map(|(name, units)| (name, Amount::from_units(units))).collect()
}

fn local_queue(queue: usize) -> LocalQueueId {
    LocalQueueId { namespace: format!("team-{queue}").into(), name: "main".into() }
}

/// Nodes of 8 GPUs in racks and blocks, and queues in cohorts whose quotas add up to all of them.
pub fn objects(size: Size, policy: Policy) -> Vec<Event> {
    let levels = [BLOCK, RACK, HOSTNAME].map(String::from).into();
    let mut events = vec![
        Event::Topology(Topology { name: "network".into(), levels }),
        Event::Flavor(Flavor { name: "gpu".into(), topology: Some("network".into()), ..Flavor::default() }),
    ];
    events.extend((0..size.nodes).map(|at| Event::Node(node(at))));
    for at in 0..size.queues {
        let queue = cluster_queue(at, (size.nodes / size.queues) as u32, policy);
        let local =
            LocalQueue { id: local_queue(at), cluster_queue: queue.name.clone(), ..LocalQueue::default() };
        events.extend([Event::ClusterQueue(queue), Event::LocalQueue(local)]);
    }
    events
}

fn node(at: usize) -> Node {
    let labels = [(BLOCK, at / NODES_IN_BLOCK), (RACK, at / NODES_IN_RACK)];
    let labels = labels.into_iter().map(|(key, value)| (key.into(), value.to_string())).collect();
    let mut allocatable = resources(8, 128, 1024);
    allocatable.set(&PODS.into(), Amount::from_units(110));
    Node { name: format!("node-{at}").into(), labels, allocatable, open: true, ..Node::default() }
}

fn cluster_queue(at: usize, nodes: u32, policy: Policy) -> ClusterQueue {
    let nominal = resources(8, 128, 1024).times(nodes);
    let quotas = nominal.iter().map(|(resource, nominal)| Quota {
        resource: resource.clone(),
        nominal,
        ..Quota::default()
    });
    let flavors = vec![FlavorQuotas { flavor: "gpu".into(), quotas: quotas.collect() }];
    let preempts =
        Preemption { within_queue: Victims::LowerPriority, reclaim: Victims::Any, ..Preemption::default() };
    ClusterQueue {
        name: format!("team-{at}").into(),
        cohort: Some(format!("cohort-{}", at / QUEUES_IN_COHORT).into()),
        groups: vec![ResourceGroup {
            resources: nominal.iter().map(|entry| entry.0.clone()).collect(),
            flavors,
        }],
        namespaces: Some(Selector::default()),
        preemption: if matches!(policy, Policy::Preemption | Policy::FairSharing) {
            preempts
        } else {
            Preemption::default()
        },
        reserve_after: (policy == Policy::Backfill).then(Span::zero),
        ..ClusterQueue::default()
    }
}

fn pod_set(name: &str, count: u32, gpus: i64, cpus_per_gpu: i64, level: Level) -> PodSet {
    let requests = resources(gpus, gpus * cpus_per_gpu, gpus * 96);
    let topology = TopologyRequest { level, ..TopologyRequest::default() };
    let shape = Shape { charge: requests.clone(), requests, topology, ..Shape::default() };
    PodSet { name: name.into(), count, min_count: None, shape: Arc::new(shape), identity: None }
}

/// 1,024 whole nodes that must share a block.
pub fn giant() -> Workload {
    let pod_sets = vec![pod_set("main", 1024, 8, 8, Level::Required(BLOCK.into()))];
    Workload { id: WorkloadId("team-0/giant".into()), queue: local_queue(0), pod_sets, ..Workload::default() }
}

/// The large cluster's GPUs as devices, of which every fourth rack has an older model.
pub fn as_devices(nodes: usize) -> Vec<Event> {
    let events = (0..nodes).flat_map(|at| {
        let mut node = node(at);
        node.allocatable.set(&GPU.into(), Amount::ZERO);
        let model =
            Attribute::Text(if (at / NODES_IN_RACK).is_multiple_of(4) { "a100" } else { "h100" }.into());
        let device = |index: i64| {
            let attributes = vec![(MODEL.into(), model.clone()), (ROOT.into(), Attribute::Int(index / 4))];
            let (pool, name) = ((DRIVER.into(), node.name.clone()), format!("gpu-{index}").into());
            let device = Device { pool, name, attributes, ..Device::default() }.into();
            NodeDevice { device, is_gpu: true, extended: Vec::new() }
        };
        [Event::Devices(node.name.clone(), (0..8).map(device).collect()), Event::Node(node)]
    });
    events.collect()
}

/// 1,024 pods that each claim four devices of one model and root, spread evenly over the blocks. Each
/// `round` has a selector and labels of its own, so nothing that was worked out for an earlier one helps.
pub fn giant_with_devices(round: usize) -> Workload {
    let selector = format!("device.attributes['{DRIVER}'].model in ['h100', '{round}']");
    let selectors = vec![muster::device_selector(selector.into())];
    let request = DeviceRequest { resource: GPU.into(), count: 4, selectors, is_gpu: true, extended: None };
    let constraints = vec![MatchAttribute { attribute: ROOT.into(), requests: vec![0] }];
    let mut set = pod_set("main", 1024, 4, 8, Level::Unconstrained);
    let shape = Arc::make_mut(&mut set.shape);
    shape.requests.set(&GPU.into(), Amount::ZERO);
    shape.devices = Some(DeviceNeeds { requests: vec![request], constraints }.into());

    let (namespace, label) = (local_queue(0).namespace, ("job".to_owned(), round.to_string()));
    let labels = Selector::exactly(&[label.clone()].into());
    let pods = vec![PodSelector { labels, namespaces: vec![namespace.clone()], ..PodSelector::default() }];
    let spread = SpreadConstraint {
        key: BLOCK.into(),
        max_skew: 1,
        min_domains: 1,
        all_keys: vec![BLOCK.into()],
        node_affinity: Some(Vec::new()),
        heeds_taints: false,
    };
    let (labels, terms) = (
        vec![(label.0.into(), label.1.into())],
        vec![PodTerm { pods, rule: PodRule::Spread(spread.into()) }],
    );
    set.identity = Some(PodIdentity { namespace, labels, terms, ..PodIdentity::default() }.into());
    Workload { pod_sets: vec![set], ..giant() }
}

/// An endless supply of jobs of 24 shapes, from one GPU to eight nodes.
pub struct Jobs {
    random: Rng,
    shapes: Vec<Vec<PodSet>>,
    queues: Vec<LocalQueueId>,
    made: u64,
}

impl Jobs {
    pub fn new(size: Size) -> Self {
        let shapes = [8, 14].into_iter().flat_map(|cpus| {
            let plain = |name, count, gpus| pod_set(name, count, gpus, cpus, Level::Unconstrained);
            let simple = [(1, 1), (2, 1), (1, 2), (4, 2), (1, 4), (2, 4), (1, 8), (2, 8)];
            simple.map(|(count, gpus)| vec![plain("main", count, gpus)]).into_iter().chain([
                vec![plain("master", 1, 8), plain("worker", 3, 8)],
                vec![plain("master", 1, 1), plain("worker", 2, 4)],
                vec![pod_set("main", 4, 8, cpus, Level::Required(RACK.into()))],
                vec![pod_set("main", 8, 8, cpus, Level::Preferred(RACK.into()))],
            ])
        });
        let queues = (0..size.queues).map(local_queue).collect();
        Self { random: Rng::with_seed(1), shapes: shapes.collect(), queues, made: 0 }
    }

    /// One in ten has a raised priority. Time limits are from an hour to a day.
    pub fn next(&mut self, now: Time) -> Workload {
        self.made += 1;
        let queue = self.queues[self.random.usize(..self.queues.len())].clone();
        Workload {
            id: WorkloadId(format!("{}/job-{}", queue.namespace, self.made).into()),
            queue,
            priority: i32::from(self.random.u8(..10) == 0),
            queued_at: now,
            arrival: self.made,
            pod_sets: self.shapes[self.random.usize(..self.shapes.len())].clone(),
            time_limit: Some(Span::hours([1, 2, 4, 8, 24][self.random.usize(..5)])),
            stop_grace: Span::seconds(30),
            ..Workload::default()
        }
    }
}
