//! Maintenance, `muster drain` and `muster nodes`.

use crate::harness::*;

const LIMIT: &str = "kueue.x-k8s.io/max-exec-time-seconds";

fn muster(w: &World, words: &str) -> String {
    w.muster(&Vec::from_iter(words.split(' '))).ok()
}

#[test]
fn only_what_is_gone_in_time_starts_before_maintenance() {
    let w = World::new();
    let rack = w.named("rack");
    let node = w.node_with(8, json!({"metadata": {"labels": {"rack": rack}}}));
    let team = w.team("a", 8);
    assert_contains(
        muster(&w, &format!("drain -l rack={rack} --at 1h --for 4h")),
        &[&node, "has maintenance"],
    );
    assert_contains(muster(&w, &format!("nodes -l rack={rack}")), &[&rack, "due", "for 4h", &node]);

    team.submit(job("long", 1, 2).label(LIMIT, "5400"));
    team.is_told("long", "run into the maintenance of 1 node");
    team.start(job("short", 1, 2).label(LIMIT, "600"));
    team.start(job("modest", 1, 2).annotate("muster.dev/preemptible", "true"));
    assert_eq!(team.workload("long").reason("muster.dev/Waiting"), "Maintenance");
    muster(&w, &format!("drain {node} --cancel"));
    team.runs("long", 1);
}

#[test]
fn running_jobs_get_notice_and_move_and_the_node_returns_by_itself() {
    let w = World::new();
    let [due] = w.nodes([8]);
    let team = w.team("a", 16);
    let jobs = [
        job("saving", 2, 1).annotate("muster.dev/checkpoint-notice", "4m").simulate("save-time", "forever"),
        job("plain", 2, 1),
        wrap([batch_job("loose", 2, 1).with(json!({"spec": {"backoffLimit": 0}}))]),
    ];
    let before = jobs.clone().map(|job| team.start(job.policy("retryLimit", "0")));
    let [spare] = w.nodes([8]);
    muster(&w, &format!("drain {due} --at 20s --for 1h"));

    let has_notice = |pod: &Value| pod["metadata"]["annotations"]["muster.dev/stop-at"].is_string();
    until("both ranks are told", || team.running("saving").iter().filter(|pod| has_notice(pod)).count() == 2);
    before[0].iter().for_each(|pod| team.exit(pod, 75));
    for (job, old) in jobs.iter().zip(&before) {
        assert!(team.reruns(job.name(), old).iter().all(|pod| pod.node() == spare));
        assert_eq!(team.retries(job.name()), 0);
    }

    team.submit(job("whole", 1, 8));
    team.waits(&["whole"]);
    muster(&w, &format!("drain {due} --for 3s"));
    assert_eq!(team.runs("whole", 1)[0].node(), due);
}

#[test]
fn a_job_keeps_its_node_until_it_has_to_move() {
    let w = World::new();
    let [node] = w.nodes([8]);
    let team = w.team("a", 16);
    let first = team.start(job("long", 2, 2));
    muster(&w, &format!("drain {node} --at 14d --for 4h"));
    team.submit(job("new", 1, 1));
    team.is_told("new", "maintenance");
    team.exit(&first[0], 1);
    team.reruns("long", &first);
}
