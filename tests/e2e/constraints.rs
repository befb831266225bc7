//! Gangs with affinity, spread and volumes start whole or wait with a reason.

use crate::harness::*;

const ZONE: &str = "example.com/zone";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

fn zones<const N: usize>(w: &World, zones: [&str; N]) -> [String; N] {
    zones.map(|zone| w.node_with(8, json!({}).label(ZONE, &w.named(zone))))
}

#[test]
fn a_gang_waits_for_a_clique_that_holds_all_its_pods() {
    let w = World::new();
    let [_, b1, b2] = zones(&w, ["a", "b", "b"]);
    let team = w.team("a", 32);
    let term = json!({"topologyKey": ZONE, "labelSelector": {"matchLabels": {WRAPPER: "job"}}});
    team.submit(job("job", 3, 8).pod_specs(json!({"affinity": {"podAffinity": {REQUIRED: [term]}}})));
    team.is_told("job", "pod affinity over example.com/zone");
    assert!(team.pods("job").is_empty());
    let [b3] = zones(&w, ["b"]);
    let pods = team.runs("job", 3);
    assert!([b1, b2, b3].iter().all(|node| nodes_of(&pods).contains(&node.as_str())));
}

#[test]
fn a_gated_gang_is_spread_and_stays_so_through_a_restart() {
    let w = World::new();
    let [_, _, lone] = zones(&w, ["a", "a", "b"]);
    let team = w.team("a", 32);
    let spread = json!([{
        "maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {}, "matchLabelKeys": ["batch.kubernetes.io/controller-uid"],
    }]);
    let whole = batch_job("job", 4, 2).with(json!({"spec": {"backoffLimit": 0}}));
    let in_b = |pods: &[Value]| nodes_of(pods).iter().filter(|node| **node == lone).count();
    let pods = team.start(wrap([whole.pod_specs(json!({"topologySpreadConstraints": spread}))]));
    assert_eq!(in_b(&pods), 2);
    team.exit(&pods[0], 1);
    assert_eq!(in_b(&team.reruns("job", &pods)), 2);
}

#[test]
fn a_missing_claim_fails_a_dry_run_and_is_waited_for() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let submit = |more: &[&str]| {
        let flags = [
            "submit",
            "-n",
            &team.name,
            "--name=job",
            "--image=trainer:1",
            "--gpus=1",
            "--volume=data:/data",
        ];
        w.muster(&[&flags, more, &["--", "true"]].concat())
    };
    until("the queue is known", || submit(&["--dry-run"]).stderr.contains("\"data\" does not exist"));
    submit(&["--dry-run"]).failure();
    submit(&[]).ok();
    team.is_told("job", "\"data\" does not exist");
    let spec = json!({"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}});
    team.create(object("PersistentVolumeClaim", "data", spec));
    team.runs("job", 1);
}

#[test]
fn a_pod_that_keeps_a_node_warm_gives_way_at_no_cost_to_the_gang() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    w.create(object("PriorityClass", &w.named("spare"), Value::Null).with(json!({"value": -10})));
    team.create(pod("warm", 8).pod_specs(json!({"priorityClassName": w.named("spare")})));
    team.gains("Pod", "warm", "Ready");
    team.start(job("job", 2, 8));
    assert_eq!((team.exists("Pod", "warm"), team.retries("job")), (false, 0));
}
