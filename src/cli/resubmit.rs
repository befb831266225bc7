//! `muster resubmit`: runs a job again, in its own place or under another name.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use kube::Client;
use kube::api::{Api, DeleteParams, DynamicObject, PostParams, Preconditions};
use serde_json::{Value, json};

use super::connection::{Connection, answered, stored};
use super::selection::Selection;
use super::target::{JobName, Target};
use crate::api::array::Indexes;
use crate::api::names;
use crate::generator::scalars;
use crate::jobs::kinds::Hold;
use crate::sweeps::{array, resubmit};
use crate::view::{self, Cache, JobView, Scope, State, Subject, Watches};

/// How long the old job may take to go. Its pods have ended already.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    jobs: Selection,
    /// Submit a copy under this name, and keep the old job with its logs
    #[arg(long, value_parser = scalars::job_name)]
    name: Option<String>,
    /// Another time limit
    #[arg(long, value_name = "DURATION", value_parser = scalars::seconds)]
    time: Option<String>,
    /// Of an array, the members that succeeded too
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.connection.run(async |client| {
        let (names, mut code) = (args.jobs.names(&client).await?, ExitCode::SUCCESS);
        ensure!(
            args.name.is_none() || names.len() == 1,
            "--name is for one job, and these are {}",
            names.len()
        );
        for name in &in_turn(names, &Jobs::read(&client).await?) {
            match args.resubmit(&client, name).await {
                Ok(done) => drop(writeln!(io::stdout(), "{done}")),
                Err(error) => code = super::report(&error),
            }
        }
        Ok(code)
    })
}

/// The jobs of the namespace.
struct Jobs<'a> {
    all: Vec<JobView>,
    watches: Watches,
    client: &'a Client,
}

impl<'a> Jobs<'a> {
    async fn read(client: &'a Client) -> anyhow::Result<Self> {
        let (mut watches, mut cache) = (Watches::new(client), Cache::default());
        watches.add(&Subject::jobs(), Scope::Own);
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        Ok(Self { all: cache.jobs(view::now()), watches, client })
    }

    fn find(&self, name: &JobName) -> Option<JobView> {
        name.among(&self.all, &self.watches, self.client).ok()
    }
}

/// Each comes after those that it runs after, or it would take their old ends for the new.
fn in_turn(names: Vec<JobName>, jobs: &Jobs) -> Vec<JobName> {
    let before = |name: &JobName| {
        let named = jobs.find(name).into_iter().flat_map(|job| job.after);
        let found = named.filter_map(|it| jobs.find(&it.job.parse().ok()?));
        Vec::from_iter(found.flat_map(|job| [job.member_of.map(|it| it.array), Some(job.name)]).flatten())
    };
    let (mut left, mut ordered) = (Vec::from_iter(names.into_iter().map(|it| (before(&it), it))), Vec::new());
    while !left.is_empty() {
        let is_left = |name: &String| left.iter().any(|(_, other)| other.name == *name);
        let next = left.iter().position(|(before, _)| !before.iter().any(is_left));
        ordered.push(left.remove(next.unwrap_or(0)).1);
    }
    ordered
}

impl Args {
    async fn resubmit(&self, client: &Client, name: &JobName) -> anyhow::Result<String> {
        let mut target = Target::find(client, name).await?;
        let (job, title, api) = (target.job.clone(), target.title(), target.api(client)?);
        ensure!(
            matches!(job.kind.0.hold, Hold::Suspend(_)),
            "{title} cannot be submitted again; apply its file"
        );
        ensure!(
            job.state.is_over() || self.name.is_some(),
            "{title} has not ended ({:?}); --name submits a copy beside it",
            job.state
        );
        let (fresh, indexes) = self.copy(client, &api, &job).await?;
        let indexes = indexes.map(|it| format!(", members {it}"));
        let new_name = self.name.as_ref().unwrap_or(&job.name);
        let done = format!("{}/{new_name} submitted again{}", job.kind.word(), indexes.unwrap_or_default());
        let object: DynamicObject = serde_json::from_value(fresh)?;
        let params = |dry_run| PostParams { dry_run, field_manager: Some(super::FIELD_MANAGER.into()) };
        if self.name.is_some() || !job.exists() {
            return stored(api.create(&params(false), &object)).await.map(|_| done);
        }
        // The name is found to be taken only after every other check.
        let unless_taken = |error| {
            if matches!(&error, kube::Error::Api(it) if it.code == 409) { Ok(()) } else { Err(error) }
        };
        answered(async { api.create(&params(true), &object).await.map(drop).or_else(unless_taken) }).await?;
        let mut spare = tempfile::Builder::new().prefix(&job.name).suffix(".json").tempfile()?;
        spare.write_all(&serde_json::to_vec_pretty(&object)?)?;
        let replace = async {
            let same_job = Preconditions { uid: Some(job.uid.clone()), resource_version: None };
            stored(api.delete(&job.name, &DeleteParams::background().preconditions(same_job))).await?;
            let goes = async {
                while !target.is_gone && target.job.exists() {
                    target.changed().await?;
                }
                anyhow::Ok(())
            };
            tokio::time::timeout(PATIENCE, goes)
                .await
                .ok()
                .context("the old job is still being deleted")??;
            stored(api.create(&params(false), &object)).await
        };
        if let Err(error) = replace.await {
            let (_, path) = spare.keep()?;
            bail!("{}; `kubectl create -f {}` submits it", super::describe_error(&error), path.display());
        }
        Ok(done)
    }

    /// With the members that will run, if it is an array.
    async fn copy(
        &self,
        client: &Client,
        api: &Api<DynamicObject>,
        job: &JobView,
    ) -> anyhow::Result<(Value, Option<Indexes>)> {
        let source = match job.member_of.as_ref().filter(|_| !job.exists()) {
            Some(it) => array::member(&json!(answered(api.get(&it.array)).await?), it.index),
            None => json!(answered(api.get(&job.name)).await?),
        };
        let mut fresh = resubmit::afresh(&source, self.name.as_deref()).context("its spec cannot be read")?;
        if let Some(seconds) = &self.time {
            fresh["metadata"]["labels"][names::MAX_EXEC_TIME] = json!(seconds);
        }
        if job.after.is_empty() && job.array.is_none() {
            return Ok((fresh, None));
        }
        let others = Jobs::read(client).await?;
        resubmit::forget_ends(&mut fresh, |name| name.parse().is_ok_and(|name| others.find(&name).is_some()));
        let Some(array) = &job.array else { return Ok((fresh, None)) };
        let mut done = if self.all { Indexes::default() } else { array.tally.succeeded.clone() };
        // A member that was resubmitted by itself has that member's name.
        for other in others.all.iter().filter(|other| other.kind == job.kind) {
            let is_member = |(of, index): &(&str, u32)| {
                of == self.name.as_ref().unwrap_or(&job.name) && array.spec.indexes.contains(*index)
            };
            let Some((_, index)) = array::split_name(&other.name).filter(is_member) else { continue };
            ensure!(
                done.contains(index) || (other.state == State::Succeeded && !self.all),
                "member {index} cannot run while another job is named {0}; `muster cancel {0}` deletes that",
                other.name
            );
            done = done.with(&Indexes::from_iter([index]));
        }
        let left = array.spec.indexes.without(&done);
        ensure!(!left.is_empty(), "every member of {} has succeeded; --all runs them again", job.name);
        if !done.is_empty() {
            fresh["metadata"]["annotations"][names::ARRAY_DONE] = done.to_string().into();
        }
        Ok((fresh, Some(left)))
    }
}
