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
use super::selection::Selection;
use super::target::{JobName, Target};
use crate::api::array::Indexes;
use crate::api::names;
use crate::view::{Kind, Membership};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    jobs: Selection,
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
        for name in &args.jobs.names(&client).await? {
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
    if let Some(member) = job.member_of.as_ref().filter(|_| !job.exists()) {
        ensure!(
            !job.state.is_over(),
            "{title} has ended ({:?}), and only its array's record of it is left",
            job.state
        );
        ensure!(
            action == Action::Cancel,
            "{title} has not been made yet; its array {} can be {}",
            member.array,
            action.done()
        );
        skip(&api, member).await?;
        return Ok(format!("{title} {}", action.done()));
    }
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
        // An admin's hold takes the place of its user's.
        if hold {
            stored(change(&api, &job.name, &job.uid, action)).await?;
        }
        return Ok(format!("{title} is {}", if hold { "already held" } else { "not held" }));
    }
    if hold {
        ensure!(!job.state.is_over(), "{title} cannot be held: it has ended ({:?})", job.state);
        ensure!(job.queue.is_some(), "{title} cannot be held: it is in no queue");
        ensure!(
            !(job.kind.0.is_pod() && job.is_admitted),
            "{title} cannot be held: a pod that has started can only be deleted, which `muster cancel` does"
        );
    }
    stored(change(&api, &job.name, &job.uid, action)).await?;
    let is_out_of_reach =
        action != Action::Release && job.why.as_ref().is_some_and(|why| why.cause == "Unreachable");
    if let Some(cluster) = job.cluster.as_ref().filter(|_| is_out_of_reach) {
        super::terminal::warn(&format!(
            "{title} may run on in cluster {cluster} until that answers again. Start nothing that writes to its files before then."
        ));
    }
    Ok(format!("{title} {}", action.done()))
}

/// Has an array pass over a member that it has yet to make.
async fn skip(api: &Api<DynamicObject>, member: &Membership) -> anyhow::Result<()> {
    let params = PatchParams { field_manager: Some(super::FIELD_MANAGER.into()), ..PatchParams::default() };
    stored(async {
        loop {
            let array = api.get_metadata(&member.array).await?.metadata;
            let before = array.annotations.as_ref().and_then(|all| all.get(names::ARRAY_SKIP)?.parse().ok());
            let all = Indexes::from_iter([member.index]).with(&before.unwrap_or_default());
            let (version, annotations) = (array.resource_version, json!({names::ARRAY_SKIP: all.to_string()}));
            let patch = json!({"metadata": {"uid": member.array_uid, "resourceVersion": version, "annotations": annotations}});
            match api.patch(&member.array, &params, &Patch::Merge(patch)).await {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                ended => return ended.map(drop),
            }
        }
    })
    .await
}

async fn change(api: &Api<DynamicObject>, name: &str, uid: &str, action: Action) -> kube::Result<()> {
    if action == Action::Cancel {
        let same_job = Preconditions { uid: Some(uid.into()), resource_version: None };
        return api.delete(name, &DeleteParams::background().preconditions(same_job)).await.map(drop);
    }
    let hold = (action == Action::Hold).then_some("true");
    // The webhook puts an admin's name in place of the second, and drops it for anyone else.
    let patch = json!({"metadata": {"uid": uid, "annotations": {names::HOLD: hold, names::HELD_BY: hold}}});
    let params = PatchParams { field_manager: Some(super::FIELD_MANAGER.into()), ..PatchParams::default() };
    api.patch(name, &params, &Patch::Merge(patch)).await.map(drop)
}
