use serde::de::DeserializeOwned;

use serde_json::{Value, json};

use super::*;
use crate::api::appwrapper::{AppWrapper, PodSetInfo};
use crate::api::config::Config;
use crate::api::kueue::{PodSet, Workload};
use crate::api::names;
use crate::translate::Environment;

const MIN_PARALLELISM: &str = "kueue.x-k8s.io/job-min-parallelism";
const GPU: &str = "nvidia.com/gpu";

fn read<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap()
}

fn pod() -> Value {
    json!({"spec": {
        "futureField": {"kept": true},
        "tolerations": [{"key": "own", "operator": "Exists"}],
        "containers": [{"name": "pytorch", "image": "trainer", "env": [], "resources": {"limits": {GPU: 8}}}],
    }})
}

fn object(version: &str, kind: &str, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": "job", "namespace": "team", "uid": "1"}, "spec": spec})
}

fn pytorch_job() -> Value {
    let roles = json!({"Master": {"template": pod()}, "Worker": {"replicas": 3, "template": pod()}});
    object(
        "kubeflow.org/v1",
        "PyTorchJob",
        json!({"runPolicy": {"suspend": true}, "pytorchReplicaSpecs": roles}),
    )
}

fn batch_job() -> Value {
    object("batch/v1", "Job", json!({"suspend": true, "parallelism": 6, "completions": 8, "template": pod()}))
}

fn wrap(template: Value) -> Value {
    object(
        "workload.codeflare.dev/v1beta2",
        "AppWrapper",
        json!({"suspend": true, "components": [{"template": template}]}),
    )
}

fn with<T>(object: &Value, look: impl FnOnce(&Job) -> T) -> T {
    look(&Job::of_value(object).unwrap())
}

fn pod_sets(object: &Value) -> Result<Vec<PodSet>, String> {
    with(object, |job| job.pod_sets(&Config::default()))
}

fn counts(object: &Value) -> Vec<i32> {
    pod_sets(object).unwrap().iter().map(|set| set.count).collect()
}

fn patched(object: &Value, patch: Value) -> Value {
    let mut object = object.clone();
    json_patch::merge(&mut object, &patch);
    object
}

fn info() -> PodSetInfo {
    read(&json!({
        "labels": {names::POD_SET: "main"},
        "annotations": {names::WORKLOAD: "the-workload"},
        "nodeSelector": {"pool": "h100"},
        "tolerations": [{"key": "own", "operator": "Exists"}, {"key": "gpu", "operator": "Exists"}],
        "schedulingGates": [{"name": names::GATE}],
    }))
}

fn started(object: &Value, counts: &[u32]) -> Value {
    let starts: Vec<_> = counts.iter().map(|&count| Start { count, info: info() }).collect();
    patched(object, with(object, |job| job.start(&starts, &Workload::default())).unwrap())
}

fn stopped(object: &Value, workload: &Workload) -> Value {
    let mut object = object.clone();
    for _ in 0..4 {
        match with(&object, |job| {
            job.unlock().map(|status| json!({"status": status})).or_else(|| job.stop(workload))
        }) {
            Some(patch) => object = patched(&object, patch),
            None => return patched(&object, json!({"status": null})),
        }
    }
    panic!("stopping does not end: {object}");
}

#[test]
fn starting_keeps_the_pod_sets_and_stopping_restores_the_job() {
    for (job, admitted) in
        [(pytorch_job(), vec![1, 3]), (batch_job(), vec![6]), (wrap(pytorch_job()), vec![1, 3])]
    {
        let running = started(&job, &admitted);
        assert!(!with(&running, |job| job.is_suspended()) && running.to_string().contains("h100"));
        assert_eq!(pod_sets(&running), pod_sets(&job));
        assert_eq!(stopped(&running, &Workload::default())["spec"], job["spec"]);
    }
}

#[test]
fn a_batch_jobs_template_changes_only_while_it_is_suspended_without_a_start_time() {
    let running =
        patched(&started(&batch_job(), &[6]), json!({"status": {"startTime": "2026-01-01T00:00:00Z"}}));
    let suspend = with(&running, |job| job.stop(&Workload::default())).unwrap();
    assert_eq!(suspend, json!({"spec": {"suspend": true}}));
    let suspended = patched(&running, suspend);
    assert_eq!(with(&suspended, |job| job.stop(&Workload::default())), None);
    assert_eq!(stopped(&suspended, &Workload::default())["spec"], batch_job()["spec"]);
}

#[test]
fn partial_admission_lowers_parallelism_until_the_job_stops() {
    let job = patched(&batch_job(), json!({"metadata": {"annotations": {MIN_PARALLELISM: "2"}}}));
    assert_eq!(pod_sets(&job).unwrap()[0].min_count, Some(2));
    let running = started(&job, &[4]);
    assert_eq!((&running["spec"]["parallelism"], counts(&running)), (&json!(4), vec![6]));
    assert_eq!(stopped(&running, &Workload::default()), job);

    let admitted = read(&json!({"status": {"admission": {"podSetAssignments": [{"count": 4}]}}}));
    assert!(!with(&running, |job| job.outgrows(&admitted)));
    assert!(with(&patched(&running, json!({"spec": {"parallelism": 6}})), |job| job.outgrows(&admitted)));
}

#[test]
fn a_job_near_its_end_gives_pods_back() {
    let spare = |succeeded: u32| {
        let job = patched(&batch_job(), json!({"status": {"succeeded": succeeded}}));
        with(&job, |job| Some(job.spare("main", 6)).filter(|pods| *pods > 0))
    };
    assert_eq!([spare(0), spare(2), spare(5), spare(7), spare(8)], [None, None, Some(3), Some(5), Some(5)]);
}

#[test]
fn only_an_elastic_job_is_scaled_without_being_queued_again() {
    let scale = json!({"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": 9}}}});
    let elastic = patched(&pytorch_job(), json!({"spec": {"elasticPolicy": {}}}));
    assert_eq!(counts(&patched(&started(&pytorch_job(), &[1, 3]), scale.clone())), [1, 9]);
    let scaled = patched(&started(&elastic, &[1, 3]), scale);
    assert_eq!(counts(&scaled), [1, 3]);
    assert_eq!(counts(&stopped(&scaled, &Workload::default())), [1, 9]);
}

#[test]
fn a_job_that_kueue_started_is_adopted_and_restored_from_its_workload() {
    let job = patched(&batch_job(), json!({"metadata": {"annotations": {MIN_PARALLELISM: "2"}}}));
    let running = patched(
        &started(&job, &[4]),
        json!({"metadata": {"annotations": {"muster.dev/started-with": null}}}),
    );
    let sets = json!([{"count": 6, "minCount": 2, "template": pod()}]);
    let workload: Workload = read(&json!({"metadata": {"name": "the-workload"}, "spec": {"podSets": sets}}));
    assert!(same_pod_sets(&pod_sets(&running).unwrap(), &workload.spec.pod_sets));
    assert_eq!(stopped(&running, &workload), job);
}

#[test]
fn pod_sets_are_the_same_only_if_they_take_the_same_quota() {
    let ours = pod_sets(&pytorch_job()).unwrap();
    let kueues: Vec<PodSet> = read(
        &json!([{"name": "master", "template": pod()}, {"name": "worker", "count": 3, "template": pod()}]),
    );
    assert!(same_pod_sets(&ours, &kueues));
    let edited = |change: Value| {
        pod_sets(&patched(&pytorch_job(), json!({"spec": {"pytorchReplicaSpecs": {"Worker": change}}})))
            .unwrap()
    };
    assert!(same_pod_sets(&ours, &edited(json!({"template": {"spec": {"nodeSelector": {"a": "b"}}}}))));
    let claims = json!({"template": {"spec": {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "eight"}]}}});
    for change in [
        json!({"replicas": 4}),
        json!({"template": {"spec": {"resources": {"requests": {"cpu": 9}}}}}),
        claims,
    ] {
        assert!(!same_pod_sets(&ours, &edited(change.clone())) && !same_pod_sets(&kueues, &edited(change)));
    }
}

#[test]
fn known_kinds_are_counted() {
    let jobs = |replicas, spec| json!({"replicas": replicas, "template": {"spec": spec}});
    let group = json!({"replicas": 2, "minReplicas": 3, "numOfHosts": 2, "template": pod()});
    let ray = json!({"headGroupSpec": {"template": pod()}, "workerGroupSpecs": [group]});
    let mut autoscaled = patched(&ray, json!({"enableInTreeAutoscaling": true}));
    autoscaled["workerGroupSpecs"][0]["maxReplicas"] = 5.into();
    let role = |replicas| json!({"replicas": replicas, "template": pod()});
    for (version, kind, spec, expected) in [
        ("v1", "Pod", pod()["spec"].clone(), vec![1]),
        ("v1", "ReplicationController", role(2), vec![2]),
        ("apps/v1", "Deployment", json!({"template": pod()}), vec![1]),
        ("apps/v1", "ReplicaSet", role(2), vec![2]),
        ("apps/v1", "StatefulSet", role(4), vec![4]),
        ("batch/v1", "Job", json!({"parallelism": 5, "completions": 3, "template": pod()}), vec![3]),
        (
            "jobset.x-k8s.io/v1alpha2",
            "JobSet",
            json!({"replicatedJobs": [jobs(2, json!({"parallelism": 3, "template": pod()}))]}),
            vec![6],
        ),
        ("ray.io/v1", "RayCluster", ray.clone(), vec![1, 6]),
        ("ray.io/v1", "RayCluster", autoscaled, vec![1, 10]),
        ("ray.io/v1", "RayJob", json!({"rayClusterSpec": ray}), vec![1, 6]),
        ("ray.io/v1", "RayJob", json!({"rayClusterSpec": ray, "submitterPodTemplate": pod()}), vec![1, 6, 1]),
        (
            "kubeflow.org/v1",
            "TFJob",
            json!({"tfReplicaSpecs": {"Evaluator": role(1), "PS": role(2), "Worker": role(3)}}),
            vec![2, 3, 1],
        ),
        (
            "kubeflow.org/v2beta1",
            "MPIJob",
            json!({"mpiReplicaSpecs": {"Launcher": role(1), "Worker": role(4)}}),
            vec![1, 4],
        ),
    ] {
        assert_eq!(counts(&wrap(object(version, kind, spec))), expected, "{kind}");
    }
}

#[test]
fn nothing_that_makes_pods_is_wrapped_uncounted() {
    let group = json!({"replicas": 1, "template": pod()});
    let ray = json!({"enableInTreeAutoscaling": true, "headGroupSpec": {"template": pod()}, "workerGroupSpecs": [group]});
    for (version, kind, spec, expected) in [
        ("apps/v1", "DaemonSet", json!({"template": pod()}), "cannot be counted"),
        ("batch/v1", "CronJob", json!({}), "cannot be counted"),
        ("ray.io/v1", "RayCluster", ray, "workerGroupSpecs[0].maxReplicas"),
        ("apps/v1", "Deployment", json!({"replicas": "9", "template": pod()}), "\"9\" is not a number"),
        (
            "example.com/v1",
            "Sweep",
            json!({"runs": [{"pod": pod()}]}),
            "template.spec.runs[0].pod is not declared",
        ),
        ("trainer.kubeflow.org/v1alpha1", "TrainJob", json!({}), "spec.runtimeRef"),
        ("argoproj.io/v1alpha1", "Workflow", json!({}), "must be declared"),
    ] {
        let error = pod_sets(&wrap(object(version, kind, spec))).unwrap_err();
        assert!(error.starts_with("spec.components[0].") && error.contains(expected), "{error}");
    }
}

fn declaring(template: Value, sets: Value) -> Value {
    let mut wrapper = wrap(template);
    wrapper["spec"]["components"][0]["podSets"] = sets;
    wrapper
}

#[test]
fn declared_pod_sets_must_agree_with_the_template() {
    let sweep = object("example.com/v1", "Sweep", json!({"runs": [{"pod": pod()}]}));
    assert_eq!(counts(&declaring(sweep, json!([{"path": "template.spec.runs[0].pod", "replicas": 7}]))), [7]);
    let set = |role, replicas| json!({"path": format!("template.spec.pytorchReplicaSpecs.{role}.template"), "replicas": replicas});
    assert_eq!(counts(&declaring(pytorch_job(), json!([set("Worker", 3), set("Master", 1)]))), [3, 1]);
    for (sets, expected) in [
        (json!([set("Master", 1)]), "Worker.template are not declared"),
        (json!([set("Master", 1), set("Worker", 2)]), "podSets[1].replicas: 2 declared"),
        (json!([set("Master", 1), set("Master", 1)]), "twice"),
        (json!([{"path": "template.spec"}]), "does not lead to a pod template"),
    ] {
        assert!(pod_sets(&declaring(pytorch_job(), sets)).unwrap_err().contains(expected), "{expected}");
    }
}

#[test]
fn a_topology_is_asked_for_on_the_template_or_the_declared_pod_set() {
    let annotations = json!({"kueue.x-k8s.io/podset-required-topology": "rack"});
    let annotated =
        patched(&batch_job(), json!({"spec": {"template": {"metadata": {"annotations": annotations}}}}));
    let declared = json!([{"path": "template.spec.template", "replicas": 6, "annotations": annotations}]);
    for job in [annotated.clone(), wrap(annotated.clone()), declaring(batch_job(), declared)] {
        assert_eq!(json!(pod_sets(&job).unwrap()[0].topology_request), json!({"required": "rack"}));
    }
    let sliced = json!({"kueue.x-k8s.io/podset-slice-required-topology": "host", "kueue.x-k8s.io/podset-slice-size": "two"});
    let error =
        pod_sets(&patched(&annotated, json!({"spec": {"template": {"metadata": {"annotations": sliced}}}})));
    assert!(error.unwrap_err().contains("slice-size is \"two\""));
}

#[test]
fn a_worker_is_counted_with_its_init_container_and_its_port() {
    let on_host =
        json!({"spec": {"pytorchReplicaSpecs": {"Worker": {"template": {"spec": {"hostNetwork": true}}}}}});
    let job = patched(&pytorch_job(), on_host);
    for job in [wrap(job.clone()), job] {
        let (environment, config) = Default::default();
        let workload = with(&job, |job| draft_workload(job, &environment, &config)).unwrap();
        let sets = crate::translate::workload::pod_sets(&workload, &environment, &config).unwrap();
        assert_eq!(
            sets.iter().map(|set| set.shape.requests.get("cpu").millis()).collect::<Vec<_>>(),
            [0, 50]
        );
        assert_eq!(sets[1].shape.host_ports[0].number, 23456);
    }
}

#[test]
fn a_draft_names_a_priority_class_that_is_missing() {
    let labels =
        json!({names::QUEUE: "research", names::PRIORITY_CLASS: "urgent", names::MAX_EXEC_TIME: "60"});
    let job = patched(&batch_job(), json!({"metadata": {"labels": labels}}));
    let draft = with(&job, |job| draft_workload(job, &Environment::default(), &Config::default())).unwrap();
    assert_eq!(draft.metadata.name.as_deref(), Some("job-job-61342"));
    assert_eq!((draft.spec.priority, draft.spec.priority_class_ref.unwrap().name.as_str()), (None, "urgent"));
    assert_eq!(
        (draft.spec.queue_name.as_deref(), draft.spec.maximum_execution_time_seconds),
        (Some("research"), Some(60))
    );
}

#[test]
fn a_built_component_runs_with_its_admission_and_all_of_its_own_fields() {
    let inner = patched(&batch_job(), json!({"metadata": {"labels": {names::QUEUE: "other"}}}));
    let built = component::build(&read(&started(&wrap(inner), &[6])), 0, 2, &Config::default()).unwrap();
    assert_eq!(
        built["metadata"]["labels"],
        json!({names::WRAPPER: "job", component::INDEX: "0", component::ATTEMPT: "2"})
    );
    assert_eq!(
        (&built["spec"]["suspend"], &built["metadata"]["ownerReferences"][0]["kind"]),
        (&json!(false), &json!("AppWrapper"))
    );
    let spec = &built["spec"]["template"]["spec"];
    assert_eq!((&spec["futureField"]["kept"], &spec["nodeSelector"]["pool"]), (&json!(true), &json!("h100")));
    assert_eq!(spec["tolerations"], json!(info().tolerations));
    assert_eq!(spec["containers"][0]["env"], json!([{"name": "MUSTER_ATTEMPT", "value": "2"}]));
    let health =
        &spec["affinity"]["nodeAffinity"][template::REQUIRED]["nodeSelectorTerms"][0]["matchExpressions"];
    assert_eq!(
        *health,
        json!([{"key": names::GPU_HEALTH, "operator": "NotIn", "values": ["TESTING", "EVICT"]}])
    );
}

#[test]
fn a_conflict_with_the_admission_is_fatal() {
    let inner =
        patched(&batch_job(), json!({"spec": {"template": {"spec": {"nodeSelector": {"pool": "a100"}}}}}));
    let error = component::build(&read(&started(&wrap(inner), &[6])), 0, 1, &Config::default()).unwrap_err();
    assert!(error.contains("template.spec.template.spec.nodeSelector has pool"), "{error}");
}

#[test]
fn no_shape_of_template_panics() {
    fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
        value
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, part)| pointers(part, format!("{at}/{}", key.replace('/', "~1")), all));
        template::items(value)
            .iter()
            .enumerate()
            .for_each(|(index, part)| pointers(part, format!("{at}/{index}"), all));
        all.push(at);
    }
    let mut places = Vec::new();
    pointers(&pytorch_job(), String::new(), &mut places);
    let mut built = 0;
    for (place, junk) in places
        .iter()
        .flat_map(|place| [json!(null), json!(-1), json!("x"), json!([7])].map(|junk| (place, junk)))
    {
        let mut broken = pytorch_job();
        *broken.pointer_mut(place).unwrap() = junk;
        let mut wrapper: AppWrapper = read(&wrap(broken));
        wrapper.spec.components[0].pod_set_infos = vec![info(), info()];
        let counted = pod_sets(&json!(wrapper)).is_ok();
        built += usize::from(component::build(&wrapper, 0, 1, &Config::default()).is_ok() && counted);
    }
    assert!(built > 0 && built < places.len() * 4);
}
