//! What the webhooks refuse, warn about and convert, as a submitter sees it.

use crate::harness::*;

#[test]
fn what_could_never_run_is_refused_with_its_path_and_value() {
    let w = World::new();
    let team = w.team("a", 8);
    let refuses = |object, parts: &[&str]| assert_contains(team.refuses(object), parts);
    let limit = |amount| json!({"resources": {"limits": {"memory": amount}}});
    refuses(job("train", 1, 1).containers(limit("16GB")), &["containers[0].resources.limits", "16GB"]);
    refuses(
        job("train", 1, 1).containers(json!({"name": "main"})),
        &["Master.template.spec.containers", "pytorch"],
    );
    refuses(job("train", 1, 1).pod_specs(json!({"nodeSelecter": {}})), &["nodeSelecter"]);
    refuses(job("train", 1, 1).policy("retryLimit", "many"), &["retryLimit", "many"]);
    refuses(pytorch("9lives", 1, 1), &["metadata.name", "9lives"]);
    refuses(
        wrap([pod("stray", 1).with(json!({"metadata": {"namespace": "kube-system"}}))]),
        &["metadata.namespace", "kube-system"],
    );
    let understated = json!({"podSets": [{"path": "template.spec.template", "replicas": 1}]});
    refuses(
        wrap([batch_job("batch", 4, 1)]).with_at("/spec/components/0", understated),
        &["podSets[0]", "4"],
    );
    refuses(
        w.cluster_queue("b", &[(&w.name, 8)]).with_at(GPU_QUOTA, json!({"borrowingLimit": "1"})),
        &["borrowingLimit"],
    );

    assert_contains(team.warns(job("train", 1, 1).containers(limit("512m"))), &["512m", "512Mi"]);
    let grown = job("train", 2, 1)["spec"].clone();
    assert_contains(
        team.try_patch("AppWrapper", "train", json!({"spec": grown})).refusal(),
        &["spec.components"],
    );
}

#[test]
fn a_submitter_can_wrap_only_what_they_could_create() {
    let w = World::new();
    let team = w.team("a", 8);
    let rule = |group, resource| json!({"apiGroups": [group], "resources": [resource], "verbs": ["create"]});
    let rules = [rule("workload.codeflare.dev", "appwrappers"), rule("kubeflow.org", "pytorchjobs")];
    team.create(object("Role", "submit", Value::Null).with(json!({"rules": rules})));
    let binding = json!({"roleRef": {"kind": "Role", "name": "submit"}, "subjects": [{"kind": "User", "name": "researcher"}]});
    team.create(object("RoleBinding", "submit", Value::Null).with(binding));
    let researcher = team.as_user("researcher");
    until("the role applies", || researcher.try_create(job("allowed", 1, 1)).is_ok());
    assert_contains(
        researcher.refuses(wrap([pod("sneaky", 1)])),
        &["spec.components[0]", "researcher", "pods"],
    );
}

#[test]
fn with_the_access_check_off_only_workload_kinds_can_be_wrapped_and_a_dead_webhook_admits_none() {
    let w = World::configured("appwrapper: {userRBACAdmissionCheck: false, defaultQueueName: usual}");
    let team = w.namespace("a");
    let unlabelled = wrap([pod("plain", 1)]).with(json!({"metadata": {"labels": null}}));
    assert_eq!(team.create(unlabelled)["metadata"]["labels"][QUEUE], "usual");
    assert_contains(
        team.refuses(wrap([object("ServiceAccount", "root", Value::Null), pod("other", 1)])),
        &["ServiceAccount"],
    );
    w.controller().kill();
    assert_eq!(team.try_create(wrap([pod("unchecked", 1)])).code, 500);
}

#[test]
fn queues_read_the_same_in_both_versions_and_ignored_fields_draw_a_warning() {
    let w = World::new();
    let old = json!({"apiVersion": "kueue.x-k8s.io/v1beta1", "spec": {"cohort": w.name, "flavorFungibility": {"whenCanBorrow": "Borrow"}}});
    w.create(w.flavor(&w.name));
    let team = w.team_of(w.cluster_queue("a", &[(&w.name, 8)]).with(old));
    let queue = team.gains("ClusterQueue", &team.name, "Active");
    assert_eq!(
        (queue.text("/spec/cohortName"), queue.text("/spec/flavorFungibility/whenCanBorrow")),
        (&*w.name, "MayStopSearch")
    );
    assert_eq!(w.get("kueue.x-k8s.io/v1beta1/ClusterQueue", &team.name).text("/spec/cohort"), w.name);
    until("the old name of the usage is served", || {
        team.get("kueue.x-k8s.io/v1beta1/LocalQueue", "default-queue").text("/status/flavorUsage/0/name")
            == w.name
    });

    let ignored = json!({"spec": {"runPolicy": {"schedulingPolicy": {"minAvailable": 1}}}});
    assert_contains(team.warns(pytorch("train", 1, 0).with(ignored)), &["minAvailable"]);
    assert_eq!(team.get("PyTorchJob", "train").number("/spec/runPolicy/schedulingPolicy/minAvailable"), 1);
}
