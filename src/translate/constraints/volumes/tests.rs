use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::api::config::Config;
use crate::translate::{Environment, workload};

fn read<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap()
}

/// A class of volumes that an admin makes.
struct Cluster(Environment);

impl Cluster {
    fn new(mode: &str) -> Self {
        let mut environment = Environment::default();
        let class = read(json!({"provisioner": NO_PROVISIONER, "volumeBindingMode": mode}));
        environment.storage.classes.insert("disks".into(), class);
        Self(environment)
    }

    fn with(mut self, host: Option<&str>, claim: Option<&str>, phase: &str) -> Self {
        let (storage, on) =
            (&mut self.0.storage, |host| json!({"key": HOSTNAME, "operator": "In", "values": [host]}));
        let name = storage.volumes.len().to_string();
        let spec = json!({
            "storageClassName": "disks", "capacity": {"storage": "1Gi"},
            "nodeAffinity": host.map(|it| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [on(it)]}]}})),
            "claimRef": claim.map(|name| json!({"namespace": "team", "name": name})),
        });
        if let Some(claim) = claim.filter(|_| phase == "Bound") {
            storage.claims.insert(("team".into(), claim.into()), read(json!({"spec": {"volumeName": name}})));
        }
        storage.volumes.insert(name.into(), read(json!({"spec": spec, "status": {"phase": phase}})));
        self
    }

    /// The last of pod sets with these counts. The job has a claim among its components, and a pod that waits.
    fn shape(&self, counts: &[u32], volume: &Value) -> Shape {
        let set = |count: &u32| json!({"count": count, "template": {"spec": {"volumes": [volume]}}});
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "waiting", "uid": "1"});
        let workload = read(json!({
            "metadata": {"namespace": "team", "ownerReferences": [owner]},
            "spec": {"podSets": counts.iter().map(set).collect::<Value>()},
        }));
        let sets = workload::pod_sets_with(&workload, &|_, _| Some(claim(None)), &self.0, &Config::default());
        (*sets.unwrap().pop().unwrap().shape).clone()
    }
}

const LATE: &str = "WaitForFirstConsumer";

fn claim(prefix: Option<&str>) -> Value {
    let spec = json!({"storageClassName": "disks", "resources": {"requests": {"storage": "1Gi"}}});
    json!({"metadata": {"generateName": prefix}, "spec": spec})
}

/// With a prefix, it stands for a StatefulSet's.
fn own(prefix: Option<&str>) -> Value {
    json!({"name": "data", "ephemeral": {"volumeClaimTemplate": claim(prefix)}})
}

fn may_use(shape: &Shape, host: &str) -> bool {
    let labels = [(HOSTNAME.to_owned(), host.to_owned())].into();
    let mut lists = shape.affinity.iter().chain(&shape.volumes.supply);
    lists.all(|terms| terms.iter().any(|term| term.matches(host, &labels)))
}

#[test]
fn a_gang_waits_until_there_is_a_ready_made_volume_for_every_pod() {
    let cluster = Cluster::new(LATE).with(None, None, "Available").with(None, None, "Available");
    assert_eq!(cluster.shape(&[1, 1], &own(None)).awaits, None);
    let why = cluster.shape(&[1, 2], &own(None)).awaits.unwrap().message;
    assert!(why.ends_with("has 2 volumes of 1Gi, and its pods need 3"), "{why}");
}

#[test]
fn a_stateful_set_needs_new_volumes_only_for_the_pods_that_have_none() {
    let cluster = Cluster::new(LATE).with(None, Some("data-web-0"), "Bound").with(
        None,
        Some("data-web-1"),
        "Available",
    );
    let waits =
        |cluster: &Cluster, pods: u32| cluster.shape(&[pods], &own(Some("data-web-"))).awaits.is_some();
    assert_eq!([2, 3].map(|pods| waits(&cluster, pods)), [false, true]);
    let cluster = cluster.with(None, None, "Available");
    assert_eq!([3, 4].map(|pods| waits(&cluster, pods)), [false, true]);
}

#[test]
fn one_pods_volume_does_not_tie_the_others_to_its_node() {
    let cluster =
        Cluster::new(LATE).with(Some("a"), Some("data-web-0"), "Bound").with(Some("b"), None, "Available");
    let [one, two] = [1, 2].map(|pods| cluster.shape(&[pods], &own(Some("data-web-"))));
    assert!(may_use(&one, "a") && !may_use(&one, "b") && one.unmodelled.is_none());
    assert!(two.unmodelled.is_some() && two.awaits.is_none());
}

#[test]
fn a_job_goes_to_the_volume_that_is_its_own_before_it_starts() {
    let component = json!({"persistentVolumeClaim": {"claimName": "part"}});
    for (volume, claim, phase) in [(own(None), "waiting-data", "Bound"), (component, "part", "Available")] {
        let shape = Cluster::new("Immediate").with(Some("a"), Some(claim), phase).shape(&[1], &volume);
        assert!(shape.awaits.is_none() && may_use(&shape, "a") && !may_use(&shape, "b"), "{shape:?}");
    }
}
