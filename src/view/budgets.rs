//! Each queue's budget and what it has spent, from its annotations and its status.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Serialize;

use super::Cache;
use crate::api::kueue::QueueStatus;
use crate::model::Time;
use crate::translate::limits;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetView {
    /// That of a LocalQueue.
    pub namespace: Option<String>,
    pub queue: String,
    /// `day`, `week` or `month`.
    pub period: &'static str,
    pub gpu_hours: f64,
    pub spent_gpu_hours: f64,
    pub began_at: Time,
    pub renews_at: Time,
}

impl BudgetView {
    fn of(queue: &ObjectMeta, status: Option<&QueueStatus>, now: Time) -> Option<Self> {
        let budget = limits::limits(queue).0.budget?;
        Some(Self {
            namespace: queue.namespace.clone(),
            queue: queue.name.clone()?,
            period: budget.period.word(),
            gpu_hours: budget.gpu_seconds as f64 / 3600.0,
            spent_gpu_hours: limits::account(status).spent(budget.period, now) as f64 / 3600.0,
            began_at: budget.period.start(now),
            renews_at: budget.period.end(now),
        })
    }

    pub fn is_spent(&self) -> bool {
        self.spent_gpu_hours >= self.gpu_hours
    }
}

impl fmt::Display for BudgetView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queue, period, .. } = self;
        match &self.namespace {
            Some(namespace) => write!(f, "LocalQueue {namespace}/{queue}")?,
            None => write!(f, "ClusterQueue {queue}")?,
        }
        let [spent, all] =
            [self.spent_gpu_hours, self.gpu_hours].map(|hours| (hours * 1000.0).round() / 1000.0);
        let spent = if spent >= 10.0 { spent.floor() } else { spent };
        write!(f, " has spent {spent} of its {all} GPU-hours for this {period}")?;
        match self.is_spent() {
            true => write!(f, ", so new jobs wait until {}.", super::stamp(self.renews_at)),
            false => f.write_str("."),
        }
    }
}

impl Cache {
    /// ClusterQueues first.
    pub fn budgets(&self, now: Time) -> Vec<BudgetView> {
        let outer = self.cluster_queues.values().map(|queue| (&queue.metadata, &queue.status));
        let all = outer.chain(self.local_queues.values().map(|queue| (&queue.metadata, &queue.status)));
        let mut budgets: Vec<_> =
            all.filter_map(|(queue, status)| BudgetView::of(queue, status.as_ref(), now)).collect();
        budgets.sort_by(|a, b| (&a.namespace, &a.queue).cmp(&(&b.namespace, &b.queue)));
        budgets
    }
}
