//! The settings that muster adds to the chart's, and its warnings.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;

use super::*;

const MASTER: &str = "/spec/components/0/template/spec/pytorchReplicaSpecs/Master/template";

fn request(more: &str) -> Request {
    Request {
        files: vec![parse(&format!("jobName: probe\ncontainerImage: i\n{more}")).unwrap()],
        ..Request::default()
    }
}

fn template(more: &str) -> Value {
    render(request(more)).unwrap().wrapper.pointer(MASTER).unwrap().clone()
}

#[test]
fn sizes_and_durations_are_stored_as_kubernetes_reads_them() {
    let settings = "totalMemoryPerPod: 8 GiB\ntimeLimit: 1-00:00:00\nhangTimeout: 2h30\nwarmupGracePeriodDuration: 30min";
    let metadata = &render(request(settings)).unwrap().wrapper["metadata"];
    assert_eq!(metadata["labels"][names::MAX_EXEC_TIME], "86400");
    let warmup = format!("{}warmupGracePeriodDuration", names::POLICY_PREFIX);
    assert_eq!(metadata["annotations"], json!({names::HANG_TIMEOUT: "2h30m", warmup: "30m"}));
    assert_eq!(template(settings)["spec"]["containers"][0]["resources"]["limits"]["memory"], "8Gi");
}

#[test]
fn a_gpu_type_and_a_topology_reach_the_pods() {
    let pod = template("numPods: 2\nnumGpusPerPod: 1\ngpuType: A100 80GB\ntopology: rack");
    assert_eq!(pod["metadata"]["labels"][names::GPU_TYPE], "A100-80GB");
    let expected = json!({"kueue.x-k8s.io/podset-required-topology": "rack", "kueue.x-k8s.io/podset-group-name": "ranks"});
    assert_eq!(pod["metadata"]["annotations"], expected);
    let pod = template("numGpusPerPod: 1\ngpuType: example.com/gpu=l4\npreferTopology: node");
    assert_eq!(pod["spec"]["nodeSelector"], json!({"example.com/gpu": "l4"}));
    assert_eq!(
        pod["metadata"]["annotations"],
        json!({"kueue.x-k8s.io/podset-preferred-topology": "kubernetes.io/hostname"})
    );
}

#[test]
fn a_key_is_suggested_only_if_it_is_near() {
    let hint = |key: &str| {
        let refusal = render(request(&format!("{key}: 1"))).unwrap_err();
        refusal.strip_prefix(&format!("{key}: unknown key")).unwrap().to_owned()
    };
    for (flag, key) in keys::FLAGS.iter().filter(|(flag, key)| flag != key && *flag != "priority") {
        assert_eq!(hint(flag), format!("; did you mean {key}?"));
    }
    for (typed, meant) in [("time_limit", "timeLimit"), ("numNodes", "numPods"), ("nvme", "mountNVMe")] {
        assert_eq!(hint(typed), format!("; did you mean {meant}?"));
    }
    for far in
        ["a", "me", "duration", "per", "lr", "epochs", "model", "walltime", "data", "account", "host_name"]
    {
        assert_eq!(hint(far), "", "{far}");
    }
}

#[test]
fn a_job_that_would_waste_its_gpus_draws_a_warning() {
    let roomy = "numGpusPerPod: 8\nnumCpusPerPod: 32\ntotalMemoryPerPod: 256Gi";
    for (needs, command, expected) in [
        (roomy, "[python, train.py]", Some("uses 1 of each pod's 8 GPUs")),
        (roomy, "[/usr/bin/python3.12, -m, train]", Some("uses 1 of each pod's 8 GPUs")),
        (roomy, "[python, -m, torch.distributed.run, train.py]", None),
        (roomy, "[train.py, 'a b']", None),
        (roomy, "['train.py --epochs 3']", Some("leave out the quotes")),
        ("numGpusPerPod: 1", "[python, train.py]", None),
        ("numGpusPerPod: 8", "[train.py]", Some("8 GPUs but a limit of 1 CPU and 1Gi")),
    ] {
        let warnings = render(request(&format!("{needs}\ncommand: {command}"))).unwrap().warnings;
        assert_eq!(warnings.len(), usize::from(expected.is_some()), "{command}: {warnings:?}");
        assert!(warnings.concat().contains(expected.unwrap_or_default()), "{warnings:?}");
    }
}

#[test]
fn a_shell_takes_a_files_surroundings_and_not_its_program() {
    let file = "setupCommands: [cd /work]\nmainProgram: train.py\nhangTimeout: 1m\nretryLimit: 3";
    let Rendered { wrapper, command, warnings } =
        render(Request { is_shell: true, ..request(file) }).unwrap();
    assert_eq!((&command[2], warnings), (&format!("cd /work\n{}\n", launch::INTERACTIVE), Vec::new()));
    assert_eq!(wrapper.pointer(MASTER).unwrap()["spec"]["containers"][0]["command"][2], launch::IDLE);
    assert_eq!(
        wrapper["metadata"]["annotations"],
        json!({format!("{}retryLimit", names::POLICY_PREFIX): "0"})
    );
}

#[test]
fn logs_go_only_to_a_claim_which_the_pod_lists_once() {
    let data = "disableSharedMemory: true\nvolumes: [{name: d, claimName: data, mountPath: /data}]";
    for (folder, inside) in [("/data/logs", "/data/logs"), ("data:runs/a", "/muster/logs/runs/a")] {
        let spec = &template(&format!("{data}\nlogDir: {folder}"))["spec"];
        assert_eq!(spec["containers"][0]["env"][0], json!({"name": "MUSTER_LOG_DIR", "value": inside}));
        assert_eq!(spec["volumes"].as_array().unwrap().len(), 1);
    }
    for (folder, expected) in
        [("/database", "on no volume claim"), ("/data/../tmp", "must not contain"), ("logs", "neither")]
    {
        assert!(render(request(&format!("{data}\nlogDir: {folder}"))).unwrap_err().contains(expected));
    }
}

/// The command of a pod that runs `script` and keeps its log in `folder`.
fn logged(script: &str, folder: &Path) -> Command {
    let words = ["sh", "-c", script].map(String::from).into();
    let wrapper = render(Request { words, ..request("logDir: 'data:logs'") }).unwrap().wrapper;
    let words = wrapper.pointer(MASTER).unwrap()["spec"]["containers"][0]["command"].clone();
    let words: Vec<String> = serde_json::from_value(words).unwrap();
    assert!(
        words.iter().all(|word| !word.contains("$(") && !word.contains("$$")),
        "the kubelet would rewrite it"
    );
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("MUSTER_LOG_DIR", folder.join("a b")).env("TMPDIR", folder);
    command.envs([("MUSTER_POD", "pod"), ("MUSTER_ATTEMPT", "2")]);
    command
}

#[test]
fn the_kept_log_is_whole_and_the_exit_code_is_the_programs() {
    let folder = tempfile::tempdir().unwrap();
    let output = logged("seq 50000; echo last words >&2; exit 3", folder.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(output.stdout.starts_with(b"1\n2\n") && output.stdout.ends_with(b"\n50000\nlast words\n"));
    assert_eq!(std::fs::read(folder.path().join("a b/pod.attempt-2.log")).unwrap(), output.stdout);
}

#[test]
fn a_program_whose_log_is_kept_is_still_told_to_stop() {
    let folder = tempfile::tempdir().unwrap();
    let script = "trap 'sleep 0.2; echo saved; exit 75' TERM; echo ready; while :; do sleep 0.05; done";
    let mut pod = logged(script, folder.path()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(pod.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    assert!(Command::new("sh").args(["-c", &format!("kill {}", pod.id())]).status().unwrap().success());
    assert_eq!(pod.wait().unwrap().code(), Some(75));
    assert_eq!(
        std::fs::read_to_string(folder.path().join("a b/pod.attempt-2.log")).unwrap(),
        "ready\nsaved\n"
    );
}
