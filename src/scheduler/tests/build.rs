//! Short ways to describe queues, nodes and jobs.

use std::sync::Arc;

use crate::model::*;

pub const GPU: &str = "nvidia.com/gpu";
pub const RACK: &str = "example.com/rack";

pub fn units(count: i64) -> Amount {
    Amount::from_units(count)
}

pub fn seconds(count: i64) -> Span {
    Span::seconds(count)
}

pub fn id(name: &str) -> WorkloadId {
    WorkloadId(name.into())
}

pub fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

pub fn requests(gpus: i64, cpus: i64) -> Resources {
    [(GPU, units(gpus)), ("cpu", units(cpus))].into_iter().collect()
}

pub fn node(name: &str, gpus: i64) -> Node {
    let mut allocatable = requests(gpus, 64);
    allocatable.set(&PODS.into(), units(110));
    Node { name: name.into(), allocatable, open: true, ..Node::default() }
}

pub fn stranger(uid: &str, node: &str, gpus: i64) -> Occupant {
    Occupant {
        uid: uid.into(),
        node: node.into(),
        requests: requests(gpus, 0),
        host_ports: vec![],
        member_of: None,
        identity: None,
        spare: None,
    }
}

/// One group with this many GPUs in each flavor, and CPUs to spare.
pub fn groups(flavors: &[(&str, i64)]) -> Vec<ResourceGroup> {
    let quota = |resource: &str, nominal| Quota {
        resource: resource.into(),
        nominal: units(nominal),
        ..Quota::default()
    };
    let flavors = flavors.iter().map(|&(flavor, gpus)| FlavorQuotas {
        flavor: flavor.into(),
        quotas: vec![quota(GPU, gpus), quota("cpu", 100_000)],
    });
    vec![ResourceGroup { resources: vec![GPU.into(), "cpu".into()], flavors: flavors.collect() }]
}

pub fn queue(name: &str, gpus: i64) -> ClusterQueue {
    let namespaces = Some(Selector::default());
    ClusterQueue {
        name: name.into(),
        groups: groups(&[("any", gpus)]),
        namespaces,
        ..ClusterQueue::default()
    }
}

/// A queue in a cohort that preempts lower priorities and takes back what it has lent.
pub fn assertive(name: &str, gpus: i64, cohort: &str) -> ClusterQueue {
    let preemption =
        Preemption { within_queue: Victims::LowerPriority, reclaim: Victims::Any, ..Preemption::default() };
    ClusterQueue { cohort: Some(cohort.into()), preemption, ..queue(name, gpus) }
}

pub fn gpu_quota(queue: &mut ClusterQueue) -> &mut Quota {
    &mut queue.groups[0].flavors[0].quotas[0]
}

pub fn cohort(name: &str, parent: Option<&str>) -> Cohort {
    Cohort { name: name.into(), parent: parent.map(Name::from), groups: Vec::new(), weight: units(1) }
}

pub fn local(namespace: &str, cluster_queue: &str) -> LocalQueue {
    let id = LocalQueueId { namespace: namespace.into(), name: "main".into() };
    LocalQueue { id, cluster_queue: cluster_queue.into(), ..LocalQueue::default() }
}

pub fn pod_set(name: &str, count: u32, gpus: i64, cpus: i64) -> PodSet {
    let shape = Shape { requests: requests(gpus, cpus), charge: requests(gpus, cpus), ..Shape::default() };
    PodSet { name: name.into(), count, min_count: None, shape: Arc::new(shape), identity: None }
}

/// `TEAM/NAME`, with `pods` pods of `gpus` GPUs each.
pub fn job(name: &str, pods: u32, gpus: i64) -> Workload {
    let team = name.split('/').next().unwrap();
    Workload {
        id: id(name),
        queue: local(team, team).id,
        pod_sets: vec![pod_set("main", pods, gpus, 1)],
        ..Workload::default()
    }
}

pub fn on(node: &str) -> impl Fn(&mut Shape) {
    move |shape| {
        shape.affinity =
            vec![vec![NodeTerm { name: vec![Test::In(vec![node.into()])], ..NodeTerm::default() }]]
    }
}

/// A pod with the label `app`, which may keep the pods of an app in its namespace off its node.
pub fn identity(namespace: &str, app: &str, avoids: Option<&str>) -> Option<Arc<PodIdentity>> {
    let terms = avoids.map(|app| term(namespace, app, PodRule::Apart(HOSTNAME.into()))).into_iter().collect();
    let labels = vec![("app".into(), app.into())];
    Some(Arc::new(PodIdentity { namespace: namespace.into(), labels, terms, ..PodIdentity::default() }))
}

/// A rule about the pods of an app in a namespace.
pub fn term(namespace: &str, app: &str, rule: PodRule) -> PodTerm {
    let labels = Selector::exactly(&labels(&[("app", app)]));
    PodTerm {
        pods: vec![PodSelector { labels, namespaces: vec![namespace.into()], ..Default::default() }],
        rule,
    }
}

pub trait Tweaks {
    fn app(self, app: &str, avoids: Option<&str>) -> Self;
    fn priority(self, priority: i32) -> Self;
    fn limit(self, limit: i64) -> Self;
    /// Its first pod set is resized, from this many pods to its count, whenever it can be.
    fn elastic(self, least: u32) -> Self;
    fn shaped(self, edit: impl Fn(&mut Shape)) -> Self;
}

impl Tweaks for Workload {
    fn app(mut self, app: &str, avoids: Option<&str>) -> Self {
        let identity = identity(&self.queue.namespace, app, avoids);
        self.pod_sets.iter_mut().for_each(|set| set.identity.clone_from(&identity));
        self
    }

    fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    fn limit(self, limit: i64) -> Self {
        Self { time_limit: Some(seconds(limit)), ..self }
    }

    fn elastic(mut self, least: u32) -> Self {
        let (set, grows) = (&mut self.pod_sets[0], Some(Time::UNIX_EPOCH..Time::MAX_UTC));
        set.min_count = Some(least);
        self.elastic = Some(Elastic { pod_set: set.name.clone(), most: set.count, grows, shun: Vec::new() });
        self
    }

    fn shaped(mut self, edit: impl Fn(&mut Shape)) -> Self {
        self.pod_sets.iter_mut().for_each(|set| edit(Arc::make_mut(&mut set.shape)));
        self
    }
}
