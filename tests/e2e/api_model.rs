//! The simulation's API server answers as the real one does.

#[path = "../../src/controller/simulation/api_server.rs"]
#[allow(dead_code)]
mod model;

use self::model::{ApiServer, Verb};
use crate::harness::*;

const FINALIZER: &str = "example.com/kept";

/// A request, made from the server's own copy of the object.
fn request(step: u8, blank: &Value, stored: &Value) -> (Verb, Value) {
    let (version, is_pod) = (stored.text("/metadata/resourceVersion"), blank["kind"] == "Pod");
    let labels = json!({"step": step.to_string()});
    let elsewhere = json!({"uid": "0-0"});
    match step {
        0 => (Verb::Create, blank.clone()),
        1 => (Verb::Create, blank.clone().with(json!({"metadata": {"finalizers": [FINALIZER]}}))),
        2 => (Verb::DryRun, blank.clone()),
        3 => (Verb::Patch, json!({"metadata": {"labels": labels, "resourceVersion": version}})),
        4 => (Verb::Patch, json!({"metadata": {"labels": labels, "resourceVersion": "999999999"}})),
        5 => (Verb::Patch, json!({"metadata": elsewhere})),
        6 => (Verb::Patch, json!({"metadata": {"finalizers": null}})),
        7 => (Verb::Patch, json!({"spec": {"activeDeadlineSeconds": 900}})),
        8 if is_pod => (Verb::Patch, json!({"status": {"phase": "Failed"}})),
        9 if is_pod => (Verb::PatchStatus, json!({"status": {"phase": "Succeeded"}})),
        10 => (Verb::Delete, json!({"preconditions": elsewhere})),
        11 => (Verb::Delete, json!({"preconditions": {"resourceVersion": "999999999"}})),
        12 => (Verb::Delete, json!({"gracePeriodSeconds": 0})),
        13 if is_pod => (Verb::Delete, json!({"gracePeriodSeconds": 20})),
        _ => (Verb::Delete, json!({})),
    }
}

fn effect(refusal: Option<u16>, before: &Value, after: &Value) -> Value {
    let metadata = &after["metadata"];
    json!({
        "refusal": refusal,
        "exists": !after.is_null(),
        "changed": before["metadata"]["resourceVersion"] != metadata["resourceVersion"],
        "generation": metadata["generation"],
        "grace": metadata["deletionGracePeriodSeconds"],
        "finalizers": metadata["finalizers"],
        "phase": after["status"]["phase"],
    })
}

#[test]
fn random_requests_have_the_same_effects_on_both() {
    let w = World::new();
    w.define("model.example.com", "v1", "Widget");
    let team = w.namespace("a");
    for seed in 0..40 {
        let (mut random, mut model, name) =
            (fastrand::Rng::with_seed(seed), ApiServer::default(), format!("seed-{seed}"));
        // No kubelet acts on a pod whose node does not exist, and it is collected only after 40 s.
        let blank = match seed % 4 {
            0 => object("Widget", &name, json!({})).with(json!({"apiVersion": "model.example.com/v1"})),
            _ => pod(&name, 0).with(json!({"apiVersion": "v1", "spec": {"nodeName": w.named(&name)}})),
        };
        let (kind, key) =
            (format!("{}/{}", blank.text("/apiVersion"), blank.text("/kind")), model::key_of(&blank));
        let read = |model: &ApiServer| model.get(&key).map_or(Value::Null, |object| Value::clone(object));
        let steps: Vec<u8> = [random.u8(..2)].into_iter().chain((0..9).map(|_| random.u8(..16))).collect();
        for (at, step) in steps.iter().enumerate() {
            let before = team.get(&kind, &name);
            let (verb, body) = request(*step, &blank, &before);
            let (method, path) = match verb {
                Verb::Create => ("POST", team.path(&kind, "")),
                Verb::DryRun => ("POST", team.path(&kind, "") + "?dryRun=All"),
                Verb::Patch => ("PATCH", team.path(&kind, &name)),
                Verb::PatchStatus => ("PATCH", team.path(&kind, &name) + "/status"),
                Verb::PutStatus => ("PUT", team.path(&kind, &name) + "/status"),
                Verb::Delete => ("DELETE", team.path(&kind, &name)),
            };
            let reply = team.send(method, &path, &body);
            let real = effect((!reply.is_ok()).then_some(reply.code), &before, &team.get(&kind, &name));

            let before = read(&model);
            let reply = model.request(verb, &key, &request(*step, &blank, &before).1, &|_, _, _| Ok(()));
            let modelled = effect(reply.err().map(|(code, _)| code), &before, &read(&model));
            assert_eq!(modelled, real, "{kind}, seed {seed}, after the steps {:?}", &steps[..=at]);
        }
    }
}
