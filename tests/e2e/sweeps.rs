//! Arrays, chains, and the commands that take several jobs.

use crate::harness::*;

const ARRAY: &str = "muster.dev/array";
const AFTER: &str = "muster.dev/after";
const WAITING: &str = "muster.dev/Waiting";

fn muster(w: &World, team: &Team, words: &str) -> Output {
    w.muster(&Vec::from_iter(["-n", &team.name].into_iter().chain(words.split(' '))))
}

fn brittle(name: &str) -> Value {
    job(name, 1, 8).policy("retryLimit", "0")
}

#[test]
fn an_array_runs_each_index_once_and_a_chain_goes_on_through_leader_kills() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    // Above 16 KiB, the controller keeps only references to a job's data.
    let code = json!({"kind": "ConfigMap", "apiVersion": "v1", "metadata": {"name": "code"}, "data": {"a": "x".repeat(20_000)}});
    let trainer = pytorch("sweep", 1, 8).containers(json!({"envFrom": [{"configMapRef": {"name": "code"}}]}));
    team.create(wrap([code, trainer]).annotate(ARRAY, "0-9:3%2"));
    team.submit(batch_job("pick", 1, 8).queued().annotate(AFTER, "sweep, sweep-9"));
    until("it waits for the array", || team.workload("pick").reason(WAITING) == "Dependency");

    for index in ["0", "3", "6", "9"] {
        let member = format!("sweep-{index}");
        let pod = &team.runs(&member, 1)[0];
        assert_eq!(pod.env("MUSTER_ARRAY_INDEX"), Some(index));
        let own = team.get("ConfigMap", pod.text("/spec/containers/0/envFrom/0/configMapRef/name"));
        assert_eq!((own.name(), own.text("/data/a").len()), (&*format!("{member}-code"), 20_000));
        assert!(team.pods("pick").is_empty());
        team.finish(&member);
        team.reaches(&member, "Succeeded");
        if matches!(index, "0" | "9") {
            w.controller().kill();
            team.delete("AppWrapper", &member);
            w.controller().start();
        }
    }
    assert_eq!(team.reaches("sweep", "Succeeded").text("/status/array/succeeded"), "0-9:3");
    team.runs("pick", 1);
    until("a deleted member is not made again", || !team.exists("AppWrapper", "sweep-0"));
    assert_eq!(team.peak_gpus(), 16);
    team.delete("AppWrapper", "sweep");
    until("its members are gone", || team.list("AppWrapper").is_empty());
}

#[test]
fn commands_take_an_array_a_member_several_names_or_labels() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let ask = |words: &str| muster(&w, &team, words);
    ask("submit --name big --image trainer --gpus 8 --retries 0 --array 0-9999 -- true").ok();
    // Members that are made together reach the queue in any order.
    let [(one, first), (two, _)] = until("two members run", || {
        let running = team.list("Pod").into_iter().filter(|pod| pod.phase() == "Running");
        let indexed = running.map(|pod| (pod.name().split('-').nth(1).unwrap().to_owned(), pod));
        <[_; 2]>::try_from(Vec::from_iter(indexed)).ok()
    });
    until("16 wait, and no more are made", || team.list("Workload").len() == 18);
    until("it is one line", || {
        let list = ask("list --no-headers").ok();
        list.lines().count() == 1 && list.contains("array of 10000: 2 running, 9998 waiting")
    });
    assert_eq!(ask("list big --no-headers").ok().lines().count(), 19);
    assert_contains(
        ask(&format!("why big-{one} big_9000")).ok(),
        &[&format!("big-{one} is running"), "big-9000 is waiting"],
    );
    assert_contains(ask("logs big").ok(), &[&format!("[{one}-master-0]"), &format!("[{two}-master-0]")]);

    team.exit(&first, 3);
    assert_eq!(ask(&format!("wait big-{one}")).code, Some(3));
    assert_contains(
        ask(&format!("cancel big-{two} big-9000")).ok(),
        &[&format!("big-{two} cancelled"), "big-9000 cancelled"],
    );
    until("both are on record", || {
        team.wrapper("big").text("/status/array/cancelled") == format!("{two},9000")
    });
    assert_contains(ask("describe big").ok(), &["0-9999", "1 failed, 2 cancelled", "big-"]);
    assert_eq!(ask("wait big --timeout 1s").code, Some(124));

    ask("hold big").ok();
    until("every member has stopped", || team.list("Pod").iter().all(|pod| pod.phase() != "Running"));
    team.start(job("other", 1, 8).label("stage", "test"));
    assert_contains(ask("list -l stage=test --no-headers").ok(), &["other"]);
    assert_contains(ask("cancel -l stage=typo").failure(), &["no job"]);
    assert_eq!(ask("cancel -l stage=test").ok(), "appwrapper/other cancelled\n");
    ask("cancel big").ok();
    until("nothing is left", || team.list("AppWrapper").is_empty() && team.list("Workload").is_empty());
}

#[test]
fn a_chain_that_cannot_go_on_says_why_and_is_mended_by_resubmitting() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team_with("a", 8, |queue| queue.with(json!({"spec": {"queueingStrategy": "StrictFIFO"}})));
    let ask = |words: &str| muster(&w, &team, words);
    team.submit(job("report", 1, 8).annotate(AFTER, "train"));
    team.submit(job("train", 1, 8).annotate(AFTER, "prepare"));
    assert_contains(
        team.refuses(job("prepare", 1, 8).annotate(AFTER, "report")),
        &["prepare after report after train"],
    );
    assert_contains(ask("submit --image trainer --after typo -- true").failure(), &["typo not found"]);
    team.create(brittle("prepare").annotate(ARRAY, "1-2%1"));
    ask("submit --name tidy --image trainer --after-failure prepare -- true").ok();

    team.exit(&team.runs("prepare-1", 1)[0], 1);
    team.runs("prepare-2", 1);
    team.finish("prepare-2");
    team.runs("tidy", 1);
    team.is_told("report", "train waits for prepare to succeed, and that has failed");
    assert_eq!(ask("wait report").code, Some(1));

    assert_contains(ask("resubmit prepare").ok(), &["members 1\n"]);
    team.runs("prepare-1", 1);
    team.finish("prepare-1");
    team.runs("train", 1);
    assert_eq!(team.wrapper("prepare").text("/status/array/succeeded"), "1-2");
    assert_contains(ask("resubmit train").failure(), &["has not ended"]);
}

#[test]
fn a_job_that_deletes_itself_or_runs_out_of_time_lets_the_next_start() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(batch_job("brief", 1, 1).queued().with(json!({"spec": {"ttlSecondsAfterFinished": 0}})));
    team.start(batch_job("kept", 1, 1).queued());
    let slow = job("slow", 1, 1).label("kueue.x-k8s.io/max-exec-time-seconds", "2");
    team.submit(slow.annotate(AFTER, "job/brief,kept"));
    team.submit(job("resume", 1, 1).annotate("muster.dev/after-any", "slow"));
    ["brief", "kept"].into_iter().for_each(|job| team.finish(job));
    team.runs("resume", 1);
    assert!(team.running("slow").is_empty());

    muster(&w, &team, "resubmit slow kept --time 1h").ok();
    team.runs("kept", 1);
    team.is_told("slow", "It waits for kept to succeed.");
    team.finish("kept");
    team.runs("slow", 1);
}

#[test]
fn a_pod_that_exits_cleanly_when_it_is_stopped_has_not_succeeded() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    team.create(pod("saver", 1).queued().annotate("sandbox.muster.dev/stop-delay", "forever"));
    until("it runs", || team.get("Pod", "saver").phase() == "Running");
    team.submit(job("report", 1, 1).annotate(AFTER, "saver"));
    assert_contains(muster(&w, &team, "hold saver").failure(), &["can only be deleted"]);
    muster(&w, &team, "cancel saver").ok();
    team.exit(&team.get("Pod", "saver"), 0);
    team.is_told("report", "and that was cancelled");
    assert_contains(team.workload("report").message(WAITING), &["Submit saver again under that name"]);
    assert!(team.pods("report").is_empty());
}
