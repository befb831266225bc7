use std::path::Path;
use std::process::Command;

use base64::Engine;
use serde_json::json;

use super::*;

const BASE: &str = "jobName: probe\ncontainerImage: lab/trainer:3\n";
const MANIFEST: &str = r#"
name: 3D Shapes, take two
learners: 3
gpus: 2
cpus: 0.5
memory: 12Gb
data_stores:
  - id: lab
    type: mount_cos
    training_data: {container: Shape_Scans}
    training_results: {container: models}
    connection: {auth_url: "https://store.example", user_name: key-7f3a, password: open-sesame}
framework: {name: pytorch, version: 2.10, command: "echo $LEARNER_ID/$NUM_LEARNERS $node_rank $GPU_COUNT $DATA_DIR"}
"#;

fn request(text: &str) -> Request {
    Request { files: vec![parse(text).unwrap()], ..Request::default() }
}

fn wrapper(more: &str) -> Value {
    render(request(&format!("{BASE}{more}"))).unwrap().wrapper
}

fn refusal(more: &str) -> String {
    render(request(&format!("{BASE}{more}"))).unwrap_err()
}

fn roles(wrapper: &Value) -> &Value {
    &wrapper["spec"]["components"].as_array().unwrap().last().unwrap()["template"]["spec"]["pytorchReplicaSpecs"]
}

fn pod(wrapper: &Value) -> &Value {
    &roles(wrapper)["Master"]["template"]["spec"]
}

fn container(wrapper: &Value) -> &Value {
    &pod(wrapper)["containers"][0]
}

/// Runs the launch script as rank 1 of 3, beside a torchrun that prints one argument a line.
fn launch(wrapper: &Value, folder: &Path, env: &[(&str, &Path)]) -> String {
    std::fs::write(folder.join("torchrun"), "#!/bin/sh\nprintf '%s\\n' \"$@\"\n").unwrap();
    assert!(Command::new("chmod").arg("+x").arg(folder.join("torchrun")).status().unwrap().success());
    let words: Vec<String> = serde_json::from_value(container(wrapper)["command"].clone()).unwrap();
    let variables = container(wrapper)["env"].as_array().into_iter().flatten();
    let output = Command::new(&words[0])
        .args(&words[1..])
        .current_dir(folder)
        .envs(variables.filter_map(|entry| Some((entry["name"].as_str()?, entry["value"].as_str()?))))
        .envs([("RANK", "1"), ("WORLD_SIZE", "3"), ("MASTER_ADDR", "first"), ("MASTER_PORT", "23456")])
        .envs(env.iter().copied())
        .env("TMPDIR", folder)
        .env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn two_keys_make_one_pod_with_the_charts_defaults() {
    let wrapper = wrapper("");
    assert_eq!(wrapper["metadata"]["labels"], json!({"kueue.x-k8s.io/queue-name": "default-queue"}));
    assert_eq!(roles(&wrapper).as_object().unwrap().len(), 1);
    assert_eq!(pod(&wrapper)["priorityClassName"], "default-priority");
    let needs = json!({"cpu": 1, "memory": "1Gi", "nvidia.com/gpu": 0, "nvidia.com/roce_gdr": 0});
    assert_eq!(container(&wrapper)["resources"], json!({"requests": needs, "limits": needs}));
}

#[test]
fn a_job_that_follows_no_chart_file_does_not_request_zero_gpus() {
    let from_flags = render(Request { flags: parse(BASE).unwrap(), ..Request::default() }).unwrap().wrapper;
    for wrapper in [from_flags, wrapper("omitZeroRequests: true")] {
        assert_eq!(container(&wrapper)["resources"]["requests"], json!({"cpu": 1, "memory": "1Gi"}));
    }
}

#[test]
fn each_setting_reaches_its_field() {
    let spec = "/spec/components/0/template/spec/pytorchReplicaSpecs/Master/template";
    for (setting, place, expected) in [
        ("limitCpusPerPod: 6", "/spec/containers/0/resources/limits/cpu", json!(6)),
        ("numCpusPerPod: 1.5", "/spec/containers/0/resources/limits/cpu", json!("1.5")),
        (
            "numPods: 2\nnumRoceGdr: 1\nroceGdrResName: rdma/ib",
            "/spec/containers/0/resources/limits/rdma~1ib",
            json!(1),
        ),
        (
            "serviceAccountName: gdr",
            "/spec/containers/0/securityContext/capabilities/add/0",
            json!("IPC_LOCK"),
        ),
        ("runAsUser: 1000", "/spec/securityContext/runAsNonRoot", json!(true)),
        ("runAsUser: 1000", "/spec/containers/0/securityContext/capabilities/drop/0", json!("ALL")),
        ("schedulerName: sakkara", "/spec/containers/0/env/0/name", json!("SAKKARA_RANK")),
        ("terminationGracePeriodSeconds: 0", "/spec/terminationGracePeriodSeconds", json!(0)),
        ("mountNVMe: {storage: 1Ti, mountPath: /fast}", "/spec/containers/0/env/0/value", json!("/fast")),
        ("autopilotHealthChecks: [ping]", "/metadata/labels", json!({"autopilot": "", "ping": ""})),
        ("imagePullSecrets: [{name: login}]", "/spec/imagePullSecrets/0/name", json!("login")),
        (
            "envFrom: [{configMapRef: {name: a}}]",
            "/spec/containers/0/envFrom",
            json!([{"configMapRef": {"name": "a"}}]),
        ),
        ("environmentVariables: [{name: A, value: ''}]", "/spec/containers/0/env/0/value", json!("")),
        (
            "environmentVariables: [{name: A, value: 2000000}]",
            "/spec/containers/0/env/0/value",
            json!("2000000"),
        ),
        (
            "initContainers: [{name: a, image: b, command: '[ls, 5]'}]",
            "/spec/initContainers/0/command",
            json!(["ls", "5"]),
        ),
        (
            "disableSharedMemory: true\ntopologyFileConfigMap: t",
            "/spec/volumes",
            json!([{"name": "topology-volume", "configMap": {"name": "t"}}]),
        ),
        (
            "sshGitCloneConfig: {secretName: a, configMapName: b, secretMountPath: /my keys}",
            "/spec/containers/0/env/0/value",
            json!("ssh -i '/my keys/id_rsa' -o UserKnownHostsFile=/tmp/.ssh/hosts/known_hosts -vv"),
        ),
    ] {
        assert_eq!(wrapper(setting).pointer(&format!("{spec}{place}")), Some(&expected), "{setting}");
    }
    let annotations = &wrapper("retryLimit: 0\nsuccessTTLDuration: 2d")["metadata"]["annotations"];
    assert_eq!(annotations["workload.codeflare.dev.appwrapper/retryLimit"], "0");
    assert_eq!(annotations["workload.codeflare.dev.appwrapper/successTTLDuration"], "2d");
}

#[test]
fn a_slip_is_named_with_its_path_and_its_cure() {
    for (setting, expected) in [
        ("numGPUs: 8", "numGPUs: unknown key; did you mean numGpusPerPod?"),
        ("num_pods: 2", "did you mean numPods?"),
        ("gpus: 8", "did you mean numGpusPerPod?"),
        ("numGpuPerPod: 8", "did you mean numGpusPerPod?"),
        ("queue: a", "did you mean queueName?"),
        (
            "volumes: [{name: a, claim: b, mountPath: /c}]",
            "volumes[0].claim: unknown key; did you mean claimName?",
        ),
        ("totalMemoryPerPod: 16 gigs", "totalMemoryPerPod: \"16 gigs\" is not a size such as 16Gi"),
        ("totalMemoryPerPod: 16", "is not a size"),
        ("totalMemoryPerPod: 512m", "thousandths of a byte; for megabytes write 512Mi"),
        ("limitMemoryPerPod: 4096000000000m", "limitMemoryPerPod: \"4096000000000m\" is in thousandths"),
        ("mountNVMe: {storage: 800m}", "mountNVMe.storage: \"800m\" is in thousandths"),
        ("totalMemoryPerPod: 16Ki", "less than a megabyte"),
        ("numCpusPerPod: 500M", "not a number of CPUs"),
        ("numPods: 0", "numPods: must be at least 1"),
        ("numPods: 2.5", "not a whole number"),
        ("numRoceGdr: 1", "must be 0 when numPods is 1"),
        ("priority: urgent", "is not one of default-priority, low-priority, high-priority"),
        ("retryLimit: 101", "above 100"),
        ("warmupGracePeriodDuration: 10", "is not a duration"),
        ("setupCommands: ls", "expected a list"),
        ("setupCommands:\n- echo step: one", "setupCommands[0]: expected text, not a mapping; quote"),
        ("environmentVariables: [{name: A}]", "exactly one of value, secret and configmap"),
        ("volumes: [{name: a, claimName: b, mountPath: /dev/shm}]", "two volumes are mounted at /dev/shm"),
        ("customLabels: [{key: a, value: \"b\\nc: d\"}]", "customLabels[0].value"),
    ] {
        assert!(refusal(setting).contains(expected), "{setting}: {}", refusal(setting));
    }
    assert_eq!(refusal("numPod: 2\nnumGpusPerPod: many").lines().count(), 2);
}

#[test]
fn values_stay_as_typed_wherever_they_go() {
    for word in ["1e-4", "1.10", "no", "010", "1_000", "12e4567", "True", "null"] {
        let wrapper = wrapper(&format!(
            "environmentVariables: [{{name: A, value: {word}}}]\ncustomLabels: [{{key: a, value: {word}}}]\n\
             setupCommands: [{word}]\nhostIgnoreList: [{word}]\ninitContainers:\n\
             - {{name: a, image: b, command: [echo, {word}]}}\n- {{name: b, image: b, command: '[echo, {word}]'}}"
        ));
        let (pod, container) = (pod(&wrapper), container(&wrapper));
        assert_eq!([&container["env"][0]["value"], &wrapper["metadata"]["labels"]["a"]], [word; 2]);
        assert_eq!([0, 1].map(|at| &pod["initContainers"][at]["command"][1]), [word; 2]);
        assert_eq!(container["command"][2], format!("{word}\n"));
        assert!(pod["affinity"].to_string().contains(&format!("[\"{word}\"]")));
    }
    let named = wrapper("namespace: 007\nqueueName: off\nnumPods: 010\ndisableSharedMemory: yes");
    assert_eq!(named["metadata"]["namespace"], "007");
    assert_eq!(named["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], "off");
    assert_eq!((&roles(&named)["Worker"]["replicas"], pod(&named).get("volumes")), (&json!(9), None));
}

#[test]
fn the_way_a_file_is_saved_changes_nothing() {
    let typed = format!("{BASE}numPods: 2\nsetupCommands:\n- |\n  cd a\n  ls\n");
    let clean = render(request(&typed)).unwrap().wrapper;
    for text in [
        typed.replace('\n', "\r\n"),
        format!("\u{feff}---\n{typed}\n---\n"),
        typed.replace("numPods: 2", "numPods: \"2\"\nvolumes:\nmainProgram: ''"),
    ] {
        assert_eq!(render(request(&text)).unwrap().wrapper, clean, "{text:?}");
    }
}

#[test]
fn later_layers_win() {
    let mut request = request(&format!("{BASE}numPods: 2\nnumGpusPerPod: 1\nnumCpusPerPod: 1"));
    request.files.push(parse("numPods: 3\nnumGpusPerPod: 2\nnumCpusPerPod: 2").unwrap());
    request.sets.push("numGpusPerPod=4,numCpusPerPod=4,queueName=null".into());
    request.flags.insert("numCpusPerPod".into(), 8.into());
    let wrapper = render(request).unwrap().wrapper;
    let needs = &container(&wrapper)["resources"]["requests"];
    assert_eq!([&roles(&wrapper)["Worker"]["replicas"], &needs["nvidia.com/gpu"], &needs["cpu"]], [2, 4, 8]);
    assert_eq!(wrapper["metadata"].get("labels"), None);
}

#[test]
fn setup_commands_and_the_main_program_are_shell() {
    let wrapper =
        wrapper("numGpusPerPod: 4\nsetupCommands: [RATE=$((1 + 2))]\nmainProgram: fit.py $RATE && echo done");
    let expected =
        "--nnodes=3 --node_rank=1 --nproc_per_node=4 --master_addr=first --master_port=23456 fit.py 3 done ";
    assert_eq!(launch(&wrapper, tempfile::tempdir().unwrap().path(), &[]).replace('\n', " "), expected);
}

#[test]
fn arguments_stay_data() {
    let mut random = fastrand::Rng::with_seed(7);
    let pieces = ["$", "$(RANK)", "`id`", "'", "\"", " ", ";", "\\", "*", "é", "#", "~", "a"];
    let word = |_| (0..random.usize(..6)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>();
    let words: Vec<_> = ["fit.py".to_owned()].into_iter().chain((0..300).map(word)).collect();
    let wrapper = render(Request { words: words.clone(), ..request(BASE) }).unwrap().wrapper;
    let script = container(&wrapper)["command"][2].as_str().unwrap();
    assert!(!script.contains("$(") && !script.contains("$$"), "the kubelet would rewrite {script}");
    let printed = launch(&wrapper, tempfile::tempdir().unwrap().path(), &[]);
    assert_eq!(printed.lines().skip(5).collect::<Vec<_>>(), words);
}

#[test]
fn shipped_code_is_unpacked_and_run_with_the_helper_on_its_path() {
    let file = |path: &str, content: &str| code::File {
        path: path.into(),
        executable: true,
        content: content.into(),
    };
    let script = "#!/bin/sh\ntest -s \"${PYTHONPATH##*:}/muster_checkpoint.py\" && cat lib/note";
    let code = code::Code::pack(&[file("run.sh", script), file("lib/note", "shipped")]);
    let wrapper =
        render(Request { code: code.ok(), words: vec!["./run.sh".into()], ..request(BASE) }).unwrap().wrapper;
    let config_map = &wrapper["spec"]["components"][0]["template"];
    assert_eq!(pod(&wrapper)["volumes"][0]["configMap"]["name"], config_map["metadata"]["name"]);

    let folder = tempfile::tempdir().unwrap();
    for (name, encoded) in config_map["binaryData"].as_object().unwrap() {
        let content = base64::engine::general_purpose::STANDARD.decode(encoded.as_str().unwrap());
        std::fs::write(folder.path().join(name), content.unwrap()).unwrap();
    }
    let archive = folder.path().join("code.tar.gz");
    assert_eq!(launch(&wrapper, folder.path(), &[("MUSTER_CODE", &archive)]), "shipped");
}

#[test]
fn an_ffdl_manifest_becomes_a_gang_without_its_credentials() {
    let rendered =
        render(Request { sets: vec!["learners=4,queueName=lab".into()], ..request(MANIFEST) }).unwrap();
    let everything = format!("{rendered:?}");
    assert!(["key-7f3a", "open-sesame", "store.example"].iter().all(|secret| !everything.contains(secret)));
    let wrapper = rendered.wrapper;
    assert_eq!(wrapper["metadata"]["name"], "job-3d-shapes-take-two");
    assert_eq!(wrapper["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], "lab");
    assert_eq!(container(&wrapper)["image"], "pytorch/pytorch:2.10");
    let needs = &container(&wrapper)["resources"]["requests"];
    assert_eq!([&needs["cpu"], &needs["memory"]], ["0.5", "12G"]);
    assert_eq!(pod(&wrapper)["volumes"][0]["persistentVolumeClaim"]["claimName"], "shape-scans");
    assert_eq!(container(&wrapper)["volumeMounts"][0]["mountPath"], "/mnt/data");

    let folder = tempfile::tempdir().unwrap();
    let folders = [("LOG_DIR", folder.path()), ("CHECKPOINT_DIR", folder.path())];
    assert_eq!(launch(&wrapper, folder.path(), &folders), "2/4 1 2 /mnt/data\n");
}

#[test]
fn one_bucket_for_data_and_results_is_one_volume() {
    let wrapper = render(request(&MANIFEST.replace("models", "shape_scans"))).unwrap().wrapper;
    assert_eq!(pod(&wrapper)["volumes"].as_array().unwrap().len(), 2);
    assert_eq!(container(&wrapper)["volumeMounts"].as_array().unwrap().len(), 4);
}

#[test]
fn ffdl_values_are_read_as_ffdl_reads_them_or_refused() {
    for (written, meant) in [("800MiB", "800Mi"), ("2 gib", "2Gi"), ("512mb", "512M"), ("1.5GB", "1.5G")] {
        let wrapper = render(request(&MANIFEST.replace("12Gb", written))).unwrap().wrapper;
        assert_eq!(container(&wrapper)["resources"]["limits"]["memory"], meant);
    }
    for (right, wrong, expected) in [
        ("12Gb", "12", "is not a size"),
        ("12Gb", "0.5MB", "less than a megabyte"),
        ("name: pytorch", "name: theano", "is not one of pytorch"),
        ("learners", "learner", "did you mean learners?"),
    ] {
        assert!(render(request(&MANIFEST.replace(right, wrong))).unwrap_err().contains(expected), "{wrong}");
    }
}

#[test]
fn a_range_of_pods_makes_an_elastic_gang_of_workers() {
    let wrapper = wrapper("minPods: 2\nnumPods: 8\nmainProgram: train.py");
    let job = crate::jobs::Job::of_value(&wrapper).unwrap();
    let [workers] = &job.pod_sets(&Default::default()).unwrap()[..] else { panic!("{wrapper}") };
    assert_eq!((workers.min_count, workers.count), (Some(2), 8));
    let script = &roles(&wrapper)["Worker"]["template"]["spec"]["containers"][0]["command"][2];
    assert_eq!(script, "exec torchrun --nproc_per_node=1 train.py\n");
}
