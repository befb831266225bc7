//! Taking over what an earlier muster stored.
//!
//! `upgrade/8e6843b.jsonl` holds the objects of a cluster that commit 8e6843b ran, in the order of their
//! creation. Only what the API server, the kubelet and the Job controller fill in again is left out.

use k8s_openapi::jiff::Timestamp;
use sha1::{Digest, Sha1};

use crate::harness::*;

const STORED: &str = include_str!("upgrade/8e6843b.jsonl");
const STOPPED_AT: &str = "2026-12-31T13:04:08Z";
/// Together they take all 16 GPUs of quota. `partial` was admitted with 4 of its 6 pods.
const RUNNING: [&str; 6] = ["wrapped-torch", "wrapped-job", "bare-torch", "bare-job", "retried", "partial"];
/// In the order of their queue. Each needs all the quota.
const WAITERS: [&str; 5] =
    ["waiting-wrapped-torch", "waiting-job", "waiting-wrapped-job", "waiting-torch", "preempted"];

#[test]
fn an_upgrade_restarts_no_pod_and_keeps_the_order_the_attempts_and_the_logs() {
    let w = World::without_controller();
    let team = restore(&w);
    let everything = || {
        let all =
            ["Pod", "Service", "Workload", "PyTorchJob", "Job"].into_iter().flat_map(|kind| team.list(kind));
        all.map(|it| (it.uid().to_owned(), it.phase().to_owned(), it.is_deleted())).collect::<Vec<_>>()
    };
    let before = everything();
    w.add_controller(&[]);
    keeps_for(5, "nothing is made, stopped or replaced", || everything() == before);
    assert_eq!(team.usage(GPU), "16");

    let muster = |arguments: &[&str]| w.muster(&[arguments, &["-n", &team.name]].concat()).ok();
    assert_contains(muster(&["describe", "retried"]), &["PodFailed", "retried-worker-0"]);
    assert_contains(muster(&["logs", "failed"]), &["[worker-0, attempt 1] loss is NaN"]);
    let second = team.running("retried");
    team.order(&second[0], "log out of patience");
    team.exit(&second[0], 1);
    let third = team.reruns("retried", &second);
    assert_eq!((third[0].env("MUSTER_ATTEMPT"), team.retries("retried")), (Some("3"), 2));
    assert_contains(
        muster(&["logs", "retried", "--previous"]),
        &["[worker-0, attempt 1] CUDA error", "[master-0, attempt 2] out of patience"],
    );

    RUNNING.iter().for_each(|job| team.finish(job));
    until("partial has made its last two pods", || team.pods("partial").len() == 6);
    team.runs("partial", 2);
    team.finish("partial");
    for job in WAITERS {
        team.runs(job, 2);
        team.finish(job);
    }
    team.reaches("preempted", "Succeeded");
    assert!(team.pods("held").is_empty());
    muster(&["release", "held"]);
    team.runs("held", 2);
    team.finish("held");

    until("every job has ended", || team.list("Workload").iter().all(|it| it.holds("Finished")));
    for workload in team.list("Workload") {
        let end = if workload.name().starts_with("appwrapper-failed") { "Failed" } else { "Succeeded" };
        assert_eq!(workload.reason("Finished"), end, "{}", workload.name());
    }
    let pods: Vec<_> = team.list("Pod").iter().map(|pod| pod.uid().to_owned()).collect();
    let is_lost = |uid: &String| !pods.contains(uid) && second.iter().all(|pod| pod.uid() != uid);
    assert!(!before.iter().any(|(uid, phase, _)| !phase.is_empty() && is_lost(uid)), "a pod was replaced");
    assert_eq!(team.peak_gpus(), 16);

    w.kubectl(&["delete", "appwrappers,pytorchjobs,jobs", "--all", "--wait=false", "-n", &team.name]).ok();
    until("nothing is left", || everything().is_empty() && team.list("Secret").is_empty());
}

/// Installs today's manifests over the stored objects, and starts no controller.
fn restore(w: &World) -> Team {
    let manifests = w.kustomize("base").into_iter().filter(|object| object["spec"]["replicas"].is_null());
    let (crds, rest): (Vec<_>, Vec<_>) = manifests.partition(|it| it["kind"] == "CustomResourceDefinition");
    for crd in crds {
        let crd = w.create(crd);
        until("it is served", || w.get("CustomResourceDefinition", crd.name()).holds("Established"));
    }
    for _ in 0..3 {
        w.node_with(8, json!({"metadata": {"labels": {"kubernetes.io/os": "linux"}}}));
    }
    let team = w.namespace("team");
    let names = ["team", "node-"].map(|name| (name.to_owned(), w.named(name))).into();
    let mut loader = Loader { team: &team, names };
    let mut stored: Vec<Value> = STORED.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    stored.iter_mut().for_each(move_to_the_present);

    with_the_job_controller_held_back(&team, || {
        stored.iter().for_each(|object| loader.load(object));
        for job in stored.iter().filter(|object| object["kind"] == "Job") {
            let counts = |job: &Value| ["/status/active", "/status/succeeded"].map(|at| job.number(at));
            until("its controller has counted a Job's pods", || {
                counts(&team.get("Job", job.name())) == counts(job)
            });
        }
    });
    rest.into_iter().for_each(|object| _ = w.create(object));
    team
}

/// It would make a Job's pods before the stored ones are in place. Only those name their node.
fn with_the_job_controller_held_back(team: &Team, work: impl FnOnce()) {
    let version = "admissionregistration.k8s.io/v1";
    let pods =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]});
    let policy = json!({"matchConstraints": {"resourceRules": [pods]}, "validations": [{"expression": "has(object.spec.nodeName)"}]});
    let binding = json!({"policyName": "only-bound", "validationActions": ["Deny"]});
    let cluster = team.in_namespace("");
    cluster.create(custom(version, "ValidatingAdmissionPolicy", "only-bound", policy));
    cluster.create(custom(version, "ValidatingAdmissionPolicyBinding", "only-bound", binding));
    let accepts = || team.send("POST", &(team.path("Pod", "") + "?dryRun=All"), &pod("probe", 0)).is_ok();
    until("unbound pods are refused", || !accepts());
    work();
    cluster.delete(&format!("{version}/ValidatingAdmissionPolicyBinding"), "only-bound");
    until("unbound pods are accepted", accepts);
}

/// Otherwise time limits and TTLs would have run out since the objects were stored.
fn move_to_the_present(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(move_to_the_present),
        Value::Array(items) => items.iter_mut().for_each(move_to_the_present),
        Value::String(text) => {
            if let Ok(time) = text.parse::<Timestamp>() {
                let age = STOPPED_AT.parse::<Timestamp>().unwrap().duration_since(time);
                *text = format!("{:.0}", Timestamp::now() - age);
            }
        }
        _ => {}
    }
}

struct Loader<'a> {
    team: &'a Team,
    /// Each stored name or UID, and what it is in this cluster.
    names: Vec<(String, String)>,
}

impl Loader<'_> {
    fn renamed(&self, stored: &Value) -> Value {
        let text = self.names.iter().fold(stored.to_string(), |text, (old, new)| text.replace(old, new));
        serde_json::from_str(&text).unwrap()
    }

    /// An object can mention its own UID, so it is created and then corrected.
    fn load(&mut self, stored: &Value) {
        let (team, kind) = (self.team, stored.text("/kind"));
        if WAITERS.contains(&stored.name()) {
            next_second();
        }
        let created = team.create(fit_to_create(self.renamed(stored)));
        self.names.push((stored.uid().into(), created.uid().into()));
        if ["AppWrapper", "PyTorchJob", "Job"].contains(&kind) {
            self.names.push((workload_name(stored), workload_name(&created)));
            let job = self.renamed(stored);
            let annotations = &job["metadata"]["annotations"];
            team.patch(
                kind,
                created.name(),
                json!({"metadata": {"annotations": annotations}, "spec": job["spec"]}),
            );
        }
        match (kind, &self.renamed(stored)["status"]) {
            ("Pod", _) => {
                until("the pod is as it was", || team.get(kind, created.name()).phase() == stored.phase())
            }
            ("Job", _) | (_, Value::Null) => {}
            (_, status) => {
                _ = team.patch(kind, &format!("{}/status", created.name()), json!({"status": status}))
            }
        }
    }
}

fn fit_to_create(object: Value) -> Value {
    match object.text("/kind") {
        // The API server derives the selector from the UID, and only a suspended Job's template can change.
        "Job" => {
            let labels = json!({"controller-uid": null, "batch.kubernetes.io/controller-uid": null});
            object.with(json!({"spec": {"suspend": true, "selector": null, "template": {"metadata": {"labels": labels}}}}))
        }
        // It finishes again, and with the finalizer its Job counts it again.
        "Pod" if object.phase() == "Succeeded" => {
            let is_counted = object.text("/metadata/ownerReferences/0/kind") == "Job";
            let finalizers = is_counted.then_some(["batch.kubernetes.io/job-tracking"]);
            object
                .annotate("sandbox.muster.dev/run-time", "0s")
                .with(json!({"metadata": {"finalizers": finalizers}}))
        }
        _ => object,
    }
}

/// Kueue's formula, which ends in a hash of the job's UID.
fn workload_name(job: &Value) -> String {
    let (kind, group) = (job.text("/kind"), job.text("/apiVersion").split('/').next().unwrap());
    let hash = Sha1::digest([kind, group, job.name(), job.uid()].join("\n"));
    format!("{}-{}-{:02x}{:02x}{:x}", kind.to_lowercase(), job.name(), hash[0], hash[1], hash[2] >> 4)
}
