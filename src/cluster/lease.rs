//! Leader election on a Lease.
//!
//! Every write to the Lease is conditional on the version read. A candidate times expiry on its own
//! clock, from when it saw the Lease last change. The leader stops writing `RENEW_DEADLINE` after it
//! *sent* its last successful renewal, and cancels its writes in flight `LAST_WRITES` later,
//! before anyone else may take over.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

const NAME: &str = "muster";
const DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const RETRY_EVERY: Duration = Duration::from_secs(1);
const LAST_WRITES: Duration = Duration::from_secs(4);
/// A renewal that meets a dead connection leaves time for another on a new one.
const REPLY_DEADLINE: Duration = Duration::from_secs(4);
const _: () = assert!(RENEW_DEADLINE.as_secs() + LAST_WRITES.as_secs() < DURATION.as_secs());

/// Whether this replica may write.
#[derive(Clone)]
pub struct Leadership(Option<watch::Receiver<Instant>>);

impl Leadership {
    /// Without an election.
    pub fn unlimited() -> Self {
        Self(None)
    }

    pub fn is_elected(&self) -> bool {
        self.0.is_some()
    }

    pub fn holds(&self) -> bool {
        self.0.as_ref().is_none_or(|until| Instant::now() < *until.borrow())
    }

    /// Returns when the writes in flight must be cancelled, because another replica may soon lead.
    pub async fn runs_out(&self) {
        let Some(until) = &self.0 else { return std::future::pending().await };
        let end = || *until.borrow() + LAST_WRITES;
        while Instant::now() < end() {
            sleep_until(end()).await;
        }
    }
}

pub struct Election {
    leases: Api<Lease>,
    identity: String,
    until: watch::Sender<Instant>,
    /// The Lease as this replica last wrote it.
    held: Option<Lease>,
}

impl Election {
    pub fn new(client: Client, namespace: &str) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| NAME.into());
        Self {
            leases: Api::namespaced(client, namespace),
            identity: format!("{host}_{:016x}", fastrand::u64(..)),
            until: watch::Sender::new(Instant::now()),
            held: None,
        }
    }

    /// Returns once this replica leads.
    pub async fn win(&mut self) -> Leadership {
        let mut seen: Option<(Option<String>, Instant)> = None;
        loop {
            match timeout(RENEW_DEADLINE, self.try_to_take(&mut seen)).await {
                Ok(Ok(true)) => {
                    tracing::info!(identity = self.identity, "leading");
                    return Leadership(Some(self.until.subscribe()));
                }
                Ok(Ok(false)) => {}
                Ok(Err(error)) => tracing::warn!(%error, "cannot take the lease"),
                Err(_) => tracing::warn!("the API server did not answer about the lease"),
            }
            sleep(RETRY_EVERY).await;
        }
    }

    async fn try_to_take(&mut self, seen: &mut Option<(Option<String>, Instant)>) -> kube::Result<bool> {
        let found = self.leases.get_opt(NAME).await?;
        let version = found.as_ref().and_then(|lease| lease.metadata.resource_version.clone());
        // A Lease that was deleted under its holder has to run out like any other.
        let never_seen = seen.is_none() && found.is_none();
        let changed = match seen {
            Some((last, at)) if *last == version => *at,
            _ => seen.insert((version, Instant::now())).1,
        };
        let released =
            found.as_ref().is_some_and(|lease| holder(lease).is_none_or(|name| name == self.identity));
        if !(never_seen || released || changed.elapsed() >= DURATION) {
            return Ok(false);
        }
        let mut lease = found.unwrap_or_else(|| Lease {
            metadata: ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() },
            spec: None,
        });
        let transitions =
            lease.spec.and_then(|spec| spec.lease_transitions).map_or(0, |count| count.saturating_add(1));
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            acquire_time: Some(MicroTime(Timestamp::now())),
            lease_transitions: Some(transitions),
            ..LeaseSpec::default()
        });
        match self.store(lease).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            stored => stored.map(|()| true),
        }
    }

    /// Renews the lease, and returns when it is no longer this replica's. An outage only pauses its
    /// writes: if the Lease still names it afterwards, nobody else has led in between.
    pub async fn keep(&mut self) {
        let mut pause = RENEW_EVERY;
        loop {
            sleep(pause).await;
            pause = match timeout(REPLY_DEADLINE, self.renew()).await {
                Ok(Ok(true)) => RENEW_EVERY,
                Ok(Ok(false)) => {
                    self.until.send_replace(Instant::now());
                    return;
                }
                failed => {
                    tracing::warn!(?failed, "cannot renew the lease");
                    RETRY_EVERY / 2
                }
            };
        }
    }

    /// Whether the lease is still this replica's.
    async fn renew(&mut self) -> kube::Result<bool> {
        // After a renewal whose reply was lost, only the API server knows the current version.
        let lease = match self.held.take() {
            Some(lease) => Some(lease),
            None => self.leases.get_opt(NAME).await?,
        };
        match lease.filter(|lease| holder(lease) == Some(&self.identity)) {
            Some(lease) => self.store(lease).await.map(|()| true),
            None => Ok(false),
        }
    }

    /// Lets a standby take over at once. Call it only when no write is in flight.
    pub async fn release(self) {
        self.until.send_replace(Instant::now());
        if !matches!(timeout(REPLY_DEADLINE, self.clear_holder()).await, Ok(Ok(()))) {
            tracing::warn!("cannot release the lease, so it has to run out");
        }
    }

    async fn clear_holder(&self) -> kube::Result<()> {
        let mut lease = self.leases.get(NAME).await?;
        if holder(&lease) == Some(&self.identity) {
            lease.spec.get_or_insert_default().holder_identity = None;
            self.leases.replace(NAME, &PostParams::default(), &lease).await?;
        }
        Ok(())
    }

    async fn store(&mut self, mut lease: Lease) -> kube::Result<()> {
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(Timestamp::now()));
        let sent = Instant::now();
        self.held = Some(match lease.metadata.resource_version {
            Some(_) => self.leases.replace(NAME, &PostParams::default(), &lease).await?,
            None => self.leases.create(&PostParams::default(), &lease).await?,
        });
        self.until.send_replace(sent + RENEW_DEADLINE);
        Ok(())
    }
}

pub fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn writes_in_flight_outlast_the_right_to_begin_one_but_not_the_lease() {
        let renewed =
            |ago: Duration| Leadership(Some(watch::channel(Instant::now() - ago + RENEW_DEADLINE).1));
        let (lapsed, lost) = (renewed(RENEW_DEADLINE), renewed(DURATION));
        assert!(!lapsed.holds() && lapsed.runs_out().now_or_never().is_none());
        assert!(lost.runs_out().now_or_never().is_some());
    }
}
