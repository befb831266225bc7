//! Kubeflow Trainer's job. Its operator makes a JobSet from a runtime, changed as the job says.
//!
//! The job has no pod templates, so admission goes into one of its `runtimePatches`.

use serde_json::{Value, json};

use super::field::{self, Field, number, text};
use super::jobset::JobSet;
use super::{Adapter, Completion, Coupling, KindInfo, PodSetSpec, Report, Traits};
use crate::jobs::references::{COPY, Reference};
use crate::jobs::template::{difference, remove_from};
use crate::jobs::{items, list, section, stop_file};
use crate::validation::syntax::{annotation, label};

const VERSION: &str = "trainer.kubeflow.org/v1alpha1";
static RUNTIMES: [KindInfo; 2] =
    [KindInfo::new(VERSION, "ClusterTrainingRuntime"), KindInfo::new(VERSION, "TrainingRuntime")];
static INFO: KindInfo = KindInfo {
    managed_by: Some(("spec.managedBy", "trainer.kubeflow.org/trainjob-controller")),
    pod_label: Some(super::jobset::NAME_LABEL),
    makes_jobs: true,
    refers_to: &RUNTIMES,
    ..KindInfo::new(VERSION, "TrainJob")
};
/// The manager of muster's patch. It is Kueue's, so a job that Kueue started is restored too.
const MANAGER: &str = "kueue.x-k8s.io/manager";
/// Where in the spec the JobSet's is unfolded. It is never stored.
const UNFOLDED: &str = "runtime";
const STEP: &str = "trainer.kubeflow.org/trainjob-ancestor-step";
/// The name of the training container, and of an MPI runtime's workers.
const NODE: &str = "node";
/// The parts of a pod template that muster changes and a runtime patch may.
const PATCHABLE: [(&str, &[&str]); 2] = [
    ("metadata", &["labels", "annotations"]),
    ("spec", &["affinity", "nodeSelector", "schedulingGates", "tolerations"]),
];

pub struct TrainJob;

fn reference(job: &Value) -> Reference {
    let is_namespaced = job["spec"]["runtimeRef"]["kind"] == RUNTIMES[1].name;
    let (kind, name) = (&RUNTIMES[usize::from(is_namespaced)], text(&job["spec"]["runtimeRef"]["name"]));
    Reference { kind, name, is_namespaced, holder: "/metadata".into() }
}

/// Applies a patch of a Job template as the operator does: volumes and gates are merged by name, and nothing
/// that it may say of a container matters to scheduling.
fn apply(template: &mut Value, patch: &Value) {
    const POD: [&str; 3] = ["spec", "template", "spec"];
    let mut patch = patch.clone();
    let pod = section(&mut patch, &POD);
    pod.retain(|key, _| key != "containers" && key != "initContainers");
    for key in ["volumes", "schedulingGates"] {
        let Some(Value::Array(new)) = pod.remove(key) else { continue };
        let all = list(template, &POD, key);
        all.retain(|old| new.iter().all(|new| new["name"] != old["name"]));
        all.extend(new);
    }
    json_patch::merge(template, &patch);
}

/// The JobSet that the operator would make if the job were not admitted.
fn job_set(job: &Value) -> Result<Value, String> {
    let runtime: Value =
        annotation(job, COPY).and_then(|copy| serde_json::from_str(copy).ok()).ok_or_else(|| {
            let Reference { kind, name, .. } = reference(job);
            format!("spec.runtimeRef: there is no {} {name:?}, or muster cannot read it", kind.name)
        })?;
    let (policy, trainer) = (&runtime["mlPolicy"], Field::spec(job).get("trainer"));
    let (nodes, resources) = (trainer.count("numNodes")?, &trainer.value["resourcesPerNode"]);
    let (is_mpi, launcher_works) = (policy["mpi"].is_object(), policy["mpi"]["runLauncherAsNode"] == true);
    let patches = items(&job["spec"]["runtimePatches"]).iter().filter(|patch| patch["manager"] != MANAGER);
    let patches: Vec<_> = patches
        .flat_map(|it| items(&it["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]))
        .collect();

    let mut spec = runtime["template"]["spec"].clone();
    for jobs in list(&mut spec, &[], "replicatedJobs") {
        let (name, mut template) = (jobs["name"].clone(), jobs["template"].clone());
        patches.iter().filter(|it| it["name"] == name).for_each(|it| apply(&mut template, &it["template"]));
        let (step, is_workers) = (label(&template, STEP), is_mpi && name == NODE);
        let (is_step, trains) = (step.is_some(), step == Some("trainer"));
        let size = match nodes {
            Some(nodes) if is_workers && launcher_works => nodes.saturating_sub(1).max(1),
            Some(nodes) if is_workers || (trains && !is_mpi) => nodes,
            _ if trains && policy.is_object() => number(&policy["numNodes"]).unwrap_or(1).max(1),
            _ => number(&template["spec"]["parallelism"]).unwrap_or(1).max(1),
        };
        json_patch::merge(&mut template, &json!({"spec": {"parallelism": size, "completions": size}}));
        let has_resources = resources["requests"].is_object() || resources["limits"].is_object();
        if has_resources && (trains || (is_workers && launcher_works)) {
            let containers = list(&mut template, &["spec", "template", "spec"], "containers");
            containers
                .iter_mut()
                .filter(|it| it["name"] == NODE)
                .for_each(|it| it["resources"] = resources.clone());
        }
        section(jobs, &[]).insert("template".into(), template);
        section(jobs, &[]).extend(is_step.then(|| ("replicas".into(), 1.into())));
    }
    Ok(json!({"metadata": {"name": field::name(job)}, "spec": spec, "status": as_job_sets(&job["status"])}))
}

fn as_job_sets(status: &Value) -> Value {
    json!({"replicatedJobsStatus": status["jobsStatus"]})
}

/// The patch that turns the pod template of one replicated job into that of another.
fn patch_between(old: &Value, new: &Value, has_stop_file: bool) -> Value {
    let changed = difference(&old["template"]["spec"]["template"], &new["template"]["spec"]["template"]);
    let mut pod = json!({});
    for (part, keys) in PATCHABLE {
        let fields = keys.iter().filter_map(|key| Some((key.to_string(), changed[part].get(key)?.clone())));
        section(&mut pod, &[part]).extend(fields);
    }
    let containers = items(&new["template"]["spec"]["template"]["spec"]["containers"]);
    if has_stop_file && containers.iter().any(|it| it["name"] == NODE) {
        let mounts = json!([{"name": NODE, "volumeMounts": [stop_file::mount()]}]);
        json_patch::merge(
            &mut pod,
            &json!({"spec": {"volumes": [stop_file::volume()], "containers": mounts}}),
        );
    }
    json!({"name": old["name"], "template": {"spec": {"template": pod}}})
}

impl Adapter for TrainJob {
    fn info(&self) -> &KindInfo {
        &INFO
    }

    fn pod_sets(&self, object: &Value) -> Result<Vec<PodSetSpec>, String> {
        let sets = JobSet.pod_sets(&job_set(object)?).map_err(|why| format!("spec.runtimeRef: its {why}"))?;
        let unfolded = |set: PodSetSpec| PodSetSpec {
            path: set.path.replacen("spec", &format!("spec.{UNFOLDED}"), 1),
            ..set
        };
        Ok(sets.into_iter().map(unfolded).collect())
    }

    fn traits(&self, object: &Value) -> Traits {
        job_set(object)
            .map_or(Traits::new(Coupling::Independent, Completion::Reported), |it| JobSet.traits(&it))
    }

    fn report(&self, status: &Value) -> Report {
        let is_running = JobSet.report(&as_job_sets(status)).is_running;
        Report { is_running, ..Report::from_conditions(status, &["Complete"], &["Failed"]) }
    }

    fn references(&self, object: &Value) -> Vec<Reference> {
        vec![reference(object)]
    }

    fn unfold(&self, object: &mut Value) {
        if let Ok(mut made) = job_set(object) {
            section(object, &["spec"]).insert(UNFOLDED.into(), made["spec"].take());
        }
    }

    fn fold(&self, object: &mut Value) {
        let unfolded = section(object, &["spec"]).remove(UNFOLDED);
        remove_from(object, "/spec/runtimePatches", |_, patch| patch["manager"] == MANAGER);
        let (Some(new), Ok(old)) = (unfolded, job_set(object)) else { return };
        let pairs = items(&old["spec"]["replicatedJobs"]).iter().zip(items(&new["replicatedJobs"]));
        let has_stop_file = stop_file::is_named_in(&object["spec"]["trainer"]);
        let jobs: Vec<_> = pairs.map(|(old, new)| patch_between(old, new, has_stop_file)).collect();
        let patch = json!({"manager": MANAGER, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}});
        list(object, &["spec"], "runtimePatches").push(patch);
    }

    /// A patch may not set a variable of the training container. `fold` adds the volume.
    fn add_stop_file(&self, object: &mut Value) {
        stop_file::name_in(section(object, &["spec"]).entry("trainer").or_insert(Value::Null));
    }

    fn keep_folded(&self, object: &mut Value, old: &Value) {
        let mut patches = items(&old["spec"]["runtimePatches"]).iter().enumerate();
        let Some((at, ours)) = patches.find(|(_, patch)| patch["manager"] == MANAGER) else { return };
        let all = list(object, &["spec"], "runtimePatches");
        all.retain(|patch| patch["manager"] != MANAGER);
        all.insert(at.min(all.len()), ours.clone());
    }

    /// Its operator's webhook refuses a change to the patches while any of its Jobs is active.
    fn is_locked(&self, object: &Value) -> bool {
        let is_active = |jobs: &Value| number(&jobs["active"]) > Some(0);
        object["spec"]["suspend"] != true || items(&object["status"]["jobsStatus"]).iter().any(is_active)
    }
}
