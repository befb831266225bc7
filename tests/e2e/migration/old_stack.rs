//! Stores objects as Kueue, the AppWrapper controller and the training operator would have left them.
//!
//! None of the three runs here. The shapes follow their APIs, and hold nothing of muster's.

use sha1::{Digest, Sha1};

use crate::harness::*;
use crate::kinds::stand_in::{JOBSET, of_kind};

const SINCE: &str = "2025-01-01T00:00:00Z";
const POD_SET: &str = "kueue.x-k8s.io/podset";
const WORKLOAD: &str = "kueue.x-k8s.io/workload";
const GROUP: &str = "kueue.x-k8s.io/pod-group-name";
const TOTAL: &str = "kueue.x-k8s.io/pod-group-total-count";
const ROLE: &str = "kueue.x-k8s.io/role-hash";

/// One of the two pods of a group, as its owner submits it.
pub fn member(group: &str, name: &str) -> Value {
    pod(name, 4).queued().label("app", group).label(GROUP, group).annotate(TOTAL, "2")
}

fn managed(pod: Value) -> Value {
    const MANAGED: &str = "kueue.x-k8s.io/managed";
    pod.queued().label(MANAGED, "true").with(json!({"metadata": {"finalizers": [MANAGED]}}))
}

/// Serves a kind, in one version, under a definition that muster did not write.
#[track_caller]
pub fn define(w: &World, version: &str, kind: &str, scope: &str) {
    let (group, version) = version.split_once('/').unwrap();
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let spec = json!({"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]});
    let definition = w.create(object("CustomResourceDefinition", &format!("{plural}.{group}"), spec));
    until("it is served", || w.get("CustomResourceDefinition", definition.name()).holds("Established"));
}

fn conditions<const N: usize>(all: [(&str, &str, &str); N]) -> Value {
    let condition = |(kind, status, reason)| json!({"type": kind, "status": status, "reason": reason, "message": "", "lastTransitionTime": SINCE});
    all.into_iter().map(condition).collect()
}

fn owned(child: Value, owner: &Value) -> Value {
    child.with(json!({"metadata": {"ownerReferences": [{
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner.uid(),
        "controller": true, "blockOwnerDeletion": true,
    }]}}))
}

/// Creates an object, and then gives it its status.
#[track_caller]
fn store(team: &Team, object: Value) -> Value {
    let stored = team.create(object.clone());
    let kind = format!("{}/{}", stored.text("/apiVersion"), stored.text("/kind"));
    team.patch(&kind, &format!("{}/status", stored.name()), json!({"status": object["status"]}))
}

/// Does the training operator's part for a job of one master and one worker.
#[track_caller]
pub fn operate(team: &Team, job: &Value) {
    for role in ["Master", "Worker"] {
        let name = format!("{}-{}-0", job.name(), role.to_lowercase());
        let selector = json!({
            "training.kubeflow.org/operator-name": "pytorchjob-controller",
            "training.kubeflow.org/job-name": job.name(),
            "training.kubeflow.org/replica-type": role.to_lowercase(),
            "training.kubeflow.org/replica-index": "0",
        });
        let labels = json!({"metadata": {"labels": selector}});
        let template = job["spec"]["pytorchReplicaSpecs"][role]["template"].clone();
        let pod = template.with(object("Pod", &name, json!({"restartPolicy": "Never"}))).with(labels.clone());
        let pod = if role == "Master" { pod.label("training.kubeflow.org/job-role", "master") } else { pod };
        team.create(owned(pod, job));
        let ports = json!([{"name": "pytorchjob-port", "port": 23456}]);
        let service =
            object("Service", &name, json!({"clusterIP": "None", "selector": selector, "ports": ports}));
        team.create(owned(service.with(labels), job));
    }
    let status = json!({
        "startTime": SINCE,
        "conditions": conditions([("Created", "True", "PyTorchJobCreated"), ("Running", "True", "PyTorchJobRunning")]),
        "replicaStatuses": {"Master": {"active": 1}, "Worker": {"active": 1}},
    });
    team.patch("PyTorchJob", &format!("{}/status", job.name()), json!({"status": status}));
}

/// One team under the old stack. Each of its jobs has eight GPUs.
pub struct OldStack {
    pub team: Team,
    kueue: String,
    flavor: String,
}

impl OldStack {
    /// `version` is the one in which Kueue stores its objects.
    pub fn new(w: &World, version: &str, gpus: u32) -> Self {
        let kueue = format!("kueue.x-k8s.io/{version}");
        define(w, "workload.codeflare.dev/v1beta2", "AppWrapper", "Namespaced");
        define(w, "kubeflow.org/v1", "PyTorchJob", "Namespaced");
        ["Workload", "LocalQueue"].iter().for_each(|kind| define(w, &kueue, kind, "Namespaced"));
        ["ClusterQueue", "ResourceFlavor"].iter().for_each(|kind| define(w, &kueue, kind, "Cluster"));
        let team = w.namespace("a");
        let cohort = if version == "v1beta1" { "cohort" } else { "cohortName" };
        let cluster_queue = w.cluster_queue("a", &[(&w.name, gpus)]).with(json!({"spec": {cohort: "all"}}));
        let local_queue = object("LocalQueue", "default-queue", json!({"clusterQueue": team.name}));
        for object in [w.flavor(&w.name), cluster_queue, local_queue] {
            team.create(object.with(json!({"apiVersion": kueue})));
        }
        Self { team, kueue, flavor: w.name.clone() }
    }

    pub fn wrapped(&self, name: &str, runs: bool) {
        let wrapper = job(name, 2, 4).label("workload.codeflare.dev/user", "ada");
        let paths =
            ["Master", "Worker"].map(|role| format!("template.spec.pytorchReplicaSpecs.{role}.template"));
        let pod_sets = paths.map(|path| json!({"path": path, "replicas": 1}));
        let sets = [0, 1].map(|at| format!("{name}-{at}"));
        let template = json!({"spec": {"containers": [container("pytorch", 4)]}});
        let workload_sets = sets.each_ref().map(|set| (&**set, 1, &template));
        if !runs {
            let status = json!({"phase": "Suspended", "componentStatus": [{"podSets": pod_sets}]});
            let wrapper =
                store(&self.team, wrapper.with(json!({"spec": {"suspend": true}, "status": status})));
            return drop(self.workload(&wrapper, &workload_sets, false));
        }
        let component = json!({
            "apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": name, "podSets": pod_sets,
            "conditions": conditions([("ResourcesDeployed", "True", "ComponentCreatedSuccessfully")]),
        });
        let conditions = conditions([
            ("QuotaReserved", "True", "Resuming"),
            ("ResourcesDeployed", "True", "Resuming"),
            ("PodsReady", "True", "SufficientPodsReady"),
            ("Unhealthy", "False", "FoundNoFailedPods"),
        ]);
        let infos = sets.each_ref().map(
            |set| json!({"nodeSelector": {"pool": self.flavor}, "labels": {"kueue.x-k8s.io/podset": set}}),
        );
        let wrapper = wrapper.with_at("/spec/components/0", json!({"podSetInfos": infos})).with(json!({
            "metadata": {"finalizers": ["workload.codeflare.dev/finalizer"]},
            "status": {"phase": "Running", "conditions": conditions, "componentStatus": [component]},
        }));
        let wrapper = store(&self.team, wrapper);
        self.workload(&wrapper, &workload_sets, true);
        let inner = self.started(pytorch(name, 2, 4)).templates(json!({}).label(WRAPPER, name));
        operate(&self.team, &self.team.create(owned(inner.label(WRAPPER, name), &wrapper)));
    }

    pub fn bare(&self, name: &str, runs: bool) {
        let job = pytorch(name, 2, 4).queued().with(json!({"spec": {"runPolicy": {"suspend": !runs}}}));
        let template = job["spec"]["pytorchReplicaSpecs"]["Master"]["template"].clone();
        let job = self.team.create(if runs { self.started(job) } else { job });
        self.workload(&job, &[("master", 1, &template), ("worker", 1, &template)], runs);
        if runs {
            operate(&self.team, &job);
        }
    }

    pub fn batch(&self, name: &str) {
        let job = self.team.create(self.started(batch_job(name, 2, 4).queued()));
        let template =
            job["spec"]["template"].clone().with(json!({"metadata": null, "spec": {"nodeSelector": null}}));
        self.workload(&job, &[("main", 2, &template)], true);
    }

    /// A JobSet, as Kueue starts it, and the Job that its operator has made.
    pub fn job_set(&self, name: &str) {
        let jobs = json!([{"name": "ranks", "template": {"spec": batch_job(name, 2, 4)["spec"]}}]);
        let set = self.team.create(of_kind(JOBSET, name, json!({"replicatedJobs": jobs})).queued());
        let spec = &set["spec"]["replicatedJobs"][0]["template"]["spec"];
        let workload = self.workload(&set, &[("ranks", 2, &spec["template"])], true);
        let marks = json!({"labels": {POD_SET: "ranks"}, "annotations": {WORKLOAD: workload.name()}});
        let child = self.started(object("Job", name, spec.clone()).templates(json!({"metadata": marks})));
        self.team.create(owned(child.queued(), &set));
    }

    /// A Pod that is released, or one that waits behind both of Kueue's gates.
    pub fn pod(&self, name: &str, runs: bool) {
        let gates = (!runs)
            .then(|| json!([{"name": "kueue.x-k8s.io/admission"}, {"name": "kueue.x-k8s.io/topology"}]));
        let template = json!({"spec": pod(name, 8)["spec"]});
        let pod = managed(pod(name, 8).label("app", name)).with(json!({"spec": {"schedulingGates": gates}}));
        let pod = self.team.create(if runs { self.started(pod) } else { pod });
        self.workload(&pod, &[("main", 1, &template)], runs);
    }

    /// A pod group, whose one pod set has a name that muster would not give it.
    pub fn group(&self, name: &str) {
        let marked = |pod| managed(pod).annotate(ROLE, "0ddba11").label(POD_SET, "0ddba11");
        let pods = ["a", "b"]
            .map(|it| self.team.create(self.started(marked(member(name, &format!("{name}-{it}"))))));
        let template = json!({"spec": pod(name, 4)["spec"]});
        let workload = self.unstored(&pods[0], &[("0ddba11", 2, &template)], true);
        self.store_shared(workload.with(json!({"metadata": {"name": name, "labels": null}})), &pods);
    }

    /// A StatefulSet. Kueue makes a group of its pods, which own its Workload together with it.
    pub fn stateful_set(&self, name: &str) {
        let parent = json!({"annotations": {"kueue.x-k8s.io/pod-suspending-parent": "statefulset"}});
        let set = replicated("StatefulSet", name, 2, 4).queued().templates(json!({"metadata": parent}));
        let set = self.team.create(self.started(set));
        let workload = self.unstored(&set, &[("main", 2, &set["spec"]["template"])], true);
        let labels = json!({"kueue.x-k8s.io/managed": "true", QUEUE: "default-queue", POD_SET: "main", GROUP: workload.name()});
        let marks = json!({"metadata": {"labels": labels, "annotations": {ROLE: "main", TOTAL: "2"}}});
        let pods =
            self.team.runs(name, 2).into_iter().map(|it| self.team.patch("Pod", it.name(), marks.clone()));
        self.store_shared(workload, &Vec::from_iter([set].into_iter().chain(pods)));
    }

    fn store_shared(&self, workload: Value, owners: &[Value]) {
        let owner = |it: &Value| json!({"apiVersion": it["apiVersion"], "kind": it["kind"], "name": it.name(), "uid": it.uid()});
        let owners = json!({"metadata": {"ownerReferences": Value::from_iter(owners.iter().map(owner))}});
        store(&self.team, workload.annotate("kueue.x-k8s.io/is-group-workload", "true").with(owners));
    }

    /// Kueue adds the flavor's labels to the templates of a job that it starts.
    fn started(&self, job: Value) -> Value {
        job.pod_specs(json!({"nodeSelector": {"pool": self.flavor}}))
    }

    fn workload(&self, job: &Value, sets: &[(&str, u32, &Value)], is_admitted: bool) -> Value {
        store(&self.team, owned(self.unstored(job, sets, is_admitted), job))
    }

    fn unstored(&self, job: &Value, sets: &[(&str, u32, &Value)], is_admitted: bool) -> Value {
        let (kind, group) =
            (job.text("/kind"), job.text("/apiVersion").split_once('/').unwrap_or_default().0);
        let each = 8 / sets.iter().map(|set| set.1).sum::<u32>();
        let hash = Sha1::digest([kind, group, job.name(), job.uid()].join("\n"));
        let name = format!(
            "{}-{}-{:02x}{:02x}{:x}",
            kind.to_lowercase(),
            job.name(),
            hash[0],
            hash[1],
            hash[2] >> 4
        );
        let pod_sets = sets.iter().map(|(name, count, template)| {
            let template =
                (*template).clone().containers(json!({"resources": {"limits": {GPU: each.to_string()}}}));
            json!({"name": name, "count": count, "template": template.with(json!({"metadata": {}}))})
        });
        let assignments = sets.iter().map(|(name, count, _)| {
            let usage = json!({GPU: (count * each).to_string()});
            json!({"name": name, "count": count, "flavors": {GPU: self.flavor}, "resourceUsage": usage})
        });
        let status = match is_admitted {
            true => json!({
                "admission": {"clusterQueue": self.team.name, "podSetAssignments": Value::from_iter(assignments)},
                "conditions": conditions([("QuotaReserved", "True", "QuotaReserved"), ("Admitted", "True", "Admitted")]),
            }),
            false => json!({"conditions": conditions([("QuotaReserved", "False", "Pending")])}),
        };
        let priority = match self.kueue.ends_with("v1beta1") {
            true => {
                json!({"priorityClassName": "default-priority", "priorityClassSource": "scheduling.k8s.io/priorityclass"})
            }
            false => {
                json!({"priorityClassRef": {"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": "default-priority"}})
            }
        };
        let spec = json!({"active": true, "queueName": "default-queue", "priority": 5, "podSets": Value::from_iter(pod_sets)});
        let workload =
            object("Workload", &name, spec.with(priority)).label("kueue.x-k8s.io/job-uid", job.uid());
        let finalizers = json!({"finalizers": ["kueue.x-k8s.io/resource-in-use"]});
        workload.with(json!({"apiVersion": self.kueue, "metadata": finalizers, "status": status}))
    }
}
