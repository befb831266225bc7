//! A database, and the few connections that are kept to it.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::connection::Connection;
use super::postgres::Server;
use super::{Call, read, schema, write};

/// However many people ask, entries still get through.
const READERS: usize = 3;

enum Place {
    File(PathBuf),
    Postgres(Box<Server>),
}

pub struct Database {
    place: Place,
    idle: Mutex<Vec<Connection>>,
    readers: Semaphore,
    /// SQLite fails rather than waits if two connections turn a new file to WAL at once.
    opening: Semaphore,
}

impl Database {
    /// `postgres://…`, or `sqlite:PATH`.
    pub fn at(url: &str) -> Result<Self> {
        let url = url.trim();
        match url.split_once(':') {
            Some(("postgres" | "postgresql", _)) => Ok(Self::new(Place::Postgres(Server::at(url)?.into()))),
            Some(("sqlite", path)) if !path.is_empty() => {
                Ok(Self::in_file(path.strip_prefix("//").unwrap_or(path).into()))
            }
            _ => bail!("the URL of the history's database must start with postgres:// or sqlite:"),
        }
    }

    pub fn in_file(path: PathBuf) -> Self {
        Self::new(Place::File(path))
    }

    fn new(place: Place) -> Self {
        Self { place, idle: Mutex::default(), readers: Semaphore::new(READERS), opening: Semaphore::new(1) }
    }

    /// A call that fails, or is cancelled, takes its connection with it.
    pub async fn call(&self, call: Call) -> Result<Value> {
        let reads = matches!(call, Call::Jobs { .. } | Call::Usage { .. });
        let _turn = self.readers.acquire_many(reads.into()).await?;
        let connection = self.connection().await?;
        let answer = match call {
            Call::Add { entries, kept_since } => {
                write::add(&connection, entries, kept_since).await.map(|()| Value::Null)?
            }
            Call::Prune { kept_since } => json!(write::prune(&connection, kept_since).await?),
            Call::Jobs { filter, submitted_since, after, most } => {
                json!(read::jobs(&connection, &filter, submitted_since, after, most).await?)
            }
            Call::Usage { filter, by } => json!(read::usage(&connection, &filter, &by).await?),
        };
        self.idle().push(connection);
        Ok(answer)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn connection(&self) -> Result<Connection> {
        let idle = std::iter::from_fn(|| self.idle().pop()).find(|connection| !connection.is_closed());
        if let Some(connection) = idle {
            return Ok(connection);
        }
        let _turn = self.opening.acquire().await?;
        let connection = match &self.place {
            Place::File(path) => Connection::to_file(path).await?,
            Place::Postgres(server) => Connection::Postgres(server.connect().await?),
        };
        schema::migrate(&connection).await?;
        Ok(connection)
    }
}
