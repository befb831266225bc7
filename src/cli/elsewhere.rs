//! The pods of a job that a manager has dispatched. They are reached with the caller's own rights in that
//! cluster, through a context of the caller's kubeconfig.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::Client;

use super::connection::Connection;
use super::logs::{self, Choice};
use super::target::{JobName, NotFound, Target};
use super::terminal;
use crate::view::{JobView, Kind, State, report};

/// A job is made in its cluster a moment after that is chosen.
const TRIES: u32 = 15;
const PAUSE: Duration = Duration::from_millis(200);
/// For the last lines of a job that the manager knows to have ended.
const LINGER: Duration = Duration::from_secs(3);

/// The client and the job where its pods are. `verb` is that of the command.
pub async fn reach(
    connection: &Connection,
    client: &Client,
    target: Target,
    verb: &str,
) -> Result<(Client, Target)> {
    match &target.job.cluster {
        Some(cluster) => find(connection, &target.job, cluster, verb).await,
        None => Ok((client.clone(), target)),
    }
}

async fn find(connection: &Connection, job: &JobView, cluster: &str, verb: &str) -> Result<(Client, Target)> {
    let name = if job.kind == Kind::WRAPPER {
        job.name.clone()
    } else {
        format!("{}/{}", job.kind.word(), job.name)
    };
    let Some((context, mut there)) = connection.to_worker(cluster, job.server.as_deref()) else {
        let server = job.server.as_ref().map(|server| format!(" ({server})")).unwrap_or_default();
        bail!(
            "{} Its pods are there, and your kubeconfig has no context for that cluster{server}. \
             With one, run `muster {verb} {name} -n {} --context {cluster}`",
            report::headline(job),
            job.namespace
        );
    };
    there.namespace = Some(job.namespace.clone());
    let wanted = JobName { kind: Some(job.kind), name: job.name.clone() };
    let search = async {
        let client = crate::cluster::client::connect(there.config().await?)?;
        for _ in 0..TRIES {
            match Target::find(&client, &wanted).await {
                Err(error) if error.is::<NotFound>() && job.state.is_over() => break,
                Err(error) if error.is::<NotFound>() => tokio::time::sleep(PAUSE).await,
                found => return Ok((client, found?.with_pods().await?)),
            }
        }
        match job.state.is_over() {
            true => {
                bail!("it has ended and was deleted with its logs; an admin can set multiKueue.keepFinished")
            }
            false => bail!("it is not there"),
        }
    };
    search.await.with_context(|| format!("{name} in cluster {cluster}, through context {context}"))
}

/// Follows the logs of a job through every cluster that it goes to, until it ends or is deleted.
pub async fn follow(
    connection: &Connection,
    target: &mut Target,
    choice: &Choice,
    mut on_change: impl FnMut(&JobView),
) -> Result<()> {
    let stay = |job: &JobView| job.cluster.clone().zip(job.admitted);
    let has_ended = |it: &Target| it.is_gone || it.job.state.is_over() || it.job.has_dead_chain();
    on_change(&target.job);
    loop {
        let job = target.job.clone();
        let print = async {
            if let Some(cluster) =
                job.cluster.as_ref().filter(|_| job.admitted.is_some() && job.state != State::Held)
            {
                match find(connection, &job, cluster, "logs -f").await {
                    Ok((client, mut there)) => logs::follow(&client, &mut there, choice, |_| {}).await?,
                    Err(error) => terminal::warn(&super::describe_error(&error)),
                }
            }
            anyhow::Ok(())
        };
        let watch = async {
            while !has_ended(target) && stay(&target.job) == stay(&job) {
                target.changed().await?;
                on_change(&target.job);
            }
            anyhow::Ok(())
        };
        {
            let (mut print, mut watch) = (std::pin::pin!(print), std::pin::pin!(watch));
            tokio::select! {
                printed = &mut print => {
                    printed?;
                    watch.await?;
                }
                watched = &mut watch => {
                    watched?;
                    tokio::time::timeout(LINGER, print).await.unwrap_or(Ok(()))?;
                }
            }
        }
        if has_ended(target) {
            return Ok(());
        }
    }
}
