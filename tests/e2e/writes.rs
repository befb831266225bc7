//! Writes that are saved: Services that outlast an attempt, and Workloads far back in a long line.

use crate::harness::*;

fn services(team: &Team, count: usize) -> Vec<String> {
    until(&format!("there are {count} Services"), || {
        let all = team.list("Service");
        (all.len() == count).then(|| all.iter().map(|it| it.uid().to_owned()).collect::<Vec<_>>())
    })
}

#[test]
fn services_outlast_a_retry_and_go_when_their_job_waits_or_fails() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let first = team.start(job("train", 2, 8).policy("retryLimit", "1"));
    let before = services(&team, 2);
    team.exit(&first[1], 1);
    let second = team.reruns("train", &first);
    assert_eq!(services(&team, 2), before);
    for pod in &second {
        let selector = team.get("Service", pod.name())["spec"]["selector"].clone();
        assert_eq!(pod["metadata"]["labels"].clone().with(selector), pod["metadata"]["labels"]);
    }

    w.muster(&["hold", "train", "-n", &team.name]).ok();
    services(&team, 0);
    w.muster(&["release", "train", "-n", &team.name]).ok();
    let third = team.reruns("train", &second);
    services(&team, 2);
    team.exit(&third[1], 1);
    team.reaches("train", "Failed");
    services(&team, 0);
}

#[test]
fn a_service_that_an_earlier_job_left_with_no_owner_is_replaced() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let orphan = object("Service", "train-master-0", json!({"clusterIP": "None"}))
        .label("training.kubeflow.org/operator-name", "pytorchjob-controller")
        .label("training.kubeflow.org/job-name", "train");
    team.create(orphan);
    team.start(job("train", 1, 8));
    until("its own Service is there", || {
        team.list("Service").iter().any(|it| it.text("/metadata/ownerReferences/0/kind") == "AppWrapper")
    });
}

#[test]
fn services_go_when_the_training_operator_takes_over_or_their_job_is_orphaned() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    team.start(job("orphaned", 2, 8));
    services(&team, 2);
    let disown = json!({"metadata": {"ownerReferences": null}});
    // As the garbage collector does for `--cascade=orphan`, when it is quicker than muster.
    w.controller().kill();
    team.list("Service").iter().for_each(|it| drop(team.patch("Service", it.name(), disown.clone())));
    team.delete("AppWrapper", "orphaned");
    w.controller().start();
    services(&team, 0);

    team.start(job("handed-over", 1, 8));
    services(&team, 1);
    w.controller().kill();
    w.add_controller(&["--pytorch-reconciler=false"]);
    services(&team, 0);
}

#[test]
fn far_back_in_a_long_line_only_the_job_says_why_it_waits() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("first", 1, 8));
    // So many that the controller keeps them packed.
    (0..200).for_each(|number| drop(team.create(batch_job(&format!("ahead-{number}"), 1, 8).queued())));
    until("they are in line", || team.cluster_queue().number("/status/pendingWorkloads") == 200);
    team.submit(job("last", 1, 8));
    team.submit(job("huge", 1, 16));

    assert_eq!(team.gains("AppWrapper", "last", "muster.dev/Waiting").reason("muster.dev/Waiting"), "Quota");
    assert_contains(w.muster(&["why", "last", "-n", &team.name]).ok(), &["quota"]);
    // What will not pass by itself is on the Workload too, where the visibility API reads it.
    until("it is told", || team.workload("huge").reason("muster.dev/Waiting") == "Never");
    assert!(team.workload("last")["status"].is_null());

    let urgent = json!({"spec": {"priority": 1000}});
    team.patch("Workload", team.workload("last").name(), urgent);
    team.finish("first");
    team.runs("last", 1);
    (0..200).for_each(|number| team.delete("Job", &format!("ahead-{number}")));
}
