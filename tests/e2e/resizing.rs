//! Elastic gangs, which muster resizes.

use crate::harness::*;

const RESIZE: &str = "muster.dev/resize";
const STOP_AT: &str = "/metadata/annotations/muster.dev~1stop-at";

/// A bare PyTorchJob of Workers with 8 GPUs each, that may grow again at once.
fn gang(name: &str, least: u32, most: u32) -> Value {
    let policy = json!({"minReplicas": least, "maxReplicas": most});
    let spec = json!({"elasticPolicy": policy, "pytorchReplicaSpecs": {"Master": null}});
    resized(pytorch(name, 2, 8).with(json!({"spec": spec})).queued())
}

fn resized(job: Value) -> Value {
    job.annotate(RESIZE, "true").annotate("muster.dev/resize-interval", "1s")
}

fn wrapped(gang: Value) -> Value {
    resized(wrap([gang.with(json!({"metadata": {"labels": null, "annotations": null}}))]))
}

fn writing(job: Value) -> Value {
    job.pod_specs(json!({"volumes": [{"name": "out", "nfs": {"server": "files.example.com", "path": "/"}}]}))
        .containers(json!({"volumeMounts": [{"name": "out", "mountPath": "/out"}]}))
}

fn uids(pods: &[Value]) -> Vec<&str> {
    pods.iter().map(Object::uid).collect()
}

#[test]
fn a_gang_grows_into_idle_room_and_gives_it_to_any_job_of_its_queue() {
    let w = World::new();
    w.nodes([8, 8, 8, 8]);
    let team = w.team("a", 32);
    team.start(job("other", 2, 8));
    team.create(wrapped(gang("gang", 2, 4)).priority("high"));
    let first = team.runs("gang", 2);
    assert_eq!((first[0].env("PET_NNODES"), first[0].env("PET_MAX_RESTARTS")), (Some("2:4"), Some("100")));
    team.finish("other");
    let grown = team.runs("gang", 4);
    assert_eq!(uids(&grown[..2]), uids(&first));

    team.submit(job("too-large", 3, 8));
    team.start(job("small", 1, 8).priority("low"));
    team.undisturbed("gang", &grown[..3]);
    let muster = |command: &str| w.muster(&[command, "-n", &team.name, "gang"]).ok();
    assert_contains(muster("why"), &["3 of at most 4 pods", "Shrank from 4 to 3 pods for small"]);
    assert_contains(muster("describe"), &["24 GPUs (elastic: 2 to 4 pods)", "Grew from 2 to 4 pods"]);
    team.finish("small");
    team.runs("gang", 4);
    team.finish("gang");
    team.reaches("gang", "Succeeded");
    assert_eq!((team.retries("gang"), team.peak_gpus()), (0, 32));
}

#[test]
fn a_lender_waits_out_the_notice_of_the_leaving_pods_across_a_restart() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8]);
    let in_cohort = |queue: Value| queue.with(json!({"spec": {"cohortName": "lab"}}));
    let [team, lender] = [("a", 8), ("b", 16)].map(|(name, gpus)| w.team_with(name, gpus, in_cohort));
    let strict = json!({"spec": {"runPolicy": {"backoffLimit": 0}}});
    let slow = gang("gang", 1, 3).with(strict).simulate("save-time", "forever");
    team.create(slow.annotate("muster.dev/checkpoint-notice", "4m"));
    let pods = team.runs("gang", 3);
    lender.submit(job("owed", 2, 8));
    let deadlines = || Vec::from_iter(team.running("gang").iter().map(|pod| pod.text(STOP_AT).to_owned()));
    let told = until("the spare pods are told", || {
        Some(deadlines()).filter(|all| all.iter().map(String::is_empty).eq([true, false, false]))
    });
    w.controller().kill();
    w.controller().start();
    team.undisturbed("gang", &pods);
    assert_eq!(deadlines(), told);

    // However a leaving pod exits, the job has neither failed nor succeeded.
    team.exit(&pods[1], 75);
    team.exit(&pods[2], 0);
    lender.runs("owed", 2);
    team.undisturbed("gang", &pods[..1]);
    lender.finish("owed");
    assert_eq!(team.runs("gang", 3)[0].uid(), pods[0].uid());
    assert!(!team.workload("gang").holds("Finished") && w.peak_gpus() == 24);
}

#[test]
fn after_a_notice_a_gang_has_succeeded_only_if_every_rank_exits_with_0() {
    let w = World::new();
    w.nodes([8, 8, 8, 8]);
    let team = w.team("a", 32);
    for job in [gang("bare", 2, 2), wrapped(gang("wrapped", 2, 2)).policy("retryLimit", "0")] {
        let job = job.annotate("muster.dev/checkpoint-notice", "4m").simulate("save-time", "forever");
        let (name, mut pods) = (job.name(), team.start(job.clone()));
        let hold = |held: Option<&str>| {
            team.patch(
                job.text("/kind"),
                name,
                json!({"metadata": {"annotations": {"muster.dev/hold": held}}}),
            );
        };
        for code in [75, 0] {
            until("it is seen to run", || team.workload(name).text("/status/gpuTime/activity") == "Running");
            hold(Some("true"));
            until("it has notice", || team.running(name).iter().all(|pod| !pod.text(STOP_AT).is_empty()));
            team.exit(&pods[1], 0);
            keeps("rank 0 goes on saving", || {
                team.running(name).iter().any(|pod| pod.uid() == pods[0].uid())
            });
            team.exit(&pods[0], code);
            if code != 0 {
                team.is_told(name, "hold");
                hold(None);
                pods = team.reruns(name, &pods);
            }
        }
        until("it has succeeded", || team.workload(name).reason("Finished") == "Succeeded");
    }
}

#[test]
fn a_gang_shrinks_as_it_loses_nodes_and_is_requeued_below_its_minimum() {
    let w = World::new();
    w.nodes([8, 8, 8, 8]);
    let team = w.team("a", 32);
    team.create(
        wrapped(gang("gang", 2, 4))
            .policy("retryLimit", "0")
            .pod_specs(json!({"terminationGracePeriodSeconds": 1})),
    );
    let pods = team.runs("gang", 4);
    w.delete("Node", pods[1].node());
    until("its quota follows", || team.usage(GPU) == "24");
    team.undisturbed("gang", &[0, 2, 3].map(|at| pods[at].clone()));

    // The rendezvous host is made again, in the place of the last Worker.
    w.delete("Node", pods[0].node());
    until("its quota follows", || team.usage(GPU) == "16");
    let left = team.runs("gang", 2);
    assert_eq!(
        (left[0].name(), left[0].node(), left[1].uid()),
        ("gang-worker-0", pods[3].node(), pods[2].uid())
    );

    w.delete("Node", pods[2].node());
    team.reaches("gang", "Suspended");
    w.nodes([8, 8]);
    team.runs("gang", 3);
    assert_eq!(team.retries("gang"), 0);
}

#[test]
fn a_new_leader_does_not_blame_a_gang_for_a_pod_that_waits_for_its_fence() {
    let w = World::private(&[]);
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let pods = team.start(writing(gang("gang", 2, 3)));
    w.lose_node(pods[2].node());
    until("its pod is deleted", || {
        team.get("Pod", pods[2].name())["metadata"]["deletionTimestamp"].is_string()
    });
    w.controller().end(rustix::process::Signal::TERM);
    w.controller().start();
    w.kubectl(&["taint", "node", pods[2].node(), "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"])
        .ok();
    until("its quota follows", || team.usage(GPU) == "16");
    team.undisturbed("gang", &pods[..2]);
}

#[test]
fn a_gang_that_writes_checkpoints_needs_no_fence_to_get_over_the_loss_of_its_host_or_its_minimum() {
    let w = World::new();
    w.nodes([8, 8, 8, 8, 8, 8]);
    let team = w.team("a", 48);
    let host = team.start(writing(wrapped(gang("host", 2, 3)).policy("retryLimit", "0")));
    let least = team.start(writing(gang("least", 2, 2)));
    w.lose_node(host[0].node());
    w.lose_node(least[1].node());
    for (name, old) in [("host", host), ("least", least)] {
        until(&format!("{name} runs again"), || {
            let now = team.running(name);
            now.len() == 2 && now.iter().all(|pod| !uids(&old).contains(&pod.uid()))
        });
    }
    assert_eq!(team.retries("host"), 0);
}

#[test]
fn a_gang_with_a_master_grows_only_as_far_as_its_resource_quota() {
    let w = World::new();
    w.nodes([8, 8, 8, 8]);
    let team = w.team("a", 32);
    let hard = |gpus: u32| json!({"hard": {format!("requests.{GPU}"): gpus}});
    team.create(object("ResourceQuota", "cap", hard(24)));
    until("it is counted", || team.get("ResourceQuota", "cap")["status"]["used"].is_object());
    let policy = json!({"spec": {"elasticPolicy": {"minReplicas": 2, "maxReplicas": 4}}});
    team.create(resized(pytorch("gang", 2, 8).with(policy).queued()));
    team.undisturbed("gang", &team.runs("gang", 3));
    until("three pods are charged", || team.usage(GPU) == "24");
    team.patch("ResourceQuota", "cap", json!({"spec": hard(80)}));
    team.undisturbed("gang", &team.runs("gang", 4));
}

#[test]
fn what_cannot_be_resized_is_refused_by_name() {
    let w = World::new();
    let team = w.team("a", 8);
    let with_policy = |policy: Value| gang("gang", 2, 4).with(json!({"spec": {"elasticPolicy": policy}}));
    for (job, named) in [
        (gang("gang", 2, 4).annotate(RESIZE, "yes"), RESIZE),
        (gang("gang", 2, 4).annotate("muster.dev/resize-interval", "soon"), "resize-interval"),
        (resized(job("fixed", 2, 8)), "needs a PyTorchJob with an elasticPolicy"),
        (resized(batch_job("job", 2, 8).queued()), "needs a PyTorchJob with an elasticPolicy"),
        (with_policy(json!({"maxReplicas": null})), "elasticPolicy.maxReplicas"),
        (wrapped(with_policy(json!({"metrics": [{"type": "Resource"}]}))), "elasticPolicy.metrics"),
    ] {
        assert_contains(team.refuses(job), &[named]);
    }
}
