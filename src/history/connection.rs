//! One connection to SQLite or PostgreSQL, for statements that both understand.
//!
//! Dropping it rolls back whatever it had begun.

use std::fmt::Write;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use rusqlite::types::{Value as SqliteValue, ValueRef};

use super::postgres::Session;
use crate::model::Time;

#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    Number(Option<i64>),
    Text(String),
}

impl From<i64> for Cell {
    fn from(number: i64) -> Self {
        Self::Number(Some(number))
    }
}

impl From<u32> for Cell {
    fn from(number: u32) -> Self {
        i64::from(number).into()
    }
}

impl From<Time> for Cell {
    fn from(time: Time) -> Self {
        time.timestamp().into()
    }
}

impl From<&String> for Cell {
    /// PostgreSQL refuses a text that holds a NUL, and would refuse its whole batch with it.
    fn from(text: &String) -> Self {
        Self::Text(text.replace('\0', "\u{fffd}"))
    }
}

/// Its cells are taken from left to right.
pub struct Row(pub std::vec::IntoIter<Cell>);

impl Row {
    pub fn text(&mut self) -> String {
        match self.0.next() {
            Some(Cell::Text(text)) => text,
            _ => String::new(),
        }
    }

    pub fn optional<N: TryFrom<i64>>(&mut self) -> Option<N> {
        match self.0.next() {
            Some(Cell::Number(number)) => number?.try_into().ok(),
            _ => None,
        }
    }

    pub fn number<N: TryFrom<i64> + Default>(&mut self) -> N {
        self.optional().unwrap_or_default()
    }

    pub fn time(&mut self) -> Time {
        Time::from_timestamp(self.number(), 0).unwrap_or_default()
    }
}

/// Values never become part of its text.
#[derive(Default)]
pub struct Statement {
    pub text: String,
    pub values: Vec<Cell>,
}

impl Statement {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), values: Vec::new() }
    }

    pub fn then(mut self, text: &str) -> Self {
        self.text.push_str(text);
        self
    }

    /// Appends the text, and then a parameter.
    pub fn bind(mut self, text: &str, value: impl Into<Cell>) -> Self {
        self.values.push(value.into());
        let _ = write!(self.text, "{text}${}", self.values.len());
        self
    }

    pub fn bind_some(self, text: &str, value: Option<impl Into<Cell>>) -> Self {
        match value {
            Some(value) => self.bind(text, value),
            None => self,
        }
    }

    /// Appends `(a, b, c)`. There must be at least one.
    pub fn list(self, values: impl IntoIterator<Item = Cell>) -> Self {
        let add = |all: Self, (at, value)| all.bind(if at == 0 { "(" } else { "," }, value);
        values.into_iter().enumerate().fold(self, add).then(")")
    }
}

pub enum Connection {
    Sqlite(Arc<Mutex<rusqlite::Connection>>),
    Postgres(Session),
}

impl Connection {
    pub async fn to_file(path: &Path) -> Result<Self> {
        let file = path.to_owned();
        let open = move || {
            if let Some(folder) = file.parent().filter(|folder| !folder.as_os_str().is_empty()) {
                DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            }
            let connection = rusqlite::Connection::open(&file)?;
            connection.busy_timeout(Duration::from_secs(20))?;
            // A receipt lets the only other copy go, so each commit reaches the disk.
            connection.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;",
            )?;
            anyhow::Ok(connection)
        };
        let connection = tokio::task::spawn_blocking(open).await?;
        let connection = connection.with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self::Sqlite(Arc::new(Mutex::new(connection))))
    }

    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Postgres(session) if session.is_closed())
    }

    /// Begins a transaction, once no other that writes is open.
    pub async fn begin(&self) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.script("BEGIN IMMEDIATE").await,
            Self::Postgres(session) => session.begin().await,
        }
    }

    /// Several statements with no parameters.
    pub async fn script(&self, text: &'static str) -> Result<()> {
        match self {
            Self::Sqlite(shared) => blocking(shared, move |connection| connection.execute_batch(text)).await,
            Self::Postgres(session) => session.script(text).await,
        }
    }

    pub async fn run(&self, statement: Statement) -> Result<Vec<Row>> {
        match self {
            Self::Sqlite(shared) => blocking(shared, move |connection| run(connection, statement)).await,
            Self::Postgres(session) => session.run(statement).await,
        }
    }
}

async fn blocking<T: Send + 'static>(
    shared: &Arc<Mutex<rusqlite::Connection>>,
    work: impl FnOnce(&rusqlite::Connection) -> rusqlite::Result<T> + Send + 'static,
) -> Result<T> {
    let shared = shared.clone();
    let work = move || work(&shared.lock().unwrap_or_else(PoisonError::into_inner));
    Ok(tokio::task::spawn_blocking(work).await??)
}

fn run(connection: &rusqlite::Connection, statement: Statement) -> rusqlite::Result<Vec<Row>> {
    // Each parameter appears once and in order. SQLite looks numbered ones up in a list, one by one.
    let mut pieces = statement.text.split('$');
    let first = pieces.next().into_iter();
    let pieces = first.chain(pieces.map(|piece| piece.trim_start_matches(|c: char| c.is_ascii_digit())));
    let mut prepared = connection.prepare(&pieces.collect::<Vec<_>>().join("?"))?;
    let values = statement.values.into_iter().map(|value| match value {
        Cell::Number(number) => number.map_or(SqliteValue::Null, SqliteValue::Integer),
        Cell::Text(text) => SqliteValue::Text(text),
    });
    let (width, mut all) = (prepared.column_count(), Vec::new());
    let mut rows = prepared.query(rusqlite::params_from_iter(values))?;
    while let Some(row) = rows.next()? {
        let cell = |at: usize| {
            row.get_ref(at).map(|value| match value {
                ValueRef::Integer(number) => Cell::Number(Some(number)),
                ValueRef::Text(text) => Cell::Text(String::from_utf8_lossy(text).into_owned()),
                _ => Cell::Number(None),
            })
        };
        all.push(Row((0..width).map(cell).collect::<Result<Vec<_>, _>>()?.into_iter()));
    }
    Ok(all)
}
