//! PyTorchJobs and batch Jobs that carry a queue label themselves.

use crate::harness::*;

#[test]
fn both_kinds_wait_for_the_same_quota_and_say_so() {
    let w = World::new();
    w.nodes([8, 8, 8, 8]);
    let team = w.team("a", 16);
    team.start(pytorch("first", 2, 8).queued());
    team.submit(batch_job("batch", 2, 8).queued());
    next_second();
    team.submit(pytorch("last", 2, 8).queued());
    assert_eq!(team.gains("Job", "batch", WAITING).reason(WAITING), "Quota");
    let waiting = team.gains("PyTorchJob", "last", WAITING);
    assert_eq!(waiting.items("/status/conditions").last().unwrap()["type"], "Suspended");

    for (done, next) in [("first", "batch"), ("batch", "last")] {
        team.finish(done);
        team.runs(next, 2);
        until("its Workload has finished", || team.workload(done).reason("Finished") == "Succeeded");
    }
    assert!(!team.gains("PyTorchJob", "last", "Running").holds(WAITING));
    assert_eq!(team.peak_gpus(), 16);
}

#[test]
fn a_preempted_job_is_restored_and_starts_again_in_another_flavor() {
    for (kind, low, template) in [
        ("Job", batch_job("low", 2, 4).with(json!({"spec": {"backoffLimit": 0}})), "/spec/template"),
        ("PyTorchJob", pytorch("low", 2, 4), "/spec/pytorchReplicaSpecs/Worker/template"),
    ] {
        let w = World::new();
        let (first, second) = (w.named("first"), w.named("second"));
        for flavor in [&first, &second] {
            w.create(
                w.flavor(flavor)
                    .with(json!({"spec": {"tolerations": [{"key": flavor, "operator": "Exists"}]}})),
            );
        }
        w.node_with(8, json!({}).label("pool", &first));
        let team = w.team_of(preempting(w.cluster_queue("a", &[(&first, 8), (&second, 8)])));
        let submitted = team.create(low.queued().priority("low"));
        let pods = team.runs("low", 2);
        team.start(job("high", 1, 8).priority("high"));
        until("its template is as it was submitted", || {
            team.get(kind, "low").pointer(template) == submitted.pointer(template)
        });

        let other = w.node_with(8, json!({}).label("pool", &second));
        assert_eq!(nodes_of(&team.reruns("low", &pods)), [&other, &other]);
        assert!(!team.get(kind, "low").holds("Failed"));
    }
}

#[test]
fn a_job_is_admitted_in_part_and_cannot_then_take_the_rest() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 4);
    team.create(batch_job("job", 6, 1).queued().annotate("kueue.x-k8s.io/job-min-parallelism", "2"));
    let pods = team.runs("job", 4);
    assert_eq!(team.get("Job", "job").number("/spec/parallelism"), 4);
    team.undisturbed("job", &pods);

    team.try_patch("Job", "job", json!({"spec": {"parallelism": 6}}));
    keeps_for(5, "no more than four run", || team.running("job").len() <= 4);
    until("all six complete", || {
        team.finish("job");
        team.get("Job", "job").holds("Complete")
    });
}

#[test]
fn a_job_with_more_completions_than_parallelism_reuses_its_room_and_then_gives_it_back() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let pods = team.start(batch_job("sweep", 2, 4).queued().with(json!({"spec": {"completions": 3}})));
    team.submit(job("next", 1, 4));
    team.exit(&pods[0], 0);
    until("a third pod runs", || team.pods("sweep").len() == 3 && team.running("sweep").len() == 2);
    team.waits(&["next"]);
    team.exit(&pods[1], 0);
    team.runs("next", 1);
    assert_eq!(team.workload("sweep")["status"]["reclaimablePods"], json!([{"name": "main", "count": 1}]));
    assert_eq!(team.peak_gpus(), 8);
}

#[test]
fn workers_that_outlive_their_master_stay_charged() {
    let w = World::new();
    w.nodes([8, 8, 8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(pytorch("job", 2, 8).queued());
    team.submit(job("next", 2, 8));
    team.exit(&pods[0], 0);
    until("its status says so", || {
        team.get("PyTorchJob", "job").message("Running").contains("other ranks still run")
    });
    team.waits(&["next"]);
    team.exit(&pods[1], 0);
    team.runs("next", 2);
    assert_eq!(team.peak_gpus(), 16);
}

#[test]
fn a_deleted_job_stays_charged_until_its_pods_have_stopped() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    team.start(batch_job("old", 1, 8).queued());
    team.submit(job("new", 1, 8));
    w.hold_terminating(true);
    team.delete("Job", "old");
    team.waits(&["new"]);
    w.hold_terminating(false);
    team.runs("new", 1);
    until("its Workload is gone", || team.workload("old").is_null());
}

#[test]
fn editing_a_waiting_job_does_not_start_it() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 8);
    team.start(job("running", 1, 8));
    team.submit(batch_job("batch", 1, 8).queued());
    team.submit(pytorch("torch", 1, 8).queued());
    let unlabel = json!({"metadata": {"labels": {QUEUE: null}}});
    for (kind, name, unsuspend) in [
        ("Job", "batch", json!({"spec": {"suspend": false}})),
        ("PyTorchJob", "torch", json!({"spec": {"runPolicy": {"suspend": false}}})),
    ] {
        // Each edit may be refused or undone.
        for edit in [unsuspend.clone(), unlabel.clone().with(unsuspend.clone()), unlabel.clone(), unsuspend] {
            team.try_patch(kind, name, edit);
        }
    }
    team.waits(&["batch", "torch"]);
    assert_eq!(team.peak_gpus(), 8);
}

#[test]
fn more_replicas_send_a_job_back_to_its_queue() {
    let w = World::new();
    w.nodes([8, 8, 8, 8]);
    let team = w.team("a", 16);
    team.start(pytorch("job", 2, 8).queued());
    team.patch("PyTorchJob", "job/scale", json!({"spec": {"replicas": 2}}));
    team.is_told("job", "24");
    until("its pods are gone", || team.pods("job").is_empty());
    team.patch("PyTorchJob", "job/scale", json!({"spec": {"replicas": 1}}));
    team.runs("job", 2);
    assert_eq!(team.peak_gpus(), 16);
}

#[test]
fn an_elastic_job_shrinks_and_grows_within_what_was_admitted() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let elastic = json!({"elasticPolicy": {"minReplicas": 1, "maxReplicas": 4}, "pytorchReplicaSpecs": {"Master": null}});
    let pods = team.start(pytorch("job", 3, 4).queued().with_at("/spec", elastic));
    team.patch("PyTorchJob", "job/scale", json!({"spec": {"replicas": 1}}));
    team.runs("job", 1);
    team.patch("PyTorchJob", "job/scale", json!({"spec": {"replicas": 4}}));
    let grown = team.runs("job", 2);
    team.undisturbed("job", &grown);
    assert_eq!((grown[0].uid(), team.peak_gpus()), (pods[0].uid(), 8));
}

#[test]
fn a_drained_pod_restarts_the_gang_without_failing_the_job() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let pods =
        team.start(pytorch("job", 2, 8).queued().with(json!({"spec": {"runPolicy": {"backoffLimit": 0}}})));
    w.patch("Node", pods[1].node(), json!({"spec": {"unschedulable": true}}));
    team.evict(&pods[1]).object();
    team.reruns("job", &pods);
    assert!(!team.gains("PyTorchJob", "job", "Running").holds("Failed"));
}

#[test]
fn a_bare_job_keeps_the_record_and_the_log_of_each_attempt() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    for (name, job) in [("torch", pytorch("torch", 2, 4)), ("batch", batch_job("batch", 2, 4))] {
        let job = job.queued().with_at("/spec", json!({"backoffLimit": (name == "batch").then_some(0)}));
        let muster = |words: &[&str]| w.muster(&[words, &[name, "-n", &team.name]].concat()).ok();
        let first = team.start(job.simulate("log-every", "1s"));
        until("it has logged", || !team.logs(first[0].name()).is_empty());
        muster(&["hold"]);
        until("it has stopped", || !team.workload(name).holds("QuotaReserved"));
        muster(&["release"]);
        let second = team.reruns(name, &first);
        team.exit(&second[1], 7);
        let attempts = until("it has failed", || Some(team.workload(name)).filter(|it| it.holds("Finished")));
        let attempts = attempts.items("/status/attempts");
        let causes: Vec<_> = attempts.iter().map(|it| (it.number("/number"), it.text("/cause"))).collect();
        assert_eq!(causes, [(1, "Suspended"), (2, "PodFailed")], "{name}");
        assert_eq!((attempts[1].text("/pod"), attempts[1].number("/exitCode")), (second[1].name(), 7));
        assert_contains(muster(&["describe"]), &["Attempt 2 ended", "exited with code 7"]);
        assert_contains(muster(&["logs", "--attempt", "1"]), &["attempt 1]"]);
    }
}

#[test]
fn a_prebuilt_workload_is_adopted_whichever_comes_first_unless_it_is_too_small() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let workload = |name: &str| {
        let sets = json!([{"name": "main", "count": 1, "template": {"spec": pod(name, 8)["spec"]}}]);
        object("Workload", name, json!({"queueName": "default-queue", "podSets": sets}))
    };
    let job =
        |name, pods, of| batch_job(name, pods, 8).queued().label("kueue.x-k8s.io/prebuilt-workload-name", of);
    team.create(workload("early"));
    team.gains("Workload", "early", "Admitted");
    assert_eq!(team.submit(job("first", 1, "early")).name(), "early");
    team.runs("first", 1);

    let is_told =
        |job, text| until("it is told why", || team.get("Job", job).message(WAITING).contains(text));
    for (name, pods, of, text) in [
        ("second", 1, "late", "does not exist"),
        ("thief", 1, "early", "belongs to something else"),
        ("greedy", 2, "small", "does not exist"),
    ] {
        team.create(job(name, pods, of));
        is_told(name, text);
    }
    ["late", "small"].into_iter().for_each(|name| _ = team.create(workload(name)));
    team.runs("second", 1);
    assert_eq!(team.gains("Workload", "small", "Finished").reason("Finished"), "OutOfSync");
    is_told("greedy", "not the job's");
    team.finish("first");
    assert_eq!(team.gains("Workload", "early", "Finished").reason("Finished"), "Succeeded");
    assert_eq!((team.list("Workload").len(), team.peak_gpus()), (3, 16));
}

#[test]
fn with_block_admission_jobs_start_one_at_a_time() {
    let w = World::configured("waitForPodsReady: {enable: true, blockAdmission: true}");
    w.nodes([8, 8, 8]);
    let (a, b) = (w.team("a", 16), w.team("b", 8));
    w.hold_pending(true);
    a.submit(batch_job("slow", 1, 8).queued());
    until("it is admitted", || a.workload("slow").holds("Admitted"));
    a.submit(job("next", 1, 8));
    b.submit(job("other", 1, 8));
    b.is_told("other", "one at a time");
    w.controller().kill();
    w.controller().start();
    a.waits(&["next"]);

    a.delete("Job", "slow");
    let admitted = || {
        w.list("Workload").iter().filter(|it| it.holds("Admitted") && it.name().starts_with("app")).count()
    };
    until("one more is admitted", || admitted() > 0);
    keeps("and only one", || admitted() == 1);
    w.hold_pending(false);
    a.runs("next", 1);
    b.runs("other", 1);
}

#[test]
fn an_indexed_job_whose_controller_missed_its_successes_completes_without_running_again() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(sweep("job", 2, 2, 8).queued());
    // The Job controller does this first on a suspension, and a pod may succeed before it is deleted.
    pods.iter().for_each(|pod| _ = team.patch("Pod", pod.name(), json!({"metadata": {"finalizers": null}})));
    w.hold_pending(true);
    pods.iter().for_each(|pod| team.exit(pod, 0));
    until("they have succeeded", || {
        pods.iter().all(|pod| team.get("Pod", pod.name()).phase() == "Succeeded")
    });
    team.patch("Workload", team.workload("job").name(), json!({"spec": {"active": false}}));
    assert_eq!(team.gains("Job", "job", "Complete").number("/status/succeeded"), 2);
}
