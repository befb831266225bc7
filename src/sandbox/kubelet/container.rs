//! One container of a pod, through all its restarts: simulated, or backed by a real process.

use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::logs::Log;
use super::timestamp;
use crate::sandbox::exec::Process;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Init,
    Sidecar,
    Main,
}

pub struct Container {
    pub spec: core::Container,
    pub role: Role,
    pub state: State,
    pub log: Log,
    pub restarts: u32,
    last_end: Option<End>,
}

pub enum State {
    Waiting { reason: &'static str, message: String, until: Option<Instant> },
    Running(Run),
    Ended(End),
}

pub struct Run {
    pub since: Instant,
    started_at: String,
    /// Dropping it kills the process.
    pub process: Option<Process>,
    pub steps_logged: u32,
    /// When a simulated container saw its notice.
    pub told_at: Option<Instant>,
}

#[derive(Clone)]
pub struct End {
    pub code: u8,
    reason: String,
    started_at: Option<String>,
    finished_at: String,
}

impl Container {
    pub fn new(spec: &core::Container, role: Role) -> Self {
        let state = State::Waiting { reason: "ContainerCreating", message: String::new(), until: None };
        Self { spec: spec.clone(), role, state, log: Log::default(), restarts: 0, last_end: None }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running(_))
    }

    pub fn has_started(&self) -> bool {
        !matches!(self.state, State::Waiting { .. }) || self.last_end.is_some()
    }

    pub fn exit_code(&self) -> Option<u8> {
        match &self.state {
            State::Ended(end) => Some(end.code),
            _ => None,
        }
    }

    /// Whether the containers after it may start.
    pub fn lets_others_start(&self) -> bool {
        match self.role {
            Role::Init => self.exit_code() == Some(0),
            Role::Sidecar => self.has_started(),
            Role::Main => true,
        }
    }

    pub fn begin(&mut self, log: Log, process: Option<Process>) {
        self.restarts += u32::from(self.last_end.is_some());
        self.log = log;
        self.state = State::Running(Run {
            since: Instant::now(),
            started_at: timestamp(),
            process,
            steps_logged: 0,
            told_at: None,
        });
    }

    /// Has a simulated container go on as if it had run for so long already.
    pub fn resume(&mut self, done: Duration, log_every: Option<Duration>) {
        let State::Running(run) = &mut self.state else { return };
        run.since = run.since.checked_sub(done).unwrap_or(run.since);
        run.steps_logged = log_every.map_or(0, |period| done.div_duration_f64(period) as u32);
        self.log.write(format!("resuming from the checkpoint of step {}", run.steps_logged));
    }

    /// Ends this run, if there is one, and waits to restart if the pod's `policy` says so.
    pub fn end(&mut self, code: u8, reason: Option<&str>, policy: &str) {
        let State::Running(run) = &self.state else { return };
        let reason = reason.unwrap_or(if code == 0 { "Completed" } else { "Error" }).to_owned();
        let end = End { code, reason, started_at: Some(run.started_at.clone()), finished_at: timestamp() };
        self.log.close();
        let restarts = match self.role {
            Role::Sidecar => true,
            Role::Main if policy == "Always" => true,
            Role::Init | Role::Main => code != 0 && policy != "Never",
        };
        if restarts {
            // A tenth of a real kubelet's back-off.
            let pause = Duration::from_secs(2_u64.saturating_pow(self.restarts).min(30));
            let until = Some(Instant::now() + pause);
            self.state = State::Waiting { reason: "CrashLoopBackOff", message: String::new(), until };
            self.last_end = Some(end);
        } else {
            self.state = State::Ended(end);
        }
    }

    /// Gives up on a container that has not started, or waits to start again.
    pub fn abandon(&mut self) {
        if let State::Waiting { .. } = self.state {
            let reason = "ContainerStatusUnknown".to_owned();
            let unknown = End { code: 137, reason, started_at: None, finished_at: timestamp() };
            self.state = State::Ended(self.last_end.take().unwrap_or(unknown));
        }
    }

    pub fn status(&self) -> Value {
        let state = match &self.state {
            State::Waiting { reason, message, .. } => {
                json!({"waiting": {"reason": reason, "message": message}})
            }
            State::Running(run) => json!({"running": {"startedAt": run.started_at}}),
            State::Ended(end) => end.status(),
        };
        json!({
            "name": self.spec.name,
            "image": self.spec.image,
            "imageID": "",
            "ready": self.is_running() || (self.role == Role::Init && self.lets_others_start()),
            "started": self.is_running(),
            "restartCount": self.restarts,
            "state": state,
            "lastState": self.last_end.as_ref().map_or(json!({}), End::status),
        })
    }
}

impl End {
    fn status(&self) -> Value {
        json!({"terminated": {
            "exitCode": self.code,
            "reason": self.reason,
            "startedAt": self.started_at,
            "finishedAt": self.finished_at,
        }})
    }
}
