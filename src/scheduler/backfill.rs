//! Plans reservations: when and where a gang starts at the latest, if all run to their time limits.
//!
//! A reservation stays where it is until a plan with an earlier start is found, or its own can no
//! longer be kept.

use std::collections::VecDeque;
use std::ops::Bound::{Excluded, Unbounded};

use super::base::{NodeId, OwnerId, Stay, Tense, View, WorkloadKey};
use super::cache::{Cache, Ledgers, Plan, Request, Reservation};
use super::explain::Explainer;
use super::flavors::Choice;
use super::placement::Placer;
use super::quota::Booked;
use super::workloads::Held;
use crate::model::{Stage, Time};

const PLANNING: View = View::new(Tense::Later, Stay::Planning);
const ON_EMPTY_NODES: View = View::new(Tense::Empty, Stay::Planning);
/// To better a reservation, this many of the workloads that end first are tried, and those on its own nodes.
/// A new one goes on to the next so many.
const ENDS_AT_ONCE: usize = 256;

/// Returns whether the workload got its queue's reservation. It takes that over from a lower priority.
pub fn reserve(cache: &mut Cache, explainer: &mut Explainer, key: WorkloadKey, queue: OwnerId) -> bool {
    let outranked = cache.reservations().holder_in(queue);
    outranked.into_iter().for_each(|holder| cache.suspend_reservation(holder, true));
    let found = forecast(cache, explainer, key, queue, None);
    outranked.into_iter().for_each(|holder| cache.suspend_reservation(holder, false));
    let Some((plan, start)) = found else {
        cache.deny_reservation(queue, key);
        return false;
    };
    outranked.map(|holder| cache.drop_promise(holder));
    cache.reserve(key, plan, start);
    true
}

/// Moves a workload's reservation if it must, or can start earlier. Returns whether it still has one.
pub fn review_reservation(cache: &mut Cache, explainer: &mut Explainer, key: WorkloadKey) -> bool {
    let stands = cache.reservations().of(key).cloned().is_some_and(|old| still_stands(cache, &old));
    let Some((old, booked)) = cache.unbook(key) else { return false };
    let to_beat = stands.then_some(&old);
    // A start that has come cannot be bettered.
    let hopeful = to_beat.and_then(|old| old.start).is_none_or(|start| start > cache.now());
    match hopeful.then(|| forecast(cache, explainer, key, old.plan.queue, to_beat)).flatten() {
        Some((plan, start))
            if (start, &plan.slots, plan.choice.serial)
                != (old.start, &old.plan.slots, old.plan.choice.serial) =>
        {
            cache.end_promise(&old.plan);
            // The others were planned around its old place, not this one.
            let seniority = cache.next_seniority();
            cache.book(key, Reservation { seniority, plan, start }, &Booked::new());
        }
        None if !stands => cache.end_promise(&old.plan),
        _ => cache.book(key, old, &booked),
    }
    cache.reservations().of(key).is_some()
}

/// Whether the gang will fit where and when it has reserved.
fn still_stands(cache: &mut Cache, Reservation { seniority, plan, start }: &Reservation) -> bool {
    let view = View { own: Some(*seniority), as_reserved: true, ..View::new(Tense::Later, View::FOR_EVER) };
    plan.holds(&cache.trial_at(plan, *start, Ledgers::BOTH), view)
}

/// The earliest plan that leaves other reservations alone, and its start, if that is before `to_beat`'s.
fn forecast(
    cache: &mut Cache,
    explainer: &mut Explainer,
    key: WorkloadKey,
    queue: OwnerId,
    to_beat: Option<&Reservation>,
) -> Option<(Plan, Option<Time>)> {
    let home = to_beat.map(|old| &old.plan);
    let mut to_beat = to_beat.map(|old| old.start.unwrap_or(Time::MAX_UTC));
    let mut best = None;
    for choice in &cache.smallest_choices(queue, key).list {
        let request = Request::before_scale_up(cache, key, queue, choice).in_view(PLANNING);
        // A reservation lets its holder pass what others withhold, so none is made on that.
        let takes_withheld = home.is_none() && request.is_withheld(cache);
        if takes_withheld || !explainer.could_ever_fit(cache, queue, choice) {
            continue;
        }
        let in_time = |time: &Time| to_beat.is_none_or(|to_beat| *time < to_beat);
        let Some(quota_at) = quota_free_at(cache, &request, &in_time) else { continue };
        let Some((plan, room_at)) = room_free_at(cache, &request, &in_time, home) else { continue };
        let start = leavers_gone_at(cache, &plan).max(quota_at).max(room_at);
        if in_time(&start) {
            to_beat = Some(start);
            best = Some((plan, to_beat.filter(|start| *start < Time::MAX_UTC)));
        }
    }
    best
}

fn quota_free_at(cache: &mut Cache, request: &Request, in_time: &dyn Fn(&Time) -> bool) -> Option<Time> {
    if request.shortage(cache).is_none() {
        return Some(cache.now()).filter(in_time);
    }
    let ends = cache.ends_in_tree(request.queue).flat_map(|ends| ends.take_while(in_time));
    let (mut times, mut trial) = (Vec::from_iter(ends), cache.trial());
    let (mut too_early, mut earliest) = (None, None);
    // A bisection. It begins with the last time, at which most reviews find that they cannot do better.
    let mut next = times.iter().max().copied();
    while let Some(time) = next {
        let is_short = trial.nested(|cache| {
            let mut further = cache.trial();
            further.lift_ending(request.queue, too_early, time);
            request.shortage(&further).is_some()
        });
        times.retain(|&other| if is_short { other > time } else { other < time });
        if !is_short {
            earliest = Some(time);
        } else if !times.is_empty() {
            trial.lift_ending(request.queue, too_early.replace(time), time);
        }
        let middle = times.len() / 2;
        next = (!times.is_empty()).then(|| *times.select_nth_unstable(middle).1);
    }
    earliest
}

fn room_free_at(
    cache: &mut Cache,
    request: &Request,
    in_time: &dyn Fn(&Time) -> bool,
    home: Option<&Plan>,
) -> Option<(Plan, Time)> {
    if let Some(slots) = request.find_slots(cache) {
        return Some((request.plan(slots), cache.now()));
    }
    request.in_view(ON_EMPTY_NODES).find_slots(cache)?;
    let mut ends = ends_after(cache, None, request.choice, in_time);
    // Both are in order, and those at home that end before the last of the first are among them.
    let last = ends.back().map(|last| last.0);
    let at_home = home.into_iter().flat_map(|plan| cache.ends_on(plan));
    let at_home = at_home.filter(|next| Some(*next) > last && in_time(&next.0));
    let is_in_the_way = |key| cache.nodes_of(key).iter().any(|&node| is_usable(cache, node, request.choice));
    ends.extend(at_home.map(|(end, key)| ((end, key), is_in_the_way(key))));
    let mut trial = cache.trial();
    trial.watch(&request.choice.parts, PLANNING);
    // Under a topology, many placements may fail though there are slots. They are spaced out.
    let (mut failures, mut to_skip, mut changed) = (0, 0, false);
    while let Some(((end, ending), in_the_way)) = ends.pop_front() {
        if ends.is_empty() && home.is_none() {
            ends = ends_after(&trial, Some((end, ending)), request.choice, in_time);
        }
        if in_the_way {
            trial.lift(ending, Ledgers::ROOM);
            changed = true;
        }
        let last_known = ends.front().is_none_or(|&((next, _), _)| next == Time::MAX_UTC && end < next);
        if !changed || !trial.may_have_room() {
            continue;
        }
        if to_skip > 0 && !last_known {
            to_skip -= 1;
        } else if let Some(slots) = request.find_slots(&trial) {
            return Some((request.plan(slots), end));
        } else {
            (failures, changed) = (failures + 1, false);
            to_skip = (1usize << (failures / 4).min(16)) - 1;
        }
    }
    None
}

/// The next few workloads to end, and whether each is on a node that the gang could use.
fn ends_after(
    cache: &Cache,
    last: Option<(Time, WorkloadKey)>,
    choice: &Choice,
    in_time: &dyn Fn(&Time) -> bool,
) -> VecDeque<((Time, WorkloadKey), bool)> {
    let rest = cache.holders().staying.range((last.map_or(Unbounded, Excluded), Unbounded));
    let next = rest.take(ENDS_AT_ONCE).take_while(|((end, _), _)| in_time(end));
    // Read in a loop without branches, the first nodes of many are fetched from memory at once.
    let next = next.map(|(end, usage_id)| (*end, cache.nodes().used_by(*usage_id)));
    let next = Vec::from_iter(next.map(|(end, nodes)| (end, nodes.first().copied(), nodes)));
    let judged = next.into_iter().map(|(end, first, nodes)| {
        (end, first.iter().chain(nodes.iter().skip(1)).any(|&node| is_usable(cache, node, choice)))
    });
    judged.collect()
}

/// Whether the gang could use a node if it were empty.
fn is_usable(cache: &Cache, node: NodeId, choice: &Choice) -> bool {
    let placer = Placer::counter(cache.nodes(), ON_EMPTY_NODES);
    choice.parts.iter().any(|part| placer.capacity_alone(&part.demand, node) > 0)
}

/// When a preemptor starts at the latest, if it has a notice to wait out.
pub fn start_after_notices(cache: &Cache, plan: &Plan) -> Option<Time> {
    let has_notice = |held: &Held| matches!(held.allocation.stage, Stage::Draining(at) if at > cache.now());
    let is_noticed = leavers_in_tree(cache, plan.queue).any(has_notice)
        || cache.pods_leaving_beside(plan.queue).any(|(until, _)| until > cache.now());
    is_noticed.then(|| leavers_gone_at(cache, plan))
}

fn leavers_in_tree(cache: &Cache, queue: OwnerId) -> impl Iterator<Item = &Held> {
    let leavers = cache.holders().leaving.iter().filter_map(|leaver| cache[leaver.1].held.as_deref());
    leavers.filter(move |held| cache.ledger()[held.queue].root == cache.ledger()[queue].root)
}

/// *Later* leaves draining workloads out, but they take time to go.
fn leavers_gone_at(cache: &Cache, plan: &Plan) -> Time {
    let on_nodes = plan.nodes().flat_map(|node| &cache.nodes()[node].sets).map(|set| set.outlook);
    let outlooks = on_nodes.chain(leavers_in_tree(cache, plan.queue).map(|held| held.outlook));
    let ends = outlooks.filter(|outlook| outlook.leaving).map(|outlook| outlook.until);
    ends.chain(cache.pods_leaving_beside(plan.queue).map(|(_, gone)| gone)).fold(cache.now(), Time::max)
}
