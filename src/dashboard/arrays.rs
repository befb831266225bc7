//! An array's progress, and its members.

use maud::{Markup, html};

use super::filter::Filter;
use super::frame::notice;
use super::{Snapshot, jobs};
use crate::view::{ArrayView, JobView};

const PAGE: usize = 100;

/// A bar with a part for each kind of member, and the same in words.
pub fn progress(array: &ArrayView) -> Markup {
    let parts = [
        ("succeeded", array.succeeded),
        ("failed", array.failed),
        ("cancelled", array.cancelled),
        ("running", array.running),
    ];
    let percent = |count: u32| format!("{:.2}%", 100.0 * f64::from(count) / f64::from(array.total.max(1)));
    let before = |nth: usize| parts[..nth].iter().map(|(_, count)| count).sum();
    html! {
        div.share {
            svg.bar.progress aria-hidden="true" {
                @for (nth, (class, count)) in parts.iter().enumerate() {
                    rect class=(class) x=(percent(before(nth))) width=(percent(*count)) {}
                }
            }
            span { "Array of " (array.total) ": " (array.summary()) }
        }
    }
}

/// Those that are not over come first, then those that failed.
pub fn members(snapshot: &Snapshot, job: &JobView, filter: &Filter) -> Markup {
    let Some(array) = &job.array else { return html! {} };
    let mut members = Vec::from_iter(&array.members);
    members.sort_by_key(|member| member.state);
    let (shown, links) = filter.paginate(&jobs::address(&job.namespace, &job.name), &members, PAGE);
    html! {
        section #members {
            h2 { "Members" }
            (progress(array))
            @if !shown.is_empty() { (jobs::table(snapshot, &Filter::default(), shown)) }
            (links)
            @if members.len() < array.total as usize {
                (notice("A member is made when its turn comes, and only the latest that have ended are kept."))
            }
        }
    }
}
