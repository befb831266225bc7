//! How long a gang waits for an autoscaler, and how it backs off when its nodes do not come.
//!
//! A flavor that has timed out is *exhausted* for that gang: it is taken as a pool of fixed size, so the gang
//! asks its next flavor, and still starts wherever room comes free. Once a pause has passed since the last
//! timeout, it asks them all again.

use std::collections::BTreeSet;

use super::request::{Clock, Waiting};
use super::workload::{self, QUOTA_RESERVED};
use crate::api::kueue::{ScaleUpBackoff, Workload, WorkloadStatus};
use crate::api::{conditions, time};
use crate::model::{Cause, Name, Span, Time, after};

const FIRST_PAUSE: Span = Span::minutes(1);
const LONGEST_PAUSE: Span = Span::minutes(30);

/// When it began to wait for nodes: once it had its quota, and its checks were ready.
pub fn began(workload: &Workload) -> Option<Time> {
    let checks = workload.status.iter().flat_map(|status| &status.admission_checks);
    let ready = checks.filter_map(|check| check.last_transition_time.as_ref()).map(time::to_model);
    ready.chain(conditions::since(workload.conditions(), QUOTA_RESERVED)).max()
}

fn retry_at(backoff: &ScaleUpBackoff) -> Time {
    backoff.retry_at.as_ref().map(time::to_model).unwrap_or_default()
}

fn backoff<'a>(workload: &'a Workload, clock: &mut Clock) -> Option<&'a ScaleUpBackoff> {
    workload.status.as_ref()?.scale_up_backoff.as_ref().filter(|backoff| !clock.reached(retry_at(backoff)))
}

/// The flavors in which it asks for no nodes now.
pub fn exhausted(workload: &Workload, clock: &mut Clock) -> Vec<Name> {
    backoff(workload, clock).iter().flat_map(|it| &it.flavors).map(|name| name.as_str().into()).collect()
}

/// Records that no nodes came for the flavors of its admission.
pub fn note_timeout(status: &mut WorkloadStatus, now: Time) {
    let before = status.scale_up_backoff.take().unwrap_or_default();
    let is_same_round = conditions::since(&status.conditions, QUOTA_RESERVED) < Some(retry_at(&before));
    let assignments = status.admission.iter().flat_map(|admission| &admission.pod_set_assignments);
    let mut flavors: BTreeSet<String> = assignments.flat_map(|set| set.flavors.values().cloned()).collect();
    flavors.extend(before.flavors.into_iter().filter(|_| is_same_round));
    let count = before.count.max(0).saturating_add(1);
    let pause = (FIRST_PAUSE * (1 << (count - 1).min(10))).min(LONGEST_PAUSE);
    let retry_at = Some(time::from_model(after(now, pause)));
    status.scale_up_backoff =
        Some(ScaleUpBackoff { flavors: flavors.into_iter().collect(), count, retry_at });
}

/// While it backs off, a lack of nodes is neither for good nor the whole story.
pub fn explain(waiting: Waiting, workload: &Workload, clock: &mut Clock) -> Waiting {
    let is_about_nodes = matches!(waiting.cause, Cause::Never | Cause::Capacity | Cause::Fragmentation);
    let Some(backoff) =
        backoff(workload, clock).filter(|_| is_about_nodes && !workload::is_reserved(workload))
    else {
        return waiting;
    };
    let what = format!(
        "The autoscaler did not add its nodes in time in flavor {}, and it asks again at {}. {}",
        backoff.flavors.join(", "),
        retry_at(backoff).to_rfc3339_opts(chrono::SecondsFormat::Secs, true),
        waiting.obstacle
    );
    let advice =
        "Ask an admin whether the pool is at its largest, has nodes for such pods, and can get machines.";
    Waiting::new(Cause::Backoff, &what, advice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::lifecycle::samples::at;

    /// Reserves quota in a flavor at one second, and times out at another.
    fn time_out(workload: &mut Workload, flavor: &str, [from, until]: [i64; 2]) {
        let status = workload.status.get_or_insert_default();
        status.admission =
            serde_json::from_value(json!({"podSetAssignments": [{"flavors": {"cpu": flavor}}]})).ok();
        status.conditions.clear();
        conditions::set(&mut status.conditions, QUOTA_RESERVED, true, "", "", at(from));
        note_timeout(status, at(until));
    }

    #[test]
    fn a_gang_goes_through_its_flavors_once_and_then_pauses_for_ever_longer() {
        let mut workload = Workload::default();
        let skipped =
            |workload: &Workload, second| exhausted(workload, &mut Clock::new(at(second))).join(" ");
        time_out(&mut workload, "spot", [0, 900]);
        assert_eq!([skipped(&workload, 959), skipped(&workload, 960)], ["spot", ""]);
        time_out(&mut workload, "dear", [901, 1801]);
        assert_eq!([skipped(&workload, 1920), skipped(&workload, 1921)], ["dear spot", ""]);
        time_out(&mut workload, "spot", [1921, 2821]);
        assert_eq!([skipped(&workload, 3060), skipped(&workload, 3061)], ["spot", ""]);
    }
}
