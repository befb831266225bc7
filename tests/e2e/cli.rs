//! The command line, mostly as a researcher who can read nothing outside one namespace.

use std::path::Path;
use std::process::Command;

use crate::harness::*;

const IMAGE: &str = "--image=trainer:1";

/// A user with the rights that MLBatch gives its researchers, as far as muster uses them.
pub struct Researcher<'a> {
    world: &'a World,
    kubeconfig: String,
}

impl<'a> Researcher<'a> {
    pub fn of(world: &'a World, team: &Team) -> Self {
        let read = ["get", "list", "watch"];
        let write = ["get", "list", "watch", "create", "patch", "delete"];
        let rules = json!([
            {"apiGroups": [""], "resources": ["pods", "events"], "verbs": read},
            {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]},
            {"apiGroups": [""], "resources": ["secrets", "configmaps"], "verbs": write},
            {"apiGroups": ["kueue.x-k8s.io"], "resources": ["*"], "verbs": read},
            {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["get", "list", "watch", "delete"]},
            {"apiGroups": ["kubeflow.org"], "resources": ["pytorchjobs"], "verbs": write},
            {"apiGroups": ["workload.codeflare.dev"], "resources": ["appwrappers"], "verbs": write},
        ]);
        team.create(object("Role", "researcher", Value::Null).with(json!({"rules": rules})));
        team.create(object("RoleBinding", "researcher", Value::Null).with(json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "researcher"},
            "subjects": [{"kind": "ServiceAccount", "name": "ada", "namespace": team.name}],
        })));
        let researcher = Self { world, kubeconfig: world.kubeconfig_of(&team.name, "ada") };
        until("the role is in force", || researcher.muster(&["list"]).stderr.starts_with("No jobs"));
        researcher
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.world.command(MUSTER);
        command.env("KUBECONFIG", &self.kubeconfig).args(arguments);
        command
    }

    pub fn muster(&self, arguments: &[&str]) -> Output {
        run(&mut self.command(arguments), "")
    }

    fn in_background(&self, arguments: &[&str]) -> Background {
        Background::start(self.command(arguments), &scratch("cli").join("output"))
    }

    /// Waits until a command's output has all of `parts`, and returns it.
    #[track_caller]
    pub fn sees(&self, arguments: &[&str], parts: &[&str]) -> String {
        until(&format!("{arguments:?} prints {parts:?}"), || {
            Some(squeezed(&self.muster(arguments).ok()))
                .filter(|text| parts.iter().all(|part| text.contains(part)))
        })
    }
}

/// With single spaces between columns.
pub fn squeezed(text: &str) -> String {
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect()
}

#[test]
fn a_researcher_submits_asks_why_holds_releases_and_cancels() {
    let w = World::new();
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    let ada = Researcher::of(&w, &team);
    let submit = |name| {
        ada.muster(&["submit", "--name", name, "--pods=2", "--gpus=8", "--time=2h", IMAGE, "--", "fit.py"])
    };
    assert_eq!(submit("first").ok(), "appwrapper/first submitted\n");
    team.runs("first", 2);
    assert_contains(submit("first").failure(), &["already exists", "--name"]);
    submit("second").ok();
    ada.sees(&["list"], &["first Running default-queue - 16 0", "second Waiting default-queue ≥1 16 0"]);
    ada.sees(
        &["why", "second"],
        &["quota is in use", "What would help:", "Position: not known", "first (16 GPUs)"],
    );
    ada.sees(&["describe", "first"], &["Time limit: 2h", "Admitted to", "first-worker-0 Running"]);

    let mut watch = ada.in_background(&["list", "--watch"]);
    watch.prints("second");
    ada.muster(&["hold", "first"]).ok();
    team.runs("second", 2);
    watch.prints("Held");
    ada.sees(&["why", "first"], &["first is held", "muster release first -n "]);
    ada.muster(&["release", "aw/first"]).ok();
    ada.sees(&["list", "--state=waiting"], &["first Waiting default-queue ≥1"]);

    assert_contains(ada.muster(&["cancel", "absent", "second"]).failure(), &["absent not found"]);
    team.runs("first", 2);
    watch.prints("Gone");
}

#[test]
fn a_researcher_sees_nothing_of_another_team_and_an_admin_sees_all() {
    let w = World::new();
    w.nodes([8, 8]);
    let cohort = w.named("org");
    let in_cohort = |queue: Value| queue.with(json!({"spec": {"cohortName": cohort}}));
    let (ours, theirs) = (w.team_with("ours", 8, in_cohort), w.team_with("theirs", 8, in_cohort));
    let ada = Researcher::of(&w, &ours);
    theirs.start(job("classified", 2, 8));
    ours.submit(job("mine", 1, 8));
    let seen = [
        ada.sees(&["list", "-A", "-owide"], &["mine Waiting"]),
        ada.sees(&["why", "mine"], &["In the way:", "behind 0 jobs of namespace"]),
        ada.sees(&["describe", "mine", "-oyaml"], &["state: Waiting"]),
        ada.sees(&["queues"], &["default-queue LocalQueue 0 1"]),
    ];
    for text in seen {
        assert!(!text.contains("classified") && !text.contains(&theirs.name), "{text}");
    }
    for command in ["why", "logs", "cancel", "hold"] {
        assert_contains(ada.muster(&["-n", &theirs.name, command, "classified"]).failure(), &["forbidden"]);
    }
    assert_contains(ada.muster(&["check"]).failure(), &["administrator's rights"]);

    let borrower = format!("└─ {} ClusterQueue 1 0 {GPU} 16 8 8 ██████████▓▓▓▓▓▓▓▓▓▓", theirs.name);
    let tree = until("the tree shows the borrower", || {
        Some(squeezed(&w.muster(&["queues"]).ok())).filter(|tree| tree.contains(&borrower))
    });
    assert_contains(tree, &[&format!("{cohort} Cohort 1 1 {GPU} 16 16 -")]);
    assert_contains(w.muster(&["why", "-n", &theirs.name, "classified"]).ok(), &["on borrowed quota"]);
}

#[test]
fn why_tells_fragmentation_from_a_held_queue_and_from_never() {
    let w = World::new();
    w.nodes([8, 4, 4]);
    let team = w.team("a", 32);
    let ada = Researcher::of(&w, &team);
    team.start(job("small", 1, 1));
    w.nodes([8]);
    team.start(job("medium", 1, 5));
    team.submit(job("split", 2, 8));
    team.submit(job("giant", 1, 16));
    ada.sees(&["why", "split"], &["fragmentation", "Earliest start: not known"]);
    ada.sees(&["why", "giant"], &["can never start"]);
    w.patch("ClusterQueue", &team.name, json!({"spec": {"stopPolicy": "Hold"}}));
    ada.sees(&["why", "split"], &["its queue is held"]);
}

#[test]
fn a_dry_run_says_whether_a_job_could_ever_fit_and_creates_nothing() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let ada = Researcher::of(&w, &team);
    team.start(job("busy", 2, 8));
    let dry_run = |flag: &str| {
        until("the controller answers", || {
            let output = ada.muster(&["submit", "--dry-run", "--gpus=8", flag, IMAGE, "--", "fit.py"]);
            Some(output).filter(|output| !output.stdout.contains("not known"))
        })
    };
    assert_contains(dry_run("--pods=2").ok(), &["could fit"]);
    assert_contains(dry_run("--pods=3").failure(), &["can never start", GPU]);
    assert_contains(dry_run("--queue=absent").failure(), &["absent", "default-queue"]);
    assert_eq!(team.list("AppWrapper").len(), 1);
}

#[test]
fn wait_follows_the_logs_through_a_retry_and_exits_as_the_job_did() {
    let w = World::new();
    w.nodes([8, 8]);
    let team = w.team("a", 16);
    let ada = Researcher::of(&w, &team);
    let quick = "--set=failureGracePeriodDuration=0s,retryPausePeriodDuration=0s";
    let mut wait = ada.in_background(&[
        "submit",
        "--wait",
        "--name=fit",
        "--pods=2",
        "--retries=1",
        quick,
        IMAGE,
        "--",
        "fit.py",
    ]);
    let first = team.runs("fit", 2);
    team.order(&first[1], "log \u{1b}[2Jloss is nan");
    wait.prints("[worker-0] loss is nan");
    team.exit(&first[1], 3);
    let second = team.reruns("fit", &first);
    team.order(&second[0], "log resumed");
    wait.prints("[master-0] resumed");

    ada.sees(&["logs", "fit"], &["[worker-0, attempt 1] loss is nan", "[master-0] resumed"]);
    assert!(!ada.muster(&["logs", "fit", "--rank=1"]).ok().contains("resumed"));
    assert!(!ada.muster(&["logs", "fit", "--previous"]).ok().contains("resumed"));
    ada.sees(&["describe", "fit"], &["Attempt 1 ended", &format!("job fit-worker-0 {} 3", first[1].node())]);

    team.exit(&second[0], 42);
    assert_eq!(until("it ends", || wait.exit_status()).code(), Some(42), "{}", wait.output());
    assert!(!wait.output().contains('\u{1b}'));
}

#[test]
fn wait_ends_when_the_job_succeeds_runs_out_of_time_or_is_cancelled() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let ada = Researcher::of(&w, &team);
    let wait = |name, time| {
        ada.in_background(&["submit", "-w", "--name", name, "--time", time, IMAGE, "--", "fit.py"])
    };
    let mut waits = [(wait("good", "1h"), 0), (wait("slow", "1s"), 1), (wait("dropped", "1h"), 1)];
    team.runs("good", 1);
    team.finish("good");
    waits[2].0.prints("is running");
    ada.muster(&["cancel", "dropped"]).ok();
    for (wait, code) in &mut waits {
        assert_eq!(until("it ends", || wait.exit_status()).code(), Some(*code), "{}", wait.output());
    }
    ada.sees(&["why", "slow"], &["slow was stopped because it reached its time limit"]);
}

#[test]
fn unwrapped_jobs_are_listed_and_steered_too() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let ada = Researcher::of(&w, &team);
    team.start(pytorch("twin", 2, 4).queued());
    team.create(batch_job("twin", 1, 2).queued());
    team.create(batch_job("unqueued", 1, 0));
    let list = ada.sees(
        &["list"],
        &["pytorchjob/twin Running default-queue - 8", "\njob/twin Waiting default-queue ≥1 2"],
    );
    assert!(!list.contains("unqueued"));
    assert_contains(ada.muster(&["why", "twin"]).failure(), &["pytorchjob/twin", "job/twin"]);

    ada.muster(&["hold", "pytorchjob/twin"]).ok();
    ada.sees(&["list"], &["pytorchjob/twin Held", "\njob/twin Running"]);
    ada.muster(&["cancel", "job/twin"]).ok();
    until("its pods go too", || team.pods("twin").is_empty());
}

#[test]
fn check_finds_mistakes_in_a_cluster_and_in_its_dump() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 16);
    team.create(object("LocalQueue", "stray", json!({"clusterQueue": "absent"})));
    team.submit(job("giant", 1, 16));
    let dump = w.kubectl(&["get", "nodes,namespaces,rf,cq,lq,aw", "-A", "-oyaml"]).ok();
    for arguments in [&["check"][..], &["check", "-f", &w.file("dump.yaml", dump)]] {
        let output = w.muster(arguments);
        assert_eq!(output.code, Some(1));
        let (stray, giant) =
            (format!("{}/stray is dangling", team.name), format!("{}/giant can never start", team.name));
        assert_contains(
            squeezed(&output.stdout),
            &["adds up to 16, above its nodes' capacity of 8", &stray, &giant],
        );
    }
}

#[test]
fn it_works_as_a_kubectl_plugin() {
    let w = World::new();
    let team = w.team("a", 8);
    team.submit(job("fit", 1, 8));
    let folder = scratch("plugin");
    std::os::unix::fs::symlink(MUSTER, folder.join("kubectl-muster")).unwrap();
    let kubectl = |arguments: &[&str]| {
        let mut kubectl = w.command(w.folder.join("bin/kubectl"));
        run(kubectl.env("PATH", tools::path_with(&folder)).arg("muster").args(arguments), "").ok()
    };
    let list: Value = serde_json::from_str(&kubectl(&["-n", &team.name, "list", "-o", "json"])).unwrap();
    assert_eq!((list.text("/items/0/name"), list.number("/items/0/gpus")), ("fit", 8));
    assert_contains(kubectl(&["why", "--help"]), &["Usage: kubectl muster why"]);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = Command::new(MUSTER).args(["completions", "bash"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
#[ignore = "needs user namespaces"]
fn shipped_code_runs_in_every_pod_with_its_arguments_intact() {
    let w = World::exec(Path::new("/usr/bin"));
    w.nodes([8, 8]);
    let ada = Researcher::of(&w, &w.team("a", 16));
    // The tests' own folders are under target/, which git ignores.
    let code = tempfile::tempdir().unwrap();
    std::fs::write(code.path().join("greet.sh"), r#"echo "rank $RANK got $1 and $NOTE""#).unwrap();
    let folder = code.path().to_str().unwrap();
    let odd = "$(RANK) $$ 'x'; y";
    let note = format!("--env=NOTE={odd}");
    let output = ada.muster(&[
        "submit", "--wait", "--pods=2", "--code", folder, &note, IMAGE, "--", "sh", "greet.sh", odd,
    ]);
    let line = |pod, rank| format!("[{pod}] rank {rank} got {odd} and {odd}");
    assert_contains(output.ok(), &[&line("master-0", 0), &line("worker-0", 1)]);
}
