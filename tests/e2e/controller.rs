//! The controller's own life: starting outside a cluster, electing a leader, and riding out outages.

use crate::harness::*;

fn lease_holder(w: &World, namespace: &str) -> String {
    w.in_namespace(namespace).get("Lease", "muster").text("/spec/holderIdentity").to_owned()
}

#[test]
fn a_standby_serves_the_webhooks_and_takes_over_from_a_frozen_leader() {
    let flags = ["--leader-elect", "--namespace=kube-public"];
    let w = World::without_controller();
    let [first, second] = [(); 2].map(|()| w.add_local_controller(&flags));
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    let pods = team.start(job("running", 1, 8));
    assert_eq!([&first, &second].map(|replica| replica.metric("muster_leader", &[])), [Some(1.0), Some(0.0)]);
    assert_eq!(second.metric("kueue_admitted_active_workloads", &[]), None);

    first.signal(Signal::STOP);
    assert_contains(team.warns(job("huge", 1, 64)), &["never"]);
    team.submit(job("waiting", 1, 8));
    assert!(second.leads());
    first.signal(Signal::CONT);
    assert!(!until("the old leader exits", || first.exit_status()).success());
    team.waits(&["waiting"]);
    team.undisturbed("running", &pods);

    assert!(second.end(Signal::TERM).success());
    assert_eq!(lease_holder(&w, "kube-public"), "", "a clean shutdown releases the lease");
}

#[test]
fn an_api_server_restart_costs_neither_a_job_nor_the_lease() {
    let w = World::private(&["--leader-elect", "--log-format=json"]);
    w.nodes([8, 8]);
    let team = w.team("a", 8);
    let pods = team.start(job("running", 1, 8));
    team.submit(job("waiting", 1, 8));
    let leader = lease_holder(&w, MUSTER_NAMESPACE);
    w.restart_api_server();
    team.undisturbed("running", &pods);
    team.finish("running");
    team.runs("waiting", 1);
    assert_eq!((lease_holder(&w, MUSTER_NAMESPACE), team.peak_gpus()), (leader, 8));
    assert!(
        w.controller()
            .log()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).unwrap()["level"].is_string())
    );
}

#[test]
fn a_reset_and_a_preemption_survive_a_kill_and_other_work_goes_on_meanwhile() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8]);
    let preempting = json!({"spec": {"preemption": {"withinClusterQueue": "LowerPriority"}}});
    let (team, other) = (w.team_with("a", 16, |queue| queue.with(preempting)), w.team("b", 8));
    let spared = team.start(job("spared", 1, 8));
    team.start(job("victim", 1, 8).priority("low"));
    let crashing = other.start(job("crashing", 2, 4));
    w.hold_terminating(true);
    team.submit(job("urgent", 1, 8).priority("high"));
    other.exit(&crashing[1], 1);
    team.reaches("victim", "Suspending");
    other.reaches("crashing", "Resetting");

    w.controller().kill();
    team.create(pod("unrelated", 0));
    team.create(batch_job("unrelated", 1, 0));
    w.controller().start();
    team.undisturbed("spared", &spared);
    w.hold_terminating(false);
    team.runs("urgent", 1);
    other.reruns("crashing", &crashing);
    assert_eq!((other.retries("crashing"), team.retries("victim"), team.peak_gpus()), (1, 0, 16));
}

#[test]
fn optional_kinds_may_go_and_come_while_the_rest_is_scheduled() {
    let w = World::private(&[]);
    w.nodes([8]);
    let team = w.team("a", 8);
    let optional = ["topologies", "cohorts", "admissionchecks", "workloadpriorityclasses"];
    let optional = optional.map(|plural| format!("{plural}.kueue.x-k8s.io"));
    for crd in optional.iter().map(String::as_str).chain(["pytorchjobs.kubeflow.org"]) {
        w.kubectl(&["delete", "crd", crd]).ok();
    }
    team.start(batch_job("without", 1, 1).queued());
    w.controller().kill();
    w.controller().start();
    team.start(wrap([batch_job("restarted", 1, 1)]));

    w.kubectl(&[
        "apply",
        "--server-side",
        "--force-conflicts",
        "-k",
        repository("manifests/base").to_str().unwrap(),
    ])
    .ok();
    until("the kind is served", || team.try_create(pytorch("back", 1, 1).queued()).is_ok());
    team.runs("back", 1);
}

#[test]
fn a_large_job_gets_all_its_variables_and_files_bare_or_wrapped() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    let env: Vec<_> =
        (0..1000).map(|n| json!({"name": format!("V{n}"), "value": format!("\"{n}\" <é>")})).collect();
    let bulk = json!({"env": env, "args": vec!["--flag"; 1000]});
    let settings =
        object("ConfigMap", "settings", Value::Null).with(json!({"data": {"a": "x".repeat(50_000)}}));
    let wrapper = wrap([settings.clone(), pytorch("wrapped", 2, 1)]).containers(bulk.clone());
    let others = [pytorch("bare", 2, 1).queued(), wrap([batch_job("batch", 2, 1)])];
    for job in others.map(|job| job.containers(bulk.clone())).into_iter().chain([wrapper.clone()]) {
        for pod in team.start(job) {
            assert!(pod.items("/spec/containers/0/env")[..1000] == env);
            assert!(pod["spec"]["containers"][0]["args"] == bulk["args"]);
        }
    }
    assert!(team.get("ConfigMap", "settings")["data"] == settings["data"]);
    let template = "/spec/components/1/template";
    assert!(team.wrapper("wrapped").pointer(template) == wrapper.pointer(template));

    let edited = wrapper.to_string().replace("V999", "W999").parse::<Value>().unwrap();
    let refusal = team.try_patch("AppWrapper", "wrapped", json!({"spec": edited["spec"]})).refusal();
    assert_contains(refusal, &["env", "cannot be changed"]);
}

#[test]
fn workers_are_made_under_the_restricted_standard() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 8);
    w.patch("Namespace", &team.name, json!({}).label("pod-security.kubernetes.io/enforce", "restricted"));
    let own =
        json!({"securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}});
    let either =
        json!({"securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}}});
    for job in [job("pod", 2, 1).pod_specs(either.clone()), job("container", 2, 1).containers(either)] {
        let pods = team.start(job.containers(own.clone()));
        assert_eq!(pods[1].number("/spec/initContainers/0/securityContext/runAsUser"), 65_534);
    }
    let flags = [
        "--name=submitted",
        "--image=trainer:1",
        "--pods=2",
        "--queue=default-queue",
        "--set=runAsUser=1000",
    ];
    w.muster(&[&["submit", "-n", &team.name], &flags[..], &["--", "train.py"]].concat()).ok();
    team.runs("submitted", 2);
}

#[test]
fn nothing_is_written_while_nothing_changes() {
    let w = World::private(&[]);
    w.nodes([8]);
    let team = w.team("a", 8);
    team.start(job("running", 2, 4));
    team.submit(job("waiting", 1, 8));
    team.submit(pytorch("bare", 1, 8).queued());
    team.submit(batch_job("batch", 1, 8).queued());
    team.gains("PyTorchJob", "running", "Running");
    until("the queue has caught up", || team.cluster_queue().number("/status/pendingWorkloads") == 3);
    // Long enough to include a refresh of the waiting jobs' reasons.
    keeps_for(16, "the others wait", || team.list("Pod").len() == 2);
    let writes = w.writes().len();
    keeps_for(16, "nothing is written", || w.writes().len() == writes);
    w.controller().kill();
    w.controller().start();
    keeps("a restart rewrites no job and no queue", || {
        w.writes()[writes..].iter().all(|write| {
            write["objectRef"]["subresource"] != "status" && write["objectRef"]["namespace"] != *team.name
        })
    });
}

#[test]
fn a_local_controller_backs_out_of_a_cluster_that_cannot_reach_it_or_has_other_crds() {
    let w = World::without_controller();
    let refusal = |flags: &[&str]| {
        let controller = w.new_controller(&w.folder.join("kubeconfig"), &[&["--local"], flags].concat());
        controller.spawn();
        assert!(!until("it exits", || controller.exit_status()).success());
        controller.log()
    };
    let nobody_listens = format!("--webhook-url=https://127.0.0.1:{}", free_port());
    assert_contains(refusal(&[&nobody_listens]), &["https://127.0.0.1", "--webhook-url", "Minikube"]);
    assert!(
        w.list("ValidatingWebhookConfiguration").is_empty() && w.list("CustomResourceDefinition").is_empty()
    );

    let crd = "appwrappers.workload.codeflare.dev";
    w.kubectl(&["apply", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/crds")]).ok();
    w.patch("CustomResourceDefinition", crd, json!({"metadata": {"annotations": null}}));
    assert_contains(refusal(&[]), &[crd, "--take-over-crds"]);
    assert_contains(
        refusal(&["--config", &w.file("config.yaml", "bindDeadline: soon")]),
        &["config.yaml", "bindDeadline"],
    );
    w.new_controller(&w.folder.join("kubeconfig"), &["--local", "--take-over-crds"]).start();
}
