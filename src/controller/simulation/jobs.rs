//! The simulated cluster's set-up, and the jobs that its users submit.

use serde_json::{Value, json};

use super::admission::MESH;
use super::api_server::{Key, Verb};
use super::checker::Reason;
use super::objects::{GPU, Object};
use super::{Action, STORM, World};
use crate::api::names;

pub const TEAMS: [&str; 2] = ["red", "blue"];
pub const JOBS: usize = 10;
/// On a pod: the number of its job.
const PLAN: &str = "plan";

#[derive(Clone, Debug)]
pub struct Plan {
    pub team: usize,
    pub is_wrapped: bool,
    /// A PyTorchJob. Otherwise it is an Indexed Job, whose pods are independent.
    pub is_gang: bool,
    /// The pods that must succeed, and how many of them run at once.
    pub ranks: u32,
    pub width: u32,
    pub gpus: u32,
    pub priority: i32,
    pub seconds: i64,
    pub time_limit: Option<i64>,
    pub writes_shared: bool,
    /// Its pods exit with 0 when they are told to stop.
    pub traps_signals: bool,
    /// How many more of its pods will crash, and how many will never start.
    pub crashes: u32,
    pub stalls: u32,
}

/// The job of a pod, and the pod's rank in it.
pub fn rank_of(pod: &Value) -> Option<(usize, u32)> {
    let label = |key: &str| pod["metadata"]["labels"][key].as_str();
    let index =
        label("training.kubeflow.org/replica-index").or(label("batch.kubernetes.io/job-completion-index"))?;
    let is_worker = label("training.kubeflow.org/replica-type") == Some("worker");
    Some((label(PLAN)?.parse().ok()?, index.parse::<u32>().ok()? + u32::from(is_worker)))
}

fn object(version: &str, kind: &str, namespace: Option<&str>, name: &str, spec: Value) -> Value {
    let mut object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}});
    json_patch::merge(&mut object, &json!({"metadata": {"namespace": namespace}, "spec": spec}));
    object
}

fn kueue(kind: &str, namespace: Option<&str>, name: &str, spec: Value) -> Value {
    object("kueue.x-k8s.io/v1beta2", kind, namespace, name, spec)
}

impl World {
    pub(super) fn set_up(&mut self) {
        (0..self.random.u32(4..7)).for_each(|number| self.add_node(&format!("node-{number}")));
        self.create(kueue("ResourceFlavor", None, "gpus", json!({})));
        for value in 0..3 {
            let mut class = kueue("WorkloadPriorityClass", None, &format!("level-{value}"), Value::Null);
            class["value"] = value.into();
            self.create(class);
        }
        self.quotas = ([16, 24].map(|most| self.random.u32(16..=most)), self.random.bool());
        for (team, gpus) in TEAMS.into_iter().zip(self.quotas.0) {
            let mut namespace = object("v1", "Namespace", None, team, Value::Null);
            namespace["metadata"]["labels"] = json!({MESH: self.random.bool().to_string()});
            self.create(namespace);
            let resources =
                json!([{"name": GPU, "nominalQuota": gpus}, {"name": "cpu", "nominalQuota": 999}]);
            let mut queue = json!({
                "namespaceSelector": {},
                "preemption": {"withinClusterQueue": "LowerPriority"},
                "resourceGroups": [{"coveredResources": [GPU, "cpu"], "flavors": [{"name": "gpus", "resources": resources}]}],
            });
            if self.quotas.1 {
                json_patch::merge(
                    &mut queue,
                    &json!({"cohortName": "lab", "preemption": {"reclaimWithinCohort": "Any"}}),
                );
            }
            self.create(kueue("ClusterQueue", None, team, queue));
            self.create(kueue("LocalQueue", Some(team), "queue", json!({"clusterQueue": team})));
            if self.random.u8(..4) == 0 {
                let hard = json!({"hard": {format!("requests.{GPU}"): 16}});
                self.create(object("v1", "ResourceQuota", Some(team), "cap", hard));
            }
        }
        for job in 0..JOBS {
            let plan = self.random_plan();
            self.plans.push(plan);
            self.after(0..STORM.num_milliseconds() * 2 / 3, Action::Submit(job));
        }
    }

    fn random_plan(&mut self) -> Plan {
        let random = &mut self.random;
        let (is_gang, width) = (random.u8(..3) > 0, random.u32(1..=4));
        Plan {
            team: random.usize(..TEAMS.len()),
            is_wrapped: random.bool(),
            is_gang,
            ranks: if is_gang { width } else { width + random.u32(..3) },
            width,
            gpus: [2, 4, 8][random.usize(..if width > 2 { 2 } else { 3 })],
            priority: random.i32(0..3),
            // Only a long run outlasts the time that it takes to give up on its node.
            seconds: if random.u8(..4) == 0 { random.i64(200..500) } else { random.i64(20..150) },
            time_limit: (random.u8(..8) == 0).then(|| random.i64(20..200)),
            writes_shared: random.bool(),
            traps_signals: random.bool(),
            crashes: random.u32(..6).saturating_sub(3),
            stalls: u32::from(is_gang && width > 1 && random.u8(..10) == 0),
        }
    }

    pub(super) fn job_key(&self, job: usize) -> Key {
        let plan = &self.plans[job];
        let kind =
            if plan.is_wrapped { "AppWrapper" } else { ["Job", "PyTorchJob"][usize::from(plan.is_gang)] };
        (kind.into(), TEAMS[plan.team].into(), format!("job-{job}"))
    }

    pub(super) fn workload_of(&self, job: usize) -> Option<&Value> {
        let name = format!("job-{job}");
        self.api
            .list("Workload")
            .find(|it| it.text("/metadata/ownerReferences/0/name") == name)
            .map(|it| &**it)
    }

    pub(super) fn submit(&mut self, job: usize) {
        // With no replica up, the webhook refuses it.
        if self.leader.is_none() {
            return self.after(1000..5000, Action::Submit(job));
        }
        let (plan, (_, team, name)) = (&self.plans[job], self.job_key(job));
        // Two of the largest pods fill a node's CPUs, unless each gets a sidecar.
        let limits = json!({GPU: plan.gpus.to_string(), "cpu": (plan.gpus * 8).min(32).to_string()});
        let mut main = json!({"name": "pytorch", "image": "trainer:1", "resources": {"limits": limits}});
        let mut spec = json!({"restartPolicy": "Never"});
        if plan.writes_shared {
            main["volumeMounts"] = json!([{"name": "out", "mountPath": "/out"}]);
            spec["volumes"] = json!([{"name": "out", "nfs": {"server": "files.example.com", "path": "/"}}]);
        }
        spec["containers"] = json!([main]);
        let template = json!({"metadata": {"labels": {PLAN: job.to_string()}}, "spec": spec});
        let mut made = if plan.is_gang {
            let role = |replicas: u32| {
                (replicas > 0)
                    .then(|| json!({"replicas": replicas, "restartPolicy": "Never", "template": template}))
            };
            let roles = json!({"pytorchReplicaSpecs": {"Master": role(1), "Worker": role(plan.ranks - 1)}});
            object("kubeflow.org/v1", "PyTorchJob", Some(&team), &name, roles)
        } else {
            let spec = json!({"completionMode": "Indexed", "completions": plan.ranks, "parallelism": plan.width, "template": template});
            object("batch/v1", "Job", Some(&team), &name, spec)
        };
        if plan.is_wrapped {
            let components = json!({"components": [{"template": made}]});
            made = object("workload.codeflare.dev/v1beta2", "AppWrapper", Some(&team), &name, components);
        }
        let labels = json!({
            names::QUEUE: "queue",
            names::PRIORITY_CLASS: format!("level-{}", plan.priority),
            names::MAX_EXEC_TIME: plan.time_limit.map(|seconds| seconds.to_string()),
        });
        json_patch::merge(&mut made, &json!({"metadata": {"labels": labels}}));
        self.checker.jobs[job].submitted = Some(self.api.now);
        self.create(made);
    }

    pub(super) fn delete_job(&mut self, job: usize) {
        self.excuse(job, Reason::Asked);
        self.act(Verb::Delete, &self.job_key(job), json!({}));
    }
}
