//! Kubeflow's and CodeFlare's Python clients, unchanged, in a workbench that holds only the user role.

use std::path::Path;

use crate::harness::*;

/// Runs one of the scripts in this folder, which make the assertions about what the client sees.
#[track_caller]
fn workbench(w: &World, team: &Team, bin: &Path, script: &str) {
    let home = scratch("workbench");
    std::fs::create_dir(home.join(".kube")).unwrap();
    std::fs::copy(w.holder_of("muster-user", &team.name), home.join(".kube/config")).unwrap();
    let mut python = command(bin.join("python"));
    python.env("HOME", home).env_remove("KUBECONFIG").env("no_proxy", "127.0.0.1");
    run(python.arg(repository("tests/e2e/clients").join(script)).arg(&team.name), "").ok();
}

#[test]
#[ignore = "installs kubeflow-training and PyTorch, and needs user namespaces"]
fn kubeflows_client_trains_a_function_and_reads_every_job() {
    let client = tools::venv("kubeflow-training", &["kubeflow-training==1.9.4"]);
    let w = World::exec(&tools::pytorch());
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    team.start(job("wrapped", 1, 8));
    workbench(&w, &team, &client, "kubeflow_training.py");
    until("only the wrapped job is left", || team.list("Workload").len() == 1 && team.list("Pod").len() == 1);
    assert_eq!(w.controller().metric("kueue_admitted_workloads_total", &[]), Some(2.0));
}

#[test]
#[ignore = "installs codeflare-sdk"]
fn codeflares_client_finds_its_queues() {
    let client = tools::venv("codeflare-sdk", &["codeflare-sdk==0.40.1"]);
    let w = World::new();
    let team = w.team("a", 8);
    let chosen = object("LocalQueue", "chosen", json!({"clusterQueue": team.name}));
    team.create(chosen.annotate("kueue.x-k8s.io/default-queue", "true"));
    team.gains("LocalQueue", "chosen", "Active");
    workbench(&w, &team, &client, "codeflare_queues.py");
}
