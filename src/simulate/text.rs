//! Figures in words: the tables that the terminal and the page both show.

use std::collections::HashMap;

use super::figures::{self, Measure};
use super::goodput::Cost;
use super::summary::{Group, Summary};

/// How many jobs that never start are listed. The JSON output has them all.
const STRANDED_SHOWN: usize = 10;

/// The first row is the headings.
pub type Table = Vec<Vec<String>>;

const DIFFERENCE: &str = "B - A";

/// One figure of every run that has it.
pub(super) struct Row {
    name: &'static str,
    measure: Measure,
    values: Vec<Option<f64>>,
}

/// The same figures for each of several things.
pub(super) struct Breakdown {
    pub heading: &'static str,
    pub parts: Vec<(String, Vec<Row>)>,
}

/// The letter by which a configuration goes when there are two.
pub(super) fn letter(index: usize) -> char {
    if index == 0 { 'A' } else { 'B' }
}

/// What the terminal shows: tables, each under a title that may be empty.
pub fn sections(runs: &[Summary]) -> Vec<(String, Table)> {
    let mut legend = vec![vec!["Configuration".into()]];
    for (index, run) in runs.iter().enumerate() {
        let name = if runs.len() > 1 { format!("{}: ", letter(index)) } else { String::new() };
        legend.push(vec![format!("{name}{}", run.configuration)]);
    }
    let breakdowns = [losses(runs), by_queue(runs), by_size(runs)].map(|it| it.wide(runs));
    let untitled = [legend, overview(runs)].into_iter().chain(breakdowns).map(|table| (String::new(), table));
    untitled.chain(stranded(runs)).collect()
}

/// What tells the columns of the runs apart. One run needs nothing.
fn run_names(runs: &[Summary]) -> Vec<String> {
    if runs.len() == 1 { Vec::new() } else { vec![letter(0).into(), letter(1).into(), DIFFERENCE.into()] }
}

/// A row for each figure, and a column for each run.
pub(super) fn tall(heading: &str, runs: &[Summary], rows: &[Row]) -> Table {
    let rows = rows.iter().map(|Row { name, measure, values }| {
        let mut cells = figures::cells(*measure, values);
        if let (Some(change), Some(last)) = (figures::change(*measure, values), cells.last_mut()) {
            *last += &format!(" ({change})");
        }
        [vec![(*name).to_owned()], cells].concat()
    });
    [[vec![heading.to_owned()], run_names(runs)].concat()].into_iter().chain(rows).collect()
}

impl Breakdown {
    /// A column for each figure. With two runs, each part has three rows.
    pub(super) fn wide(&self, runs: &[Summary]) -> Table {
        let (names, mut headings) = (run_names(runs), vec![self.heading.to_owned()]);
        headings.extend(names.first().map(|_| String::new()));
        headings.extend(self.parts.iter().take(1).flat_map(|(_, rows)| rows).map(|row| row.name.to_owned()));
        let mut table = vec![headings];
        for (part, rows) in &self.parts {
            let columns = Vec::from_iter(rows.iter().map(|row| figures::cells(row.measure, &row.values)));
            for nth in 0..names.len().max(1) {
                let title = [if nth == 0 { part.clone() } else { String::new() }].into_iter();
                let cells = columns.iter().map(|column| column[nth].clone());
                table.push(title.chain(names.get(nth).cloned()).chain(cells).collect());
            }
        }
        table
    }
}

pub(super) fn overview(runs: &[Summary]) -> Table {
    use Measure::{Count, GpuHours, Seconds, Share};
    let optional = |name, measure, of: fn(&Summary) -> Option<f64>| Row {
        name,
        measure,
        values: runs.iter().map(of).collect(),
    };
    let row = |name, measure, of: fn(&Summary) -> f64| Row {
        name,
        measure,
        values: runs.iter().map(of).map(Some).collect(),
    };
    let rows = [
        row("GPUs", Count, |run| run.gpus as f64),
        row("Jobs", Count, |run| run.jobs as f64),
        row("GPU-hours", GpuHours, |run| run.gpu_hours),
        row("First submission to last end", Seconds, |run| run.makespan_seconds.as_f64()),
        row("Utilisation", Share, |run| run.utilisation),
        optional("Utilisation while jobs wait", Share, |run| run.utilisation_while_jobs_wait),
        optional("Goodput", Share, |run| run.goodput),
        row("Total wait", Seconds, |run| run.waits.total_wait_seconds.as_f64()),
        row("Mean wait", Seconds, |run| run.waits.mean_wait_seconds.as_f64()),
        row("95th percentile wait", Seconds, |run| run.waits.p95_wait_seconds.as_f64()),
        row("Preemptions", Count, |run| run.counts.preemptions as f64),
        row("Shrinks", Count, |run| run.counts.shrinks as f64),
        row("Growths", Count, |run| run.counts.growths as f64),
        row("Node failures", Count, |run| run.counts.node_failures as f64),
        row("Crashes", Count, |run| run.counts.crashes as f64),
        row("Stopped at their time limit", Count, |run| run.timed_out as f64),
        row("Never started", Count, |run| run.never_started.len() as f64),
    ];
    tall("Whole cluster", runs, &rows)
}

/// The GPU-hours that were held and are not useful, by cause.
pub(super) fn losses(runs: &[Summary]) -> Breakdown {
    let with_sum = |run: &Summary| {
        let losses = run.gpu_hours_held.losses();
        let sum = |part: fn(&Cost) -> f64| losses.iter().map(|(_, cost)| part(cost)).sum();
        let all = Cost { discarded: sum(|cost| cost.discarded), idle: sum(|cost| cost.idle) };
        Vec::from_iter(losses.into_iter().chain([("All", all)]))
    };
    let losses = Vec::from_iter(runs.iter().map(with_sum));
    let parts = losses.iter().take(1).flatten().enumerate().map(|(at, (cause, _))| {
        let row = |name, of: fn(Cost) -> f64| Row {
            name,
            measure: Measure::GpuHours,
            values: losses.iter().map(|run| Some(of(run[at].1))).collect(),
        };
        let rows = vec![
            row("Work discarded", |it| it.discarded),
            row("Idle", |it| it.idle),
            row("Total", Cost::total),
        ];
        ((*cause).to_owned(), rows)
    });
    Breakdown { heading: "GPU-hours lost to", parts: parts.collect() }
}

/// The names that any run has, in the runs' own order, each with its group in every run.
pub(super) fn aligned(runs: &[Summary], of: fn(&Summary) -> &Vec<Group>) -> Vec<(&str, Vec<Option<&Group>>)> {
    let mut rows: Vec<(&str, Vec<Option<&Group>>)> = Vec::new();
    let mut positions = HashMap::new();
    for (index, run) in runs.iter().enumerate() {
        for group in of(run) {
            let at = *positions.entry(&group.name).or_insert_with(|| {
                rows.push((&group.name, vec![None; runs.len()]));
                rows.len() - 1
            });
            rows[at].1[index] = Some(group);
        }
    }
    rows
}

pub(super) fn by_queue(runs: &[Summary]) -> Breakdown {
    groups(runs, "Queue", |run| &run.by_queue)
}

pub(super) fn by_size(runs: &[Summary]) -> Breakdown {
    groups(runs, "GPUs a job", |run| &run.by_size)
}

fn groups(runs: &[Summary], heading: &'static str, of: fn(&Summary) -> &Vec<Group>) -> Breakdown {
    use Measure::{Count, GpuHours, Seconds, Share};
    let parts = aligned(runs, of).into_iter().map(|(part, groups)| {
        let row = |name, measure, of: fn(&Group) -> f64| Row {
            name,
            measure,
            values: groups.iter().map(|group| group.map(of)).collect(),
        };
        let rows = vec![
            row("Jobs", Count, |it| it.jobs as f64),
            row("GPU-hours", GpuHours, |it| it.gpu_hours),
            row("Utilisation", Share, |it| it.utilisation),
            row("Mean wait", Seconds, |it| it.waits.mean_wait_seconds.as_f64()),
            row("Median", Seconds, |it| it.waits.median_wait_seconds.as_f64()),
            row("95th", Seconds, |it| it.waits.p95_wait_seconds.as_f64()),
            row("Longest", Seconds, |it| it.waits.max_wait_seconds.as_f64()),
        ];
        (part.to_owned(), rows)
    });
    Breakdown { heading, parts: parts.collect() }
}

/// A titled table for each run in which some jobs never start.
pub(super) fn stranded(runs: &[Summary]) -> impl Iterator<Item = (String, Table)> {
    runs.iter().enumerate().filter(|(_, run)| !run.never_started.is_empty()).map(move |(index, run)| {
        let mut title = "Never started".to_owned();
        if runs.len() > 1 {
            title += &format!(" in {}", letter(index));
        }
        if run.never_started.len() > STRANDED_SHOWN {
            title += &format!(" (the first {STRANDED_SHOWN} of {})", run.never_started.len());
        }
        let mut table = vec![["Line", "Job", "GPUs", "Why"].map(str::to_owned).to_vec()];
        for job in run.never_started.iter().take(STRANDED_SHOWN) {
            table.push(vec![
                job.line.to_string(),
                job.job_id.clone(),
                job.num_gpu.to_string(),
                job.reason.clone(),
            ]);
        }
        (title, table)
    })
}
