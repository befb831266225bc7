//! Teams that share a cluster: requests, flavors, cohorts, preemption, checks and stopped queues.

use crate::harness::*;

fn spec(fields: Value) -> Value {
    json!({"spec": fields})
}

fn sharing(w: &World) -> impl Fn(Value) -> Value {
    let preemption = json!({"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": "Any"});
    move |queue| queue.with(spec(json!({"cohortName": w.name, "preemption": preemption})))
}

pub fn direct(name: &str, pods: u32, gpus: u32) -> Value {
    let sets = json!([{"name": "main", "count": pods, "template": {"spec": pod(name, gpus)["spec"]}}]);
    object("Workload", name, json!({"queueName": "default-queue", "podSets": sets}))
}

#[test]
fn a_job_is_charged_what_its_real_pods_request_wrapped_or_not() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let class = json!({"handler": "kata", "overhead": {"podFixed": {"cpu": "250m"}}});
    w.create(object("RuntimeClass", &w.name, Value::Null).with(class));
    let defaults = json!([{"type": "Container", "defaultRequest": {"cpu": "2", "memory": "512Mi"}}]);
    team.create(object("LimitRange", "defaults", json!({"limits": defaults})));
    let sidecar = container("proxy", 0).with(json!({"restartPolicy": "Always"}));
    let plain = batch_job("plain", 1, 0)
        .containers(json!({"resources": {"limits": {"cpu": 5, "memory": "1Gi", "example.com/rdma": 0}}}))
        .pod_specs(json!({"runtimeClassName": w.name, "initContainers": [sidecar]}));
    team.start(plain.clone().queued());
    until("it is charged", || {
        (team.usage("cpu").as_str(), team.usage("memory").as_str()) == ("7250m", "1536Mi")
    });
    team.start(wrap([plain.with(json!({"metadata": {"name": "wrapped"}}))]));
    until("both are charged", || {
        (team.usage("cpu").as_str(), team.usage("memory").as_str()) == ("14500m", "3Gi")
    });
}

#[test]
fn a_queue_that_covers_only_gpus_runs_a_job_with_workers() {
    let w = World::new();
    w.nodes([8]);
    let flavors = json!([{"name": w.name, "resources": [{"name": GPU, "nominalQuota": 8}]}]);
    let only_gpus = json!({"coveredResources": [GPU], "flavors": flavors});
    w.team_with("a", 8, |queue| queue.with_at("/spec/resourceGroups/0", only_gpus)).start(job("job", 2, 4));
}

#[test]
fn a_flavor_with_quota_but_no_room_yields_to_the_next() {
    let w = World::new();
    let (fast, slow) = (w.named("fast"), w.named("slow"));
    let tainted = spec(json!({"taints": [{"key": "old", "effect": "NoSchedule"}]}));
    let nodes =
        [w.node_with(8, json!({}).label("pool", &fast)), w.node_with(8, tainted.label("pool", &slow))];
    w.create(w.flavor(&fast));
    w.create(w.flavor(&slow).with(spec(json!({"tolerations": [{"key": "old", "operator": "Exists"}]}))));
    let team = w.team_of(w.cluster_queue("a", &[(&fast, 16), (&slow, 16)]));
    assert_eq!(["one", "two"].map(|name| team.start(job(name, 1, 8))[0].node().to_owned()), nodes);
    assert_eq!(team.workload("two")["status"]["admission"]["podSetAssignments"][0]["flavors"][GPU], *slow);
}

#[test]
fn a_borrower_knows_it_and_gives_way_without_learning_the_lenders_job() {
    let w = World::new();
    w.nodes([8, 8]);
    let (a, b) = (w.team_with("a", 8, sharing(&w)), w.team_with("b", 8, sharing(&w)));
    let own = a.start(job("own", 1, 8));
    next_second();
    let borrowed = a.start(job("extra", 1, 8).policy("retryLimit", "0"));
    assert!(
        a.workload("extra").holds("muster.dev/Borrowing") && !a.workload("own").holds("muster.dev/Borrowing")
    );
    until("the loan shows", || a.cluster_queue().text("/status/flavorsUsage/0/resources/0/borrowed") == "8");

    b.start(job("secret-project", 1, 8).priority("low"));
    let victim = a.workload("extra");
    assert_eq!(victim.reason("Preempted"), "InCohortReclamation");
    assert!(!victim.to_string().contains("secret-project"));
    a.undisturbed("own", &own);
    b.finish("secret-project");
    a.reruns("extra", &borrowed);
    assert_eq!(w.peak_gpus(), 16);
}

#[test]
fn the_fewest_victims_go_and_are_told_by_whom() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team_with("a", 8, sharing(&w));
    let names = ["one", "two", "three", "four"];
    for name in names {
        team.start(job(name, 1, 2).priority("low"));
    }
    team.start(job("urgent", 1, 3).priority("high"));
    let victims: Vec<_> =
        names.iter().map(|name| team.workload(name)).filter(|it| it.holds("Preempted")).collect();
    assert_eq!(victims.iter().map(|it| it.reason("Preempted")).collect::<Vec<_>>(), ["InClusterQueue"; 2]);
    assert_contains(victims[0].message("Preempted"), &["urgent"]);
    keeps("two run on", || names.iter().filter(|name| !team.running(name).is_empty()).count() == 2);
}

#[test]
fn a_cohort_tree_lends_its_own_quota_and_a_cycle_stops_only_that_tree() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let (root, branch) = (w.named("root"), w.named("branch"));
    let team = w.team_with("a", 0, |queue| queue.with(spec(json!({"cohortName": branch}))));
    let other = w.team("b", 8);
    let groups = w.cluster_queue("any", &[(&w.name, 16)])["spec"]["resourceGroups"].clone();
    w.create(object("Cohort", &root, json!({"resourceGroups": groups})));
    w.create(object("Cohort", &branch, json!({"parentName": root})));
    let pods = team.start(job("first", 1, 8));

    w.patch("Cohort", &root, spec(json!({"parentName": branch})));
    until("the queue says why it is inactive", || team.cluster_queue().message("Active").contains("cycle"));
    team.submit(job("second", 1, 8));
    other.start(job("elsewhere", 1, 8));
    team.undisturbed("first", &pods);
    assert!(team.pods("second").is_empty());
    w.patch("Cohort", &root, spec(json!({"parentName": null})));
    team.runs("second", 1);
}

#[test]
fn lowering_quota_evicts_nobody_and_forgets_nothing() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(job("large", 1, 8));
    w.patch("ClusterQueue", &team.name, spec(w.cluster_queue("a", &[(&w.name, 4)])["spec"].clone()));
    until("the queue is over its quota", || {
        team.cluster_queue().text("/status/flavorsUsage/0/resources/0/borrowed") == "4"
    });
    team.submit(job("small", 1, 1));
    team.undisturbed("large", &pods);
    assert!(team.pods("small").is_empty());
    team.finish("large");
    team.runs("small", 1);
}

#[test]
fn an_admission_check_holds_quota_but_no_nodes_until_it_decides() {
    let w = World::new();
    w.nodes([8]);
    let checked = spec(json!({"admissionChecksStrategy": {"admissionChecks": [{"name": w.name}]}}));
    let (team, other) = (w.team_with("a", 8, |queue| queue.with(checked)), w.team("b", 8));
    until("the queue misses its check", || team.cluster_queue().reason("Active") == "AdmissionCheckNotFound");
    w.create(object("AdmissionCheck", &w.name, json!({"controllerName": "example.com/budget"})));
    let active = json!({"type": "Active", "status": "True", "reason": "Up", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    w.patch("AdmissionCheck", &format!("{}/status", w.name), json!({"status": {"conditions": [active]}}));
    let name = team.submit(job("job", 1, 8)).name().to_owned();
    let decide = |state: &str| {
        until("the check is asked", || {
            let workload = team.workload("job");
            workload.holds("QuotaReserved") && workload.text("/status/admissionChecks/0/state") != "Retry"
        });
        let updates = json!([{"name": "job-0", "labels": {"budget": "granted"}}]);
        let check = json!({"name": w.name, "state": state, "message": "", "podSetUpdates": updates, "lastTransitionTime": "2026-01-01T00:00:00Z"});
        team.patch("Workload", &format!("{name}/status"), json!({"status": {"admissionChecks": [check]}}));
    };

    team.gains("Workload", &name, "QuotaReserved");
    other.start(job("meanwhile", 1, 8));
    decide("Ready");
    team.waits(&["job"]);
    other.finish("meanwhile");
    let pods = team.runs("job", 1);
    assert_eq!(pods[0].text("/metadata/labels/budget"), "granted");

    decide("Retry");
    until("it is asked again", || {
        team.pods("job").is_empty()
            && team.workload("job").text("/status/admissionChecks/0/state") == "Pending"
    });
    decide("Rejected");
    until("it is deactivated", || {
        team.workload("job")["spec"]["active"] == false && !team.workload("job").holds("QuotaReserved")
    });
}

#[test]
fn a_workload_with_no_job_holds_quota_and_gives_back_reclaimable_pods() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    team.create(direct("first", 2, 4));
    team.gains("Workload", "first", "Admitted");
    team.create(direct("second", 1, 4));
    until("it says what it asks for", || {
        team.get("Workload", "second")["status"]["resourceRequests"][0]["resources"][GPU] == "4"
    });
    team.patch(
        "Workload",
        "first/status",
        json!({"status": {"reclaimablePods": [{"name": "main", "count": 1}]}}),
    );
    team.gains("Workload", "second", "Admitted");

    let done = json!({"type": "Finished", "status": "True", "reason": "Succeeded", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    team.patch("Workload", "first/status", json!({"status": {"conditions": [done]}}));
    team.delete("Workload", "second");
    until("the quota is back", || team.usage(GPU) == "0");
}

#[test]
fn a_held_queue_lets_jobs_finish_and_a_drained_one_requeues_them() {
    let w = World::new();
    w.nodes([8, 8]);
    for (kind, reason) in [("ClusterQueue", "ClusterQueueStopped"), ("LocalQueue", "LocalQueueStopped")] {
        let team = w.team(&kind.to_lowercase(), 8);
        let queue = if kind == "LocalQueue" { "default-queue" } else { &team.name };
        let pods = team.start(job("running", 1, 4));
        team.patch(kind, queue, spec(json!({"stopPolicy": "Hold"})));
        until("it has stopped", || team.get(kind, queue).reason("Active") == "Stopped");
        team.submit(job("new", 1, 4));
        assert_eq!(team.gains("AppWrapper", "new", WAITING).reason(WAITING), "Held");
        team.undisturbed("running", &pods);

        team.patch(kind, queue, spec(json!({"stopPolicy": "HoldAndDrain"})));
        team.reaches("running", "Suspended");
        assert_eq!(team.workload("running").reason("Evicted"), reason);
        team.patch(kind, queue, spec(json!({"stopPolicy": "None"})));
        team.reruns("running", &pods);
        team.runs("new", 1);
    }
}

#[test]
fn an_inactive_workload_stops_its_job_until_it_is_active_again() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let pods = team.start(job("job", 1, 8));
    team.patch("Workload", team.workload("job").name(), spec(json!({"active": false})));
    until("it has given everything back", || team.pods("job").is_empty() && team.usage(GPU) == "0");
    assert_eq!(team.workload("job").reason("Evicted"), "Deactivated");
    team.patch("Workload", team.workload("job").name(), spec(json!({"active": true})));
    team.reruns("job", &pods);
}

#[test]
fn a_queue_and_a_flavor_in_use_outlast_their_deletion() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let pods = team.start(job("job", 1, 8));
    until("both are marked as in use", || {
        [team.cluster_queue(), w.get("ResourceFlavor", &w.name)]
            .iter()
            .all(|it| !it.items("/metadata/finalizers").is_empty())
    });
    w.delete("ResourceFlavor", &w.name);
    w.delete("ClusterQueue", &team.name);
    team.undisturbed("job", &pods);
    assert_eq!(team.cluster_queue().reason("Active"), "Terminating");
    team.finish("job");
    until("both are gone", || team.cluster_queue().is_null() && !w.exists("ResourceFlavor", &w.name));
}

#[test]
fn a_job_is_told_never_and_starts_once_the_cause_is_mended() {
    let w = World::new();
    w.nodes([4, 4, 4, 4]);
    let team = w.team("a", 12);
    team.create(object(
        "LimitRange",
        "small",
        json!({"limits": [{"type": "Container", "max": {"cpu": "2"}}]}),
    ));
    team.start(job("fine", 1, 1));
    let (class, typo) =
        ("kueue.x-k8s.io/priority-class", json!({"resources": {"limits": {"nvidia.com/gpus": 1}}}));
    for (job, words) in [
        (job("queue", 1, 1).label(QUEUE, "reserch"), ["reserch", "default-queue"]),
        (job("class", 1, 1).label(class, &w.name), [&w.name, "WorkloadPriorityClass"]),
        (job("resource", 1, 0).containers(typo), ["nvidia.com/gpus", "memory"]),
        (job("quota", 4, 4), ["16", "12"]),
        (job("node", 1, 6), ["6", "largest node"]),
        (
            job("range", 1, 1).containers(json!({"resources": {"limits": {"cpu": 3}}})),
            ["LimitRange", "maximum of 2"],
        ),
    ] {
        assert_contains(team.warns(job.clone()), &words);
        let told = team.gains("AppWrapper", job.name(), WAITING);
        assert_eq!(told.reason(WAITING), "Never", "{}", job.name());
        assert_contains(told.message(WAITING), &words);
    }
    team.create(object("LocalQueue", "reserch", json!({"clusterQueue": team.name})));
    w.create(object("WorkloadPriorityClass", &w.name, Value::Null).with(json!({"value": 1})));
    team.delete("LimitRange", "small");
    w.nodes([8]);
    for name in ["queue", "class", "range", "node"] {
        team.runs(name, 1);
    }
}
