//! The next step of an array: record the members that have ended, make more, and delete old ones.
//!
//! A member has a finalizer until its end is on record in the array's status. So an index that is
//! neither there nor on record has never been made, whatever became of a leader, and each runs once.

use std::cmp::Reverse;

use kube::ResourceExt;
use serde_json::json;

use super::request::{Clock, Request, Sequence, Waiting};
use super::workload;
use crate::api::appwrapper::{AppWrapper, AppWrapperStatus, Phase};
use crate::api::array::{Array, Indexes, Tally};
use crate::api::write::{Kind, Target, Write, set_finalizer};
use crate::api::{conditions, names, time};
use crate::jobs::owner_reference;
use crate::model::{Cause, Fate, Span, Time, after};
use crate::sweeps::array;

/// How many members wait for quota at once. The others are not made yet, and cost nothing.
const AHEAD: usize = 16;
/// How many members that succeeded are kept for their logs, and how many of those that did not.
const KEPT: usize = 100;
/// How often it looks whether another job still has a member's name.
const NAME_RETRY: Span = Span::seconds(5);

pub struct Member<'a> {
    pub wrapper: &'a AppWrapper,
    pub index: u32,
    pub fate: Fate,
    /// It has no quota, and is not on hold by itself.
    pub is_in_line: bool,
}

pub struct Seen<'a> {
    pub array: &'a AppWrapper,
    pub members: &'a [Member<'a>],
    /// A hold or a dependency, which lets no member be made.
    pub obstacle: Option<Waiting>,
    /// Why the API server refused the last member.
    pub refusal: Option<&'a str>,
    /// Whether an AppWrapper of this name exists.
    pub is_taken: &'a dyn Fn(&str) -> bool,
}

pub fn is_marked(member: &AppWrapper) -> bool {
    member.finalizers().iter().any(|it| it == names::ARRAY_FINALIZER)
}

fn delete(member: &AppWrapper) -> Option<Write> {
    member.metadata.deletion_timestamp.is_none().then(|| Target::of(member).delete())
}

fn unmark(member: &AppWrapper) -> Option<Write> {
    set_finalizer(member, names::ARRAY_FINALIZER, false)
}

/// The write for an AppWrapper whose array is gone, or has let go of it. `array` is the one that it names.
pub fn stray(wrapper: &AppWrapper, array: Option<&AppWrapper>) -> Option<Write> {
    // `--cascade=orphan` takes the owner out of each member first.
    let stays = |array: &AppWrapper| {
        array.metadata.deletion_timestamp.is_none() || array.finalizers().iter().any(|it| it == "orphan")
    };
    match array::membership(&wrapper.metadata) {
        Some(_) if array.is_some_and(stays) => None,
        Some(_) => delete(wrapper).or_else(|| unmark(wrapper)),
        None => unmark(wrapper),
    }
}

pub fn step(seen: &Seen, spec: &Result<Array, String>, clock: &mut Clock) -> Vec<Sequence> {
    let (stored, now) = (array::tally(seen.array), clock.now);
    let mut status = seen.array.status.clone().unwrap_or_default();
    let mut writes = tidy(seen.members, &stored, &skipped(seen.array));
    let waiting = match spec {
        Err(why) => Some(Waiting::new(Cause::Never, &format!("{}: {why}", names::ARRAY), "correct the job.")),
        Ok(spec) => {
            let tally = count(seen, spec, stored);
            let unfinished = spec.indexes.without(&tally.ended());
            status.array = Some(tally.status());
            let has_begun = !seen.members.is_empty() || status.phase == Some(Phase::Running);
            status.phase = Some(if has_begun { Phase::Running } else { Phase::Suspended });
            if unfinished.is_empty() {
                conclude(&mut status, spec, &tally, now);
                None
            } else {
                seen.obstacle.clone().or_else(|| make(seen, spec, &unfinished, &mut writes, clock))
            }
        }
    };
    workload::show(&mut status.conditions, waiting.as_ref(), now);
    writes.extend(
        (seen.array.status.as_ref() != Some(&status)).then(|| Target::of(seen.array).put_status(&status)),
    );
    vec![vec![writes.into_iter().map(Request::Write).collect()]]
}

/// The record, with the members that have ended since and those that are never to be made.
fn count(seen: &Seen, spec: &Array, stored: Tally) -> Tally {
    let unfinished = spec.indexes.without(&stored.ended());
    let newly = |fate| {
        let ended = seen.members.iter().filter(|it| it.fate == fate && unfinished.contains(it.index));
        Indexes::from_iter(ended.map(|it| it.index))
    };
    let unmade = unmade(seen, &unfinished);
    let skipped = unmade.without(&unmade.without(&skipped(seen.array)));
    Tally {
        succeeded: stored.succeeded.with(&newly(Fate::Succeeded)),
        failed: stored.failed.with(&newly(Fate::Failed)),
        cancelled: stored.cancelled.with(&newly(Fate::Cancelled)).with(&skipped),
    }
}

fn skipped(array: &AppWrapper) -> Indexes {
    array.annotations().get(names::ARRAY_SKIP).and_then(|text| text.parse().ok()).unwrap_or_default()
}

fn unmade(seen: &Seen, unfinished: &Indexes) -> Indexes {
    unfinished.without(&seen.members.iter().map(|member| member.index).collect())
}

/// Makes the next members, and says what keeps one from being made.
fn make(
    seen: &Seen,
    spec: &Array,
    unfinished: &Indexes,
    writes: &mut Vec<Write>,
    clock: &mut Clock,
) -> Option<Waiting> {
    let live = || seen.members.iter().filter(|member| !member.fate.has_ended());
    let within_width = spec.width.map_or(usize::MAX, |width| (width as usize).saturating_sub(live().count()));
    let mut room = within_width.min(AHEAD.saturating_sub(live().filter(|member| member.is_in_line).count()));
    let (name, unmade) = (seen.array.name_any(), unmade(seen, unfinished));
    let (mut template, mut waiting) = (None, None);
    for index in unmade.iter() {
        let member = array::member_name(&name, index);
        if (seen.is_taken)(&member) {
            clock.reached(after(clock.now, NAME_RETRY));
            let what = format!("member {index} cannot be made while another AppWrapper is named {member}");
            waiting.get_or_insert_with(|| Waiting::new(Cause::Backoff, &what, "cancel that job."));
            continue;
        } else if room == 0 {
            break;
        }
        let mut object = array::member(template.get_or_insert_with(|| json!(seen.array)), index);
        object["metadata"]["ownerReferences"] =
            json!([owner_reference(Kind::of::<AppWrapper>(), &seen.array.metadata)]);
        object["metadata"]["finalizers"] = json!([names::ARRAY_FINALIZER]);
        writes.push(Write::create(seen.array.metadata.namespace.as_deref().unwrap_or_default(), object));
        room -= 1;
    }
    let refused = |why| {
        Waiting::new(Cause::Backoff, &format!("the API server refuses its members: {why}"), "tell an admin.")
    };
    seen.refusal.filter(|_| template.is_some()).map(refused).or(waiting)
}

/// Lets go of the members whose end is on record, and deletes the oldest of them.
fn tidy(members: &[Member], stored: &Tally, skipped: &Indexes) -> Vec<Write> {
    let is_cancelled = |member: &Member| !member.fate.has_ended() && skipped.contains(member.index);
    let recorded =
        members.iter().filter(|member| stored.fate(member.index).has_ended() || is_cancelled(member));
    let (marked, mut kept): (Vec<_>, Vec<_>) = recorded.partition(|member| is_marked(member.wrapper));
    // One that has yet to end is cancelled, or is a second one that a deposed leader has made.
    let let_go = |it: &Member| if it.fate.has_ended() { unmark(it.wrapper) } else { delete(it.wrapper) };
    let mut writes: Vec<_> = marked.into_iter().filter_map(let_go).collect();
    kept.retain(|member| member.fate.has_ended() && member.wrapper.metadata.deletion_timestamp.is_none());
    if kept.len() > KEPT {
        kept.sort_by_cached_key(|member| Reverse((last_change(member.wrapper), member.index)));
        for has_succeeded in [true, false] {
            let alike = kept.iter().filter(|member| (member.fate == Fate::Succeeded) == has_succeeded);
            writes.extend(alike.skip(KEPT).filter_map(|member| delete(member.wrapper)));
        }
    }
    writes
}

fn last_change(member: &AppWrapper) -> Option<Time> {
    member.conditions().iter().map(|condition| time::to_model(&condition.last_transition_time)).max()
}

fn conclude(status: &mut AppWrapperStatus, spec: &Array, tally: &Tally, now: Time) {
    let (total, missing) = (spec.indexes.count(), spec.indexes.without(&tally.succeeded));
    if missing.is_empty() {
        status.phase = Some(Phase::Succeeded);
        return conditions::set(&mut status.conditions, "Succeeded", true, "MembersSucceeded", "", now);
    }
    let message =
        format!("{} of its {total} members did not succeed: {:.500}", missing.count(), missing.to_string());
    status.phase = Some(Phase::Failed);
    for kind in ["Failed", "Unhealthy"] {
        conditions::set(&mut status.conditions, kind, true, "MembersFailed", &message, now);
    }
}

#[cfg(test)]
mod tests;
