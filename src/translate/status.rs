//! The status of queues and cohorts, from the scheduler's reports. An unchanged report gives an equal status.

use super::{quantity, stored};
use crate::api::kueue::{
    AdmissionFairSharingStatus, ClusterQueue, Cohort, CohortStatus, FairSharingStatus, FlavorUsage,
    LocalQueue, QueueStatus, ResourceUsage,
};
use crate::api::{Quantity, conditions, time};
use crate::model::{Amount, QueueReport, Time, Usage};

pub fn cluster_queue(queue: &ClusterQueue, report: &QueueReport, now: Time) -> QueueStatus {
    of_queue(queue.status.as_ref(), queue.metadata.generation, report, true, now)
}

pub fn local_queue(queue: &LocalQueue, report: &QueueReport, now: Time) -> QueueStatus {
    of_queue(queue.status.as_ref(), queue.metadata.generation, report, false, now)
}

/// A cohort has no conditions. It takes the same arguments so that one driver serves all three kinds.
pub fn cohort(_: &Cohort, report: &QueueReport, _: Time) -> CohortStatus {
    CohortStatus { fair_sharing: fair_sharing(report) }
}

fn of_queue(
    old: Option<&QueueStatus>,
    generation: Option<i64>,
    report: &QueueReport,
    can_borrow: bool,
    now: Time,
) -> QueueStatus {
    let mut all = old.map(|status| status.conditions.clone()).unwrap_or_default();
    match &report.inactive {
        Some((reason, message)) => conditions::set(&mut all, "Active", false, reason, message, now),
        None => conditions::set(&mut all, "Active", true, "Ready", "It admits workloads", now),
    }
    for active in all.iter_mut().filter(|condition| condition.type_ == "Active") {
        active.observed_generation = generation;
    }
    QueueStatus {
        conditions: all,
        flavors_reservation: by_flavor(report, |usage| usage.reserved, can_borrow),
        flavors_usage: by_flavor(report, |usage| usage.admitted, can_borrow),
        pending_workloads: Some(stored(report.pending)),
        reserving_workloads: Some(stored(report.reserving)),
        admitted_workloads: Some(stored(report.admitted)),
        gpu_account: None,
        fair_sharing: fair_sharing(report),
    }
}

fn by_flavor(report: &QueueReport, total: fn(&Usage) -> Amount, can_borrow: bool) -> Vec<FlavorUsage> {
    let mut flavors: Vec<FlavorUsage> = Vec::new();
    for usage in &report.usage {
        let spell = |amount: Amount| Quantity(amount.canonical(&usage.resource));
        let entry = ResourceUsage {
            name: usage.resource.to_string(),
            total: Some(spell(total(usage))),
            borrowed: can_borrow.then(|| spell((total(usage) - usage.nominal).max(Amount::ZERO))),
        };
        match flavors.iter_mut().find(|flavor| *flavor.name == *usage.flavor) {
            Some(flavor) => flavor.resources.push(entry),
            None => flavors.push(FlavorUsage { name: usage.flavor.to_string(), resources: vec![entry] }),
        }
    }
    flavors
}

fn fair_sharing(report: &QueueReport) -> Option<FairSharingStatus> {
    let past = report.consumed.as_ref().map(|(consumed, sampled)| AdmissionFairSharingStatus {
        consumed_resources: {
            let none = report.usage.iter().map(|usage| (usage.resource.to_string(), Quantity("0".into())));
            none.chain(quantity::spell_all(consumed)).collect()
        },
        last_update: Some(time::from_model(*sampled)),
    });
    (past.is_some() || report.weighted_share.is_some()).then(|| FairSharingStatus {
        weighted_share: report.weighted_share.unwrap_or(0),
        admission_fair_sharing_status: past,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Span;

    #[test]
    fn a_resource_that_was_never_used_is_consumed_as_zero() {
        let usage = ["cpu", "memory"].map(|resource| Usage { resource: resource.into(), ..Usage::default() });
        let consumed = Some(([("cpu", Amount::from_units(2))].into_iter().collect(), Time::UNIX_EPOCH));
        let report = QueueReport { usage: usage.into(), consumed, ..QueueReport::default() };
        let status = json!(local_queue(&LocalQueue::default(), &report, Time::UNIX_EPOCH));
        let past = &status["fairSharing"]["admissionFairSharingStatus"];
        assert_eq!(past["consumedResources"], json!({"cpu": "2", "memory": "0"}));
    }

    #[test]
    fn usage_is_canonical_and_a_second_look_changes_nothing() {
        let gibibytes = |count: i64| Amount::from_units(count << 30);
        let (flavor, resource) = ("h100".into(), "memory".into());
        let usage =
            Usage { flavor, resource, reserved: gibibytes(6), admitted: gibibytes(2), nominal: gibibytes(4) };
        let report = QueueReport { usage: vec![usage], ..QueueReport::default() };
        let mut queue = ClusterQueue::default();
        let status = cluster_queue(&queue, &report, Time::UNIX_EPOCH);
        assert_eq!(
            json!(status.flavors_reservation[0].resources),
            json!([{"name": "memory", "total": "6Gi", "borrowed": "2Gi"}])
        );
        assert_eq!(
            json!(status.flavors_usage[0].resources),
            json!([{"name": "memory", "total": "2Gi", "borrowed": "0"}])
        );

        queue.status = Some(status.clone());
        assert_eq!(cluster_queue(&queue, &report, Time::UNIX_EPOCH + Span::hours(1)), status);
    }
}
