//! Other projects' kinds, queued bare. Their operators do not run: each test plays that part.

pub mod stand_in;

use stand_in::*;

use crate::harness::*;

const RAY_JOB: &str = "ray.io/v1/RayJob";

#[test]
fn kinds_whose_operators_come_after_muster_are_queued_placed_preempted_and_restored() {
    let w = World::private(&[]);
    w.nodes([8, 8]);
    let team = w.team_with("a", 16, preempting);
    let role = |gpus| json!({"replicas": 1, "template": template(gpus)});
    let cluster = json!({"headGroupSpec": {"template": template(8)}, "workerGroupSpecs": [role(8).with(json!({"groupName": "gpu"}))]});
    let ended = ended("Succeeded");
    let cases = [
        (
            "kubeflow.org/v1/TFJob",
            json!({"tfReplicaSpecs": {"Chief": role(8), "Worker": role(8)}}),
            vec!["/spec/tfReplicaSpecs/Chief/template", "/spec/tfReplicaSpecs/Worker/template"],
            ended.clone(),
        ),
        (
            "kubeflow.org/v2beta1/MPIJob",
            json!({"mpiReplicaSpecs": {"Launcher": role(8), "Worker": role(8)}}),
            vec!["/spec/mpiReplicaSpecs/Launcher/template", "/spec/mpiReplicaSpecs/Worker/template"],
            ended,
        ),
        (
            RAY_JOB,
            json!({"shutdownAfterJobFinishes": true, "rayClusterSpec": cluster}),
            vec![
                "/spec/rayClusterSpec/headGroupSpec/template",
                "/spec/rayClusterSpec/workerGroupSpecs/0/template",
                "/spec/submitterPodTemplate",
            ],
            json!({"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}),
        ),
    ];
    for (kind, spec, templates, last_status) in cases {
        let plain = kind.rsplit_once('/').unwrap().1;
        let name = &plain.to_lowercase();
        install(&w, kind);
        let queued = team.create(of_kind(kind, name, spec).queued());
        assert!(is_suspended(&queued));
        make_pods(&team, &becomes(&team, kind, name, false), 0, &templates);
        let pods = team.runs(name, templates.len());
        assert_ne!(pods[0].node(), pods[1].node());

        let urgent = format!("urgent-{name}");
        team.submit(job(&urgent, 2, 8).priority("high"));
        let stopped = becomes(&team, kind, name, true);
        assert_eq!(stopped.pointer(templates[1]), queued.pointer(templates[1]), "{kind}");
        team.waits(&[&urgent]);
        pods.iter().for_each(|pod| team.delete("Pod", pod.name()));
        team.runs(&urgent, 2);
        team.finish(&urgent);

        make_pods(&team, &becomes(&team, kind, name, false), 0, &templates);
        team.reruns(name, &pods);
        let described = w.muster(&["describe", name, "-n", &team.name]).ok();
        assert_contains(described, &[plain, "Attempt 1 ended: preempted by urgent", pods[0].name()]);
        team.finish(name);
        report(&team, kind, name, last_status);
        until("it has ended", || {
            team.workload(name).reason("Finished") == "Succeeded" && team.usage(GPU) == "0"
        });
    }
    assert_eq!(team.peak_gpus(), 16);

    let endless = custom("ray.io/v1", "RayJob", "endless", json!({"rayClusterSpec": cluster})).queued();
    assert_contains(team.refuses(endless.clone()), &["spec.shutdownAfterJobFinishes"]);
    team.submit(endless.with(json!({"spec": {"shutdownAfterJobFinishes": true}})));
    until("it is charged", || team.usage(GPU) == "16");
    w.delete("CustomResourceDefinition", "rayjobs.ray.io");
    team.start(job("after", 2, 8));
}

#[test]
fn a_job_that_a_queued_job_makes_is_not_charged_again_and_a_forged_one_is() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8]);
    let team = w.team("a", 16);
    install(&w, JOBSET);
    let jobs = json!([{"name": "ranks", "template": {"spec": {"parallelism": 2, "completions": 2, "template": template(8)}}}]);
    team.create(
        custom("jobset.x-k8s.io/v1alpha2", "JobSet", "set", json!({"replicatedJobs": jobs})).queued(),
    );
    let set = becomes(&team, JOBSET, "set", false);
    let child = |name| {
        owned_by(object("Job", name, set["spec"]["replicatedJobs"][0]["template"]["spec"].clone()), &set)
            .queued()
    };
    assert_eq!(team.create(child("set-ranks-0"))["metadata"]["labels"]["muster.dev/part-of"], "set");
    let pods = team.runs("set-ranks-0", 2);

    let rules = json!([{"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["create", "patch"]}]);
    team.create(object("Role", "jobs", Value::Null).with(json!({"rules": rules})));
    let binding =
        json!({"roleRef": {"kind": "Role", "name": "jobs"}, "subjects": [{"kind": "User", "name": "ada"}]});
    team.create(object("RoleBinding", "jobs", Value::Null).with(binding));
    let ada = team.as_user("ada");
    let forged = owned_by(batch_job("forged", 1, 8), &set).queued();
    assert!(is_suspended(
        &until("the role applies", || Some(ada.try_create(forged.clone())).filter(Reply::is_ok)).object()
    ));
    let labelled = forged.with(json!({"metadata": {"name": "labelled"}})).label("muster.dev/part-of", "set");
    assert_contains(ada.refuses(labelled), &["did not create this object"]);
    ada.patch("Job", "forged", json!({"spec": {"suspend": false}}));

    w.controller().kill();
    w.controller().start();
    team.undisturbed("set-ranks-0", &pods);
    assert_eq!((team.list("Workload").len(), team.peak_gpus(), team.pods("forged").len()), (1, 16, 0));
}
