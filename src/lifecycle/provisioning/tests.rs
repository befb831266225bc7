use serde_json::Value;

use super::*;
use crate::api::write::Verb;

const GPU: &str = "nvidia.com/gpu";

/// One Workload with one check, and an API server that stores whatever is written.
struct World {
    workload: Workload,
    settings: Value,
    state: AdmissionCheckState,
    made: Made,
    written: Vec<Value>,
}

impl World {
    fn new(settings: Value) -> Self {
        let set = |name: &str, count: u32, container: &str, resource: &str| {
            let containers = json!([{"name": container, "resources": {"limits": {resource: "8"}}}]);
            json!({"name": name, "count": count, "template": {"spec": {"containers": containers}}})
        };
        let sets = [
            set("launcher", 1, "a", "cpu"),
            set("chief", 1, "a", GPU),
            set("worker", 2, "a", GPU),
            set("judge", 1, "b", GPU),
        ];
        let assigned = ["launcher", "chief", "worker", "judge"]
            .map(|name| json!({"name": name, "flavors": {"memory": "big"}}));
        let workload = json!({
            "metadata": {"name": "w", "uid": "w", "annotations": {"provreq.kueue.x-k8s.io/hours": "2"}},
            "spec": {"podSets": sets},
            "status": {"admission": {"podSetAssignments": assigned}},
        });
        let state = AdmissionCheckState { name: "nodes".into(), ..Default::default() };
        let workload = serde_json::from_value(workload).unwrap();
        let mut world = Self { workload, settings, state, made: Made::default(), written: Vec::new() };
        world.settle();
        world
    }

    fn settle(&mut self) {
        let flavors = [(
            "big".into(),
            serde_json::from_value(json!({"spec": {"nodeLabels": {"pool": "big"}}})).unwrap(),
        )]
        .into();
        let settings = serde_json::from_value(self.settings.clone()).unwrap();
        for _ in 0..6 {
            let subject = Subject {
                workload: &self.workload,
                job: None,
                flavors: &flavors,
                image: "pause",
                refusal: None,
            };
            let mut step = Step::new(&subject, &self.made);
            step.answer(&mut self.state, Ok(&settings));
            let writes = step.finish();
            if writes.is_empty() {
                return;
            }
            writes.into_iter().for_each(|write| self.store(write));
        }
        panic!("it does not come to rest");
    }

    fn store(&mut self, Write { verb, target, mut body }: Write) {
        let name = Name::from(target.name);
        if verb == Verb::Create {
            body["metadata"]["uid"] = self.written.len().to_string().into();
            self.written.push(body.clone());
        }
        let metadata: ObjectMeta = serde_json::from_value(body["metadata"].clone()).unwrap_or_default();
        match (verb, target.kind == template_kind()) {
            (Verb::Create, true) => assert!(self.made.templates.insert(name, metadata).is_none()),
            (Verb::Create, false) => {
                assert!(self.made.requests.insert(name, serde_json::from_value(body).unwrap()).is_none())
            }
            (Verb::Delete, true) => drop(self.made.templates.remove(&name)),
            (Verb::Delete, false) => drop(self.made.requests.remove(&name)),
            _ => self.made.templates.get_mut(&name).unwrap().owner_references = metadata.owner_references,
        }
    }

    fn request(&mut self) -> &mut ProvisioningRequest {
        assert_eq!(self.made.requests.len(), 1);
        self.made.requests.values_mut().next().unwrap()
    }

    fn hears(&mut self, condition: &str) -> CheckState {
        let all = &mut self.request().status.get_or_insert_default().conditions;
        conditions::set(all, condition, true, "", "", Default::default());
        self.settle();
        self.state.state
    }

    fn counts(&mut self) -> Vec<i32> {
        self.request().spec.pod_sets.iter().map(|pods| pods.count).collect()
    }
}

#[test]
fn a_request_has_the_managed_pod_sets_in_their_flavor_and_owns_its_templates() {
    let mut world = World::new(json!({"managedResources": [GPU], "parameters": {"hours": "1", "zone": "a"}}));
    assert_eq!(world.counts(), [1, 2, 1]);
    let request = world.request().clone();
    assert_eq!(
        json!([request.metadata.name, request.spec.parameters]),
        json!(["w-nodes-1", {"hours": "2", "zone": "a"}])
    );
    assert!(world.made.templates.values().all(|it| is_controlled_by(it, &request.metadata)));
    let (first, spec) = (&world.written[0], &world.written[0]["template"]["spec"]);
    assert_eq!(first["metadata"]["name"], "ppt-w-nodes-1-chief");
    assert_eq!(
        [&spec["nodeSelector"]["pool"], &spec["containers"][0]["resources"]["requests"][GPU]],
        ["big", "8"]
    );

    let world = World::new(json!({"managedResources": ["example.com/tpu"]}));
    assert_eq!((world.state.state, world.written.len()), (CheckState::Ready, 0));
}

#[test]
fn pod_sets_are_merged_as_the_policy_says_and_each_is_steered_to_the_nodes() {
    assert_eq!(World::new(json!({"podSetMergePolicy": "IdenticalPodTemplates"})).counts(), [1, 3, 1]);
    let selectors =
        ["block", "absent"].map(|key| json!({"key": key, "valueFromProvisioningClassDetail": key}));
    let mut world = World::new(json!({
        "podSetMergePolicy": "IdenticalWorkloadSchedulingRequirements",
        "podSetUpdates": {"nodeSelector": selectors},
    }));
    assert_eq!(world.counts(), [1, 4]);
    world
        .request()
        .status
        .get_or_insert_default()
        .provisioning_class_details
        .insert("block".into(), "7".into());
    assert_eq!(
        [world.hears("Accepted"), world.hears("Provisioned")],
        [CheckState::Pending, CheckState::Ready]
    );
    let steered =
        world.state.pod_set_updates.iter().map(|it| json!([it.annotations[CONSUMES], it.node_selector]));
    assert_eq!(steered.collect::<Vec<_>>(), vec![json!(["w-nodes-1", {"block": "7"}]); 4]);
}

#[test]
fn failures_are_retried_after_ever_longer_pauses_and_then_rejected() {
    let mut world = World::new(json!({"retryStrategy": {"backoffMaxSeconds": 200}}));
    for (retries, pause) in [(1, 60), (2, 120), (3, 200)] {
        assert_eq!(
            (world.hears("Failed"), world.state.requeue_after_seconds),
            (CheckState::Retry, Some(pause))
        );
        world.state =
            AdmissionCheckState { name: "nodes".into(), retry_count: Some(retries), ..Default::default() };
        world.settle();
    }
    assert_eq!(world.request().metadata.name.as_deref(), Some("w-nodes-4"));
    assert_eq!(world.hears("Failed"), CheckState::Rejected);
}

#[test]
fn an_expired_booking_matters_only_before_admission_and_revocation_always() {
    let mut world = World::new(json!({}));
    assert_eq!(
        [world.hears("Provisioned"), world.hears("BookingExpired")],
        [CheckState::Ready, CheckState::Retry]
    );

    let mut world = World::new(json!({}));
    world.hears("Provisioned");
    let all = &mut world.workload.status.get_or_insert_default().conditions;
    conditions::set(all, workload::ADMITTED, true, "", "", Default::default());
    world.settings = json!({"provisioningClassName": "other"});
    assert_eq!(
        [world.hears("BookingExpired"), world.hears("CapacityRevoked")],
        [CheckState::Ready, CheckState::Rejected]
    );
}

#[test]
fn a_request_is_made_again_for_new_settings_and_for_a_new_reservation() {
    let mut world = World::new(json!({"provisioningClassName": "old"}));
    world.settings = json!({"provisioningClassName": "new"});
    world.settle();
    assert_eq!(world.request().spec.provisioning_class_name, "new");

    world.hears("Provisioned");
    let stats = serde_json::from_value(json!({"evictions": [{"reason": "Preempted", "count": 1}]})).ok();
    world.workload.status.get_or_insert_default().scheduling_stats = stats;
    world.state = AdmissionCheckState { name: "nodes".into(), ..Default::default() };
    world.settle();
    assert_eq!((world.request().status.clone(), world.state.state), (None, CheckState::Pending));
}
