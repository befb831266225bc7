//! The sandbox itself: its processes and its stand-in kubelet.

use std::fs;
use std::path::Path;

use crate::harness::*;

fn ends(team: &Team, name: &str) -> Value {
    until(&format!("{name} has ended"), || {
        Some(team.get("Pod", name)).filter(|pod| ["Succeeded", "Failed"].contains(&pod.phase()))
    })
}

fn exit_code(pod: &Value) -> i64 {
    pod.number("/status/containerStatuses/0/state/terminated/exitCode")
}

#[test]
fn the_control_plane_is_of_the_release_that_was_asked_for() {
    let asked = std::env::var("MUSTER_KUBERNETES").unwrap_or_else(|_| "1.34".into());
    let version = World::new().send("GET", "/version", &Value::Null).object();
    assert_contains(version.text("/gitVersion"), &[&format!("v{asked}.")]);
}

#[test]
fn simulated_pods_follow_their_annotations_and_orders() {
    let w = World::new();
    w.nodes([8]);
    let team = w.namespace("a");
    team.create(
        pod("brief", 0).simulate("run-time", "1s").simulate("exit-code", "7").simulate("log-every", "300ms"),
    );
    team.create(pod("stubborn", 0).pod_specs(json!({"restartPolicy": "OnFailure"})));

    let brief = ends(&team, "brief");
    assert_eq!((brief.phase(), exit_code(&brief)), ("Failed", 7));
    assert_contains(team.logs("brief"), &["step ", "exiting with code 7"]);

    let stubborn = team.gains("Pod", "stubborn", "Ready");
    team.order(&stubborn, "log last words");
    team.order(&stubborn, "exit 137 OOMKilled");
    let status = until("a restart", || {
        Some(team.get("Pod", "stubborn")["status"]["containerStatuses"][0].clone())
            .filter(|s| s["restartCount"] == 1)
    });
    assert_eq!(status.text("/lastState/terminated/reason"), "OOMKilled");
    assert_eq!(
        w.kubectl(&["logs", "-n", &team.name, "stubborn", "--previous", "--tail=1"]).ok(),
        "last words\n"
    );
    team.exit(&stubborn, 0);
    assert_eq!(ends(&team, "stubborn").phase(), "Succeeded");
}

#[test]
fn pods_can_be_held_pending_and_terminating() {
    let w = World::new();
    w.nodes([8]);
    let team = w.namespace("a");
    w.hold_pending(true);
    w.hold_terminating(true);
    team.create(pod("slow", 1));
    team.gains("Pod", "slow", "PodScheduled");
    keeps("it is pending", || team.get("Pod", "slow").phase() == "Pending");
    w.hold_pending(false);
    team.gains("Pod", "slow", "Ready");
    team.delete("Pod", "slow");
    keeps("it runs on", || team.get("Pod", "slow").phase() == "Running");
    w.hold_terminating(false);
    until("it is gone", || !team.exists("Pod", "slow"));
}

#[test]
fn pods_survive_a_lost_network_but_not_lost_power() {
    let w = World::new();
    let [node] = w.nodes([8]);
    let team = w.namespace("a");
    team.create(pod("work", 1));
    team.gains("Pod", "work", "Ready");
    let is_tainted = || !w.get("Node", &node).items("/spec/taints").is_empty();

    w.isolate_node(&node);
    until("the node is unreachable", is_tainted);
    assert_eq!(w.get("Node", &node).condition("Ready")["status"], "Unknown");
    w.revive_node(&node);
    until("the node is back", || !is_tainted() && w.get("Node", &node).holds("Ready"));

    w.lose_node(&node);
    until("the node is unreachable", is_tainted);
    keeps("nothing is heard of the pod", || team.get("Pod", "work").phase() == "Running");
    w.revive_node(&node);
    assert_eq!(exit_code(&ends(&team, "work")), 137);
}

/// The live processes below `ancestor`.
fn descendants(ancestor: u32) -> Vec<u32> {
    let ids =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let children: Vec<u32> = ids.filter(|&id| parent_if_alive(id) == Some(ancestor)).collect();
    children.iter().flat_map(|&child| descendants(child)).chain(children.clone()).collect()
}

fn parent_if_alive(id: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    fields.next()?.parse().ok()
}

/// A sandbox as a user starts it, and a client for its `default` namespace.
fn whole_sandbox(flags: &[&str]) -> (Background, Api) {
    let home = scratch("whole");
    let mut sandbox = command(MUSTER);
    sandbox.args(["sandbox", "--dir"]).arg(home.join("sandbox")).args(flags);
    let mut sandbox = Background::start(sandbox, &home.join("sandbox.log"));
    sandbox.prints("The sandbox is ready");
    (sandbox, Api::connect(&home.join("sandbox/kubeconfig")).in_namespace("default"))
}

fn assert_killing_leaves_nothing(mut sandbox: Background, at_least: usize) {
    let processes = descendants(sandbox.id());
    assert!(processes.len() >= at_least, "{processes:?}");
    sandbox.end(Signal::KILL);
    until("every process has ended", || processes.iter().all(|&id| parent_if_alive(id).is_none()));
}

#[test]
fn the_sandbox_runs_a_job_as_it_comes_and_leaves_no_process_when_killed() {
    let _permit = Permit::wait();
    let (sandbox, api) = whole_sandbox(&["--nodes=3", "--gpus-per-node=4", "--run-time=1s"]);
    let racks: Vec<_> = api
        .list("Node")
        .iter()
        .map(|node| node["metadata"]["labels"]["topology.kubernetes.io/rack"].clone())
        .collect();
    assert_eq!(racks, ["rack-1", "rack-1", "rack-2"]);
    api.create(job("first", 3, 4).priority("high"));
    until("the job has succeeded", || api.get("AppWrapper", "first").phase() == "Succeeded");
    let dashboard =
        sandbox.output().lines().find_map(|line| Some(line.strip_prefix("Dashboard: ")?.to_owned())).unwrap();
    until("the dashboard shows the queue", || {
        http_get(&dashboard).is_some_and(|page| page.contains("default"))
    });
    assert_killing_leaves_nothing(sandbox, 5);
}

#[test]
fn the_demo_tells_its_story_from_any_folder() {
    let _permit = Permit::wait();
    let story = run(command(MUSTER).arg("demo").current_dir(scratch("demo")), "").ok();
    assert_contains(story, &["kueue_pending_workloads", "Resetting", "1 retry", "All 4 jobs succeeded"]);
}

#[test]
fn a_bad_flag_or_assets_folder_is_named() {
    let muster = |flag| {
        run(command(MUSTER).args(["sandbox", flag]).env("KUBEBUILDER_ASSETS", "/no/such/folder"), "")
            .failure()
    };
    assert_contains(muster("--run-time=soon"), &["--run-time", "90s"]);
    assert_contains(
        muster(&format!("--dir={}", scratch("assets").display())),
        &["KUBEBUILDER_ASSETS", "/no/such/folder"],
    );
}

fn shell(script: &str) -> Value {
    json!({"command": ["sh", "-c"], "args": [script]})
}

#[test]
#[ignore = "needs user namespaces"]
fn exec_gives_a_command_its_environment_volumes_and_signals() {
    let w = World::custom(|sandbox| _ = sandbox.arg("--exec"));
    let [node] = w.nodes([8]);
    let team = w.namespace("a");
    team.create(json!({"kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"rate": "0.1"}}));
    team.create(json!({"kind": "Secret", "metadata": {"name": "login"}, "stringData": {"word": "sesame"}}));
    let claim = json!({"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}});
    team.create(object("PersistentVolumeClaim", "results", claim));
    let volumes = json!([
        {"name": "settings", "configMap": {"name": "settings"}},
        {"name": "scratch", "emptyDir": {}},
        {"name": "results", "persistentVolumeClaim": {"claimName": "results"}},
    ]);
    let mounts = json!({"volumeMounts": [
        {"name": "settings", "mountPath": "/etc/trainer/settings"},
        {"name": "scratch", "mountPath": "/scratch"},
        {"name": "results", "mountPath": "/scratch/results"},
    ]});
    let variables = json!({"env": [
        {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "CPU", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}}},
        {"name": "WORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "word"}}},
        {"name": "BOTH", "value": "$(WORD)@$(NODE)"},
    ], "resources": {"limits": {"cpu": "1.5"}}});
    let init = container("prepare", 0).with(shell("echo prepared > /scratch/note")).with(mounts.clone());
    let script = "echo $(BOTH) $CPU `uname -n` `cat /etc/trainer/settings/rate` `cat /scratch/note`
        touch /etc/trainer/settings/new 2>/dev/null || echo read-only >&2
        echo saved > /scratch/results/model; exit 3";
    let spec = json!({"volumes": volumes, "initContainers": [init]});
    team.create(pod("work", 0).pod_specs(spec).containers(shell(script).with(mounts).with(variables)));
    assert_eq!(exit_code(&ends(&team, "work")), 3, "{}", team.logs("work"));
    let logs = w.kubectl(&["logs", "-n", &team.name, "work", "-c", "main"]).ok();
    assert_eq!(logs, format!("sesame@{node} 1500 work 0.1 prepared\nread-only\n"));
    assert_eq!(
        fs::read_to_string(w.folder.join("claims").join(&team.name).join("results/model")).unwrap(),
        "saved\n"
    );
    assert!(!Path::new("/etc/trainer").exists());

    team.create(pod("missing", 0).containers(json!({"command": ["no-such-program"]})));
    assert_eq!(exit_code(&ends(&team, "missing")), 128);
    assert_contains(team.logs("missing"), &["no-such-program"]);

    for (name, trap, code) in [("polite", "exit 5", 5), ("deaf", "", 137)] {
        let script = format!("trap '{trap}' TERM; echo up; while true; do sleep 0.1; done");
        let kept = json!({"metadata": {"finalizers": ["example.com/keep"]}, "spec": {"terminationGracePeriodSeconds": 4}});
        team.create(pod(name, 0).containers(shell(&script)).with(kept));
        until("it has set its trap", || team.logs(name) == "up\n");
        team.delete("Pod", name);
        assert_eq!(exit_code(&ends(&team, name)), code);
    }
}

#[test]
#[ignore = "needs user namespaces"]
fn exec_leaves_no_process_when_killed_even_one_in_a_session_of_its_own() {
    let _permit = Permit::wait();
    let (sandbox, api) = whole_sandbox(&["--exec", "--no-controller"]);
    api.create(pod("work", 1).containers(shell("setsid sleep 1000 & echo up; sleep 1000")));
    until("it runs", || api.logs("work") == "up\n");
    assert_killing_leaves_nothing(sandbox, 9);
}
