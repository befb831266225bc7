//! What a queue allows each user and each job, its budget, and an admin's hold.

use crate::harness::*;
use crate::history::member;

const TIME_LIMIT: &str = "kueue.x-k8s.io/max-exec-time-seconds";

fn annotations(all: Value) -> Value {
    json!({"metadata": {"annotations": all}})
}

#[test]
fn users_are_capped_and_take_turns() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team_with("a", 8, |queue| queue.annotate("muster.dev/fair-users", "true"));
    team.patch("LocalQueue", "default-queue", annotations(json!({"muster.dev/max-gpus-per-user": "4"})));
    let [ada, bob, eve] = ["ada", "bob", "eve"].map(|name| member(&team, name));
    ada.create(job("ada-1", 1, 4));
    team.runs("ada-1", 1);
    ada.create(batch_job("ada-2", 1, 4).queued());
    team.is_told("ada-2", "gives each user 4 GPUs at most");
    assert_contains(ada.warns(job("ada-huge", 2, 4)), &["can never start", "4 GPUs at most"]);
    bob.create(job("bob-1", 1, 4));
    team.runs("bob-1", 1);
    eve.create(job("eve-1", 1, 4));
    team.is_told("eve-1", "unused quota");
    team.waits(&["ada-2", "eve-1"]);

    team.finish("ada-1");
    team.runs("eve-1", 1);
    team.finish("bob-1");
    team.runs("ada-2", 1);
}

#[test]
fn a_spent_budget_outlasts_the_leader_and_stops_only_new_jobs() {
    let w = World::private(&[]);
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let budget = |text: &str| annotations(json!({"muster.dev/gpu-hours": text}));
    assert_contains(w.try_patch("ClusterQueue", &team.name, budget("5000")).refusal(), &["5000/month"]);
    let pods = team.start(job("spender", 1, 8));
    team.undisturbed("spender", &pods);
    until("its GPUs are in the queue's account", || {
        team.cluster_queue()["status"]["gpuAccount"]["gpus"] == 8
    });
    w.controller().kill();
    w.controller().start();
    w.webhooks_answer();

    // What was used before there was a budget counts.
    w.patch("ClusterQueue", &team.name, budget("0.005/month"));
    let spent = || w.controller().metric("muster_budget_spent_gpu_seconds", &[("cluster_queue", &team.name)]);
    assert!(until("the leader has seen the budget", spent) >= 24.0);
    team.submit(job("next", 1, 8));
    team.is_told("next", "has spent its budget of 0.005 GPU-hours a month");
    assert_eq!(team.workload("next").reason("muster.dev/Waiting"), "Budget");
    assert_contains(w.muster(&["queues"]).ok(), &["of its 0.005 GPU-hours for this month, so new jobs wait"]);
    team.undisturbed("spender", &pods);
    w.patch("ClusterQueue", &team.name, budget("100/month"));
    team.runs("next", 1);
}

#[test]
fn a_queue_gives_and_caps_time_limits_also_for_jobs_that_wait() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("running", 1, 8));
    team.submit(job("plain", 1, 8));
    team.submit(job("long", 1, 8).label(TIME_LIMIT, "7200"));
    team.is_told("long", "unused quota");
    w.patch("ClusterQueue", &team.name, annotations(json!({"muster.dev/max-time-limit": "1h"})));
    team.patch("LocalQueue", "default-queue", annotations(json!({"muster.dev/default-time-limit": "3s"})));
    assert_contains(
        team.refuses(batch_job("greedy", 1, 8).queued().label(TIME_LIMIT, "3601")),
        &["longer than 1h"],
    );
    team.is_told("long", "its time limit of 2h is longer than 1h");
    let limit = |job| team.workload(job)["spec"]["maximumExecutionTimeSeconds"].clone();
    until("the job that waits has the default", || limit("plain") == 3);
    assert_eq!(limit("running"), Value::Null);
    team.finish("running");
    team.is_told("plain", "reached its time limit of 3s");
}

#[test]
fn only_an_admin_releases_an_admins_hold() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    member(&team, "ada").create(job("job", 1, 8));
    let by = |user: &[&str], verb: &str| w.muster(&[&[verb, "job", "-n", &team.name], user].concat());
    let (ada, admin) = (&["--as", "ada"][..], &[][..]);
    by(ada, "hold").ok();
    by(ada, "release").ok();
    team.runs("job", 1);

    by(ada, "hold").ok();
    by(admin, "hold").ok();
    team.is_told("job", "on hold, by the admin");
    assert_contains(by(ada, "why").ok(), &["by the admin", "Ask an admin"]);
    assert_contains(by(ada, "release").failure(), &["only an admin can release it"]);
    by(admin, "release").ok();
    team.runs("job", 1);
}
