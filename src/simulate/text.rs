//! Figures in words: the tables that the terminal and the page both show.

use std::collections::HashMap;

use super::goodput::Cost;
use super::summary::{Group, Seconds, Summary};

/// How many jobs that never start are listed. The JSON output has them all.
const STRANDED_SHOWN: usize = 10;

/// The first row is the headings.
pub type Table = Vec<Vec<String>>;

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
    let by_queue = groups(runs, "Queue", |run| &run.by_queue);
    let by_size = groups(runs, "GPUs a job", |run| &run.by_size);
    let untitled =
        [legend, overview(runs), losses(runs), by_queue, by_size].map(|table| (String::new(), table));
    untitled.into_iter().chain(stranded(runs)).collect()
}

pub(super) fn overview(runs: &[Summary]) -> Table {
    let row = |name: &str, figure: fn(&Summary) -> String| {
        [name.to_owned()].into_iter().chain(runs.iter().map(figure)).collect()
    };
    let letters = (0..runs.len()).filter(|_| runs.len() > 1).map(|index| letter(index).into());
    vec![
        ["Whole cluster".into()].into_iter().chain(letters).collect(),
        row("GPUs", |run| number(run.gpus as f64, 0)),
        row("Jobs", |run| number(run.jobs as f64, 0)),
        row("GPU-hours", |run| number(run.gpu_hours, 1)),
        row("First submission to last end", |run| span(run.makespan_seconds)),
        row("Utilisation", |run| percent(run.utilisation)),
        row("Utilisation while jobs wait", |run| run.utilisation_while_jobs_wait.map_or("-".into(), percent)),
        row("Goodput", |run| run.goodput.map_or("-".into(), percent)),
        row("Total wait", |run| format!("{} s", number(run.waits.total_wait_seconds.as_f64(), 0))),
        row("Mean wait", |run| span(run.waits.mean_wait_seconds)),
        row("95th percentile wait", |run| span(run.waits.p95_wait_seconds)),
        row("Preemptions", |run| number(run.counts.preemptions as f64, 0)),
        row("Shrinks / growths", |run| pair(run.counts.shrinks, run.counts.growths)),
        row("Node failures / crashes", |run| pair(run.counts.node_failures, run.counts.crashes)),
        row("Stopped at their time limit", |run| number(run.timed_out as f64, 0)),
        row("Never started", |run| number(run.never_started.len() as f64, 0)),
    ]
}

fn pair(first: u64, second: u64) -> String {
    format!("{} / {}", number(first as f64, 0), number(second as f64, 0))
}

/// The GPU-hours that were held and are not useful, by cause. With two runs, each cause has two rows.
pub(super) fn losses(runs: &[Summary]) -> Table {
    let with_sum = |run: &Summary| {
        let losses = run.gpu_hours_held.losses();
        let sum = |part: fn(&Cost) -> f64| losses.iter().map(|(_, cost)| part(cost)).sum();
        let all = Cost { discarded: sum(|cost| cost.discarded), idle: sum(|cost| cost.idle) };
        losses.into_iter().chain([("All", all)])
    };
    let mut rows = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        for (place, (cause, cost)) in with_sum(run).enumerate() {
            let names = [if index == 0 { cause.to_owned() } else { String::new() }, letter(index).into()];
            let figures = [cost.discarded, cost.idle, cost.total()].map(|hours| number(hours, 1));
            rows.push((place, [&names[..], &figures].concat()));
        }
    }
    rows.sort_by_key(|(place, _)| *place);
    let headings = ["GPU-hours lost to", "", "Work discarded", "Idle", "Total"].map(str::to_owned).to_vec();
    lettered(runs, [headings].into_iter().chain(rows.into_iter().map(|(_, row)| row)).collect())
}

/// A table whose second column is the run's letter, which one run does not need.
fn lettered(runs: &[Summary], mut table: Table) -> Table {
    if runs.len() == 1 {
        table.iter_mut().for_each(|row| drop(row.remove(1)));
    }
    table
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

/// With two runs, each group has two rows, one above the other.
pub(super) fn groups(runs: &[Summary], heading: &str, of: fn(&Summary) -> &Vec<Group>) -> Table {
    let headings =
        [heading, "", "Jobs", "GPU-hours", "Utilisation", "Mean wait", "Median", "95th", "Longest"];
    let mut table = vec![headings.map(str::to_owned).to_vec()];
    for (name, groups) in aligned(runs, of) {
        let present = groups.into_iter().enumerate().filter_map(|(index, group)| Some((index, group?)));
        for (nth, (index, Group { jobs, gpu_hours, utilisation, waits, .. })) in present.enumerate() {
            table.push(vec![
                if nth == 0 { name.to_owned() } else { String::new() },
                letter(index).into(),
                number(*jobs as f64, 0),
                number(*gpu_hours, 1),
                percent(*utilisation),
                span(waits.mean_wait_seconds),
                span(waits.median_wait_seconds),
                span(waits.p95_wait_seconds),
                span(waits.max_wait_seconds),
            ]);
        }
    }
    lettered(runs, table)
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

/// With a comma between thousands. The value is not negative.
pub(super) fn number(value: f64, decimals: usize) -> String {
    let mut text = format!("{value:.decimals$}");
    let mut at = text.find('.').unwrap_or(text.len());
    while at > 3 {
        at -= 3;
        text.insert(at, ',');
    }
    text
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// The unit in which a span of this many seconds reads best, and its length.
pub(super) fn unit_for(seconds: f64) -> (&'static str, f64) {
    match seconds {
        ..120.0 => ("s", 1.0),
        ..7200.0 => ("min", 60.0),
        ..259_200.0 => ("h", 3600.0),
        _ => ("d", 86_400.0),
    }
}

pub(super) fn span(span: Seconds) -> String {
    let (unit, length) = unit_for(span.as_f64());
    format!("{} {unit}", number(span.as_f64() / length, usize::from(length > 1.0)))
}
