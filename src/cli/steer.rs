//! `muster cancel`, `muster hold` and `muster release`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::ensure;
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use serde_json::json;

use super::connection::{Connection, stored};
use super::target::{JobName, Target};
use crate::api::names;

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<JobName>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Cancel,
    Hold,
    Release,
}

/// A job that cannot be changed does not keep the others from being changed.
pub fn run(args: Args, action: Action) -> anyhow::Result<ExitCode> {
    args.connection.run(async |client| {
        let mut code = ExitCode::SUCCESS;
        for name in &args.jobs {
            match act(&client, name, action).await {
                // With nobody reading, the remaining jobs are still to be changed.
                Ok(done) => drop(writeln!(io::stdout(), "{done}")),
                Err(error) => code = super::report(&error),
            }
        }
        Ok(code)
    })
}

async fn act(client: &Client, name: &JobName, action: Action) -> anyhow::Result<String> {
    let target = Target::find(client, name).await?;
    let (job, title, api) = (&target.job, target.title(), target.api(client)?);
    if action == Action::Cancel {
        let same_job = Preconditions { uid: Some(job.uid.clone()), resource_version: None };
        stored(api.delete(&job.name, &DeleteParams::background().preconditions(same_job))).await?;
        return Ok(format!("{title} cancelled"));
    }
    let hold = action == Action::Hold;
    if job.held == hold {
        return Ok(format!("{title} is {}", if hold { "already held" } else { "not held" }));
    }
    if hold {
        ensure!(!job.state.is_over(), "{title} cannot be held: it has ended ({:?})", job.state);
        ensure!(job.queue.is_some(), "{title} cannot be held: it is in no queue");
    }
    let patch = json!({"metadata": {"uid": job.uid, "annotations": {names::HOLD: hold.then_some("true")}}});
    let params = PatchParams { field_manager: Some(super::FIELD_MANAGER.into()), ..PatchParams::default() };
    stored(api.patch(&job.name, &params, &Patch::Merge(patch))).await?;
    Ok(format!("{title} {}", if hold { "held" } else { "released" }))
}
