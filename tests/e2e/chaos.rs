//! Many jobs, while the leader, the API server, nodes and pods fail.
//!
//! `CHAOS_SEED` picks the jobs and the faults. Their timing is the machine's, so runs still differ.

mod checker;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use fastrand::Rng;

use self::checker::{Checker, Plan, Strike};
use crate::harness::*;

const NODES: usize = 7;
const QUOTA: u32 = 16;
const BORROWING_LIMIT: u32 = 8;
const JOB_KINDS: [&str; 3] = ["AppWrapper", "PyTorchJob", "Job"];
/// Jobs arrive no faster than they end, so that faults strike the last as hard as the first.
const MOST_UNFINISHED: usize = 30;
const JOBS_FOR_A_POD_FAULT: usize = 5;

#[test]
#[ignore = "takes two minutes"]
fn short_chaos() {
    Chaos::new().run(100, 2);
}

#[test]
#[ignore = "takes half an hour"]
fn full_chaos() {
    Chaos::new().run(2000, 20);
}

struct Chaos {
    rng: Rng,
    teams: [Team; 3],
    nodes: [String; NODES],
    submitted: usize,
    /// The last version of each job that has ended, by name.
    ended: BTreeMap<String, Value>,
    pods_failed: u32,
    checker: Arc<Mutex<Checker>>,
    _watches: [Watch; 2],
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
        let checker = Arc::new(Mutex::new(Checker::default()));
        let (for_pods, for_workloads) = (checker.clone(), checker.clone());
        let _watches = [
            w.watch("Pod", move |pod, is_gone| for_pods.lock().unwrap().see_pod(pod, is_gone)),
            w.watch("Workload", move |workload, _| for_workloads.lock().unwrap().see_workload(workload)),
        ];
        let (rng, ended) = (Rng::with_seed(seed), BTreeMap::new());
        Self { rng, teams, nodes, submitted: 0, ended, pods_failed: 0, checker, _watches, w }
    }

    fn checker(&self) -> MutexGuard<'_, Checker> {
        self.checker.lock().unwrap()
    }

    /// Each round brings its share of the jobs, and ends with the death of the leader.
    fn run(mut self, jobs: usize, rounds: usize) {
        let began = Instant::now();
        for round in 0..rounds {
            self.submit_amid_pod_faults(jobs / rounds * 3 / 4);
            let (node, since) = (self.nodes[self.rng.usize(..NODES)].clone(), Instant::now());
            self.fail_node(&node);
            self.submit_amid_pod_faults(jobs * (round + 1) / rounds - self.submitted);
            let last_write = Instant::now();
            if round % 5 == 1 {
                self.w.restart_api_server();
            }
            self.replace_leader();
            self.checker().note_new_leader(last_write);
            self.w.revive_node(&node);
            self.checker().note_outage(&node, since);
            self.collect_ended_jobs();
            println!("round {}: {} jobs have ended, {:.0?}", round + 1, self.ended.len(), began.elapsed());
        }
        self.await_every_job();
        self.await_an_empty_cluster();
        let peak = self.check_limits();
        let broken: Vec<_> = self.ended.values().flat_map(|job| self.checker().judge(job)).collect();
        assert!(broken.is_empty(), "{broken:#?}");
        let failed = self.ended.values().filter(|job| checker::succeeded(job) == Some(false)).count();
        let (pods_failed, preempted) = (self.pods_failed, self.checker().preempted());
        assert!(
            pods_failed > 0 && preempted > 0,
            "{pods_failed} pods failed, {preempted} jobs were preempted"
        );
        println!(
            "{jobs} jobs, of which {preempted} were preempted and {failed} failed; {rounds} leaders, {rounds} nodes \
             and {pods_failed} pods lost; at most {peak} GPUs in use; {:.0?}",
            began.elapsed()
        );
    }

    fn submit_amid_pod_faults(&mut self, jobs: usize) {
        for _ in 0..jobs {
            within(240, "one more job ends", || {
                self.keep_replicas_up();
                self.checker().unfinished() < MOST_UNFINISHED
            });
            self.submit();
            if self.submitted.is_multiple_of(JOBS_FOR_A_POD_FAULT) {
                self.fail_pod();
            }
        }
    }

    fn submit(&mut self) {
        let (rng, name) = (&mut self.rng, format!("job-{}", self.submitted));
        let (pods, gpus) =
            rng.choice([(1, 1), (1, 8), (2, 1), (2, 2), (2, 4), (2, 8), (3, 2), (4, 2)]).unwrap();
        let (job, is_gang, retries) = match rng.u8(..10) {
            0 | 1 => (pytorch(&name, pods, gpus).queued(), true, 0),
            // Its controller counts the cluster's faults too.
            2 => (
                sweep(&name, pods, pods, gpus).queued().with(json!({"spec": {"backoffLimit": 100}})),
                false,
                100,
            ),
            _ => (job(&name, pods, gpus).policy("retryLimit", "1"), true, 1),
        };
        let job = job
            .priority(rng.choice(["low", "default", "high"]).unwrap())
            .pod_specs(json!({"terminationGracePeriodSeconds": 2}))
            .simulate("run-time", &format!("{}ms", rng.u32(300..2000)))
            .simulate("stop-delay", &format!("{}ms", rng.u32(..500)));
        let team = &self.teams[rng.usize(..self.teams.len())];
        self.checker().expect(&name, Plan { ranks: pods as usize, is_gang, retries });
        until("the job is accepted", || [201, 409].contains(&team.try_create(job.clone()).code));
        self.submitted += 1;
    }

    fn fail_pod(&mut self) {
        let strike = if self.rng.u8(..4) == 0 { Strike::Eviction } else { Strike::Crash };
        let pick = self.rng.usize(..);
        let running: Vec<_> = self.checker().running.values().cloned().collect();
        let Some(pod) = running.get(pick % running.len().max(1)) else { return };
        self.checker().note_strike(pod, strike);
        let has_failed = match strike {
            Strike::Crash => self.w.order(pod, "exit 1"),
            Strike::Eviction => self.evict(pod),
        };
        self.pods_failed += u32::from(has_failed);
    }

    /// Spares a later pod of the same name.
    fn evict(&self, pod: &Value) -> bool {
        let path = self.w.in_namespace(pod.text("/metadata/namespace")).path("Pod", pod.name()) + "/eviction";
        let same_pod = json!({"deleteOptions": {"preconditions": {"uid": pod.uid()}}});
        let eviction = custom("policy/v1", "Eviction", pod.name(), Value::Null).with(same_pod);
        self.w.send("POST", &path, &eviction).is_ok()
    }

    fn fail_node(&mut self, node: &str) {
        if self.rng.bool() { self.w.lose_node(node) } else { self.w.isolate_node(node) }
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

    /// Notes the jobs that have ended, and deletes those that had last time. That leaves a verdict
    /// time to change, and spares each new leader a list of all the jobs so far.
    fn collect_ended_jobs(&mut self) {
        let is_submitted =
            |job: &Value| job.items("/metadata/ownerReferences").is_empty() && !job.is_deleted();
        for kind in JOB_KINDS {
            for job in self.w.list(kind).into_iter().filter(is_submitted) {
                let verdict = checker::succeeded(&job);
                if let Some(earlier) = self.ended.get(job.name()) {
                    assert_eq!(verdict, checker::succeeded(earlier), "the verdict has changed: {job:#}");
                    self.w.in_namespace(job.text("/metadata/namespace")).delete(kind, job.name());
                }
                if verdict.is_some() {
                    self.ended.insert(job.name().into(), job);
                }
            }
        }
    }

    fn await_every_job(&mut self) {
        while self.ended.len() < self.submitted {
            let before = self.ended.len();
            within(240, &format!("one more job ends, of {}", self.submitted - before), || {
                self.keep_replicas_up();
                std::thread::sleep(Duration::from_secs(2));
                self.collect_ended_jobs();
                self.ended.len() > before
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

    fn await_an_empty_cluster(&mut self) {
        self.collect_ended_jobs();
        for team in &self.teams {
            for kind in JOB_KINDS.iter().chain(&["Workload", "Pod", "Service", "Secret"]) {
                within(240, &format!("no {kind} is left in {}", team.name), || team.list(kind).is_empty());
            }
        }
    }
}
