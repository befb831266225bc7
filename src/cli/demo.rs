//! `muster demo`: plays a short story in a sandbox, and checks each step against the cluster.
//!
//! The demo only submits jobs and tells simulated pods to exit. Every line with a time on it
//! reports what it then read from the API server or from the controller's metrics.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::api::appwrapper::{AppWrapper, Phase};
use crate::api::{conditions, names};
use crate::sandbox::objects::{self, GPU};
use crate::sandbox::{self, Options, Sandbox};

/// A job's team and name.
type DemoJob = (&'static str, &'static str);

const RESNET: DemoJob = ("vision", "resnet");
const SWEEP: DemoJob = ("vision", "sweep");
const URGENT: DemoJob = ("vision", "urgent");
const WHISPER: DemoJob = ("speech", "whisper");
const PODS_PER_JOB: usize = 2;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// Leave the sandbox running afterwards, until Ctrl-C
    #[arg(long)]
    keep: bool,
}

pub fn run(args: Args) -> Result<()> {
    let options = Options::try_parse_from(["sandbox", "--no-queue"])?;
    let mut has_played = false;
    Sandbox::run(&options, async |sandbox| {
        super::sandbox::start_dashboard(sandbox).await?;
        let metrics = sandbox.metrics_address.clone().context("the sandbox has no controller")?;
        let mut stage =
            Stage { client: sandbox.client(), metrics, began: Instant::now(), jobs: BTreeMap::new() };
        tokio::select! {
            outcome = stage.play() => outcome,
            failure = sandbox.tend(std::future::pending::<()>()) => failure,
        }
        .with_context(|| format!("the demo went wrong (logs are in {})", sandbox.path("logs").display()))?;
        has_played = true;
        match args.keep {
            true => super::sandbox::serve(sandbox, &options).await,
            false => Ok(()),
        }
    })?;
    ensure!(has_played, "the demo was interrupted");
    Ok(())
}

struct Stage {
    client: Client,
    metrics: String,
    began: Instant,
    /// As last seen, by team and name.
    jobs: BTreeMap<(String, String), Seen>,
}

#[derive(Default)]
struct Seen {
    phase: Option<Phase>,
    retries: i32,
    is_told_why: bool,
    pods: Vec<Pod>,
    line: String,
}

impl Seen {
    fn running(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| phase(pod) == "Running" && pod.metadata.deletion_timestamp.is_none())
    }

    fn runs(&self) -> bool {
        self.phase == Some(Phase::Running) && self.running().count() == PODS_PER_JOB
    }

    fn waits(&self) -> bool {
        self.is_told_why && self.pods.is_empty()
    }
}

impl Stage {
    async fn play(&mut self) -> Result<()> {
        say("Two teams, vision and speech, get 16 GPUs each on 4 nodes of 8. Pods are simulated.").await?;
        objects::create(&self.client, objects::priority_classes().into_iter().chain(objects::flavor()))
            .await?;
        for (team, _) in [RESNET, WHISPER] {
            let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": team}});
            let quota = [(GPU, "16".into()), ("cpu", "256".into()), ("memory", "4Ti".into())];
            objects::create(&self.client, [namespace].into_iter().chain(objects::queues(team, &quota)))
                .await?;
        }

        say("Each team submits a PyTorch job of 2 pods with 8 GPUs each.").await?;
        objects::create(&self.client, [wrapper(RESNET, "default"), wrapper(WHISPER, "default")]).await?;
        self.expect(RESNET, "run", Seen::runs).await?;
        self.expect(WHISPER, "run", Seen::runs).await?;

        say("vision submits a low-priority job and then a high-priority one. Its quota is used up.").await?;
        objects::create(&self.client, [wrapper(SWEEP, "low"), wrapper(URGENT, "high")]).await?;
        self.expect(SWEEP, "wait", Seen::waits).await?;
        self.expect(URGENT, "wait", Seen::waits).await?;
        self.expect_queue_depth(2).await?;

        say("A worker of resnet crashes. The whole gang should restart, and keep its quota meanwhile.")
            .await?;
        self.exit(RESNET, "worker-0", 1).await?;
        self.expect(RESNET, "reset", |job| job.retries == 1).await?;
        self.expect(RESNET, "run again", Seen::runs).await?;

        say("resnet finishes. The high-priority job should go next, although it came last.").await?;
        self.finish(RESNET).await?;
        self.expect(URGENT, "run", Seen::runs).await?;
        self.expect(SWEEP, "wait", Seen::waits).await?;
        self.expect_queue_depth(1).await?;

        say("The other jobs finish in turn.").await?;
        self.finish(URGENT).await?;
        self.expect(SWEEP, "run", Seen::runs).await?;
        self.finish(WHISPER).await?;
        self.finish(SWEEP).await?;
        self.expect_queue_depth(0).await?;

        let succeeded = self.jobs.values().filter(|job| job.phase == Some(Phase::Succeeded)).count();
        say(&format!("All {succeeded} jobs succeeded. `muster sandbox` gives you such a cluster to try."))
            .await
    }

    /// Reports what happens until `job` passes `check`.
    async fn expect(
        &mut self,
        (team, name): DemoJob,
        verb: &str,
        check: impl Fn(&Seen) -> bool,
    ) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            self.observe().await?;
            if self.jobs.get(&(team.into(), name.into())).is_some_and(&check) {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "{team}/{name} did not {verb}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn expect_queue_depth(&self, depth: u32) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let metrics = sandbox::fetch(&self.metrics, "/metrics").await?;
            let series = metrics
                .lines()
                .filter(|s| s.starts_with("kueue_pending_workloads{") && s.contains("\"vision\""));
            match series.filter_map(|line| line.rsplit(' ').next()?.parse::<u32>().ok()).reduce(|a, b| a + b)
            {
                Some(found) if found == depth => {
                    return self.report("/metrics", &format!("kueue_pending_workloads of vision is {found}"));
                }
                found if Instant::now() > deadline => {
                    bail!("the metrics show {found:?} waiting jobs, not {depth}")
                }
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn finish(&mut self, job: DemoJob) -> Result<()> {
        self.exit(job, "worker-0", 0).await?;
        self.exit(job, "master-0", 0).await?;
        self.expect(job, "succeed", |job| job.phase == Some(Phase::Succeeded)).await
    }

    async fn exit(&self, (team, name): DemoJob, replica: &str, code: u8) -> Result<()> {
        let order = json!({"metadata": {"annotations": {format!("{}order", sandbox::PREFIX): format!("exit {code}")}}});
        let pods = Api::<Pod>::namespaced(self.client.clone(), team);
        pods.patch(&format!("{name}-{replica}"), &PatchParams::default(), &Patch::Merge(order)).await?;
        Ok(())
    }

    /// Reads every job, and prints those that have changed.
    async fn observe(&mut self) -> Result<()> {
        let wrappers = Api::<AppWrapper>::all(self.client.clone()).list(&Default::default()).await?;
        let pods = Api::<Pod>::all(self.client.clone()).list(&Default::default()).await?;
        let live = |pod: &&Pod| {
            pod.namespace().as_deref() == Some("vision") && matches!(phase(pod), "Pending" | "Running")
        };
        ensure!(pods.iter().filter(live).count() <= PODS_PER_JOB, "vision's pods exceed its quota");
        for wrapper in &wrappers {
            let (team, name) = (wrapper.namespace().unwrap_or_default(), wrapper.name_any());
            let is_its = |pod: &&Pod| pod.labels().get(names::WRAPPER) == Some(&name);
            let seen = see(wrapper, pods.iter().filter(is_its).cloned().collect());
            let who = format!("{team}/{name}");
            if self.jobs.get(&(team.clone(), name.clone())).is_none_or(|old| old.line != seen.line)
                && !seen.line.is_empty()
            {
                self.report(&who, &seen.line)?;
            }
            ensure!(seen.phase != Some(Phase::Failed), "{who} has failed");
            self.jobs.insert((team, name), seen);
        }
        Ok(())
    }

    fn report(&self, who: &str, what: &str) -> Result<()> {
        Ok(writeln!(io::stdout(), "{:7.1}s  {who:15} {what}", self.began.elapsed().as_secs_f64())?)
    }
}

fn see(wrapper: &AppWrapper, pods: Vec<Pod>) -> Seen {
    let message = |kind| {
        let condition = conditions::find(wrapper.conditions(), kind).filter(|c| c.status == "True")?;
        condition.message.split(names::ADVICE).next()
    };
    let retries = wrapper.status.as_ref().and_then(|status| status.resetting_count).unwrap_or(0);
    let is_told_why = message(names::WAITING).is_some();
    let mut seen = Seen { phase: wrapper.phase(), retries, is_told_why, pods, line: String::new() };
    let nodes: Vec<_> = seen.running().filter_map(|pod| pod.spec.as_ref()?.node_name.as_deref()).collect();
    let after = match retries {
        0 => String::new(),
        1 => " after 1 retry".into(),
        more => format!(" after {more} retries"),
    };
    seen.line = match (seen.phase, message(names::WAITING)) {
        (Some(Phase::Suspended), Some(why)) => format!("Waiting    {why}"),
        (Some(Phase::Running), _) if seen.runs() => format!("Running    on {}{after}", nodes.join(" and ")),
        (Some(Phase::Resetting), _) => format!("Resetting  {}", message("Unhealthy").unwrap_or_default()),
        (Some(Phase::Succeeded), _) => format!("Succeeded {after}"),
        _ => String::new(),
    };
    seen
}

fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

/// Announces a step, at a pace that a person can follow.
async fn say(text: &str) -> Result<()> {
    tokio::time::sleep(Duration::from_secs(1)).await;
    Ok(writeln!(io::stdout(), "\n{text}")?)
}

fn wrapper((team, name): DemoJob, priority: &str) -> Value {
    let container = json!({
        "name": "pytorch",
        "image": "pytorch/pytorch",
        "command": ["torchrun", "train.py"],
        "resources": {"limits": {GPU: 8, "cpu": 32, "memory": "256Gi"}},
    });
    let role = json!({"replicas": 1, "restartPolicy": "Never", "template": {
        "metadata": {"annotations": {format!("{}run-time", sandbox::PREFIX): "forever"}},
        "spec": {"priorityClassName": format!("{priority}-priority"), "containers": [container]},
    }});
    json!({
        "apiVersion": "workload.codeflare.dev/v1beta2",
        "kind": "AppWrapper",
        "metadata": {
            "namespace": team,
            "name": name,
            "labels": {names::QUEUE: "default-queue"},
            "annotations": {format!("{}retryPausePeriodDuration", names::POLICY_PREFIX): "3s"},
        },
        "spec": {"components": [{"template": {
            "apiVersion": "kubeflow.org/v1",
            "kind": "PyTorchJob",
            "metadata": {"name": name},
            "spec": {"pytorchReplicaSpecs": {"Master": role, "Worker": role}},
        }}]},
    })
}
