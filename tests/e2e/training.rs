//! Real PyTorch, started by a real `torchrun` in each pod.

mod goodput;

use crate::harness::*;

/// Importing PyTorch in several pods at once is slow on a small machine.
const SECONDS: u64 = 300;

pub const LAUNCH: &str = "torchrun --nnodes=$WORLD_SIZE --node_rank=$RANK --nproc_per_node=1 --rdzv_id=101 \
    --rdzv_endpoint=$MASTER_ADDR:$MASTER_PORT --no-python python -c \"$PROGRAM\"";
pub const ALL_REDUCE: &str = "
import os, torch, torch.distributed as dist
dist.init_process_group('gloo')
value = torch.tensor(int(os.environ['SCALE']) * (dist.get_rank() + 1))
dist.all_reduce(value)
print(f'the sum is {value.item()}.')
dist.destroy_process_group()
";

#[track_caller]
pub fn succeeds(team: &Team, job: &str) -> Value {
    let has_ended = |wrapper: &Value| ["Succeeded", "Failed"].contains(&wrapper.phase());
    let wrapper = within(SECONDS, &format!("{job} has ended"), || Some(team.wrapper(job)).filter(has_ended));
    assert_eq!(wrapper.phase(), "Succeeded", "{}", team.get("Secret", &format!("{job}-muster-logs")));
    wrapper
}

#[test]
#[ignore = "installs PyTorch, and needs user namespaces"]
fn two_gloo_jobs_on_the_same_port_each_all_reduce_to_their_own_sum() {
    let w = World::exec(&tools::pytorch());
    w.nodes([8, 8, 8]);
    let team = w.team("a", 24);
    let jobs = [("three", 3, "1", "the sum is 6."), ("two", 2, "100", "the sum is 300.")];
    for (name, pods, scale, _) in jobs {
        let variables = json!([{"name": "PROGRAM", "value": ALL_REDUCE}, {"name": "SCALE", "value": scale}]);
        let container = json!({"command": ["sh", "-c", LAUNCH], "env": variables});
        team.create(job(name, pods, 4).containers(container).policy("retryLimit", "0"));
    }
    for (name, pods, _, sum) in jobs {
        succeeds(&team, name);
        let logs: Vec<_> = team.pods(name).iter().map(|pod| team.logs(pod.name())).collect();
        assert_eq!(logs.iter().filter(|log| log.contains(sum)).count(), pods as usize, "{logs:#?}");
    }
}

#[test]
#[ignore = "installs PyTorch, and needs user namespaces"]
fn torchrun_reads_a_standalone_elastic_policy_whose_other_texts_are_empty() {
    let w = World::exec(&tools::pytorch());
    w.nodes([8]);
    let team = w.team("a", 8);
    let policy = json!({"standalone": true, "rdzvBackend": "", "rdzvHost": "", "rdzvId": "", "rdzvConf": [{"key": "timeout"}]});
    let spec = json!({"elasticPolicy": policy, "nprocPerNode": "2", "pytorchReplicaSpecs": {"Master": null}});
    let alone = pytorch("alone", 2, 1).with(json!({"spec": spec}));
    let container =
        json!({"command": ["torchrun", "--no-python", "sh", "-c", "echo rank $RANK of $WORLD_SIZE"]});
    team.create(wrap([alone]).containers(container).policy("retryLimit", "0"));
    succeeds(&team, "alone");
    assert_contains(team.logs("alone-worker-0"), &["rank 0 of 2", "rank 1 of 2"]);
}

#[test]
#[ignore = "installs PyTorch and Transformers, and needs user namespaces"]
fn the_python_helper_installs_with_pip_and_passes_its_tests() {
    let (python, folder) = (tools::transformers().join("python"), scratch("helper"));
    // pip builds in the folder that it is given.
    run(command("cp").arg("-r").arg(repository("python")).arg(&folder), "").ok();
    let install = ["-m", "pip", "install", "--no-deps", "--target=installed", "./python"];
    run(command(&python).current_dir(&folder).args(install), "").ok();
    for tests in ["test_checkpointer.py", "test_ranks.py"] {
        let tests = repository("tests/python").join(tests);
        run(command(&python).env("PYTHONPATH", folder.join("installed")).arg(tests), "").ok();
    }
}

/// Submits examples/train.yaml for a new team, with changes to its AppWrapper.
fn example(w: &World, team: &str, change: impl FnOnce(Value) -> Value) -> Team {
    let team = w.team(team, 24);
    let [script, helper, manifest] =
        ["examples/train.py", "python/muster_checkpoint.py", "examples/train.yaml"]
            .map(|path| repository(path).display().to_string());
    let files = ["--from-file", &script, "--from-file", &helper];
    w.kubectl(&[&["-n", &team.name, "create", "configmap", "train-code"], &files[..]].concat()).ok();
    let objects =
        w.kubectl(&["-n", &team.name, "create", "--dry-run=client", "-o=json", "-f", &manifest]).ok();
    let mut objects = serde_json::Deserializer::from_str(&objects).into_iter().flatten();
    team.create(objects.next().unwrap());
    team.create(change(objects.next().unwrap()));
    team
}

/// The master's word after `prefix`, in the last line that has it.
fn logged(team: &Team, prefix: &str) -> Option<String> {
    Some(team.logs("train-master-0").rsplit_once(prefix)?.1.split([':', '\n']).next()?.to_owned())
}

/// Waits until an attempt has saved a checkpoint of its own. Returns the step that it started after.
#[track_caller]
fn makes_progress(team: &Team, attempt: u32) -> u32 {
    within(SECONDS, &format!("attempt {attempt} has saved a checkpoint"), || {
        let start = logged(team, &format!("attempt {attempt}, starts after step "))?;
        // It saves after every fifth step.
        let (start, step): (u32, u32) = (start.parse().unwrap(), logged(team, "\nstep ")?.parse().ok()?);
        (step > start / 5 * 5 + 5).then_some(start)
    })
}

#[test]
#[ignore = "installs PyTorch, and needs user namespaces"]
fn training_ends_on_the_same_value_after_a_killed_rank_a_lost_node_and_a_frozen_rank() {
    let w = World::exec(&tools::pytorch());
    w.nodes([8, 8, 8, 8]);
    let calm = example(&w, "calm", |job| job.containers(json!({"args": ["--pause=0"]})));
    assert_eq!(succeeds(&calm, "train").number("/status/resettingCount"), 0);
    let expected = logged(&calm, "final loss ").unwrap();

    let team = example(&w, "unlucky", |job| job);
    assert_eq!(makes_progress(&team, 1), 0);
    team.order(&team.runs("train", 3)[1], "signal KILL");
    let after_kill = makes_progress(&team, 2);
    assert_eq!(team.retries("train"), 1);

    let lost = team.runs("train", 3)[2].node().to_owned();
    w.lose_node(&lost);
    let after_loss = makes_progress(&team, 3);
    assert!(!nodes_of(&team.runs("train", 3)).contains(&&*lost));
    assert_eq!(team.retries("train"), 1, "a lost node is not the job's fault");

    team.order(&team.runs("train", 3)[1], "signal STOP");
    let hang_timeout =
        |value| team.patch("AppWrapper", "train", json!({}).annotate("muster.dev/hang-timeout", value));
    hang_timeout("10s");
    until("the hang is noticed", || team.retries("train") == 2);
    hang_timeout("5m");
    let after_hang = makes_progress(&team, 4);

    let wrapper = succeeds(&team, "train");
    assert!(0 < after_kill && after_kill < after_loss && after_loss < after_hang);
    assert_eq!(logged(&team, "final loss ").unwrap(), expected);
    let attempts = wrapper.items("/status/attempts");
    assert_eq!((attempts[0].text("/pod"), attempts[0].number("/exitCode")), ("train-worker-0", 137));
    assert_eq!(attempts[1].text("/node"), lost);
    assert_contains(attempts[2].text("/cause"), &["Hang"]);
}
