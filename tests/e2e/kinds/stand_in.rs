//! Plays the part of other projects' operators, which do not run here.

use crate::harness::*;

pub const JOBSET: &str = "jobset.x-k8s.io/v1alpha2/JobSet";
pub const TRAIN_JOB: &str = "trainer.kubeflow.org/v1alpha1/TrainJob";

/// What the operator's webhook requires of an edit, in CEL.
fn rule(kind: &str) -> Option<String> {
    let is_suspended = "(object.spec.?suspend.orValue(false) || oldObject.spec.?suspend.orValue(false))";
    let each = |object: &str, field: &str| {
        format!("{object}.spec.replicatedJobs.map(it, it.template.spec.template.spec.{field})")
    };
    let keeps = |field| format!("{} == {}", each("object", field), each("oldObject", field));
    match kind {
        JOBSET => Some(format!(
            "object.spec.replicatedJobs == oldObject.spec.replicatedJobs || {is_suspended} && {} && {}",
            keeps("containers"),
            keeps("?affinity"),
        )),
        TRAIN_JOB => Some(format!(
            "object.spec.?runtimePatches == oldObject.spec.?runtimePatches || {is_suspended} && \
             oldObject.?status.?jobsStatus.orValue([]).all(it, it.active == 0)"
        )),
        _ => None,
    }
}

/// Serves `GROUP/VERSION/KIND`: by its real CRD if `MUSTER_CRDS` names a folder of `PLURAL.GROUP.json` files,
/// and else with no schema.
#[track_caller]
pub fn install(w: &World, kind: &str) {
    let [group, version, plain] = kind.splitn(3, '/').collect::<Vec<_>>().try_into().unwrap();
    let plural = format!("{}s", plain.to_lowercase());
    let name = format!("{plural}.{group}");
    let definition = match std::env::var("MUSTER_CRDS") {
        Ok(folder) => {
            serde_json::from_slice(&std::fs::read(format!("{folder}/{name}.json")).unwrap()).unwrap()
        }
        Err(_) => {
            let schema =
                json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            let served = json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
            let scope = if plain.starts_with("Cluster") { "Cluster" } else { "Namespaced" };
            let names = json!({"kind": plain, "plural": plural});
            object(
                "CustomResourceDefinition",
                &name,
                json!({"group": group, "scope": scope, "names": names, "versions": [served]}),
            )
        }
    };
    w.create(definition);
    if let Some(rule) = rule(kind) {
        let edits = json!({"apiGroups": [group], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": [plural]});
        for (kind, spec) in [
            (
                "ValidatingAdmissionPolicy",
                json!({"matchConstraints": {"resourceRules": [edits]}, "validations": [{"expression": rule}]}),
            ),
            ("ValidatingAdmissionPolicyBinding", json!({"policyName": name, "validationActions": ["Deny"]})),
        ] {
            w.create(custom("admissionregistration.k8s.io/v1", kind, &name, spec));
        }
    }
    until("it is served", || w.get("CustomResourceDefinition", &name).holds("Established"));
}

/// An object of `GROUP/VERSION/KIND`.
pub fn of_kind(kind: &str, name: &str, spec: Value) -> Value {
    let (version, kind) = kind.rsplit_once('/').unwrap();
    custom(version, kind, name, spec)
}

pub fn template(gpus: u32) -> Value {
    json!({"spec": {"restartPolicy": "Never", "containers": [container("main", gpus)]}})
}

pub fn owned_by(child: Value, parent: &Value) -> Value {
    let owner = json!({
        "apiVersion": parent["apiVersion"], "kind": parent["kind"], "name": parent.name(), "uid": parent.uid(), "controller": true,
    });
    child.with(json!({"metadata": {"ownerReferences": [owner]}}))
}

/// Makes a pod from the template at each of these pointers, and numbers them from `first`.
pub fn make_pods(team: &Team, job: &Value, first: usize, templates: &[&str]) {
    for (at, path) in (first..).zip(templates) {
        let pod = object("Pod", &format!("{}-{at}", job.name()), Value::Null);
        let pod = pod.with(job.pointer(path).unwrap().clone());
        team.create(owned_by(pod.label("training.kubeflow.org/job-name", job.name()), job));
    }
}

pub fn is_suspended(job: &Value) -> bool {
    job["spec"]["suspend"] == true || job["spec"]["runPolicy"]["suspend"] == true
}

#[track_caller]
pub fn becomes(team: &Team, kind: &str, name: &str, suspended: bool) -> Value {
    until("its suspension changes", || {
        team.exists(kind, name).then(|| team.get(kind, name)).filter(|job| is_suspended(job) == suspended)
    })
}

pub fn report(team: &Team, kind: &str, name: &str, status: Value) {
    team.patch(kind, &format!("{name}/status"), json!({"status": status}));
}

pub fn ended(condition: &str) -> Value {
    let at = "2025-01-01T00:00:00Z";
    json!({"conditions": [{"type": condition, "status": "True", "reason": "Done", "message": "", "lastTransitionTime": at}]})
}
