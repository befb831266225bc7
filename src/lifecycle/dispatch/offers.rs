//! A Workload that no cluster has been chosen for: to which it is offered, which of them may preempt
//! for it, and which gets it.

use super::route::{Route, next_round};
use super::{Link, Local, Site};
use crate::api::config::Dispatcher;
use crate::api::kueue::{BLOCKED_ON_GATES, CheckState, Dispatch, Workload};
use crate::api::{conditions, names, time};
use crate::lifecycle::request::{Clock, Waiting};
use crate::lifecycle::workload::{self, ADMITTED, QUOTA_RESERVED, holds};
use crate::model::{Cause, Span, Time, after};

/// How often the incremental dispatcher adds clusters.
const INCREMENT: Span = Span::minutes(5);
/// How long the clusters have to show that one has room, before another may preempt.
const ANSWER_WITHIN: Span = Span::seconds(2);
/// After this, a cluster that may preempt and does not makes way for one that would.
const FAVOUR_LASTS: Span = Span::minutes(5);
/// How long a job keeps its quota the first time that no cluster could ever run it.
const HOPE_LASTS: Span = Span::seconds(30);

pub(super) fn weigh(route: &mut Route, local: &Local, sites: &[Site], may_start: bool, clock: &mut Clock) {
    let stored = local.workload.nominated_clusters();
    let asked: Vec<&Site> = sites.iter().filter(|it| is_in(stored, it)).collect();
    let live = asked.iter().filter(|site| site.link == Link::Live && !site.is_lost);
    let offers: Vec<(&Site, &Workload)> = live
        .filter_map(|site| Some((*site, local.copy_in(site)?)))
        .filter(|(_, copy)| copy.metadata.deletion_timestamp.is_none() && workload::is_active(copy))
        .collect();
    let admitted = offers.iter().filter(|(_, copy)| workload::may_run(copy));
    let is_favoured = |site: &Site| route.dispatch.favoured.as_deref() == Some(site.name);
    let first =
        admitted.min_by_key(|(site, it)| (!is_favoured(site), conditions::since(it.conditions(), ADMITTED)));
    let stale = sites.iter().find(|site| site.link == Link::Live && !site.jobs.is_empty());
    if let Some((site, _)) = first.filter(|_| may_start && stale.is_none()) {
        (route.cluster, route.nominated) = (Some(site.name.into()), Vec::new());
        (route.dispatch.server, route.dispatch.is_hopeless) = (Some(site.server.into()), false);
        (route.state, route.message) = (CheckState::Ready, format!("cluster {} has admitted it", site.name));
        return;
    }
    nominate(route, local, sites, clock);
    if first.is_none() && stale.is_none() {
        favour(route, local, &asked, &offers, clock);
    }
    let waiting = match stale {
        Some(site) => {
            let what = format!("an earlier copy of it is still stopping in cluster {}", site.name);
            Some(Waiting::new(Cause::Evicted, &what, "nothing: it starts once that has gone."))
        }
        None => explain(route, local, sites, clock),
    };
    let waiting = waiting.unwrap_or_else(|| {
        let what = match &route.nominated[..] {
            [] => "no cluster has been nominated for it".into(),
            names => format!("it is offered to {}", names.join(", ")),
        };
        Waiting::new(Cause::Checks, &what, "nothing, unless this lasts. Then tell an admin.")
    });
    let is_asked = |site: &Site| {
        !site.serves || is_in(&route.nominated, site) || is_in(&route.dispatch.refused_by, site)
    };
    let patience = if route.dispatch.is_hopeless { ANSWER_WITHIN } else { HOPE_LASTS };
    let began = began(route, local, clock);
    if waiting.cause == Cause::Never && sites.iter().all(is_asked) && clock.elapsed(began, patience) {
        route.dispatch.is_hopeless = true;
        route.retry(waiting.obstacle.clone());
    }
    (route.message, route.waiting) = (waiting.obstacle.clone(), Some(waiting));
}

fn is_in(names: &[String], site: &Site) -> bool {
    names.iter().any(|name| name == site.name)
}

fn reserved_at(local: &Local, clock: &Clock) -> Time {
    conditions::since(local.workload.conditions(), QUOTA_RESERVED).unwrap_or(clock.now)
}

/// When the present round of offers did, or its favour was granted.
fn began(route: &Route, local: &Local, clock: &Clock) -> Time {
    route.dispatch.favoured_at.as_ref().map_or(reserved_at(local, clock), time::to_model)
}

fn nominate(route: &mut Route, local: &Local, sites: &[Site], clock: &mut Clock) {
    let settings = &local.config.multi_kueue;
    let most = match settings.dispatcher {
        Dispatcher::External => return,
        Dispatcher::AllAtOnce => usize::MAX,
        Dispatcher::Incremental => {
            let began = reserved_at(local, clock);
            let steps =
                ((clock.now - began).num_seconds() / INCREMENT.num_seconds()).clamp(0, 100) as i32 + 1;
            let most = settings.step_size.saturating_mul(steps as usize);
            _ = most < sites.len() && clock.reached(after(began, INCREMENT * steps));
            most
        }
    };
    let Route { nominated, dispatch, .. } = route;
    let is_usable = |site: &&Site| site.link == Link::Live && !site.is_lost && site.serves;
    // They get another chance once there is no other.
    if sites.iter().filter(is_usable).all(|site| is_in(&dispatch.refused_by, site)) {
        dispatch.refused_by.clear();
    }
    let usable = sites.iter().filter(is_usable).filter(|site| !is_in(&dispatch.refused_by, site));
    let wanted: Vec<String> = usable.take(most).map(|site| site.name.into()).collect();
    // One that has gone silent stays, so that a flapping link costs no writes.
    let kept = sites.iter().filter(|site| is_in(&wanted, site) || (is_in(nominated, site) && !site.is_lost));
    *nominated = kept.map(|site| site.name.into()).collect();
}

/// Only one copy of a round ever has its gate opened.
fn favour(
    route: &mut Route,
    local: &Local,
    asked: &[&Site],
    offers: &[(&Site, &Workload)],
    clock: &mut Clock,
) {
    let eager = offers.iter().filter(|(site, copy)| {
        holds(copy, BLOCKED_ON_GATES) && route.dispatch.favoured.as_deref() != Some(site.name)
    });
    // They take turns.
    let place = |name: Option<&str>| asked.iter().position(|site| Some(site.name) == name);
    let last = place(route.dispatch.passed_over.as_deref());
    let Some((eager, _)) = eager.min_by_key(|(site, _)| place(Some(site.name)) <= last) else { return };
    let began = began(route, local, clock);
    let Some(favoured) = &route.dispatch.favoured else {
        let has_answered = |site: &&Site| match local.copy_in(site) {
            Some(copy) => answer(copy).is_some(),
            None => site.refusal.is_some() || matches!(site.link, Link::Down { .. }),
        };
        let has_all = route.nominated.len() == asked.len() && asked.iter().all(has_answered);
        // The copy of an earlier round may have its gate open.
        let is_stale =
            |site: &&Site| site.link == Link::Live && site.copy.is_some() && local.copy_in(site).is_none();
        if !asked.iter().any(is_stale) && (has_all || clock.elapsed(began, ANSWER_WITHIN)) {
            route.dispatch.favoured = Some(eager.name.into());
            route.dispatch.favoured_at = Some(time::from_model(clock.now));
        }
        return;
    };
    let is_at_work = |copy: &Workload| {
        workload::is_reserved(copy) || answer(copy).is_some_and(|it| it.cause == Cause::Preempting)
    };
    let is_spent = asked.iter().find(|site| site.name == favoured).is_none_or(|site| {
        let is_idle = site.link == Link::Live && !local.copy_in(site).is_some_and(is_at_work);
        local.gives_up(site, clock) || (is_idle && clock.elapsed(began, FAVOUR_LASTS))
    });
    if is_spent {
        let (passed_over, favoured_at) = (Some(favoured.clone()), Some(time::from_model(clock.now)));
        route.dispatch = Dispatch { passed_over, favoured_at, ..next_round(route.dispatch.clone()) };
    }
}

/// Why a worker's Workload waits, in the words of its muster or its Kueue.
pub(super) fn answer(copy: &Workload) -> Option<Waiting> {
    let find = |kind| conditions::find(copy.conditions(), kind);
    if let Some(shown) = find(names::WAITING) {
        let (obstacle, advice) = shown.message.rsplit_once(names::ADVICE).unwrap_or((&shown.message, ""));
        return Some(Waiting::new(Cause::named(&shown.reason).unwrap_or(Cause::Checks), obstacle, advice));
    }
    let refusal = find(QUOTA_RESERVED).filter(|it| it.status != "True").map(|it| (Cause::Quota, it));
    let (cause, said) =
        refusal.or(find(ADMITTED).filter(|it| it.status != "True").map(|it| (Cause::Checks, it)))?;
    Some(Waiting::new(cause, &said.message, ""))
}

/// What each cluster says, the most hopeful first. `None` while none has anything to say.
fn explain(route: &Route, local: &Local, sites: &[Site], clock: &mut Clock) -> Option<Waiting> {
    let mut is_awaited = false;
    let mut says = |site: &Site| match (local.outage(site, clock), local.copy_in(site), site.refusal) {
        _ if site.is_lost => Some(Waiting::new(Cause::Unreachable, "It was declared lost", "tell an admin.")),
        (Some(why), ..) if route.dispatch.favoured.as_deref() == Some(site.name) => {
            let what = format!(
                "It is unreachable, and no other may preempt until it returns or is declared lost: {why}"
            );
            Some(Waiting::new(Cause::Unreachable, &what, "tell an admin."))
        }
        (Some(why), ..) => {
            Some(Waiting::new(Cause::Unreachable, &format!("It is unreachable: {why}"), "tell an admin."))
        }
        _ if !site.serves => Some(Waiting::new(Cause::Never, "It lacks the job's kind", "tell an admin.")),
        (_, None, Some(refusal)) if !refusal.is_certain => {
            let what = format!("It has not taken the Workload: {}", refusal.message);
            Some(Waiting::new(Cause::Unreachable, &what, "tell an admin, if this lasts."))
        }
        (_, None, Some(refusal)) => {
            let what = format!("It refuses the Workload: {}", refusal.message);
            Some(Waiting::new(
                Cause::Never,
                &what,
                "have an admin give that cluster the same namespace and LocalQueue.",
            ))
        }
        _ if !is_in(&route.nominated, site) && is_in(&route.dispatch.refused_by, site) => {
            Some(Waiting::new(Cause::Never, "It has refused the job", "tell an admin."))
        }
        (_, copy, _) => {
            let answer = copy.and_then(answer);
            is_awaited |= answer.is_none() && is_in(&route.nominated, site);
            answer
        }
    };
    let mut each: Vec<(&str, Waiting)> =
        sites.iter().filter_map(|site| Some((site.name, says(site)?))).collect();
    // A cluster that is about to admit it would make all that untrue.
    let began = reserved_at(local, clock);
    if is_awaited && !clock.elapsed(began, ANSWER_WITHIN) {
        return None;
    }
    let is_favoured = |name: &str| route.dispatch.favoured.as_deref() == Some(name);
    each.sort_by_key(|(name, it)| {
        (it.cause == Cause::Never, it.cause == Cause::Unreachable, !is_favoured(name))
    });
    let (_, best) = each.first()?;
    let parts: Vec<String> = each.iter().map(|(name, it)| format!("[{name}] {:.400}", it.obstacle)).collect();
    let cause = if is_awaited && best.cause == Cause::Never { Cause::Checks } else { best.cause };
    Some(Waiting::new(cause, &format!("No cluster has admitted it. {}", parts.join(" ")), &best.advice))
}
