//! Takes the controller's entries to the store, or to the spool while the store is away.
//!
//! Only the first batch of an outage waits for the store. Finding out that it is back is done beside the batches.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use kube::Client;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::spool::Spool;
use super::{Call, Store};
use crate::api::history::{Entry, Receipt};
use crate::model::{Span, Time};

const PATIENCE: Duration = Duration::from_secs(5);
/// Nothing waits for upkeep, so a store that is merely slow still gets everything.
const UPKEEP_PATIENCE: Duration = Duration::from_secs(60);
const PROBE_EVERY: Duration = Duration::from_secs(3);
/// Another replica may have spooled something.
const UPKEEP_EVERY: Duration = Duration::from_secs(60);
const SPOOL_EVERY: Duration = Duration::from_secs(1);

type Batch = (Vec<Entry>, oneshot::Sender<Receipt>);

#[derive(Clone)]
pub struct Recorder(mpsc::Sender<Batch>);

struct Keeper {
    store: Arc<Store>,
    retention: Span,
    is_away: watch::Sender<bool>,
}

impl Recorder {
    /// It runs on the caller's runtime. The spool is in `namespace`, and a `retention` of zero is for ever.
    pub fn start(store: Arc<Store>, client: &Client, namespace: &str, retention: Span) -> Self {
        let (sender, batches) = mpsc::channel(1);
        let keeper = Keeper { store, retention, is_away: watch::Sender::new(false) };
        let spool = Spool::new(client, namespace);
        tokio::spawn(
            async move { tokio::join!(keeper.take(batches, spool.clone()), keeper.look_after(spool)) },
        );
        Self(sender)
    }

    pub async fn record(self, entries: Vec<Entry>) -> Receipt {
        let (reply, receipt) = oneshot::channel();
        let _ = self.0.send((entries, reply)).await;
        receipt.await.unwrap_or(Receipt::Failed)
    }
}

async fn within<T>(patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(patience, work).await.context("it did not answer").flatten()
}

impl Keeper {
    fn kept_since(&self) -> Time {
        let since = Time::from(SystemTime::now()).checked_sub_signed(self.retention);
        since.filter(|_| !self.retention.is_zero()).unwrap_or_default()
    }

    async fn add(&self, entries: Vec<Entry>, patience: Duration) -> Result<()> {
        within(patience, self.store.call(Call::Add { entries, kept_since: self.kept_since() }))
            .await
            .map(drop)
    }

    /// Whether the store took them all. One that it refuses does not keep the others out.
    async fn add_singly(&self, entries: Vec<Entry>) -> Result<bool> {
        let mut has_all = true;
        for entry in entries {
            if self.add(vec![entry], PATIENCE).await.is_err() {
                self.add(Vec::new(), PATIENCE).await?;
                has_all = false;
            }
        }
        Ok(has_all)
    }

    fn note_outage(&self, error: &anyhow::Error) {
        if !self.is_away.send_replace(true) {
            tracing::warn!("the history's database is away, so records wait in the cluster: {error:#}");
        }
    }

    async fn take(&self, mut batches: mpsc::Receiver<Batch>, mut spool: Spool) {
        let mut rested_at = Instant::now();
        while let Some((mut entries, reply)) = batches.recv().await {
            let is_away = *self.is_away.borrow();
            let mut receipt = Receipt::Spooled;
            if !is_away {
                match self.add(entries.clone(), PATIENCE).await {
                    Ok(()) => receipt = Receipt::Stored,
                    Err(error) => self.note_outage(&error),
                }
            }
            entries.retain(|entry| receipt != Receipt::Stored && entry.must_be_kept());
            if !entries.is_empty() {
                sleep_until(rested_at).await;
                if let Err(error) = within(2 * PATIENCE, spool.add(&entries)).await {
                    tracing::warn!("cannot spool records of jobs, so their Workloads keep them: {error:#}");
                    receipt = Receipt::Failed;
                }
                rested_at = Instant::now() + SPOOL_EVERY;
                // The spool may have been drained meanwhile.
                self.is_away.send_replace(true);
            }
            let _ = reply.send(receipt);
        }
    }

    async fn look_after(&self, spool: Spool) {
        let mut outages = self.is_away.subscribe();
        loop {
            match self.catch_up(&spool).await {
                Ok(()) => drop(timeout(UPKEEP_EVERY, outages.wait_for(|is_away| *is_away)).await),
                Err(error) => self.note_outage(&error),
            }
            sleep(PROBE_EVERY).await;
        }
    }

    /// Fails only if the store does.
    async fn catch_up(&self, spool: &Spool) -> Result<()> {
        let prune =
            || within(UPKEEP_PATIENCE, self.store.call(Call::Prune { kept_since: self.kept_since() }));
        let mut has_more = prune().await? == true;
        if self.is_away.send_replace(false) {
            tracing::info!("the history's database answers");
        }
        let warn = |error: anyhow::Error| tracing::warn!("cannot drain the history's spool: {error:#}");
        for name in within(UPKEEP_PATIENCE, spool.names()).await.map_err(warn).unwrap_or_default() {
            let read = within(UPKEEP_PATIENCE, spool.read(&name)).await.map_err(warn).unwrap_or_default();
            if let Some((entries, as_read)) = read {
                if let Err(error) = self.add(entries.clone(), UPKEEP_PATIENCE).await
                    && !self.add_singly(entries).await?
                {
                    warn(error.context(format!("the database refuses a record in the Secret {name}")));
                    continue;
                }
                within(UPKEEP_PATIENCE, spool.remove(&name, as_read)).await.unwrap_or_else(warn);
            }
        }
        while has_more {
            // SQLite has no queue for its lock, so the batches get a gap in which to take it.
            sleep(Duration::from_millis(200)).await;
            has_more = prune().await? == true;
        }
        Ok(())
    }
}
