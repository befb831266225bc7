//! The life of one bound pod: start its containers in order, report on them, and finish its deletion.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, Patch, Preconditions};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::container::{Container, Role, State};
use super::logs::{Inside, Log};
use super::script::{NodeState, Order, Script, Wait, annotation};
use super::{Kubelet, RETRY, patch_params, timestamp};
use crate::api::names;
use crate::sandbox::exec::{self, PodSpace, Process};

/// As the Python helper exits once it has saved.
const SAVED: u8 = 75;
const KILLED: u8 = 137;
const TERMINATED: u8 = 143;

struct Life {
    kubelet: Arc<Kubelet>,
    pod: Arc<Pod>,
    containers: Vec<Container>,
    space: Option<PodSpace>,
    /// Tells of a process's end: its container, that container's restart count, and its exit code.
    exits: mpsc::UnboundedSender<(usize, u32, u8)>,
    bound_at: Instant,
    start_time: String,
    deleted_at: Option<Instant>,
    /// When the containers were told to stop. From then on nothing starts.
    stopping_since: Option<Instant>,
    reported: Value,
    wake_at: Option<Instant>,
}

/// Returns when the pod is gone. Its processes, files and logs go with it.
pub async fn tend(
    kubelet: Arc<Kubelet>,
    pod: Arc<Pod>,
    mut updates: mpsc::UnboundedReceiver<Arc<Pod>>,
    mut nodes: watch::Receiver<Option<Arc<Node>>>,
) {
    let (exits, mut ended) = mpsc::unbounded_channel();
    let mut life = Life::new(kubelet, pod, exits);
    loop {
        let node = nodes.borrow_and_update().clone();
        life.step(node.as_deref()).await;
        let wake_at = life.wake_at.take();
        tokio::select! {
            update = updates.recv() => match update {
                Some(pod) => life.update(pod),
                None => return,
            },
            Ok(()) = nodes.changed() => {}
            Some((index, restarts, code)) = ended.recv() => {
                if life.containers[index].restarts == restarts {
                    life.end(index, code, None);
                }
            }
            () = tokio::time::sleep_until(wake_at.unwrap_or(life.bound_at)), if wake_at.is_some() => {}
        }
    }
}

impl Life {
    fn new(kubelet: Arc<Kubelet>, pod: Arc<Pod>, exits: mpsc::UnboundedSender<(usize, u32, u8)>) -> Self {
        let init = pod.spec.iter().flat_map(|spec| &spec.init_containers).flatten().map(|spec| {
            let is_sidecar = spec.restart_policy.as_deref() == Some("Always");
            Container::new(spec, if is_sidecar { Role::Sidecar } else { Role::Init })
        });
        let main =
            pod.spec.iter().flat_map(|spec| &spec.containers).map(|spec| Container::new(spec, Role::Main));
        Self {
            containers: init.chain(main).collect(),
            kubelet,
            pod,
            space: None,
            exits,
            bound_at: Instant::now(),
            start_time: timestamp(),
            deleted_at: None,
            stopping_since: None,
            reported: Value::Null,
            wake_at: None,
        }
    }

    fn update(&mut self, pod: Arc<Pod>) {
        let old = std::mem::replace(&mut self.pod, pod.clone());
        let has_news = (old.annotations(), old.labels()) != (pod.annotations(), pod.labels());
        if let Some(Err(error)) =
            self.space.as_ref().filter(|_| has_news).map(|it| it.refresh(&self.kubelet.client, &pod))
        {
            tracing::warn!(pod = pod.name_any(), "its downward API files are out of date: {error:#}");
        }
        let Some(text) = annotation(&pod.metadata, "order") else { return };
        if annotation(&old.metadata, "order") == Some(text) {
            return;
        }
        let order =
            Order::parse(text).unwrap_or_else(|| Order::Log(format!("sandbox: unknown order {text:?}")));
        for index in 0..self.containers.len() {
            let container = &self.containers[index];
            match (&order, &container.state) {
                _ if container.role == Role::Sidecar => {}
                (Order::Exit(code, reason), _) => self.end(index, *code, reason.as_deref()),
                (Order::Log(line), State::Running(_)) => container.log.write(line.as_str()),
                (Order::Signal(signal), State::Running(run)) => {
                    run.process.iter().for_each(|p| p.signal_all(*signal))
                }
                _ => {}
            }
        }
    }

    async fn step(&mut self, node: Option<&Node>) {
        let state = node.map_or(NodeState::Off, |node| NodeState::of(&node.metadata));
        let mut script = self.kubelet.script;
        if self.restart_policy() == "Always" || self.pod.labels().contains_key(names::SHELL) {
            script.run_time = Wait::FOREVER;
        }
        let objects = node.map(|node| &node.metadata).into_iter().chain([&self.pod.metadata]);
        let complaints: Vec<_> = objects.flat_map(|object| script.read(object)).collect();

        if state == NodeState::Off {
            for index in 0..self.containers.len() {
                self.end(index, KILLED, Some("ContainerStatusUnknown"));
            }
        }
        self.simulate(&script);
        if state != NodeState::Up {
            return;
        }
        self.stop_if_due(&script);
        if self.stopping_since.is_none()
            && self.deleted_at.is_none()
            && self.is_due(script.start_delay.after(self.bound_at))
        {
            self.start_containers(&script, &complaints).await;
        }
        if let Err(error) = self.report().await {
            // Any other refusal means that the pod has gone or is over, which the watch will show.
            if !matches!(error, kube::Error::Api(status) if [404, 409, 422].contains(&status.code)) {
                self.is_due(Some(Instant::now() + RETRY));
            }
        }
    }

    /// Whether `time` has come. If it is still to come, the task will wake then.
    fn is_due(&mut self, time: Option<Instant>) -> bool {
        let is_due = time.is_some_and(|time| time <= Instant::now());
        if !is_due {
            self.wake_at = self.wake_at.into_iter().chain(time).min();
        }
        is_due
    }

    fn restart_policy(&self) -> &str {
        self.pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref()).unwrap_or("Always")
    }

    fn end(&mut self, index: usize, code: u8, reason: Option<&str>) {
        let policy = self.restart_policy().to_owned();
        self.containers[index].end(code, reason, &policy);
    }

    fn simulate(&mut self, script: &Script) {
        for index in 0..self.containers.len() {
            let Container { role: Role::Main, state: State::Running(run), log, .. } =
                &mut self.containers[index]
            else {
                continue;
            };
            if run.process.is_some() {
                continue;
            }
            let since = run.since;
            let next_line = script.log_every.0.and_then(|period| {
                let period = period.max(Duration::from_millis(10));
                let steps = since.elapsed().div_duration_f64(period) as u32;
                if steps > std::mem::replace(&mut run.steps_logged, steps) {
                    log.write(format!("step {steps}"));
                }
                since.checked_add(period.checked_mul(steps.saturating_add(1))?)
            });
            self.wake_at = self.wake_at.into_iter().chain(next_line).min();
            if self.is_due(script.run_time.after(since)) {
                self.containers[index].log.write(format!("exiting with code {}", script.exit_code));
                self.end(index, script.exit_code, None);
            }
            self.answer_notice(index, script);
        }
    }

    /// A simulated container saves and exits, as a training loop with the Python helper does.
    fn answer_notice(&mut self, index: usize, script: &Script) {
        let Some(stop_at) = self.pod.annotations().get(names::STOP_AT) else { return };
        let Container { state: State::Running(run), log, .. } = &mut self.containers[index] else { return };
        let (since, told_at) = (
            run.since,
            *run.told_at.get_or_insert_with(|| {
                let answer =
                    if script.save_time == Wait::FOREVER { "ignoring it" } else { "saving a checkpoint" };
                log.write(format!("notice: this pod is stopped at {stop_at}; {answer}"));
                Instant::now()
            }),
        );
        if self.is_due(script.save_time.after(told_at)) {
            self.kubelet.checkpoints.save(&self.pod, since.elapsed());
            self.containers[index].log.write(format!("checkpoint saved; exiting with code {SAVED}"));
            self.end(index, SAVED, None);
        }
    }

    async fn start_containers(&mut self, script: &Script, complaints: &[String]) {
        for index in 0..self.containers.len() {
            if let State::Waiting { until, .. } = self.containers[index].state
                && (until.is_none() || self.is_due(until))
            {
                let log = Log::default();
                complaints.iter().for_each(|complaint| log.write(format!("sandbox: {complaint}")));
                match self.launch(index, &log).await {
                    Ok(process) => self.begin(index, log, process, script),
                    Err(error) => {
                        let (message, until) =
                            (format!("{error:#}"), Some(Instant::now() + Duration::from_secs(1)));
                        self.containers[index].state =
                            State::Waiting { reason: "CreateContainerConfigError", message, until };
                        self.is_due(until);
                    }
                }
            }
            if !self.containers[index].lets_others_start() {
                return;
            }
        }
    }

    /// Starts the container's process, unless it is to be simulated.
    async fn launch(&mut self, index: usize, log: &Log) -> anyhow::Result<Option<Process>> {
        let container = &self.containers[index];
        let Some(runner) = self.kubelet.runner.as_ref().filter(|_| exec::can_run(&container.spec)) else {
            return Ok(None);
        };
        let client = &self.kubelet.client;
        let space = match &mut self.space {
            Some(space) => space,
            empty => empty.insert(runner.prepare(client, &self.pod).await?),
        };
        let (exits, restarts) = (self.exits.clone(), container.restarts + u32::from(container.has_started()));
        let on_exit = move |code| _ = exits.send((index, restarts, code));
        runner.start(client, &self.pod, &container.spec, space, log.clone(), on_exit).await.map(Some)
    }

    fn begin(&mut self, index: usize, log: Log, process: Option<Process>, script: &Script) {
        let (container, is_simulated) = (&mut self.containers[index], process.is_none());
        self.kubelet.logs.put(Inside {
            pod: self.pod.clone(),
            container: container.spec.clone().into(),
            log: log.clone(),
            entrance: process.as_ref().map(Process::entrance),
        });
        container.begin(log, process);
        if is_simulated {
            container.log.write(format!("simulating {} in {}", container.spec.name, self.pod.name_any()));
            if container.role == Role::Init {
                self.end(index, 0, None);
            } else if let Some(done) = self.kubelet.checkpoints.load(&self.pod) {
                container.resume(done, script.log_every.0);
            }
            // The next step sets its timers.
            self.wake_at = Some(Instant::now());
        }
    }

    /// Stops what still runs once the pod is deleted, or its work is over.
    fn stop_if_due(&mut self, script: &Script) {
        if self.pod.metadata.deletion_timestamp.is_some() {
            self.deleted_at.get_or_insert_with(Instant::now);
        }
        let init_failed = self.with_role(Role::Init).any(|c| c.exit_code().is_some_and(|code| code != 0));
        let is_over = init_failed || self.with_role(Role::Main).all(|c| c.exit_code().is_some());
        let is_deleted = self.is_due(self.deleted_at.and_then(|time| script.stop_delay.after(time)));
        if !(is_over || is_deleted || self.is_marked_over() || self.stopping_since.is_some()) {
            return;
        }
        let is_first_call = self.stopping_since.is_none();
        let since = *self.stopping_since.get_or_insert_with(Instant::now);
        let own_grace = self.pod.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
        let grace = self.pod.metadata.deletion_grace_period_seconds.or(own_grace).unwrap_or(30);
        let grace_is_over = self.is_due(since.checked_add(Duration::from_secs(grace.unsigned_abs())));
        for index in 0..self.containers.len() {
            match &self.containers[index].state {
                State::Running(run) => match &run.process {
                    None => self.end(index, TERMINATED, None),
                    Some(_) if grace_is_over => self.end(index, KILLED, None),
                    Some(process) if is_first_call => process.terminate(),
                    Some(_) => {}
                },
                State::Waiting { .. } | State::Ended(_) => {}
            }
            if !init_failed {
                self.containers[index].abandon();
            }
        }
    }

    /// Whether the stored pod has ended, perhaps by someone else's hand.
    fn is_marked_over(&self) -> bool {
        matches!(
            self.pod.status.as_ref().and_then(|status| status.phase.as_deref()),
            Some("Succeeded" | "Failed")
        )
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(move |container| container.role == role)
    }

    fn has_stopped(&self) -> bool {
        self.stopping_since.is_some() && !self.containers.iter().any(Container::is_running)
    }

    fn status(&self) -> Value {
        let phase = match self.has_stopped() {
            true if self.with_role(Role::Main).all(|c| c.exit_code() == Some(0)) => "Succeeded",
            true => "Failed",
            false if self.with_role(Role::Main).all(Container::has_started) => "Running",
            false => "Pending",
        };
        let (main, init): (Vec<_>, Vec<_>) = self.containers.iter().partition(|c| c.role == Role::Main);
        let is_ready = main.iter().all(|container| container.is_running());
        let is_initialized = init.iter().all(|container| container.lets_others_start());
        let conditions =
            [("Initialized", is_initialized), ("ContainersReady", is_ready), ("Ready", is_ready)]
                .map(|(kind, holds)| json!({"type": kind, "status": if holds { "True" } else { "False" }}));
        let address = self.space.as_ref().map(|space| space.address.to_string());
        json!({
            "phase": phase,
            "startTime": self.start_time,
            "hostIP": "127.0.0.1",
            "podIP": address,
            "conditions": conditions,
            "initContainerStatuses": init.into_iter().map(Container::status).collect::<Value>(),
            "containerStatuses": main.into_iter().map(Container::status).collect::<Value>(),
        })
    }

    async fn report(&mut self) -> kube::Result<()> {
        let api =
            Api::<Pod>::namespaced(self.kubelet.client.clone(), &self.pod.namespace().unwrap_or_default());
        let (name, status) = (self.pod.name_any(), self.status());
        if status != self.reported && !self.is_marked_over() {
            let mut patch = json!({"metadata": {"uid": self.pod.uid()}, "status": status});
            let conditions = patch["status"]["conditions"].as_array_mut().into_iter().flatten();
            for (index, condition) in conditions.enumerate() {
                if *condition != self.reported["conditions"][index] {
                    condition["lastTransitionTime"] = timestamp().into();
                }
            }
            api.patch_status(&name, &patch_params(), &Patch::Strategic(patch)).await?;
            self.reported = status;
        }
        if self.has_stopped()
            && self.pod.metadata.deletion_grace_period_seconds.is_some_and(|grace| grace > 0)
        {
            let same_pod = Preconditions { uid: self.pod.uid(), resource_version: None };
            api.delete(&name, &DeleteParams::default().grace_period(0).preconditions(same_pod)).await?;
        }
        Ok(())
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        for container in &self.containers {
            container.log.close();
            self.kubelet.logs.remove(&self.pod, &container.spec.name);
        }
    }
}
