//! What every page has: the header, notices about missing rights, and links that keep the choices made.

use maud::{DOCTYPE, Markup, html};
use serde::{Deserialize, Serialize};

use super::Snapshot;
use crate::view::{Gap, State, Subject, brief};

const REFRESH_SECONDS: u32 = 3;

/// The query string.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Choices {
    pub uid: Option<String>,
    pub state: Option<String>,
    pub find: Option<String>,
    pub page: Option<usize>,
    pub paused: Option<bool>,
    /// The search box is open. A reload would lose what is being typed.
    pub typing: Option<bool>,
}

impl Choices {
    pub fn link(&self, path: &str) -> String {
        let query = serde_urlencoded::to_string(Self { typing: None, ..self.clone() }).unwrap_or_default();
        if query.is_empty() { path.into() } else { format!("{path}?{query}") }
    }

    /// The choices that carry over to another page.
    pub fn fresh(&self) -> Self {
        Self { paused: self.paused, ..Self::default() }
    }

    /// One page of `items`, and links to the pages beside it.
    pub fn paginate<'a, T>(&self, path: &str, items: &'a [T], size: usize) -> (&'a [T], Markup) {
        let pages = items.len().div_ceil(size).max(1);
        let page = self.page.unwrap_or(1).clamp(1, pages);
        let (first, end) = ((page - 1) * size, items.len().min(page * size));
        let to = |page| Self { page: Some(page), ..self.clone() }.link(path);
        let links = html! {
            @if pages > 1 {
                nav.pages {
                    @if page > 1 { a href=(to(page - 1)) { "← Previous" } }
                    span { (first + 1) "–" (end) " of " (items.len()) }
                    @if page < pages { a href=(to(page + 1)) { "Next →" } }
                }
            }
        };
        (&items[first..end], links)
    }
}

pub fn page(path: &str, snapshot: &Snapshot, choices: &Choices, body: Markup) -> Markup {
    let reloads = choices.paused != Some(true) && choices.typing != Some(true);
    let is_blind = snapshot.is_blank() || snapshot.outage.is_some();
    let time = snapshot.now.format("%H:%M:%S UTC");
    let waiting = snapshot.jobs.iter().filter(|job| job.state == State::Waiting).count();
    let (title, pulse) = match &snapshot.outage {
        _ if snapshot.is_blank() => ("Not connected".into(), "Not connected".into()),
        Some((_, now)) => ("Out of date".into(), format!("{} old · {time}", brief(*now - snapshot.now))),
        None => (
            format!("{} running, {waiting} waiting", snapshot.admitted),
            format!("{} · {time}", if reloads { "Live" } else { "Paused" }),
        ),
    };
    let toggle = Choices { paused: reloads.then_some(true), ..choices.clone() }.link(path);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if reloads { meta http-equiv="refresh" content=(REFRESH_SECONDS); }
                title { (title) " · muster" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/style.css";
            }
            body {
                header {
                    strong { img src="/icon.svg" alt="" width="20" height="20"; "muster" }
                    nav {
                        @for (to, title) in [("/", "Overview"), ("/jobs", "Jobs"), ("/gpus", "GPUs")] {
                            a href=(choices.fresh().link(to)) aria-current=[(to == path).then_some("page")] { (title) }
                        }
                    }
                    span.faint {
                        @match &snapshot.namespace {
                            Some(namespace) => { "Namespace " (namespace) }
                            None if snapshot.is_blank() => {}
                            None => "All namespaces",
                        }
                    }
                    a.pulse.live[reloads && !is_blind].blind[is_blind] href=(toggle)
                        title=(if reloads { "Pause" } else { "Resume" }) { (pulse) }
                }
                main.stale[is_blind] {
                    @if let Some(text) = trouble(snapshot) { p.trouble role="alert" { (text) } }
                    (body)
                }
            }
        }
    }
}

pub fn notice(text: &str) -> Markup {
    html! { p.notice { (text) } }
}

/// What spoils the whole page. Rights that a researcher usually lacks are mentioned where they matter.
fn trouble(snapshot: &Snapshot) -> Option<String> {
    if let Some((outage, now)) = &snapshot.outage {
        return Some(outage.sentence(*now));
    }
    [Subject::WRAPPER, Subject::Workload, Subject::LocalQueue].into_iter().find_map(|subject| match snapshot
        .gaps
        .get(&subject)?
    {
        Gap::NotServed => Some(format!("This cluster has no {subject} kind. Is muster installed there?")),
        Gap::Forbidden(_) => {
            Some(format!("You are not allowed to list {subject}s here. Choose your namespace with -n."))
        }
        Gap::Unreachable(_) => None,
    })
}
