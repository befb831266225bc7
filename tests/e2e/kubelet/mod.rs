//! Real containers on a real kubelet: PyTorch, whose ranks find each other through cluster DNS, and muster itself.

mod image;
mod node;

use std::path::Path;

use node::{IMAGE, Node};

use crate::harness::*;
use crate::inside::{Terminal, User};
use crate::training::{ALL_REDUCE, LAUNCH, succeeds};

/// Set, to a folder for the node's files, in the run of the test that is under isolate.sh.
const INSIDE: &str = "MUSTER_TEST_NODE";

#[test]
#[ignore = "needs root, Debian and cgroup v1; installs PyTorch, a kubelet and containerd"]
fn a_gloo_job_loses_a_rank_and_then_all_reduces_on_a_real_kubelet() {
    isolated(train);
}

/// Runs the current test again under isolate.sh, where it calls `test` with a folder for the node's files.
fn isolated(test: fn(&Path)) {
    if let Some(folder) = std::env::var_os(INSIDE) {
        return test(folder.as_ref());
    }
    let (kubernetes, runtime, _) = (node::kubernetes(), node::runtime(), tools::pytorch());
    let path = ["usr/bin", "usr/sbin", "bin"].map(|bin| runtime.join(bin).display().to_string()).join(":");
    let (_permit, folder) = (Permit::wait(), scratch("node"));
    let mut again = command(repository("tests/e2e/kubelet/isolate.sh"));
    again.arg(&folder).arg(std::env::current_exe().unwrap());
    again.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
    again
        .env(INSIDE, &folder)
        .env("KUBEBUILDER_ASSETS", kubernetes)
        .env("PATH", tools::path_with(path.as_ref()));
    assert_contains(run(&mut again, "").ok(), &["1 passed"]);
}

fn train(folder: &Path) {
    let w = World::custom(|sandbox| _ = sandbox.arg("--no-kubelet"));
    w.add_controller(&["--pytorch-init-container-image", IMAGE]);
    let _node = Node::start(&w, folder, 6);
    let team = w.team("a", 6);

    let pytorch = tools::pytorch().parent().unwrap().to_owned();
    let script =
        format!("if [ $MUSTER_ATTEMPT$RANK = 12 ]; then echo out of luck; exit 3; fi; exec {LAUNCH}");
    let container = json!({
        "image": IMAGE,
        "command": ["sh", "-c", script],
        "env": [{"name": "PROGRAM", "value": ALL_REDUCE}, {"name": "SCALE", "value": "1"}],
        "volumeMounts": [{"name": "pytorch", "mountPath": pytorch, "readOnly": true}],
    });
    let pod = json!({"terminationGracePeriodSeconds": 2, "volumes": [{"name": "pytorch", "hostPath": {"path": pytorch}}]});
    team.create(job("job", 3, 2).containers(container).pod_specs(pod).policy("retryLimit", "1"));

    let attempt = succeeds(&team, "job")["status"]["attempts"][0].take();
    assert_eq!((attempt.text("/pod"), attempt.number("/exitCode")), ("job-worker-1", 3));
    let kept = ["--namespace", &team.name, "get", "secret", "job-muster-logs"];
    let decode = r#"--template={{index .data "attempt-1.log" | base64decode}}"#;
    assert_eq!(w.kubectl(&[&kept[..], &[decode]].concat()).ok(), "out of luck\n");
    for pod in ["job-master-0", "job-worker-0", "job-worker-1"] {
        assert_contains(team.logs(pod), &["the sum is 6."]);
    }
    team.delete("AppWrapper", "job");
    until("nothing is left", || ["Pod", "Service", "Workload"].iter().all(|kind| team.list(kind).is_empty()));
}

#[test]
#[ignore = "needs root, Debian and cgroup v1; installs PyTorch, a kubelet and containerd"]
fn a_researcher_enters_a_real_container() {
    isolated(enter);
}

fn enter(folder: &Path) {
    let w = World::custom(|sandbox| _ = sandbox.arg("--no-kubelet"));
    w.add_controller(&[]);
    let _node = Node::start(&w, folder, 1);
    let team = w.team("a", 1);
    let ada = User::of(&w, &team);
    let flags = ["shell", "--name=desk", "--gpus=1", "--cpus=100m", "--memory=64Mi", "--image", IMAGE];
    let mut shell = Terminal::start(ada.command(&flags));
    until("the terminal is raw", || shell.is_raw());
    shell.press("echo $((6 * 7))x >/tmp/index.html; busybox httpd -p 6006 -h /tmp; echo $((6 * 7))y\r");
    shell.shows("42y");
    shell.press("busybox stty size\r");
    shell.shows("31 97");

    let output = run(&mut ada.command(&["exec", "desk", "--", "sh", "-c", "grep b; exit 7"]), "a\nb\n");
    assert_eq!((output.code, &*output.stdout), (Some(7), "b\n"), "{output:?}");
    let port = free_port();
    let mut tunnel = ada.in_background(&["port-forward", "desk", &format!("{port}:6006")]);
    tunnel.prints("Forwarding");
    assert_eq!(
        http_get(&format!("http://127.0.0.1:{port}/")).as_deref(),
        Some("42x\n"),
        "{}",
        tunnel.output()
    );

    shell.press("exit 3\r");
    assert_eq!(shell.exit_code(), Some(3));
    until("nothing is left", || ["AppWrapper", "Pod"].iter().all(|kind| team.list(kind).is_empty()));
}
