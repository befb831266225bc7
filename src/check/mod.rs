//! Mistakes in a set-up, found in its objects. A cluster and a set of files are read alike, but for
//! `installation`.

mod capacity;
mod fleet;
pub mod installation;
mod jobs;
mod queues;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::config::Config;
use crate::api::write::Kind;
use crate::api::{kueue, names};
use crate::jobs::kinds;
use crate::model::{
    ClusterQueue, Cohort, Event, Flavor, Labels, LocalQueue, Name, Node, PlacementMode, Selector, Time,
    is_gpu,
};
use crate::scheduler::Scheduler;
use crate::translate::devices::Slices;
use crate::translate::{self, Environment, manifests};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Problem {
    Invalid,
    QuotaAboveCapacity,
    FlavorWithoutNodes,
    DanglingQueue,
    WorkerUnusable,
    JobNeverStarts,
    NodeNeedsFencing,
    RunsOutsideQuota,
    KindNotWatched,
    DeadApiService,
    HistoryAway,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub problem: Problem,
    /// Its kind and name.
    pub object: String,
    /// Goes on from `object` as one sentence.
    pub message: String,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub findings: Vec<Finding>,
    /// What could not be checked, and why.
    pub not_checked: Vec<&'static str>,
    /// How many objects were of a kind that is checked.
    pub objects: usize,
}

impl Report {
    fn add(&mut self, problem: Problem, object: String, message: String) {
        self.findings.push(Finding { problem, object, message });
    }
}

/// Files often hold only a part of a set-up, so what they have none of is not held against them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Cluster,
    /// A cluster that has an autoscaler.
    AutoscaledCluster,
    Files,
}

#[derive(Default)]
struct Setup {
    nodes: BTreeMap<Name, Node>,
    namespaces: BTreeMap<Name, Labels>,
    flavors: BTreeMap<Name, Flavor>,
    cohorts: BTreeMap<Name, Cohort>,
    cluster_queues: BTreeMap<Name, ClusterQueue>,
    local_queues: Vec<LocalQueue>,
    slices: Slices,
    fleet: fleet::Fleet,
    others: Vec<Event>,
    environment: Environment,
    jobs: Vec<Value>,
}

pub fn check(objects: Vec<Value>, origin: Origin, config: &Config) -> Report {
    let (mut setup, mut report) = (Setup::default(), Report::default());
    for object in objects {
        let title = title(&object);
        match setup.add(object, config) {
            Ok(is_known) => report.objects += usize::from(is_known),
            Err(why) => report.add(Problem::Invalid, title, format!("is invalid: {why}")),
        }
    }
    let mut settings = translate::settings(config);
    if origin == Origin::Files && setup.nodes.is_empty() {
        report.not_checked.push("The files hold no Node, so capacity and the fit of pods are not checked.");
        settings.default_placement = PlacementMode::QuotaOnly;
        setup.flavors.values_mut().for_each(|flavor| flavor.placement = None);
    }
    // A file cannot say whether the clusters answer.
    for event in setup.others.iter_mut().filter(|_| origin == Origin::Files) {
        if let Event::Check(name, is_active) = event {
            *is_active |= setup.fleet.checks.get(name).is_some_and(|check| check.status.is_none());
        }
    }
    if origin == Origin::AutoscaledCluster {
        setup.flavors.values_mut().for_each(|flavor| _ = flavor.autoscale.get_or_insert(true));
    }
    setup.assume_missing_namespaces(&mut report);
    setup.add_devices(config);
    capacity::check(&setup, settings.default_placement, config, &mut report);

    let mut scheduler = Scheduler::new(settings);
    setup.events().for_each(|event| scheduler.apply(event, Time::UNIX_EPOCH));
    scheduler.pass(Time::UNIX_EPOCH);
    fleet::check(&setup, origin, &mut report);
    queues::check(&setup, &scheduler, &mut report);
    jobs::check(&setup, origin, config, &mut scheduler, &mut report);
    report.findings.sort();
    report
}

fn namespace(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().unwrap_or("default")
}

pub fn title(object: &Value) -> String {
    let (kind, metadata) = (object["kind"].as_str().unwrap_or("An object"), &object["metadata"]);
    let name = metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or("(unnamed)");
    match metadata["namespace"].as_str() {
        Some(namespace) => format!("{kind} {namespace}/{name}"),
        None => format!("{kind} {name}"),
    }
}

/// A node whose kubelet is down or whose GPUs are unhealthy offers none of them, and is expected back.
fn as_when_well(mut object: Value) -> Value {
    let capacity = object.pointer("/status/capacity").and_then(Value::as_object).cloned();
    let is_node = object["kind"] == "Node";
    if let Some(Value::Object(allocatable)) = object.pointer_mut("/status/allocatable").filter(|_| is_node) {
        allocatable.extend(capacity.into_iter().flatten().filter(|(resource, _)| is_gpu(resource)));
    }
    object
}

impl Setup {
    /// Whether the object is of a kind that matters. A later object replaces one of the same name.
    fn add(&mut self, object: Value, config: &Config) -> Result<bool, String> {
        fn read<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<T, String> {
            serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
        }
        let name = Name::from(object["metadata"]["name"].as_str().unwrap_or_default());
        let is_kueues = object["apiVersion"].as_str().is_some_and(|v| v.starts_with(manifests::KUEUE_GROUP));
        let refusal = is_kueues.then(|| crate::webhook::check_kueue_object(&object, None, config).refusal());
        let is_job = kinds::known(&Kind::of_object(&object)).is_some_and(|it| {
            it.info().is_queued(config)
                && (!it.info().is_pod() || object["metadata"]["labels"][names::QUEUE].is_string())
        });
        let latest = || kueue::convert(object.clone(), kueue::V1BETA2);
        if object["kind"] == "AdmissionCheck" && object["spec"]["controllerName"] == kueue::MULTIKUEUE {
            self.fleet.checks.insert(name.clone(), read(&latest()?)?);
        }
        let known = &mut self.environment;
        match object["kind"]
            .as_str()
            .ok_or("it has no kind; a settings file is checked by `muster submit --dry-run -f`")?
        {
            kind if kind == "Workload" || is_job => self.jobs.push(object),
            "PriorityClass" => drop(known.priority_classes.insert(name, read(&object)?)),
            "RuntimeClass" => drop(known.runtime_classes.insert(name, read(&object)?)),
            "LimitRange" => {
                drop(known.limit_ranges.insert((namespace(&object).into(), name), read(&object)?))
            }
            "DeviceClass" => drop(known.device_classes.all.insert(name, read(&object)?)),
            "ResourceSlice" => drop(self.slices.set(&name, Some(read(&object)?))),
            "ResourceClaimTemplate" => {
                drop(known.claim_templates.insert((namespace(&object).into(), name), read(&object)?))
            }
            "ProvisioningRequestConfig" => {}
            "MultiKueueConfig" => drop(self.fleet.configs.insert(name, read(&latest()?)?)),
            "MultiKueueCluster" => drop(self.fleet.clusters.insert(name, read(&latest()?)?)),
            "WorkloadPriorityClass" => {
                known
                    .workload_priorities
                    .insert(name, read(&object["value"]).map_err(|_| "value: not a number")?);
            }
            _ => match manifests::event(as_when_well(object))
                .map_err(|why| refusal.clone().flatten().unwrap_or(why))?
            {
                None => return Ok(false),
                Some(Event::Node(node)) => drop(self.nodes.insert(name, node)),
                Some(Event::Namespace(_, labels)) => drop(self.namespaces.insert(name, labels)),
                Some(Event::Flavor(flavor)) => drop(self.flavors.insert(name, flavor)),
                Some(Event::Cohort(cohort)) => drop(self.cohorts.insert(name, cohort)),
                Some(Event::ClusterQueue(queue)) => drop(self.cluster_queues.insert(name, queue)),
                Some(Event::LocalQueue(queue)) => self.local_queues.push(queue),
                Some(other) => self.others.push(other),
            },
        }
        refusal.flatten().map_or(Ok(true), Err)
    }

    fn add_devices(&mut self, config: &Config) {
        let groups = self.cluster_queues.values().flat_map(|queue| &queue.groups);
        let classes = &mut self.environment.device_classes;
        classes.set_covered(groups.flat_map(|group| &group.resources).map(|name| &**name));
        let on = |node: &Name| Event::Devices(node.clone(), self.slices.on(node, classes, config));
        self.others.extend(self.slices.nodes().map(on));
    }

    /// A queue that serves a namespace whose labels are unknown is taken to admit it.
    fn assume_missing_namespaces(&mut self, report: &mut Report) {
        let mut has_assumed = false;
        for local in
            self.local_queues.iter().filter(|local| !self.namespaces.contains_key(&local.id.namespace))
        {
            self.others.push(Event::Namespace(local.id.namespace.clone(), Labels::new()));
            let queue = self.cluster_queues.get_mut(&local.cluster_queue);
            if let Some(selector) = queue.and_then(|queue| queue.namespaces.as_mut()) {
                has_assumed |= std::mem::take(selector) != Selector::default();
            }
        }
        if has_assumed {
            report.not_checked.push("Some Namespaces are not in the files, so their labels are not checked.");
        }
    }

    fn events(&self) -> impl Iterator<Item = Event> {
        let namespaces =
            self.namespaces.clone().into_iter().map(|(name, labels)| Event::Namespace(name, labels));
        namespaces
            .chain(self.nodes.values().cloned().map(Event::Node))
            .chain(self.flavors.values().cloned().map(Event::Flavor))
            .chain(self.cohorts.values().cloned().map(Event::Cohort))
            .chain(self.cluster_queues.values().cloned().map(Event::ClusterQueue))
            .chain(self.local_queues.iter().cloned().map(Event::LocalQueue))
            .chain(self.others.iter().cloned())
    }
}
