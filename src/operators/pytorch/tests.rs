use serde_json::json;

use super::*;
use crate::api::time;
use crate::model::{Exit, PodPhase, Span};

/// A job and a cluster that carries out its plans.
struct World {
    job: PyTorchJob,
    pods: BTreeMap<String, (Pod, Value)>,
    services: BTreeMap<Name, Value>,
    autoscaler: Option<Value>,
    admitted: Option<BTreeMap<String, u32>>,
    success_grace: Option<Span>,
    is_done: bool,
    now: Time,
    wake_at: Option<Time>,
    made: u32,
    status_writes: u32,
    events: Vec<&'static str>,
    deleted: bool,
}

fn role(replicas: u32, restart: &str) -> Value {
    let container = json!({"name": "pytorch", "image": "trainer", "env": [{"name": "OWN", "value": "1"}]});
    json!({"replicas": replicas, "restartPolicy": restart, "template": {"spec": {"containers": [container]}}})
}

impl World {
    /// A master and two workers, with `change` merged into the spec. Nothing has been done yet.
    fn before(restart: &str, change: Value) -> Self {
        let now = Time::from_timestamp(1_000_000, 0).unwrap();
        let mut spec =
            json!({"pytorchReplicaSpecs": {"Master": role(1, restart), "Worker": role(2, restart)}});
        json_patch::merge(&mut spec, &change);
        let metadata = json!({"name": "job", "namespace": "team", "generation": 1, "creationTimestamp": time::from_model(now)});
        Self {
            job: serde_json::from_str(&json!({"metadata": metadata, "spec": spec}).to_string()).unwrap(),
            pods: BTreeMap::new(),
            services: BTreeMap::new(),
            autoscaler: None,
            admitted: None,
            success_grace: None,
            is_done: false,
            now,
            wake_at: None,
            made: 0,
            status_writes: 0,
            events: Vec::new(),
            deleted: false,
        }
    }

    fn running(restart: &str, change: Value) -> Self {
        let mut world = Self::before(restart, change);
        world.start_all();
        world
    }

    fn plan(&self) -> Plan {
        let pods: Vec<_> = self.pods.values().map(|(pod, _)| pod).collect();
        let services: Vec<_> = self.services.keys().cloned().collect();
        let (has_autoscaler, admitted) = (self.autoscaler.is_some(), self.admitted.as_ref());
        let seen = Seen {
            job: &self.job,
            pods: &pods,
            collected: &[],
            success_grace: self.success_grace,
            is_done: self.is_done,
            services: &services,
            has_autoscaler,
            admitted,
            workers: None,
        };
        step(&seen, &Config::default(), self.now)
    }

    /// Steps until a plan does nothing. A status that comes first ends its step, as a crash might.
    fn settle(&mut self) {
        for _ in 0..10 {
            let mut plan = self.plan();
            self.wake_at = plan.wake_at.take();
            self.deleted |= std::mem::take(&mut plan.delete_job) && !plan.status_first;
            if plan == Plan::default() {
                return;
            }
            self.events.extend(plan.events.iter().map(|note| note.reason));
            if let Some(status) = plan.status.take() {
                self.job.status = Some(status);
                self.status_writes += 1;
            }
            if !plan.status_first {
                self.carry_out(plan);
            }
        }
        panic!("it does not settle: {:?}", self.plan());
    }

    fn carry_out(&mut self, plan: Plan) {
        let name = |body: &Value| body["metadata"]["name"].as_str().unwrap().to_owned();
        for NewPod { body, .. } in plan.create_pods {
            self.made += 1;
            let pod = Pod {
                name: name(&body).into(),
                uid: self.made.to_string().into(),
                created: self.now,
                ..Pod::default()
            };
            assert!(self.pods.insert(name(&body), (pod, body)).is_none());
        }
        self.services.extend(plan.create_services.into_iter().map(|body| (name(&body).into(), body)));
        self.services.retain(|name, _| !plan.delete_services.contains(name));
        self.pods.retain(|_, (pod, _)| !plan.delete_pods.contains(&pod.name));
        self.autoscaler =
            plan.apply_autoscaler.or(self.autoscaler.take()).filter(|_| !plan.delete_autoscaler);
    }

    fn change(&mut self, name: &str, change: impl FnOnce(&mut Pod, Time)) {
        change(&mut self.pods.get_mut(&format!("job-{name}")).unwrap().0, self.now);
        self.settle();
    }

    fn start(&mut self, name: &str) {
        self.change(name, |pod, now| (pod.phase, pod.started) = (PodPhase::Running, Some(now)));
    }

    fn start_all(&mut self) {
        self.settle();
        for name in self.names() {
            self.start(&name);
        }
    }

    fn exit(&mut self, name: &str, code: i32) {
        self.change(name, |pod, now| {
            pod.phase = if code == 0 { PodPhase::Succeeded } else { PodPhase::Failed };
            pod.exits = vec![Exit { container: "pytorch".into(), code, at: Some(now), ..Exit::default() }];
        });
    }

    /// Looks at the job only when it asked to be woken.
    fn wait(&mut self, seconds: i64) {
        let until = self.now + Span::seconds(seconds);
        while let Some(wake_at) = self.wake_at.filter(|wake_at| *wake_at <= until) {
            self.now = wake_at;
            self.settle();
        }
        self.now = until;
    }

    fn suspend(&mut self, suspend: bool) {
        self.job.spec.run_policy.suspend = Some(suspend);
        self.settle();
    }

    fn scale(&mut self, workers: i32) {
        self.job.spec.pytorch_replica_specs.get_mut("Worker").unwrap().replicas = Some(workers);
        self.settle();
    }

    fn names(&self) -> Vec<String> {
        self.pods.keys().map(|name| name["job-".len()..].to_owned()).collect()
    }

    fn status(&self) -> &JobStatus {
        self.job.status.as_ref().unwrap()
    }

    fn state(&self) -> &str {
        &self.status().conditions.last().unwrap().type_
    }

    fn env(&self, name: &str) -> String {
        let variables =
            self.pods[&format!("job-{name}")].1["spec"]["containers"][0]["env"].as_array().unwrap();
        let text = |variable: &Value| ["name", "value"].map(|key| variable[key].as_str().unwrap()).join("=");
        variables.iter().map(text).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn only_the_masters_service_is_made_before_the_last_pod() {
    let mut world = World::before("Never", json!({"pytorchReplicaSpecs": {"Worker": {"replicas": 599}}}));
    while world.pods.len() < 600 {
        assert!(world.services.keys().all(|name| &**name == "job-master-0"));
        world.carry_out(world.plan());
        assert!(world.services.contains_key("job-master-0"));
    }
    world.settle();
    assert_eq!(world.services.len(), 600);
}

#[test]
fn each_replica_gets_a_pod_a_service_and_its_rank() {
    let world = World::running("ExitCode", json!({"nprocPerNode": "8"}));
    assert_eq!(
        world.env("worker-1"),
        "OWN=1 PYTHONUNBUFFERED=1 MASTER_PORT=23456 PET_MASTER_PORT=23456 MASTER_ADDR=job-master-0 \
         PET_MASTER_ADDR=job-master-0 WORLD_SIZE=24 RANK=2 PET_NODE_RANK=2 PET_NPROC_PER_NODE=8 PET_NNODES=3"
    );
    let (master, worker) = (&world.pods["job-master-0"].1, &world.pods["job-worker-0"].1);
    assert_eq!(master["metadata"]["labels"]["training.kubeflow.org/job-role"], "master");
    assert!(master["spec"]["initContainers"].is_null() && master["spec"]["restartPolicy"] == "Never");
    assert!(
        worker["spec"]["initContainers"][0]["command"][2].as_str().unwrap().contains("nslookup job-master-0")
    );
    let service = &world.services["job-worker-0"]["spec"];
    assert_eq!(
        (&service["selector"], &service["ports"][0]["port"]),
        (&worker["metadata"]["labels"], &json!(23456))
    );
}

#[test]
fn a_job_without_a_master_is_led_by_worker_0_and_needs_every_worker() {
    let ports = json!([{"name": "pytorchjob-port", "containerPort": 999}, {"containerPort": 80}]);
    let main = json!({"name": "pytorch", "ports": ports, "env": [{"name": "WORLD_SIZE", "value": "own"}]});
    let roles = json!({"Master": null, "Worker": {"template": {"spec": {"containers": [main]}}}});
    let mut world = World::running("Never", json!({"pytorchReplicaSpecs": roles}));
    assert!(
        world
            .env("worker-1")
            .contains("MASTER_PORT=999 MASTER_ADDR=job-worker-0 PET_MASTER_ADDR=job-worker-0 RANK=1")
    );
    assert_eq!(world.services["job-worker-0"]["spec"]["ports"][1]["name"], "tcp-80");
    world.exit("worker-0", 0);
    assert_eq!(world.state(), "Running");
    world.exit("worker-1", 0);
    assert_eq!(world.state(), "Succeeded");
}

#[test]
fn a_whole_run_takes_two_status_writes_and_no_events() {
    let mut world = World::running("Never", json!({}));
    assert_eq!((world.state(), world.status().replica_statuses["Worker"].active), ("Running", Some(2)));
    world.wait(60);
    world.exit("worker-0", 0);
    world.exit("master-0", 0);
    world.exit("worker-1", 0);
    world.wait(60);
    let conditions: Vec<_> =
        world.status().conditions.iter().map(|c| format!("{}={}", c.type_, c.status)).collect();
    assert_eq!(conditions, ["Created=True", "Running=False", "Succeeded=True"]);
    assert_eq!(world.status().replica_statuses["Worker"].succeeded, Some(2));
    assert_eq!((world.status_writes, world.events.len(), world.pods.len()), (2, 0, 3));
}

#[test]
fn a_worker_that_fails_after_the_master_has_succeeded_fails_the_job() {
    for restart in ["Never", "OnFailure", "ExitCode"] {
        let mut world = World::running(restart, json!({}));
        world.exit("master-0", 0);
        world.wait(3600);
        assert_eq!((world.state(), world.pods.len()), ("Running", 3));
        world.exit("worker-1", 137);
        assert_eq!(world.state(), "Failed", "{restart}");
    }
}

#[test]
fn ranks_that_outlast_the_master_are_stopped_only_on_request_and_that_is_recorded() {
    let mut world = World::running("Never", json!({}));
    world.success_grace = Some(Span::seconds(60));
    world.exit("master-0", 0);
    world.wait(59);
    assert_eq!(world.state(), "Running");
    world.wait(1);
    assert_eq!((world.state(), world.names()), ("Succeeded", vec!["master-0".to_owned()]));
    assert!(conditions::message(world.status(), "Succeeded").contains("2 other ranks"));
}

#[test]
fn a_rank_that_has_succeeded_is_not_run_again_when_its_pod_is_collected() {
    let mut world = World::running("Never", json!({}));
    world.exit("worker-1", 0);
    world.wait(2);
    world.pods.remove("job-worker-1");
    world.exit("worker-0", 0);
    world.exit("master-0", 0);
    assert_eq!((world.state(), world.made), ("Succeeded", 3));
}

#[test]
fn success_that_comes_with_a_suspension_stands_and_part_of_it_does_not() {
    for (done, state) in [(3, "Succeeded"), (2, "Suspended")] {
        let mut world = World::running("Never", json!({}));
        world.pods.values_mut().take(done).for_each(|(pod, _)| pod.phase = PodPhase::Succeeded);
        world.suspend(true);
        assert_eq!(world.state(), state);
        world.suspend(false);
        assert_eq!(world.made, if done == 3 { 3 } else { 6 });
    }
}

#[test]
fn pods_that_keep_failing_are_made_again_ever_more_slowly() {
    let mut world = World::running("ExitCode", json!({}));
    for _ in 0..100 {
        world.wait(1);
        if !world.pods.contains_key("job-master-0") {
            continue;
        }
        world.wait(1);
        world.exit("master-0", 137);
    }
    assert_eq!((world.made - 3, world.events.len()), (5, 6), "at once twice, then after 10, 20 and 40 s");
}

#[test]
fn a_report_that_was_held_back_comes_by_itself() {
    let mut world = World::before("Never", json!({}));
    world.settle();
    world.wait(2);
    assert_eq!(world.state(), "Created");
    world.start("master-0");
    world.wait(2);
    assert_eq!(world.state(), "Running");
    world.start("worker-0");
    world.wait(2);
    assert_eq!((world.status().replica_statuses["Worker"].active, world.wake_at), (Some(1), None));
}

#[test]
fn the_restart_policy_decides_what_a_failed_pod_means() {
    for (restart, code, state) in [
        ("Never", 137, "Failed"),
        ("OnFailure", 1, "Restarting"),
        ("Always", 1, "Restarting"),
        ("ExitCode", 128, "Restarting"),
        ("ExitCode", 127, "Failed"),
    ] {
        let mut world = World::running(restart, json!({}));
        world.exit("worker-1", code);
        assert_eq!(
            (world.state(), world.status().completion_time.is_some()),
            (state, state == "Failed"),
            "{restart}"
        );
        if state == "Restarting" {
            world.start("worker-1");
            assert_eq!((world.state(), world.made, world.status().conditions.len()), ("Running", 4, 2));
        }
    }
}

#[test]
fn a_backoff_limit_of_n_allows_n_restarts_of_pods_and_containers_together() {
    let mut random = fastrand::Rng::with_seed(4);
    for limit in (0..6).cycle().take(60) {
        let mut world = World::running("OnFailure", json!({"runPolicy": {"backoffLimit": limit}}));
        for _ in 0..=limit {
            assert_ne!(world.state(), "Failed");
            let name = world.names()[random.usize(..3)].clone();
            if random.bool() {
                world.exit(&name, 137)
            } else {
                world.change(&name, |pod, _| pod.restarts += 1)
            }
            world.wait(600);
            world.start_all();
        }
        assert_eq!((world.state(), world.pods.len(), world.services.len()), ("Failed", 0, 0));
    }
}

#[test]
fn a_deleted_pod_is_counted_once_however_it_ends() {
    let mut world = World::running("OnFailure", json!({}));
    world.change("master-0", |pod, now| (pod.deleted_by, pod.told_to_stop) = (Some(now), true));
    world.exit("master-0", 0);
    assert_eq!((world.state(), world.status().recreated_pods), ("Restarting", Some(1)));
}

#[test]
fn a_disruption_fails_a_job_unless_its_own_queue_will_restart_it() {
    for (queued, wrapped, state) in
        [(false, false, "Failed"), (true, true, "Failed"), (true, false, "Running")]
    {
        let mut world = World::running("Never", json!({"runPolicy": {"backoffLimit": 0}}));
        world.admitted = queued.then(|| [("master".into(), 1), ("worker".into(), 2)].into());
        world.job.metadata.owner_references = wrapped.then(|| {
            vec![crate::jobs::owner_reference(
                crate::jobs::kinds::appwrapper::INFO.kind(),
                &Default::default(),
            )]
        });
        world.change("worker-0", |pod, now| {
            (pod.deleted_by, pod.disruption) = (Some(now), Some("Drained".into()))
        });
        world.exit("worker-0", 143);
        assert_eq!(world.state(), state);
    }
}

#[test]
fn the_deadline_and_the_ttl_fire_on_timers() {
    let mut world = World::running(
        "Never",
        json!({"runPolicy": {"activeDeadlineSeconds": 60, "ttlSecondsAfterFinished": 30}}),
    );
    world.wait(59);
    assert_eq!(world.state(), "Running");
    world.wait(30);
    assert_eq!((world.state(), world.pods.len(), world.deleted), ("Failed", 0, false));
    world.wait(1);
    assert!(world.deleted);
}

#[test]
fn the_clean_pod_policy_says_what_is_left() {
    for (policy, state, left) in
        [("None", "Running", 3), ("Running", "Succeeded", 1), ("All", "Succeeded", 0)]
    {
        let mut world = World::running("Never", json!({"runPolicy": {"cleanPodPolicy": policy}}));
        world.exit("master-0", 0);
        assert_eq!((world.state(), world.pods.len(), world.services.len()), (state, left, left));
    }
}

#[test]
fn a_resumed_job_waits_for_its_old_pods_and_starts_its_deadline_again() {
    let mut world = World::running("Never", json!({"runPolicy": {"activeDeadlineSeconds": 60}}));
    let (mut slow, body) = world.pods["job-worker-0"].clone();
    world.suspend(true);
    assert_eq!((world.state(), world.pods.len(), world.services.len()), ("Suspended", 0, 0));
    slow.deleted_by = Some(world.now);
    world.pods.insert("job-worker-0".into(), (slow, body));
    world.wait(100);
    world.suspend(false);
    assert_eq!((world.state(), world.made), ("Suspended", 3));
    world.pods.clear();
    world.start_all();
    world.wait(59);
    assert_eq!((world.state(), world.made), ("Running", 6));
}

#[test]
fn an_elastic_job_scales_within_its_admission() {
    let policy =
        json!({"minReplicas": 1, "maxReplicas": 8, "maxRestarts": 3, "metrics": [{"type": "Resource"}]});
    let mut world =
        World::before("Never", json!({"elasticPolicy": policy, "pytorchReplicaSpecs": {"Master": null}}));
    world.admitted = Some([("worker".into(), 2)].into());
    world.start_all();
    assert!(
        world
            .env("worker-0")
            .ends_with("ENDPOINT=job-worker-0:23456 PET_RDZV_BACKEND=c10d PET_NNODES=1:8 PET_MAX_RESTARTS=3")
    );
    assert_eq!(world.autoscaler.as_ref().unwrap()["spec"]["maxReplicas"], 2);
    world.scale(1);
    assert_eq!(
        (world.state(), world.names(), world.services.len()),
        ("Running", vec!["worker-0".to_owned()], 1)
    );
    world.scale(5);
    assert_eq!(world.names(), ["worker-0", "worker-1"]);
    world.exit("worker-0", 0);
    assert_eq!((world.state(), &world.autoscaler), ("Succeeded", &None));
}

#[test]
fn default_node_counts_include_the_master() {
    assert!(
        World::running("Never", json!({"elasticPolicy": {}})).env("master-0").ends_with("PET_NNODES=3:3")
    );
}

#[test]
fn a_job_that_got_past_validation_fails_with_a_reason() {
    let mut long = World::before("Never", json!({}));
    long.job.metadata.name = Some("n".repeat(55));
    let junk = json!({"pytorchReplicaSpecs": {"Worker": {"template": {"spec": 7}}}});
    for (mut world, expected) in [
        (long, "valid names"),
        (World::before("Sometimes", json!({})), "restartPolicy"),
        (World::before("Never", junk), "no container named pytorch"),
        (
            World::before("Never", json!({"pytorchReplicaSpecs": {"Master": null, "Worker": null}})),
            "no roles",
        ),
    ] {
        world.settle();
        assert!(
            conditions::message(world.status(), "Failed").contains(expected) && world.made == 0,
            "{expected}"
        );
    }
}

#[test]
fn a_huge_job_is_made_in_pieces() {
    let huge = World::before("Never", json!({"pytorchReplicaSpecs": {"Worker": {"replicas": i32::MAX}}}));
    assert_eq!(huge.plan().create_pods.len(), 256);
}

#[test]
fn a_job_whose_appwrapper_has_succeeded_makes_no_pod_again() {
    let mut world = World::running("Never", json!({}));
    world.pods.clear();
    world.is_done = true;
    world.settle();
    assert_eq!((world.state(), world.made), ("Succeeded", 3));
}

#[test]
fn a_worker_beyond_the_spec_ends_an_elastic_job_that_has_lost_its_admission() {
    let spec = json!({"elasticPolicy": {"maxReplicas": 3}, "pytorchReplicaSpecs": {"Master": null}});
    let mut world = World::running("Never", spec);
    world.job.spec.pytorch_replica_specs.get_mut("Worker").unwrap().replicas = Some(1);
    world.admitted = Some(BTreeMap::new());
    world.exit("worker-1", 0);
    assert_eq!(world.state(), "Succeeded");
}
