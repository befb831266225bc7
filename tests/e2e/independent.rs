//! What happens to one pod that is finished, or is no part of a gang, leaves the others alone.

use crate::harness::*;

/// Waits until the job has `count` running pods that are not `gone`, and returns them.
fn runs_without(team: &Team, job: &str, gone: &Value, count: usize) -> Vec<Value> {
    until("the pod is replaced", || {
        Some(team.running(job))
            .filter(|pods| pods.len() == count && pods.iter().all(|pod| pod.uid() != gone.uid()))
    })
}

fn has(pods: &[Value], wanted: &Value) -> bool {
    pods.iter().any(|pod| pod.uid() == wanted.uid())
}

#[test]
fn draining_a_finished_pod_disturbs_nothing_even_across_a_restart() {
    let w = World::private(&[]);
    w.nodes([8; 6]);
    let team = w.team("a", 48);
    let jobs = [job("wrapped", 2, 8), pytorch("bare", 2, 8).queued(), wrap([sweep("sweep", 2, 2, 8)])];
    let started = jobs.clone().map(|job| team.start(job));
    started.iter().for_each(|pods| team.exit(&pods[0], 0));
    until("the successes are on record", || {
        ["wrapped", "bare"]
            .iter()
            .all(|name| team.get("PyTorchJob", name).number("/status/replicaStatuses/Master/succeeded") == 1)
            && team.get("Job", "sweep").number("/status/succeeded") == 1
    });
    for pods in &started {
        w.cordon(pods[0].node());
        team.evict(&pods[0]).object();
    }
    team.undisturbed("wrapped", &started[0][1..]);
    w.controller().kill();
    w.controller().start();
    for (job, pods) in jobs.iter().zip(&started) {
        team.undisturbed(job.name(), &pods[1..]);
        team.finish(job.name());
        until("it has succeeded", || team.workload(job.name()).reason("Finished") == "Succeeded");
    }
}

#[test]
fn a_sweep_goes_on_with_fewer_pods_while_a_node_is_cordoned_and_says_so() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(sweep("sweep", 2, 10, 8).queued());
    w.cordon(pods[0].node());
    next_second();
    team.exit(&pods[0], 0);
    assert_eq!(team.gains("Job", "sweep", WAITING).reason(WAITING), "Capacity");
    team.undisturbed("sweep", &pods[1..]);
    w.nodes([8]);
    assert!(has(&team.runs("sweep", 2), &pods[1]));
    until("it no longer waits", || !team.get("Job", "sweep").holds(WAITING));
}

#[test]
fn a_wrapped_sweep_survives_the_failures_that_it_allows_but_not_a_terminal_exit_code() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let tolerant = sweep("sweep", 3, 3, 2).with(json!({"spec": {"backoffLimitPerIndex": 0}}));
    let pods = team.start(wrap([tolerant]).policy("terminalExitCodes", "42"));
    team.exit(&pods[0], 1);
    team.runs("sweep", 2);
    team.undisturbed("sweep", &pods[1..]);
    team.exit(&pods[1], 42);
    team.reaches("sweep", "Failed");
}

#[test]
fn a_wrapped_deployment_loses_one_replica_to_a_drain_and_rolls_within_its_quota() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let pods = team.start(wrap([replicated("Deployment", "server", 2, 8)]));
    team.gains("AppWrapper", "server", "PodsReady");
    w.cordon(pods[0].node());
    team.evict(&pods[0]).object();
    let again = runs_without(&team, "server", &pods[0], 2);
    assert!(has(&again, &pods[1]));

    team.patch(
        "Deployment",
        "server",
        json!({"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}}),
    );
    team.reruns("server", &again);
    let released = w.history.peak_gpus(|pod| pod.namespace == team.name && !pod.node.is_empty());
    assert_eq!((team.wrapper("server").number("/status/attempt"), released), (1, 16));
}

#[test]
fn a_lost_node_costs_a_job_one_pod_and_none_of_its_back_off_limit() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let strict = batch_job("job", 2, 8).with(json!({"spec": {"backoffLimit": 0}})).queued();
    let pods = team.start(
        strict
            .policy("failureGracePeriodDuration", "0s")
            .pod_specs(json!({"terminationGracePeriodSeconds": 1})),
    );
    w.lose_node(pods[0].node());
    assert!(has(&runs_without(&team, "job", &pods[0], 2), &pods[1]));
}

#[test]
fn a_replacement_goes_to_the_room_that_its_job_has_kept() {
    let w = World::new();
    w.nodes([8, 8]);
    let (team, other) = (w.team("a", 16), w.team("other", 8));
    let mut pods = team.start(batch_job("job", 2, 8).queued());
    pods.sort_by(|a, b| a.node().cmp(b.node()));
    team.exit(&pods[0], 0);
    other.start(job("next", 1, 8));
    team.exit(&pods[1], 1);
    assert_eq!(runs_without(&team, "job", &pods[1], 1)[0].node(), pods[1].node());
}

#[test]
fn indexes_that_have_failed_for_good_give_back_their_quota() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    let pods =
        team.start(sweep("sweep", 4, 4, 2).with(json!({"spec": {"backoffLimitPerIndex": 0}})).queued());
    pods[..3].iter().for_each(|pod| team.exit(pod, 1));
    team.start(job("next", 1, 6));
}
