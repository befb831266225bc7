//! The jobs that the simulated cluster's users submit.

use std::rc::Rc;

use serde_json::{Value, json};

use super::api_server::Key;
use super::checker::Record;
use super::objects::{GPU, OWNER_UID, Object, object};
use super::setup::{LEVELS, TEAMS};
use super::{Action, STORM, World};
use crate::api::names;

/// On a pod: the number of its job.
const PLAN: &str = "plan";

#[derive(Clone, Debug)]
pub struct Plan {
    pub name: String,
    /// Empty until it is submitted. A later job may have its name.
    pub uid: String,
    pub team: usize,
    pub is_wrapped: bool,
    /// A PyTorchJob. Otherwise it is an Indexed Job, whose pods are independent.
    pub is_gang: bool,
    /// The pods that must succeed, and how many of them run at once.
    pub ranks: u32,
    pub width: u32,
    pub gpus: u32,
    pub level: i32,
    pub seconds: i64,
    pub time_limit: Option<i64>,
    pub writes_shared: bool,
    /// Its pods exit with 0 when they are told to stop.
    pub traps_signals: bool,
    /// How many more of its pods will crash, and how many will never start.
    pub crashes: u32,
    pub stalls: u32,
}

impl Plan {
    pub fn key(&self) -> Key {
        if self.is_wrapped { self.key_of("AppWrapper") } else { self.inner_key() }
    }

    /// The object that makes its pods.
    pub fn inner_key(&self) -> Key {
        self.key_of(if self.is_gang { "PyTorchJob" } else { "Job" })
    }

    fn key_of(&self, kind: &str) -> Key {
        (kind.into(), TEAMS[self.team].into(), self.name.clone())
    }

    /// The most pods that fit every quota of the set-up.
    pub fn widest(&self) -> u32 {
        (16 / self.gpus).min(4)
    }
}

/// The job of a pod, and the pod's rank in it.
pub fn rank_of(pod: &Value) -> Option<(usize, u32)> {
    let labels = &pod["metadata"]["labels"];
    let label = |key: &str| labels[key].as_str();
    let index = label("training.kubeflow.org/replica-index")
        .or_else(|| label("batch.kubernetes.io/job-completion-index"))?;
    let is_worker = label("training.kubeflow.org/replica-type") == Some("worker");
    Some((label(PLAN)?.parse().ok()?, index.parse::<u32>().ok()? + u32::from(is_worker)))
}

impl World {
    /// Ten jobs of all sizes, or now and then a crowd of small and short ones.
    pub(super) fn plan_jobs(&mut self) {
        let is_crowd = self.random.u8(..16) == 0;
        for job in 0..if is_crowd { 50 } else { 10 } {
            let plan = self.random_plan(format!("job-{job:02}"), is_crowd);
            self.add_plan(plan, STORM.num_milliseconds() * 2 / 3);
        }
    }

    /// Submits a job under the name of one that is being deleted, as soon as that is free.
    pub(super) fn plan_namesake(&mut self, job: usize) {
        let Plan { name, team, is_wrapped, is_gang, .. } = self.plans[job].clone();
        let mut plan = Plan { team, is_wrapped, is_gang, ..self.random_plan(name, false) };
        (plan.ranks, plan.stalls) = (plan.width, 0);
        self.add_plan(plan, 3000);
    }

    fn add_plan(&mut self, plan: Plan, within_millis: i64) {
        self.after(0..within_millis, Action::Submit(self.plans.len()));
        self.checker.jobs.push(Record::new(&plan));
        self.plans.push(plan);
    }

    fn random_plan(&mut self, name: String, is_small: bool) -> Plan {
        let random = &mut self.random;
        let (is_gang, width) = (random.u8(..3) > 0, random.u32(1..=if is_small { 2 } else { 4 }));
        let gpus = [2, 4, 8][random.usize(..if width > 2 || is_small { 2 } else { 3 })];
        // Only a long run outlasts the time that it takes to give up on its node.
        let seconds = match random.u8(..4) {
            _ if is_small => 1..40,
            0 => 200..500,
            _ => 20..150,
        };
        Plan {
            name,
            uid: String::new(),
            team: random.usize(..TEAMS.len()),
            is_wrapped: random.bool(),
            is_gang,
            ranks: if is_gang || is_small { width } else { width + random.u32(..3) },
            width,
            gpus,
            level: random.i32(0..LEVELS),
            seconds: random.i64(seconds),
            time_limit: (random.u8(..8) == 0).then(|| random.i64(20..200)),
            writes_shared: random.bool(),
            traps_signals: random.bool(),
            crashes: if is_small {
                u32::from(random.u8(..10) == 0)
            } else {
                random.u32(..6).saturating_sub(3)
            },
            stalls: u32::from(is_gang && width > 1 && !is_small && random.u8(..10) == 0),
        }
    }

    pub(super) fn job_object(&self, job: usize) -> Option<&Rc<Value>> {
        self.api.get(&self.plans[job].key()).filter(|object| object.uid() == self.plans[job].uid)
    }

    pub(super) fn workload_of(&self, job: usize) -> Option<&Rc<Value>> {
        self.api.list("Workload").find(|workload| workload.text(OWNER_UID) == self.plans[job].uid)
    }

    pub(super) fn job_with_uid(&self, uid: &str) -> Option<usize> {
        self.plans.iter().position(|plan| plan.uid == uid && !uid.is_empty())
    }

    pub(super) fn submit(&mut self, job: usize) {
        let plan = &self.plans[job];
        let key @ (_, team, name) = &plan.key();
        if self.api.get(key).is_some() {
            return self.after(100..5000, Action::Submit(job));
        }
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
            object("kubeflow.org/v1", "PyTorchJob", Some(team), name, roles)
        } else {
            let spec = json!({"completionMode": "Indexed", "completions": plan.ranks, "parallelism": plan.width, "template": template});
            object("batch/v1", "Job", Some(team), name, spec)
        };
        if plan.is_wrapped {
            let components = json!({"components": [{"template": made}]});
            made = object("workload.codeflare.dev/v1beta2", "AppWrapper", Some(team), name, components);
        }
        let labels = json!({
            names::QUEUE: team,
            names::PRIORITY_CLASS: format!("level-{}", plan.level),
            names::MAX_EXEC_TIME: plan.time_limit.map(|seconds| seconds.to_string()),
        });
        json_patch::merge(&mut made, &json!({"metadata": {"labels": labels}}));
        self.checker.jobs[job].submitted = Some(self.api.now);
        self.create(made);
        self.plans[job].uid = self.api.get(key).map_or("", |made| made.uid()).into();
    }
}
