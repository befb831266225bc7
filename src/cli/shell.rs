//! `muster shell`: queues a job that only waits, opens a terminal in it, and deletes it afterwards.
//!
//! If this process cannot, the controller deletes the job when the heartbeat stops.

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client};
use serde_json::json;
use tokio::time::{MissedTickBehavior, timeout};

use super::connection::Connection;
use super::job_flags::JobFlags;
use super::session::{self, Entry, Streams};
use super::target::{JobName, Target};
use super::{creation, inside, terminal};
use crate::api::appwrapper::AppWrapper;
use crate::api::{duration, names};
use crate::generator::{Rendered, scalars};
use crate::view::{Kind, State, counted, report};

/// So many heartbeats are sent within the keep-alive.
const BEATS: u32 = 6;
const DELETE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// The cluster frees the GPUs once it has not heard from this command for so long
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = scalars::length)]
    keep_alive: String,
    #[command(flatten)]
    streams: Streams,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { keep_alive, streams, job, mut connection } = args;
    let Rendered { mut wrapper, command, .. } = job.render_shell(connection.namespace.as_deref())?;
    wrapper["metadata"]["annotations"][names::KEEP_ALIVE] = keep_alive.as_str().into();
    let period = duration::parse(&keep_alive).map_err(anyhow::Error::msg)?.to_std()? / BEATS;
    connection.namespace = wrapper["metadata"]["namespace"].as_str().map(Into::into);
    connection.run(async |client| {
        super::submit::check_dependencies(&client, &wrapper).await?;
        let (stored, warnings) = creation::create(&client, &wrapper, false).await?;
        let interruption = session::interruption()?;
        let [name, uid] = ["name", "uid"].map(|key| stored["metadata"][key].as_str().unwrap_or_default());
        let job = Job { api: Api::default_namespaced(client.clone()), name, uid };
        let (never, others): (Vec<_>, Vec<_>) =
            warnings.into_iter().partition(|it| it.starts_with(names::NEVER));
        others.iter().for_each(|warning| terminal::warn(warning));
        let stay = async {
            ensure!(never.is_empty(), "{}", never.join("\n"));
            terminal::remark(&format!("{name} is queued. Ctrl-C gives up."));
            let target = admitted(&client, name).await?;
            let (client, mut target) = super::elsewhere::reach(&connection, &client, target, "exec").await?;
            session::enter(
                &client,
                &mut target,
                Entry { rank: None, container: None, command, streams: &streams },
            )
            .await
        };
        let outcome = tokio::select! {
            outcome = stay => outcome,
            code = interruption => Ok(code),
            never = job.beat(period) => match never {},
        };
        match job.delete().await {
            true => {
                terminal::remark(&format!("{name} is deleted, and holds no GPUs once its pods have stopped."))
            }
            false => {
                terminal::warn(&format!("could not delete {name}; the cluster will within {keep_alive}"))
            }
        }
        outcome
    })
}

/// Waits until all its pods run, and says meanwhile why they do not.
async fn admitted(client: &Client, name: &str) -> Result<Target> {
    let wanted = JobName { kind: Some(Kind::WRAPPER), name: name.into() };
    let mut target = Target::find(client, &wanted).await?.with_pods().await?;
    let (mut last, mut blindness) = (None, super::connection::Blindness::default());
    loop {
        target.require_pods()?;
        ensure!(!target.is_gone, "{name} was deleted before it started");
        let job = &target.job;
        if let (State::Running, Some(cluster)) = (job.state, &job.cluster) {
            let size = counted(job.gpus, "GPU");
            terminal::remark(&format!(
                "{name} has {size} in cluster {cluster}. Entering it; leave to free them."
            ));
            return Ok(target);
        } else if let (State::Running, Ok(pod)) = (job.state, inside::pod(&target, None)) {
            let (size, node) = (counted(job.gpus, "GPU"), pod.node.as_deref().unwrap_or_default());
            terminal::remark(&format!(
                "{name} has {size}. Entering {} on {node}; leave to free them.",
                pod.name
            ));
            return Ok(target);
        }
        let stuck = target
            .cache
            .pods
            .values()
            .find_map(|pod| pod.waiting.as_ref())
            .map(|why| format!("Its pod waits: {why}."));
        let detail = job
            .why
            .as_ref()
            .map(|why| &why.message)
            .or(stuck.as_ref())
            .map(|text| format!(" {text}"))
            .unwrap_or_default();
        let news = Some((job.state, job.cause().to_owned(), stuck));
        if job.state.is_over() {
            bail!("{}{detail}", report::headline(job));
        } else if job.cause() != "Unseen" && job.state != State::Running && last != news {
            terminal::remark(&format!("{}{detail}", report::headline(job)));
            last = news;
        }
        target.changed().await?;
        blindness.report(&target.watches);
    }
}

/// This very job, and no later one of its name.
struct Job<'a> {
    api: Api<AppWrapper>,
    name: &'a str,
    uid: &'a str,
}

impl Job<'_> {
    async fn beat(&self, period: Duration) -> Infallible {
        let params =
            PatchParams { field_manager: Some(super::FIELD_MANAGER.into()), ..PatchParams::default() };
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        let (mut count, mut has_warned) = (0_u64, false);
        loop {
            ticks.tick().await;
            count += 1;
            let patch =
                json!({"metadata": {"uid": self.uid, "annotations": {names::HEARTBEAT: count.to_string()}}});
            let patch = Patch::Merge(patch);
            // One that is lost is made up for by the next. Only a lack of rights will not pass.
            let sent = timeout(period * 2, self.api.patch_metadata(self.name, &params, &patch)).await;
            if let Ok(Err(kube::Error::Api(status))) = sent
                && status.code == 403
                && !std::mem::replace(&mut has_warned, true)
            {
                terminal::warn(&format!(
                    "the cluster will end this shell, as it refuses its heartbeat: {}",
                    status.message
                ));
            }
        }
    }

    async fn delete(&self) -> bool {
        let same = Preconditions { uid: Some(self.uid.into()), resource_version: None };
        match timeout(
            DELETE_PATIENCE,
            self.api.delete(self.name, &DeleteParams::background().preconditions(same)),
        )
        .await
        {
            Ok(Err(kube::Error::Api(status))) => [404, 409].contains(&status.code),
            reply => matches!(reply, Ok(Ok(_))),
        }
    }
}
