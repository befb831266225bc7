//! What is refused at the door, and what draws a warning.

use super::*;

#[test]
fn a_faulty_pytorchjob_is_refused_with_the_path_and_the_value_wrapped_or_not() {
    let roles = "/spec/pytorchReplicaSpecs";
    let requests = |requests: Value| json!({"resources": {"requests": requests}});
    for (pointer, patch, parts) in [
        ("/metadata", json!({"name": "n".repeat(55)}), ["metadata.name", "54 is the most"]),
        ("/metadata", json!({"name": "1st"}), ["metadata.name", "\"1st\""]),
        (
            "/metadata",
            json!({"name": null, "generateName": "n".repeat(50)}),
            ["metadata.name", "55 characters"],
        ),
        (roles, json!({"worker": {}}), ["spec.pytorchReplicaSpecs", "\"worker\""]),
        (roles, json!({"Master": {"replicas": 2}}), ["Master.replicas", "2"]),
        (roles, json!({"Worker": {"replicas": 0}}), ["Worker.replicas", "0"]),
        (roles, json!({"Worker": {"replicas": 100_001}}), ["Worker.replicas", "100000"]),
        (roles, json!({"Worker": {"restartPolicy": "never"}}), ["Worker.restartPolicy", "\"never\""]),
        (CONTAINER, json!({"name": "main"}), ["Worker.template.spec.containers", "named pytorch"]),
        (CONTAINER, json!({"image": null}), ["containers[0].image", "required"]),
        (CONTAINER, requests(json!({"memory": "16GB"})), ["containers[0].resources.requests.memory", "16GB"]),
        (CONTAINER, requests(json!({"nvidia.com/gpu": 4})), ["requests.nvidia.com/gpu", "4 must equal"]),
        (
            CONTAINER,
            json!({"resources": {"limits": {"nvidia.com/gpu": 0.5}}}),
            ["limits.nvidia.com/gpu", "0.5"],
        ),
        (CONTAINER, json!({"comand": ["x"]}), ["Worker.template.spec.containers[0].comand", "no such field"]),
        (CONTAINER, json!({"env": [{"name": "N", "value": 3}]}), ["containers[0].env[0].value", "3"]),
        (POD, json!({"tolerations": vec![json!({"key": "a"}); 6000]}), ["Worker.template.spec", "64 KiB"]),
        (POD, json!({"nodeName": "n1"}), ["spec.nodeName", "n1"]),
        (
            POD,
            json!({"tolerations": [{"key": "a", "operator": "exists"}]}),
            ["tolerations[0].operator", "exists"],
        ),
        ("/spec", json!({"nprocPerNode": "many"}), ["spec.nprocPerNode", "many"]),
        ("/spec", json!({"runPolicy": {"cleanPodPolicy": "Some"}}), ["runPolicy.cleanPodPolicy", "Some"]),
        ("/spec", json!({"runPolicy": {"backoffLimit": -1}}), ["runPolicy.backoffLimit", "-1"]),
        ("/spec", json!({"runPolicy": {"managedBy": "me"}}), ["runPolicy.managedBy", "\"me\""]),
        (
            "/spec",
            json!({"elasticPolicy": {"minReplicas": 3, "maxReplicas": 2}}),
            ["elasticPolicy.maxReplicas", "2"],
        ),
        (
            "/spec",
            json!({"nprocPerNode": "2", "elasticPolicy": {"nProcPerNode": 2}}),
            ["nProcPerNode", "cannot go"],
        ),
    ] {
        let job = pytorch().with(pointer, patch);
        door().refuses(queued(job.clone()), None, &parts);
        door().refuses(wrap([job]), None, &["spec.components[0].template.", parts[0], parts[1]]);
    }
}

#[test]
fn the_longest_name_depends_on_the_number_of_workers() {
    let job = pytorch().with("/metadata", json!({"name": "n".repeat(54)}));
    door().accepts(job.clone(), None);
    door().refuses(
        job.with("/spec", json!({"elasticPolicy": {"maxReplicas": 11}})),
        None,
        &["NAME-worker-10"],
    );
}

#[test]
fn likely_slips_and_idle_fields_draw_warnings() {
    let requests = |requests: Value| json!({"resources": {"requests": requests}});
    for (pointer, patch, parts) in [
        (CONTAINER, requests(json!({"memory": "512m"})), ["requests.memory", "512Mi"]),
        (CONTAINER, requests(json!({"memory": 16})), ["requests.memory", "16 bytes"]),
        (CONTAINER, requests(json!({"cpu": "500M"})), ["requests.cpu", "500m"]),
        (CONTAINER, requests(json!({"example.com/fpga": 1})), ["requests.example.com/fpga", "limit"]),
        (
            CONTAINER,
            json!({"volumeMounts": [{"name": "data", "mountPath": "/d"}]}),
            ["volumeMounts[0]", "data"],
        ),
        (POD, json!({"schedulingGroup": {}}), ["spec.schedulingGroup", "newer"]),
        ("/spec", json!({"backoffLimit": 1}), ["template.spec.backoffLimit", "dropped"]),
        ("/spec", json!({"elasticPolicy": {"nProcPerNode": 2}}), ["nProcPerNode", "deprecated"]),
        (
            "/spec",
            json!({"runPolicy": {"schedulingPolicy": {"minAvailable": 1}}}),
            ["minAvailable", "does not act"],
        ),
    ] {
        door().warns(wrap([pytorch().with(pointer, patch)]), &parts);
    }
    door().warns(
        queued(batch().with("/spec/template/spec/containers/0", requests(json!({"memory": "512m"})))),
        &["512Mi"],
    );
}

#[test]
fn a_faulty_appwrapper_is_refused() {
    let named = |index: usize| batch().with("/metadata", json!({"name": format!("job-{index}")}));
    let settings = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}});
    let understated = json!({"podSets": [{"path": "template.spec.template", "replicas": 1}]});
    let deployment = object("apps/v1", "Deployment", json!({"template": template()}));
    let topology = json!({"metadata": {"annotations": {"kueue.x-k8s.io/podset-slice-size": "big"}}});
    for (wrapper, parts) in [
        (wrap([]), ["spec.components", "there are 0"]),
        (wrap([settings]), ["spec.components", "no pod set"]),
        (wrap((0..9).map(named)), ["spec.components", "9 pod sets"]),
        (wrap((0..65).map(named)), ["spec.components", "1 to 64"]),
        (wrap([batch(), batch()]), ["spec.components[1].template.metadata.name", "\"job\""]),
        (wrap([wrap([batch()])]), ["spec.components[0].template.kind", "AppWrapper"]),
        (wrap([batch().with("/metadata", json!({"namespace": "other"}))]), ["metadata.namespace", "other"]),
        (wrap([batch()]).with("/spec/components/0", understated), ["podSets[0].replicas", "makes 2"]),
        (wrap([batch().with("/spec", json!({"parallelism": 200_000}))]), ["200000 pods", "100000"]),
        (
            wrap([batch().with("/spec", json!({"backoffLimit": "3"}))]),
            ["template.spec.backoffLimit", "\"3\""],
        ),
        (
            wrap([batch().with("/spec/template/spec", json!({"restartPolicy": null}))]),
            ["restartPolicy", "Always"],
        ),
        (wrap([batch().with("/spec/template", topology)]), ["podset-slice-size", "big"]),
        (wrap([deployment]), ["template.spec.selector", "does not select"]),
        (
            wrap([batch()]).with("/metadata", json!({"name": "n".repeat(64)})),
            ["metadata.name", "63 is the most"],
        ),
    ] {
        door().refuses(wrapper, None, &parts);
    }
    door().accepts(wrap((0..8).map(named)), None);
}

#[test]
fn malformed_labels_and_annotations_are_named() {
    let policy =
        |key: &str, value: &str| wrap([batch()]).annotate(&format!("{}{key}", names::POLICY_PREFIX), value);
    door().refuses(policy("retryLimit", "three"), None, &["retryLimit", "three"]);
    door().refuses(
        wrap([batch()]).annotate(names::HANG_TIMEOUT, "20"),
        None,
        &[names::HANG_TIMEOUT, "\"20\""],
    );
    door().refuses(queued(batch()).annotate(names::HOLD, "yes"), None, &[names::HOLD, "yes"]);
    door().refuses(queued(batch()).label(names::MAX_EXEC_TIME, "2h"), None, &[names::MAX_EXEC_TIME, "2h"]);
    door().refuses(batch().label(names::QUEUE, "My_Queue"), None, &[names::QUEUE, "My_Queue"]);
    door().warns(policy("retrylimit", "3"), &["did you mean retryLimit"]);
    door().warns(policy("warmupGracePeriodDuration", "3d"), &["maximum, 1d"]);
    door().warns(queued(pytorch()).annotate(names::HANG_TIMEOUT, "20m"), &["only on: AppWrapper"]);
    door().warns(queued(batch()).annotate("muster.dev/preemptable", "true"), &["did you mean preemptible"]);
}

#[test]
fn labels_and_annotations_in_the_wrong_place_draw_warnings() {
    let template = "/spec/pytorchReplicaSpecs/Worker/template";
    let labelled = pytorch().with(template, json!({"metadata": {"labels": {names::QUEUE: "queue"}}}));
    door().warns(labelled.clone(), &["Worker.template.metadata.labels", "on the PyTorchJob itself"]);
    door().accepts(queued(labelled), None);
    door().warns(wrap([batch().label(names::QUEUE, "other")]), &["components[0].template.metadata", "other"]);
    door().warns(
        queued(batch()).annotate("kueue.x-k8s.io/podset-required-topology", "rack"),
        &["pod template"],
    );
    door().warns(
        queued(batch()).annotate(&format!("{}retryLimit", names::POLICY_PREFIX), "1"),
        &["AppWrapper"],
    );
    let narrow =
        Door { config: Config { frameworks: Some(Default::default()), ..Config::default() }, ..door() };
    narrow.warns(queued(object("apps/v1", "Deployment", json!({}))), &["no effect", "wrap it"]);
}

#[test]
fn fractions_and_nulls_are_read_as_kubernetes_reads_them() {
    let container = json!({"resources": {"requests": {"cpu": 0.5, "memory": 1e9}}});
    let mut job = pytorch().with(CONTAINER, container);
    job.pointer_mut(POD).unwrap()["volumes"] = Value::Null;
    job.pointer_mut(CONTAINER).unwrap()["env"] = json!([{"name": "EMPTY", "value": null}]);
    job["metadata"]["creationTimestamp"] = Value::Null;
    door().accepts(wrap([job]), None);
}

#[test]
fn without_the_rights_check_only_listed_kinds_may_be_wrapped() {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}});
    let mut door = door();
    door.accepts(wrap([secret.clone(), batch()]), None);
    door.config.appwrapper.user_rbac_admission_check = false;
    door.accepts(wrap([batch(), ray()]), None);
    door.refuses(wrap([secret, batch()]), None, &["spec.components[0].template.kind", "Secret may not"]);
}

#[test]
fn an_appwrappers_components_cannot_be_changed() {
    let old = door().accepts(wrap([batch()]), None);
    let edited = old.clone().with("/spec/components/0/template/spec", json!({"parallelism": 1}));
    door().refuses(edited, Some(&old), &["spec.components[0].template.spec.parallelism", "it is 2, not 1"]);
    door().refuses(old.clone().with("/spec", json!({"managedBy": "me"})), Some(&old), &["spec.managedBy"]);
    door().refuses(old.clone().label("workload.codeflare.dev/user", "bob"), Some(&old), &["/user", "bob"]);
}

#[test]
fn an_object_that_got_in_anyway_can_be_edited_but_not_made_worse() {
    let old = wrap([pytorch().with(CONTAINER, json!({"name": "main"}))]).annotate(names::HOLD, "maybe");
    door().accepts(old.clone().label("team", "a"), Some(&old));
    door().refuses(old.clone().annotate(names::HANG_TIMEOUT, "x"), Some(&old), &[names::HANG_TIMEOUT]);
}

#[test]
fn a_refusal_stays_short() {
    let containers: Value = (0..200).map(|_| json!({"name": "é".repeat(5000)})).collect();
    let (_, errors) = door().review(pytorch().with(POD, json!({"containers": containers})), None);
    assert!(errors.refusal().unwrap().len() < 2100);
}

#[test]
fn no_damage_to_an_object_makes_the_rules_panic() {
    fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
        match value {
            Value::Object(fields) => fields
                .iter()
                .for_each(|(key, field)| pointers(field, format!("{at}/{}", key.replace('/', "~1")), all)),
            Value::Array(items) => items
                .iter()
                .enumerate()
                .for_each(|(index, item)| pointers(item, format!("{at}/{index}"), all)),
            _ => {}
        }
        all.push(at);
    }
    let junk = [
        json!(null),
        json!(-1),
        json!(i64::MAX),
        json!(""),
        json!("é"),
        json!([]),
        json!([1]),
        json!({}),
        json!(true),
    ];
    let mut refused = 0;
    for sound in
        [wrap([pytorch(), ray()]), queued(pytorch()), queued(batch()), queues::queue(), queues::workload()]
    {
        let mut all = Vec::new();
        pointers(&sound, String::new(), &mut all);
        for (pointer, junk) in
            all.iter().filter(|at| !at.is_empty()).flat_map(|at| junk.iter().map(move |junk| (at, junk)))
        {
            let mut damaged = sound.clone();
            *damaged.pointer_mut(pointer).unwrap() = junk.clone();
            refused += usize::from(!door().review(damaged.clone(), None).1.is_clean());
            door().review(damaged, Some(&sound));
        }
    }
    assert!(refused > 500, "{refused}");
}
