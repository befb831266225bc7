//! The HTML report: one file, with no script and nothing to fetch.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Millis;
use super::figures::{self, Measure, unit_for};
use super::plot::{self, Axis};
use super::summary::{Group, Summary};
use super::text::{self, Breakdown, Table, letter};
use super::world::Load;

const POINTS_ON_A_LINE: usize = 240;
/// More would not be legible. The table below the plots has them all.
const BARS_SHOWN: usize = 12;

/// The page for one run, or for two side by side.
pub fn page(trace_name: &str, runs: &[Summary]) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "muster simulate: " (trace_name) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Replay of " (trace_name) }
                @for (index, run) in runs.iter().enumerate() {
                    p.legend { b class={ "run-" (index) } { (letter(index)) } code { (run.configuration) } }
                    @for warning in &run.warnings { p.warning { (warning) } }
                }
                div.panels {
                    div { (table("figures", &text::overview(runs))) }
                    (wait_bars(runs, "Mean wait by job size", "GPUs a job", |run| &run.by_size))
                    (timeline(runs, "GPUs running jobs (dashed: all GPUs)", |load| load.running_gpus, true))
                    (timeline(runs, "GPUs that queued jobs ask for", |load| load.waiting_gpus, false))
                    (wait_distribution(runs))
                    (loss_bars(runs))
                    @if runs.iter().any(|run| run.by_queue.len() > 1) {
                        (wait_bars(runs, "Mean wait by queue", "queue", |run| &run.by_queue))
                    }
                }
                h2 { "Goodput" }
                (breakdown(runs, &text::losses(runs)))
                h2 { "By job size" }
                (breakdown(runs, &text::by_size(runs)))
                h2 { "By queue" }
                (breakdown(runs, &text::by_queue(runs)))
                @for (title, rows) in text::stranded(runs) {
                    h2 { (title) }
                    (table("words wide", &rows))
                }
                footer {
                    "A job's wait is all the time from its submission to its end in which it did not run. "
                    "Utilisation is the share of all GPUs that ran jobs. "
                    "Goodput is the share of the GPU time that jobs held which was training that they kept."
                }
            }
        }
    };
    page.into_string()
}

/// Two runs get a small table for each part, so that a row is one figure in one unit.
fn breakdown(runs: &[Summary], it: &Breakdown) -> Markup {
    html! {
        @if runs.len() == 1 { (table("figures wide", &it.wide(runs))) } @else {
            div.parts {
                @for (name, rows) in &it.parts {
                    div { (table("figures", &text::tall(&format!("{}: {name}", it.heading), runs, rows))) }
                }
            }
        }
    }
}

/// Each cell knows its heading, which a narrow screen shows beside it.
fn table(class: &str, rows: &Table) -> Markup {
    let Some((headings, rows)) = rows.split_first() else { return html! {} };
    html! {
        table class=(class) {
            thead { tr { @for cell in headings { th { (cell) } } } }
            tbody { @for row in rows { tr { @for (at, cell) in row.iter().enumerate() {
                td data-label=[headings.get(at)] {
                    @match cell.split_once(" (").filter(|_| at > 0 && class == "figures") {
                        Some((difference, change)) => { (difference) " " small { "(" (change) } }
                        None => (cell),
                    }
                }
            } } } }
        }
    }
}

fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::max)
}

fn timeline(runs: &[Summary], caption: &str, part: fn(Load) -> i64, show_capacity: bool) -> Markup {
    let seconds = largest(runs.iter().map(|run| run.makespan_seconds.as_f64()));
    let (unit, length) = unit_for(seconds);
    let time_of = |step: usize| (step as f64 + 0.5) / POINTS_ON_A_LINE as f64 * seconds / length;
    let line = |run: &Summary| {
        let means = run.timeline((seconds * 1000.0) as Millis, POINTS_ON_A_LINE, part);
        means.into_iter().enumerate().map(|(step, mean)| (time_of(step), mean)).collect::<Vec<_>>()
    };
    let series: Vec<_> = runs.iter().map(line).collect();
    let levels: Vec<_> = runs.iter().filter(|_| show_capacity).map(|run| run.gpus as f64).collect();
    let most = largest(series.iter().flatten().map(|point| point.1).chain(levels.iter().copied()));
    let x = Axis::up_to(seconds / length, format!("time since the first submission ({unit})"));
    plot::lines(caption, &x, &Axis::up_to(most, "GPUs"), &series, &levels)
}

fn wait_distribution(runs: &[Summary]) -> Markup {
    let longest = largest(runs.iter().map(|run| run.waits.max_wait_seconds.as_f64()));
    let (unit, length) = unit_for(longest);
    let line = |run: &Summary| {
        let point = |step: usize| {
            let share = step as f64 / POINTS_ON_A_LINE as f64;
            let rank = (share * run.all_waits.len() as f64).ceil() as usize;
            let wait = run.all_waits.get(rank.saturating_sub(1))?;
            Some((share * 100.0, *wait as f64 / 1000.0 / length))
        };
        (0..=POINTS_ON_A_LINE).filter_map(point).collect()
    };
    let series: Vec<_> = runs.iter().map(line).collect();
    let x = Axis::up_to(100.0, "jobs, from the shortest wait to the longest (%)");
    plot::lines(
        "Every job's wait",
        &x,
        &Axis::up_to(longest / length, format!("wait ({unit})")),
        &series,
        &[],
    )
}

fn loss_bars(runs: &[Summary]) -> Markup {
    let losses: Vec<_> = runs.iter().map(|run| run.gpu_hours_held.losses()).collect();
    let bar = |hours: f64| Some((hours, format!("{} GPU-hours", figures::number(hours, 1))));
    let causes = losses.iter().take(1).flatten().enumerate();
    let bars: Vec<_> = causes
        .map(|(at, (cause, _))| (*cause, losses.iter().map(|run| bar(run[at].1.total())).collect()))
        .collect();
    let most = largest(losses.iter().flatten().map(|(_, cost)| cost.total()));
    plot::bars("GPU time that was held and lost", "cause", &Axis::up_to(most, "GPU-hours"), &bars)
}

fn wait_bars(runs: &[Summary], caption: &str, x_title: &str, of: fn(&Summary) -> &Vec<Group>) -> Markup {
    let mut groups = text::aligned(runs, of);
    let longest_in = |groups: &[Option<&Group>]| {
        largest(groups.iter().flatten().map(|group| group.waits.mean_wait_seconds.as_f64()))
    };
    let mut caption = caption.to_owned();
    if groups.len() > BARS_SHOWN {
        groups.sort_by(|one, other| longest_in(&other.1).total_cmp(&longest_in(&one.1)));
        groups.truncate(BARS_SHOWN);
        caption += &format!(" (the {BARS_SHOWN} longest)");
    }
    let longest = largest(groups.iter().map(|(_, groups)| longest_in(groups)));
    let (unit, length) = unit_for(longest);
    let bar = |group: &Option<&Group>| {
        let wait = (*group)?.waits.mean_wait_seconds;
        Some((wait.as_f64() / length, figures::cells(Measure::Seconds, &[Some(wait.as_f64())]).concat()))
    };
    let bars: Vec<_> =
        groups.iter().map(|(name, groups)| (*name, groups.iter().map(bar).collect())).collect();
    plot::bars(&caption, x_title, &Axis::up_to(longest / length, format!("wait ({unit})")), &bars)
}
