//! The history of jobs: what is recorded, for whom, who may read it, and that no outage loses any of it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use crate::harness::*;

const USER: &str = "muster.dev/user";

/// Newest first. Empty while it cannot be read.
fn history(w: &World, team: &Team) -> Vec<Value> {
    serde_json::from_str(&w.muster(&["history", "-n", &team.name, "-o", "json"]).stdout).unwrap_or_default()
}

#[track_caller]
fn recorded(w: &World, team: &Team, name: &str, state: &str) -> Value {
    until(&format!("the history calls {name} {state}"), || {
        history(w, team).into_iter().find(|job| job["name"] == name && job["state"] == state)
    })
}

fn outcomes(job: &Value) -> Vec<&str> {
    job.items("/attempts").iter().map(|attempt| attempt.text("/outcome")).collect()
}

/// Someone who has the role muster-user in the team's namespace.
#[track_caller]
pub fn member(team: &Team, name: &str) -> Api {
    let group = "rbac.authorization.k8s.io";
    team.create(object("RoleBinding", name, Value::Null).with(json!({
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "muster-user"},
        "subjects": [{"apiGroup": group, "kind": "User", "name": name}],
    })));
    let api = team.as_user(name);
    until("the role is in force", || api.send("GET", &api.path("AppWrapper", ""), &Value::Null).is_ok());
    api
}

/// The server that the default install has beside its replicas, with the rights that it has there.
pub struct Server {
    command: Box<dyn Fn() -> Command>,
    log: PathBuf,
    process: Option<Background>,
}

impl Server {
    pub fn new(w: &World) -> Self {
        let (home, kubeconfig) = (scratch("history"), w.kubeconfig_of(MUSTER_NAMESPACE, "muster-history"));
        let log = home.join("server.log");
        let command = move || {
            let (mut server, address) = (command(MUSTER), format!("127.0.0.1:{}", free_port()));
            server
                .env("KUBECONFIG", &kubeconfig)
                .args(["history-server", "--database"])
                .arg(home.join("history.db"));
            server.args(["--bind-address", &address, "--url", &format!("https://{address}")]);
            server
        };
        Self { command: Box::new(command), log, process: None }
    }

    pub fn start(&mut self) {
        self.process = Some(Background::start((self.command)(), &self.log));
    }
}

fn spooled(w: &World) -> usize {
    let secrets = w.in_namespace(MUSTER_NAMESPACE).list("Secret");
    secrets.iter().filter(|secret| secret.name().starts_with("muster-history-spool-")).count()
}

/// `w` has one node of 8 GPUs, and its database is away. `come_back` ends that.
fn loses_nothing_in_an_outage(w: &World, team: &Team, come_back: impl FnOnce()) {
    let first = team.start(job("during", 1, 8));
    team.submit(job("next", 1, 8));
    team.submit(job("never", 1, 8));
    team.exit(&first[0], 3);
    team.reruns("during", &first);
    team.finish("during");
    team.runs("next", 1);
    w.controller().kill();
    ["never", "during", "next"].into_iter().for_each(|name| team.delete("AppWrapper", name));
    w.controller().start();
    until("nothing of the jobs is left", || team.list("Workload").is_empty());
    assert!(spooled(w) > 0);
    assert_contains(w.muster(&["history", "-n", &team.name]).failure(), &["the history cannot be read"]);
    assert_contains(w.muster(&["check"]).stdout, &["The history is kept in Secrets for now"]);

    w.controller().kill();
    w.controller().start();
    come_back();
    assert_eq!(outcomes(&recorded(w, team, "during", "Succeeded")), ["Failed", "Succeeded"]);
    assert_eq!(outcomes(&recorded(w, team, "next", "Cancelled")), ["Cancelled"]);
    assert_eq!(outcomes(&recorded(w, team, "never", "Cancelled")), [""; 0]);
    until("the spool is drained", || spooled(w) == 0);
    let usage: Value =
        w.muster(&["usage", "--by", "queue,day", "--since", "2d", "-o", "json"]).ok().parse().unwrap();
    let sum = |all: &[Value], field| all.iter().map(|it| it.number(field)).sum::<i64>();
    let jobs = history(w, team);
    assert_eq!(sum(usage.items(""), "/gpuSeconds"), sum(&jobs, "/gpuSeconds"));
    assert_eq!(
        sum(usage.items(""), "/attempts"),
        jobs.iter().map(|job| outcomes(job).len() as i64).sum::<i64>()
    );
    assert_eq!(w.forbidden_writes(""), [""; 0]);
}

#[test]
fn the_default_install_keeps_every_attempt_and_shows_it_to_those_who_may_see_it() {
    let w = World::private(&[]);
    let [node] = w.nodes([8]);
    let (team, mut server) = (w.team_with("a", 8, preempting), Server::new(&w));
    loses_nothing_in_an_outage(&w, &team, || server.start());

    let ada = member(&team, "=ada");
    let program = json!({"image": "trainer:7", "command": ["python", "train it.py"]});
    ada.create(batch_job("low", 2, 4).queued().containers(program).annotate(USER, "eve"));
    team.runs("low", 2);
    assert_eq!(recorded(&w, &team, "low", "Running")["user"], "=ada");
    // It comes back with another address, certificate and token.
    server.process = None;
    server.start();
    team.start(job("urgent", 1, 8).priority("high"));
    team.finish("urgent");
    team.runs("low", 2);
    w.muster(&["cancel", "-n", &team.name, "low"]).ok();
    let low = recorded(&w, &team, "low", "Cancelled");
    assert_eq!(outcomes(&low), ["Preempted", "Cancelled"]);
    let facts =
        ["/kind", "/image", "/command", "/attempts/0/flavor", "/attempts/0/nodes/0"].map(|it| low.text(it));
    assert_eq!(facts, ["Job", "trainer:7", "python 'train it.py'", &w.name, &node]);

    let by = |user: &str, words: &[&str]| w.muster(&[words, &["-n", &team.name, "--as", user]].concat());
    until("the job is gone", || !team.exists("Job", "low") && team.list("Workload").len() == 1);
    assert_contains(
        by("=ada", &["describe", "low"]).ok(),
        &["Cancelled", "=ada", "trainer:7", "preempted by urgent"],
    );
    assert_contains(
        by("=ada", &["usage", "--by", "user", "-o", "csv"]).ok(),
        &["user,gpu_hours,", "\n'=ada,"],
    );
    assert_contains(by("=ada", &["history", "-A"]).stderr, &["not allowed to read all namespaces"]);
    assert_contains(
        by("stranger", &["history"]).failure(),
        &["not allowed to read the history of namespace"],
    );
    assert_contains(by("stranger", &["usage"]).failure(), &["not allowed"]);
    let other = w.team("b", 8);
    member(&other, "bob");
    let sly = format!(
        "/apis/visibility.kueue.x-k8s.io/v1beta2/namespaces/{}/history?namespace={}",
        other.name, team.name
    );
    assert_eq!(other.as_user("bob").send("GET", &sly, &Value::Null).object()["items"], json!([]));

    assert_contains(by("=ada", &["history", "--state", "preempted"]).ok(), &["low"]);
    let trace = w.file("history.csv", by("=ada", &["history", "-o", "csv"]).ok());
    let replay =
        w.muster(&["simulate", "--trace", &trace, "--nodes", "1", "--gpus-per-node", "8", "-o", "json"]);
    assert_contains(&replay.stderr, &["left out 1 job that never started"]);
    assert_eq!(replay.ok().parse::<Value>().unwrap()["jobs"], 4);

    team.create(job("sweep", 1, 4).annotate("muster.dev/array", "0-1"));
    ["sweep-0", "sweep-1"].into_iter().for_each(|member| drop(recorded(&w, &team, member, "Running")));
    team.delete("AppWrapper", "sweep");
    until("the array is gone", || team.list("Workload").len() == 1);
    assert_contains(by("=ada", &["describe", "sweep"]).ok(), &["sweep-0", "sweep-1", "Cancelled"]);

    // Its pods go first, which is no failure of the job's.
    team.start(job("last", 1, 8));
    w.delete("Namespace", &team.name);
    assert_eq!(outcomes(&recorded(&w, &team, "last", "Cancelled")), ["Held"]);
}

/// PostgreSQL will not run as root.
fn postgres(program: &str, home: &std::path::Path) -> Command {
    let nobody = home.metadata().unwrap().uid() == 0;
    let mut command = command(if nobody { "unshare" } else { "env" });
    command.args(["--user", "--map-user=65534", "--map-group=65534"].iter().filter(|_| nobody));
    command.arg(tools::conda("postgresql", &["postgresql"]).join(program)).arg("-D").arg(home.join("data"));
    command
}

#[test]
#[ignore = "installs PostgreSQL"]
fn postgresql_keeps_the_history_over_tls_and_through_an_outage() {
    let (home, port) = (scratch("postgres"), free_port());
    std::fs::write(home.join("password"), "p@ss").unwrap();
    let flags = ["--username=muster", "--auth=scram-sha-256", "--no-sync", "--encoding=UTF8", "--pwfile"];
    run(postgres("initdb", &home).args(flags).arg(home.join("password")), "").ok();
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    std::fs::write(home.join("data/server.crt"), identity.cert.pem()).unwrap();
    std::fs::write(home.join("data/server.key"), identity.signing_key.serialize_pem()).unwrap();
    run(command("chmod").arg("600").arg(home.join("data/server.key")), "").ok();
    let start = || {
        let mut server = postgres("postgres", &home);
        server.args(["-l", "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]);
        Background::start(server, &home.join("log"))
    };
    let mut server = start();
    server.prints("ready to accept connections");

    let trust = format!("sslmode=verify-full&sslrootcert={}", home.join("data/server.crt").display());
    let w = World::private(&[&format!(
        "--history-url=postgres://muster:p%40ss@localhost:{port}/postgres?{trust}"
    )]);
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("before", 2, 4));
    team.finish("before");
    recorded(&w, &team, "before", "Succeeded");
    team.delete("AppWrapper", "before");
    assert!(!w.controller().log().contains("database is away"), "{}", w.controller().log());

    server.end(Signal::QUIT);
    loses_nothing_in_an_outage(&w, &team, || server = start());
    let names = |flags: &[&str]| {
        let csv = w.muster(&[&["history", "-A", "-o", "csv", "--no-headers"], flags].concat()).ok();
        csv.lines().count()
    };
    assert_eq!([names(&[]), names(&["--limit=3", "--since=1h"]), names(&["-q", &team.name])], [4, 3, 3]);
    assert!(!w.controller().log().contains("p%40ss"));
}

#[test]
fn the_submitter_cannot_be_forged_and_passes_to_what_controllers_make() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let (ada, eve) = (member(&team, "ada"), member(&team, "eve"));
    let user = |object: &Value| object["metadata"]["annotations"][USER].clone();

    let forged = json!({"metadata": {"annotations": {USER: "eve"}}});
    let server = ada.create(replicated("Deployment", "server", 1, 1).queued().templates(forged.clone()));
    let cron = json!({"schedule": "* * * * *", "jobTemplate": batch_job("ignored", 1, 1).queued().with(forged.clone())});
    let cron = custom("batch/v1", "CronJob", "nightly", cron);
    let cron = cron.with(
        json!({"spec": {"jobTemplate": {"apiVersion": null, "kind": null, "metadata": {"name": null}}}}),
    );
    let owl = team.as_user("owl").with_header("Impersonate-Group", "system:masters");
    owl.create(cron.with(forged.clone()));
    let pod = until("the Deployment has a pod", || {
        team.list("Pod").into_iter().find(|it| it.name().starts_with("server"))
    });
    assert_eq!(user(&pod), "ada");
    assert_eq!(
        user(&until("the pod has a Workload", || Some(team.workload(pod.name())).filter(|it| !it.is_null()))),
        "ada"
    );
    assert_eq!(user(&eve.patch("Deployment", "server", forged.clone())), "ada");

    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "server", "uid": server.uid(), "controller": true});
    let adopted = batch_job("adopted", 1, 1).queued().with(json!({"metadata": {"ownerReferences": [owner]}}));
    assert_eq!(user(&eve.create(adopted.annotate(USER, "ada"))), "eve");

    eve.create(batch_job("late", 1, 1).annotate(USER, "ada").with(json!({"spec": {"suspend": true}})));
    let queue = json!({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "default-queue"}}});
    assert_eq!(user(&eve.patch("Job", "late", queue)), "eve");

    let made = until("the CronJob has made a Job", || {
        team.list("Job").into_iter().find(|it| it.name().starts_with("nightly"))
    });
    assert_eq!(user(&made), "owl");
    team.patch("batch/v1/CronJob", "nightly", json!({"spec": {"suspend": true}}));
}
