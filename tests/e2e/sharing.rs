//! What one job or team may do to another: preemption policy, anti-affinity, lending, shares and order.

use crate::harness::*;

const GATED_BY: &str = "kueue.x-k8s.io/admission-gated-by";

fn spec(fields: Value) -> Value {
    json!({"spec": fields})
}

#[test]
fn a_class_that_never_preempts_evicts_nobody_whatever_gives_the_priority() {
    let w = World::new();
    w.nodes([8]);
    let preemption = spec(json!({"preemption": {"withinClusterQueue": "LowerPriority"}}));
    let team = w.team_with("a", 8, |queue| queue.with(preemption));
    let class = |kind, fields| w.create(object(kind, &w.name, Value::Null).with(fields));
    class("PriorityClass", json!({"value": 50, "preemptionPolicy": "Never"}));
    class("WorkloadPriorityClass", json!({"value": 9000}));
    let patient = |job: Value| job.pod_specs(json!({"priorityClassName": w.name}));
    let pods = team.start(job("low", 1, 8).priority("low"));
    team.submit(patient(job("wrapped", 1, 8)));
    team.submit(patient(batch_job("bare", 1, 8).queued()).label("kueue.x-k8s.io/priority-class", &w.name));
    ["wrapped", "bare"].iter().for_each(|job| drop(team.is_told(job, "unused quota")));
    team.undisturbed("low", &pods);
    team.finish("low");
    team.runs("bare", 1);
}

#[test]
fn anti_affinity_holds_between_jobs_and_against_other_pods() {
    let w = World::new();
    let nodes = w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let labelled = |object: Value, app: &str| object.templates(json!({"metadata": {"labels": {"app": app}}}));
    let term =
        json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "loner"}}});
    let shy =
        json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    team.create(pod("stranger", 1).pod_specs(shy.clone()).pod_specs(json!({"nodeName": nodes[0]})));
    until("the stranger runs", || team.get("Pod", "stranger").phase() == "Running");

    // The first has no anti-affinity of its own.
    let first = team.start(labelled(batch_job("first", 1, 1).queued(), "loner"));
    assert_ne!(first[0].node(), nodes[0]);
    team.submit(labelled(job("second", 2, 1), "loner").pod_specs(shy));
    team.is_told("second", "Anti-affinity with other pods rules out 2 nodes");
    team.finish("first");
    let second = team.runs("second", 2);
    assert!(!nodes_of(&second).contains(&&*nodes[0]));
}

#[test]
fn a_gated_job_waits_until_its_last_gate_is_removed() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let gates = |gates: Value| json!({"metadata": {"annotations": {GATED_BY: gates}}});
    team.submit(job("job", 1, 8).with(gates(json!("a.io/budget,a.io/data"))));
    team.is_told("job", "gated by: a.io/budget,a.io/data");
    assert_eq!(team.workload("job").reason("QuotaReserved"), "AdmissionGated");
    team.patch("AppWrapper", "job", gates(json!("a.io/data")));
    team.is_told("job", "gated by: a.io/data");
    assert_contains(
        team.try_patch("AppWrapper", "job", gates(json!("a.io/new"))).refusal(),
        &["only be removed"],
    );
    team.patch("AppWrapper", "job", gates(Value::Null));
    team.runs("job", 1);
}

#[test]
fn a_request_of_zero_gets_its_flavors_nodes() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let idle = batch_job("idle", 1, 0).queued().containers(json!({"resources": {"requests": {"cpu": "0"}}}));
    assert_eq!(team.start(idle)[0].text("/spec/nodeSelector/pool"), w.name);
    assert_eq!(team.workload("idle").text("/status/admission/podSetAssignments/0/resourceUsage/cpu"), "0");
}

#[test]
fn a_job_that_holds_quota_is_asked_its_queues_new_checks_and_not_the_dropped_ones() {
    let w = World::new();
    w.nodes([8]);
    let [old, new] = ["old", "new"].map(|name| {
        let name = w.named(name);
        w.create(object("AdmissionCheck", &name, json!({"controllerName": "example.com/budget"})));
        let active = json!({"type": "Active", "status": "True", "reason": "Up", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        w.patch("AdmissionCheck", &format!("{name}/status"), json!({"status": {"conditions": [active]}}));
        name
    });
    let asking = |checks: Value| spec(json!({"admissionChecksStrategy": {"admissionChecks": checks}}));
    let team = w.team_with("a", 8, |queue| queue.with(asking(json!([{"name": old}]))));
    let is_asked = |check: &str| {
        until(&format!("it is asked {check} alone"), || {
            team.workload("job")
                .items("/status/admissionChecks")
                .iter()
                .map(|one| one.text("/name"))
                .eq([check])
        })
    };
    team.submit(job("job", 1, 8));
    is_asked(&old);
    w.patch("ClusterQueue", &team.name, asking(json!([{"name": new}])));
    is_asked(&new);
    assert!(!team.workload("job").holds("Admitted"));
    w.patch("ClusterQueue", &team.name, spec(json!({"admissionChecksStrategy": null})));
    team.runs("job", 1);
}

#[test]
fn a_topology_outlasts_its_deletion_while_a_flavor_names_it() {
    let w = World::new();
    w.nodes([8]);
    w.create(object("Topology", &w.name, json!({"levels": [{"nodeLabel": "kubernetes.io/hostname"}]})));
    w.create(w.flavor(&w.name).with(spec(json!({"topologyName": w.name}))));
    let team = w.team("a", 8);
    for kind in ["Topology", "ResourceFlavor"] {
        until("it is protected", || !w.get(kind, &w.name).items("/metadata/finalizers").is_empty());
        w.delete(kind, &w.name);
    }
    team.start(job("job", 1, 8));
    assert!(w.get("Topology", &w.name).is_deleted());
    team.finish("job");
    w.delete("ClusterQueue", &team.name);
    until("the Topology is gone", || !w.exists("Topology", &w.name));
}

#[test]
fn fair_sharing_divides_a_cohort_by_weight_and_a_sweep_keeps_its_order_through_a_restart() {
    let w = World::configured("fairSharing: {enable: true}");
    w.nodes([4]);
    let member = |name, gpus, weight: u32| {
        let fields = json!({"cohortName": w.name, "fairSharing": {"weight": weight}, "preemption": {"reclaimWithinCohort": "Any"}});
        w.team_with(name, gpus, |queue| queue.with(spec(fields)))
    };
    let (_slack, light, heavy) = (member("slack", 4, 1), member("light", 0, 1), member("heavy", 0, 3));
    let admitted = |team: &Team| {
        let workloads = team.list("Workload").into_iter().filter(|workload| workload.holds("Admitted"));
        let mut jobs: Vec<_> =
            workloads.map(|it| it.text("/metadata/ownerReferences/0/name").to_owned()).collect();
        jobs.sort();
        jobs
    };
    (0..4).for_each(|at| drop(light.submit(batch_job(&format!("light-{at}"), 1, 1).queued())));
    until("the first team has it all", || admitted(&light).len() == 4);

    // By name, as a list returns them, the last come first.
    let hold = |policy| heavy.patch("LocalQueue", "default-queue", spec(json!({"stopPolicy": policy})));
    hold("Hold");
    until("the queue is held", || heavy.get("LocalQueue", "default-queue").reason("Active") == "Stopped");
    (7..=14).for_each(|at| drop(heavy.create(job(&format!("sweep-{at}"), 1, 1))));
    until("all have Workloads", || heavy.list("Workload").len() == 8);
    w.controller().kill();
    w.controller().start();
    hold("None");

    until("they share one to three", || (admitted(&light).len(), admitted(&heavy).len()) == (1, 3));
    assert_eq!(admitted(&heavy), ["sweep-7", "sweep-8", "sweep-9"]);
    assert_eq!(light.workload("light-3").reason("Preempted"), "InCohortFairSharing");
    let share = |team: &Team| team.cluster_queue().number("/status/fairSharing/weightedShare");
    until("the shares are equal", || (share(&light), share(&heavy)) == (250, 250));
    assert_eq!(w.peak_gpus(), 4);
}
