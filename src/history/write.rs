//! Adds entries and forgets old ones. The daily totals change in the same transaction as the attempts.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::connection::{Cell, Connection, Statement};
use super::daily::{DAY, Stretch};
use super::schema::{self, ATTEMPT_COLUMNS, AttemptRow, JOB_COLUMNS};
use crate::api::history::{Entry, JobRecord};
use crate::model::Time;

/// Keeps a statement within what both databases allow of parameters.
const ROWS_AT_ONCE: usize = 500;
const PRUNED_AT_ONCE: i64 = 500;

/// GPU-seconds and attempts to add, by the day and the five names that `muster_daily_usage` has.
type Changes = BTreeMap<(i64, [String; 5]), (i64, i64)>;

pub async fn add(connection: &Connection, mut entries: Vec<Entry>, kept_since: Time) -> Result<()> {
    let first_day = kept_since.timestamp().div_euclid(DAY);
    entries.retain(|entry| entry.job.updated_at.timestamp() >= first_day * DAY);
    connection.begin().await?;
    for some in entries.chunks(ROWS_AT_ONCE) {
        add_jobs(connection, some).await?;
        add_attempts(connection, some, first_day).await?;
    }
    connection.script("COMMIT").await
}

fn ids(entries: &[Entry]) -> impl Iterator<Item = Cell> {
    entries.iter().map(|entry| (&schema::id_of(&entry.job)).into())
}

async fn add_jobs(connection: &Connection, entries: &[Entry]) -> Result<()> {
    let select =
        Statement::new(format!("SELECT {JOB_COLUMNS} FROM muster_jobs WHERE id IN ")).list(ids(entries));
    let stored = connection.run(select).await?.into_iter().map(schema::read_job);
    let mut jobs: BTreeMap<_, _> = stored.map(|entry| (schema::id_of(&entry.job), entry)).collect();
    let mut changed = BTreeSet::new();
    for entry in entries {
        let id = schema::id_of(&entry.job);
        let new = Entry { job: JobRecord { attempts: Vec::new(), ..entry.job.clone() }, ..*entry };
        let merged = match jobs.get(&id) {
            Some(old) if new.supersedes(old) => completed(new, &old.job),
            Some(old) => completed(old.clone(), &new.job),
            None => new,
        };
        if jobs.get(&id) != Some(&merged) {
            changed.insert(id.clone());
            jobs.insert(id, merged);
        }
    }
    let rows = changed.iter().map(|id| schema::job_row(&jobs[id])).collect();
    upsert(connection, "muster_jobs", JOB_COLUMNS, 1, "", rows).await
}

/// News that was told after the job itself had gone may lack what other news of it has.
fn completed(mut entry: Entry, other: &JobRecord) -> Entry {
    let job = &mut entry.job;
    job.submitted_at = job.submitted_at.min(other.submitted_at);
    for (own, known) in [
        (&mut job.user, &other.user),
        (&mut job.image, &other.image),
        (&mut job.command, &other.command),
        (&mut job.part_of, &other.part_of),
    ] {
        if own.is_empty() {
            own.clone_from(known);
        }
    }
    entry
}

async fn add_attempts(connection: &Connection, entries: &[Entry], first_day: i64) -> Result<()> {
    let select = Statement::new(format!("SELECT {ATTEMPT_COLUMNS} FROM muster_attempts WHERE job IN "));
    let stored = connection.run(select.list(ids(entries))).await?.into_iter().map(AttemptRow::read);
    let mut attempts: BTreeMap<_, _> = stored.map(|row| (row.key(), row)).collect();
    let (mut changed, mut changes) = (BTreeSet::new(), Changes::new());
    for (job, attempt) in
        entries.iter().flat_map(|it| it.job.attempts.iter().map(|attempt| (&it.job, attempt)))
    {
        let (namespace, user) = (job.namespace.clone(), job.user.clone());
        let mut new = AttemptRow { job: schema::id_of(job), namespace, user, attempt: attempt.clone() };
        match attempts.get(&new.key()) {
            Some(old) if !attempt.supersedes(&old.attempt) => continue,
            Some(old) => {
                count(&mut changes, old, -1);
                new.user = if new.user.is_empty() { old.user.clone() } else { new.user };
            }
            None => {}
        }
        count(&mut changes, &new, 1);
        changed.insert(new.key());
        attempts.insert(new.key(), new);
    }
    let rows = changed.iter().map(|key| attempts[key].cells()).collect();
    upsert(connection, "muster_attempts", ATTEMPT_COLUMNS, 3, "", rows).await?;

    let changes = changes.iter().filter(|((day, _), change)| *day >= first_day && **change != (0, 0));
    let row = |((day, names), (gpu_seconds, attempts)): (&(i64, [String; 5]), &(i64, i64))| {
        let key = [Cell::from(*day)].into_iter().chain(names.iter().map(Cell::from));
        key.chain([*gpu_seconds, *attempts].map(Cell::from)).collect()
    };
    let columns = "day, namespace, submitter, queue, cluster_queue, flavor, gpu_seconds, attempts";
    let rows = changes.map(row).collect();
    upsert(connection, "muster_daily_usage", columns, 6, "+", rows).await
}

fn count(changes: &mut Changes, AttemptRow { namespace, user, attempt, .. }: &AttemptRow, sign: i64) {
    let names = [namespace, user, &attempt.queue, &attempt.cluster_queue, &attempt.flavor].map(String::clone);
    let (started, ended) = (attempt.started_at.timestamp(), attempt.ended_at.timestamp());
    for (day, (gpu_seconds, attempts)) in
        (Stretch { started, ended, gpu_seconds: attempt.gpu_seconds }).by_day()
    {
        let change = changes.entry((day, names.clone())).or_default();
        *change = (change.0.saturating_add(sign * gpu_seconds), change.1 + sign * attempts);
    }
}

/// The first `keys` columns are the table's key. `operator` joins a stored value and the new one, which
/// replaces it if there is none.
async fn upsert(
    connection: &Connection,
    table: &str,
    columns: &str,
    keys: usize,
    operator: &str,
    mut rows: Vec<Vec<Cell>>,
) -> Result<()> {
    let names: Vec<&str> = columns.split(", ").collect();
    let set = |name: &&str| match operator {
        "" => format!("{name} = excluded.{name}"),
        _ => format!("{name} = {table}.{name} {operator} excluded.{name}"),
    };
    let sets = names[keys..].iter().map(set).collect::<Vec<_>>().join(", ");
    let conflict = format!(" ON CONFLICT ({}) DO UPDATE SET {sets}", names[..keys].join(", "));
    while !rows.is_empty() {
        let mut insert = Statement::new(format!("INSERT INTO {table} ({columns}) VALUES "));
        for (at, row) in rows.split_off(rows.len().saturating_sub(ROWS_AT_ONCE)).into_iter().enumerate() {
            insert = insert.then(if at == 0 { "" } else { "," }).list(row);
        }
        connection.run(insert.then(&conflict)).await?;
    }
    Ok(())
}

/// Whole days go, and a job goes with all its attempts once the last is that old. Returns whether more is left.
pub async fn prune(connection: &Connection, kept_since: Time) -> Result<bool> {
    let first_day = kept_since.timestamp().div_euclid(DAY);
    connection.begin().await?;
    let select = Statement::default().bind("SELECT id FROM muster_jobs WHERE submitted < ", first_day * DAY);
    let select = select.bind(" AND updated < ", first_day * DAY).bind(" LIMIT ", PRUNED_AT_ONCE);
    let old: Vec<Cell> = connection.run(select).await?.into_iter().flat_map(|row| row.0).collect();
    if !old.is_empty() {
        connection.run(Statement::new("DELETE FROM muster_attempts WHERE job IN ").list(old.clone())).await?;
        connection.run(Statement::new("DELETE FROM muster_jobs WHERE id IN ").list(old.clone())).await?;
    }
    connection
        .run(Statement::default().bind("DELETE FROM muster_daily_usage WHERE day < ", first_day))
        .await?;
    connection.script("COMMIT").await?;
    Ok(old.len() as i64 == PRUNED_AT_ONCE)
}
