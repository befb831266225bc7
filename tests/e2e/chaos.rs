//! Many jobs, while the leader, the API server, nodes and pods fail.
//!
//! `CHAOS_SEED` picks the jobs and the faults. Their timing is the machine's, so runs still differ.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::harness::*;

const NODES: usize = 7;
const QUOTA: u32 = 16;
const BORROWING_LIMIT: u32 = 8;
const JOB_KINDS: [&str; 3] = ["AppWrapper", "PyTorchJob", "Job"];

#[test]
#[ignore = "takes two minutes"]
fn short_chaos() {
    Chaos::new().run(30, 2);
}

#[test]
#[ignore = "takes ten minutes"]
fn full_chaos() {
    Chaos::new().run(300, 20);
}

struct Chaos {
    rng: Rng,
    teams: [Team; 3],
    nodes: [String; NODES],
    /// The team, kind and name of each job.
    jobs: Vec<(usize, String, String)>,
    pods_failed: u32,
    nodes_failed: u32,
    w: World,
}

impl Chaos {
    fn new() -> Self {
        let seed =
            std::env::var("CHAOS_SEED").map_or(1, |seed| seed.parse().expect("CHAOS_SEED is a number"));
        println!("CHAOS_SEED={seed}");
        let w = World::private(&["--leader-elect"]);
        w.add_controller(&["--leader-elect"]);
        let preemption = json!({"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": "Any"});
        let sharing = |queue: Value| {
            let queue = queue.with_at(GPU_QUOTA, json!({"borrowingLimit": BORROWING_LIMIT}));
            queue.with(json!({"spec": {"cohortName": "all", "preemption": preemption}}))
        };
        let teams = ["a", "b", "c"].map(|name| w.team_with(name, QUOTA, sharing));
        let nodes = w.nodes([8; NODES]);
        Self { rng: Rng::with_seed(seed), teams, nodes, jobs: Vec::new(), pods_failed: 0, nodes_failed: 0, w }
    }

    /// Each round brings its share of the jobs, and ends with the death of the leader.
    fn run(mut self, jobs: usize, rounds: usize) {
        let began = Instant::now();
        for round in 0..rounds {
            (0..jobs / rounds).for_each(|_| self.submit());
            let node = self.nodes[self.rng.usize(..NODES)].clone();
            for beat in 0..8 {
                std::thread::sleep(Duration::from_millis(self.rng.u64(200..1200)));
                match beat {
                    2 => self.fail_node(&node),
                    _ => self.fail_pod(),
                }
            }
            if round % 5 == 1 {
                self.w.restart_api_server();
            }
            self.replace_leader();
            self.w.revive_node(&node);
        }
        self.await_every_job();
        let peak = self.check_limits();
        self.delete_everything();
        let Self { pods_failed, nodes_failed, .. } = self;
        assert!(pods_failed > 0, "no pod ever ran");
        println!(
            "{jobs} jobs, {rounds} leaders killed, {pods_failed} pods and {nodes_failed} nodes failed, \
             at most {peak} GPUs in use, {:.0?}",
            began.elapsed()
        );
    }

    fn submit(&mut self) {
        let (rng, name) = (&mut self.rng, format!("job-{}", self.jobs.len()));
        let (pods, gpus) = rng.choice([(1, 1), (1, 8), (2, 2), (2, 8), (3, 4), (4, 2), (4, 4)]).unwrap();
        let job = match rng.u8(..10) {
            0 => pytorch(&name, pods, gpus).queued(),
            1 => batch_job(&name, pods, gpus).queued().with(json!({"spec": {"backoffLimit": 100}})),
            _ => job(&name, pods, gpus).policy("retryLimit", "100"),
        };
        let job = job
            .priority(rng.choice(["low", "default", "high"]).unwrap())
            .pod_specs(json!({"terminationGracePeriodSeconds": 2}))
            .simulate("run-time", &format!("{}ms", rng.u32(500..4000)))
            .simulate("stop-delay", &format!("{}ms", rng.u32(..1000)));
        let team = rng.usize(..self.teams.len());
        until("the job is accepted", || [201, 409].contains(&self.teams[team].try_create(job.clone()).code));
        self.jobs.push((team, job.text("/kind").to_owned(), name));
    }

    fn fail_pod(&mut self) {
        let (pick, is_eviction) = (self.rng.usize(..), self.rng.u8(..4) == 0);
        let running: Vec<_> = self.w.list("Pod").into_iter().filter(|pod| pod.phase() == "Running").collect();
        if let Some(pod) = running.get(pick % running.len().max(1)) {
            let has_failed =
                if is_eviction { self.w.evict(pod).is_ok() } else { self.w.order(pod, "exit 1") };
            self.pods_failed += u32::from(has_failed);
        }
    }

    fn fail_node(&mut self, node: &str) {
        if self.rng.bool() {
            self.w.lose_node(node)
        } else {
            self.w.isolate_node(node)
        }
        self.nodes_failed += 1;
    }

    /// Does what a Deployment would: starts again each replica that has ended.
    fn keep_replicas_up(&self) {
        for replica in self.w.controllers().iter().filter(|replica| replica.exit_status().is_some()) {
            assert!(!replica.log().contains("panicked"), "a replica panicked");
            replica.start();
        }
    }

    fn replace_leader(&self) {
        let await_leader = || {
            until("a replica leads", || {
                self.keep_replicas_up();
                self.w.controllers().into_iter().find(|replica| replica.leads())
            })
        };
        await_leader().kill();
        await_leader();
    }

    fn await_every_job(&self) {
        let mut left: Vec<_> = self.jobs.iter().collect();
        while !left.is_empty() {
            let before = left.len();
            within(240, &format!("one more job ends, of {left:?}"), || {
                self.keep_replicas_up();
                let has_ended = |(team, kind, name): &(usize, String, String)| {
                    let job = self.teams[*team].get(kind, name);
                    // A bare PyTorchJob has no retries. The others have more than they can need.
                    assert!(
                        kind == "PyTorchJob" || !(job.phase() == "Failed" || job.holds("Failed")),
                        "{job:#}"
                    );
                    job.phase() == "Succeeded"
                        || ["Succeeded", "Failed", "Complete"].iter().any(|end| job.holds(end))
                };
                left.retain(|job| !has_ended(job));
                std::thread::sleep(Duration::from_secs(1));
                left.len() < before
            });
        }
        for team in &self.teams {
            until("the quota is back", || team.usage(GPU) == "0");
        }
    }

    /// Returns the most GPUs in use at once. A pod counts from the moment that it is pinned to a node.
    fn check_limits(&self) -> i64 {
        let peak = |chosen: &dyn Fn(&Holding) -> bool| {
            self.w.history.peak_gpus(|pod| !pod.node.is_empty() && chosen(pod))
        };
        for node in &self.nodes {
            let most = peak(&|pod| pod.node == *node);
            assert!(most <= 8, "{node} held {most} GPUs");
        }
        for Team { name, .. } in &self.teams {
            let most = peak(&|pod| pod.namespace == *name);
            assert!(most <= (QUOTA + BORROWING_LIMIT).into(), "{name} held {most} GPUs");
        }
        let most = peak(&|_| true);
        assert!(most > QUOTA.into() && most <= (3 * QUOTA).into(), "the cohort held {most} GPUs");
        most
    }

    fn delete_everything(&self) {
        self.jobs.iter().for_each(|(team, kind, name)| self.teams[*team].delete(kind, name));
        for team in &self.teams {
            for kind in JOB_KINDS.iter().chain(&["Workload", "Pod", "Service", "Secret"]) {
                within(240, &format!("no {kind} is left in {}", team.name), || team.list(kind).is_empty());
            }
        }
    }
}
