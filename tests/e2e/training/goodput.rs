//! Real PyTorch loses no step to a preemption, a time limit or a resize.

use super::{SECONDS, example, succeeds};
use crate::harness::*;

/// The words after `prefix`, in the lines of a log that start with it.
fn words<'a>(log: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    log.lines().filter_map(move |line| line.strip_prefix(prefix)?.split([':', ',']).next())
}

fn steps(log: &str) -> Vec<u32> {
    words(log, "step ").filter_map(|step| step.parse().ok()).collect()
}

/// Waits until the pod has logged a step after the last line that has `mark`.
#[track_caller]
fn trains(team: &Team, pod: &str, mark: &str) {
    within(SECONDS, &format!("{pod} takes a step after {mark:?}"), || {
        team.logs(pod).rsplit_once(mark).is_some_and(|(_, since)| !steps(since).is_empty())
    });
}

#[test]
#[ignore = "installs PyTorch, and needs user namespaces"]
fn a_job_that_is_preempted_twice_and_requeued_at_its_limit_repeats_no_step() {
    // It saves only on notice, and hurries in its fourth attempt. A pod's log has the earlier attempts' too.
    const SCRIPT: &str = "log=/checkpoints/$RANK.log; touch $log; tail -n +1 -f $log &
        torchrun /code/train.py --checkpoint=/checkpoints/train.pt --steps=300 --save-every=0 \
            --pause=$([ $MUSTER_ATTEMPT -lt $HURRY ] && echo 1 || echo 0) >>$log 2>&1
        code=$?; sleep 2; exit $code";
    let two_pods = |job: Value, hurry: u32| {
        job.with_at("/spec/components/0/template/spec/pytorchReplicaSpecs/Worker", json!({"replicas": 1}))
            .containers(json!({"command": ["sh", "-c", format!("HURRY={hurry}; {SCRIPT}")]}))
            .policy("retryLimit", "0")
    };
    let w = World::exec(&tools::pytorch());
    w.nodes([8, 8]);
    let calm = example(&w, "calm", |job| two_pods(job, 1));
    succeeds(&calm, "train");

    let team = example(&w, "unlucky", |job| {
        two_pods(job, 4)
            .annotate("muster.dev/checkpoint-notice", "30s")
            .annotate("muster.dev/requeue-at-limit", "true")
    });
    w.patch("ClusterQueue", &team.name, preempting(json!({})));
    for attempt in [1, 2] {
        trains(&team, "train-master-0", &format!("attempt {attempt},"));
        let urgent = format!("urgent-{attempt}");
        team.start(job(&urgent, 2, 8).priority("high"));
        if attempt == 2 {
            team.patch("AppWrapper", "train", json!({}).label("kueue.x-k8s.io/max-exec-time-seconds", "75"));
            until("it has its limit", || {
                team.workload("train").number("/spec/maximumExecutionTimeSeconds") == 75
            });
        }
        team.finish(&urgent);
    }
    let wrapper = succeeds(&team, "train");
    let causes: Vec<_> = wrapper.items("/status/attempts").iter().map(|it| it.text("/cause")).collect();
    assert_eq!(causes[..3], ["Suspended", "Suspended", "TimeLimit"]);

    let [log, undisturbed] = [&team, &calm].map(|team| team.logs("train-master-0"));
    assert_eq!(steps(&log), Vec::from_iter(1..=300), "{log}");
    assert_eq!(words(&log, "weights ").last().unwrap(), words(&undisturbed, "weights ").last().unwrap());
    println!("it saved steps {:?}", Vec::from_iter(words(&log, "muster: saved step ")));
}

#[test]
#[ignore = "installs PyTorch, and needs user namespaces"]
fn an_elastic_job_goes_from_two_pods_to_four_and_back_and_finishes() {
    // It saves only when it is stopped, and hurries once it has been large.
    const SCRIPT: &str = "[ $WORLD_SIZE = 4 ] && touch /checkpoints/grown
        pause=$([ $WORLD_SIZE = 2 -a -e /checkpoints/grown ] && echo 0 || echo 1)
        exec python train.py --checkpoint=/checkpoints/train.pt --steps=600 --save-every=0 --pause=$pause";
    let w = World::exec(&tools::pytorch());
    w.nodes([1, 1, 1, 1]);
    let team = w.team("a", 4);
    let claim = json!({"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}});
    team.create(object("PersistentVolumeClaim", "checkpoints", claim));
    team.start(job("before", 2, 1));
    let code = repository("examples").display().to_string();
    let flags = "--name train --queue default-queue --image pytorch/pytorch --pods 2:4 --gpus 1 --notice 2m --retries 0 \
        --volume checkpoints:/checkpoints --env OMP_NUM_THREADS=1 -- --rdzv-conf=last_call_timeout=5 --no-python sh -c";
    let words_of_it = ["submit", "-n", &team.name, "--code", &code].into_iter().chain(flags.split(' '));
    w.muster(&Vec::from_iter(words_of_it.chain([SCRIPT]))).ok();
    team.patch("AppWrapper", "train", json!({}).annotate("muster.dev/resize-interval", "1s"));
    let first = team.runs("train", 2);
    trains(&team, "train-worker-0", " of 2,");

    team.finish("before");
    trains(&team, "train-worker-0", " of 4,");
    team.start(job("after", 2, 1));
    let wrapper = succeeds(&team, "train");
    assert!(wrapper.items("/status/attempts").is_empty(), "{wrapper}");
    for pod in first {
        let now = team.get("Pod", pod.name());
        assert_eq!((now.uid(), now.number("/status/containerStatuses/0/restartCount")), (pod.uid(), 0));
    }
    let log = team.logs("train-worker-0");
    let mut sizes = Vec::from_iter(words(&log, "rank ").filter_map(|rank| rank.split(" of ").nth(1)));
    // The two pods that join may do so in different rounds.
    sizes.retain(|size| *size != "3");
    sizes.dedup();
    assert_eq!((sizes, steps(&log)), (vec!["2", "4", "2"], Vec::from_iter(1..=600)), "{log}");
    println!("its rounds: {:#?}", Vec::from_iter(log.lines().filter(|line| line.starts_with("rank "))));
}
