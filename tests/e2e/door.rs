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

#[test]
fn applying_an_unchanged_job_again_conflicts_with_nothing_and_undoes_nothing() {
    let w = World::new();
    w.nodes([8]);
    let tolerations = json!({"spec": {"tolerations": [{"key": "flavors", "operator": "Exists"}]}});
    w.create(w.flavor(&w.name).with(tolerations));
    let team = w.team_with("a", 8, |queue| queue.with(json!({"spec": {"stopPolicy": "Hold"}})));
    let own =
        json!({"nodeSelector": {"world": w.name}, "tolerations": [{"key": "own", "operator": "Exists"}]});
    let suspend = |suspend| json!({"suspend": suspend});
    let jobs = [
        job("wrapper", 1, 1).with(json!({"metadata": {"labels": null, "annotations": null}})),
        job("suspended-wrapper", 1, 1).with_at("/spec", suspend(true)),
        pytorch("torch", 1, 1).queued().with(json!({"spec": {"runPolicy": suspend(false)}})),
        pytorch("suspended-torch", 1, 1).queued().with(json!({"spec": {"runPolicy": suspend(true)}})),
        batch_job("batch", 1, 1).queued().with_at("/spec", suspend(false)),
        batch_job("suspended-batch", 1, 1).queued().with_at("/spec", suspend(true)),
    ]
    .map(|job| job.pod_specs(own.clone()));
    let file = w.file("jobs.json", json!({"apiVersion": "v1", "kind": "List", "items": jobs}).to_string());
    let apply = || w.kubectl(&["apply", "--server-side", "-n", &team.name, "-f", &file]).ok();
    let stored = || jobs.each_ref().map(|job| team.get(job.text("/kind"), job.name()));
    let changes_nothing = || {
        let specs = || stored().map(|job| (job.number("/metadata/generation"), job["spec"].clone()));
        let before = specs();
        apply();
        assert_eq!(specs(), before);
    };
    let stop = |policy| w.patch("ClusterQueue", &team.name, json!({"spec": {"stopPolicy": policy}}));
    apply();
    changes_nothing();

    stop("None");
    until("all start, while their file is applied without a pause", || {
        apply();
        team.list("Pod").len() == jobs.len()
    });
    jobs.iter().for_each(|job| _ = team.runs(job.name(), 1));
    changes_nothing();
    changes_nothing();

    stop("HoldAndDrain");
    until("all are back in the queue", || team.list("Workload").iter().all(|it| !it.holds("QuotaReserved")));
    until("the batch Jobs have their own templates back", || {
        team.list("Job").iter().all(|job| job.items("/spec/template/spec/schedulingGates").is_empty())
    });
    changes_nothing();
}

#[test]
fn gpus_outside_every_queue_draw_a_warning_and_are_counted() {
    let w = World::new();
    w.nodes([8]);
    let (team, queueless) = (w.team("a", 8), w.namespace("b"));
    for work in [batch_job("batch", 1, 1), pytorch("torch", 1, 1), pod("pod", 1)] {
        assert_contains(team.warns(work), &["outside every queue"]);
    }
    assert_eq!([team.warns(batch_job("no-gpus", 1, 0)), queueless.warns(batch_job("batch", 1, 1))], [""; 2]);
    team.start(job("queued", 1, 4));
    let unqueued = || w.controller().metric("muster_gpus_unqueued", &[("namespace", &team.name)]);
    until("three GPUs are counted", || unqueued() == Some(3.0));
    team.finish("batch");
    until("two are left", || unqueued() == Some(2.0));
}

#[test]
fn in_the_sample_set_up_no_job_gets_round_its_queue_even_while_muster_is_down() {
    let w = World::private(&[]);
    w.kubectl(&["apply", "-f", repository("config/samples/one-team.yaml").to_str().unwrap()]).ok();
    let team = Team::new(&w.cluster, "research".into());
    for job in [batch_job("batch", 1, 8), pytorch("torch", 1, 8), batch_job("empty", 1, 8).label(QUEUE, "")] {
        assert_eq!(team.submit(job).text("/spec/queueName"), "default-queue");
    }
    assert_contains(team.refuses(batch_job("copied", 1, 8).label(WRAPPER, "other")), &["did not create"]);
    w.controller().kill();
    assert_eq!(team.try_create(batch_job("unseen", 1, 8)).code, 500);
}

#[test]
fn a_copied_appwrapper_label_lets_no_job_past_its_quota() {
    let w = World::new();
    w.nodes([8]);
    let team = w.team("a", 1);
    let suspended = |name| batch_job(name, 1, 8).with(json!({"spec": {"suspend": true}}));
    for job in [
        suspended("own").label(WRAPPER, "copied"),
        suspended("pods").templates(json!({}).label(WRAPPER, "copied")),
    ] {
        let name = job.name().to_owned();
        team.create(job);
        team.patch("Job", &name, json!({}).queued());
        until("it has a Workload", || !team.workload(&name).is_null());
        assert_eq!(team.patch("Job", &name, json!({"spec": {"suspend": false}}))["spec"]["suspend"], true);
    }
    let parent = team.create(object("ConfigMap", "pipeline", Value::Null));
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "pipeline", "uid": parent.uid(), "controller": true});
    let owned =
        |job: Value| job.label(WRAPPER, "copied").with(json!({"metadata": {"ownerReferences": [owner]}}));
    team.create(owned(suspended("forged")));
    assert_contains(team.try_patch("Job", "forged", json!({}).queued()).refusal(), &[QUEUE]);
    team.start(owned(job("owned", 1, 1)));
}
