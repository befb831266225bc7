//! Keeps what the controller tells of jobs in a database, and answers questions about it.
//!
//! Adding an entry twice, or entries in another order, leaves the same rows. That is what lets every
//! step before it repeat whatever it is unsure of.

mod connection;
mod daily;
mod database;
mod postgres;
mod read;
mod recorder;
pub mod remote;
mod schema;
mod spool;
#[cfg(test)]
mod tests;
mod write;

use std::path::PathBuf;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::database::Database;
pub use self::recorder::Recorder;
use self::remote::Remote;
pub use crate::api::history::{AttemptRecord, Entry, Filter, Group, JobRecord, Outcome, Usage};
use crate::model::Time;

/// All that is asked of a store.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// What ended before `kept_since` is left out.
    Add { entries: Vec<Entry>, kept_since: Time },
    /// Forgets some of what ended before then. The answer is whether more is left.
    Prune { kept_since: Time },
    /// The answer is a `Page`.
    Jobs { filter: Filter, submitted_since: Option<Time>, after: Option<(i64, String)>, most: usize },
    /// The answer is a `Usage`.
    Usage { filter: Filter, by: Vec<Group> },
}

pub enum Store {
    Database(Database),
    /// The SQLite file of `muster history-server`, which several replicas can share.
    Remote(Box<Remote>),
}

impl Store {
    /// `url` names a database. Without one, a replica in a cluster uses the server in its namespace, and
    /// any other a file that is this cluster's alone. Nothing is opened yet.
    pub async fn choose(url: Option<&str>, namespace: Option<&str>, client: &Client) -> Result<Self> {
        Ok(match (url, namespace) {
            (Some(url), _) => Self::Database(Database::at(url)?),
            (None, Some(namespace)) => Self::Remote(Remote::new(client, namespace).into()),
            (None, None) => Self::Database(Database::in_file(own_file(client).await?)),
        })
    }

    /// Safe to cancel.
    pub async fn call(&self, call: Call) -> Result<Value> {
        match self {
            Self::Database(database) => database.call(call).await,
            Self::Remote(remote) => remote.call(&call).await,
        }
    }
}

/// Addresses change and are used again, so a cluster is known by the UID of its kube-system.
async fn own_file(client: &Client) -> Result<PathBuf> {
    let set = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home = set.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    let home = home.context("set HOME or XDG_DATA_HOME, under which the history of jobs is kept")?;
    let system = Api::<Namespace>::all(client.clone()).get_metadata("kube-system").await;
    let uid = system.context("cannot read the namespace kube-system")?.uid().unwrap_or_default();
    let name: String = uid.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').collect();
    let path = home.join(format!("muster/history/{name}.db"));
    tracing::info!("keeping the history of jobs in {}", path.display());
    Ok(path)
}
