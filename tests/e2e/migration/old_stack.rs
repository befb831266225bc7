//! Stores objects as Kueue, the AppWrapper controller and the training operator would have left them.
//!
//! None of the three runs here. The shapes follow their APIs, and hold nothing of muster's.

use sha1::{Digest, Sha1};

use crate::harness::*;

const SINCE: &str = "2025-01-01T00:00:00Z";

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

/// One team under the old stack. Each of its jobs has two pods of four GPUs.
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
            return self.workload(&wrapper, &workload_sets, false);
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

    /// Kueue adds the flavor's labels to the templates of a job that it starts.
    fn started(&self, job: Value) -> Value {
        job.pod_specs(json!({"nodeSelector": {"pool": self.flavor}}))
    }

    fn workload(&self, job: &Value, sets: &[(&str, u32, &Value)], is_admitted: bool) {
        let (kind, group) = (job.text("/kind"), job.text("/apiVersion").split_once('/').unwrap().0);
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
            let template = (*template).clone().containers(json!({"resources": {"limits": {GPU: "4"}}}));
            json!({"name": name, "count": count, "template": template.with(json!({"metadata": {}}))})
        });
        let assignments = sets.iter().map(|(name, count, _)| {
            let usage = json!({GPU: (count * 4).to_string()});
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
        let workload =
            workload.with(json!({"apiVersion": self.kueue, "metadata": finalizers, "status": status}));
        store(&self.team, owned(workload, job));
    }
}
