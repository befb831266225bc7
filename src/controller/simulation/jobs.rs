//! The jobs that the simulated cluster's users submit.

use std::rc::Rc;

use serde_json::{Value, json};

use super::api_server::Key;
use super::checker::Record;
use super::notices::Habits;
use super::objects::{GPU, OWNER_UID, Object, object};
use super::setup::{APPS, LEVELS, TEAMS};
use super::{Action, STORM, World};
use crate::api::names;
use crate::jobs::kinds::pod_group::TOTAL;

/// On a pod: the number of its job.
const PLAN: &str = "plan";
/// On a pod whose kind has no ranks: its place among its maker's pods.
pub const RANK: &str = "rank";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    PyTorchJob,
    /// An Indexed one.
    Job,
    Deployment,
    /// Its object is a Workflow, of which muster knows nothing.
    PodGroup,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub name: String,
    /// Empty until it is submitted. A later job may have its name.
    pub uid: String,
    pub team: usize,
    pub is_wrapped: bool,
    pub kind: Kind,
    /// The pods that must succeed, and how many of them run at once.
    pub ranks: u32,
    pub width: u32,
    /// For an elastic gang, of which `width` is the most.
    pub fewest: Option<u32>,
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
    /// For a pod group: all its pods are to go, and to be made again.
    pub starts_over: bool,
    /// `None` if it takes no notice.
    pub habits: Option<Habits>,
}

impl Plan {
    pub fn is_gang(&self) -> bool {
        self.kind == Kind::PyTorchJob && self.fewest.is_none()
    }

    pub fn is_gated(&self) -> bool {
        matches!(self.kind, Kind::Deployment | Kind::PodGroup)
    }

    pub fn namespace(&self) -> &'static str {
        if self.is_gated() { APPS } else { TEAMS[self.team] }
    }

    /// The same, with what its kind cannot have taken out.
    pub fn of_kind(self, kind: Kind) -> Self {
        let plan = Self { kind, ..self };
        if !plan.is_gated() {
            return plan;
        }
        Self {
            is_wrapped: false,
            ranks: plan.width,
            time_limit: None,
            writes_shared: false,
            traps_signals: plan.traps_signals && kind == Kind::Deployment,
            crashes: if kind == Kind::Deployment { 0 } else { plan.crashes },
            stalls: 0,
            habits: plan.habits.filter(|_| kind == Kind::Deployment),
            ..plan
        }
    }

    pub fn key(&self) -> Key {
        if self.is_wrapped { self.key_of("AppWrapper") } else { self.inner_key() }
    }

    /// The object that makes its pods.
    pub fn inner_key(&self) -> Key {
        self.key_of(match self.kind {
            Kind::PyTorchJob => "PyTorchJob",
            Kind::Job => "Job",
            Kind::Deployment => "Deployment",
            Kind::PodGroup => "Workflow",
        })
    }

    fn key_of(&self, kind: &str) -> Key {
        (kind.into(), self.namespace().into(), self.name.clone())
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
        .or_else(|| label("batch.kubernetes.io/job-completion-index"))
        .or_else(|| label(RANK))?;
    let is_worker = label("training.kubeflow.org/replica-type") == Some("worker");
    let member = label(names::ARRAY_INDEX).map_or(Some(0), |index| index.parse().ok())?;
    Some((label(PLAN)?.parse::<usize>().ok()? + member, index.parse::<u32>().ok()? + u32::from(is_worker)))
}

impl World {
    /// Ten jobs of all sizes, or now and then a crowd of small and short ones.
    pub(super) fn plan_jobs(&mut self) {
        let is_crowd = self.random.u8(..16) == 0;
        for job in 0..if is_crowd { 50 } else { 10 } {
            let mut plan = self.random_plan(format!("job-{job:02}"), is_crowd);
            if self.has_gated_kinds && self.random.bool() {
                plan = plan.of_kind(if self.random.bool() { Kind::Deployment } else { Kind::PodGroup });
            }
            if self.has_elastic_gangs && plan.is_gang() && self.random.bool() {
                plan = plan.elastic(self.random.u32(1..4));
            }
            self.add_plan(plan, STORM.num_milliseconds() * 2 / 3);
        }
    }

    /// Submits a job under the name of one that is being deleted, as soon as that is free.
    pub(super) fn plan_namesake(&mut self, job: usize) {
        let Plan { name, team, is_wrapped, kind, .. } = self.plans[job].clone();
        // Its pods would join the old group, and a member's name is its array's to give.
        let has_one = self.plans[job + 1..].iter().any(|later| later.name == name);
        if kind == Kind::PodGroup || self.is_member(job) || has_one {
            return;
        }
        let mut plan = Plan { team, is_wrapped, ..self.random_plan(name, false) }.of_kind(kind);
        (plan.ranks, plan.stalls) = (plan.width, 0);
        self.add_plan(plan, 3000);
    }

    fn add_plan(&mut self, plan: Plan, within_millis: i64) {
        self.after(0..within_millis, Action::Submit(self.plans.len()));
        self.checker.jobs.push(Record::new(&plan));
        self.plans.push(plan);
    }

    pub(super) fn random_plan(&mut self, name: String, is_small: bool) -> Plan {
        let habits = self.random_habits();
        let random = &mut self.random;
        let (is_gang, width) = (random.u8(..3) > 0, random.u32(1..=if is_small { 2 } else { 4 }));
        let gpus = [2, 4, 8][random.usize(..if width > 2 || is_small { 2 } else { 3 })];
        // Only a long run outlasts the time that it takes to give up on its node.
        let seconds = match random.u8(..4) {
            _ if is_small => 1..40,
            0 => 200..500,
            _ => 20..150,
        };
        let mut plan = Plan {
            name,
            uid: String::new(),
            team: random.usize(..TEAMS.len()),
            is_wrapped: random.bool(),
            kind: if is_gang { Kind::PyTorchJob } else { Kind::Job },
            ranks: if is_gang || is_small { width } else { width + random.u32(..3) },
            width,
            fewest: None,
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
            starts_over: false,
            habits,
        };
        // One that asks to be told before its pods can have done anything would go round for ever.
        if let Some((habits, limit)) = plan.habits.as_mut().zip(plan.time_limit) {
            habits.requeues &= !(1..10).contains(&(limit - habits.notice));
        }
        plan
    }

    pub(super) fn job_object(&self, job: usize) -> Option<&Rc<Value>> {
        self.api.get(&self.plans[job].key()).filter(|object| object.uid() == self.plans[job].uid)
    }

    /// The first, if it has several.
    pub(super) fn workload_of(&self, job: usize) -> Option<&Rc<Value>> {
        let is_its = |owner: &str| owner == self.plans[job].uid || self.gated_pods.get(owner) == Some(&job);
        self.api.list("Workload").find(|workload| is_its(workload.text(OWNER_UID)))
    }

    pub(super) fn pods_of(&self, job: usize) -> Vec<Rc<Value>> {
        self.api.list("Pod").filter(|pod| rank_of(pod).is_some_and(|(of, _)| of == job)).cloned().collect()
    }

    /// The UID may also be that of a pod which is queued itself.
    pub(super) fn job_with_uid(&self, uid: &str) -> Option<usize> {
        let job = self.plans.iter().position(|plan| plan.uid == uid && !uid.is_empty());
        job.or_else(|| self.gated_pods.get(uid).copied())
    }

    pub(super) fn submit(&mut self, job: usize) {
        let plan = &self.plans[job];
        let key @ (_, namespace, name) = &plan.key();
        if self.api.get(key).is_some() {
            return self.after(100..5000, Action::Submit(job));
        }
        // Two of the largest pods fill a node's CPUs, unless each gets a sidecar.
        let limits = json!({GPU: plan.gpus.to_string(), "cpu": (plan.gpus * 8).min(32).to_string()});
        let mut main = json!({"name": "pytorch", "image": "trainer:1", "resources": {"limits": limits}});
        let mut spec =
            json!({"restartPolicy": if plan.kind == Kind::Deployment { "Always" } else { "Never" }});
        if plan.writes_shared {
            main["volumeMounts"] = json!([{"name": "out", "mountPath": "/out"}]);
            spec["volumes"] = json!([{"name": "out", "nfs": {"server": "files.example.com", "path": "/"}}]);
        }
        spec["containers"] = json!([main]);
        let mut template = json!({"metadata": {"labels": {PLAN: job.to_string()}}, "spec": spec});
        if self.has_rivals && job.is_multiple_of(2) {
            super::rivals::make_rival(&mut template, job);
        }
        let labels = json!({
            names::QUEUE: TEAMS[plan.team],
            names::PRIORITY_CLASS: format!("level-{}", plan.level),
            names::MAX_EXEC_TIME: plan.time_limit.map(|seconds| seconds.to_string()),
        });
        let (version, spec) = match plan.kind {
            Kind::PyTorchJob => {
                let role = |replicas: u32| {
                    (replicas > 0).then(
                        || json!({"replicas": replicas, "restartPolicy": "Never", "template": template}),
                    )
                };
                let masters = u32::from(plan.is_gang());
                let roles = json!({"Master": role(masters), "Worker": role(plan.ranks - masters)});
                ("kubeflow.org/v1", json!({"pytorchReplicaSpecs": roles}))
            }
            Kind::Job => (
                "batch/v1",
                json!({"completionMode": "Indexed", "completions": plan.ranks, "parallelism": plan.width, "template": template}),
            ),
            Kind::Deployment => {
                let selector = json!({"matchLabels": {PLAN: job.to_string()}});
                ("apps/v1", json!({"replicas": plan.ranks, "selector": selector, "template": template}))
            }
            Kind::PodGroup => {
                let group = json!({"labels": {names::POD_GROUP: name}, "annotations": {TOTAL: plan.ranks.to_string()}});
                json_patch::merge(&mut template["metadata"], &group);
                json_patch::merge(&mut template["metadata"]["labels"], &labels);
                ("example.com/v1", json!({"template": template}))
            }
        };
        let mut made = object(version, &plan.inner_key().0, Some(namespace), name, spec);
        json_patch::merge(&mut made, &plan.resizing());
        if plan.is_wrapped {
            let components = json!({"components": [{"template": made}]});
            made = object("workload.codeflare.dev/v1beta2", "AppWrapper", Some(namespace), name, components);
        }
        json_patch::merge(
            &mut made,
            &json!({"metadata": {"labels": labels, "annotations": plan.annotations()}}),
        );
        if self.is_member(job) {
            return self.submit_array(made);
        }
        json_patch::merge(&mut made, &self.dependencies(job));
        self.checker.jobs[job].submitted = Some(self.api.now);
        self.create(made);
        self.plans[job].uid = self.api.get(key).map_or("", |made| made.uid()).into();
    }
}
