//! GPU-hours by day, and each budget through its period. Days are those of UTC.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{NaiveDate, NaiveTime};
use maud::{Markup, html};

use super::Snapshot;
use super::days::{self, Band, hours};
use super::filter::Filter;
use super::frame::{Page, notice};
use super::palette::Palette;
use super::reader::{Answer, Reader, read_or_why};
use crate::api::history::{self, Group, UsageRow};
use crate::model::{Span, Time};
use crate::view::budgets::BudgetView;

/// The values of `by`, which are also the filters that a row links to.
pub const GROUPS: [(&str, Group); 4] = [
    ("queue", Group::Queue),
    ("user", Group::User),
    ("namespace", Group::Namespace),
    ("flavor", Group::Flavor),
];
pub const MOST_DAYS: u32 = 366;
const USUAL_DAYS: u32 = 30;
const MOST_BANDS: usize = 8;
const MOST_ROWS: usize = 200;
const MOST_BUDGETS: usize = 48;
/// A budget for a day is shown over so many.
const DAILY_BUDGET_DAYS: u32 = 14;
/// The longest period of a budget.
const MONTH_DAYS: u32 = 31;

/// Each row has a day and one other key.
#[derive(Default)]
pub struct Figures {
    pub chosen: Answer<UsageRow>,
    pub by_cluster_queue: Answer<UsageRow>,
    pub by_local_queue: Answer<UsageRow>,
}

fn choices(filter: &Filter) -> ((&'static str, Group), u32) {
    let by = GROUPS.into_iter().find(|(word, _)| filter.by.as_deref() == Some(*word)).unwrap_or(GROUPS[0]);
    (by, filter.days.as_ref().and_then(|days| days.parse().ok()).unwrap_or(USUAL_DAYS))
}

/// The midnight at which the last `days` days began, today being one.
fn start(now: Time, days: u32) -> Time {
    (now - Span::days(i64::from(days) - 1)).date_naive().and_time(NaiveTime::MIN).and_utc()
}

fn dates(first: Time, days: u32) -> Vec<NaiveDate> {
    first.date_naive().iter_days().take(days as usize).collect()
}

impl Figures {
    pub async fn read(reader: &Reader, snapshot: &Snapshot, filter: &Filter) -> Self {
        let ((_, by), days) = choices(filter);
        let chosen =
            history::Filter { since: Some(start(snapshot.now, days)), ..filter.of_history(snapshot) };
        let (chosen, by_cluster_queue, by_local_queue) = tokio::join!(
            reader.usage(chosen, by),
            // Every namespace spends a ClusterQueue's budget.
            for_budgets(reader, snapshot, Group::Queue, None),
            for_budgets(reader, snapshot, Group::LocalQueue, snapshot.namespace.clone()),
        );
        Self { chosen, by_cluster_queue, by_local_queue }
    }
}

/// Nothing is asked if no queue of that level has a budget.
async fn for_budgets(
    reader: &Reader,
    snapshot: &Snapshot,
    level: Group,
    namespace: Option<String>,
) -> Answer<UsageRow> {
    snapshot.budgets.iter().find(|it| it.namespace.is_some() == (level == Group::LocalQueue))?;
    let since = Some(start(snapshot.now, MONTH_DAYS));
    reader.usage(history::Filter { namespace, since, ..history::Filter::default() }, level).await
}

pub fn page(snapshot: &Snapshot, filter: &Filter, figures: &Figures) -> Page {
    let ((by, _), days) = choices(filter);
    let choice = |key: &str, value: &str, is_chosen: bool, label: String| {
        let to = filter.with(key, value).link("/usage");
        html! { a id={ (key) "-" (value) } aria-current=[is_chosen.then_some("true")] href=(to) { (label) } }
    };
    let body = html! {
        section #usage {
            div.toolbar {
                h2 { "GPU-hours by day" }
                nav.filters aria-label="Grouping" {
                    @for (word, _) in GROUPS { (choice("by", word, word == by, format!("By {word}"))) }
                }
                nav.filters aria-label="Period" {
                    @for n in [7, USUAL_DAYS, 90] { (choice("days", &n.to_string(), n == days, format!("{n} days"))) }
                }
            }
            (filter.controls("/usage", None, &["by", "days"]))
            @match read_or_why(&figures.chosen) {
                Ok(rows) => (usage(snapshot, filter, rows)),
                Err(why) => (why),
            }
        }
        @if snapshot.budgets.is_empty() {
            (notice("No queue that you can see has a budget, which the annotation muster.dev/gpu-hours sets."))
        }
        div #budgets .budgets {
            @for it in snapshot.budgets.iter().take(MOST_BUDGETS) { (budget(snapshot, it, figures)) }
        }
        @if snapshot.budgets.len() > MOST_BUDGETS {
            (notice(&format!("The overview has the other {} budgets.", snapshot.budgets.len() - MOST_BUDGETS)))
        }
    };
    Page::new("Usage", body)
}

/// GPU-hours on each of `dates`, for each value of the second key.
fn series<'a>(rows: &'a [UsageRow], dates: &[NaiveDate]) -> BTreeMap<&'a str, Vec<f64>> {
    let mut series = BTreeMap::<_, Vec<f64>>::new();
    for row in rows {
        if let [day, key] = &row.keys[..]
            && let Some(at) = day.parse::<NaiveDate>().ok().and_then(|day| dates.binary_search(&day).ok())
        {
            series.entry(key.as_str()).or_insert_with(|| vec![0.0; dates.len()])[at] +=
                row.gpu_seconds as f64 / 3600.0;
        }
    }
    series
}

fn usage(snapshot: &Snapshot, filter: &Filter, rows: &[UsageRow]) -> Markup {
    let ((by, group), days) = choices(filter);
    let dates = dates(start(snapshot.now, days), days);
    let total = |values: &[f64]| values.iter().sum::<f64>();
    let mut all = Vec::from_iter(series(rows, &dates).into_iter().filter(|(_, values)| total(values) > 0.0));
    if all.is_empty() {
        return notice("No GPU time has been recorded in these days.");
    }
    all.sort_by(|one, other| total(&other.1).total_cmp(&total(&one.1)));
    let whole: f64 = all.iter().map(|(_, values)| total(values)).sum();
    let mut people = Palette::default();
    people.add(BTreeSet::from_iter(all.iter().take(MOST_BANDS).map(|(name, _)| *name)));
    let colour = |nth: usize, name: &str| match group {
        _ if nth >= MOST_BANDS => "others".to_owned(),
        Group::Queue => snapshot.palette.of_queue(name),
        Group::Namespace => snapshot.palette.of(name),
        _ => people.of(name),
    };
    let (first, others) = all.split_at(all.len().min(MOST_BANDS));
    let band = |nth, name: &str, values| Band { name: name.into(), colour: colour(nth, name), values };
    let mut bands =
        Vec::from_iter(first.iter().enumerate().map(|(nth, (name, values))| band(nth, name, values.clone())));
    let rest = (0..dates.len()).map(|day| others.iter().map(|(_, values)| values[day]).sum::<f64>());
    bands.push(band(MOST_BANDS, "all others", rest.collect()));
    html! {
        (days::chart("GPU-hours by day", &dates, &bands, None))
        table.totals {
            thead { tr { th { "By " (by) } th.number { "GPU-hours" } th.number { "Share" } th {} } }
            tbody {
                @for (nth, (name, values)) in all.iter().enumerate().take(MOST_ROWS) {
                    @let narrower = filter.with(by, *name);
                    @let can_narrow = group != Group::Flavor && !name.is_empty();
                    tr id={ "of-" (name) } {
                        td {
                            i class=(colour(nth, name)) {}
                            @if can_narrow { a href=(narrower.link("/usage")) { (name) } }
                            @else if name.is_empty() { "not known" } @else { (name) }
                        }
                        td.number { (hours(total(values))) }
                        td.number { (format!("{:.0}%", 100.0 * total(values) / whole)) }
                        td { @if can_narrow { a href=(narrower.with("by", None).with("days", None).link("/history")) { "Jobs" } } }
                    }
                }
                tr #all { td { b { "All" } } td.number { b { (hours(whole)) } } td {} td {} }
            }
        }
        @if all.len() > MOST_ROWS { (notice(&format!("The sum includes {} more.", all.len() - MOST_ROWS))) }
    }
}

fn budget(snapshot: &Snapshot, budget: &BudgetView, figures: &Figures) -> Markup {
    let (name, answer, colour) = match &budget.namespace {
        Some(team) => {
            (format!("{team}/{}", budget.queue), &figures.by_local_queue, snapshot.palette.of(team))
        }
        None => (budget.queue.clone(), &figures.by_cluster_queue, snapshot.palette.of_queue(&budget.queue)),
    };
    let period = u32::try_from((budget.renews_at - budget.began_at).num_days()).unwrap_or(1);
    let (dates, caption) = match period {
        ..=1 => (dates(start(snapshot.now, DAILY_BUDGET_DAYS), DAILY_BUDGET_DAYS), "Spent on each day"),
        _ => (dates(budget.began_at, period), "Spent by the end of each day"),
    };
    let chart = read_or_why(answer).map(|rows| {
        let mut values = series(rows, &dates).remove(name.as_str()).unwrap_or_else(|| vec![0.0; dates.len()]);
        if period > 1 {
            let passed = dates.partition_point(|day| *day <= snapshot.now.date_naive());
            (1..passed).for_each(|day| values[day] += values[day - 1]);
        }
        days::chart(caption, &dates, &[Band { name: name.clone(), colour, values }], Some(budget.gpu_hours))
    });
    html! {
        section id={ "budget-" (name) } {
            h2 { span { span { "Budget of " (name) } (tag(budget)) } }
            p { (budget.to_string()) }
            @match chart {
                Ok(chart) => { (chart) (notice(&format!("{caption}. The dashed line is the budget."))) }
                Err(why) => (why),
            }
        }
    }
}

/// `43% of the month's budget`.
pub fn tag(budget: &BudgetView) -> Markup {
    let percent = (100.0 * budget.spent_gpu_hours / budget.gpu_hours).floor();
    html! {
        @if budget.is_spent() { span.tag.bad { "budget spent" } }
        @else { span.tag.warm[percent >= 80.0] { (percent) "% of the " (budget.period) "'s budget" } }
    }
}
