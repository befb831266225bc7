//! What the commands and the dashboard show is so, and they say when they cannot see.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use crate::cli::{Researcher, squeezed};
use crate::dashboard::Dashboard;
use crate::harness::*;

/// Waits until an administrator's command prints all of `parts`, whatever its exit code.
#[track_caller]
fn admin_sees(w: &World, arguments: &[&str], parts: &[&str]) -> String {
    until(&format!("{arguments:?} prints {parts:?}"), || {
        Some(squeezed(&w.muster(arguments).stdout))
            .filter(|text| parts.iter().all(|part| text.contains(part)))
    })
}

fn dashboard_of(mut muster: Command, team: &Team) -> Dashboard {
    muster.args(["-n", &team.name]);
    Dashboard::start(muster)
}

#[test]
fn positions_are_the_order_of_admission_across_namespaces() {
    let w = World::new();
    w.nodes([8]);
    let (theirs, ours) = (w.team("theirs", 8), w.namespace("ours"));
    ours.create(object("LocalQueue", "default-queue", json!({"clusterQueue": theirs.name})));
    let ada = Researcher::of(&w, &ours);
    theirs.start(job("busy", 1, 8));
    next_second();
    theirs.submit(job("sweep-3", 1, 8));
    theirs.submit(job("sweep-10", 1, 8));
    ours.submit(job("mine", 1, 8));

    let line = ["sweep-3 Waiting default-queue 1 ", "sweep-10 Waiting default-queue 2 "];
    admin_sees(&w, &["list", "-n", &theirs.name], &line);
    let list = admin_sees(&w, &["list", "-n", &ours.name], &["mine Waiting default-queue 3 "]);
    assert!(!list.contains("sweep"), "{list}");
    admin_sees(&w, &["why", "-n", &ours.name, "mine"], &["Position: 3 of 3"]);
    dashboard_of(w.command(MUSTER), &ours).shows("/jobs", &["\"Position\">3<"]);
    ada.sees(&["list"], &["mine Waiting default-queue ≥1 "]);
    ada.sees(&["why", "mine", "-ojson"], &["\"position\": null", "\"positionInNamespace\": 1"]);

    theirs.finish("busy");
    theirs.runs("sweep-3", 1);
}

#[test]
fn loans_follow_what_the_queue_borrows_now() {
    let w = World::new();
    w.nodes([8, 8, 8, 8]);
    let cohort = w.named("org");
    let in_cohort = |queue: Value| queue.with(json!({"spec": {"cohortName": cohort}}));
    let (team, _lender) = (w.team_with("a", 8, in_cohort), w.team_with("b", 24, in_cohort));
    for name in ["own", "first", "second", "third"] {
        team.start(job(name, 1, 8));
    }
    team.finish("own");
    let dashboard = dashboard_of(w.command(MUSTER), &team);
    let page = dashboard.shows("/", &["16 borrowed", "Running</h2><b>3</b>", "2 on borrowed quota"]);
    assert_eq!(page.matches("borrowing 8 GPUs").count(), 2, "{page}");
    admin_sees(&w, &["why", "-n", &team.name, "first"], &["first is running."]);
}

#[test]
fn closed_nodes_and_gpus_outside_every_queue_are_shown() {
    let w = World::private(&[]);
    let [_, cordoned, aside] = w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    w.patch("Node", &cordoned, json!({"spec": {"unschedulable": true}}));
    let until = json!({"muster.dev/set-aside-until": "2999-01-01T00:00:00Z"});
    w.patch("Node", &aside, json!({"metadata": {"annotations": until}}));
    team.start(job("queued", 1, 2));
    team.start(batch_job("bare", 1, 2).queued());
    team.create(batch_job("rogue", 1, 4));
    team.submit(job("waits", 1, 8));

    let closed = [format!("8 GPUs on 1 node are cordoned: {cordoned}."), format!("are set aside: {aside}.")];
    let rogue = format!("Job {}/rogue uses 4 GPUs outside every queue", team.name);
    let all = [&*closed[0], &closed[1], &rogue];
    admin_sees(&w, &["why", "-n", &team.name, "waits"], &all[..2]);
    let dump = w.file("dump.yaml", w.kubectl(&["get", "nodes,pods,workloads", "-A", "-oyaml"]).ok());
    let page = Dashboard::start(w.command(MUSTER)).shows("/", &all);
    let commands = [&["queues"][..], &["check"], &["check", "-f", &dump]];
    for text in commands.map(|command| admin_sees(&w, command, &all)).into_iter().chain([page]) {
        assert_eq!(text.matches("outside every queue").count(), 1, "{text}");
    }
}

#[test]
fn a_rank_that_outlasts_its_master_is_named() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let ada = Researcher::of(&w, &team);
    let pods = team.start(job("fit", 2, 4));
    team.exit(&pods[0], 0);
    ada.sees(&["describe", "fit"], &["The master has succeeded", "Still running: fit-worker-0\n"]);
    ada.sees(&["list"], &["fit Running", "MasterDone"]);
}

#[test]
fn a_hold_is_nobodys_fault_and_leaves_the_log_of_a_wrapped_or_bare_job() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let ada = Researcher::of(&w, &team);
    for (name, job) in [("wrapped", job("wrapped", 1, 4)), ("bare", pytorch("bare", 1, 4).queued())] {
        team.order(&team.start(job)[0], "log step 7");
        ada.sees(&["logs", name], &["step 7"]);
        ada.muster(&["hold", name]).ok();
        until("its pods are gone", || team.pods(name).is_empty());
        ada.sees(&["logs", name], &["attempt 1] step 7"]);
    }
    ada.sees(&["describe", "wrapped"], &[" Suspended - "]);
}

#[test]
fn pods_and_groups_show_their_gpus_and_what_holds_them_up() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let sees = |arguments: &[&str], parts: &[&str]| {
        admin_sees(&w, &[arguments, &["-n", &team.name]].concat(), parts)
    };
    let member = |name: &str| {
        let member =
            pod(name, 4).queued().label("app", "gang").label("kueue.x-k8s.io/pod-group-name", "gang");
        team.create(member.annotate("kueue.x-k8s.io/pod-group-total-count", "2"))
    };
    team.create(pod("lone", 2).queued());
    team.create(pod("large", 8).queued().label("app", "large"));
    until("it has a node", || !team.get("Pod", "large").node().is_empty());
    ["one", "two"].into_iter().for_each(|name| _ = member(name));
    sees(&["list"], &["pod/lone Running default-queue - 2 ", "workload/gang Waiting default-queue 1 8 "]);
    assert!(!sees(&["queues"], &[&team.name]).contains(&format!("Pod {}/", team.name)));

    team.delete("Pod", "large");
    team.exit(&team.runs("gang", 2)[0], 1);
    sees(&["list"], &["workload/gang Retrying", "ReplacementPods"]);
    sees(&["why", "workload/gang"], &["lacks 1 of its 2 pods"]);
    member("spare");
    sees(&["list"], &["workload/gang Running default-queue - 8 "]);
    member("surplus");
    sees(&["why", "workload/gang"], &["some of its pods wait", "more pods than it was admitted with"]);
    team.delete("Pod", "surplus");
    sees(&["why", "workload/gang"], &["gang is running."]);
}

#[test]
fn a_job_that_is_admitted_in_part_shows_the_gpus_that_it_has() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 4);
    team.submit(batch_job("part", 4, 2).queued().annotate("kueue.x-k8s.io/job-min-parallelism", "1"));
    admin_sees(&w, &["list", "-n", &team.name], &["job/part Running default-queue - 4 "]);
}

#[test]
fn what_is_older_than_the_webhook_or_cannot_be_watched_is_not_passed_off_as_queued() {
    let w = World::without_controller();
    w.nodes([8]);
    let old = w.in_namespace("default");
    old.create(pod("early", 2).queued());
    old.create(replicated("Deployment", "serve", 1, 2).queued());
    w.define("jobset.x-k8s.io", "v9", "JobSet");
    w.add_controller(&[]);
    let lines = ["pod/early Running - - 2 ", "deployment/serve Running - - 2 ", "OutsideQuota"];
    assert_eq!(admin_sees(&w, &["list", "--no-headers"], &lines).lines().count(), 2);
    assert_contains(w.muster(&["hold", "serve"]).failure(), &["in no queue"]);
    let findings = ["Pod default/early runs outside quota", "Deployment default/serve runs outside quota"];
    admin_sees(
        &w,
        &["check"],
        &[
            findings[0],
            findings[1],
            "Kind JobSet cannot be watched",
            "The history is kept in Secrets",
            "Found 4 problems",
        ],
    );
}

/// Stands between a command and the API server.
#[derive(Default)]
struct Balancer {
    is_down: AtomicBool,
    /// Connections of an earlier generation stay open and carry nothing.
    generation: AtomicU32,
}

impl Balancer {
    /// Also returns a kubeconfig that leads through it.
    fn before(w: &World) -> (Arc<Self>, String) {
        let config = std::fs::read_to_string(w.folder.join("kubeconfig")).unwrap();
        let address = config.split("https://").nth(1).unwrap();
        let address: String =
            address.chars().take_while(|c| c.is_ascii_digit() || ".:".contains(*c)).collect();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let kubeconfig =
            w.file("balanced", config.replace(&address, &listener.local_addr().unwrap().to_string()));
        let balancer = Arc::new(Self::default());
        let shared = balancer.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().filter(|_| !shared.is_down.load(SeqCst)) {
                let server = TcpStream::connect(&address).unwrap();
                shared.forward(client.try_clone().unwrap(), server.try_clone().unwrap());
                shared.forward(server, client);
            }
        });
        (balancer, kubeconfig)
    }

    fn forward(self: &Arc<Self>, mut from: TcpStream, mut to: TcpStream) {
        let (balancer, born) = (self.clone(), self.generation.load(SeqCst));
        std::thread::spawn(move || {
            let mut buffer = [0; 16 << 10];
            let is_current = || balancer.generation.load(SeqCst) == born;
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                if is_current() && to.write_all(&buffer[..length]).is_err() {
                    break;
                }
            }
            if is_current() {
                let _ = to.shutdown(Shutdown::Both);
            }
        });
    }
}

#[test]
fn silent_connections_are_reported_and_nothing_is_lost_or_repeated_after_them() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let (balancer, kubeconfig) = Balancer::before(&w);
    let muster = |arguments: &[&str]| {
        let mut command = w.command(MUSTER);
        command.env("KUBECONFIG", &kubeconfig).args(["-n", &team.name]).args(arguments);
        command
    };
    let pods = team.start(job("fit", 1, 8));
    let dashboard = Dashboard::start(muster(&[]));
    let mut followers = [["list", "--watch", "-owide"], ["logs", "--follow", "fit"]]
        .map(|arguments| Background::start(muster(&arguments), &scratch("showing").join("output")));
    team.order(&pods[0], "log before");
    dashboard.shows("/", &["Live", "1 running"]);
    followers[0].prints("fit");
    followers[1].prints("before");

    balancer.is_down.store(true, SeqCst);
    balancer.generation.fetch_add(1, SeqCst);
    team.order(&pods[0], "log during");
    team.submit(job("unseen", 1, 8));
    assert_contains(run(&mut muster(&["why", "fit"]), "").failure(), &["cannot read from the cluster"]);
    let old = dashboard.shows("/", &["not answering", "s old", "fit"]);
    let blank = Dashboard::start(muster(&[])).shows("/", &["not answering", "Not connected"]);
    for claim in ["Live", "not allowed", "no jobs", "no queues"] {
        assert!(!old.contains(claim) && !blank.contains(claim), "{claim} is in {old} or {blank}");
    }
    followers.iter_mut().for_each(|follower| follower.prints("not answering"));

    balancer.is_down.store(false, SeqCst);
    dashboard.shows("/", &["Live", "unseen"]);
    followers[0].prints("unseen");
    followers[1].prints("[master-0] during");
    assert_eq!(followers[1].output().matches("before").count(), 1, "{}", followers[1].output());
}
