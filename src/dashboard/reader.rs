//! Asks the cluster for what no watch delivers, while a page shows it.

use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use maud::Markup;

use super::frame::notice;
use super::memo::Memo;
use crate::api::history::{Filter, Group, JobRecord, PAGE, UsageRow};
use crate::view::JobView;
use crate::view::evidence::Evidence;
use crate::view::history::{self, Unread};

const EVIDENCE_LASTS: Duration = Duration::from_secs(5);
const HISTORY_LASTS: Duration = Duration::from_secs(10);

/// `None` until the history has answered.
pub type Answer<T> = Option<Arc<Result<Vec<T>, Unread>>>;

/// The error is what a page shows instead.
pub fn read_or_why<T>(answer: &Answer<T>) -> Result<&[T], Markup> {
    match answer.as_deref() {
        Some(Ok(items)) => Ok(items),
        Some(Err(why)) => Err(notice(&format!("Not shown: {why}."))),
        None => Err(notice("The history has not answered yet.")),
    }
}

pub struct Reader {
    client: Client,
    evidence: Memo<Evidence>,
    jobs: Memo<Result<Vec<JobRecord>, Unread>>,
    usage: Memo<Result<Vec<UsageRow>, Unread>>,
}

impl Reader {
    pub fn new(client: Client) -> Self {
        let (jobs, usage) = (Memo::new(HISTORY_LASTS), Memo::new(HISTORY_LASTS));
        Self { client, evidence: Memo::new(EVIDENCE_LASTS), jobs, usage }
    }

    pub async fn evidence(&self, job: &JobView) -> Option<Arc<Evidence>> {
        // What was read in an earlier state would contradict the rest of the page.
        let key = format!("{} {:?} {:?}", job.uid, job.state, job.attempt);
        let (client, job) = (self.client.clone(), job.clone());
        self.evidence.get(&key, async move { Evidence::read(&client, &job).await }).await
    }

    /// The newest, up to a `PAGE` of them.
    pub async fn jobs(&self, filter: Filter) -> Answer<JobRecord> {
        let (key, client) = (format!("{filter:?}"), self.client.clone());
        self.jobs.get(&key, async move { history::jobs(&client, &filter, PAGE).await }).await
    }

    /// By day, and then by `group`.
    pub async fn usage(&self, filter: Filter, group: Group) -> Answer<UsageRow> {
        let (key, client) = (format!("{filter:?} {group:?}"), self.client.clone());
        self.usage
            .get(&key, async move { history::usage(&client, &filter, &[Group::Day, group]).await })
            .await
    }
}
