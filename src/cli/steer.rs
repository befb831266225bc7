//! `muster cancel`, `muster hold` and `muster release`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::ensure;
use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, Preconditions};
use kube::{Api, Client};
use serde_json::json;

use super::connection::{Connection, answered, stored};
use super::target::{JobName, Target};
use crate::api::names;
use crate::view::Kind;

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

impl Action {
    fn done(self) -> &'static str {
        match self {
            Self::Cancel => "cancelled",
            Self::Hold => "held",
            Self::Release => "released",
        }
    }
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
    // The Workload of a pod group stands for its pods.
    if job.kind == Kind::WORKLOAD {
        let owners =
            answered(api.get_metadata(&job.name)).await?.metadata.owner_references.unwrap_or_default();
        if !owners.is_empty() && owners.iter().all(|owner| owner.kind == Pod::KIND) {
            let pods = Api::default_namespaced_with(client.clone(), &ApiResource::erase::<Pod>(&()));
            for pod in owners {
                let unless_gone = |error| {
                    if matches!(&error, kube::Error::Api(it) if it.code == 404) { Ok(()) } else { Err(error) }
                };
                stored(async { change(&pods, &pod.name, &pod.uid, action).await.or_else(unless_gone) })
                    .await?;
            }
            return Ok(format!("{title} {}", action.done()));
        }
    }
    let hold = action == Action::Hold;
    if action != Action::Cancel && job.held == hold {
        return Ok(format!("{title} is {}", if hold { "already held" } else { "not held" }));
    }
    if hold {
        ensure!(!job.state.is_over(), "{title} cannot be held: it has ended ({:?})", job.state);
        ensure!(job.queue.is_some(), "{title} cannot be held: it is in no queue");
    }
    stored(change(&api, &job.name, &job.uid, action)).await?;
    Ok(format!("{title} {}", action.done()))
}

async fn change(api: &Api<DynamicObject>, name: &str, uid: &str, action: Action) -> kube::Result<()> {
    if action == Action::Cancel {
        let same_job = Preconditions { uid: Some(uid.into()), resource_version: None };
        return api.delete(name, &DeleteParams::background().preconditions(same_job)).await.map(drop);
    }
    let hold = (action == Action::Hold).then_some("true");
    let patch = json!({"metadata": {"uid": uid, "annotations": {names::HOLD: hold}}});
    let params = PatchParams { field_manager: Some(super::FIELD_MANAGER.into()), ..PatchParams::default() };
    api.patch(name, &params, &Patch::Merge(patch)).await.map(drop)
}
