//! What every page has: the header, notices about missing rights, and the pieces that pages share.

use axum::http::StatusCode;
use maud::{DOCTYPE, Markup, html};

use super::Snapshot;
use crate::view::{Gap, State, Subject, brief};

/// Only a browser that runs no script loads the page again.
const RELOAD_SECONDS: u32 = 15;
const TABS: [(&str, &str); 5] =
    [("/", "Overview"), ("/jobs", "Jobs"), ("/gpus", "GPUs"), ("/usage", "Usage"), ("/history", "History")];

pub struct Page {
    pub status: StatusCode,
    /// What the tab says before the counts of jobs.
    pub title: Option<String>,
    pub body: Markup,
}

impl Page {
    pub fn new(title: impl Into<String>, body: Markup) -> Self {
        Self { status: StatusCode::OK, title: Some(title.into()), body }
    }

    /// Says what is wrong, and where to go instead.
    pub fn problem(status: StatusCode, title: &str, text: &str, (to, label): (&str, &str)) -> Self {
        let body = html! { h1 { (title) } section { p { (text) } p { a.link href=(to) { (label) " →" } } } };
        Self { status, ..Self::new(title, body) }
    }
}

pub fn around(path: &str, snapshot: &Snapshot, page: &Page) -> Markup {
    let is_blind = snapshot.is_blank() || snapshot.outage.is_some();
    let waiting = snapshot.singly().filter(|job| job.state == State::Waiting).count();
    let running = snapshot.singly().filter(|job| job.is_admitted).count();
    let (warning, pulse) = match &snapshot.outage {
        _ if snapshot.is_blank() => (Some("Not connected"), "Not connected".into()),
        Some((_, now)) => (Some("Out of date"), format!("{} old", brief(*now - snapshot.now))),
        None => (None, "Live".into()),
    };
    let counts =
        (warning.is_none() && page.title.is_none()).then(|| format!("{running} running, {waiting} waiting"));
    let title = [warning, page.title.as_deref(), counts.as_deref(), Some("muster")];
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                noscript { meta http-equiv="refresh" content=(RELOAD_SECONDS); }
                title { (Vec::from_iter(title.into_iter().flatten()).join(" · ")) }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/style.css";
                script type="module" src="/update.js" {}
            }
            body {
                header {
                    strong { img src="/icon.svg" alt="" width="20" height="20"; "muster" }
                    nav aria-label="Sections" {
                        @for (to, title) in TABS {
                            @let is_here = path == to || (to != "/" && path.starts_with(&format!("{to}/")));
                            a href=(to) aria-current=[is_here.then_some("page")] { (title) }
                        }
                    }
                    span.scope.faint {
                        @match &snapshot.namespace {
                            Some(namespace) => { "Namespace " (namespace) }
                            None if snapshot.is_blank() => {}
                            None => "All namespaces",
                        }
                    }
                    span.pulse.blind[is_blind] {
                        span.now { (pulse) }
                        @if !snapshot.is_blank() { " " (snapshot.now.format("%H:%M:%S UTC")) }
                    }
                    label.faint { input #pause type="checkbox" autocomplete="off"; " Pause" }
                }
                main.stale[is_blind] {
                    p #cut-off .trouble role="status" hidden {
                        "This page is out of date: " code { "muster dashboard" } " does not answer. It will keep trying."
                    }
                    @if let Some(text) = trouble(snapshot) { p #trouble .trouble role="alert" { (text) } }
                    (page.body)
                }
            }
        }
    }
}

pub fn notice(text: &str) -> Markup {
    html! { p.notice { (with_commands(text)) } }
}

/// What stands between backticks can be selected with one click.
pub fn with_commands(text: &str) -> Markup {
    html! { @for (nth, part) in text.split('`').enumerate() { @if nth % 2 == 1 { code { (part) } } @else { (part) } } }
}

/// Labels and their texts.
pub fn lines(lines: &[(&str, String)]) -> Markup {
    html! { dl { @for (label, text) in lines { dt { (label) } dd { (with_commands(text)) } } } }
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
