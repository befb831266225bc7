//! PyTorch's part: its two roles, the variables that `torch.distributed` and `torchrun` read, and
//! when a job has succeeded.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;

use super::Seen;
use super::blueprint::{Autoscaling, Blueprint, EventReasons, Restart, Role, Success};
use crate::api::config::Config;
use crate::api::pytorchjob::{ElasticPolicy, PyTorchJob};
use crate::api::write::Kind;
use crate::jobs::kinds::pytorchjob::{self, CONTAINER, MASTER, WORKER};
use crate::jobs::{owner_reference, resize};
use crate::model::Pod;
use crate::translate::count;

type Variables = Vec<(&'static str, String)>;

pub fn blueprint<'a>(
    seen @ &Seen { job, admitted, workers, .. }: &Seen<'a>,
    config: &Config,
) -> Blueprint<'a> {
    let (name, specs) = (job.metadata.name.as_deref().unwrap_or_default(), &job.spec.pytorch_replica_specs);
    let has_master = specs.contains_key(MASTER);
    // With no admission it makes no pods, and those that it has are judged by its spec.
    let limits = admitted.filter(|admitted| !admitted.is_empty());
    let most = |role: &str| limits.map_or(u32::MAX, |limits| limits.get(role).copied().unwrap_or(0));
    let last_workers = last_workers(seen, name);
    let workers = workers.or(last_workers.as_ref());
    let (mut roles, mut ports) = (Vec::new(), Vec::new());
    for (title, spec) in specs {
        let mut template = spec.template.value();
        ports.push(pytorchjob::ensure_port(&mut template));
        if has_master && title == WORKER {
            pytorchjob::wait_for_master(&mut template, &format!("{name}-master-0"), config);
        }
        let policy = spec.restart_policy.as_deref().filter(|policy| !policy.is_empty());
        let chosen = workers.filter(|_| title == WORKER);
        let declared = spec.replicas.map_or(1, count).min(most(&title.to_lowercase()));
        roles.push(Role {
            replicas: chosen.map_or(declared, |chosen| chosen.len() as u32),
            chosen: chosen.cloned(),
            restart: policy.map_or(Some(Restart::OnFailure), Restart::parse),
            name: title.to_lowercase(),
            title: title.clone(),
            template,
        });
    }
    let world = World {
        job,
        has_master,
        is_resized: workers.is_some(),
        nodes: roles.iter().map(|role| u64::from(role.replicas)).sum(),
        leader_port: ports.first().copied().unwrap_or_default(),
        worker_port: ports.last().copied().unwrap_or_default(),
    };
    let elastic = job.spec.elastic_policy.as_ref();
    Blueprint {
        meta: &job.metadata,
        owner: owner_reference(Kind::of::<PyTorchJob>(), &job.metadata),
        run_policy: &job.spec.run_policy,
        main_container: CONTAINER,
        success: if elastic.is_some() { Success::Any } else { Success::All },
        environment: Box::new(move |role, index| world.environment(role, index)),
        autoscaling: elastic.filter(|policy| !policy.metrics.is_empty()).map(|policy| {
            let (min, max) = bounds(policy, roles.last().map_or(1, |workers| workers.replicas.into()));
            let within = |workers: u64| workers.clamp(1, most("worker").max(1).into()) as u32;
            Autoscaling { min: within(min), max: within(max), metrics: &policy.metrics }
        }),
        queued: admitted.is_some(),
        invalid: flaw(job),
        reasons: EventReasons { failed: "PyTorchJobFailed", restarting: "PyTorchJobRestarting" },
        roles,
    }
}

/// The Workers of an elastic job whose size went with its admission. Any of them may yet succeed.
fn last_workers(seen: &Seen, name: &str) -> Option<BTreeSet<u32>> {
    seen.job.spec.elastic_policy.as_ref().filter(|_| seen.admitted.is_some_and(BTreeMap::is_empty))?;
    let index = |pod: &&Pod| pod.name.strip_prefix(name)?.strip_prefix("-worker-")?.parse::<u32>().ok();
    Some(seen.pods.iter().filter_map(index).collect::<BTreeSet<_>>()).filter(|all| !all.is_empty())
}

fn flaw(job: &PyTorchJob) -> Option<String> {
    let specs = &job.spec.pytorch_replica_specs;
    if let Some(other) = specs.keys().find(|role| *role != MASTER && *role != WORKER) {
        Some(format!("spec.pytorchReplicaSpecs has the role {other:?}, and only Master and Worker exist"))
    } else if specs.is_empty() {
        Some("spec.pytorchReplicaSpecs has no roles".into())
    } else if specs.get(MASTER).is_some_and(|master| master.replicas.is_some_and(|replicas| replicas != 1)) {
        Some("there must be exactly one Master".into())
    } else if job.spec.elastic_policy.is_some() && !specs.contains_key(WORKER) {
        Some("spec.elasticPolicy needs a Worker".into())
    } else {
        None
    }
}

/// The fewest and the most nodes. One stands in for the other, and `usual` for both.
fn bounds(policy: &ElasticPolicy, usual: u64) -> (u64, u64) {
    let or_usual = |bound: Option<i32>| bound.map_or(usual, |nodes| count(nodes).into());
    (
        or_usual(policy.min_replicas.or(policy.max_replicas)),
        or_usual(policy.max_replicas.or(policy.min_replicas)),
    )
}

/// What all the ranks of a job must agree on.
struct World<'a> {
    job: &'a PyTorchJob,
    has_master: bool,
    is_resized: bool,
    nodes: u64,
    leader_port: u64,
    worker_port: u64,
}

impl World<'_> {
    fn environment(&self, role: &Role, index: u32) -> Variables {
        let spec = &self.job.spec;
        let mut all = vec![("PYTHONUNBUFFERED", "1".to_owned())];
        all.extend(self.ranks(role, index));
        let elastic_processes = spec.elastic_policy.as_ref().and_then(|policy| policy.n_proc_per_node);
        let processes = spec.nproc_per_node.clone().or(elastic_processes.is_none().then(|| "auto".into()));
        all.extend(processes.map(|processes| ("PET_NPROC_PER_NODE", processes)));
        match &spec.elastic_policy {
            Some(policy) => all.extend(self.rendezvous(policy)),
            None => all.push(("PET_NNODES", self.nodes.to_string())),
        }
        all
    }

    fn ranks(&self, role: &Role, index: u32) -> Variables {
        let leader = if self.has_master { "master" } else { "worker" };
        let address = format!("{}-{leader}-0", self.job.name_any());
        let rank = u64::from(index) + u64::from(self.has_master && role.title == WORKER);
        let processes = self.job.spec.nproc_per_node.as_ref().and_then(|text| text.parse::<u32>().ok());
        let mut all = vec![
            ("MASTER_PORT", self.leader_port.to_string()),
            ("PET_MASTER_PORT", self.leader_port.to_string()),
            ("MASTER_ADDR", address.clone()),
            ("PET_MASTER_ADDR", address),
            ("WORLD_SIZE", self.nodes.saturating_mul(processes.unwrap_or(1).into()).to_string()),
            ("RANK", rank.to_string()),
            ("PET_NODE_RANK", rank.to_string()),
        ];
        if !self.has_master {
            // The training operator gives such a job none of these, so its author may have set them.
            let containers = role.template["spec"]["containers"].as_array().into_iter().flatten();
            let own: Vec<_> =
                containers.filter_map(|container| container["env"].as_array()).flatten().collect();
            all.retain(|(name, _)| !own.iter().any(|variable| variable["name"] == *name));
        }
        all
    }

    fn rendezvous(&self, policy: &ElasticPolicy) -> Variables {
        // torchrun takes an empty variable for a value, where the API means "not set".
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let host = given(&policy.rdzv_host).unwrap_or_else(|| format!("{}-worker-0", self.job.name_any()));
        let port = policy.rdzv_port.map_or(self.worker_port, |port| count(port).into());
        let (min, max) = bounds(policy, self.nodes);
        let restarts = policy.max_restarts.max(self.is_resized.then_some(resize::RESTARTS));
        let pairs = policy
            .rdzv_conf
            .iter()
            .filter_map(|pair| Some(format!("{}={}", given(&pair.key)?, given(&pair.value)?)));
        let all = [
            ("PET_RDZV_ENDPOINT", Some(format!("{host}:{port}"))),
            ("PET_RDZV_BACKEND", Some(given(&policy.rdzv_backend).unwrap_or_else(|| "c10d".into()))),
            ("PET_NNODES", Some(format!("{min}:{max}"))),
            ("PET_MAX_RESTARTS", restarts.map(|restarts| restarts.to_string())),
            // With the shared store, the agents deadlock when a node joins a job that runs.
            ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", self.is_resized.then(|| "1".into())),
            ("PET_NPROC_PER_NODE", policy.n_proc_per_node.map(|processes| processes.to_string())),
            ("PET_RDZV_ID", given(&policy.rdzv_id)),
            ("PET_RDZV_CONF", Some(pairs.collect::<Vec<_>>().join(",")).filter(|conf| !conf.is_empty())),
            ("PET_STANDALONE", (policy.standalone == Some(true)).then(|| "1".into())),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}
