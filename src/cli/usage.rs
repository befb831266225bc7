//! `muster usage`: GPU time, added up by user, queue or flavor.

use chrono::{Datelike, NaiveTime};
use serde_json::{Value, json};

use super::connection::Connection;
use super::history::{Narrowing, or_dash};
use super::sheet::{self, Output};
use super::terminal::{self, Cell, Table};
use crate::api::history::{Filter, Group, UsageRow};
use crate::model::{Span, Time};
use crate::view::history::{self, Unread};
use crate::view::past::gpu_hours;
use crate::view::{self, stamp};

#[derive(clap::Args)]
pub struct Args {
    /// What to add up by; several go with commas
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "user")]
    by: Vec<Group>,
    /// Every namespace, which is the default for whoever may read them all
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    narrowing: Narrowing,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Output>,
    /// Leave out the line of column names, and the total
    #[arg(long)]
    no_headers: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(mut args: Args) -> anyhow::Result<()> {
    let typed = std::mem::take(&mut args.by);
    for group in typed {
        if !args.by.contains(&group) {
            args.by.push(group);
        }
    }
    args.connection.run(async |client| {
        let named = args.connection.namespace.as_deref().filter(|_| !args.all_namespaces);
        let mut filter = args.narrowing.filter(named)?;
        filter
            .since
            .get_or_insert(start_of_month(filter.until.map_or_else(view::now, |it| it - Span::seconds(1))));
        let mut rows = match history::usage(&client, &filter, &args.by).await {
            Err(Unread::Forbidden(_)) if named.is_none() => {
                filter.namespace = Some(client.default_namespace().into());
                history::usage(&client, &filter, &args.by).await?
            }
            rows => rows?,
        };
        if args.by.first() != Some(&Group::Day) {
            rows.sort_by_key(|row| std::cmp::Reverse(row.gpu_seconds));
        }
        let data: Vec<Value> = rows.iter().map(|row| args.object(row)).collect();
        match args.output {
            Some(Output::Csv) => args.print_csv(&rows),
            output if terminal::print_data(output.and_then(Output::format), &data)? => Ok(()),
            _ => Ok(args.print_table(&rows, &filter)?),
        }
    })
}

/// In UTC, as a monthly budget counts.
fn start_of_month(time: Time) -> Time {
    let day = time.date_naive();
    day.with_day(1).unwrap_or(day).and_time(NaiveTime::MIN).and_utc()
}

impl Args {
    fn object(&self, row: &UsageRow) -> Value {
        let mut object = json!({"gpuSeconds": row.gpu_seconds, "attempts": row.attempts});
        for (group, key) in self.by.iter().zip(&row.keys) {
            object[group.word().replace("-q", "Q")] = json!(key);
        }
        object
    }

    fn print_csv(&self, rows: &[UsageRow]) -> anyhow::Result<()> {
        let columns =
            self.by.iter().map(|group| group.word()).chain(["gpu_hours", "gpu_seconds", "attempts"]);
        let columns: Vec<String> = columns.map(|name| name.replace('-', "_")).collect();
        let cells = |row: &UsageRow| -> Vec<String> {
            let figures = [gpu_hours(row.gpu_seconds), row.gpu_seconds.to_string(), row.attempts.to_string()];
            row.keys.iter().map(|key| sheet::text(key)).chain(figures).collect()
        };
        sheet::print((!self.no_headers).then_some(columns).into_iter().chain(rows.iter().map(cells)))
    }

    fn print_table(&self, rows: &[UsageRow], filter: &Filter) -> std::io::Result<()> {
        let total: i64 = rows.iter().map(|row| row.gpu_seconds).sum();
        let mut table = Table::default();
        if !self.no_headers && !rows.is_empty() {
            let titles: Vec<String> = self.by.iter().map(|group| group.word().to_uppercase()).collect();
            table.heading(&Vec::from_iter(titles.iter().map(String::as_str).chain([
                "GPU-HOURS",
                "SHARE",
                "ATTEMPTS",
            ])));
        }
        for row in rows {
            let share = format!("{:.1}%", 100.0 * row.gpu_seconds as f64 / total.max(1) as f64);
            let figures = [gpu_hours(row.gpu_seconds), share, row.attempts.to_string()];
            table.row(row.keys.iter().map(|key| or_dash(key)).chain(figures.map(Cell::from)));
        }
        table.print()?;
        if !self.no_headers {
            let place =
                filter.namespace.as_ref().map_or("all namespaces".into(), |name| format!("namespace {name}"));
            let [since, until] = [filter.since, filter.until].map(|time| time.map_or("now".into(), stamp));
            terminal::remark(&format!("{} GPU-hours in {place}, from {since} to {until}.", gpu_hours(total)));
        }
        Ok(())
    }
}
