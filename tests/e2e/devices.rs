//! GPUs of dynamic resource allocation, which the real kube-scheduler allocates from the sandbox's slices.

use crate::dashboard::Dashboard;
use crate::harness::*;

#[test]
fn claimed_gpus_are_charged_placed_shown_and_preempted_through_a_restart() {
    let w = World::without_controller();
    let controller = w.add_controller(&[]);
    let nodes = w.nodes([0, 0]);
    let driver = "gpu.nvidia.com";
    let selecting = |expression: String| json!([{"cel": {"expression": expression}}]);
    w.create(object(
        "DeviceClass",
        driver,
        json!({"selectors": selecting(format!("device.driver == '{driver}'"))}),
    ));
    for (node, model) in nodes.iter().zip(["a100", "h100"]) {
        let device = |at| json!({"name": format!("gpu-{at}"), "attributes": {"model": {"string": model}}});
        let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
        let devices: Value = (0..8).map(device).collect();
        w.create(object(
            "ResourceSlice",
            node,
            json!({"driver": driver, "nodeName": node, "pool": pool, "devices": devices}),
        ));
    }
    let team = w.team_with("a", 16, preempting);
    let template = |model: &str| {
        let selectors = selecting(format!("device.attributes['{driver}'].model == '{model}'"));
        let request = json!({"name": "gpus", "exactly": {"deviceClassName": driver, "count": 4, "selectors": selectors}});
        object("ResourceClaimTemplate", model, json!({"spec": {"devices": {"requests": [request]}}}))
    };
    let claims =
        |model: &str| json!({"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": model}]});
    let muster = |arguments: &[&str]| w.muster(&[arguments, &["-n", &team.name]].concat()).ok();

    team.submit(job("low", 2, 0).pod_specs(claims("h100")).priority("low"));
    team.is_told("low", "\"h100\", which does not exist");
    team.create(template("h100"));
    assert_eq!(nodes_of(&team.runs("low", 2)), [&nodes[1]; 2]);
    team.submit(job("next", 1, 0).pod_specs(claims("h100")).priority("low"));
    team.is_told("next", "devices match its claims");
    until("they are charged", || team.usage(GPU) == "8");
    let listed: Value = serde_json::from_str(&muster(&["list", "-o", "json"])).unwrap();
    let sizes = listed.items("/items").iter().map(|job| (job.text("/name"), job.number("/gpus")));
    assert_eq!(std::collections::BTreeMap::from_iter(sizes), [("low", 8), ("next", 4)].into());
    until("metrics count them", || {
        ["muster_gpus_allocatable", "muster_gpus_free"].map(|name| controller.metric(name, &[]))
            == [Some(16.0), Some(8.0)]
    });
    Dashboard::start(w.command(MUSTER)).shows("/gpus", &[&nodes[0], &format!("{}/low", team.name)]);
    let findings = w.muster(&["check"]).stdout;
    assert!(findings.contains("quota of cpu") && !findings.contains(GPU), "{findings}");

    team.create(template("a100"));
    team.create(pod("rogue", 0).pod_specs(claims("a100")));
    team.gains("Pod", "rogue", "Ready");
    assert_contains(muster(&["queues"]), &["rogue uses 4 GPUs outside every queue"]);
    team.submit(job("slow", 2, 0).pod_specs(claims("a100")));

    controller.kill();
    controller.start();
    team.waits(&["next", "slow"]);
    team.start(job("high", 2, 0).pod_specs(claims("h100")).priority("high"));
    team.delete("Pod", "rogue");
    team.runs("slow", 2);
    team.finish("high");
    team.runs("low", 2);
    assert_eq!(["low", "slow", "high"].map(|job| team.retries(job)), [0; 3]);
}

#[test]
fn the_example_runs_in_the_sandboxs_pool() {
    let (_permit, home) = (Permit::wait(), scratch("dra"));
    let mut sandbox = command(MUSTER);
    sandbox.args(["sandbox", "--dra-nodes=2", "--run-time=forever", "--dir"]).arg(home.join("sandbox"));
    let mut sandbox = Background::start(sandbox, &home.join("sandbox.log"));
    sandbox.prints("The sandbox is ready");
    let kubeconfig = home.join("sandbox/kubeconfig");
    let mut kubectl = command(home.join("sandbox/bin/kubectl"));
    kubectl.env("KUBECONFIG", &kubeconfig).env("KUBECACHEDIR", home.join("cache"));
    run(kubectl.args(["apply", "-f"]).arg(repository("examples/devices.yaml")), "").ok();
    let api = Api::connect(&kubeconfig).in_namespace("default");
    until("both pods run on the node of H100s", || nodes_of(&api.list("Pod")) == ["dra-1"; 2]);
}

#[test]
fn a_replaced_template_gets_no_pod_more_gpus_than_are_charged() {
    let w = World::new();
    let ([node], driver) = (w.nodes([0]), "gpu.nvidia.com");
    let class = w.named("gpus");
    let expression = format!("device.driver == '{driver}' && has(device.attributes['{driver}'].replaced)");
    w.create(object("DeviceClass", &class, json!({"selectors": [{"cel": {"expression": expression}}]})));
    let device = |at| json!({"name": format!("gpu-{at}"), "attributes": {"replaced": {"bool": true}}});
    let (devices, pool): (Value, _) =
        ((0..8).map(device).collect(), json!({"name": node, "generation": 1, "resourceSliceCount": 1}));
    w.create(object(
        "ResourceSlice",
        &node,
        json!({"driver": driver, "nodeName": node, "pool": pool, "devices": devices}),
    ));
    let team = w.team("a", 4);
    let ask_for = |count: u32| {
        if team.exists("ResourceClaimTemplate", "gpus") {
            team.delete("ResourceClaimTemplate", "gpus");
        }
        let request = json!({"name": "gpus", "exactly": {"deviceClassName": class, "count": count}});
        team.create(object(
            "ResourceClaimTemplate",
            "gpus",
            json!({"spec": {"devices": {"requests": [request]}}}),
        ));
    };
    let claims = json!({"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "gpus"}]});

    ask_for(1);
    let pods = team.start(job("gang", 2, 0).pod_specs(claims.clone()));
    ask_for(2);
    team.undisturbed("gang", &pods);
    team.exit(&pods[0], 1);
    team.reruns("gang", &pods);
    until("the retry is charged as it is", || team.usage(GPU) == "4");

    ask_for(8);
    team.submit(pod("early", 0).queued().pod_specs(claims.clone()));
    until("its claim is made", || {
        !team.get("Pod", "early").items("/status/resourceClaimStatuses").is_empty()
    });
    ask_for(1);
    team.finish("gang");
    until("the pod is evicted", || {
        let pod = team.list("Pod").into_iter().find(|pod| pod.name() == "early");
        pod.is_none_or(|pod| pod.is_deleted())
    });

    let pods = team.start(sweep("sweep", 2, 3, 0).queued().pod_specs(claims));
    ask_for(3);
    team.undisturbed("sweep", &pods);
    team.exit(&pods[0], 0);
    until("the next pod is held", || team.get("Job", "sweep").message(WAITING).contains("now ask for more"));
    team.undisturbed("sweep", &pods[1..]);
    team.exit(&pods[1], 0);
    until("the last pod is charged as it is", || team.usage(GPU) == "3" && team.running("sweep").len() == 1);
}
