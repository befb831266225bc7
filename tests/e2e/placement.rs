//! Where gangs land, and how large ones get their turn.

use std::collections::BTreeSet;

use crate::harness::*;

const RACK: &str = "example.com/rack";
const HOST: &str = "kubernetes.io/hostname";
const ESTIMATE: &str = "/metadata/annotations/muster.dev~1estimated-start";

/// A team whose flavor has a topology, with racks of this many 8-GPU nodes. Node names alternate between racks.
fn racks<const N: usize>(w: &World, sizes: [usize; N]) -> Team {
    w.create(object("Topology", &w.name, json!({"levels": [{"nodeLabel": RACK}, {"nodeLabel": HOST}]})));
    w.create(w.flavor(&w.name).with(json!({"spec": {"topologyName": w.name}})));
    for row in 0..sizes.into_iter().max().unwrap() {
        for rack in (0..N).filter(|rack| row < sizes[*rack]) {
            w.node_with(8, json!({}).label(RACK, &rack.to_string()));
        }
    }
    w.team("a", 800)
}

/// The rack of each pod, in rank order.
fn racks_of(w: &World, pods: &[Value]) -> String {
    pods.iter().map(|pod| w.get("Node", pod.node())["metadata"]["labels"][RACK].text("").to_owned()).collect()
}

fn asking(job: Value, requests: &[(&str, &str)]) -> Value {
    requests.iter().fold(job, |job, (name, value)| {
        job.templates(json!({}).annotate(&format!("kueue.x-k8s.io/podset-{name}"), value))
    })
}

fn distinct_nodes(pods: &[Value]) -> usize {
    nodes_of(pods).into_iter().collect::<BTreeSet<_>>().len()
}

fn limited(job: Value, seconds: u32) -> Value {
    job.label("kueue.x-k8s.io/max-exec-time-seconds", &seconds.to_string())
}

fn reserving(w: &World) -> Team {
    w.nodes([8, 8]);
    w.team_with("a", 16, |queue| queue.annotate("muster.dev/reserve-after", "0s"))
}

#[test]
fn a_gang_that_kube_scheduler_will_not_bind_is_placed_elsewhere_after_the_bind_deadline() {
    let w = World::configured("bindDeadline: 2s");
    let nodes = w.nodes([4, 8]);
    let team = w.team("a", 8);
    // Only kube-scheduler knows that two pods cannot write to one iSCSI disk. The first node is the tighter.
    let disk = json!({"targetPortal": "127.0.0.1:3260", "iqn": "iqn.2001-04.com.example:disk", "lun": 0});
    let mounting = json!({"volumes": [{"name": "disk", "iscsi": disk}]});
    team.create(pod("stranger", 1).pod_specs(mounting.clone()).pod_specs(json!({"nodeName": nodes[0]})));
    until("the stranger runs", || team.get("Pod", "stranger").phase() == "Running");

    let pods = team.start(job("job", 1, 1).pod_specs(mounting));
    assert_eq!(nodes_of(&pods), [&nodes[1]]);
    assert_eq!(team.workload("job").number("/status/schedulingStats/evictions/0/count"), 1);
    assert_eq!(team.retries("job"), 0);
}

#[test]
fn small_jobs_are_packed_so_that_whole_nodes_stay_free() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let small: Vec<_> = ["one", "two", "three"].iter().flat_map(|name| team.start(job(name, 1, 2))).collect();
    assert_eq!(distinct_nodes(&small), 1);
    team.start(job("large", 2, 8));
}

#[test]
fn master_and_workers_are_held_to_one_rack_wrapped_or_not() {
    let w = World::new();
    let team = racks(&w, [2, 3, 2]);
    let together = |job| asking(job, &[("required-topology", RACK), ("group-name", "gang")]);
    assert_eq!(racks_of(&w, &team.start(together(job("wrapped", 3, 8)))), "111");
    team.submit(together(pytorch("bare", 3, 8).queued()));
    team.is_told("bare", RACK);
    team.finish("wrapped");
    assert_eq!(racks_of(&w, &team.runs("bare", 3)), "111");
}

#[test]
fn a_preferred_topology_spills_over_with_neighbouring_ranks_together() {
    let w = World::new();
    let team = racks(&w, [3, 3]);
    let pods = team.start(asking(job("job", 6, 8), &[("preferred-topology", RACK), ("group-name", "gang")]));
    let racks = racks_of(&w, &pods);
    assert!(["000111", "111000"].contains(&racks.as_str()), "{racks}");
}

#[test]
fn each_slice_of_an_indexed_job_stays_in_one_rack() {
    let w = World::new();
    let team = racks(&w, [3, 3]);
    let indexed = batch_job("job", 4, 8).queued().with(json!({"spec": {"completionMode": "Indexed"}}));
    let racks =
        racks_of(&w, &team.start(asking(indexed, &[("slice-required-topology", RACK), ("slice-size", "2")])));
    assert!(["0011", "1100"].contains(&racks.as_str()), "{racks}");
}

#[test]
fn host_ports_and_anti_affinity_keep_pods_on_separate_nodes() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let on_host = |name, pods| job(name, pods, 1).pod_specs(json!({"hostNetwork": true}));
    assert_eq!(distinct_nodes(&team.start(on_host("ports", 2))), 2);
    team.submit(on_host("clash", 1));

    let selector = json!({"matchLabels": {"training.kubeflow.org/job-name": "apart"}});
    let terms = json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": HOST, "labelSelector": selector}]});
    team.submit(job("apart", 3, 1).pod_specs(json!({"affinity": {"podAntiAffinity": terms}})));
    team.waits(&["clash", "apart"]);
    team.finish("ports");
    team.runs("clash", 1);
    w.nodes([8]);
    assert_eq!(distinct_nodes(&team.runs("apart", 3)), 3);
}

#[test]
fn a_job_goes_where_its_volume_is_even_if_it_brings_the_claim_itself() {
    let w = World::new();
    let [_, near] = w.nodes([2, 8]);
    let team = w.team("a", 8);
    let claim = |name: &str| {
        let term = json!({"matchExpressions": [{"key": HOST, "operator": "In", "values": [near]}]});
        let common = json!({"accessModes": ["ReadWriteMany"], "storageClassName": ""});
        let local = json!({"capacity": {"storage": "1Gi"}, "local": {"path": "/data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}});
        w.create(object("PersistentVolume", &w.named(name), common.clone().with(local)));
        let wanted = json!({"volumeName": w.named(name), "resources": {"requests": {"storage": "1Gi"}}});
        object("PersistentVolumeClaim", name, common.with(wanted))
    };
    let mounting = |job, name| {
        pytorch(job, 1, 2)
            .pod_specs(json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}))
    };
    team.create(claim("shared"));
    until("it is bound", || team.get("PersistentVolumeClaim", "shared").phase() == "Bound");
    assert_eq!(team.start(wrap([mounting("placed", "shared")]))[0].node(), near);
    assert!(
        team.workload("placed")["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"]
            .is_object()
    );

    w.let_muster_wrap("", "persistentvolumeclaims");
    assert_eq!(team.start(wrap([claim("own"), mounting("bringer", "own")]))[0].node(), near);
    assert!(team.workload("bringer").condition("muster.dev/Placed").is_null(), "it is quota-only");
}

#[test]
fn pods_of_another_scheduler_are_quota_only_unless_a_topology_is_required() {
    let w = World::new();
    let team = racks(&w, [1, 1]);
    let foreign = |name| job(name, 2, 1).pod_specs(json!({"schedulerName": "another"}));
    team.submit(foreign("loose"));
    until("its pods are made", || team.pods("loose").len() == 2);
    assert_contains(team.workload("loose").message("muster.dev/Placed"), &["\"another\""]);
    team.submit(asking(foreign("strict"), &[("required-topology", RACK)]));
    team.is_told("strict", "\"another\"");
}

#[test]
fn a_reservation_has_an_estimate_and_lets_only_short_jobs_pass() {
    let w = World::new();
    let team = reserving(&w);
    team.start(limited(job("running", 1, 8), 3600));
    team.submit(job("large", 2, 8));
    let estimate = until("the job shows an estimate", || {
        team.wrapper("large").text(ESTIMATE).parse::<k8s_openapi::jiff::Timestamp>().ok()
    });
    let seconds = estimate.as_second() - k8s_openapi::jiff::Timestamp::now().as_second();
    assert!((3400..3700).contains(&seconds), "{seconds}");

    next_second();
    team.submit(limited(job("long", 1, 8), 7200));
    team.submit(job("open-ended", 1, 8));
    team.start(limited(job("short", 1, 8), 600));
    team.finish("short");
    team.waits(&["long", "open-ended"]);
    until("it is told of the reservation", || team.wrapper("long").reason(WAITING) == "JobAhead");
    team.finish("running");
    team.runs("large", 2);
    until("the estimate is withdrawn", || team.wrapper("large").text(ESTIMATE).is_empty());
}

#[test]
fn a_preemptible_job_fills_reserved_room_and_gives_it_back() {
    let w = World::new();
    let team = reserving(&w);
    team.start(job("running", 1, 8));
    team.submit(job("large", 2, 8));
    next_second();
    team.start(job("filler", 1, 8).annotate("muster.dev/preemptible", "true"));
    assert_eq!(team.workload("large").text(ESTIMATE), "", "nothing says when the running job ends");
    team.finish("running");
    team.runs("large", 2);
    team.reaches("filler", "Suspended");
    assert_eq!((team.retries("filler"), team.peak_gpus()), (0, 16));
}

#[test]
fn a_minimum_runtime_puts_off_preemption() {
    let w = World::new();
    w.nodes([8]);
    let preempting = json!({"spec": {"preemption": {"withinClusterQueue": "LowerPriority"}}});
    let team = w.team_with("a", 8, |queue| queue.with(preempting).annotate("muster.dev/min-runtime", "10s"));
    let since = |workload: Value| {
        workload
            .condition("Admitted")
            .text("/lastTransitionTime")
            .parse::<k8s_openapi::jiff::Timestamp>()
            .unwrap()
            .as_second()
    };
    team.start(job("low", 1, 8).priority("low"));
    let low = since(team.workload("low"));
    team.start(job("high", 1, 8).priority("high"));
    assert!(since(team.workload("high")) - low >= 10);
}
