//! Pages of jobs, and totals. Whole days come from the daily totals, so a report reads attempts only for
//! the part of a day at either of its ends.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;

use super::connection::{Connection, Row, Statement};
use super::daily::{DAY, Stretch};
use super::schema::{self, ATTEMPT_COLUMNS, AttemptRow, JOB_COLUMNS};
use crate::api::history::{Filter, Group, PAGE, Page, STALE_AFTER, Usage, UsageRow};
use crate::model::Time;

/// The jobs that existed at some time from `since` to `until`.
pub async fn jobs(
    connection: &Connection,
    filter: &Filter,
    submitted_since: Option<Time>,
    after: Option<(i64, String)>,
    most: usize,
) -> Result<Page> {
    let most = most.clamp(1, PAGE);
    let mut select =
        whose(Statement::new(format!("SELECT {JOB_COLUMNS} FROM muster_jobs WHERE 1 = 1")), filter)
            .bind_some(" AND submitted >= ", submitted_since)
            .bind_some(" AND submitted < ", filter.until);
    if let Some(name) = filter.name.as_ref().filter(|name| !name.is_empty()) {
        select = select.bind(" AND (name = ", name).bind(" OR part_of = ", name).then(")");
    }
    if let Some(since) = filter.since {
        let still_runs = since.timestamp() - STALE_AFTER.num_seconds();
        select = select.bind(" AND (state = 'Pending' OR updated >= ", since);
        select = select.bind(" OR (state = 'Running' AND updated >= ", still_runs).then("))");
    }
    if let Some(queue) = &filter.queue {
        let ran_in = " OR EXISTS (SELECT 1 FROM muster_attempts WHERE job = id AND cluster_queue = ";
        select = select.bind(" AND (queue = ", queue).bind(ran_in, queue).then("))");
    }
    if let Some((submitted, id)) = &after {
        select = select.then(" AND (submitted, id) < ").list([(*submitted).into(), id.into()]);
    }
    let rows =
        connection.run(select.bind(" ORDER BY submitted DESC, id DESC LIMIT ", most as i64 + 1)).await?;
    let has_more = rows.len() > most;
    let mut items: Vec<_> = rows.into_iter().take(most).map(|row| schema::read_job(row).job).collect();
    let Some(last) = items.last() else { return Ok(Page::default()) };
    let next = has_more.then(|| format!("{}/{}", last.submitted_at.timestamp(), schema::id_of(last)));

    let places: BTreeMap<String, usize> = items.iter().map(schema::id_of).zip(0..).collect();
    let select = Statement::new(format!("SELECT {ATTEMPT_COLUMNS} FROM muster_attempts WHERE job IN "));
    let select = select.list(places.keys().map(Into::into)).then(" ORDER BY started, number");
    for AttemptRow { job, attempt, .. } in connection.run(select).await?.into_iter().map(AttemptRow::read) {
        if let Some(job) = places.get(&job).map(|at| &mut items[*at]) {
            job.gpu_seconds = job.gpu_seconds.saturating_add(attempt.gpu_seconds);
            job.attempts.push(attempt);
        }
    }
    Ok(Page { items, next })
}

fn whose(select: Statement, filter: &Filter) -> Statement {
    select
        .bind_some(" AND namespace = ", filter.namespace.as_ref())
        .bind_some(" AND submitter = ", filter.user.as_ref())
}

fn narrowed(select: Statement, filter: &Filter) -> Statement {
    match &filter.queue {
        Some(queue) => {
            whose(select, filter).bind(" AND (queue = ", queue).bind(" OR cluster_queue = ", queue).then(")")
        }
        None => whose(select, filter),
    }
}

/// Attempts and daily totals have all of these, but for the day.
fn column(group: Group) -> &'static str {
    match group {
        Group::User => "submitter",
        Group::Queue => "cluster_queue",
        Group::Flavor => "flavor",
        Group::Namespace => "namespace",
        Group::LocalQueue => "namespace || '/' || queue",
        Group::Day => "day",
    }
}

/// `day` stands in for the column that a row of attempts lacks.
fn keys(row: &mut Row, by: &[Group], day: Option<i64>) -> Vec<String> {
    let date = |day: i64| Time::from_timestamp(day * DAY, 0).unwrap_or_default().date_naive().to_string();
    let key = |group: &Group| match group {
        Group::Day => date(day.unwrap_or_else(|| row.number())),
        _ => row.text(),
    };
    by.iter().map(key).collect()
}

pub async fn usage(connection: &Connection, filter: &Filter, by: &[Group]) -> Result<Usage> {
    let since = filter.since.map_or(0, |since| since.timestamp().max(0));
    let until = filter.until.map_or(i64::MAX / 2 / DAY * DAY, |until| until.timestamp()).max(since);
    let days = (since + DAY - 1) / DAY..until / DAY;
    let mut totals: BTreeMap<Vec<String>, (i64, i64)> = BTreeMap::new();
    let mut add = |keys, (gpu_seconds, attempts): (i64, i64)| {
        let total = totals.entry(keys).or_default();
        *total = (total.0.saturating_add(gpu_seconds), total.1 + attempts);
    };
    for mut row in connection.run(whole_days(filter, by, &days)).await? {
        add(keys(&mut row, by, None), (row.number(), row.number()));
    }
    let first_end = until.min(days.start * DAY);
    for part in
        [since..first_end, (days.end * DAY).max(first_end)..until].into_iter().filter(|it| !it.is_empty())
    {
        for mut row in connection.run(part_of_a_day(filter, by, &part)).await? {
            let keys = keys(&mut row, by, Some(part.start / DAY));
            add(
                keys,
                Stretch { started: row.number(), ended: row.number(), gpu_seconds: row.number() }
                    .within(&part),
            );
        }
    }
    let used = totals.into_iter().filter(|(_, total)| *total != (0, 0));
    Ok(Usage {
        items: used.map(|(keys, (gpu_seconds, attempts))| UsageRow { keys, gpu_seconds, attempts }).collect(),
    })
}

fn whole_days(filter: &Filter, by: &[Group], days: &Range<i64>) -> Statement {
    let columns: Vec<&str> = by.iter().copied().map(column).collect();
    let sums = ["CAST(SUM(gpu_seconds) AS BIGINT)", "CAST(SUM(attempts) AS BIGINT)"];
    let select = format!("SELECT {} FROM muster_daily_usage", [&columns[..], &sums].concat().join(", "));
    let select = Statement::new(select).bind(" WHERE day >= ", days.start).bind(" AND day < ", days.end);
    narrowed(select, filter).then(if by.is_empty() { "" } else { " GROUP BY " }).then(&columns.join(", "))
}

/// An attempt that overlaps it has ended within a day of it, or is one of the few long ones.
fn part_of_a_day(filter: &Filter, by: &[Group], part: &Range<i64>) -> Statement {
    let columns = by.iter().filter(|group| **group != Group::Day).map(|group| column(*group));
    let columns = columns.chain(["started, ended, gpu_seconds"]).collect::<Vec<_>>().join(", ");
    let select = |before: Statement, length: &str| {
        let all =
            before.then(&format!("SELECT {columns} FROM muster_attempts WHERE ended - started {length}"));
        narrowed(all.bind(" AND ended >= ", part.start).bind(" AND started < ", part.end), filter)
    };
    let short = select(Statement::default(), "<= 86400").bind(" AND ended < ", part.end + DAY);
    select(short.then(" UNION ALL "), "> 86400")
}
